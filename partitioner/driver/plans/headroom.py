"""Room that a step gives up because the allocator ran short, and takes back once it no longer does."""

from __future__ import annotations

from partitioner.driver.constants import FIRST_PATIENCE, HEADROOM_STEP_SHARE, MAX_HEADROOM_SHARE, STRAINED_STEPS


class Headroom:
    """The bytes of a budget that plans leave free because the allocator needed them."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.for_now = 0  # more of it, while one run is planned again after an out-of-memory error
        self._patience = FIRST_PATIENCE
        self._calm = self._strained = self._releases = 0
        self._took_back = False

    def grow(self, budget: int) -> None:
        self.nbytes = min(self.nbytes + budget // HEADROOM_STEP_SHARE, budget // MAX_HEADROOM_SHARE)
        self._patience *= 2 if self._took_back else 1
        self._calm, self._strained, self._took_back = 0, 0, False

    def next_step(self, budget: int, releases: int) -> None:
        """`releases` counts how often the allocator has given back its cache, which waits for the device."""
        strained, self._releases = releases > self._releases, releases
        self._calm, self._strained = (0, self._strained + 1) if strained else (self._calm + 1, 0)
        if self._strained >= STRAINED_STEPS:
            self.grow(budget)
        elif self._calm >= self._patience and self.nbytes:
            self.nbytes, self._calm, self._took_back = max(0, self.nbytes - budget // HEADROOM_STEP_SHARE), 0, True
