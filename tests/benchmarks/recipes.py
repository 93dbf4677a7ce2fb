"""The fixed recipes as policies for our own graph, so that one simulator prices them all.

Each checkpoints every layer and takes the loss whole. Where a recipe has a choice, it gets the faster.
"""

import functools
import re
from dataclasses import replace

from partitioner.passes.ir.graph import Phase
from partitioner.passes.ir.op_info import CAST
from partitioner.passes.ir.policy import Leave
from partitioner.passes.ir.program import Step
from partitioner.passes.schedule import simulate
from partitioner.passes.schedule.build import schedule
from partitioner.passes.schedule.instructions import Action, Move
from partitioner.passes.schedule.linearize import sequence
from partitioner.passes.schedule.residency import NEVER, plan_residency
from partitioner.passes.solver.activations import Activations
from partitioner.passes.solver.placement import Placement
from partitioner.passes.solver.search import linear_policy, no_faster_than_resident, steady_places
from partitioner.passes.solver.variants import PLAIN

INFINITE = float("inf")


class Recipes:
    """Seconds for one micro-batch under each, or infinity if it does not fit."""

    def __init__(self, forms, room, costs):
        self.forms, self.graph, self.room, self.costs = forms, forms.graphs[PLAIN], room, costs
        self.placement = Placement(self.graph, costs)
        self.activations = Activations(self.graph, costs, lambda op: False)

    def _scheduled(self, side):
        graph, placed, picks = self.graph, self.placement.policy(frozenset(side)), []
        for number, block in enumerate(self.activations.blocks):
            menu = self.activations.menu(number, placed.away, placed.host_ops)
            layer = re.search(r"\.\d+(\.|$)", graph.ops[block.forward[len(block.forward) // 2]].module)
            unmoved = [option for option in menu if {*option.leaves.values()} <= {Leave.DROP}]
            picks.append(min(unmoved, key=lambda option: (option.kept, option.seconds)) if layer else menu[0])
        policy = self.activations.leaves(picks, placed)
        places = steady_places(graph, policy)
        program = sequence(graph, places, policy, NEVER)
        fits = plan_residency(program, places, NEVER).memory(program).max() <= self.room
        return schedule(graph, places, policy, self.room, self.costs) if fits else None

    def checkpoint_everything(self):
        scheduled = self._scheduled(())
        return simulate.simulate(scheduled, self.costs) if scheduled else INFINITE

    def zero_offload(self, resident=True):
        """The CPU keeps and updates the float32 weights, and has a 16-bit copy, so no cast of one is charged.

        Gradients leave during backward. The update is synchronous, and hides the upload of `resident` weights.
        """
        ops, times = self.graph.ops, [INFINITE]
        casts = {op for op in ops if op.movable and op.phase is Phase.FORWARD}
        copies = {op.fresh[0] for op in casts if op.target is CAST}
        made = {name for op in ops if op.phase is Phase.FORWARD and op not in casts for name in op.makes}
        side = {("home", name) for name in self.graph.values.keys() - made}
        side |= set() if resident else {("held", name) for name in copies}
        side |= {("op", op.index) for op in ops if op in casts or (op.movable and op.phase is Phase.UPDATE)}
        backward = [op for op in ops if op.movable and op.phase is Phase.BACKWARD]
        sums = {("op", op.index) for op in backward if not op.facts.norm}
        clock = simulate.alone if any(op.facts.update for op in ops) else simulate.simulate

        def is_free(item):
            if type(item) is Move:
                return resident and item.action is Action.FETCH and item.value in copies
            return type(item) is Step and not copies.isdisjoint(item.op.fresh)

        for hosted in (sums, set()):  # where gradients are added up
            if (scheduled := self._scheduled(side | hosted)) is None:
                break
            paid = tuple(item for item in scheduled.instructions if not is_free(item))
            times.append(clock(replace(scheduled, instructions=paid), self.costs))
        return min(times)

    def linear(self):
        forms, room, costs = self.forms, self.room, self.costs
        graph = forms.graphs[forms.fitting(room)[-1]]
        policy = linear_policy(graph, room, forms.host_room)
        scheduled = schedule(graph, steady_places(graph, policy, forms.host_room), policy, room, costs, forms.host_room)
        return no_faster_than_resident(simulate.simulate(scheduled, costs), forms, costs)


RECIPES = {
    "checkpoint everything": Recipes.checkpoint_everything,
    "ZeRO-Offload": Recipes.zero_offload,
    "ZeRO-3 offload": functools.partial(Recipes.zero_offload, resident=False),
    "linear-time": Recipes.linear,
}
