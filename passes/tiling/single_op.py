"""Choose what to stream when ops run in a few tiles along an axis of their own, such as a weight's rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from partitioner.passes.constants import MIN_TILE_BYTES, WHOLE_OPERAND_SHARE
from partitioner.passes.ir.graph import Op, Ref, Value
from partitioner.passes.tiling.builder import MAX_PIECES, Builder
from partitioner.passes.tiling.rules import Along, Axis, axes
from partitioner.passes.tiling.stretches import Stretch


def _is_outermost(along: Along) -> bool:
    """Whether each stretch of the dimension is a range of bytes that no other stretch shares."""
    layout = along.ref.layout
    return bool(layout.stride[along.dim] >= layout.narrow(along.dim, 0, 1).span)


def _in_runs(axis: Axis) -> set[int]:
    """The values of which each tile has one run of bytes."""
    uses: defaultdict[int, set[Along | Ref]] = defaultdict(set)
    for leaf in (*axis.leaves(), *axis.results):
        ref = leaf.ref if type(leaf) is Along else leaf
        if type(ref) is Ref and leaf is not None:
            uses[ref.value].add(leaf)
    return {
        name for name, (leaf, *others) in uses.items() if not others and type(leaf) is Along and _is_outermost(leaf)
    }


def streaming(ops: Sequence[Op], names: Collection[int], kept: Collection[int] = ()) -> Stretch | None:
    """The ops as a stretch that cuts just these values, if they have axes for that."""
    members = []
    for op in ops:
        own = {name for name in op.reads + op.fresh if name in names}
        fitting = (axis for axis in axes(op) if own <= _in_runs(axis) and own.issuperset(dict(op.writes)))
        if (axis := next(fitting, None)) is None:
            return None
        members.append(axis)
    if len({axis.size for axis in members}) > 1:
        return None
    return Stretch(members, members[0].size, dict.fromkeys(names), kept)


class Tiling:
    """Which values an op's axis would stream, and into how many tiles at most. Its small operands stay whole."""

    def __init__(self, axis: Axis, values: Mapping[int, Value], number: int = 0) -> None:
        """`number` is the axis's place among those of its op."""
        self.axis, self.op, self.number = axis, axis.op, number
        sizes = {name: values[name].size for name in sorted(_in_runs(axis)) if values[name].size}
        # A write to a whole on the device could not be undone, or finished, after an error between tiles.
        written, largest = dict(self.op.writes), max(sizes.values(), default=0)
        cut = [name for name, size in sizes.items() if name in written or size * WHOLE_OPERAND_SHARE >= largest]
        possible = set(cut).issuperset(written)
        self.most = possible * min(MAX_PIECES, axis.size, sum(sizes[name] for name in cut) // MIN_TILE_BYTES)
        self.stretch = Stretch([axis], axis.size, dict.fromkeys(cut), [name for name in self.op.fresh if name in cut])

    def write(self, builder: Builder, count: int) -> list[Op]:
        self.stretch.write(builder, count)
        return builder.take(self.op.completes)
