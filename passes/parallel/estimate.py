"""A quick estimate of a step's time under each of many layouts, to choose the few that are worth planning.

It takes sums from a step's graph, and gives up memory in the order in which a plan usually does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from partitioner.passes.constants import RECOMPUTABLE
from partitioner.passes.cost.model import Costs, link_speed, network_seconds
from partitioner.passes.ir.graph import Graph, Phase
from partitioner.passes.ir.grouped import grouped
from partitioner.passes.parallel.balance import choose_stages
from partitioner.passes.parallel.decide import recomputes_first, saved_bytes, state_bytes
from partitioner.passes.parallel.flags import own_flags
from partitioner.passes.parallel.replicas import without_marks
from partitioner.passes.parallel.stacks import exchanged_bytes, find_stacks
from partitioner.passes.parallel.tensor import TensorPass
from partitioner.passes.parallel.weight_splits import choose_splits
from partitioner.runtime.spec.mesh import Mesh
from partitioner.runtime.spec.ops import STARTS

MAX_STAGES = 256
CPU_PASSES = 3.5  # the CPU's update moves this many times the bytes of the state


class Estimate(NamedTuple):
    """The estimated time of a step under one layout."""

    seconds: float
    stage: int  # the slowest
    mesh: Mesh
    micro_batches: int  # of each replica


class _Stage(NamedTuple):
    """What one stage of a pipeline computes and holds."""

    share: float  # of the compute
    weights: int  # bytes
    gradients: int
    state: int
    stacked: tuple[float, float]  # the share of the weights, and of the other two, that grouped products take


class _Shares(NamedTuple):
    """Of some bytes of a stage, for one process."""

    whole: float  # what it has without sharding
    shard: float  # and with it
    averaged: float  # its shard, by the share of its replicas that are others

    @classmethod
    def of(cls, mesh: Mesh, stacked: float) -> _Shares:
        kinds = (1 - stacked, "shard", "data"), (stacked / mesh.expert, "expert shard", "expert data")
        shards = [(share / mesh.size(shard), 1 - 1 / mesh.size(data)) for share, shard, data in kinds]
        return cls(kinds[0][0] + kinds[1][0], shards[0][0] + shards[1][0], sum(own * others for own, others in shards))

    @property
    def others(self) -> float:
        return self.whole - self.shard


def _divisors(number: int) -> list[int]:
    return sorted({n for i in range(1, math.isqrt(number) + 1) if not number % i for n in (i, number // i)})


class Surveys:
    """Estimates one step under any layout, in so much room for each process."""

    def __init__(self, graph: Graph, costs: Costs, room: int, recorded: int = 1) -> None:
        """The graph has so many `recorded` micro-batches."""
        self._graph, self._costs, self._room, self._recorded = graph, costs, room, recorded
        self._surveys: dict[int, Survey] = {}

    def _survey(self, tensor: int) -> Survey:
        if tensor not in self._surveys:
            self._surveys[tensor] = Survey(self._graph, tensor, self._costs, self._recorded)
        return self._surveys[tensor]

    def estimate(self, mesh: Mesh, micro_batches: int) -> Estimate:
        """For so many micro-batches in all."""
        count, rest = divmod(micro_batches, mesh.data * mesh.shard)
        if rest:
            raise ValueError(f"a step's {micro_batches} micro-batches do not divide among the replicas of ({mesh}).")
        return self._survey(mesh.tensor).estimate(mesh, count, self._room)

    def best_of_each(self, world: int, micro_batches: int, replicas: int | None = None) -> Iterator[Estimate]:
        """A tensor group stays inside a machine. Of the ways to divide the replicas, only the best is kept
        for each size of the expert axis.
        """
        for tensor in _divisors(math.gcd(world // (replicas or 1), self._costs.hardware.links.per_node)):
            survey = self._survey(tensor)
            for pipeline in _divisors(world // tensor) if survey.splits else ():
                count = world // tensor // pipeline
                if count != (replicas or count) or pipeline > MAX_STAGES or micro_batches % count:
                    continue
                if len(survey.stages(pipeline)) == pipeline:
                    for expert in (expert for expert in _divisors(count) if expert <= survey.experts):
                        meshes = (Mesh(pipeline, data, count // data, tensor, 0, expert) for data in _divisors(count))
                        yield min((self.estimate(mesh, micro_batches) for mesh in meshes), key=lambda e: e.seconds)


class Survey:
    """One process's part of a micro-batch and its update, for one size of the tensor axis."""

    def __init__(self, graph: Graph, tensor: int, costs: Costs, count: int) -> None:
        graph, self.costs = own_flags(without_marks(graph).graph), costs
        updating = sum(op.phase is Phase.UPDATE for op in graph.ops)
        self._recorded = (len(graph.ops) - updating) / count, updating  # every process records them all
        used = {name for op in graph.ops if op.phase is Phase.FORWARD for name in op.reads}
        self._weights = {name for name in used if graph.values[name].weight and name not in graph.producer}
        self._trained = {n for n in self._weights if n in graph.overwriter} or self._weights
        self.splits = tensor == 1
        if tensor > 1:
            chunks, _ = choose_splits(graph, tensor, self._weights, {})
            channel = Mesh(tensor=tensor).channel("tensor")
            self.splits, graph = bool(chunks), TensorPass(graph, channel, chunks).run().graph
        self._graph, self._saved = graph, saved_bytes(graph)
        self._stacks = find_stacks(graph, self._weights, 2).keys()
        groups = [group for op in graph.ops if self._stacks and (group := grouped(op))]
        self.experts = min((group.experts for group in groups), default=1)
        self._routed_bytes = sum(map(exchanged_bytes, groups)) / count
        self._seconds = dict.fromkeys(Phase, 0.0)
        for op in (op for op in graph.ops if op.reads):  # the others make an optimizer's first state
            talking = op.target in STARTS and op.phase is not Phase.UPDATE
            self._seconds[op.phase] += network_seconds(op, costs.hardware.links) if talking else costs.device(op)
        self._seconds[Phase.FORWARD] /= count
        self._seconds[Phase.BACKWARD] = self._seconds[Phase.BACKWARD] / count or 2 * self._seconds[Phase.FORWARD]
        self._stages: dict[int, tuple[list[_Stage], int]] = {}

    def stages(self, count: int) -> list[_Stage]:
        """Fewer, if there are not enough weights."""
        return self._cut(count)[0]

    def _cut(self, count: int) -> tuple[list[_Stage], int]:
        if count not in self._stages:
            values, cut = self._graph.values, choose_stages(self._graph, count, self._weights, self.costs)
            stages = []
            for stage, share in enumerate(cut.shares):
                own = {name for name, mask in cut.masks.items() if mask >> stage & 1}
                trained = [values[name] for name in own & self._trained]
                weights, gradients = sum(values[name].nbytes for name in own), sum(value.nbytes for value in trained)
                stacks = [
                    sum(values[name].nbytes for name in some & self._stacks) for some in (own, own & self._trained)
                ]
                stacked = stacks[0] / (weights or 1), stacks[1] / (gradients or 1)
                stages.append(_Stage(share, weights, gradients, sum(map(state_bytes, trained)), stacked))
            self._stages[count] = stages, cut.widest_bytes
        return self._stages[count]

    def estimate(self, mesh: Mesh, micro_batches: int, room: int) -> Estimate:
        stages, crossing = self._cut(mesh.pipeline)
        passing = crossing / link_speed(mesh.channel("pipeline"), self.costs.hardware.links)
        totals = []
        for position, stage in enumerate(stages):
            each, once = self._stage(mesh, stage, min(micro_batches, mesh.pipeline - position), room)
            each += passing * ((position > 0) + (position < len(stages) - 1))
            ops = micro_batches * self._recorded[0] + self._recorded[1]
            python = ops * (self.costs.issue_op * stage.share + self.costs.hardware.record_seconds)
            work = micro_batches * each + once
            busy = max(work, python) if self.costs.hardware.kind == "gpu" else work + python
            totals.append((busy + (mesh.pipeline - 1) * each, position))
        return Estimate(*max(totals), mesh, micro_batches)

    def _stage(self, mesh: Mesh, stage: _Stage, in_flight: int, room: int) -> tuple[float, float]:
        """Seconds for each micro-batch, and for the rest of the step."""
        hardware = self.costs.hardware
        forward, backward = (self._seconds[phase] * stage.share for phase in (Phase.FORWARD, Phase.BACKWARD))
        weights, trained = (_Shares.of(mesh, stacked) for stacked in stage.stacked)
        saved = self._saved * stage.share * in_flight
        excess = stage.weights * weights.whole + stage.gradients * trained.whole + stage.state * trained.shard
        excess += saved - room

        def give_up(nbytes: float) -> float:
            """The fraction of these that has to go."""
            nonlocal excess
            taken = min(max(excess, 0), nbytes)
            excess -= taken
            return taken / nbytes if nbytes else 0.0

        recomputed = (
            give_up(saved * RECOMPUTABLE) if recomputes_first(mesh, stage.weights, forward, self.costs) else 0.0
        )
        scattered, gathered = give_up(stage.gradients * trained.others), give_up(stage.weights * weights.others)
        recomputed, on_host = recomputed or give_up(saved * RECOMPUTABLE), give_up(stage.state * trained.shard)
        shard, data, expert = (link_speed(mesh.channel(axis), hardware.links) for axis in ("shard", "data", "expert"))
        sharding = (scattered * stage.gradients * trained.others + gathered * stage.weights * weights.others) / shard
        streaming = 2 * max(excess, 0) / in_flight / hardware.link_bytes_per_second
        routing = self._routed_bytes * stage.share * (1 - 1 / mesh.expert) / expert  # nothing hides it
        each = max(forward * (1 + recomputed) + backward + routing, sharding, streaming)
        averaging = trained.others * (2 - scattered - gathered) * stage.gradients / shard
        averaging += 2 * trained.averaged * stage.gradients / data
        total = sum(other.gradients for other in self._cut(1)[0]) or 1
        update = self._seconds[Phase.UPDATE] * stage.gradients / total * (1 - on_host)
        on_the_cpu = CPU_PASSES * stage.state / hardware.cpu_bytes_per_second
        on_the_cpu += 2 * stage.gradients / hardware.link_bytes_per_second
        update += on_host * min(on_the_cpu, 2 * stage.state / hardware.link_bytes_per_second)  # or it visits the device
        return each, update * trained.shard + max(averaging / 2, averaging - backward)
