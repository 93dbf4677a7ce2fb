"""Check a schedule before it runs: operands present, accesses ordered, the budget kept, nothing lost.

It shares no logic with the scheduler, so that one mistake cannot hide in both.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from partitioner.passes.ir.graph import Op, value_name
from partitioner.passes.ir.grouped import grouped
from partitioner.passes.ir.program import Step
from partitioner.passes.schedule.build import Schedule
from partitioner.passes.schedule.instructions import ROUTES, Action, Finish, Instruction, Move, RecordEvent, Tier, Wait
from partitioner.passes.schedule.usage import Footprint, Usage
from partitioner.passes.tiling.frames import close_windows, open_windows
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.spec.sizes import pooled_bytes, whole_pages


class ScheduleError(RuntimeError):
    """A schedule is unsafe. This is a bug in partitioner, not in the step."""


@dataclass
class _Buffer:
    """One copy of a value, with its latest write and the reads since."""

    filled: bool = True
    write: tuple[Queue, int] | None = None
    reads: dict[Queue, int] = field(default_factory=dict)


def verify(schedule: Schedule, room: int, host_room: float = math.inf) -> Footprint:
    checker = _Checker(schedule, room, host_room)
    on_disk = checker.used[Tier.DISK]
    _play(schedule, checker)
    device, host, disk = checker.peak
    return Footprint(device, host, disk, disk - on_disk)


def usage(schedule: Schedule) -> Usage:
    """What `verify` counts, in a form that can be added up again for other sizes."""
    checker = _Checker(schedule, math.inf, math.inf)
    given = [len(changes) for changes in checker.changes]
    _play(schedule, checker)
    return Usage(schedule, checker.changes, given, checker.launches)


def ledger(schedule: Schedule) -> Iterator[list[tuple[Tier, int, int]]]:
    """What `verify` counts at the start, and then for each instruction: values, with the bytes that they add."""
    checker, seen = _Checker(schedule, math.inf, math.inf), [0] * len(Tier)
    for instruction in (None, *schedule.instructions):
        if instruction is not None:
            checker.check(instruction)
        news = ((tier, *change) for tier in Tier for change in checker.changes[tier][seen[tier] :])
        yield [(tier, name, sign * checker.size(tier, name)) for tier, name, sign in news]
        seen = [*map(len, checker.changes)]


def _play(schedule: Schedule, checker: _Checker) -> None:
    for position, instruction in enumerate(schedule.instructions):
        try:
            checker.check(instruction)
        except ScheduleError as error:
            what = instruction.op if isinstance(instruction, Step) else instruction
            raise ScheduleError(f"instruction {position}, {what}: {error}") from None
    if not schedule.instructions or not isinstance(schedule.instructions[-1], Finish):
        raise ScheduleError("the schedule does not finish")


class _Checker:
    """Plays a schedule's instructions against a model of the buffers and the queues' clocks."""

    def __init__(self, schedule: Schedule, room: float, host_room: float) -> None:
        self.program, self.rooms = schedule.program, (room, host_room, math.inf)
        self.copies = {name: place.copy for name, place in schedule.places.items()}
        self.windows: dict[int, int] = {}  # the whole that each is part of
        self.reused: dict[int, int] = {}  # casts that `copy_bytes` counts already, each with its weight
        places = schedule.places.items()
        self.tiers = (
            # Earlier kernels may still be writing what is on the device.
            {name: _Buffer(write=(Queue.COMPUTE, 1)) for name, place in places if place.device},
            {name: _Buffer() for name, place in places if place.host},
            {name: _Buffer() for name, place in places if place.disk},
        )
        self.used = [sum(self.size(tier, name) for name in self.tiers[tier]) for tier in Tier]
        self.changes = [[(name, 1) for name in tier] for tier in self.tiers]  # each arrival and each departure
        self.launches: list[int] = []  # for each step: how many changes the device has had by then
        self.used[Tier.HOST] += schedule.copy_bytes
        self.peak = list(self.used)
        self.clocks = {queue: dict.fromkeys(Queue, 0) for queue in Queue}
        self.clocks[Queue.COMPUTE][Queue.COMPUTE] = 1
        self.events: dict[int, dict[Queue, int]] = {}
        self.at_open: list[set[int]] | None = None  # of the loop that it is in
        self.carried: dict[int, int] = {}
        self.joined: int | None = None  # the scratch of the steps that wait to be launched with the next

    def check(self, instruction: Instruction) -> None:
        if isinstance(instruction, RecordEvent):
            if self.joined is not None and instruction.queue is Queue.COMPUTE:
                raise ScheduleError("the steps before it have not been launched yet")
            self.events[instruction.event] = dict(self.clocks[instruction.queue])
        elif isinstance(instruction, Wait):
            if instruction.event not in self.events:
                raise ScheduleError("the event has not been recorded")
            clock = self.clocks[instruction.queue]
            for queue, time in self.events[instruction.event].items():
                clock[queue] = max(clock[queue], time)
        elif isinstance(instruction, Step):
            self._step(instruction)
            self.launches.append(len(self.changes[Tier.DEVICE]))
        elif isinstance(instruction, Move):
            self._move(*instruction)
        else:
            self._finish()

    def _step(self, step: Step) -> None:
        queue, tier = (Queue.CPU, Tier.HOST) if step.host else (Queue.COMPUTE, Tier.DEVICE)
        op = step.op
        if op.target is open_windows:
            return self._open(op)
        if op.target is close_windows:
            return self._close(op)
        if step.host and not op.movable:
            raise ScheduleError("this op may only run on the device")
        if step.reuse:
            self._get(tier, op.reads[0])
            if self.copies.get(op.reads[0]) != self.program.values[op.fresh[0]].dtype:
                raise ScheduleError("no update wrote the copy that it reuses")
            self.reused[op.fresh[0]] = op.reads[0]
            self._create(tier, op.fresh[0])
            return
        for name in op.reads:
            self._touch(queue, tier, name, writing=False)
        if (group := grouped(op)) is not None:
            for name in (stack.ref.value for stack in group.framed):
                self._touch(Queue.COMPUTE, self._home(name), name, writing=group.gradients)
        for name in [name for name, weight in self.reused.items() if weight == op.reads[0]] if step.copy else ():
            del self.reused[name]  # the weight gets a new copy, while this one is still in use
            self._count(tier, name, 1)
            self._reach(tier, self.used[tier])
        for old, new in op.writes:
            self._touch(queue, tier, old, writing=True)
            self.tiers[tier][new] = self.tiers[tier].pop(old)
        for name in step.op.fresh:
            self._create(tier, name)
            self._touch(queue, tier, name, writing=True)
        if self.joined is not None and step.host:
            raise ScheduleError("a launch on the device waits for it")
        scratch = step.scratch + (self.joined or 0)
        self._reach(Tier.DEVICE, self.used[Tier.DEVICE] + scratch)
        self.joined = scratch if step.joined else None

    def _home(self, name: int) -> Tier:
        return Tier.HOST if name in self.tiers[Tier.HOST] else Tier.DISK

    def _open(self, op: Op) -> None:
        self.at_open = self._state({}) if op.trips > 1 else None
        self.carried = {last: first for first, last in op.args[3].carried}
        for piece, whole, start in op.args[1]:
            tier, values = self._home(whole), self.program.values
            reach = box.span if (box := values[piece].box) else values[piece].nbytes
            first, last = (start.min(), start.max()) if op.trips > 1 else (start, start)
            filled = self._touch(Queue.COMPUTE, tier, whole, writing=True).filled
            if first < 0 or last + reach > values[whole].nbytes:
                raise ScheduleError(f"{value_name(piece)} is not inside {value_name(whole)}")
            self.windows[piece] = whole
            self._create(tier, piece)
            self._touch(Queue.COMPUTE, tier, piece, writing=True).filled = filled and piece in op.fresh
        for whole in op.args[2]:
            if all(whole in self.tiers[tier] for tier in (Tier.HOST, Tier.DISK)):
                raise ScheduleError(f"the disk would keep a stale copy of {value_name(whole)}")

    def _state(self, renamed: Mapping[int, int]) -> list[set[int]]:
        """What each tier holds, apart from windows, which each trip opens anew."""
        device, *others = self.tiers
        return [{renamed.get(name, name) for name in device}, *(tier.keys() - self.windows.keys() for tier in others)]

    def _close(self, op: Op) -> None:
        if op.trips > 1 and self._state(self.carried) != self.at_open:
            raise ScheduleError("a loop's next trip would not find what its first did")
        for piece in (ref.value for ref in op.args[1]):
            self._touch(Queue.COMPUTE, self._home(piece), piece, writing=False)
            if self._home(piece) is not self._home(self.windows[piece]):
                raise ScheduleError(f"the whole of {value_name(piece)} has moved")
        for old, new in op.writes:
            tier = self._home(old)
            self._touch(Queue.COMPUTE, tier, old, writing=True).filled = True
            self.tiers[tier][new] = self.tiers[tier].pop(old)

    def _move(self, action: Action, name: int) -> None:
        if self.joined is not None:
            raise ScheduleError("it comes between steps that are launched together")
        if action in ROUTES:
            queue, source, target = ROUTES[action]
            self._touch(queue, source, name, writing=False)
            if target is not Tier.DEVICE and name not in self.windows:
                self._create(target, name)
            self._touch(queue, target, name, writing=True).filled = True
        elif action is Action.ALLOCATE:
            self._create(Tier.DEVICE, name)
            self._touch(Queue.COMPUTE, Tier.DEVICE, name, writing=True).filled = False
        elif action in (Action.RESERVE_HOST, Action.RESERVE_DISK):
            self._create(Tier.HOST if action is Action.RESERVE_HOST else Tier.DISK, name).filled = False
        elif action is Action.FREE_HOST:
            self._remove(Tier.HOST, name)
        elif action is Action.DROP_COPY:
            self._get(Tier.HOST, name)
        else:
            tier = {Action.FREE: Tier.DEVICE, Action.EVICT: Tier.HOST, Action.FREE_DISK: Tier.DISK}[action]
            if tier is Tier.DEVICE and self.program.values[name].lent:
                raise ScheduleError("the memory is the user's")
            if action is Action.EVICT:
                self._get(Tier.DISK, name)
            self._touch(Queue.COMPUTE, tier, name, writing=True)
            self._remove(tier, name)

    def _finish(self) -> None:
        for name in self.tiers[Tier.DEVICE]:
            self._touch(Queue.COMPUTE, Tier.DEVICE, name, writing=False)
            self._touch(Queue.COMPUTE, Tier.DEVICE, name, writing=True)
        for name in self.program.deliver:
            self._get(Tier.DEVICE, name)
        present = {name for tier in self.tiers for name in tier}
        for name in self.program.live - present:
            raise ScheduleError(f"{value_name(name)} is lost")
        for name in present - self.program.live:
            if not self.program.values[name].lent:
                raise ScheduleError(f"{value_name(name)} is never freed")

    def size(self, tier: Tier, name: int) -> int:
        value = self.program.values[name]
        if tier is Tier.DEVICE:
            return value.size
        return 0 if name in self.windows else (pooled_bytes if tier is Tier.HOST else whole_pages)(value.nbytes)

    def _get(self, tier: Tier, name: int) -> _Buffer:
        if name not in self.tiers[tier]:
            raise ScheduleError(f"{value_name(name)} is not on the {tier.name.lower()}")
        return self.tiers[tier][name]

    def _create(self, tier: Tier, name: int) -> _Buffer:
        if name in self.tiers[tier]:
            raise ScheduleError(f"{value_name(name)} is there already")
        buffer = self.tiers[tier][name] = _Buffer()
        self._count(tier, name, 1)
        self._reach(tier, self.used[tier])
        return buffer

    def _count(self, tier: Tier, name: int, sign: int) -> None:
        if tier is Tier.HOST and name in self.reused:
            if sign < 0:
                del self.reused[name]
            return
        self.used[tier] += sign * self.size(tier, name)
        if tier is Tier.DEVICE or name not in self.windows:
            self.changes[tier].append((name, sign))

    def _reach(self, tier: Tier, used: int) -> None:
        self.peak[tier] = max(self.peak[tier], used)
        if used > self.rooms[tier]:
            raise ScheduleError(f"it takes the {tier.name.lower()} to {used:,} of {self.rooms[tier]:,} bytes")

    def _remove(self, tier: Tier, name: int) -> None:
        self._get(tier, name)
        del self.tiers[tier][name]
        self._count(tier, name, -1)

    def _touch(self, queue: Queue, tier: Tier, name: int, writing: bool) -> _Buffer:
        buffer, clock = self._get(tier, name), self.clocks[queue]
        if not writing and not buffer.filled:
            raise ScheduleError(f"{value_name(name)} was allocated but never fetched")
        earlier = [buffer.write] if buffer.write else []
        for other, time in earlier + (list(buffer.reads.items()) if writing else []):
            if clock[other] < time:
                raise ScheduleError(f"no event orders {queue.name} after {other.name} for {value_name(name)}")
        clock[queue] += 1
        if writing:
            buffer.write, buffer.reads = (queue, clock[queue]), {}
        else:
            buffer.reads[queue] = clock[queue]
        return buffer
