"""The forms of a graph that the solver chooses among: as recorded, and with more and more rewrites."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from partitioner.passes.constants import HOST_OP_SHARE
from partitioner.passes.ir.graph import Graph, Op
from partitioner.passes.ir.policy import LINEAR, Places, Policy
from partitioner.passes.rewrites.chunked_loss import chunk_losses
from partitioner.passes.rewrites.gradients import accumulate_in_place, update_early
from partitioner.passes.rewrites.means import as_sums
from partitioner.passes.rewrites.products import factors_apart, out_of_place
from partitioner.passes.rewrites.stacks import by_expert
from partitioner.passes.rewrites.triangles import compare_positions
from partitioner.passes.schedule.linearize import sequence
from partitioner.passes.schedule.residency import NEVER, plan_residency
from partitioner.passes.solver.occupancy import occupancy
from partitioner.passes.tiling.apply import floor
from partitioner.runtime.spec.sizes import pooled_bytes

PLAIN, LEAN_GRADIENTS, CHUNKED_LOSS = range(3)
RESIDENT = Policy(solved=True, form=PLAIN)  # everything on the device


class Forms:
    """A graph as it was recorded and each of its rewritten forms, by level."""

    def __init__(self, graph: Graph, host_room: int = NEVER, recorded: Graph | None = None) -> None:
        self.host_room, self.recorded = host_room, recorded  # the graph before even the optimizer's rewrites
        lean, chunked = _lean(graph), chunk_losses(graph)
        distinct = {PLAIN: graph} | ({} if lean is graph else {LEAN_GRADIENTS: lean})
        distinct |= {} if chunked is graph else {CHUNKED_LOSS: _lean(chunked)}
        self.graphs = {level: self._confined(form) for level, form in distinct.items()}
        self._floors: dict[int, tuple[int, str]] = {}
        self._fits: dict[int, int] = {}  # the least room that is known to be enough
        self._resident: dict[int, tuple[int, frozenset[int]]] = {}

    def floor(self, level: int) -> tuple[int, str]:
        if level not in self._floors:
            self._floors[level] = floor(self.graphs[level])
        return self._floors[level]

    def at_least_floor(self, nbytes: int, level: int | None = None) -> int:
        """The greater of these bytes and the floor of one form, or of any. Far above that, this is much quicker."""
        if level is None:
            fits = any(self.at_least_floor(nbytes, each) == nbytes for each in self.graphs)
            return nbytes if fits else self.least_floor[0]
        if level not in self._floors and nbytes < self._fits.get(level, NEVER):
            if (found := floor(self.graphs[level], nbytes))[0] > nbytes:
                self._floors[level] = found
            else:
                self._fits[level] = nbytes
        return max(nbytes, self._floors[level][0]) if level in self._floors else nbytes

    def resident_bytes(self, level: int) -> int:
        """The room in which a whole micro-batch needs nothing moved or recomputed."""
        return self._peak(level)[0]

    @property
    def at_peak(self) -> frozenset[int]:
        """The values that are on the device when the graph as recorded, with nothing moved, takes the most."""
        return self._peak(PLAIN)[1]

    def _peak(self, level: int) -> tuple[int, frozenset[int]]:
        if level not in self._resident:
            held = occupancy(self.graphs[level], RESIDENT)
            self._resident[level] = int(held.nbytes.max()), held.at_peak()
        return self._resident[level]

    @cached_property
    def least_floor(self) -> tuple[int, str]:
        return min(map(self.floor, self.graphs), key=lambda need: need[0])

    def fitting(self, room: int) -> list[int]:
        return [level for level in self.graphs if self.at_least_floor(room, level) == room]

    def choose(self, wanted: int | None, places: Places, room: int) -> int:
        """The solver's level if that can run. Else the first that needs no eviction, or the last that can run."""
        levels = self.fitting(room)
        nearest = None if wanted is None else max(level for level in self.graphs if level <= wanted)
        if nearest in levels and nearest is not None:
            return nearest
        for level in levels[:-1]:
            program = sequence(self.graphs[level], places, LINEAR, NEVER)
            if plan_residency(program, places, NEVER).memory(program).max() <= room:
                return level
        return levels[-1]

    def _confined(self, graph: Graph) -> Graph:
        def too_large(op: Op) -> bool:
            nbytes = sum(pooled_bytes(graph.values[name].nbytes) for name in op.reads + op.fresh)
            return nbytes * (1 if op.on_few_rows else HOST_OP_SHARE) > self.host_room

        confined = {op: replace(op, movable=False) for op in graph.ops if op.movable and too_large(op)}
        return replace(graph, ops=tuple(confined.get(op, op) for op in graph.ops)) if confined else graph


def _lean(graph: Graph) -> Graph:
    for rewrite in (by_expert, as_sums, compare_positions, factors_apart, out_of_place, accumulate_in_place):
        graph = rewrite(graph)
    return update_early(graph)
