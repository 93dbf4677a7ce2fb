"""The solver: for each form of the graph try placements, choose activations under each, and keep the fastest."""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from partitioner.passes.activations import Activations, Option
from partitioner.passes.choose import Entry, choose
from partitioner.passes.cost import Costs
from partitioner.passes.forms import PLAIN, Forms
from partitioner.passes.ir import Graph, Op
from partitioner.passes.placement import Placement
from partitioner.passes.policy import LINEAR, MIN_GAIN, Leave, Place, Places, Policy
from partitioner.passes.recompute import sequence
from partitioner.passes.residency import NEVER, plan_residency
from partitioner.passes.schedule import HEADROOM_SHARE, schedule
from partitioner.passes.simulate import simulate
from partitioner.passes.split import split
from partitioner.passes.tiers import TRANSIT_SHARE
from partitioner.runtime.pool import size_class

RESIDENT = Policy(solved=True, form=PLAIN)  # everything on the device
# How far to look past the first placement that fits, as shares of the rest of the chain.
_FURTHER = (0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)


def steady_places(graph: Graph, policy: Policy, host_room: int = NEVER) -> Places:
    """Where the graph's inputs are once `policy` has run before."""
    copies = {graph.storage[op.reads[0]]: policy.copies[op.index] for op in graph.ops if op.index in policy.copies}
    given = [name for name in graph.values if name not in graph.producer]
    away = {name: size_class(graph.values[name].nbytes) for name in given if name in policy.away}
    if sum(away.values()) > host_room:
        copies, host_room = {}, host_room - 2 * host_room // TRANSIT_SHARE
    places = dict.fromkeys(given, Place(True, False))
    for name, nbytes in away.items():
        host_room -= nbytes
        places[name] = Place(False, True, copies.get(name)) if host_room >= 0 else Place(False, False, disk=True)
    return places


def memory(graph: Graph, policy: Policy) -> np.ndarray:
    """Device bytes during each op if nothing is evicted beyond what `policy` says. It must recompute nothing."""
    places = steady_places(graph, policy)
    program = sequence(graph, places, policy, NEVER)
    by_step = plan_residency(program, places, NEVER).memory(program)
    step_of = {step.op: t for t, step in enumerate(program.steps)}
    result: np.ndarray = by_step[[*(step_of[op] for op in graph.ops), -1]]
    return result


def solve(forms: Forms, room: int, costs: Costs, may_pack: Callable[[Op], bool]) -> Policy:
    """A policy for a whole micro-batch, as if it ran again and again."""
    return _resident(forms, room) or _fastest(forms, room, costs, may_pack)[0]


def price(forms: Forms, room: int, costs: Costs, may_pack: Callable[[Op], bool]) -> tuple[float, bool]:
    """The modelled time of that policy, and whether it keeps everything on the device."""
    if forms.least_floor()[0] > room:
        return np.inf, False
    policy = _resident(forms, room)
    if policy is None:
        return _fastest(forms, room, costs, may_pack)[1], False
    graph = forms.graphs[policy.form or PLAIN]
    return simulate(schedule(graph, steady_places(graph, policy), policy, room, costs), costs, repeated=True), True


def _resident(forms: Forms, room: int) -> Policy | None:
    for level, graph in forms.graphs.items():
        if memory(graph, RESIDENT).max() <= room:
            return RESIDENT if level == PLAIN else replace(RESIDENT, form=level)
    return None


def _fastest(forms: Forms, room: int, costs: Costs, may_pack: Callable[[Op], bool]) -> tuple[Policy, float]:
    policy, seconds = _search(forms, room, costs, may_pack)
    values = forms.graphs[policy.form or PLAIN].values
    packed = (name for leaves in policy.leaves.values() for name, how in leaves if how is Leave.PACK)
    if any(values[name].dtype.is_floating_point for name in packed):
        exact, exact_seconds = _search(forms, room, costs, lambda op: False)
        if seconds > exact_seconds * (1 - MIN_GAIN):
            return exact, exact_seconds
    return policy, seconds


def _search(forms: Forms, room: int, costs: Costs, may_pack: Callable[[Op], bool]) -> tuple[Policy, float]:
    room, host_room = max(room, forms.least_floor()[0]), forms.host_room
    levels = forms.fitting(room)
    linear, best_seconds = _linear(forms.graphs[levels[-1]], room, costs, host_room)
    best = replace(linear, form=levels[-1])
    # The leanest form is nearly always the fastest, so the plainest gets less patience and the others none.
    for level, patience in {levels[0]: 1, levels[-1]: 3}.items():
        graph = forms.graphs[level]
        search, least, misses = _Search(graph, room, costs, may_pack, host_room), np.inf, 0
        for step in search.steps:
            # The far end, with every update on the CPU, is tried even so: times can be level all the way up to it.
            if misses >= patience and (step, level) != (search.steps[-1], levels[-1]):
                continue
            policy, lean = search.candidate(step)
            places = steady_places(graph, policy, host_room)
            time = simulate(schedule(graph, places, policy, room, costs, host_room), costs, repeated=True)
            least, misses = (time, 0) if time < least else (least, misses + 1)
            if time < best_seconds or (time == best_seconds and not best.solved):
                best, best_seconds = replace(policy, form=level), time
            if not lean and step > search.steps[0]:
                misses = patience  # there is no more use for the room that the next placements would free
    return best, best_seconds


def _linear(graph: Graph, room: int, costs: Costs, host_room: int) -> tuple[Policy, float]:
    """The linear-time planner's choices and time, starting from where its own run would leave the inputs.

    Left to itself it sends an update to wherever the state happens to be, and would never reach that steady state.
    """
    places = steady_places(graph, LINEAR)
    program = split(sequence(graph, places, LINEAR, room), room)
    end = len(program.steps)
    kept = {graph.storage[stay.value] for stay in plan_residency(program, places, room).stays if stay.last == end}
    evicted = {graph.storage[name] for name in graph.live if not graph.values[name].lent} - kept
    settled = steady_places(graph, Policy(away=frozenset(evicted)), host_room)
    steady = schedule(graph, settled, LINEAR, room, costs, host_room)
    host_ops = frozenset(step.op.index for step in steady.program.steps if step.host and step.op.movable)
    return Policy(host_ops, placed=True), simulate(steady, costs, repeated=True)


class _Search:
    def __init__(self, graph: Graph, room: int, costs: Costs, may_pack: Callable[[Op], bool], host_room: int) -> None:
        self.graph, self.room = graph, room
        given = sum(size for name, size in graph.sizes.items() if name not in graph.producer)
        if given > room + host_room:
            costs = costs.through_disk()
        self.placement = Placement(graph, costs)
        self.chain = self.placement.chain()
        self.activations = Activations(graph, costs, may_pack)
        self.priced = functools.cache(self._priced)
        last = len(self.chain) - 1
        first = bisect.bisect_left(range(last), True, key=self._fits)
        self.steps = list(dict.fromkeys(first + round(share * (last - first)) for share in _FURTHER))

    def candidate(self, step: int) -> tuple[Policy, bool]:
        """The policy for one placement of the chain, and whether it recomputes or swaps anything."""
        placed, menus, entries, _ = self.priced(step)
        largest = max((self.graph.sizes[name] for name in placed.away), default=0)
        headroom = min(self.room // HEADROOM_SHARE, 2 * largest)  # to prefetch into
        picks = choose(entries, self.room - headroom) or choose(entries, self.room)
        if picks is None:  # come as near as we can, and leave the rest to the linear-time planner
            picks = choose(entries, self._least_room(entries))
            assert picks is not None
        return self._policy(placed, [menu[pick] for menu, pick in zip(menus, picks, strict=True)]), any(picks)

    def _fits(self, step: int) -> bool:
        _, _, entries, elsewhere = self.priced(step)
        return max(elsewhere, self._least_room(entries)) <= self.room

    @staticmethod
    def _least_room(entries: list[list[Entry]]) -> int:
        """Enough for each block's leanest entry."""
        room = kept = 0
        for menu in entries:
            leanest = min(menu, key=lambda entry: (entry.kept + entry.in_transit, entry.peak))
            room = max(room, kept + leanest.peak)
            kept += leanest.kept + leanest.in_transit
        return room

    def _priced(self, step: int) -> tuple[Policy, list[list[Option]], list[list[Entry]], int]:
        """A placement, each block's menu under it, and the peak outside all blocks."""
        activations = self.activations
        placed = self.placement.policy(self.chain[step])
        menus = [activations.menu(b, placed.away, placed.host_ops) for b in range(len(activations.blocks))]
        base = memory(self.graph, placed)
        for block, (keep, *_) in zip(activations.blocks, menus, strict=True):
            base[keep.positions] -= keep.memory
            base[block.forward.stop : block.backward.start] -= keep.kept
        for name, first_reader in activations.shared.items():  # a recomputation may read it that late
            until = activations.blocks[first_reader].backward.stop
            base[activations.uses[name][-1] + 1 : until] += self.graph.sizes[name]
        for i, op in enumerate(self.graph.ops):  # an op that cannot fit will run in pieces
            if op.index not in placed.host_ops and (nbytes := self.graph.working_set(op)) > self.room:
                base[i] -= nbytes - self.room // 2
        entries = [
            [Entry(o.seconds, o.kept, o.in_transit, int((base[o.positions] + o.memory).max())) for o in menu]
            for menu in menus
        ]
        return placed, menus, entries, int(base[activations.end if menus else 0 :].max())

    def _policy(self, placed: Policy, options: list[Option]) -> Policy:
        leaves = defaultdict(tuple, placed.leaves)
        for option in options:
            for name, how in option.leaves.items():
                leaves[self.graph.ops[self.activations.last_forward_use(name)].index] += ((name, how),)
        return replace(placed, leaves=dict(leaves))
