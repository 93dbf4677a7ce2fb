"""Make one launch of several: of updates, or of an op over lists that was recorded an item at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from partitioner.runtime.memory.buffers import Operand, Slot
from partitioner.runtime.spec.joined import joined_call, joined_writes, same_number
from partitioner.runtime.spec.ops import adam, sgd
from partitioner.runtime.spec.updates import HYPER, SCALE


class JoinedCall(NamedTuple):
    """A launch that is waiting to go in one kernel with the next ones."""

    op: int
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None
    out: Sequence[Operand | None]
    writes: Sequence[tuple[Slot, Slot]]
    scratch: int


def runs(calls: Sequence[JoinedCall]) -> Iterator[Sequence[JoinedCall]]:
    """The stretches that can be one launch. That depends on their run-time numbers, which no plan knows."""
    start = 0
    for end in range(1, len(calls) + 1):
        if end == len(calls) or not _alike(calls[end - 1], calls[end]):
            yield calls[start:end]
            start = end


def merged(calls: Sequence[JoinedCall]) -> JoinedCall:
    first = calls[0]
    if len(calls) == 1:
        return first
    target, args = joined_call(first.target, [call.args for call in calls])
    out = [operand for call in calls for operand in call.out]
    writes = joined_writes(pair for call in calls for pair in call.writes)
    return first._replace(target=target, args=args, out=out, writes=writes, scratch=sum(one.scratch for one in calls))


def _alike(one: JoinedCall, other: JoinedCall) -> bool:
    def same(ours: Any, theirs: Any) -> bool:
        if type(ours) is not type(theirs):
            return False
        if type(ours) is list:
            return list(map(_dtype, ours)) == list(map(_dtype, theirs))
        if type(ours) is Operand:
            return ours == theirs or (ours.layout == theirs.layout and (ours.slot, theirs.slot) in one.writes)
        return same_number(ours, theirs)

    if len(one.args) != len(other.args) or list(one.kwargs or ()) != list(other.kwargs or ()):
        return False
    if one.target in (adam, sgd):
        numbers = all(same(one.args[position], other.args[position]) for position in (SCALE, HYPER))
        return (
            numbers
            and _is_aligned(one)
            and _is_aligned(other)
            and list(map(_kind, one.args)) == list(map(_kind, other.args))
        )
    named = zip((one.kwargs or {}).values(), (other.kwargs or {}).values(), strict=True)
    return all(map(same, one.args, other.args)) and all(type(a) is not list and same(a, b) for a, b in named)


def _is_aligned(update: JoinedCall) -> bool:
    """One that is not takes a kernel of its own."""
    layouts = [arg.layout for arg in update.args if type(arg) is Operand and arg.layout.dtype.itemsize > 1]
    return layouts[0].dense and all(layout.stride == layouts[0].stride for layout in layouts if layout.shape)


def _dtype(item: Any) -> Any:
    return item.layout.dtype if type(item) is Operand else type(item)


def _kind(item: Any) -> Any:
    """Coded state also says how long its blocks are."""
    return _dtype(item), item.layout.shape[1:] if type(item) is Operand and item.layout.dtype.itemsize == 1 else None
