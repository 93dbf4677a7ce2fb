"""Room that a step gives up because the allocator ran short, and takes back once it no longer does."""

from __future__ import annotations

STEP_SHARE, MAX_SHARE = 32, 4  # of the budget: what is given up at a time, and at most
FIRST_PATIENCE = 4  # calm steps before some is taken back. It doubles each time that proves too soon.
STRAINED_STEPS = 3  # in a row. The first steps move the model in, and a longer batch needs new pages.


class Headroom:
    def __init__(self) -> None:
        self.nbytes = 0
        self.for_now = 0  # more of it, while one run is planned again after an out-of-memory error
        self._patience = FIRST_PATIENCE
        self._calm = self._strained = self._releases = 0
        self._took_back = False

    def grow(self, budget: int) -> None:
        self.nbytes = min(self.nbytes + budget // STEP_SHARE, budget // MAX_SHARE)
        self._patience *= 2 if self._took_back else 1
        self._calm, self._strained, self._took_back = 0, 0, False

    def next_step(self, budget: int, releases: int) -> None:
        """`releases` counts how often the allocator has given back its cache, which waits for the device."""
        strained, self._releases = releases > self._releases, releases
        self._calm, self._strained = (0, self._strained + 1) if strained else (self._calm + 1, 0)
        if self._strained >= STRAINED_STEPS:
            self.grow(budget)
        elif self._calm >= self._patience and self.nbytes:
            self.nbytes, self._calm, self._took_back = max(0, self.nbytes - budget // STEP_SHARE), 0, True
