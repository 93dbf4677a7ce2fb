"""Keep what we remember of earlier steps, which is plans, tapes and shapes, inside its part of the budget.

Python cannot say what a structure weighs, so each is counted at a rate. On a transformer `tracemalloc` measures 2.2 KB
for an op and 0.8 KB for a shape, and the rates leave room for the allocator's own waste.
"""

from __future__ import annotations

import weakref

from partitioner.driver.constants import GRAIN_BYTES, OP_BYTES, SHAPE_BYTES, SHAPES_SHARE, STEPS_KEPT
from partitioner.driver.plans.planner import Planner
from partitioner.runtime.backends.device import Device
from partitioner.trace.shapes import Shapes


class Caches:
    """Shares the RAM for caches among a device's planners and its table of shapes."""

    def __init__(self, device: Device, shapes: Shapes) -> None:
        self._device, self._shapes = device, shapes
        self._planners: weakref.WeakSet[Planner] = weakref.WeakSet()
        self._shapes_before = self._most_shapes = 0  # that one call has added

    def share_out(self, planner: Planner) -> None:
        """Before a call. Where the least that is worth keeping takes more than its part, the tensors give way."""
        shapes, room = self._shapes, self._device.cache_bytes()
        self._planners.add(planner)
        self._most_shapes = max(self._most_shapes, shapes.count - self._shapes_before)
        needed = max(room // SHAPES_SHARE, STEPS_KEPT * self._most_shapes * SHAPE_BYTES)
        if shapes.count * SHAPE_BYTES > needed:
            shapes.clear()
        self._shapes_before = shapes.count
        each = (room - room // SHAPES_SHARE) // len(self._planners)
        for one in self._planners:
            one.limit_to(each // OP_BYTES, STEPS_KEPT)
            needed += max(each, one.kept_ops * OP_BYTES)
        self._device.excess_cache_bytes = -(min(0, room - needed) // GRAIN_BYTES) * GRAIN_BYTES
