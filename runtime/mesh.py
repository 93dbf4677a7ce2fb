"""How the processes of a job are arranged, and where one of them stands."""

from __future__ import annotations

import math
from typing import NamedTuple

AXES = ("pipeline", "data", "shard", "tensor")  # the last varies fastest, so its groups share a machine


class Channel(NamedTuple):
    """A group of processes that make the same collectives in the same order."""

    name: str
    size: int
    position: int  # of this process
    span: int  # consecutive ranks that the group is spread over

    def __repr__(self) -> str:
        return f"<{self.name} {self.position} of {self.size}>"


class Mesh(NamedTuple):
    pipeline: int = 1
    data: int = 1
    shard: int = 1
    tensor: int = 1
    rank: int = 0

    @property
    def world(self) -> int:
        return math.prod(self[: len(AXES)])

    def stride(self, axis: str) -> int:
        return math.prod(self[AXES.index(axis) + 1 : len(AXES)])

    def position(self, axis: str) -> int:
        return self.rank // self.stride(axis) % self[AXES.index(axis)]

    def channel(self, axis: str, name: str = "") -> Channel:
        size = self[AXES.index(axis)]
        return Channel(name or axis, size, self.position(axis), size * self.stride(axis))

    def at_stage(self, stage: int) -> Mesh:
        return self._replace(rank=self.rank + (stage - self.position("pipeline")) * self.stride("pipeline"))

    def groups(self, *axes: str) -> list[list[int]]:
        """The ranks that differ only along `axes`, group by group."""
        found: dict[tuple[int, ...], list[int]] = {}
        for rank in range(self.world):
            other = self._replace(rank=rank)
            found.setdefault(tuple(other.position(axis) for axis in AXES if axis not in axes), []).append(rank)
        return list(found.values())

    def __str__(self) -> str:
        sizes = ((axis, self[AXES.index(axis)]) for axis in ("data", "shard", "tensor", "pipeline"))
        return ", ".join(f"{axis}={size}" for axis, size in sizes if size > 1) or "one process"
