"""A compiled step's dealings with a device, and what it may ask the tape for."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from partitioner.driver.plans.entries import PlanEntry
from partitioner.driver.plans.headroom import Headroom
from partitioner.driver.plans.history import Conditions
from partitioner.driver.plans.kernel_trials import KernelTrials
from partitioner.driver.plans.lossy import Precision
from partitioner.driver.plans.planner import Planner
from partitioner.driver.plans.segments import Segment, prune_recipes
from partitioner.plan import Plan, Stats
from partitioner.report.bindings import Ends
from partitioner.report.parts import Part
from partitioner.runtime.backends.cuda_allocator import CudaAllocator
from partitioner.runtime.backends.device import Device, Limits
from partitioner.runtime.constants import FRAGMENT_SHARE
from partitioner.runtime.memory.buffers import Slot
from partitioner.runtime.spec.errors import BudgetError, format_bytes
from partitioner.trace.replay.patience import Patience
from partitioner.trace.tape import Record, Tape, Unit
from partitioner.trace.tensors.storage import Version


@dataclass(eq=False)
class Account:
    """All that belongs to one compiled step on one device: its budgets, its planner and its measurements."""

    planner: Planner
    precision: Precision
    budget: int
    host_budget: int
    spill_dir: Path | None
    stats: Stats
    publish: Callable[[Plan], None]
    trials: KernelTrials
    absent: bool = False  # it is for dry runs, for a GPU that is not here
    grows: bool = False  # it is for work of our own, whose budget rises to whatever an op needs
    began: float = 0.0  # when the step in progress did
    highest_floor: int = 0  # of the segments that it has run
    called: bool = False  # a call has ended, so that floor is of a whole step
    headroom: Headroom = field(default_factory=Headroom)
    patience: Patience = field(default_factory=Patience)
    parts: list[Part] = field(default_factory=list)  # of the step in progress
    ends: Ends = field(default_factory=Ends)  # likewise
    lingering: list[weakref.ref[Slot]] = field(default_factory=list)  # the last update's, by its policy

    @property
    def limits(self) -> Limits:
        return Limits(self.budget, self.host_budget, self.spill_dir)

    def impose(self, device: Device) -> None:
        if not self.absent:
            device.impose(self.limits)
        self.planner.conditions = Conditions(self.host_budget if self.absent else device.host_room, self.trials.model)

    @property
    def stands_for_card(self) -> bool:
        """It is absent, and is to leave what CUDA's allocator and libraries would take."""
        return self.absent and self.planner.options.device is None

    def reserve_bytes(self, device: Device, budget: int | None = None) -> int:
        """What plans leave free, where they can."""
        budget = budget or self.budget
        usual = int(budget * FRAGMENT_SHARE) if self.absent else device.reserve_bytes(budget)
        return usual + self.headroom.nbytes + self.headroom.for_now


class Request(NamedTuple):
    """What the executor is asked to run of the tape."""

    needed: Sequence[Version] = ()
    deliver: bool = False  # they must end up on the device
    everything: bool = False  # run the whole tape
    close: bool = False  # and end its last unit
    draws: bool = False  # run every random op
    spare_bytes: int = 0  # to leave free
    only: tuple[Unit, list[Record]] | None = None  # run just these
    put_off: Sequence[Record] = ()  # of `everything`: those of the last unit that become recipes without running


class SegmentWork(NamedTuple):
    """A segment that is about to run, with the planner's entry for it."""

    segment: Segment
    entry: PlanEntry
    later: Collection[Version]  # what ops after it will read


def split(tape: Tape, request: Request, planner: Planner, first: int = 0) -> list[SegmentWork]:
    """The segments that a request needs, in order, from the `first` on."""
    staged = {version.piece or version for op in tape.staged() for version in op.reads}
    if any(unit.recipes for unit in tape.units):
        awaited = staged.union(version for record in tape.pending() for version in record.reads)
        for unit in tape.units:
            prune_recipes(unit, awaited)
        del awaited
    if request.only:
        selection = [request.only]
    elif request.everything:
        selection = [(unit, list(unit.pending)) for unit in tape.units]
        for record in request.put_off:
            selection[-1][1].remove(record)
    else:
        selection = tape.select(request.needed, request.draws) or [(tape.units[0], [])]
    later = {*request.needed, *staged}
    if request.only or request.put_off or not request.everything:
        chosen = {record for _, records in selection for record in records}
        later.update([version for record in tape.pending() if record not in chosen for version in record.reads])
    earlier = {version for unit, records in selection[:-1] for r in unit.recipes + records for version in r.makes}
    work: list[SegmentWork] = []
    for unit, records in reversed(selection[first:]):
        needed, closing = ((), True) if work else (request.needed, request.close)
        segment = Segment(unit, records, later, earlier, needed, request.deliver, closing)
        work.append(SegmentWork(segment, planner.entry(segment), later))
        if unit is not selection[first][0]:
            later = later | {version for record in records for version in record.reads}
    return work[::-1]


def check_floor(
    account: Account,
    device: Device,
    work: list[SegmentWork],
    outside_bytes: int,
    spare_bytes: int,
    notes: Iterable[str],
) -> None:
    room = account.budget - outside_bytes - spare_bytes
    if floors := [entry.floor for _, entry, _ in work if entry.at_least_floor(room) > room]:
        floor, cause = max(floors, key=lambda need: need[0])
        needs = floor + spare_bytes
        allocator = CudaAllocator if account.stands_for_card else device.allocator
        margin = allocator.margin_bytes(needs)
        minimum = needs + outside_bytes + margin
        ours = ", such as libraries' workspaces and the allocator's own room" if allocator.fragments else ""
        parts = f" ({format_bytes(minimum)}, with {format_bytes(margin)} for the allocator's pages)" if margin else ""
        raise BudgetError(
            f"no plan fits a budget of {format_bytes(account.budget)}: {cause} needs "
            f"{format_bytes(needs)} at once, beside {format_bytes(outside_bytes)} of inputs and other memory that "
            f"cannot be moved{ours}. Use fewer or shorter samples, or a budget of at least {minimum:,} bytes{parts}."
            + "".join(f" Also, {note}" for note in list(notes)[:1]),
            minimum,
        )
