"""Spend spare memory on hiding transfers: fetch earlier, and free an offloaded buffer later."""

from __future__ import annotations

import numpy as np

from partitioner.passes.constants import PREFETCH_MARGIN
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.program import Program
from partitioner.passes.schedule.residency import Residency, Stay


def overlap(program: Program, residency: Residency, room: int, costs: Costs) -> None:
    """Widen the stays of `residency`, which nothing else has seen yet."""
    fetches = [stay for stay in residency.stays if stay.fetched]
    frees = sorted((s for s in residency.stays if s.offload is not None), key=lambda s: s.offload or 0)
    if not fetches and not frees:
        return
    spare = room - residency.memory(program)
    clock = np.cumsum([0.0] + [0.0 if step.host else costs.device(step.op) for step in program.steps])
    end = len(program.steps)

    def duration(stay: Stay) -> float:
        return PREFETCH_MARGIN * costs.transfer(program.values[stay.value].nbytes)

    # Each direction carries one transfer at a time, so those before or after it move its ideal step.
    wishes: list[tuple[int, bool, int, Stay]] = []
    time = np.inf
    for stay in reversed(fetches):
        time = min(time, clock[stay.first]) - duration(stay)
        wishes.append((stay.first, True, int(np.searchsorted(clock, time, side="right")) - 1, stay))
    wishes.reverse()
    time = 0.0
    for stay in frees:
        assert stay.offload is not None
        time = max(time, clock[min(stay.offload + 1, end)]) + duration(stay)
        if stay.freed:
            wishes.append((stay.last, False, int(np.searchsorted(clock, time)) - 1, stay))

    for _, fetch, ideal, stay in sorted(wishes, key=lambda wish: (wish[0], not wish[1])):
        size = program.values[stay.value].size
        if fetch:
            start = max(ideal, stay.earliest, stay.previous.last + 1 if stay.previous else 0)
            steps = _affordable(spare[start : stay.first][::-1], size)
            spare[stay.first - steps : stay.first] -= size
            stay.first -= steps
        else:
            stop = min(ideal + 1, stay.following.first if stay.following else end)
            steps = _affordable(spare[stay.last + 1 : max(stop, 0)], size)
            spare[stay.last + 1 : stay.last + 1 + steps] -= size
            stay.last += steps


def _affordable(spare: np.ndarray, size: int) -> int:
    short = np.flatnonzero(spare < size)
    return int(short[0]) if len(short) else len(spare)
