"""Where a value is, among the processes of a job."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from partitioner.passes.ir.graph import Ref
from partitioner.runtime.spec.coding import STATE_BLOCK, Coding
from partitioner.runtime.spec.mesh import Mesh, Partial
from partitioner.runtime.spec.tensor_layout import TensorLayout

SHARDS_STATE, SHARDS_GRADIENT, SHARDS_WEIGHT = 1, 2, 3  # ZeRO's stages


class Bounds(NamedTuple):
    """Process `i` has the elements from `edges[i]` to `edges[i + 1]`."""

    edges: tuple[int, ...]

    @classmethod
    def even(cls, numel: int, count: int) -> Bounds:
        """No block of 8-bit state is parted."""
        blocks = -(-numel // STATE_BLOCK)
        return cls(tuple(min(numel, i * blocks // count * STATE_BLOCK) for i in range(count + 1)))


class Unreduced(NamedTuple):
    """A gradient of this replica's data alone. Its true value is the mean over the replicas."""

    scatter: bool  # each is to get only its shard of that


class Stages(NamedTuple):
    """The stages of a pipeline that have a value."""

    mask: int  # a bit for each stage that has it
    terms: bool = False  # each of those has one term of a sum


class Owned(NamedTuple):
    """One process of an expert group has it."""

    position: int
    routed: bool = False  # it comes of the whole group's tokens


class Spread(NamedTuple):
    """Each axis in turn divides what the one before has left. None is whole."""

    tensor: int | Partial | None = None  # runs of this many elements go to the processes in turn
    pipeline: Stages | None = None
    stack: Bounds | Partial | None = None  # the expert axis, for what has a part for each expert
    expert: Owned | Partial | None = None
    expert_shard: Bounds | Unreduced | Partial | None = None
    expert_data: Unreduced | None = None
    shard: Bounds | Unreduced | Partial | None = None
    data: Unreduced | None = None
    coding: Coding | None = None

    def stretch(self, mesh: Mesh, numel: int) -> tuple[int, int]:
        """This process's elements, of those that the tensor axis leaves it."""
        low, high = 0, numel
        for axis, bounds in (("expert", self.stack), ("expert shard", self.expert_shard), ("shard", self.shard)):
            if type(bounds) is Bounds:
                low, high = [low + edge for edge in bounds.edges[mesh.position(axis) :][:2]]
        return low, high


class WeightPlacement(NamedTuple):
    """What was decided for a weight when it was first used."""

    chunk: int | None = None
    stages: Stages | None = None
    level: int = 0
    state8: bool = False
    reason: str = ""  # why the tensor axis leaves it whole
    owner: int | None = None  # of an expert's weight
    stack: Bounds | None = None  # of a weight that grouped products take

    @property
    def of_experts(self) -> bool:
        return self.owner is not None or self.stack is not None

    @property
    def shard_axis(self) -> str:
        return "expert shard" if self.of_experts else "shard"


def deliver(values: list[torch.Tensor]) -> None:
    """The last op of each graph. Every process needs these whole."""


def covers(ref: Ref, nbytes: int) -> bool:
    """Whether it views each element of a storage once."""
    return ref.layout.dense and not ref.layout.offset and ref.layout.end_bytes == nbytes


def row(dtype: torch.dtype, numel: int, offset: int = 0) -> TensorLayout:
    return TensorLayout(dtype, (numel,), (1,), offset)


State = Any  # one field of a Spread
