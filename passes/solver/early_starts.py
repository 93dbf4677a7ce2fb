"""Where in a micro-batch to start the device, so that it works while Python records the rest."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from partitioner.passes.constants import MAX_STARTS, MIN_START_GAIN, START_SECONDS
from partitioner.passes.cost.hardware import Hardware
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Graph, Phase
from partitioner.passes.ir.policy import Policy
from partitioner.passes.schedule.build import schedule
from partitioner.passes.schedule.simulate import simulate
from partitioner.passes.solver.blocks import Blocks
from partitioner.passes.solver.occupancy import steady_places
from partitioner.passes.solver.variants import PLAIN, Forms

LOSS_BLOCKS = 2  # the last blocks stay with their backward, so that the loss can run in chunks


def edges(graph: Graph) -> tuple[list[int], list[int]]:
    """Lengths of the tape between two blocks: in forward, and in backward."""
    blocks = Blocks(graph).all[:-LOSS_BLOCKS]
    ranges = [[graph.ops[i].index for i in block.backward] for block in blocks]
    turn = min((op.index for op in graph.ops if op.phase is Phase.BACKWARD), default=0)
    end = max((op.index for op in graph.ops if op.phase is Phase.BACKWARD and not op.movable), default=0)
    forward = [graph.ops[block.forward.start].index for block in blocks[1:]]
    backward = {min(indices) for indices in ranges if indices} | {end}
    return sorted(i for i in forward if 0 < i < turn), sorted(i for i in backward if blocks and turn < i <= end)


def choose_starts(graph: Graph, costs: Costs, among: Sequence[int]) -> tuple[list[int], float]:
    """The edges at which to run the tape so that the device ends soonest, and when that is."""
    hardware = costs.hardware
    kernels = np.zeros(max(op.index for op in graph.ops) + 2)
    np.add.at(kernels, [op.index + 1 for op in graph.ops], [costs.kernel(op) for op in graph.ops])
    at = np.array([0, *among, len(kernels) - 1])
    work, issued = kernels.cumsum()[at], at * hardware.issue_seconds
    recorded = at * (hardware.record_seconds or Hardware.record_seconds)  # a profile without it has not measured it
    # By (first, last) edge of a stretch: its kernels' time, and the earliest it can end if the device is idle.
    stretch = np.where(at[:, None] < at, work - work[:, None], np.inf)
    alone = recorded + issued[:, None] + np.maximum(stretch, issued - issued[:, None])
    ends, previous = alone[0], []
    best: tuple[list[int], float] = [], float(ends[-1])
    for count in range(1, min(MAX_STARTS, len(among)) + 1):
        options = np.maximum(ends[:, None] + stretch, alone + count * START_SECONDS)
        previous.append(options.argmin(axis=0))
        ends = options.min(axis=0)
        if ends[-1] < best[1] * (1 - MIN_START_GAIN * (count - len(best[0]))):
            path = [len(at) - 1]
            for table in reversed(previous):
                path.append(int(table[path[-1]]))
            best = [int(at[i]) for i in path[:0:-1]], float(ends[-1])
    return best


def seconds_under(policy: Policy, forms: Forms, room: int, costs: Costs) -> float:
    """A start in backward parts ops that a rewrite would join. This prices the graph that is left."""
    if forms.at_least_floor(room) > room:
        return np.inf
    graph = forms.graphs[forms.choose(policy.form, steady_places(forms.graphs[PLAIN], policy), room)]
    places = steady_places(graph, policy, forms.host_room)
    return simulate(schedule(graph, places, policy, room, costs, forms.host_room), costs)
