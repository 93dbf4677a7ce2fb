"""Run one op in tiles, so that its large operands and its result only visit the device a window at a time.

Two marker ops frame the tiles. `open_windows` needs the large values off the device, and makes each window
there a value of its own, which the scheduler then moves as it moves any other. `close_windows` needs the
written windows back, and makes the new versions of the wholes.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from partitioner.passes.constants import MIN_TILE_BYTES, WHOLE_OPERAND_SHARE
from partitioner.passes.ir.graph import Op, Ref, Value
from partitioner.passes.tiling.builder import MAX_PIECES, Builder, Collector, spans
from partitioner.passes.tiling.rules import Along, Axis
from partitioner.runtime.spec.tensor_layout import TensorLayout


class Window(NamedTuple):
    """A value that is some of another's bytes."""

    piece: int
    whole: int
    start: int  # in bytes


def open_windows(wholes: list[Ref], windows: tuple[Window, ...], written: tuple[int, ...]) -> None:
    raise NotImplementedError("a marker in schedules")


def close_windows(wholes: list[Ref], pieces: list[Ref]) -> None:
    raise NotImplementedError("a marker in schedules")


def tears(frame: Op) -> bool:
    """Whether it opens windows that are written in place, so that an error before they close leaves a mixture."""
    return frame.target is open_windows and not set(frame.reads).isdisjoint(frame.args[2])


def _is_outermost(along: Along) -> bool:
    """Whether each stretch of the dimension is a range of bytes that no other stretch shares."""
    layout = along.ref.layout
    return bool(layout.stride[along.dim] >= layout.narrow(along.dim, 0, 1).span)


class Tiling:
    """Which values an axis would stream, and into how many tiles at most."""

    def __init__(self, axis: Axis, values: Mapping[int, Value], number: int = 0) -> None:
        """`number` is the axis's place among those of its op."""
        self.axis, self.op, self.number = axis, axis.op, number
        uses: defaultdict[int, set[Along | Ref]] = defaultdict(set)
        for leaf in (*axis.leaves(), *axis.results):
            ref = leaf.ref if type(leaf) is Along else leaf
            if type(ref) is Ref and leaf is not None:
                uses[ref.value].add(leaf)
        sizes = {
            name: values[name].size
            for name, (leaf, *others) in uses.items()
            if not others and type(leaf) is Along and _is_outermost(leaf) and values[name].size
        }
        # A write to a whole on the device could not be undone, or finished, after an error between tiles.
        self.written = dict(self.op.writes)
        largest = max(sizes.values(), default=0)
        self.streamed = {
            name for name, size in sizes.items() if name in self.written or size * WHOLE_OPERAND_SHARE >= largest
        }
        possible = self.streamed.issuperset(self.written)
        self.most = possible * min(MAX_PIECES, axis.size, sum(sizes[name] for name in self.streamed) // MIN_TILE_BYTES)

    def write(self, builder: Builder, count: int, sample: bool = False) -> list[Op]:
        """A `sample` has only the first two tiles, which need as much room as any."""
        axis, op = self.axis, self.op
        stretches = spans(axis.size, count)
        collectors = {
            position: Collector(builder, axis, len(stretches), position)
            for position, result in enumerate(axis.results)
            if result is not None and not (isinstance(result, Along) and result.ref.value in self.streamed)
        }
        # A result goes by another name until it is whole.
        draft_of = {name: builder.name(builder.values[name]) for name in op.fresh if name in self.streamed}
        drafts = {draft: name for name, draft in draft_of.items()}
        given: list[Window] = []
        made: list[Window] = []

        def window(ref: Ref, pieces: dict[int, Ref], windows: list[Window]) -> Ref:
            if ref.value not in self.streamed and ref.value not in drafts:
                return ref
            if ref.value not in pieces:
                pieces[ref.value] = builder.temporary(ref.layout, builder.values[ref.value].label)
                windows.append(
                    Window(pieces[ref.value].value, ref.value, ref.layout.offset * ref.layout.dtype.itemsize)
                )
            return pieces[ref.value]

        def output(position: int, start: int, stop: int) -> Ref | None:
            if position in collectors:
                return collectors[position].piece(start, stop)
            if not isinstance(result := axis.results[position], Along):
                return None
            return window(Ref(draft_of[result.ref.value], result.stretch(start, stop)), {}, made)

        for start, stop in stretches[: 2 if sample else None]:
            pieces: dict[int, Ref] = {}
            args, kwargs = axis.bind(start, stop, functools.partial(window, pieces=pieces, windows=given))
            if collectors and not axis.others:
                collectors[0].add(start, stop, args, kwargs)
                continue
            outputs, writes = [output(position, start, stop) for position in range(len(axis.results))], []
            for old in (w for w in given[-len(pieces) :] if w.whole in self.written):
                made.append(old._replace(piece=builder.name(builder.values[old.piece])))
                writes.append((old.piece, made[-1].piece))
            builder.add(op, axis.target, args, kwargs, outputs, writes)
            for position, piece in enumerate(outputs):
                if piece is not None and position in collectors:
                    collectors[position].take(start, stop, piece)
        for collector in collectors.values():
            collector.finish()

        def refs(names: list[int]) -> list[Ref]:
            return [
                Ref(name, TensorLayout.flat(builder.values[name].dtype, builder.values[name].nbytes)) for name in names
            ]

        wholes = sorted(self.streamed.intersection(op.reads))
        changed = (*self.written.items(), *drafts.items())
        builder.add(op, close_windows, [refs([*wholes, *drafts]), refs([w.piece for w in made])], writes=changed)
        args = refs(wholes), (*given, *made), tuple(old for old, _ in changed)
        fresh = refs([*drafts, *(w.piece for w in given)])
        builder.ops.insert(0, replace(builder.ops[-1], target=open_windows, args=args, outputs=tuple(fresh), writes=()))
        return builder.take(op.completes)
