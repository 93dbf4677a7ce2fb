"""`Layout`: how the processes of a job share a step."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields

from partitioner.runtime.distributed.joining import join_job, place_in_job
from partitioner.runtime.spec.mesh import AXES, Mesh

MAX_PROCESSES = 1 << 20


@dataclass(frozen=True, kw_only=True, repr=False)
class Layout:
    """How the processes of a job share a step. The first four sizes multiply to the number of processes that train.

    Args:
        data: The number of replicas that see different data, and average their gradients.
        shard: More such replicas, which also divide optimizer state, gradients and weights between them, as ZeRO does.
        tensor: The number of processes that split each layer's matrices, as Megatron does.
        pipeline: The number of stages, each of which has one part of the model.
        expert: How many of the data and shard processes share out the experts of each mixture.
        servers: Further processes, the job's last, which only hold the rows of each `nn.TieredEmbeddingBag`.

    Example:
        >>> partitioner.Layout(data=2, shard=4, tensor=2).data_ranks
        8
    """

    data: int = 1
    shard: int = 1
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    servers: int = 0

    def __post_init__(self) -> None:
        for axis in (*AXES, "expert", "servers"):
            size = getattr(self, axis)
            if type(size) is not int:
                raise TypeError(f"Layout({axis}=...) is a number of processes, not a {type(size).__name__}.")
            if size < (least := int(axis != "servers")):
                raise ValueError(f"Layout({axis}={size}) is not valid: it must be {least} or more.")
        if self.data_ranks * self.tensor * self.pipeline + self.servers > MAX_PROCESSES:
            raise ValueError(f"{self} has more than {MAX_PROCESSES:,} processes.")
        if self.data_ranks % self.expert:
            raise ValueError(
                f"Layout(expert={self.expert}) must divide data x shard, which is {self.data_ranks}: processes that "
                f"see different data share the experts, as in Layout(data={self.expert}, expert={self.expert})."
            )

    def __repr__(self) -> str:
        given = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return f"Layout({', '.join(f'{name}={getattr(self, name)}' for name in given)})"

    @property
    def data_ranks(self) -> int:
        """The number of parts that the data is divided into."""
        return self.data * self.shard

    @property
    def data_rank(self) -> int:
        """The part of the data that this process is to be fed."""
        mesh = self._mesh(dry=True)
        return mesh.position("data") * self.shard + mesh.position("shard")

    @property
    def is_server(self) -> bool:
        """Whether this process is to call `partitioner.nn.serve`, and train nothing."""
        if not self.servers:
            return False
        trainers, world = self._mesh(rank=0).world, int(os.environ.get("WORLD_SIZE", 1))
        if world != trainers + self.servers:
            raise ValueError(
                f"the layout is for {trainers} processes that train and {self.servers} that serve, and this job has "
                f"{world}. Start it with torchrun --nproc-per-node {trainers + self.servers}."
            )
        return int(os.environ.get("RANK", 0)) >= trainers

    def _mesh(self, dry: bool = False, rank: int | None = None) -> Mesh:
        """Without a job, a dry run is for the first process."""
        mesh = Mesh(self.pipeline, self.data, self.shard, self.tensor, expert=self.expert)
        if rank is not None:
            return mesh._replace(rank=rank)
        if self.servers and (not dry or "WORLD_SIZE" in os.environ):
            if self.is_server:
                raise ValueError("a server trains nothing. Call partitioner.nn.serve(layout) where layout.is_server.")
            join_job(self.servers)
        rank, world = place_in_job()
        if world != mesh.world and (world > 1 or not dry):
            raise ValueError(
                f"the layout ({mesh}) is for {mesh.world} process{'es' * (mesh.world > 1)}, and this job has {world}. "
                f"Start it with torchrun --nproc-per-node {mesh.world}, or make the sizes multiply to {world}."
            )
        return mesh._replace(rank=rank)


@dataclass(frozen=True, kw_only=True, repr=False)
class Automatic(Layout):
    """What `layout="auto"` is until a step has chosen: each process of the job is a replica."""

    by_inputs: bool = True  # processes that are given the same inputs may share one model

    def __repr__(self) -> str:
        return '"auto"'

    @property
    def data_ranks(self) -> int:
        return place_in_job()[1]

    def _mesh(self, dry: bool = False, rank: int | None = None) -> Mesh:
        return Layout(data=self.data_ranks)._mesh(dry, rank)


def layout_of(mesh: Mesh) -> Layout:
    return Layout(**{axis: getattr(mesh, axis) for axis in (*AXES, "expert")})
