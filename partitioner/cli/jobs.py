"""The flags that describe a job of many GPUs."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer

from partitioner import files
from partitioner.layouts import Layout
from partitioner.passes.cost.hardware import USUAL_LINKS, Hardware, Links
from partitioner.runtime.spec.mesh import AXES
from partitioner.tuning.ranking import MAX_GPUS, Ranked, Ranking
from partitioner.tuning.trials import Trials

_SPEED = re.compile(r"(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9}) ?([kKmMgGtT])(i?)(B|b|bit)(?:/s|ps)?", re.ASCII)
_AXIS = re.compile(r"([a-z]+) ?[=:] ?(\d{1,9})", re.ASCII)

Gpus = Annotated[
    int | None, typer.Option(min=1, max=MAX_GPUS, help="Rank the layouts of this many GPUs.", show_default="1")
]
PerNode = Annotated[int, typer.Option("--gpus-per-node", min=1, max=MAX_GPUS, help="GPUs in one machine.")]
Within = Annotated[str, typer.Option("--gpu-link", help="From each GPU to the others of its machine.")]
Between = Annotated[str, typer.Option("--node-link", help="From each machine to the others. B is bytes and b is bits.")]
Layouts = Annotated[
    list[str] | None, typer.Option("--layout", help='Rank only these, each such as "data=2,tensor=4". Repeatable.')
]
WITHIN, BETWEEN = f"{USUAL_LINKS.within_node / 1e9:g}GB/s", f"{USUAL_LINKS.between_nodes * 8 / 1e9:g}Gb/s"


class JobFlags(NamedTuple):
    """How many GPUs a job has, how they are linked, and the layouts to consider."""

    gpus: int
    links: Links
    layouts: list[Layout]


def parse(
    gpus: int | None, per_node: int, within: str, between: str, layouts: list[str] | None, profile: Hardware
) -> JobFlags:
    given = list(dict.fromkeys(map(parse_layout, layouts or ())))
    gpus = gpus or (given[0]._mesh(rank=0).world if given else 1)
    for mesh in (layout._mesh(rank=0) for layout in given):
        if mesh.world != gpus:
            raise ValueError(
                f"--layout ({mesh}) is for {mesh.world} GPUs, not {gpus}. Make its sizes multiply to that."
            )
    if gpus > 1 and profile.kind != "gpu":
        raise ValueError("layouts are ranked for GPUs. Name the card, as in --hardware a100-80.")
    if gpus > per_node and gpus % per_node:
        raise ValueError(f"--gpus {gpus} is not a whole number of machines of {per_node}. Set --gpus-per-node.")
    return JobFlags(gpus, Links(min(per_node, gpus), _speed("gpu-link", within), _speed("node-link", between)), given)


def rank(
    job: JobFlags,
    trials: Trials,
    batch: int,
    count: int,
    options: dict[str, Any],
    report: Callable[[str], None],
    stages: int = 2,
) -> list[Ranked]:
    """For `count` micro-batches of `batch` samples. `trials` and `options` are left set for the best."""
    trials.links = job.links
    ranked = Ranking(trials, batch, options, report).best_first(job.gpus, count, job.layouts, stages)
    trials.rank, options["layout"] = ranked[0].rank, ranked[0].layout
    return ranked


def _speed(flag: str, text: str) -> float:
    match = _SPEED.fullmatch(" ".join(text.split()))
    if match is None or not float(match[1]):
        raise ValueError(f'--{flag} {text[:60]!r} is not a speed, such as "25GB/s" in bytes or "200Gb/s" in bits.')
    scale: int = (1024 if match[3] else 1000) ** ("kmgt".index(match[2].lower()) + 1)
    return float(match[1]) * scale / (1 if match[4] == "B" else 8)


def parse_layout(text: str) -> Layout:
    words = " ".join(text.lower().split()).removeprefix("partitioner.").removeprefix("layout").strip("()")
    pairs = _AXIS.findall(words)
    if not pairs or _AXIS.sub("", words).strip(", ") or len(dict(pairs)) < len(pairs):
        raise ValueError(f'--layout {text[:60]!r} is not a layout, such as "data=2,tensor=4".')
    known = *AXES, "expert"
    for axis in (axis for axis, _ in pairs if axis not in known):
        raise ValueError(f"--layout has no axis {axis[:60]!r}. {files.choices(axis, known)}")
    return Layout(**{axis: int(size) for axis, size in pairs})
