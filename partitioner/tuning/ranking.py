"""Rank the layouts of a job that is not there: estimate them all, then plan and simulate the leaders."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from partitioner.driver.dry_run.recording import DryRun
from partitioner.layouts import Layout, layout_of
from partitioner.passes.cost.model import Costs
from partitioner.passes.parallel.estimate import Surveys
from partitioner.plan import Plan
from partitioner.runtime.spec.errors import BudgetError, UnsupportedError, format_bytes, format_seconds
from partitioner.runtime.system import collector_paused
from partitioner.tuning.result import table
from partitioner.tuning.trials import Trials

MAX_GPUS = 1 << 16
SIMULATED, MAX_TRIED = 3, 8
SHOWN = 12
MAX_SHOWN_STAGES = 16  # on a plan's page. Of more, so many are spread from the first to the last.


class Ranked(NamedTuple):
    """One layout with its estimated time and, if it was among the leaders, its plan."""

    layout: Layout
    accumulation: int  # micro-batches of each replica
    estimate: float  # seconds
    stage: int  # the slowest that is known
    plan: Plan | None = None  # of that stage
    refusal: Exception | None = None

    @property
    def rank(self) -> int:
        return self.layout._mesh(rank=0).at_stage(self.stage).rank

    @property
    def seconds(self) -> float:
        return self.plan.seconds if self.plan else self.estimate


class Ranking:
    """Estimates the layouts of one step, and plans the most promising."""

    def __init__(self, trials: Trials, micro_batch: int, options: Mapping[str, Any], report: Callable[[str], None]):
        self.trials, self.micro_batch, self.options, self.report = trials, micro_batch, options, report
        self._open = contextlib.ExitStack()
        self._recordings: dict[int, tuple[DryRun, Any]] = {}  # the one that is open, by its micro-batches

    def best_first(self, gpus: int, micro_batches: int, given: Sequence[Layout] = (), stages: int = 2) -> list[Ranked]:
        """For a step of so many micro-batches in all. Each `given` layout is simulated, and no other is ranked.

        The estimate may be wrong about the slowest stage, so more `stages` are simulated of whichever layout leads.
        """
        self.trials.rank, self.options = 0, {**self.options, "layout": Layout(data=gpus)}
        with collector_paused(), self._open:
            return self._best_first(gpus, micro_batches, given, stages)

    def _recording(self, accumulation: int) -> tuple[DryRun, Any]:
        """One serves every layout that has as many micro-batches."""
        if (count := self.trials.to_record(accumulation)) not in self._recordings:
            self.report("Recording a step")
            self._recordings.clear()
            self._open.close()
            self._recordings[count] = self._open.enter_context(
                self.trials.recorded(self.micro_batch, count, self.options)
            )
        return self._recordings[count]

    def _best_first(self, gpus: int, micro_batches: int, given: Sequence[Layout], stages: int) -> list[Ranked]:
        dry, _ = self._recording(micro_batches // (given[0].data_ranks if given else gpus) or 1)
        graph, hardware, room = dry.outline()
        self.report("Estimating layouts")
        surveys = Surveys(graph, Costs(hardware), room)
        own = [surveys.estimate(layout._mesh(rank=0), micro_batches) for layout in given]
        estimates = own or surveys.best_of_each(gpus, micro_batches)
        found = [Ranked(layout_of(each.mesh), each.micro_batches, each.seconds, each.stage) for each in estimates]
        if not found:
            raise ValueError(
                f"no layout of {gpus} GPUs suits this model and {micro_batches} micro-batches in a step. "
                "Make the batch a multiple of --gpus."
            )
        found.sort(key=lambda each: each.estimate)
        for position in range(len(found) if given else min(len(found), MAX_TRIED)):
            if given or sum(each.plan is not None for each in found) < SIMULATED:
                found[position] = self._simulate(found[position])
        while True:
            found.sort(key=lambda each: (each.refusal is not None, each.plan is None, each.seconds))
            if (best := found[0]).plan is None or best.plan.other_stages or best.layout.pipeline == 1:
                return found
            found[0] = self._with_stages(best, stages)

    def _simulate(self, ranked: Ranked) -> Ranked:
        self.report(
            f"Planning {ranked.layout._mesh(rank=0)}" + f", stage {ranked.stage}" * (ranked.layout.pipeline > 1)
        )
        dry, result = self._recording(ranked.accumulation)
        try:
            rehearsal = dry.rehearsal(result, ranked.layout._mesh(rank=ranked.rank))
            rehearsal.extra_micro_batches = self.trials.unrecorded(ranked.accumulation)
            rehearsal.account.planner.solver.hurried = True
            return ranked._replace(plan=rehearsal.plan())
        except (BudgetError, UnsupportedError) as error:
            return ranked._replace(refusal=error.with_traceback(None))

    def _with_stages(self, ranked: Ranked, count: int) -> Ranked:
        """The slowest of so many stages, from the first to the last. Each other one waits for it."""
        last = ranked.layout.pipeline - 1
        spread = sorted({round(i * last / (count - 1)) for i in range(count)} - {ranked.stage})
        stages = [ranked, *(self._simulate(ranked._replace(stage=stage, plan=None)) for stage in spread)]
        slowest = max(stages, key=lambda each: (each.refusal is not None, each.seconds))
        if slowest.plan is not None:
            plans = (each.plan for each in stages if each.plan and each is not slowest)
            waits = ((plan, plan.setting.bubble_seconds + slowest.seconds - plan.seconds) for plan in plans)
            slowest.plan.other_stages = [Plan(p.parts, p.setting._replace(bubble_seconds=time)) for p, time in waits]
        return slowest


def as_table(ranking: Sequence[Ranked], amount: int, unit: str) -> str:
    """A step is `amount` of `unit`."""
    axes = ["data", "shard", "tensor", "pipeline"] + ["expert"] * any(each.layout.expert > 1 for each in ranking)
    rows = [(*axes, "micro-batches", "peak", "step", f"{unit}/s", "")]
    for each in [*ranking[:SHOWN], *(each for each in ranking[SHOWN:] if each.refusal)]:
        sizes = map(str, (*map(_sizes(each.layout).get, axes), each.accumulation))
        peak = format_bytes(each.plan.peak_bytes) if each.plan else ""
        speed = ("", "") if each.refusal else (format_seconds(each.seconds), f"{amount / each.seconds:,.0f}")
        how = str(each.refusal).partition(". ")[0] if each.refusal else "simulated" if each.plan else "estimated"
        rows.append((*sizes, peak, *speed, how))
    return f"Layouts, best first. Every figure is modelled.\n{table(rows)}"


def as_json(ranking: Sequence[Ranked], tokens: int) -> list[dict[str, Any]]:
    return [
        _sizes(each.layout)
        | {"accumulation": each.accumulation, "simulated": each.plan is not None, "estimated_seconds": each.estimate}
        | {"peak_bytes": each.plan and each.plan.peak_bytes, "refusal": each.refusal and str(each.refusal)}
        | {"seconds": each.seconds, "tokens_per_second": tokens / each.seconds}
        for each in ranking
    ]


def _sizes(layout: Layout) -> dict[str, Any]:
    return {axis: getattr(layout, axis) for axis in ("data", "shard", "tensor", "pipeline", "expert")}
