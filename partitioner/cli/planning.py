"""`partitioner plan`."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from partitioner.cli import common, jobs
from partitioner.passes.cost.hardware import USUAL_LINKS
from partitioner.passes.schedule.residency import NEVER
from partitioner.passes.solver.lossy import ACTIVATIONS8, STATE8, WEIGHTS4, WEIGHTS8
from partitioner.plan import Plan, writer_for
from partitioner.runtime.spec.errors import BudgetError, format_bytes
from partitioner.tuning import ranking
from partitioner.tuning.trials import Trials
from partitioner.workloads import training
from partitioner.workloads.configs import MAX_SIZE

_MARGINS = (1.0, 1.1, 1.5)  # over a peak, for a budget under which the planner reaches it


def plan(
    model: common.Model,
    hardware: common.Card = None,
    batch: Annotated[int, typer.Option(min=1, max=MAX_SIZE, help="Samples in a micro-batch.")] = 1,
    seq: common.Seq = None,
    accumulate: Annotated[
        int,
        typer.Option("--accumulate", "--accumulation", min=1, max=MAX_SIZE, help="Micro-batches in a step, per GPU."),
    ] = 1,
    budget: common.Budget = None,
    host_budget: common.HostBudget = None,
    disk: Annotated[bool, typer.Option(help="Whether a plan that needs the disk counts as fitting.")] = True,
    clip: common.Clip = None,
    dtype: common.Dtype = None,
    autocast: common.Autocast = None,
    optimizer: common.Optimizer = None,
    lora_rank: common.LoraRank = None,
    allow: common.Allow = None,
    fuse: common.Fuse = False,
    as_json: common.Json = False,
    out: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Save it as .html, .json, .dot, .svg or .trace.json.")
    ] = None,
    gpus: jobs.Gpus = None,
    gpus_per_node: jobs.PerNode = USUAL_LINKS.per_node,
    gpu_link: jobs.Within = jobs.WITHIN,
    node_link: jobs.Between = jobs.BETWEEN,
    layout: jobs.Layouts = None,
) -> None:
    """Say whether a model fits, how fast it trains and why, without its weights or its GPU."""
    with common.working() as report:
        for path in out or ():
            writer_for(path)
        profile, options = common.profile_of(hardware), common.compile_options(budget, host_budget, allow, fuse)
        options |= {"hardware": profile} | ({"device": "cpu"} if profile.kind == "cpu" else {})
        job = jobs.parse(gpus, gpus_per_node, gpu_link, node_link, layout, profile)
        report(f"Building {model}")
        workload = training.build(
            model, batch, seq, training.Recipe(dtype, autocast, optimizer, clip, lora_rank), profile
        )
        trials = Trials(workload.step, workload.make_args, absent=profile.kind == "gpu")
        if workload.model is None and accumulate * job.gpus > 1:
            trials.backwards = trials.count_backwards(batch, options)
            if not trials.backwards:
                raise ValueError(f"{model} never calls backward, so --accumulate has nothing to repeat.")
        samples, ranked, known = batch * accumulate * job.gpus, [], None
        if job.gpus > 1:
            ranked = jobs.rank(job, trials, batch, accumulate * job.gpus, options, report)
            accumulate, known = ranked[0].accumulation, ranked[0].plan
        report("Planning")
        found = _Fit(trials, accumulate, options, disk, report).plan(batch, bool(lora_rank), known)
        if isinstance(found, Plan):
            rate = 1 / found.seconds if found.seconds else 0.0
            unit = "tokens" if workload.tokens > 1 else "samples"
            rows = [
                ("model", workload.description),
                (
                    "batch",
                    f"{accumulate} x " * (accumulate > 1)
                    + f"{batch}"
                    + f" x {workload.tokens} tokens" * (unit == "tokens")
                    + ", for each replica" * bool(ranked),
                ),
                ("speed", f"{samples * workload.tokens * rate:,.{0 if unit == 'tokens' else 1}f} {unit}/s, modelled"),
            ]
            found.summary = msgspec.structs.replace(found.summary, rows=[*found.summary.rows, *rows])
            for path in out or ():
                report(f"Writing {path}")
                found.save(path)
    if not isinstance(found, Plan):
        if as_json:
            typer.echo(json.dumps({"fits": False} | found, indent=2))
        common.fail("\n  ".join([found["cause"], *found["remedies"]]), common.DOES_NOT_FIT)
    figures = msgspec.structs.asdict(found.summary)
    figures = {name: value for name, value in figures.items() if name not in ("heading", "rows")}
    speeds = {"tokens_per_second": samples * workload.tokens * rate, "samples_per_second": samples * rate}
    if as_json:
        layouts = {"layouts": ranking.as_json(ranked, samples * workload.tokens)} if ranked else {}
        return typer.echo(json.dumps({"fits": True} | figures | speeds | layouts, indent=2))
    return typer.echo(f"{ranking.as_table(ranked, samples * workload.tokens, unit)}\n\n" * bool(ranked) + str(found))


class _Fit:
    """A plan, or else what would make one fit. Every remedy has been tried."""

    def __init__(
        self, trials: Trials, accumulate: int, options: dict[str, Any], disk: bool, report: Callable[[str], None]
    ) -> None:
        self.trials, self.accumulate, self.options, self.disk, self.report = trials, accumulate, options, disk, report

    def plan(self, batch: int, frozen: bool, known: Plan | None = None) -> Plan | dict[str, Any]:
        least: int | None
        try:
            plan = known or self.trials.plan(batch, self.accumulate, self.options)
        except BudgetError as error:
            cause, name, least = str(error).partition(" Use a smaller")[0], "budget", error.minimum_bytes
            helpful, otherwise = [], "No --allow option helps: that op needs its operands whole and exact."
        else:
            if self.disk or not plan.summary.disk_peak_bytes:
                return plan
            cause = f"no plan fits without the disk: the best keeps {format_bytes(plan.summary.disk_peak_bytes)} there."
            name, least = self._least_without_disk(batch)
            lossy = [STATE8, ACTIVATIONS8, *((WEIGHTS8, WEIGHTS4) if frozen else ())]
            lossy = lossy[:1] if "layout" in self.options else lossy
            allowed = list(self.options.get("allow", ()))
            helpful = [o for o in lossy if o not in allowed and self._fits(batch, allow=[*allowed, o])]
            otherwise = "No one --allow option is enough."
        halves = (batch >> shift for shift in range(1, batch.bit_length()))
        smaller = next((size for size in halves if self._fits(size)), None)
        flag = f"--{name.replace('_', '-')}"
        remedies = [f"{flag} {_size_flag(least)} fits."] if least else []
        remedies.append(f"--batch {smaller} fits." if smaller else "No smaller --batch fits; a shorter --seq may.")
        remedies += [f"--allow {option} fits." for option in helpful] or [otherwise]
        return {
            "cause": cause,
            "remedies": remedies,
            f"minimum_{name}_bytes": least,
            "batch": smaller,
            "allow": helpful,
        }

    def _fits(self, batch: int, **changes: Any) -> bool:
        self.report(f"Trying batch {batch} " + " ".join(f"{name}={value}" for name, value in changes.items()))
        with self.trials.rehearsal(batch, self.accumulate, self.options | changes) as rehearsal:
            if rehearsal.least_bytes > rehearsal.budget:
                return False
            return self.disk or not rehearsal.plan().summary.disk_peak_bytes

    def _least_without_disk(self, batch: int) -> tuple[str, int | None]:
        on_cpu = self.options["hardware"].kind == "cpu"
        name = "budget" if on_cpu else "host_budget"
        with self.trials.rehearsal(
            batch, self.accumulate, self.options | {name: NEVER, "host_budget": NEVER}
        ) as rehearsal:
            ample = rehearsal.plan()
            peak = ample.peak_bytes + rehearsal.reserve_bytes(2 * ample.peak_bytes) if on_cpu else ample.host_peak_bytes
        sizes = (_rounded_up(math.ceil(peak * margin)) for margin in _MARGINS)
        return name, next((size for size in sizes if self._fits(batch, **{name: size})), None)


def _unit(nbytes: int) -> tuple[int, str]:
    return (1 << 30, "GiB") if nbytes > 64 << 30 else (1 << 20, "MiB") if nbytes > 16 << 20 else (1 << 10, "KiB")


def _rounded_up(nbytes: int) -> int:
    return -(-nbytes // _unit(nbytes)[0]) * _unit(nbytes)[0]


def _size_flag(nbytes: int) -> str:
    unit, name = _unit(nbytes)
    return f"{_rounded_up(nbytes) // unit}{name}"
