"""Give back pinned memory that steps have stopped needing. The first ones need far more than later ones."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence

from partitioner.driver.constants import FIRST_EXCESS, REMEMBERED_STEPS, VARYING_EXCESS
from partitioner.report.parts import Part
from partitioner.runtime.memory.pool import HostPool


class PinnedWatch:
    """Trims the pinned pool when recent steps have needed much less than it holds."""

    def __init__(self, pool: HostPool) -> None:
        self._pool = pool
        self._steps: deque[tuple[int, int | None]] = deque(maxlen=REMEMBERED_STEPS)  # each one's kind, and its need
        self._excess = FIRST_EXCESS
        self._kept: int | None = None

    def after_step(self, parts: Sequence[Part]) -> None:
        pool, need = self._pool, self._pool.take_most_live()
        if not parts:
            return
        kind = hash(tuple(id(part.resized or part.compiled.graphs[0]) for part in parts if part.unit >= 0))
        # Without the solver, a step that is seen for the first time moves everything and recomputes nothing.
        longest = max((part.compiled for part in parts), key=lambda compiled: len(compiled.schedule.instructions))
        telling = longest.solved or sum(kind == k for k, _ in self._steps) > 1
        self._steps.append((kind, need if telling and self._steps else None))
        needs = {kind: need for kind, need in self._steps if need is not None}
        if not needs or self._steps[-1][1] is None:
            return
        times, most = Counter(kind for kind, _ in self._steps), max(needs.values())
        excess = self._excess if all(times[kind] > 1 for kind in needs) else max(self._excess, VARYING_EXCESS)
        if pool.held_bytes > most * (1 + excess):
            if self._kept is not None and most * (1 + excess) > self._kept > most:
                self._excess *= 2
            pool.trim(int(most * (1 + excess * 3 / 4)))
            self._kept = pool.held_bytes
