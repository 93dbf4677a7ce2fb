"""The one way from a graph to code, for a first call, a sync and a call that departs from the last."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from partitioner.passes.cost.hardware import Hardware
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Graph
from partitioner.passes.ir.policy import Places, Policy
from partitioner.passes.schedule.build import Schedule, schedule
from partitioner.passes.schedule.emit import Code, emit
from partitioner.passes.schedule.residency import NEVER
from partitioner.passes.schedule.simulate import simulate
from partitioner.passes.schedule.usage import Footprint
from partitioner.passes.schedule.verify import verify
from partitioner.passes.solver.bound import lower_bound_seconds
from partitioner.passes.solver.search import RESIDENT, no_faster_than_resident
from partitioner.passes.solver.variants import PLAIN, Forms


@dataclass(frozen=True, eq=False)
class Compiled:
    """A checked schedule with its generated code, its peaks and its modelled time."""

    schedule: Schedule
    code: Code
    footprint: Footprint
    seconds: float
    policy: Policy
    hardware: Hardware
    graphs: tuple[Graph, ...]  # the forms that it could have been made from
    host_room: int
    level: int = PLAIN  # of the form that it was made from
    _bounds: dict[int, float] = field(default_factory=dict, init=False)

    @property
    def solved(self) -> bool:
        return self.policy.solved

    def lower_bound_seconds(self, budget: int) -> float:
        """For any schedule that had the whole budget to itself."""
        if budget not in self._bounds:
            values, costs = self.schedule.program.values, Costs(self.hardware)
            packing = 4 if any(name < 0 and values[~name].dtype.is_floating_point for name in values) else 1
            self._bounds[budget] = min(
                lower_bound_seconds(g, budget, self.host_room, costs, packing) for g in self.graphs
            )
        # By measured times an op's pieces can be quicker than the whole, which the bound does not allow for.
        return min(self._bounds[budget], self.seconds) if self.hardware.ops else self._bounds[budget]


def compile_graph(
    graph: Graph, places: Places, policy: Policy, room: int, costs: Costs, host_room: int = NEVER
) -> Compiled:
    """`room` must be at least the graph's floor."""
    scheduled = schedule(graph, places, policy, room, costs, host_room)
    footprint, seconds = verify(scheduled, room, host_room), simulate(scheduled, costs)
    return Compiled(scheduled, emit(scheduled), footprint, seconds, policy, costs.hardware, (graph,), host_room)


def compile_form(
    forms: Forms, places: Places, policy: Policy, room: int, costs: Costs, host_room: int, whole: bool
) -> Compiled:
    """The same for a graph that has forms. A `whole` one is all of a micro-batch."""
    level = forms.choose(policy.form, places, room)
    compiled = compile_graph(forms.graphs[level], places, policy, room, costs, host_room)
    if whole and policy.form is not None and policy is not RESIDENT:
        compiled = replace(compiled, seconds=no_faster_than_resident(compiled.seconds, forms, costs))
    return replace(compiled, graphs=tuple(forms.graphs.values()), level=level)
