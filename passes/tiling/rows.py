"""Rows of storages, and ops that work on each row alone.

Rows belong to a storage, so they pass through every view of it. If they are tokens, a row of a tensor that is laid out
as (batch, head, token, width) lies in one run for each head of each sample.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from partitioner.passes.ir.graph import Op, Ref, Value
from partitioner.passes.tiling.lines import SUMS_IN_PLACE, FreeLine, along_line, length_of, lines, views_of
from partitioner.passes.tiling.rules import Axis
from partitioner.runtime.spec.tensor_layout import TensorLayout


class StorageRows(NamedTuple):
    """From its byte `base` on, a storage is so many `runs`, in each of which `length` rows take `step` bytes each."""

    length: int
    step: int
    runs: int = 1
    base: int = 0

    @property
    def row_bytes(self) -> int:
        return self.step * self.runs

    def box(self, width: int) -> TensorLayout | None:
        shape, stride = (self.runs, width * self.step), (self.length * self.step, 1)
        return TensorLayout(torch.uint8, shape, stride) if self.runs > 1 else None

    def shrunk(self, view: TensorLayout, dim: int, width: int) -> TensorLayout:
        """The same view, of a window of `width` rows."""
        step = self.step // view.dtype.itemsize
        period = self.length * step
        run, offset = divmod(view.offset - self.base // view.dtype.itemsize, period)
        stride = tuple(
            each if d == dim or each % period else each // self.length * width for d, each in enumerate(view.stride)
        )
        return shorter(view, dim, self.length, width)._replace(stride=stride, offset=run * width * step + offset)


def shorter(view: TensorLayout, dim: int, count: int, width: int) -> TensorLayout:
    return view.narrow(dim, 0, view.shape[dim] // count * width)


def rows_of(view: TensorLayout, dim: int, count: int, inner: int, nbytes: int) -> StorageRows | None:
    """If each of `count` rows is `inner` neighbouring indices of a dimension, and shares no byte with another."""
    size, item, step = view.shape[dim], view.dtype.itemsize, inner * view.stride[dim]
    period = count * step
    others = [(n, each) for d, (n, each) in enumerate(zip(view.shape, view.stride, strict=True)) if d != dim and n > 1]
    reach = step - view.stride[dim] + sum((n - 1) * each for n, each in others if each % period)
    if view.offset < 0 or view.offset % step + reach >= step:
        return None
    if not nbytes % (period * item) and view.offset % period < step:
        return StorageRows(count, step * item, nbytes // (period * item))
    base = view.offset // step * step
    once = size == count * inner and all(each < period for _, each in others)
    return StorageRows(count, step * item, base=base * item) if once and (base + period) * item <= nbytes else None


@dataclass(frozen=True, eq=False)
class Member:
    """An op that is cut along one of its lines."""

    op: Op
    line: FreeLine
    count: int
    inner: int  # the indices of the line that each row has side by side
    rows: dict[int, StorageRows]  # of each value that is cut, the versions that it makes included
    whole: frozenset[int]  # the operands that stay on the device
    sums: tuple[Ref, ...]  # the results that every window adds to

    @cached_property
    def axis(self) -> Axis:
        return along_line(self.op, self.line, self.count, self.inner)


def member(op: Op, line: FreeLine, count: int, inner: int, values: Mapping[int, Value]) -> Member | None:
    results = [ref for ref in op.outputs if ref is not None]
    rows: dict[int, StorageRows] = {}
    whole = set()
    for ref, dim in zip(views_of(op), (*line.operands, *line.results), strict=True):
        if dim is not None and ref.layout.shape[dim] % (count * inner):
            return None
        if dim is not None and not ref.layout.numel:  # each window has an empty tensor of its own
            continue
        if dim is None or not ref.layout.stride[dim] or values[ref.value].lent:
            whole.add(ref.value)
            continue
        own = rows_of(ref.layout, dim, count, inner, values[ref.value].nbytes)
        if own is None or rows.setdefault(ref.value, own) != own:
            return None
    sums = [ref for ref in results if ref.value in whole]
    for old, new in op.writes:
        if op.target in SUMS_IN_PLACE:
            sums.append(op.refs[0])
            whole.remove(old)
        elif old in rows and not values[old].weight:
            rows[new] = rows[old]
        else:
            return None
    made = [name for name in op.makes if name in rows]
    if any(values[name].lent for name in op.makes) or not rows or not whole.isdisjoint(rows):
        return None
    if any(rows[name].row_bytes * count != values[name].nbytes for name in made):
        return None
    return Member(op, line, count, inner, rows, frozenset(whole.difference(op.fresh)), tuple(sums))


def alone(op: Op, values: Mapping[int, Value]) -> Iterator[Member]:
    """The ways to cut an op by itself."""
    for line in lines(op):
        if (count := length_of(op, line)) > 1 and (found := member(op, line, count, 1, values)):
            yield found


class Spreader:
    """Follows the rows of one value through all the ops that treat them apart."""

    def __init__(self, ops: Iterable[Op], values: Mapping[int, Value]) -> None:
        self.values = values
        self.lines = {op: found for op in ops if (found := lines(op))}
        self.users: defaultdict[int, list[Op]] = defaultdict(list)
        for op in self.lines:
            for name in op.reads + op.makes:
                self.users[name].append(op)

    def seeds(self, op: Op) -> set[tuple[int, int, int]]:
        """(value, count, step) for each dimension of any view of the op's largest value."""
        name = max(op.reads + op.fresh, key=lambda name: self.values[name].size * (not self.values[name].weight))
        views = (ref.layout for user in self.users[name] for ref in views_of(user) if ref.value == name)
        dims = ((n, step * view.dtype.itemsize) for view in views for n, step in zip(view.shape, view.stride))  # noqa: B905
        return {(name, count, step) for count, step in dims if count > 1 and step}

    def spread(self, first: int, count: int, step: int) -> dict[Op, Member]:
        """A product that is reached through its second factor waits, in case its first has rows too."""
        members: dict[Op, Member] = {}
        rows: dict[int, StorageRows] = {}
        reached, waiting = deque([(first, step)]), deque[Member]()

        def accept(found: Member) -> None:
            if found.op not in members and all(rows.get(name, own) == own for name, own in found.rows.items()):
                members[found.op] = found
                reached.extend((name, own.step) for name, own in found.rows.items() if name not in rows)
                rows.update(found.rows)

        while reached or waiting:
            if not reached:
                accept(waiting.popleft())
                continue
            name, step = reached.popleft()
            for op in self.users[name]:
                if op not in members and (found := self._through(op, name, count, step)):
                    (waiting.append if found.line.crosswise else accept)(found)
        return members

    def _through(self, op: Op, name: int, count: int, step: int) -> Member | None:
        name = next((old for old, new in op.writes if new == name), name)
        position, view = next((i, ref.layout) for i, ref in enumerate(views_of(op)) if ref.value == name)
        for line in self.lines[op]:
            dim = (*line.operands, *line.results)[position]
            if dim is not None and view.stride[dim]:
                inner, rest = divmod(step, view.stride[dim] * view.dtype.itemsize)
                if inner and not rest and (found := member(op, line, count, inner, self.values)):
                    return found
        return None
