"""`partitioner tune`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from partitioner import api, profiles
from partitioner.cli import common, jobs
from partitioner.passes.cost.hardware import USUAL_LINKS, Hardware
from partitioner.runtime import private
from partitioner.tuning import ranking
from partitioner.tuning.result import check_ending
from partitioner.tuning.search import MAX_TOTAL_BATCH, Search
from partitioner.tuning.trials import Trials
from partitioner.workloads import training


def tune(
    model: common.Model,
    total_batch: Annotated[int, typer.Option(min=1, max=MAX_TOTAL_BATCH, help="Samples in a step.")] = 32,
    hardware: common.Card = None,
    host: common.HostKind = None,
    seq: common.Seq = None,
    images: common.Images = None,
    budget: common.Budget = None,
    host_budget: common.HostBudget = None,
    clip: common.Clip = None,
    dtype: common.Dtype = None,
    autocast: common.Autocast = None,
    tf32: common.Tf32 = False,
    optimizer: common.Optimizer = None,
    lora_rank: common.LoraRank = None,
    lora_targets: common.LoraTargets = None,
    allow: common.Allow = None,
    fuse: common.Fuse = False,
    time: Annotated[bool, typer.Option(help="Time the leading settings, if they are for this machine.")] = True,
    as_json: common.Json = False,
    out: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Save the curve as .svg, .png or .pdf, or the timed profile as .toml."),
    ] = None,
    gpus: jobs.Gpus = None,
    gpus_per_node: jobs.PerNode = USUAL_LINKS.per_node,
    gpu_link: jobs.Within = jobs.WITHIN,
    node_link: jobs.Between = jobs.BETWEEN,
    layout: jobs.Layouts = None,
) -> None:
    """Find the fastest micro-batch size and lossy options inside a budget."""
    with common.working(logged=True) as report:
        for path in out or ():
            check_ending(path)
        profile, options = common.profile_of(hardware, host), common.compile_options(budget, host_budget, allow, fuse)
        options = common.within(profile, options)
        device = next((name for name in ("cpu", common.local_device()) if profiles.describes(profile, name)), None)
        job = jobs.parse(gpus, gpus_per_node, gpu_link, node_link, layout, profile)
        card, device = (hardware or profile, None) if job.gpus > 1 else (hardware, device)
        card, device = (profile, None) if host else (card, device)
        options |= {name: value for name, value in (("hardware", card), ("device", device)) if value}
        recipe = training.Recipe(dtype, autocast, optimizer, clip, lora_rank, tf32 or None, images, lora_targets)
        workload = training.build(model, 1, seq, recipe, profile)

        def make_args(size: int) -> Any:
            return private.tree_map_tensors(lambda tensor: tensor.to(device or "cpu"), workload.make_args(size))

        def materialise() -> None:
            assert workload.model is not None and device is not None
            report("Initialising the model")
            api.place(workload.model, device)

        trials = Trials(workload.step, make_args, absent=device is None)
        if workload.model is None:
            Search(trials, total_batch, options).detect_loop()
        ranked = jobs.rank(job, trials, 1, total_batch, options, report) if job.gpus > 1 else []
        search = Search(trials, ranked[0].accumulation if ranked else total_batch, options, report)
        result = search.run(materialise if workload.model is not None else None, timed=time, code=workload.code)
        for path in out or ():
            result.save(path)
    tokens = total_batch * workload.tokens
    if not as_json:
        layouts = [ranking.as_table(ranked, tokens, workload.unit)] if ranked else []
        return typer.echo("\n\n".join([workload.description, *layouts, str(result)]))
    candidates = [
        dataclasses.asdict(each) | {"tokens_per_second": tokens / (each.measured_seconds or each.seconds)}
        for each in result.candidates
    ]
    best = {name: getattr(result, name) for name in ("micro_batch", "accumulation", "options", "code")}
    rest = {"candidates": candidates, "curve": [point._asdict() for point in result.curve]}
    rest |= {"layouts": ranking.as_json(ranked, tokens)} if ranked else {}
    typer.echo(json.dumps(best | rest, indent=2, default=_plain))


def _plain(option: Any) -> Any:
    return option.name if isinstance(option, Hardware) else dataclasses.asdict(option)
