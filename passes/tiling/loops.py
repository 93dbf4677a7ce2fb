"""Repeat a stretch's windows in a loop, so that no length makes the schedule longer.

What it is given and what it leaves stay off the device. Operands that have no rows, such as weights, stay on it, and so
do sums over the rows, such as those weights' gradients. Where that cannot be, the large ones among them wait off the
device too, and pass through it in tiles for each window.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from partitioner.passes.constants import (
    LOOP_OPS,
    MAX_PASSING_RATIO,
    MAX_UNROLLED,
    MIN_TILE_BYTES,
    MIN_WINDOWS,
    PASSING_TILE_SHARE,
    TILE_SHARE,
    WHOLE_OPERAND_SHARE,
    WINDOW_SHARE,
)
from partitioner.passes.ir.graph import Op, Ref
from partitioner.passes.ir.op_info import aten
from partitioner.passes.tiling.builder import COUNTS, Builder, round_length
from partitioner.passes.tiling.collector import Collector, wide
from partitioner.passes.tiling.frames import Frames, in_trips
from partitioner.passes.tiling.rows import Member, shorter
from partitioner.passes.tiling.rules import Along, Axis, PieceArgument
from partitioner.passes.tiling.single_op import streaming
from partitioner.passes.tiling.stretches import OpStretch, StretchWriter, WindowRows
from partitioner.runtime.spec.arguments import HERE
from partitioner.runtime.spec.ops import copy_window
from partitioner.runtime.spec.tensor_layout import TensorLayout, rounded

NO_ROOM = 1 << 62
_OPERANDS = (copy_window, aten.empty_strided.default)  # the ops that stand in for a window's fetch


def sum_bytes(result: Ref) -> int:
    return rounded(result.layout.numel * wide(result.layout.dtype).itemsize)


class RowStretch:
    """Members that cut the same rows, and none of which reads another's sum."""

    def __init__(
        self, members: Sequence[Member], kept: Collection[int], passing: Mapping[int, int] | None = None, tiles: int = 1
    ) -> None:
        """The `kept` results are needed afterwards. The `passing` weights and sums, of such sizes, come in `tiles`."""
        self.members, self.count, self.passing, self.tiles = members, members[0].count, passing or {}, tiles
        self.rows = {name: rows for each in members for name, rows in each.rows.items()}
        kept = [name for each in members for name in each.op.makes if name in self.rows and name in kept]
        self.stretch = OpStretch([each.axis for each in members], self.count, self.rows, kept)
        self.whole = sorted({name for each in members for name in each.whole})
        row_bytes = sum(self.rows[name].row_bytes for name in self.rows)
        least = max(MIN_TILE_BYTES, sum(self.passing.values()) // MAX_PASSING_RATIO)
        self.narrowest = min(self.count, -(-least // row_bytes))

    @property
    def most_runs(self) -> int:
        return max(rows.runs for rows in self.rows.values())

    def with_passing(self, builder: Builder, room: int = 0) -> Iterator[RowStretch]:
        """The same with its largest weights and sums in tiles, from the fewest that suit the room to the most."""
        sizes = {name: builder.values[name].size for name in self.whole}
        sizes |= {ref.value: sum_bytes(ref) for each in self.members for ref in each.sums}
        largest = max(sizes.values(), default=0)
        passing = {name: size for name, size in sizes.items() if size * WHOLE_OPERAND_SHARE >= largest}
        counts = [count for count in COUNTS if count * MIN_TILE_BYTES <= largest]
        for tiles in counts:
            if tiles == counts[-1] or largest <= tiles * room // PASSING_TILE_SHARE:
                yield RowStretch(self.members, self.stretch.kept, passing, tiles)

    def need(self, builder: Builder, width: int) -> int:
        """The least room in which it runs with windows of so many rows."""
        try:
            writer = _LoopWriter(self, builder.trial())
            writer.frame([WindowRows(0, width, np.zeros(1, np.int64))], last=False, measure=True)
            writer.frame([], last=True, measure=True)
            ends = [end.largest_step(writer.builder, self.tiles) for end in writer.finish()]
        except _StaysWhole:
            return NO_ROOM
        return max([writer.frames.need, *ends])

    def width(self, builder: Builder, room: int) -> int | None:
        """Windows that leave some of the room to their neighbours' transfers. None if not even the narrowest fit.

        A weight that passes does so for every window, so those windows are wider.
        """
        least = self.need(builder, self.narrowest)
        if least > room:
            return None
        wish, width = least + (room - least) // WINDOW_SHARE, max(self.count // MIN_WINDOWS, self.narrowest)
        if self.passing:
            wish, width = room - (room - least) // TILE_SHARE, self.count
        while width > self.narrowest and (need := self.need(builder, width)) > wish:
            guess = self.narrowest + (width - self.narrowest) * (wish - least) // (need - least)
            width = max(self.narrowest, min(guess, width * 7 // 8))
        windows = -(-self.count // width)
        counts = range(windows, windows + 1 if self.passing else 2 * windows)
        even = (n for n in counts if not self.count % n and not n % self._unrolled)
        return max(self.count // next(even, self.count + 1) or round_length(width), self.narrowest)

    @property
    def _unrolled(self) -> int:
        """The windows in a trip. Transfers overlap the kernels of their own trip only.

        Two windows of one frame could not both add to a sum that passes.
        """
        counts = (n for n in (MAX_UNROLLED, MAX_UNROLLED // 2, 2) if n == 2 or n * len(self.members) <= LOOP_OPS)
        return 1 if self.passing else next(counts)

    def write(self, builder: Builder, width: int, covers: tuple[int, ...]) -> list[Op]:
        writer, (windows, ragged) = _LoopWriter(self, builder), divmod(self.count, width)
        frames = [
            [WindowRows(0, width, column * width) for column in trips.T] for trips in in_trips(windows, self._unrolled)
        ]
        rest = frames.pop() if len(frames[-1][0].later) == 1 and not self.passing else []
        rest += [WindowRows(0, ragged, np.array([windows * width]))] * bool(ragged)
        for frame in frames:
            writer.frame(frame, last=False)
        if rest or writer.totals:
            writer.frame(rest, last=True)
        for end in writer.finish():
            end.write(builder, self.tiles)
        return builder.take(covers)


class _StaysWhole(Exception):
    """An op has no axis along which a weight or a sum could pass."""


class _LoopWriter(StretchWriter):
    """Writes the frames of one stretch."""

    def __init__(self, rows: RowStretch, builder: Builder) -> None:
        like, passing = rows.members[-1].op, [name for name in rows.whole if name in rows.passing]
        held = [name for name in rows.whole if name not in rows.passing]
        super().__init__(rows.stretch, Frames(builder, like, [*rows.stretch.given, *passing], held))
        self._passing, self._tiles = passing, rows.tiles
        self.totals = [total for total in self.all_collectors() if total.result.value not in rows.passing]
        for total in self.totals:
            total.begin()
        self._note_sums()
        self._away = {total: self._begun_away(total) for total in self.all_collectors() if total not in self.totals}

    def frame(self, windows: Sequence[WindowRows], last: bool, measure: bool = False) -> None:
        tearing = last and any(total.in_place for total in self.totals)
        with self.frames.frame(len(windows[0].later) if windows else 1, tearing=tearing, measure=measure):
            for span in windows:
                self.window(span)
            self._note_sums()
            for total in self.totals if last else ():
                total.finish(copy=True)
                del self.frames.sums[total.result.value]

    def finish(self) -> list[OpStretch]:
        """What is left to do: to make each sum that is off the device into its result."""
        self.frames.finish([*self.stretch.kept, *(sums.value for sums in self._away.values())])
        ends = []
        for total in self._away:
            begun = len(self.builder.ops)
            total.finish(copy=True)
            ops = self._taken(begun)
            names = [name for op in ops for name in op.reads + op.fresh]
            ends.append(_or_whole(streaming(ops, names, ops[-1].fresh)))
        return ends

    def run(self, axis: Axis, span: WindowRows) -> None:
        begun = len(self.builder.ops)
        super().run(axis, span)
        names = [name for name in axis.op.reads if name in self._passing]
        away = [total for total in self.collectors[axis].values() if total in self._away]
        if not names and not away:
            return
        ops = self._taken(begun)
        self.builder.ops += [op for op in ops if op.target in _OPERANDS]
        ops = [op for op in ops if op.target not in _OPERANDS]
        for total in away:
            total.so_far = self._away[total]
            names.append(total.so_far.value)
        if away and ops[-1].facts.elementwise:  # it adds this window's part, which is as large as the sum
            names += ops[-1].reads
        first = next(i for i, op in enumerate(ops) if not set(names).isdisjoint(op.reads + op.fresh))
        self.builder.ops += ops[:first]
        _or_whole(streaming(ops[first:], set(names))).write_inside(self.frames, self._tiles)

    def of_whole(self, axis: Axis, along: Along, span: WindowRows) -> Ref:
        """It is empty, the same for all rows, or the user's. The user's is copied with its line as three dimensions."""
        (name, view), dim, inner = along
        width, step = span.stop, view.stride[dim]
        if not view.numel:
            empty = self.builder.temporary(shorter(view, dim, axis.size, width), axis.op.module)
            sizes, kwargs = map(list, empty.layout[1:3]), {"dtype": view.dtype, "device": HERE}
            self.builder.add(axis.op, aten.empty_strided.default, sizes, kwargs, [empty])
            return empty
        if not step:
            return Ref(name, shorter(view, dim, axis.size, width))
        shape = (*view.shape[:dim], view.shape[dim] // (axis.size * inner), width, inner, *view.shape[dim + 1 :])
        stride = (*view.stride[:dim], step * inner * axis.size, step * inner, step, *view.stride[dim + 1 :])
        first = Ref(name, view._replace(shape=shape, stride=stride))
        name, copy = self.frames.copy(axis.op, first, span.later * inner * step)
        merged = (*copy.stride[:dim], *copy.stride[dim + 2 :])
        return Ref(name, shorter(view, dim, axis.size, width)._replace(stride=merged, offset=0))

    def _note_sums(self) -> None:
        self.frames.sums.update({total.result.value: total.so_far.value for total in self.totals if total.so_far})

    def _begun_away(self, total: Collector) -> Ref:
        total.begin()
        assert total.so_far is not None
        (op,), (name, layout) = self._taken(-1), total.so_far
        flat = Along(Ref(name, TensorLayout.contiguous(layout.dtype, (layout.numel,))), 0)
        axis = Axis(op, layout.numel, op.target, ([PieceArgument.COUNT],), op.kwargs, flat)
        with self.frames.frame(measure=True):
            OpStretch([axis], axis.size, {name: None}, [name]).write_inside(self.frames, self._tiles)
        return total.so_far

    def _taken(self, first: int) -> list[Op]:
        ops, self.builder.ops[first:] = self.builder.ops[first:], []
        return ops


def _or_whole(stretch: OpStretch | None) -> OpStretch:
    if stretch is None:
        raise _StaysWhole
    return stretch
