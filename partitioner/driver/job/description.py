"""What a plan says of a layout, and of how it divides each weight."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from partitioner.passes.ir.graph import Value
from partitioner.passes.parallel.states import SHARDS_GRADIENT, SHARDS_STATE, SHARDS_WEIGHT, WeightPlacement
from partitioner.runtime.spec.errors import format_bytes
from partitioner.runtime.spec.mesh import Mesh
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import Managed

_SHARDED = {SHARDS_STATE: "state", SHARDS_GRADIENT: "state and gradients", SHARDS_WEIGHT: "everything"}
_SHARDS = {
    SHARDS_STATE: "Its optimizer state is",
    SHARDS_GRADIENT: "Its gradient and its optimizer state are",
    SHARDS_WEIGHT: "It, its gradient and its optimizer state are",
}


class Description(NamedTuple):
    """The summary's rows and notes, the weights with 8-bit state, and each weight's division by its name."""

    rows: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()
    coded: Sequence[str] = ()
    divisions: Mapping[str, str] = {}


def describe(mesh: Mesh, placements: Mapping[Cell, WeightPlacement], parameters: Iterable[torch.Tensor]) -> Description:
    placed = [(cell.version.value, placement) for cell, placement in placements.items()]
    total = format_bytes(sum(value.nbytes for value, _ in placed))
    rows = {"layout": f"{mesh}; this is process {mesh.rank}"}
    if mesh.tensor > 1:
        rows["tensor"] = f"{format_bytes(sum(v.nbytes for v, p in placed if p.chunk))} of {total} of weights are split"
    if mesh.pipeline > 1:
        stage = mesh.position("pipeline")
        own = [v.label for v, p in placed if p.stages is None or p.stages.mask >> stage & 1]
        stretch = f"{own[0] or 'a weight'} to {own[-1] or 'a weight'}" if own else "no weights"
        rows["pipeline"] = f"stage {stage} has {stretch}"
    if mesh.expert > 1:
        sizes = [(_own_bytes(mesh, value, p), value.nbytes) for value, p in placed if p.of_experts]
        said = "this process has {} of {}".format(*map(format_bytes, map(sum, zip((0, 0), *sizes, strict=True))))
        rows["experts"] = said if sizes else f"none: no mixture has {mesh.expert} or more that can be shared out"
    if mesh.shard > 1:
        levels = Counter(placement.level for _, placement in placed)
        shown = [f"{what} for {levels[level]} weights" for level, what in _SHARDED.items() if levels[level]]
        rows["sharded"] = ", ".join([*shown, *[f"nothing for {levels[0]} small ones"] * bool(levels[0])])
    whole: dict[str, list[tuple[str, str]]] = {}  # layers that are alike have one note
    for value, placement in placed:
        if placement.reason:
            kind = "".join(c for c in value.label + placement.reason if not c.isdigit())
            whole.setdefault(kind, []).append((value.label or "a weight", placement.reason))
    notes = tuple(
        f"{label}{f' and {len(rest)} like it' * bool(rest)}: not split over the tensor axis, because {reason}"
        for (label, reason), *rest in whole.values()
    )
    shapes = {param._cell: param.shape for param in parameters if isinstance(param, Managed)}
    divisions = {cell.version.value.label: _division(mesh, cell, shapes.get(cell), p) for cell, p in placements.items()}
    return Description(tuple(rows.items()), notes, [value.label for value, p in placed if p.state8], divisions)


def _own_bytes(mesh: Mesh, value: Value, placement: WeightPlacement) -> int:
    if placement.stack is None:
        return value.nbytes * (placement.owner == mesh.position("expert"))
    low, high = placement.stack.edges[mesh.position("expert") :][:2]
    return (high - low) * value.dtype.itemsize


def _division(mesh: Mesh, cell: Cell, shape: torch.Size | None, placement: WeightPlacement) -> str:
    value = cell.version.value
    whole = f"{str(value.dtype).removeprefix('torch.')}{list(shape)}, " if shape is not None else ""
    said = [f"The whole weight is {whole}{format_bytes(value.nbytes)}."]
    if placement.stages is not None:
        stages = [str(stage) for stage in range(mesh.pipeline) if placement.stages.mask >> stage & 1]
        said.append(f"It is on stage{'s' * (len(stages) > 1)} {', '.join(stages)}.")
    if placement.owner is not None:
        said.append(f"It belongs to process {placement.owner} of each expert group.")
    if placement.stack is not None:
        said.append(
            f"The expert axis shares out its experts: {format_bytes(_own_bytes(mesh, value, placement))} is here."
        )
    if placement.chunk:
        said.append(f"The tensor axis deals it to {mesh.tensor} processes, {placement.chunk:,} elements at a time.")
    elif mesh.tensor > 1:
        said.append(f"The tensor axis leaves it whole{f', because {placement.reason}' * bool(placement.reason)}.")
    if placement.level:
        said.append(f"{_SHARDS[placement.level]} cut into {mesh.size(placement.shard_axis)} shards.")
    elif mesh.data * mesh.shard > 1 and not placement.of_experts:
        said.append("Each replica has all of that.")
    return " ".join(said)
