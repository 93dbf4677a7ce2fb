"""A step that keeps needing autograd's own graph is better off recorded from its start."""

from __future__ import annotations

MIN_WASTED_CALLS = 32  # a judgement: fewer than these cost little to catch up with
MAX_REST = 256  # calls of the step


class Patience:
    """Says when one compiled step is to try replaying calls that have gradients. It rests longer each time."""

    def __init__(self) -> None:
        self._rest = self._left = 0

    def tries(self) -> bool:
        self._left = max(0, self._left - 1)
        return not self._left

    def learn(self, served: int, wasted: int) -> None:
        """From a call that tried: the nodes whose backward pass was replayed, and those that had to be made real."""
        if not served and not wasted:  # such as an optimizer's step after a compiled model's call
            return
        in_vain = wasted >= max(MIN_WASTED_CALLS, served)
        self._rest = self._left = min(max(4 * self._rest, 4), MAX_REST) if in_vain else 0
