"""The linear-time planner: walk the steps, and when memory is short evict what is needed last.

It follows the policy's swaps, so it also finishes the solver's plans, and it is what keeps every
schedule inside its budget. It evicts as early and fetches as late as it can; `prefetch.py` then spends
the spare memory.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

import numpy as np

from partitioner.passes.constants import NEAR_STEPS
from partitioner.passes.ir.graph import Phase
from partitioner.passes.ir.policy import Places
from partitioner.passes.ir.program import Program
from partitioner.passes.tiling.frames import open_windows, terms_of

NEVER = 1 << 60


@dataclass(eq=False)
class Stay:
    """One stretch of a value on the device. Step -1 is the start, and the step after the last is the end."""

    value: int
    first: int
    last: int
    fetched: bool = False
    earliest: int = 0  # a fetch cannot come before this step, when the host has the value
    previous: Stay | None = None
    offload: int | None = None  # copied to the host after this step
    freed: bool = False  # otherwise it is overwritten in place, or stays to the end
    in_place: bool = False  # it took over the memory of its last version


@dataclass(eq=False)
class Residency:
    """When each value is on the device, and when its copy on the host is freed."""

    stays: list[Stay] = field(default_factory=list)
    host_frees: list[tuple[int, int]] = field(default_factory=list)  # (after this step, value)

    def memory(self, program: Program) -> np.ndarray:
        """Device bytes during each step, and at the end."""
        change = np.zeros(len(program.steps) + 2, dtype=np.int64)
        for stay in self.stays:
            size = program.values[stay.value].size
            change[max(stay.first + stay.in_place, 0)] += size
            change[stay.last + 1] -= size
        used = np.cumsum(change)[:-1]
        used[:-1] += np.fromiter((step.scratch for step in program.steps), np.int64, len(program.steps))
        return used


def plan_residency(program: Program, places: Places, room: int, headroom: int = 0) -> Residency:
    return _Planner(program, places, room, headroom).run()


def _futures(program: Program) -> tuple[list[dict[int, tuple[int, bool]]], dict[int, tuple[int, bool]]]:
    """After each step, and at the start: each value's next use on the device, and whether it has any use."""
    end = len(program.steps)
    future = {name: (end if name in program.deliver else NEVER, True) for name in program.live}
    after = []
    for t in reversed(range(end)):
        step = program.steps[t]
        op = step.op
        now = {name: future.pop(name, (NEVER, False)) for name in (*step.op.fresh, *(new for _, new in op.writes))}
        for name in op.reads:
            now[name] = future.get(name, (NEVER, False))
        for old, _ in op.writes:
            now[old] = NEVER, False
        for name in op.reads:
            future[name] = now[name][0] if step.host else t, True
        for name in terms_of(op).held if step.host else ():
            now.setdefault(name, future.get(name, (NEVER, False)))
            future[name] = t, True
        after.append(now)
    return after[::-1], future


class _Planner:
    """Walks a program with a fixed room, and decides each value's stays on the device."""

    def __init__(self, program: Program, places: Places, room: int, headroom: int) -> None:
        self.program, self.places, self.room, self.headroom = program, places, room, headroom
        self.sizes = {name: value.size for name, value in program.values.items()}
        self.result = Residency()
        self.resident: dict[int, Stay] = {}
        self.latest: dict[int, Stay] = {}
        self.on_host = {name: 0 for name, place in places.items() if place.host or place.disk}  # since which step
        self.next_use: dict[int, int] = {}
        self.victims: list[tuple[int, int, int]] = []
        self.used = 0
        self.loop_end: int | None = None  # inside one. Every trip must find what the first did, so nothing is evicted.

    def run(self) -> Residency:
        program = self.program
        after, at_start = _futures(program)
        for name, place in self.places.items():
            if place.device:
                self._arrive(name, -1)
            self._settle(name, -1, *at_start.get(name, (NEVER, False)), leave=name in program.lingering)
        for t, step in enumerate(program.steps):
            op = step.op
            if step.host:
                for name in op.reads:
                    self._offload(name, at_once=True)
                if (terms := terms_of(op)).held or terms.spare:
                    self._gather(t, terms.held, terms.spare)
                ends = (end for end in range(t + 1, len(program.steps)) if program.steps[end].host)
                self.loop_end = next(ends) if op.target is open_windows and op.trips > 1 else None
                for old, _ in op.writes:
                    del self.on_host[old]
                self.on_host.update(dict.fromkeys((*step.op.fresh, *(new for _, new in op.writes)), t + 1))
            else:
                self._gather(t, op.reads, op.scratch + sum(self.sizes[name] for name in op.fresh))
                for name in step.op.fresh:
                    self._arrive(name, t)
                for old, new in op.writes:
                    self.used -= self.sizes[self.resident.pop(old).value]
                    self._arrive(new, t).in_place = True
                    if new in program.written_back and self.sizes[new]:
                        self._offload(new)
            visit_ends = step.again or op.phase is not Phase.FORWARD
            for name, (next_use, alive) in after[t].items():
                leave = name in step.swaps or (visit_ends and next_use == NEVER and name in program.away)
                self._settle(name, t, next_use, alive, leave)
        end = len(program.steps)
        self._gather(end, tuple(sorted(program.deliver)), 0)
        for stay in self.resident.values():
            stay.last = end
        self.result.host_frees += [(end, name) for name in self.on_host if program.values[name].lent]
        self._drop_twins()
        return self.result

    def _drop_twins(self) -> None:
        """A weight that lives on the device gives up its copy on the host, once it has come."""
        program = self.program
        staying = {name for name in program.resident if name in self.resident and not self.resident[name].previous}
        staying -= {name for step in program.steps if staying and step.host for name in step.op.reads}
        looped = {t for t, step in enumerate(program.steps) if staying and step.op.trips > 1}
        for name in sorted(staying):
            first = self.resident[name].first
            self.result.host_frees.append((len(program.steps) if first in looped else first, name))

    def _arrive(self, name: int, t: int) -> Stay:
        stay = self.resident[name] = Stay(name, t, t, previous=self.latest.get(name))
        self.latest[name] = stay
        self.result.stays.append(stay)
        self.used += self.sizes[name]
        return stay

    def _gather(self, t: int, reads: tuple[int, ...], extra: int) -> None:
        """Bring `reads` to the device for step `t`, with `extra` bytes to spare."""
        absent = [name for name in reads if name not in self.resident]
        extra += sum(self.sizes[name] for name in absent)
        while self.used + extra > self.room - self.headroom and self.victims and self.loop_end is None:
            distance, _, name = self.victims[0]
            if name in self.resident and self.next_use[name] == -distance:
                if -distance <= t + (0 if self.used + extra > self.room else NEAR_STEPS):
                    break
                self._evict(name)
            heapq.heappop(self.victims)
        assert self.used + extra <= self.room, "the floor was checked first"
        for name in absent:
            stay = self._arrive(name, t)
            stay.fetched, stay.earliest = True, self.on_host[name]
        for name in reads:
            self.resident[name].last = t

    def _settle(self, name: int, t: int, next_use: int, alive: bool, leave: bool) -> None:
        self.next_use[name] = next_use
        lent = self.program.values[name].lent
        if not alive and self.on_host.pop(name, None) is not None:
            in_each_trip = self.program.values[name].trips > 1
            self.result.host_frees.append((t if in_each_trip or self.loop_end is None else self.loop_end, name))
        if name not in self.resident or lent:
            return
        if not alive:
            self._free(name)
        elif leave or (next_use == NEVER and name not in self.program.live):
            self._evict(name)
        elif self.sizes[name] and self.room < NEVER:
            heapq.heappush(self.victims, (-next_use, t, name))

    def _offload(self, name: int, at_once: bool = False) -> None:
        """After its last use so far, or `at_once` when it was made, so that the CPU need not wait for the device."""
        if name not in self.on_host:
            stay = self.resident[name]
            stay.offload = stay.first if at_once else stay.last
            self.on_host[name] = stay.last + 1

    def _evict(self, name: int) -> None:
        self._offload(name)
        self._free(name)

    def _free(self, name: int) -> None:
        self.resident.pop(name).freed = True
        self.used -= self.sizes[name]
