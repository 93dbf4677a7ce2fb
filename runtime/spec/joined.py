"""How several ops become one launch: updates, or an op over lists that was recorded an item at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from partitioner.runtime.spec.ops import adam, sgd, together

Version = TypeVar("Version")


def joined_call(target: Any, rows: Sequence[tuple[Any, ...]]) -> tuple[Any, tuple[Any, ...]]:
    """The target and the arguments that stand for one call of `target` with each of the `rows`."""
    if target is adam or target is sgd:
        return together, ([list(row) for row in rows],)
    columns = zip(*rows, strict=True)
    return target, tuple(
        [item for one in each for item in one] if type(each[0]) is list else each[0] for each in columns
    )


def joined_writes(writes: Iterable[tuple[Version, Version]]) -> list[tuple[Version, Version]]:
    """From each storage's first version to its last, since a flag is written by every item."""
    origins: dict[Version, Version] = {}
    for old, new in writes:
        origins[new] = origins.pop(old, old)
    return [(old, new) for new, old in origins.items()]


def same_number(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, int | float | tuple) and one == other)
