"""The frames around pieces of work whose large operands and results only visit the device a window at a time.

`open_windows` needs the large values off the device, and makes each window there a value of its own, which the
scheduler then moves as it moves any other. `close_windows` needs the written windows back, and makes the new versions
of the wholes. A frame may be a loop: its steps then run once for each of its trips, on windows that start elsewhere.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from partitioner.passes.ir.graph import Op, Ref, Value
from partitioner.passes.tiling.builder import Builder
from partitioner.runtime.spec.boxes import compacted
from partitioner.runtime.spec.ops import copy_window
from partitioner.runtime.spec.tensor_layout import TensorLayout


class Window(NamedTuple):
    """A value that is some of another's bytes."""

    piece: int
    whole: int
    start: Any  # in bytes. In a loop it is an array, with an entry for each trip.


class FrameTerms(NamedTuple):
    """What a frame asks of the scheduler, beside its windows."""

    held: tuple[int, ...] = ()  # values that are on the device at this end of it
    spare: int = 0  # the bytes that a loop's steps take, beside those
    carried: tuple[tuple[int, int], ...] = ()  # of each sum: its version when a trip begins, and when it ends
    tears: bool = False  # it writes in place, so that an error before it closes leaves a mixture


def open_windows(wholes: list[Ref], windows: tuple[Window, ...], written: tuple[int, ...], terms: FrameTerms) -> None:
    raise NotImplementedError("a marker in schedules")


def close_windows(wholes: list[Ref], pieces: list[Ref], terms: FrameTerms) -> None:
    raise NotImplementedError("a marker in schedules")


FRAMES = (open_windows, close_windows)
_NO_TERMS = FrameTerms()


def terms_of(op: Op) -> FrameTerms:
    return op.args[-1] if op.target in FRAMES else _NO_TERMS


def tears(frame: Op) -> bool:
    return terms_of(frame).tears


def local_peak(ops: Sequence[Op], values: Mapping[int, Value], outer: Collection[int]) -> int:
    """The most that the ops' values take at once, apart from the `outer` ones, if none waits on the device."""
    last = {name: op for op in ops for name in op.reads + op.makes}
    here, apart, used, peak = set[int](), set(outer), 0, 0
    for op in ops:
        apart.update(new for old, new in op.writes if old in apart)
        arriving = set(op.reads + op.fresh) - here - apart
        used += sum(values[name].size for name in arriving)
        peak = max(peak, used + op.scratch)
        here |= arriving
        for old, new in op.writes:
            if old in here:
                here ^= {old, new}
        leaving = {name for name in op.reads + op.makes if name in here and last[name] is op}
        used -= sum(values[name].size for name in leaving)
        here -= leaving
    return peak


def in_trips(count: int, unrolled: int) -> Iterator[np.ndarray]:
    """The numbers below `count`, as a loop and what is left over. Each has a row for each trip."""
    looped = count // unrolled * unrolled if count >= 2 * unrolled else 0
    if looped:
        yield np.arange(looped).reshape(-1, unrolled)
    if looped < count:
        yield np.arange(looped, count).reshape(1, -1)


class Frames:
    """Writes the frames of one piece of work, one after another. A result goes by other names until it is whole."""

    def __init__(self, builder: Builder, like: Op, wholes: Iterable[int], held: Iterable[int] = ()) -> None:
        """The `wholes` are off the device throughout, and the `held` values on it.

        None of them is freed before the last frame closes, so the work can begin again after an error.
        """
        self.builder, self.like, self.wholes, self.held = builder, like, sorted(wholes), tuple(held)
        self.sums: dict[int, int] = {}  # the latest version of each, which stays on the device from trip to trip
        self.need = 0  # the most that any frame takes of the device, if it is asked to `measure`
        self._drafts: dict[int, int] = {}  # the latest version of each result
        self._closed_by: dict[int, int] = {}  # where the frame that made that version ends
        self._given: list[Window] = []
        self._made: list[Window] = []
        self._filled: set[int] = set()

    def draft(self, result: int) -> int:
        if result not in self._drafts:
            self._drafts[result] = self.builder.name(self.builder.values[result], in_loop=False)
        return self._drafts[result]

    def fetch(self, whole: int, start: Any, nbytes: int, box: TensorLayout | None = None) -> int:
        """The name of a window on an operand, or on what earlier frames have made of a result."""
        value = self.builder.values[whole]
        piece = self.builder.name(Value(nbytes, value.dtype, value.label, box=box))
        self._given.append(Window(piece, self._drafts.get(whole, whole), self._starts(start)))
        return piece

    def copy(self, like: Op, first: Ref, start: np.ndarray) -> Ref:
        """A window on a plain tensor of the user's, which cannot move. It is `start` elements on from the `first`."""
        view = first.layout
        own = view._replace(
            shape=tuple(size if step else 1 for size, step in zip(view.shape, view.stride, strict=True))
        )
        piece = self.builder.temporary(compacted(own), self.builder.values[first.value].label)
        args = Ref(first.value, own), self._starts(start), list(piece.layout.stride)
        self.builder.add(like, copy_window, args, outputs=[piece])
        return Ref(piece.value, piece.layout._replace(shape=view.shape))

    def store(self, piece: int, whole: int, start: Any, box: TensorLayout | None = None) -> None:
        """Make a value that this frame computes a window on a result, or on an operand that it overwrites."""
        if box is not None:
            self.builder.values[piece] = replace(self.builder.values[piece], box=box)
        self._made.append(Window(piece, whole if whole in self.wholes else self.draft(whole), self._starts(start)))

    def fill(self, result: int) -> int:
        """The name of a result that an op of this frame writes by itself, where it is."""
        self._filled.add(self.draft(result))
        return self.draft(result)

    @contextlib.contextmanager
    def frame(
        self, trips: int = 1, overwrites: Iterable[tuple[int, int]] = (), tearing: bool = False, measure: bool = False
    ) -> Iterator[None]:
        """Around the ops that are added meanwhile. It `overwrites` operands, which tears them."""
        builder, first, sums, begun = self.builder, len(self.builder.ops), dict(self.sums), dict(self._drafts)
        builder.trips = trips
        yield
        builder.trips = 1
        given, made, self._given, self._made = self._given, self._made, [], []
        stored, self._filled = {window.whole for window in made} | self._filled, set()
        changed = list(overwrites)
        tearing = tearing or bool(changed)
        drafts = list(self._drafts.values())
        for result, draft in self._drafts.items():
            if draft in stored:
                self._drafts[result] = builder.name(builder.values[draft])
                self._closed_by[result] = len(builder.ops) + 1
                changed.append((draft, self._drafts[result]))
        held, spare = (*self.held, *sums.values()), 0
        if measure or trips > 1:
            spare = local_peak(builder.ops[first:], builder.values, held)
            self.need = max(self.need, spare + sum(builder.values[name].size for name in held))
        carried = tuple((sums[name], last) for name, last in self.sums.items() if trips > 1)
        closing = self._refs([*self.wholes, *drafts]), self._refs(w.piece for w in made)
        builder.add(self.like, close_windows, [*closing, FrameTerms((*self.held, *self.sums.values()))], writes=changed)
        builder.ops[-1] = close = replace(builder.ops[-1], trips=trips)
        terms = FrameTerms(held, spare * (trips > 1), carried, tearing)
        args = self._refs([*self.wholes, *begun.values()]), (*given, *made), tuple(old for old, _ in changed), terms
        fresh = self._refs([*drafts[len(begun) :], *(w.piece for w in given)])
        builder.ops.insert(first, replace(close, target=open_windows, args=args, outputs=tuple(fresh), writes=()))

    def finish(self, results: Iterable[int]) -> None:
        """Give these their own names. No frame after the last that wrote one may have a window on it."""
        ops = self.builder.ops
        names = {self._drafts[result]: result for result in results}

        def named(refs: list[Ref]) -> list[Ref]:
            return [ref._replace(value=names.get(ref.value, ref.value)) for ref in refs]

        for position in range(min((self._closed_by[result] for result in names.values()), default=len(ops)), len(ops)):
            if (op := ops[position]).target in FRAMES:
                writes = tuple((old, names.get(new, new)) for old, new in op.writes)
                ops[position] = replace(op, args=(named(op.args[0]), *op.args[1:]), writes=writes)

    def _refs(self, names: Iterable[int]) -> list[Ref]:
        values = self.builder.values
        return [Ref(name, TensorLayout.flat(values[name].dtype, values[name].nbytes)) for name in names]

    def _starts(self, start: Any) -> Any:
        trips = self.builder.trips
        return np.broadcast_to(start, trips) if trips > 1 else start if type(start) is int else start.item()
