"""One compiled function's caches: segment -> graph -> policy -> generated code."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable

from partitioner.driver.constants import (
    CREEP_SHARE,
    MAX_KEPT_OPS,
    MAX_RELATIVES,
    MAX_SOLVED_OPS,
    MAX_VARIANTS,
    SIZE_CREEP_SHARE,
    SIZE_TOLERANCE,
    SMALL_OPS,
)
from partitioner.driver.plans import progress, reasons
from partitioner.driver.plans.disk_cache import Solver
from partitioner.driver.plans.entries import PlanEntry, Planned
from partitioner.driver.plans.history import Conditions, Expectation, Expectations
from partitioner.driver.plans.relatives import Sizes
from partitioner.driver.plans.runnable import Runnable
from partitioner.driver.plans.segments import Segment
from partitioner.options import Options
from partitioner.passes.compile import compile_form
from partitioner.passes.cost.hardware import Hardware
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.policy import Places, Policy
from partitioner.passes.ir.scratch import NO_SCRATCH
from partitioner.passes.schedule.residency import NEVER
from partitioner.passes.solver.variants import PLAIN, RESIDENT, Forms
from partitioner.plan import Stats
from partitioner.runtime.spec.errors import format_bytes
from partitioner.trace.tape import Unit

_LOG = logging.getLogger(__name__)
WORKING_SHARE = 32  # a judgement: the room to work in, beside what a stage keeps


def kept_bytes(forms: Forms) -> int:
    """What a micro-batch needs besides its saved values: weights, gradients and state, and room to work in."""
    graph = forms.graphs[PLAIN]
    lasting = {graph.storage[name] for name in graph.values if name in graph.live or name not in graph.producer}
    kept = sum(graph.sizes[name] for name in lasting)
    return kept + forms.at_least_floor(kept // WORKING_SHARE)


def among(count: int, room: int, kept: int) -> int:
    """The room to plan one micro-batch for, if the saved values of `count` must fit."""
    return min(room, kept + (room - kept) // count)


class Planner:
    """Finds or builds the graph, the policy and the code for each segment of one compiled step."""

    def __init__(self, options: Options, hardware: Hardware, stats: Stats, shows_progress: bool = False) -> None:
        self._shows_progress = shows_progress
        self.options, self.hardware, self.stats = options, hardware, stats
        self.expectations = Expectations()
        self.solver = Solver(options, hardware)
        self.solves = 0
        self.micro_batches = 1  # since the last update, the one in progress included
        self.conditions = Conditions(NEVER, NO_SCRATCH)
        self._entries: dict[Hashable, Planned] = {}  # the least recently used first
        self._room_ops, self._steps_kept = MAX_KEPT_OPS, 1
        self._largest = 0  # the weight of the largest micro-batch so far

    def limit_to(self, ops: int, steps_kept: int) -> None:
        self._room_ops, self._steps_kept = min(ops, MAX_KEPT_OPS), steps_kept
        self._evict()

    @property
    def kept_ops(self) -> int:
        return sum(planned.weight for planned in self._entries.values()) + self.expectations.kept_ops

    def _evict(self) -> None:
        """The least recently used go first. Graphs and expectations each get half of the room."""
        room = max(self._room_ops // 2, self._steps_kept * self._largest)
        self.expectations.limit_to(room)
        excess = sum(planned.weight for planned in self._entries.values()) - room
        while excess > 0 and len(self._entries) > 1:
            # One that others take after would stay in memory anyway, and is what makes their sizes cheap.
            needed = {planned.relative for planned in self._entries.values()}
            oldest = self._entries.pop(next(key for key, planned in self._entries.items() if planned not in needed))
            excess -= oldest.weight
            _LOG.debug("dropped the plans of %d ops, which were the least recently used", len(oldest.sizes.calls))

    def entry(self, segment: Segment) -> PlanEntry:
        key = segment.key, self.conditions
        if (planned := self._entries.pop(key, None)) is not None:
            self._entries[key] = planned
            return PlanEntry(planned, segment.recording)
        planned = Planned(self.conditions, Sizes(segment.recording))
        entry = PlanEntry(planned, segment.recording)
        if relatives := self._relatives(planned):
            planned.take_after(relatives[0])
        else:
            forms = len(entry.forms.graphs)
            self._largest = max(self._largest, planned.weight, len(segment.unit.records) * forms)
        self._evict()
        self._entries[key] = planned
        return entry

    def _relatives(self, planned: Planned) -> list[Planned]:
        """The latest segments with its ops that have been lowered."""
        family, others = planned.sizes.family, reversed(self._entries.values())
        alike = (one for one in others if one.sizes.family is family and one.conditions == planned.conditions)
        return [one for one in alike if one.forms is not None and one is not planned][:MAX_RELATIVES]

    def policy(self, segment: Segment, entry: PlanEntry, share: Callable[[int], int], idle_bytes: int) -> Policy:
        """`share` gives the room that is left beside a number of bytes that the unit does not use."""
        return self._solved(segment, entry, share, idle_bytes) or entry.unsolved_policy(share(idle_bytes))

    def _solved(
        self, segment: Segment, entry: PlanEntry, share: Callable[[int], int], idle_bytes: int
    ) -> Policy | None:
        unit, planned = segment.unit, entry.planned
        if unit.broken or not planned.sizes.calls or not 1 < len(unit.records) <= MAX_SOLVED_OPS:
            return None
        expectation: Expectation | None
        if segment.whole:
            if planned.expectation is None:
                lowered = (planned.conditions, planned.forms) if planned.forms else None
                planned.expectation = self.expectations.remember(unit, segment.recording, lowered)
            else:
                self.expectations.use(planned.expectation)
            expectation = planned.expectation
            expectation.idle_bytes = idle_bytes
            if expectation.uses == 1 and (len(unit.records) < SMALL_OPS or unit.shaped_by_data):
                return None
        else:
            expectation = self.expectations.match(unit)
        if expectation is None or (unit.shaped_by_data and expectation.uses < 2):
            return None
        expectation.room = share(expectation.idle_bytes)
        if unit.in_flight > 1:
            forms = expectation.forms(self.conditions)
            expectation.room = among(unit.in_flight, expectation.room, kept_bytes(forms))
        if segment.whole and not self.hardware.fuses and entry.resident_bytes() <= expectation.room:
            return RESIDENT  # whatever a larger batch of the same kind needs
        policy, solved = expectation.policy(expectation.room, self.conditions, self._solve)
        self.solves += solved
        if solved:
            _LOG.info("solved a micro-batch of %d ops for %s", len(unit.records), format_bytes(expectation.room))
        return policy

    def _solve(self, forms: Forms, room: int) -> Policy:
        with progress.shown(
            "choosing what to keep, move and recompute", len(forms.graphs[PLAIN].ops) * self._shows_progress
        ):
            return self.solver.policy(forms, room, self.micro_batches)

    def early_starts(self, unit: Unit) -> tuple[list[int], int]:
        """The lengths at which to run the unit's tape, and the length at which to ask again whatever they are."""
        expectation = None if unit.shaped_by_data or unit.broken else self.expectations.repeated(unit)
        if expectation is None or len(expectation.trail) > MAX_SOLVED_OPS:
            return [], NEVER
        starts = expectation.early_starts(self.conditions, Costs(self.hardware))
        return starts, self.expectations.fork(unit, expectation)

    def runnable(self, entry: PlanEntry, places: Places, policy: Policy, room: int, host_room: int) -> Runnable | None:
        """None if the segment turns out to have a higher floor than `room`."""
        key, variants = (policy, tuple(places.items())), entry.planned.variants
        known = variants.pop(key, None)
        if known is None or not known.suits(room, host_room):
            resized, excess = self._resized(entry.planned, key, room, host_room)
            if resized is not None:
                known = resized
            elif entry.floor[0] > room:
                return None
            else:
                self._say_why(entry, policy, room, known)
                if excess < room // SIZE_CREEP_SHARE:
                    room = max(entry.floor[0], room - room // SIZE_CREEP_SHARE)
                elif known is not None and known.room > room:
                    room = max(entry.floor[0], room - room // CREEP_SHARE)
                with progress.shown("building a schedule", len(entry.graph.ops) * self._shows_progress):
                    compiled = compile_form(entry.forms, places, policy, room, Costs(self.hardware), host_room)
                known = Runnable(compiled, room, host_room)
                self.stats.plans_built += 1
        variants[key] = known
        if len(variants) > MAX_VARIANTS:
            variants.popitem(last=False)
        return known

    def _resized(
        self, planned: Planned, key: tuple[Policy, Hashable], room: int, host_room: int
    ) -> tuple[Runnable | None, int]:
        """A relative's schedule, if one is right for these sizes, fits, and does not move much that need not move.

        With it come the fewest bytes by which one that was right has outgrown the room.
        """
        excess = NEVER
        for relative in self._relatives(planned):
            earlier = relative.variants.get(key)
            if earlier is None or earlier.resized or earlier.seen is None:
                continue
            if earlier.moves and planned.sizes.total < SIZE_TOLERANCE[0] * relative.sizes.total:
                continue
            resizing = planned.sizes.since(relative.sizes)
            found = earlier.on_other_sizes(resizing, relative.nearest) if resizing else None
            if found is not None and found.suits(room, host_room):
                if planned.forms is None and planned.relative is not relative:
                    planned.take_after(relative)
                return found, excess
            if found is not None and found.footprint.peak_bytes > room:
                excess = min(excess, found.footprint.peak_bytes - room)
        return None, excess

    def _say_why(self, entry: PlanEntry, policy: Policy, room: int, known: Runnable | None) -> None:
        if _LOG.isEnabledFor(logging.INFO):
            cause = self._cause(entry, policy) if known is None else "the memory that is free for it has changed"
            what = f"{len(entry.graph.ops)} ops{reasons.where(entry.graph)}"
            _LOG.info("planning %s for %s, because %s", what, format_bytes(room), cause)

    def _cause(self, entry: PlanEntry, policy: Policy) -> str:
        """Why none of an entry's schedules is for this policy and the places where its tensors now are."""
        if not (variants := entry.planned.variants):
            others = (one.forms for one in reversed(self._entries.values()) if one is not entry.planned)
            return reasons.novelty(entry.graph, (forms.graphs[PLAIN] for forms in others if forms))
        if any(earlier == policy for earlier, _ in variants):
            return "other tensors are on the device than when it last began"
        return "the solver has made new choices for it"
