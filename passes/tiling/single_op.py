"""Choose what to stream when ops run in a few tiles along an axis of their own, such as a weight's rows."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from partitioner.passes.constants import MIN_TILE_BYTES, WHOLE_OPERAND_SHARE
from partitioner.passes.ir.graph import Op, Ref, Value
from partitioner.passes.tiling.builder import MAX_PIECES, Builder
from partitioner.passes.tiling.lines import SUMS_IN_PLACE, along_line, length_of, lines
from partitioner.passes.tiling.rules import Along, Axis, axes
from partitioner.passes.tiling.stretches import OpStretch


def _cut_once(axis: Axis) -> dict[int, Along]:
    """The values of which the axis has one view, and cuts that."""
    uses: defaultdict[int, set[Along | Ref]] = defaultdict(set)
    for leaf in (*axis.leaves(), *axis.results):
        ref = leaf.ref if type(leaf) is Along else leaf
        if type(ref) is Ref and leaf is not None:
            uses[ref.value].add(leaf)
    return {name: leaf for name, (leaf, *others) in uses.items() if not others and type(leaf) is Along}


def streaming(ops: Sequence[Op], names: Collection[int], kept: Collection[int] = ()) -> OpStretch | None:
    """The ops as a stretch that cuts just these values, if they have axes for that.

    A long axis is the best, and then one along which each tile is one run of bytes.
    """

    def fitting(op: Op) -> Iterator[tuple[Axis, list[Along]]]:
        own = {name for name in op.reads + op.fresh if name in names}
        by_line = (along_line(op, line, length_of(op, line)) for line in lines(op) if op.target not in SUMS_IN_PLACE)
        for axis in (*axes(op), *by_line) if own.issuperset(dict(op.writes)) else ():
            views = [along for name, along in _cut_once(axis).items() if name in own]
            if len(views) == len(own) and all(along.is_outermost or along.is_in_boxes for along in views):
                yield axis, views

    found = []
    for choice in itertools.product(*map(fitting, ops)):
        members, views = [axis for axis, _ in choice], [along for _, some in choice for along in some]
        steps = {(along.ref.value, along.ref.layout.stride[along.dim], along.is_outermost) for along in views}
        if len({axis.size for axis in members}) == 1 and len(steps) == len({name for name, _, _ in steps}):
            merit = min(members[0].size, MAX_PIECES), all(along.is_outermost for along in views)
            found.append((merit, OpStretch(members, members[0].size, dict.fromkeys(names), kept)))
    return max(found, key=lambda pair: pair[0])[1] if found else None


class Tiling:
    """Which values an op's axis would stream, and into how many tiles at most. Its small operands stay whole."""

    def __init__(self, axis: Axis, values: Mapping[int, Value], number: int = 0) -> None:
        """`number` is the axis's place among those of its op."""
        self.axis, self.op, self.number = axis, axis.op, number
        sizes = {n: values[n].size for n, along in _cut_once(axis).items() if along.is_outermost and values[n].size}
        # A write to a whole on the device could not be undone, or finished, after an error between tiles.
        written, largest = dict(self.op.writes), max(sizes.values(), default=0)
        cut = [name for name, size in sizes.items() if name in written or size * WHOLE_OPERAND_SHARE >= largest]
        possible = set(cut).issuperset(written)
        self.most = possible * min(MAX_PIECES, axis.size, sum(sizes[name] for name in cut) // MIN_TILE_BYTES)
        self.stretch = OpStretch([axis], axis.size, dict.fromkeys(cut), [name for name in self.op.fresh if name in cut])

    def write(self, builder: Builder, count: int) -> list[Op]:
        self.stretch.write(builder, count)
        return builder.take(self.op.completes)
