"""The solver: for each form of the graph try placements, choose activations under each, and keep the fastest."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from partitioner.passes.constants import (
    FURTHER_PLACEMENTS,
    HEADROOM_SHARE,
    HOPELESS,
    MIN_LOSSY_GAIN,
    RUNGS_PER_DOUBLING,
    RUNGS_TRIED,
    SECOND_FORM_GAIN,
    TRANSIT_SHARE,
)
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Graph, Op
from partitioner.passes.ir.policy import LINEAR, Leave, Place, Places, Policy
from partitioner.passes.schedule.build import schedule
from partitioner.passes.schedule.linearize import sequence
from partitioner.passes.schedule.residency import NEVER, plan_residency
from partitioner.passes.schedule.simulate import simulate
from partitioner.passes.solver.activations import Activations, Option
from partitioner.passes.solver.choose import MenuEntry, choose
from partitioner.passes.solver.occupancy import memory
from partitioner.passes.solver.placement import Placement
from partitioner.passes.solver.variants import CHUNKED_LOSS, PLAIN, Forms
from partitioner.passes.tiling.apply import Cuts, cuts, split
from partitioner.runtime.spec.sizes import pooled_bytes

RESIDENT = Policy(solved=True, form=PLAIN)  # everything on the device


def steady_places(graph: Graph, policy: Policy, host_room: int = NEVER) -> Places:
    """Where the graph's inputs are once `policy` has run before."""
    copies = {graph.storage[op.reads[0]]: policy.copies[op.index] for op in graph.ops if op.index in policy.copies}
    given = [name for name in graph.values if name not in graph.producer]
    off_device = policy.away | policy.evicted
    away = {name: pooled_bytes(graph.values[name].nbytes) for name in given if name in off_device}
    if sum(away.values()) > host_room:
        copies, host_room = {}, host_room - 2 * host_room // TRANSIT_SHARE
    places = dict.fromkeys(given, Place(True, False))
    for name, nbytes in away.items():
        host_room -= nbytes
        places[name] = Place(False, True, copies.get(name)) if host_room >= 0 else Place(False, False, disk=True)
    return places


class Solution(NamedTuple):
    """The fastest policy that was found, and its modelled time."""

    policy: Policy
    seconds: float
    unbeatable: bool = False  # it is as fast as with everything on the device


def resident(forms: Forms, room: int, costs: Costs) -> Policy | None:
    """The policy of the first form that fits whole, if one does."""
    level = next((level for level in forms.graphs if forms.resident_bytes(level) <= room), None)
    if level is None:
        return None
    policy = RESIDENT if level == PLAIN else replace(RESIDENT, form=level)
    if not costs.hardware.fuses:
        return policy
    # Inside a fused kernel, some values are quicker to compute again than to save.
    activations = Activations(forms.graphs[level], costs, lambda op: False)
    menus = (activations.menu(block, frozenset(), frozenset()) for block in range(len(activations.blocks)))
    unmoved = ([option for option in menu if {*option.leaves.values()} <= {Leave.DROP}] for menu in menus)
    return activations.leaves((min(menu, key=lambda option: option.seconds) for menu in unmoved), policy)


def solve(forms: Forms, room: int, costs: Costs, may_pack: Callable[[Op], bool]) -> Solution:
    """A policy for a whole micro-batch, as if it ran again and again."""
    room = max(room, forms.least_floor[0])
    solution = _Trials(forms, room, costs).search(may_pack)
    values = forms.graphs[solution.policy.form or PLAIN].values
    packed = (name for leaves in solution.policy.leaves.values() for name, how in leaves if how is Leave.PACK)
    if any(values[name].dtype.is_floating_point for name in packed):
        exact = _Trials(forms, room, costs).search(lambda op: False)
        if solution.seconds > exact.seconds * (1 - MIN_LOSSY_GAIN):
            return exact
    return solution


def no_faster_than_resident(seconds: float, forms: Forms, costs: Costs) -> float:
    """A simulated time, but no less than that of the graph as recorded with everything on the device.

    A CPU that is otherwise idle can seem to speed a step up, if its work hides perfectly. We do not offload what
    fits for the sake of that, so no plan is given credit for it.
    """
    graph, hardware = forms.graphs[PLAIN], costs.hardware
    if seconds >= sum(map(costs.kernel, graph.ops)) + 2 * hardware.issue_seconds * len(graph.ops):
        return seconds
    if hardware not in forms.resident_seconds:
        policy = resident(forms, NEVER, costs) or RESIDENT
        scheduled = schedule(graph, steady_places(graph, policy), policy, NEVER, costs)
        forms.resident_seconds[hardware] = simulate(scheduled, costs)
    return max(seconds, forms.resident_seconds[hardware])


class _Trials:
    """Policies for one room, each scheduled and simulated, and the fastest so far."""

    def __init__(self, forms: Forms, room: int, costs: Costs) -> None:
        self.forms, self.room, self.costs = forms, room, costs
        self.best = Solution(LINEAR, np.inf)

    def time(self, policy: Policy) -> float:
        graph, host_room = self.forms.graphs[policy.form or PLAIN], self.forms.host_room
        scheduled = schedule(graph, steady_places(graph, policy, host_room), policy, self.room, self.costs, host_room)
        simulated = simulate(scheduled, self.costs)
        seconds = no_faster_than_resident(simulated, self.forms, self.costs)
        if seconds < self.best.seconds:
            self.best = Solution(policy, seconds, seconds > simulated)
        return seconds

    def search(self, may_pack: Callable[[Op], bool]) -> Solution:
        forms, room = self.forms, self.room
        *plainer, leanest = forms.fitting(room)
        if whole := resident(forms, room, self.costs):
            self.time(whole)
            if whole.form != CHUNKED_LOSS:
                return self.best
        else:
            share, *smaller = self._piece_shares(leanest)
            self._walk(leanest, share, may_pack, patience=3)
            linear = linear_policy(forms.graphs[leanest], room, forms.host_room)
            self.time(replace(linear, form=leanest, piece_share=share))
            chosen = self.best.policy
            for share in smaller:
                if self.time(replace(chosen, piece_share=share)) > HOPELESS * self.best.seconds:
                    break
        # Chunks cost a little time, so where the whole loss fits it may be better to recompute something else.
        for level in plainer[-1:] if leanest == CHUNKED_LOSS else ():
            graph = forms.graphs[level]
            whole_loss, chunks = (
                sum(self.costs.kernel(op) for op in g.ops if not op.done) for g in (graph, forms.graphs[leanest])
            )
            fits = max(graph.working_set(op) for op in graph.ops if not op.movable) <= room
            if fits and chunks - whole_loss > 2 * SECOND_FORM_GAIN * self.best.seconds:
                self._walk(level, 1.0, may_pack, patience=2)
        return self.best

    def _walk(self, level: int, piece_share: float, may_pack: Callable[[Op], bool], patience: int) -> None:
        """Along the placement chain, from the first placement that fits."""
        search = _Search(self.forms.graphs[level], self.room, self.costs, may_pack, self.forms.host_room)
        rival, least, misses = self.best.seconds, np.inf, 0
        worthwhile = SECOND_FORM_GAIN if rival < np.inf else 0.0
        times: dict[int, float] = {}

        def trial(policy: Policy) -> float:
            return self.time(replace(policy, form=level, piece_share=piece_share))

        for step in search.steps:
            # The far end, with every update on the CPU, is tried even so: times can be level all the way up to it.
            if self.best.unbeatable or (misses >= patience and (step != search.steps[-1] or rival < np.inf)):
                continue
            policy, lean = search.candidate(step)
            time = times[step] = trial(policy)
            least, misses = min(least, time), 0 if time < least - worthwhile * time else misses + 1
            # Without recomputation there is no more use for the room that the next placements would free.
            if (not lean and step > search.steps[0]) or least > HOPELESS * rival:
                misses = patience
        if least < rival and not self.best.unbeatable:
            best = min(times, key=times.__getitem__)
            for policy in search.cautious(best):
                trial(policy)
            for step in search.streamed(best):
                if (time := trial(search.candidate(step)[0])) >= least:
                    break
                least = time

    def _piece_shares(self, level: int) -> list[float]:
        """Chunks and tiles as large as the room allows can crowd out what they work on, so smaller ones are tried.

        The sizes come from one ladder whatever the room, so that what was best in a smaller room is tried again.
        """
        graph, room = self.forms.graphs[level], max(self.room, 1)
        top = math.floor(RUNGS_PER_DOUBLING * math.log2(room))
        rungs = [math.floor(2 ** (rung / RUNGS_PER_DOUBLING)) for rung in range(top, top - RUNGS_TRIED, -1)]
        found: dict[Cuts, float] = {}
        for wish in dict.fromkeys(max(wish, self.forms.floor(level)[0]) for wish in (room, *rungs)):
            made = cuts(graph, room, wish)
            if wish < room or not made.tiled:
                found.setdefault(made, wish / room)
        return list(found.values()) or [1.0]


def linear_policy(graph: Graph, room: int, host_room: int) -> Policy:
    """The linear-time planner's choices, starting from where its own run would leave the inputs.

    Left to itself it sends an update to wherever the state happens to be, and would never reach that steady state.
    """
    places = steady_places(graph, LINEAR)
    program = split(sequence(graph, places, LINEAR, room), room, room)
    end = len(program.steps)
    kept = {graph.storage[stay.value] for stay in plan_residency(program, places, room).stays if stay.last == end}
    evicted = frozenset(graph.storage[name] for name in graph.live if not graph.values[name].lent) - kept
    steady = sequence(graph, steady_places(graph, Policy(evicted=evicted), host_room), LINEAR, room)
    host_ops = frozenset(step.op.index for step in steady.steps if step.host and step.op.movable)
    return Policy(host_ops, placed=True, evicted=evicted)


class _Priced(NamedTuple):
    """A placement, with the menu that each block has under it."""

    placed: Policy
    menus: list[list[Option]]  # by block
    entries: list[list[MenuEntry]]
    peak_elsewhere: int  # outside all blocks


class _Search:
    """Makes a policy for each placement of one form, by choosing from the blocks' menus."""

    def __init__(self, graph: Graph, room: int, costs: Costs, may_pack: Callable[[Op], bool], host_room: int) -> None:
        self.graph, self.room = graph, room
        given = sum(size for name, size in graph.sizes.items() if name not in graph.producer)
        if given > room + host_room:
            costs = costs.through_disk()
        self.costs = costs
        self.placement = Placement(graph, costs)
        self.chain = self.placement.chain()
        self.activations = Activations(graph, costs, may_pack)
        self._known: dict[int, _Priced] = {}
        last = len(self.chain) - 1
        first = bisect.bisect_left(range(last), True, key=self._fits)
        self.steps = list(dict.fromkeys(first + round(share * (last - first)) for share in FURTHER_PLACEMENTS))

    def candidate(self, step: int) -> tuple[Policy, bool]:
        """The policy for one placement of the chain, and whether it recomputes or swaps anything."""
        picks = self._picks(step, self.priced(step).entries, self.room)
        return self._policy(step, picks), any(picks)

    def streamed(self, step: int) -> Iterator[int]:
        """Placements like that one, which join the chain at its end."""
        for side in self.placement.streamed(self.chain[step]):
            self.chain.append(side)
            yield len(self.chain) - 1

    def cautious(self, step: int) -> Iterator[Policy]:
        """The menus take a swap to hide behind its neighbour's work, and know nothing of other transfers.

        So these are the choices for a link that is busy already, and for leaving transfers more room.
        """
        entries, link = self.priced(step).entries, self.costs.hardware.link_bytes_per_second
        busy = [[e._replace(seconds=e.seconds + 2 * e.in_transit / link) for e in menu] for menu in entries]
        seen = [self._picks(step, entries, self.room)]
        variants = [(busy, self.room), (entries, self.room - self.room // HEADROOM_SHARE)]
        if self._least_room(entries) > self.room // 2:
            variants.append((entries, 0))  # the menus may fit only by swaps that cost more than evicting would
        for menus, room in variants:
            if (picks := self._picks(step, menus, room)) not in seen:
                seen.append(picks)
                yield self._policy(step, picks)

    def _picks(self, step: int, entries: list[list[MenuEntry]], room: int) -> list[int]:
        largest = max((self.graph.sizes[name] for name in self.priced(step).placed.away), default=0)
        headroom = min(room // HEADROOM_SHARE, 2 * largest)  # to prefetch into
        picks = choose(entries, room - headroom) or choose(entries, room)
        if picks is None:  # come as near as we can, and leave the rest to the linear-time planner
            picks = choose(entries, self._least_room(entries))
            assert picks is not None
        return picks

    def _fits(self, step: int) -> bool:
        _, _, entries, elsewhere = self.priced(step)
        return max(elsewhere, self._least_room(entries)) <= self.room

    @staticmethod
    def _least_room(entries: list[list[MenuEntry]]) -> int:
        """Enough for each block's leanest entry."""
        room = kept = 0
        for menu in entries:
            leanest = min(menu, key=lambda entry: (entry.kept + entry.in_transit, entry.peak))
            room = max(room, kept + leanest.peak)
            kept += leanest.kept + leanest.in_transit
        return room

    def priced(self, step: int) -> _Priced:
        if step not in self._known:
            self._known[step] = self._price(step)
        return self._known[step]

    def _price(self, step: int) -> _Priced:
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
            [MenuEntry(o.seconds, o.kept, o.in_transit, int((base[o.positions] + o.memory).max())) for o in menu]
            for menu in menus
        ]
        return _Priced(placed, menus, entries, int(base[activations.end if menus else 0 :].max()))

    def _policy(self, step: int, picks: list[int]) -> Policy:
        placed, menus, *_ = self.priced(step)
        return self.activations.leaves((menu[pick] for menu, pick in zip(menus, picks, strict=True)), placed)
