"""The passes of a layout, in order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from partitioner.passes.ir.graph import Graph, Op, Value
from partitioner.passes.ir.op_info import aten
from partitioner.passes.parallel.coded import to_code, use_codes
from partitioner.passes.parallel.experts import ExpertPass
from partitioner.passes.parallel.flags import own_flags
from partitioner.passes.parallel.prefetch import overlap
from partitioner.passes.parallel.replicas import ReplicaPass, without_marks
from partitioner.passes.parallel.rewriting import LocalGraph, ValueTable, beside
from partitioner.passes.parallel.stacks import StackPass
from partitioner.passes.parallel.stages import StagePass
from partitioner.passes.parallel.states import SHARDS_WEIGHT, Bounds, Owned, Spread, State, WeightPlacement
from partitioner.passes.parallel.tensor import TensorPass, own_elements
from partitioner.runtime.spec.coding import Coding
from partitioner.runtime.spec.mesh import Mesh
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.runtime.spec.updates import SHOWN


class Local(NamedTuple):
    """This process's part of a graph, after the passes of every axis."""

    values: Mapping[int, Value]
    ops: tuple[Op, ...]  # in the order in which this process runs them
    homes: Mapping[int, tuple[int | None, Spread]]  # of each live value: this process's part, and where the rest is
    to_code: Mapping[int, Coding]  # live values that are to be coded afterwards
    talks: bool  # whether any process of the model sends to another


def localize(
    graph: Graph,
    mesh: Mesh,
    given: Mapping[int, Spread],
    placements: Mapping[int, WeightPlacement],
    modules: Mapping[str, int],
    bucket_bytes: int,
    routed_rows: Mapping[int, int] = {},
) -> Local:
    """Inputs keep their names. `routed_rows` has the rows that each grouped op has in all of its expert group."""
    homes: dict[int, tuple[int | None, Spread]] = {name: (name, Spread()) for name in graph.live}
    coding = {
        op.index
        for op in graph.ops
        if op.facts.update
        and placements.get(graph.storage[(op.args[SHOWN] or op.args[0]).value], WeightPlacement()).state8
    }

    def states(axis: str) -> dict[int, State]:
        return {name: state for name, spread in given.items() if (state := getattr(spread, axis)) is not None}

    def follow(axis: str, part: LocalGraph) -> Graph:
        for name, (local, spread) in homes.items():
            if local is not None:
                homes[name] = part.homes[local].name, spread._replace(**{axis: part.homes[local].state})
        return part.graph

    if mesh.data * mesh.shard == 1:
        graph = follow("data", without_marks(graph))
    graph, talks = own_flags(graph), False
    if mesh.tensor > 1:
        graph = follow("tensor", TensorPass(graph, mesh.channel("tensor"), states("tensor")).run())
        talks = any(op.facts.collective for op in graph.ops)
    if mesh.pipeline > 1:
        staging = StagePass(graph, mesh, states("pipeline"), modules)
        graph = follow("pipeline", staging.run())
        talks |= staging.talks
    if states("stack"):
        graph = follow("stack", StackPass(graph, mesh.channel("expert"), states("stack"), routed_rows).run())
    if mesh.expert > 1:
        graph = follow("expert", ExpertPass(graph, mesh.channel("expert"), states("expert")).run())
    for shard, data in [("expert shard", "expert data")] * (mesh.expert > 1) + [("shard", "data")]:
        levels = {name: placement.level for name, placement in placements.items() if placement.shard_axis == shard}
        for axis, own_levels, passes_marks in ((shard, levels, mesh.size(data) > 1), (data, {}, False)):
            if mesh.size(axis) > 1:
                field = axis.replace(" ", "_")
                averaging = ReplicaPass(
                    graph, mesh.channel(axis), states(field), own_levels, bucket_bytes, passes_marks
                )
                graph = follow(field, averaging.run())
    if states("coding"):
        graph = follow("coding", use_codes(graph, states("coding")))
    codings = to_code(graph, coding)
    wanted = {name: codings[local] for name, (local, spread) in homes.items() if local in codings and not spread.coding}
    values, ops = ValueTable(graph), list(overlap(graph).ops)
    for name, (local, spread) in homes.items():
        if (
            spread == Spread()
            and local is not None
            and local not in graph.producer
            and (local != name or name in given)
        ):
            homes[name] = (copy := values.add(graph.values[local])), spread  # its piece and its whole are two values
            ops.insert(-1, beside(ops[-1], aten.clone.default, [values.flat(local)], [values.flat(copy)]))
    return Local(values.values, tuple(ops), homes, wanted, talks)


def piece_of(value: Value, placement: WeightPlacement, mesh: Mesh) -> tuple[Spread, TensorLayout | None, range]:
    """How a weight is spread between steps, this process's view of it, and the stretch of that view that it keeps."""
    spread, view = (
        Spread(placement.chunk, placement.stages, placement.stack),
        TensorLayout.flat(value.dtype, value.nbytes),
    )
    if placement.owner is not None:
        spread = spread._replace(expert=Owned(placement.owner))
    elsewhere = placement.stages and not placement.stages.mask >> mesh.position("pipeline") & 1
    if elsewhere or placement.owner not in (None, mesh.position("expert")):
        return spread, None, range(0)
    if placement.chunk:
        view = own_elements(value, placement.chunk, mesh.tensor, mesh.position("tensor"))
    if placement.stack:
        view = view.narrow(0, *placement.stack.edges[mesh.position("expert") :][:2])
    if placement.level < SHARDS_WEIGHT:
        return spread, view, range(view.numel)
    bounds, position = Bounds.even(view.numel, mesh.size(placement.shard_axis)), mesh.position(placement.shard_axis)
    spread = spread._replace(expert_shard=bounds) if placement.of_experts else spread._replace(shard=bounds)
    return spread, view, range(*bounds.edges[position : position + 2])
