"""The solver: simulate a few proposals for each form of the graph, and keep the fastest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from partitioner.passes.constants import (
    CLOSE_ENOUGH,
    FAR_OFF,
    FIRST_DRAFTS,
    LEAST_TRIALS,
    MAX_TILES_SEARCHED,
    MAX_TILES_SEARCHED_ON_CPU,
    MIN_LOSSY_GAIN,
    MIN_WINDOWS_GAIN,
    NEAR_BEST,
    RUNGS_PER_DOUBLING,
    RUNGS_TRIED,
    SCHEDULING_SECONDS,
    TRIAL_OPS,
    WINDOW_TRIALS,
)
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Graph, Op, Phase
from partitioner.passes.ir.policy import LINEAR, Leave, Policy
from partitioner.passes.schedule.build import Schedule, schedule
from partitioner.passes.schedule.linearize import sequence
from partitioner.passes.schedule.residency import NEVER, plan_residency
from partitioner.passes.schedule.simulate import simulate
from partitioner.passes.schedule.verify import verify
from partitioner.passes.solver.activations import Activations
from partitioner.passes.solver.blocks import Blocks
from partitioner.passes.solver.climb import Climb
from partitioner.passes.solver.occupancy import not_brought_back, steady_places
from partitioner.passes.solver.proposals import Groundwork, Proposals
from partitioner.passes.solver.variants import CHUNKED_LOSS, PLAIN, RESIDENT, Forms
from partitioner.passes.solver.windows import WindowChoices, count_tiles, large_ops, window_share
from partitioner.passes.tiling.apply import Cuts, cuts, split


class Solution(NamedTuple):
    """The policy that was chosen, and its simulated time."""

    policy: Policy
    seconds: float


class Outlook(NamedTuple):
    """What a plan would come to."""

    seconds: float
    peak_bytes: int
    bytes_off_device: int


def resident(forms: Forms, room: int, costs: Costs) -> Policy | None:
    """The policy of the first form that fits whole, if one does."""
    level = next((level for level in forms.graphs if forms.resident_bytes(level) <= room), None)
    if level is None:
        return None
    policy = RESIDENT if level == PLAIN else replace(RESIDENT, form=level)
    if not costs.hardware.fuses:
        return policy
    # Inside a fused kernel, some values are quicker to compute again than to save.
    activations = Activations(Blocks(forms.graphs[level]), costs, lambda op: False)
    unpacked = ([option for option in menu if Leave.PACK not in option.leaves.values()] for menu in activations.menus)
    return activations.policy(policy, [min(menu, key=lambda option: option.seconds) for menu in unpacked])


def solve(
    forms: Forms, room: int, costs: Costs, may_pack: Callable[[Op], bool], repeats: int = 1, hurried: bool = False
) -> Solution:
    """A policy for a whole micro-batch, as if it ran again and again. Its update comes once in `repeats` of them.

    A `hurried` search leaves out its last trials, which take most of its time and gain a few per cent.
    """
    room = forms.at_least_floor(room)
    solution = _Trials(forms, room, costs, may_pack, repeats).search(hurried)
    values = forms.graphs[solution.policy.form or PLAIN].values
    packed = (name for leaves in solution.policy.leaves.values() for name, how in leaves if how is Leave.PACK)
    if any(values[name].dtype.is_floating_point for name in packed):
        exact = _Trials(forms, room, costs, lambda op: False, repeats).search(hurried)
        if solution.seconds > exact.seconds * (1 - MIN_LOSSY_GAIN):
            return exact
    return solution


def estimate(forms: Forms, room: int, costs: Costs, may_pack: Callable[[Op], bool], repeats: int = 1) -> Outlook:
    """For `repeats` micro-batches and their update, by the linear programme. It takes a fraction of `solve`'s time."""
    room = forms.at_least_floor(room)
    level = next((level for level in forms.graphs if forms.resident_bytes(level) <= room), None)
    if level is not None:
        times = [(op.phase is Phase.UPDATE or op.facts.update, costs.kernel(op)) for op in forms.graphs[level].ops]
        return Outlook(sum(time * (1 if once else repeats) for once, time in times), forms.resident_bytes(level), 0)
    proposals = next(_Trials(forms, room, costs, may_pack, repeats).proposals(forms.fitting(room)[-1]))
    _, setting = _first_draft(proposals)
    proposals.save_ram(*setting, NEAR_BEST / 2)
    return Outlook(proposals.seconds, room, proposals.bytes_off_device)


def _first_draft(proposals: Proposals) -> tuple[float, tuple[float, float]]:
    """The lower of the first drafts' estimates, and its setting."""
    return min((proposals.estimate(*setting), setting) for setting in FIRST_DRAFTS)


def steady(forms: Forms, policy: Policy, room: int, costs: Costs) -> tuple[Policy, Schedule]:
    """A policy's schedule once it has run before. What a run must evict, the next one does not find on the device."""
    graph, host_room = forms.graphs[policy.form or PLAIN], forms.host_room
    scheduled = schedule(graph, steady_places(graph, policy, host_room), policy, room, costs, host_room)
    if lost := not_brought_back(graph, scheduled):
        policy = replace(policy, evicted=policy.evicted | lost)
        scheduled = schedule(graph, steady_places(graph, policy, host_room), policy, room, costs, host_room)
    return policy, scheduled


class _Trials:
    """Policies for one room, each scheduled and simulated, and those that are near the fastest so far."""

    def __init__(self, forms: Forms, room: int, costs: Costs, may_pack: Callable[[Op], bool], repeats: int) -> None:
        self.forms, self.room, self.costs, self.may_pack, self.repeats = forms, room, costs, may_pack, repeats
        self.best = Solution(LINEAR, math.inf)
        self._least_estimate = math.inf
        self._near: dict[Solution, Schedule] = {}
        self._times: dict[object, float] = {}

    def time(self, policy: Policy) -> float:
        key = *(item for item in vars(policy).values() if not isinstance(item, dict)), *sorted(policy.leaves.items())
        if key not in self._times:
            policy, scheduled = steady(self.forms, policy, self.room, self.costs)
            solution = Solution(policy, self._simulated(scheduled))
            self._times[key], self._near[solution] = solution.seconds, scheduled
            self.best = min(self.best, solution, key=lambda each: each.seconds)
            limit = self.best.seconds * (1 + NEAR_BEST)
            self._near = {each: found for each, found in self._near.items() if each.seconds <= limit}
        return self._times[key]

    def search(self, hurried: bool) -> Solution:
        forms, room = self.forms, self.room
        *plainer, leanest = forms.fitting(room)
        levels, in_windows = [], None
        if whole := resident(forms, room, self.costs):
            self.time(whole)
            if whole.form != CHUNKED_LOSS:
                return self.best
        else:
            levels.append(leanest)
            in_windows = self._in_windows(leanest)
            most = MAX_TILES_SEARCHED_ON_CPU if self.costs.hardware.kind == "cpu" else NEVER
            if in_windows and count_tiles(forms.graphs[leanest], room) > min(most, MAX_TILES_SEARCHED):
                return in_windows
        # Chunks cost a little time, so where the whole loss fits it may be better to recompute something else.
        for level in plainer[-1:] if leanest == CHUNKED_LOSS else ():
            graph = forms.graphs[level]
            if max(graph.working_set(op) for op in graph.ops if not op.movable) <= room:
                levels.append(level)
        candidates = [(*_first_draft(each), level, each) for level in levels for each in self.proposals(level)]
        self._least_estimate = min((candidate[0] for candidate in candidates), default=math.inf)
        climbs: list[Climb] = []
        for estimate, first, level, proposals in sorted(candidates, key=lambda candidate: candidate[0]):
            if proposals.through_disk or self.hopeful(estimate):
                climbs.append(Climb(self, proposals, level, first, self._piece_shares(level)))
                if len(climbs) == 1 or climbs[0].leader.pace < 1:
                    climbs[-1].try_paces()
        if climbs:
            leader = min(climbs, key=lambda climb: climb.seconds)
            if not hurried:
                leader.finish()
            leader.save_ram()
        if not whole and self._far_off():
            self.time(replace(linear_policy(forms.graphs[leanest], room, forms.host_room), form=leanest))
        gain = max(self.best.seconds * MIN_WINDOWS_GAIN, len(forms.graphs[leanest].ops) * SCHEDULING_SECONDS)
        if in_windows and in_windows.seconds < self.best.seconds - gain:
            return in_windows
        return min(self._near, key=self._bytes_off_device) if len(self._near) > 1 else self.best

    def _in_windows(self, level: int) -> Solution | None:
        """Each trial saves less than the last, by what that one had to put on the disk."""
        graph, host_room = self.forms.graphs[level], self.forms.host_room
        if not large_ops(graph, self.room):
            return None
        choices, room, tried = WindowChoices(graph, self.costs), host_room or NEVER, dict[int, Solution]()
        share = window_share(graph, self.room, self.forms.floor(level)[0])
        for _ in range(WINDOW_TRIALS):
            policy, saved = choices.policy(room)
            if saved in tried:
                break
            policy = linear_policy(graph, self.room, host_room, replace(policy, piece_share=share))
            policy, scheduled = steady(self.forms, replace(policy, form=level), self.room, self.costs)
            tried[saved] = Solution(policy, self._simulated(scheduled))
            if not host_room or not (spilled := verify(scheduled, self.room, host_room).disk_peak_bytes):
                break
            room = min(room, saved) - spilled
        return min(tried.values(), key=lambda each: each.seconds)

    def _simulated(self, scheduled: Schedule) -> float:
        return simulate(scheduled, self.costs, self.costs.recording(self.forms.graphs[PLAIN]))

    def hopeful(self, estimate: float) -> bool:
        most = max(LEAST_TRIALS, TRIAL_OPS // max(1, len(self.forms.graphs[PLAIN].ops)))
        return len(self._times) < most * (1 + self._far_off()) and estimate * (1 + CLOSE_ENOUGH) < self.best.seconds

    def _far_off(self) -> bool:
        return self.best.seconds > self._least_estimate * (1 + FAR_OFF)

    def _bytes_off_device(self, solution: Solution) -> tuple[int, float]:
        footprint = verify(self._near[solution], self.room, self.forms.host_room)
        return footprint.host_peak_bytes + footprint.disk_peak_bytes, solution.seconds

    def proposals(self, level: int) -> Iterator[Proposals]:
        graph, host_room, hardware = self.forms.graphs[level], self.forms.host_room, self.costs.hardware
        groundwork = Groundwork(graph, self.costs, self.may_pack, self.repeats)
        proposals = Proposals(groundwork, self.room, host_room, copies=True)
        if not proposals.spills():
            yield proposals
            return
        # Which bytes go to the disk is decided later, so the link is priced both as it is and as the disk.
        yield Proposals(groundwork, self.room, host_room, copies=False)
        if hardware.disk_bytes_per_second < hardware.link_bytes_per_second:
            groundwork = Groundwork(graph, self.costs.through_disk(), self.may_pack, self.repeats)
            yield Proposals(groundwork, self.room, NEVER, copies=False)

    def _piece_shares(self, level: int) -> list[float]:
        """Chunks and tiles as large as the room allows can crowd out what they work on, so smaller ones are tried.

        The sizes come from one ladder whatever the room, so that what was best in a smaller room is tried again.
        """
        graph, room = self.forms.graphs[level], max(self.room, 1)
        top = math.floor(RUNGS_PER_DOUBLING * math.log2(room))
        rungs = [math.floor(2 ** (rung / RUNGS_PER_DOUBLING)) for rung in range(top, top - RUNGS_TRIED, -1)]
        found: dict[Cuts, float] = {}
        tiles = False
        for wish in dict.fromkeys(self.forms.at_least_floor(wish, level) for wish in (room, *rungs)):
            made = cuts(graph, room, wish)
            tiles = tiles or (wish == room and made.tiled)
            if wish < room if tiles else not made.tiled:  # an op that fits whole is never worth tiling
                found.setdefault(made, wish / room)
        return list(found.values()) or [1.0]


def linear_policy(graph: Graph, room: int, host_room: int, given: Policy = LINEAR) -> Policy:
    """The linear-time planner's choices, starting from where its own run would leave the inputs.

    Left to itself it sends an update to wherever the state happens to be, and would never reach that steady state.
    """
    places = steady_places(graph, LINEAR)
    program = split(sequence(graph, places, given, room), room, round(room * given.piece_share), given.windows)
    end = len(program.steps)
    kept = {graph.storage[stay.value] for stay in plan_residency(program, places, room).stays if stay.last == end}
    evicted = frozenset(graph.storage[name] for name in graph.live if not graph.values[name].lent) - kept
    steady = sequence(graph, steady_places(graph, Policy(evicted=evicted), host_room), given, room)
    host_ops = frozenset(step.op.index for step in steady.steps if step.host and step.op.movable)
    return replace(given, host_ops=host_ops, placed=True, evicted=evicted)
