"""Run a stretch of ops a window of rows at a time, so that the values between them are never whole anywhere.

Every op that is cut, apart from attention, is written out here. Tiles are a stretch of one op whose large values are
off the device. A chunked loss is a stretch whose operands and results are on it. `loops.py` repeats a stretch's windows
in a loop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from partitioner.passes.ir.graph import Op, Ref, Value
from partitioner.passes.tiling.builder import Builder, spans
from partitioner.passes.tiling.collector import Collector
from partitioner.passes.tiling.frames import FRAMES, Frames
from partitioner.passes.tiling.lines import for_result
from partitioner.passes.tiling.rows import StorageRows
from partitioner.passes.tiling.rules import Along, Axis
from partitioner.runtime.spec.boxes import box_of, compacted
from partitioner.runtime.spec.ops import copy_rows
from partitioner.runtime.spec.tensor_layout import TensorLayout


@dataclass(frozen=True, eq=False)
class Pick:
    """A copy between two matrices, as for shifted labels. The smaller is these `rows` of the larger."""

    op: Op
    source: int
    target: int
    rows: np.ndarray
    spreads: bool  # the target is the larger, and its other rows are zero
    larger: TensorLayout


def ends(member: Axis | Pick) -> tuple[Sequence[int], Sequence[int]]:
    """What it reads, and what it makes."""
    return ([member.source], [member.target]) if isinstance(member, Pick) else (member.op.reads, member.op.makes)


@dataclass(frozen=True, eq=False)
class OpStretch:
    """Ops that are cut in step, none of which reads another's sum.

    The device has the values in `cut` only a window at a time. Of those, what the ops are given and what is `kept`
    wait off the device. A value without rows of its own has one view, and a window is its part of that view.
    """

    members: Sequence[Axis | Pick]
    count: int  # of rows
    cut: Mapping[int, StorageRows | None]
    kept: Collection[int] = ()
    origins: Mapping[int, np.ndarray] = field(default_factory=dict)  # of members with fewer rows: where those are

    @cached_property
    def given(self) -> list[int]:
        made = {name for each in self.members for name in ends(each)[1]}
        return [name for name in self.cut if name not in made]

    def write(self, builder: Builder, count: int, sample: bool = False) -> None:
        """In so many windows, one after another. A `sample` has only the first two, which need as much room as any."""
        frames = Frames(builder, self.members[-1].op, self.given)
        overwrites = [(old, new) for each in self.members for old, new in each.op.writes if old in self.given]
        with frames.frame(overwrites=overwrites) if self.given or self.kept else contextlib.nullcontext():
            self.write_inside(frames, count, sample)
        frames.finish(self.kept)

    def write_inside(self, frames: Frames, count: int, sample: bool = False) -> None:
        """The same, in a frame that is open."""
        windows = spans(self.count, count)
        writer = StretchWriter(self, frames, len(windows))
        for start, stop in windows[: 2 if sample else None]:
            writer.window(WindowRows(start, stop))
        for collector in writer.all_collectors():
            collector.finish()

    def largest_step(self, builder: Builder, count: int) -> int:
        """The room that so many windows need, if whatever is not in use may leave the device."""
        self.write(trial := builder.trial(), count, sample=True)
        return max(trial.working_set(op) for op in trial.ops if op.target not in FRAMES)


class WindowRows(NamedTuple):
    """The rows of a window."""

    start: int
    stop: int
    later: Any = 0  # in a loop: by how many rows, in each trip


class StretchWriter:
    """Writes the ops of a stretch's windows."""

    def __init__(self, stretch: OpStretch, frames: Frames, windows: int = 0) -> None:
        self.stretch, self.frames, self.builder = stretch, frames, frames.builder
        self.collectors = {
            axis: {
                position: Collector(self.builder, axis, windows, position)
                for position, result in enumerate(axis.results)
                if result is not None and not (isinstance(result, Along) and result.ref.value in stretch.cut)
            }
            for axis in stretch.members
            if isinstance(axis, Axis)
        }
        self._pieces: dict[int, int] = {}  # of the window that is being written
        self._places: dict[int, tuple[Any, TensorLayout | None]] = {}  # where each starts in its whole, and its box

    def all_collectors(self) -> list[Collector]:
        return [collector for each in self.collectors.values() for collector in each.values()]

    def window(self, span: WindowRows) -> None:
        self._pieces, self._places = {}, {}
        for member in self.stretch.members:
            if isinstance(member, Pick):
                self._pick(member, span)
            else:
                self.run(member, self._among(member.size, span))

    def _among(self, rows: int, span: WindowRows) -> WindowRows:
        origins = self.stretch.origins.get(rows)
        return span if origins is None else WindowRows(*np.searchsorted(origins, span[:2]).tolist())

    def run(self, axis: Axis, span: WindowRows) -> None:
        op, collectors, (start, stop, _) = axis.op, self.collectors[axis], span

        def view(along: Along) -> Ref:
            cut = along.ref.value in self.stretch.cut and along.ref.layout.numel
            return (self._piece if cut else self.of_whole)(axis, along, span)

        args, kwargs = axis.bind(start, stop, view)
        if collectors and not axis.others:
            return collectors[0].add(start, stop, args, kwargs) if start < stop else None
        outputs = [
            collectors[at].piece(start, stop) if at in collectors else view(result) if type(result) is Along else None
            for at, result in enumerate(axis.results)
        ]
        if axis.states_layout and outputs and (first := outputs[0]):
            args = tuple(for_result(op, *pair, first.layout) for pair in zip(op.facts.arguments, args, strict=False))
        writes = [(self._pieces[old], self._overwritten(old, new)) for old, new in op.writes]
        self.builder.add(op, axis.target, args, kwargs, outputs, writes)
        for position, piece in enumerate(outputs):
            if piece is not None and position in collectors:
                collectors[position].take(start, stop, piece)
        for name in op.makes:
            if name in self.stretch.kept:
                self.frames.store(self._pieces[name], name, *self._places[name])

    def of_whole(self, axis: Axis, along: Along, span: WindowRows) -> Ref:
        """The window's view of a value that is whole on the device."""
        return Ref(along.ref.value, along.stretch(span.start, span.stop))

    def _overwritten(self, old: int, new: int) -> int:
        """The next version of a piece. Unless that is kept as a value of its own, it goes back where it came from."""
        piece = self._pieces[new] = self.builder.name(self.builder.values[self._pieces[old]])
        self._places[new] = self._places[old]
        if old in self.stretch.given and new not in self.stretch.cut:
            self.frames.store(piece, old, *self._places[old])
        return piece

    def _piece(self, axis: Axis, along: Along, span: WindowRows) -> Ref:
        (name, view), rows, width = along.ref, self.stretch.cut[along.ref.value], span.stop - span.start
        if rows is None:
            part = along.stretch(span.start, span.stop)
            box, layout = (None, part._replace(offset=0)) if along.is_outermost else (box_of(part), compacted(part))
            start, nbytes = part.offset * view.dtype.itemsize, layout.end_bytes
        else:
            start, nbytes = rows.base + (span.start + span.later) * rows.step, rows.row_bytes * width
            box, layout = rows.box(width), rows.shrunk(view, along.dim, width)
        if name not in self._pieces:
            self._places[name] = start, box
            if name in axis.op.fresh:
                label = self.builder.values[name].label if name in self.builder.values else axis.op.module
                self._pieces[name] = self.builder.name(Value(nbytes, view.dtype, label))
            else:
                self._pieces[name] = self.frames.fetch(name, start, nbytes, box)
        return Ref(self._pieces[name], layout)

    def _pick(self, pick: Pick, span: WindowRows) -> None:
        first, end, _ = self._among(pick.larger.shape[0], span)
        rows = pick.rows[slice(*self._among(len(pick.rows), span)[:2])] - first
        if len(rows) == end - first:
            self._pieces[pick.target] = self._pieces[pick.source]
            return
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        pairs = (starts, rows[starts]) if pick.spreads else (rows[starts], starts)
        runs = tuple(zip(*(column.tolist() for column in (*pairs, np.diff(starts, append=len(rows)))), strict=True))
        given, made = (len(rows), end - first) if pick.spreads else (end - first, len(rows))
        source = Ref(self._pieces[pick.source], pick.larger.narrow(0, 0, given))
        piece = self.builder.temporary(pick.larger.narrow(0, 0, made), pick.op.module)
        self.builder.add(pick.op, copy_rows, [source, made, runs], outputs=[piece])
        self._pieces[pick.target] = piece.value
