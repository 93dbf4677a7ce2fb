"""One compiled function's caches: segment -> graph -> policy -> generated code."""

from __future__ import annotations

import hashlib
import linecache
import logging
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from partitioner.driver.constants import (
    CREEP_SHARE,
    MAX_KEPT_OPS,
    MAX_SOLVED_OPS,
    MAX_VARIANTS,
    MIN_ROOM_SHARE,
    SMALL_OPS,
)
from partitioner.driver.plans import reasons
from partitioner.driver.plans.disk_cache import Solver
from partitioner.driver.plans.history import Conditions, Expectation, Expectations, build_forms
from partitioner.driver.plans.segments import Segment
from partitioner.options import Options
from partitioner.passes.compile import Compiled, compile_form
from partitioner.passes.cost.hardware import Hardware
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Graph
from partitioner.passes.ir.policy import LINEAR, Places, Policy
from partitioner.passes.ir.scratch import NO_SCRATCH
from partitioner.passes.schedule.residency import NEVER
from partitioner.passes.solver.search import RESIDENT
from partitioner.passes.solver.variants import PLAIN, Forms
from partitioner.plan import Stats
from partitioner.runtime.machine.machine import Machine
from partitioner.runtime.memory.buffers import Slot
from partitioner.runtime.spec.errors import format_bytes
from partitioner.trace.tape import Unit

_LOG = logging.getLogger(__name__)

COMPILED_LINES = 500  # at a time: Python's compiler takes some 10 KiB of RAM for each line of a function


class Runnable:
    """A schedule's generated code, compiled by Python, with the rooms that it was made for."""

    def __init__(self, compiled: Compiled, room: int, host_room: int) -> None:
        self.compiled, self.room, self.host_room = compiled, room, host_room
        self.verified = False
        source = compiled.code.source
        name = f"<partitioner schedule {hashlib.sha256(source.encode()).hexdigest()[:8]} {id(self):x}>"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name  # for tracebacks
        weakref.finalize(self, linecache.cache.pop, name, None)
        lines = source.splitlines()
        first = next(i for i, line in enumerate(lines) if line.startswith("def run(")) + 1
        self._stretches = [
            compile(
                "\n" * (start - 1) + "\n".join(["if True:", *lines[start : start + COMPILED_LINES], "    pass"]),
                name,
                "exec",
            )
            for start in range(first, len(lines), COMPILED_LINES)
        ]

    def run(self, machine: Machine, slots: Sequence[Slot], inputs: Sequence[Any], draws: Sequence[Any]) -> None:
        machine.slots = slots
        scope = {**self.compiled.code.constants, "rt": machine, "slots": slots, "k": inputs, "draws": draws}
        try:
            for stretch in self._stretches:
                exec(stretch, scope)
        finally:
            machine.slots = ()
            scope.clear()  # a traceback must not keep the values

    def suits(self, room: int, host_room: int) -> bool:
        peak, host_peak, disk_peak, _ = self.compiled.footprint
        on_host = host_peak <= host_room and (host_room <= self.host_room * 1.05 or not disk_peak)
        return on_host and peak <= room and (room <= self.room * 1.05 or peak <= self.room // 2)


@dataclass(eq=False)
class PlanEntry:
    """A segment's graph, the least memory in which it runs, and the schedules that have been made of it."""

    conditions: Conditions
    forms: Forms
    floor_bytes: int
    floor_cause: str
    expectation: Expectation | None = None  # of a segment that is its whole unit
    variants: OrderedDict[tuple[Policy, Hashable], Runnable] = field(default_factory=OrderedDict)

    @property
    def graph(self) -> Graph:
        return self.forms.graphs[PLAIN]

    def share(self, room: int, idle_bytes: int) -> int:
        """The room to plan for, beside values that the graph does not use."""
        return max(room - idle_bytes, self.floor_bytes, room // MIN_ROOM_SHARE)


def kept_bytes(forms: Forms) -> int:
    """What a micro-batch needs besides its saved values: weights, gradients and state, and room to work in."""
    graph = forms.graphs[PLAIN]
    lasting = {graph.storage[name] for name in graph.values if name in graph.live or name not in graph.producer}
    return sum(graph.sizes[name] for name in lasting) + forms.least_floor()[0]


def among(count: int, room: int, kept: int) -> int:
    """The room to plan one micro-batch for, if the saved values of `count` must fit."""
    return min(room, kept + (room - kept) // count)


class Planner:
    """Finds or builds the graph, the policy and the code for each segment of one compiled step."""

    def __init__(self, options: Options, hardware: Hardware, stats: Stats) -> None:
        self.options, self.hardware, self.stats = options, hardware, stats
        self.expectations = Expectations()
        self.solver = Solver(options, hardware)
        self.solves = 0
        self.conditions = Conditions(NEVER, NO_SCRATCH)
        self._entries: OrderedDict[Hashable, PlanEntry] = OrderedDict()
        self._room_ops, self._steps_kept = MAX_KEPT_OPS, 1
        self._largest = 0  # the weight of the largest micro-batch so far

    def limit_to(self, ops: int, steps_kept: int) -> None:
        self._room_ops, self._steps_kept = min(ops, MAX_KEPT_OPS), steps_kept
        self._evict()

    @property
    def kept_ops(self) -> int:
        return sum(map(_weight, self._entries.values())) + self.expectations.kept_ops

    def _evict(self) -> None:
        """The least recently used go first. Graphs and expectations each get half of the room."""
        room = max(self._room_ops // 2, self._steps_kept * self._largest)
        self.expectations.limit_to(room)
        excess = sum(map(_weight, self._entries.values())) - room
        while excess > 0 and len(self._entries) > 1:
            excess -= _weight(oldest := self._entries.popitem(last=False)[1])
            _LOG.debug("dropped the plans of %d ops, which were the least recently used", len(oldest.graph.ops))

    def entry(self, segment: Segment) -> PlanEntry:
        key = segment.key, self.conditions
        entry = self._entries.pop(key, None)
        if entry is None:
            forms = build_forms(segment.recording, self.conditions)
            entry = PlanEntry(self.conditions, forms, *forms.least_floor())
            self._largest = max(self._largest, _weight(entry), len(segment.unit.records) * len(forms.graphs))
            self._evict()
        self._entries[key] = entry
        return entry

    def policy(self, segment: Segment, entry: PlanEntry, share: Callable[[int], int], idle_bytes: int) -> Policy:
        """`share` gives the room that is left beside a number of bytes that the unit does not use."""
        unit = segment.unit
        if unit.broken or not entry.graph.ops or not 1 < len(unit.records) <= MAX_SOLVED_OPS:
            return LINEAR
        expectation: Expectation | None
        if segment.whole:
            if entry.expectation is None:
                entry.expectation = self.expectations.remember(unit, segment.recording, (entry.conditions, entry.forms))
            else:
                self.expectations.use(entry.expectation)
            expectation = entry.expectation
            expectation.idle_bytes = idle_bytes
            if expectation.uses == 1 and (len(unit.records) < SMALL_OPS or unit.shaped_by_data):
                return LINEAR
        else:
            expectation = self.expectations.match(unit)
        if expectation is None or (unit.shaped_by_data and expectation.uses < 2):
            return LINEAR
        expectation.room = share(expectation.idle_bytes)
        if unit.in_flight > 1:
            forms = expectation.forms(self.conditions)
            expectation.room = among(unit.in_flight, expectation.room, kept_bytes(forms))
        if segment.whole and not self.hardware.fuses and entry.forms.resident_bytes(PLAIN) <= expectation.room:
            return RESIDENT  # whatever a larger batch of the same kind needs
        policy, solved = expectation.policy(expectation.room, self.conditions, self.solver)
        self.solves += solved
        if solved:
            _LOG.info("solved a micro-batch of %d ops for %s", len(unit.records), format_bytes(expectation.room))
        return policy

    def early_starts(self, unit: Unit) -> list[int]:
        expectation = None if unit.shaped_by_data or unit.broken else self.expectations.repeated(unit)
        if expectation is None or len(expectation.trail) > MAX_SOLVED_OPS:
            return []
        return expectation.early_starts(self.conditions, Costs(self.hardware))

    def runnable(
        self, entry: PlanEntry, places: Places, policy: Policy, room: int, host_room: int, whole: bool
    ) -> Runnable:
        key = policy, tuple(places.items())
        known = entry.variants.pop(key, None)
        if known is None or not known.suits(room, host_room):
            if _LOG.isEnabledFor(logging.INFO):
                cause = self._cause(entry, policy) if known is None else "the memory that is free for it has changed"
                what = f"{len(entry.graph.ops)} ops{reasons.where(entry.graph)}"
                _LOG.info("planning %s for %s, because %s", what, format_bytes(room), cause)
            if known is not None and known.room > room:
                room = max(entry.floor_bytes, room - room // CREEP_SHARE)
            compiled = compile_form(entry.forms, places, policy, room, Costs(self.hardware), host_room, whole)
            known = Runnable(compiled, room, host_room)
            self.stats.plans_built += 1
        entry.variants[key] = known
        if len(entry.variants) > MAX_VARIANTS:
            entry.variants.popitem(last=False)
        return known

    def _cause(self, entry: PlanEntry, policy: Policy) -> str:
        """Why none of an entry's schedules is for this policy and the places where its tensors now are."""
        if not entry.variants:
            others = (other.graph for other in reversed(self._entries.values()) if other is not entry)
            return reasons.novelty(entry.graph, others)
        if any(earlier == policy for earlier, _ in entry.variants):
            return "other tensors are on the device than when it last began"
        return "the solver has made new choices for it"


def _weight(entry: PlanEntry) -> int:
    return len(entry.graph.ops) * len(entry.forms.graphs) + 100  # so that many tiny graphs are bounded too
