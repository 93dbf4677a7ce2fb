"""What a planner keeps of one segment. A segment of new sizes is lowered only if an earlier one cannot stand in."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from partitioner.driver.constants import FLOOR_MARGIN, MIN_ROOM_SHARE, RESIZED_SHARE
from partitioner.driver.plans.history import Conditions, Expectation, build_forms
from partitioner.driver.plans.relatives import Sizes
from partitioner.driver.plans.runnable import Runnable
from partitioner.passes.ir.graph import Graph
from partitioner.passes.ir.policy import LINEAR, Policy
from partitioner.passes.solver.variants import PLAIN, Forms
from partitioner.passes.solver.windows import unsolved_policy
from partitioner.runtime.spec.tensor_layout import rounded
from partitioner.trace.fx import Recording


@dataclass(eq=False)
class Planned:
    """A segment's sizes, its graphs if it has been lowered, and its schedules. It refers to no memory."""

    conditions: Conditions
    sizes: Sizes
    forms: Forms | None = None
    relative: Planned | None = None  # until it has been lowered: one that has, with the same ops on other sizes
    growth: float = 1.0  # the most that any value has grown by since that one
    expectation: Expectation | None = None  # of a segment that is its whole unit
    unsolved: Policy = LINEAR  # for as long as there is no other
    variants: OrderedDict[tuple[Policy, Hashable], Runnable] = field(default_factory=OrderedDict)

    @property
    def nearest(self) -> Forms:
        """Its own graphs, or else its relative's."""
        forms = (self.relative or self).forms
        assert forms is not None
        return forms

    @property
    def weight(self) -> int:
        """In ops. There is a least, so that many tiny graphs are bounded too."""
        ops = len(self.sizes.calls)
        return 100 + (ops * len(self.forms.graphs) if self.forms else ops // RESIZED_SHARE)

    def take_after(self, relative: Planned) -> None:
        earlier = relative.sizes.nbytes
        self.relative = relative
        self.growth = max([1.0, *[size / max(earlier[name], 1) for name, size in self.sizes.nbytes.items()]])


class PlanEntry(NamedTuple):
    """A segment that is about to run, with what is kept of it."""

    planned: Planned
    recording: Recording

    @property
    def forms(self) -> Forms:
        return self.lower()

    def lower(self) -> Forms:
        planned = self.planned
        if planned.forms is None:
            # Each size would have kernels of its own. So the sizes after the first share a schedule that has none.
            recording = replace(self.recording, fuses=planned.relative is None)
            planned.forms, planned.relative = build_forms(recording, planned.conditions), None
        return planned.forms

    @property
    def graph(self) -> Graph:
        return self.forms.graphs[PLAIN]

    @property
    def floor(self) -> tuple[int, str]:
        """The least memory in which it runs, and what needs that."""
        return self.forms.least_floor

    @property
    def rough_floor(self) -> int:
        """Until it is lowered, it is taken to have grown with the value that has grown most."""
        planned = self.planned
        return int(planned.nearest.least_floor[0] * (planned.growth if planned.relative else 1))

    def at_least_floor(self, nbytes: int) -> int:
        """The greater of these bytes and its floor. Far above its relative's floor, it is not lowered to find out.

        That is only a judgement, so whoever then makes a schedule must check the floor itself.
        """
        planned = self.planned
        if planned.relative and nbytes >= FLOOR_MARGIN * self.rough_floor:
            return nbytes
        return self.forms.at_least_floor(nbytes)

    def share(self, room: int, idle_bytes: int) -> int:
        """The room to plan for, beside values that the graph does not use."""
        return self.at_least_floor(max(room - idle_bytes, room // MIN_ROOM_SHARE))

    def unsolved_policy(self, room: int) -> Policy:
        planned = self.planned
        if planned.unsolved is LINEAR and (planned.forms or (planned.relative and planned.relative.unsolved.windows)):
            planned.unsolved = unsolved_policy(self.forms, room)
        return planned.unsolved

    def resident_bytes(self) -> int:
        """The room in which nothing need be moved. Until it is lowered, it is taken to peak where its relative does."""
        planned, forms = self.planned, self.planned.nearest
        if planned.relative is None:
            return forms.resident_bytes(PLAIN)
        sizes, nbytes = forms.graphs[PLAIN].sizes, planned.sizes.nbytes
        return forms.resident_bytes(PLAIN) + sum([rounded(nbytes[n]) - sizes[n] for n in forms.at_peak if sizes[n]])
