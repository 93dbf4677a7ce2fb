"""How the processes of a job are arranged, and where one of them stands."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

AXES = ("pipeline", "data", "shard", "tensor")  # the last varies fastest, so its groups share a machine
# The digits of a rank that each group varies. The last two groups are the replicas that have the same experts.
DIGITS = {
    "pipeline": (0,), "data": (1, 2), "shard": (3, 4), "tensor": (5,),
    "expert": (2, 4), "expert data": (1,), "expert shard": (3,),
}  # fmt: skip


class Channel(NamedTuple):
    """A group of processes that make the same collectives in the same order."""

    name: str
    size: int
    position: int  # of this process
    span: int  # consecutive ranks that the group is spread over

    def __repr__(self) -> str:
        return f"<{self.name} {self.position} of {self.size}>"


class Mesh(NamedTuple):
    """The size of each axis of a layout, and this process's rank in it."""

    pipeline: int = 1
    data: int = 1
    shard: int = 1
    tensor: int = 1
    rank: int = 0
    expert: int = 1

    @property
    def world(self) -> int:
        return math.prod(self[: len(AXES)])

    @property
    def _radices(self) -> tuple[int, ...]:
        """A rank is a number of six digits. An expert group takes as much of the shard axis as it can."""
        within = math.gcd(self.expert, self.shard)
        across = self.expert // within
        return self.pipeline, self.data // across, across, self.shard // within, within, self.tensor

    def _stride(self, digit: int) -> int:
        return math.prod(self._radices[digit + 1 :])

    def _digit(self, digit: int) -> int:
        return self.rank // self._stride(digit) % self._radices[digit]

    def size(self, axis: str) -> int:
        return math.prod(self._radices[digit] for digit in DIGITS[axis])

    def position(self, axis: str) -> int:
        return functools.reduce(lambda high, digit: high * self._radices[digit] + self._digit(digit), DIGITS[axis], 0)

    def channel(self, axis: str, name: str = "") -> Channel:
        first = next((digit for digit in DIGITS[axis] if self._radices[digit] > 1), DIGITS[axis][0])
        return Channel(name or axis, self.size(axis), self.position(axis), self._stride(first - 1))

    def at_stage(self, stage: int) -> Mesh:
        return self._replace(rank=self.rank + (stage - self.position("pipeline")) * self._stride(0))

    def groups(self, *axes: str) -> list[list[int]]:
        """The ranks that differ only along `axes`, group by group."""
        fixed = set(range(len(self._radices))).difference(*(DIGITS[axis] for axis in axes))
        found: dict[tuple[int, ...], list[int]] = {}
        for rank in range(self.world):
            found.setdefault(tuple(map(self._replace(rank=rank)._digit, fixed)), []).append(rank)
        return list(found.values())

    def __str__(self) -> str:
        sizes = ((axis, self.size(axis)) for axis in ("data", "shard", "tensor", "pipeline", "expert"))
        return ", ".join(f"{axis}={size}" for axis, size in sizes if size > 1) or "one process"


class Partial(NamedTuple):
    """Each process has a term, and the true value is this function of them all."""

    how: str  # "sum", "mean", "max" or "norm"
    order: float = 0  # of a norm


SUM, MEAN, MAX = Partial("sum"), Partial("mean"), Partial("max")


def first_experts(count: int, processes: int) -> list[int]:
    """Each process's first expert by `owner_of_expert`, and then their number."""
    return [-(-position * count // processes) for position in range(processes + 1)]


def owner_of_expert(expert: int, count: int, processes: int) -> int:
    return expert * processes // count
