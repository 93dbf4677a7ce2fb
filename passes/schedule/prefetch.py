"""Spend spare memory on hiding transfers: fetch earlier, and free an offloaded buffer later."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from partitioner.passes.constants import PREFETCH_MARGIN, PREFETCH_REACHES
from partitioner.passes.cost.model import Costs, usual
from partitioner.passes.ir.program import Program
from partitioner.passes.schedule.residency import Residency, Stay
from partitioner.passes.tiling.frames import FRAMES


class _Times(NamedTuple):
    """When things would happen if memory were ample, from the moment at which the device begins a run."""

    steps: list[float]  # the start of each, and the end
    computed: dict[int, float]  # when the CPU has made each value
    sent: dict[Stay, float]  # when each offload ends
    renewed: dict[int, float]  # when the CPU has written each input, from the start of the next run


def overlap(program: Program, residency: Residency, room: int, costs: Costs) -> None:
    """Widen the stays of `residency`, which nothing else has seen yet."""
    fetches = [stay for stay in residency.stays if stay.fetched]
    offloads = [stay for stay in residency.stays if stay.offload is not None]
    if not fetches and not offloads:
        return
    spare, end = room - residency.memory(program), len(program.steps)
    durations = {s: PREFETCH_MARGIN * costs.moving(program.values[s.value]) for s in (*fetches, *offloads)}
    loops = _loops(program)
    times = _play(program, fetches, offloads, durations, costs, {})
    if any(time > 0 for time in times.renewed.values()):
        times = _play(program, fetches, offloads, durations, costs, times.renewed)

    # Each direction carries one transfer at a time, so those before or after it move its ideal time.
    early: list[tuple[Stay, float, float]] = []  # with when it is needed, and when it should start
    time = np.inf
    for stay in reversed(fetches):
        time = min(time, times.steps[stay.first]) - durations[stay]
        early.append((stay, times.steps[stay.first], time))
    early.reverse()
    # When memory is short, the wait should be for the oldest offload, since that ends first.
    late = [(stay, times.steps[min(stay.last + 1, end)], sent) for stay, sent in times.sent.items() if stay.freed][::-1]

    busy = [0.0, *itertools.accumulate(0.0 if step.host else costs.device(step.op) for step in program.steps)]
    needed = {stay: stay.first for stay in fetches}
    following = {stay.previous: stay for stay in residency.stays}

    def free_later(stay: Stay, time: float) -> bool:
        size, start = program.values[stay.value].size, stay.last + 1
        stop = min(bisect.bisect_left(times.steps, time), following[stay].first if stay in following else end)
        if stay.last in loops:
            stop = min(stop, loops[stay.last].stop)
        steps = _affordable(spare[start:stop], size)
        if stay.last not in loops and stay.last + steps in loops:
            steps = loops[stay.last + steps].start - start
        spare[start : start + steps] -= size
        stay.last += steps
        return stay.last + 1 >= stop

    def fetch_earlier(stay: Stay, time: float) -> bool:
        # Python itself waits for the CPU, so a fetch that is issued too soon would keep the device from its work.
        ready = bisect.bisect_left(times.steps, times.computed.get(stay.value, 0.0))
        ready = min(ready, bisect.bisect(busy, busy[needed[stay]] - durations[stay]) - 1)
        size, after = program.values[stay.value].size, stay.previous.last + 1 if stay.previous else 0
        start = max(bisect.bisect(times.steps, time) - 1, ready, stay.earliest, after)
        steps = _affordable(spare[start : stay.first][::-1], size)
        if stay.first - 1 not in loops and stay.first - steps - 1 in loops:
            steps = stay.first - loops[stay.first - steps - 1].stop - 1
        spare[stay.first - steps : stay.first] -= size
        stay.first -= steps
        return stay.first <= start

    # Every transfer gets a little room before any gets much, so that a busy direction does not starve the other.
    for stay, due, at in early:
        fetch_earlier(stay, max(at, due - durations[stay]))
    for reach in np.multiply(PREFETCH_REACHES, usual(durations.values()) or 1.0).tolist():
        late = [
            (s, done, sent) for s, done, sent in late if free_later(s, min(sent, done + reach)) and sent > done + reach
        ]
        early = [(s, due, at) for s, due, at in early if fetch_earlier(s, max(at, due - reach)) and at < due - reach]


def _loops(program: Program) -> dict[int, range]:
    """The steps after which an instruction is inside a loop, each with all of its loop. No transfer enters one."""
    ends = [t for t, step in enumerate(program.steps) if step.op.trips > 1 and step.op.target in FRAMES]
    return {t: loop for loop in map(range, ends[::2], ends[1::2]) for t in loop}


def _play(
    program: Program,
    fetches: list[Stay],
    offloads: list[Stay],
    durations: dict[Stay, float],
    costs: Costs,
    renewed: dict[int, float],
) -> _Times:
    """The device waits only for the CPU, which waits for its operands."""
    awaited: defaultdict[int, list[Stay]] = defaultdict(list)
    leaving: defaultdict[int | None, list[Stay]] = defaultdict(list)
    for stay in fetches:
        awaited[stay.first].append(stay)
    for stay in offloads:
        leaving[stay.offload].append(stay)
    steps, computed, sent, arrived, storage = [], dict(renewed), {}, dict[int, float](), dict[int, int]()
    device, link, cpu = 0.0, 0.0, max(renewed.values(), default=0.0)
    for t in range(-1, len(program.steps)):
        for stay in awaited.get(t, ()):
            if stay.value in computed:
                device = max(device, computed[stay.value] + durations[stay])
        if t >= 0:
            steps.append(device)
            step = program.steps[t]
            storage.update({new: storage.get(old, old) for old, new in step.op.writes})
            if not step.host:
                device += costs.device(step.op)
            elif step.reuse and step.op.reads[0] in computed:
                computed[step.op.fresh[0]] = computed[step.op.reads[0]]
            elif step.op.movable and not step.reuse:
                cpu = max([cpu, *(arrived.get(name, 0.0) for name in step.op.reads)]) + costs.cpu(step.op)
                computed.update(dict.fromkeys(step.op.makes, cpu))
        for stay in leaving.get(t, ()):
            link = sent[stay] = arrived[stay.value] = max(link, device) + durations[stay]
    later = {storage[name]: computed[name] - device for name in program.live if name in computed and name in storage}
    return _Times([*steps, device], computed, sent, later)


def _affordable(spare: np.ndarray, size: int) -> int:
    short = np.flatnonzero(spare < size)
    return int(short[0]) if len(short) else len(spare)
