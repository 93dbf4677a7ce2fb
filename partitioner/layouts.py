"""`Layout`: how the processes of a job share a step."""

from __future__ import annotations

import os
from dataclasses import dataclass

import torch.distributed as dist

from partitioner.runtime.mesh import AXES, Mesh

MAX_PROCESSES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The four sizes multiply to the number of processes.

    data: replicas that see different data, and average their gradients.
    shard: more of them, which also divide optimizer state, gradients and weights between them, as ZeRO does.
    tensor: processes that split each layer's matrices, as Megatron does.
    pipeline: stages, each with a stretch of the model.
    """

    data: int = 1
    shard: int = 1
    tensor: int = 1
    pipeline: int = 1

    def __post_init__(self) -> None:
        for axis in AXES:
            size = getattr(self, axis)
            if type(size) is not int:
                raise TypeError(f"Layout({axis}=...) is a number of processes, not a {type(size).__name__}.")
            if size < 1:
                raise ValueError(f"Layout({axis}={size}) is not valid: each size is 1 or more.")
        if self.data_ranks * self.tensor * self.pipeline > MAX_PROCESSES:
            raise ValueError(f"{self} has more than {MAX_PROCESSES:,} processes.")

    @property
    def data_ranks(self) -> int:
        """How many parts the data is in."""
        return self.data * self.shard

    @property
    def data_rank(self) -> int:
        """The part that this process is to be fed."""
        mesh = self._mesh(dry=True)
        return mesh.position("data") * self.shard + mesh.position("shard")

    def _mesh(self, dry: bool = False, rank: int | None = None) -> Mesh:
        """Without a job, a dry run is for the first process."""
        mesh = Mesh(self.pipeline, self.data, self.shard, self.tensor)
        if rank is not None:
            return mesh._replace(rank=rank)
        if dist.is_available() and dist.is_initialized():
            rank, world = dist.get_rank(), dist.get_world_size()
        else:
            rank, world = (int(os.environ.get(name, default)) for name, default in (("RANK", 0), ("WORLD_SIZE", 1)))
        if world != mesh.world and (world > 1 or not dry):
            raise ValueError(
                f"the layout ({mesh}) is for {mesh.world} process{'es' * (mesh.world > 1)}, and this job has {world}. "
                f"Start it with torchrun --nproc-per-node {mesh.world}, or make the sizes multiply to {world}."
            )
        return mesh._replace(rank=rank)
