"""The one way from a graph to code, for a first call, a sync and a call that departs from the last."""

from __future__ import annotations

from dataclasses import dataclass

from partitioner.passes.cost import Costs, lower_bound_seconds
from partitioner.passes.emit import Code, emit
from partitioner.passes.ir import Graph
from partitioner.passes.policy import Places, Policy
from partitioner.passes.residency import NEVER
from partitioner.passes.schedule import Schedule, schedule
from partitioner.passes.simulate import simulate
from partitioner.passes.verify import Footprint, verify


@dataclass(frozen=True, eq=False)
class Compiled:
    schedule: Schedule
    code: Code
    footprint: Footprint
    seconds: float
    lower_bound_seconds: float
    solved: bool


def compile_graph(
    graph: Graph, places: Places, policy: Policy, room: int, costs: Costs, host_room: int = NEVER
) -> Compiled:
    """`room` must be at least the graph's floor."""
    scheduled = schedule(graph, places, policy, room, costs, host_room)
    footprint = verify(scheduled, room, host_room)
    bound = lower_bound_seconds(graph, room, costs)
    seconds = max(bound, simulate(scheduled, costs, repeated=bool(policy.host_ops)))
    return Compiled(scheduled, emit(scheduled), footprint, seconds, bound, policy.solved)
