"""Check a schedule before it runs: operands present, accesses ordered, the budget kept, nothing lost.

It shares no logic with the scheduler, so that one mistake cannot hide in both.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from partitioner.passes.ir import value_name
from partitioner.passes.recompute import Step
from partitioner.passes.schedule import Action, Finish, Instruction, Move, Record, Schedule, Wait
from partitioner.runtime.events import Queue


class ScheduleError(RuntimeError):
    """A schedule is unsafe. This is a bug in partitioner, not in the step."""


class Footprint(NamedTuple):
    peak_bytes: int
    host_peak_bytes: int


@dataclass
class _Buffer:
    filled: bool = True
    write: tuple[Queue, int] | None = None
    reads: dict[Queue, int] = field(default_factory=dict)


def verify(schedule: Schedule, room: int) -> Footprint:
    checker = _Checker(schedule, room)
    for position, instruction in enumerate(schedule.instructions):
        try:
            checker.check(instruction)
        except ScheduleError as error:
            what = instruction.op if isinstance(instruction, Step) else instruction
            raise ScheduleError(f"instruction {position}, {what}: {error}") from None
    if not schedule.instructions or not isinstance(schedule.instructions[-1], Finish):
        raise ScheduleError("the schedule does not finish")
    return Footprint(checker.peak, checker.host_peak)


class _Checker:
    def __init__(self, schedule: Schedule, room: int) -> None:
        self.program, self.room = schedule.program, room
        self.copies = {name: place.copy for name, place in schedule.places.items()}
        # Earlier kernels may still be writing what is on the device.
        self.device = {
            name: _Buffer(write=(Queue.COMPUTE, 1)) for name, place in schedule.places.items() if place.device
        }
        self.host = {name: _Buffer() for name, place in schedule.places.items() if place.host}
        self.used = self.peak = sum(self.program.values[name].size for name in self.device)
        self.host_used = self.host_peak = sum(self.program.values[name].nbytes for name in self.host)
        self.clocks = {queue: dict.fromkeys(Queue, 0) for queue in Queue}
        self.clocks[Queue.COMPUTE][Queue.COMPUTE] = 1
        self.events: dict[int, dict[Queue, int]] = {}

    def check(self, instruction: Instruction) -> None:
        if isinstance(instruction, Record):
            self.events[instruction.event] = dict(self.clocks[instruction.queue])
        elif isinstance(instruction, Wait):
            if instruction.event not in self.events:
                raise ScheduleError("the event has not been recorded")
            clock = self.clocks[instruction.queue]
            for queue, time in self.events[instruction.event].items():
                clock[queue] = max(clock[queue], time)
        elif isinstance(instruction, Step):
            self._step(instruction)
        elif isinstance(instruction, Move):
            self._move(*instruction)
        else:
            self._finish()

    def _step(self, step: Step) -> None:
        queue, side = (Queue.CPU, self.host) if step.host else (Queue.COMPUTE, self.device)
        op = step.op
        if step.host and not op.movable:
            raise ScheduleError("this op may only run on the device")
        if step.reuse:
            self._get(side, op.reads[0])
            if self.copies.get(op.reads[0]) != self.program.values[op.fresh[0]].dtype:
                raise ScheduleError("no update wrote the copy that it reuses")
            self._create(side, op.fresh[0])
            return
        for name in op.reads:
            self._touch(queue, side, name, writing=False)
        for old, new in op.writes:
            self._touch(queue, side, old, writing=True)
            side[new] = side.pop(old)
        for name in step.fresh:
            self._create(side, name)
            self._touch(queue, side, name, writing=True)

    def _move(self, action: Action, name: int) -> None:
        if action is Action.ALLOCATE:
            self._create(self.device, name)
            self._touch(Queue.COMPUTE, self.device, name, writing=True).filled = False
        elif action is Action.FETCH:
            self._touch(Queue.COPY_IN, self.host, name, writing=False)
            self._touch(Queue.COPY_IN, self.device, name, writing=True).filled = True
        elif action is Action.OFFLOAD:
            self._touch(Queue.COPY_OUT, self.device, name, writing=False)
            self._create(self.host, name)
            self._touch(Queue.COPY_OUT, self.host, name, writing=True)
        elif action is Action.FREE:
            if self.program.values[name].lent:
                raise ScheduleError("the memory is the user's")
            self._touch(Queue.COMPUTE, self.device, name, writing=True)
            del self.device[name]
            self.used -= self.program.values[name].size
        else:
            self._get(self.host, name)
            del self.host[name]
            self.host_used -= self.program.values[name].nbytes

    def _finish(self) -> None:
        for name in self.device:
            self._touch(Queue.COMPUTE, self.device, name, writing=False)
            self._touch(Queue.COMPUTE, self.device, name, writing=True)
        for name in self.program.deliver:
            self._get(self.device, name)
        for name in self.program.live - self.device.keys() - self.host.keys():
            raise ScheduleError(f"{value_name(name)} is lost")
        for name in (self.device.keys() | self.host.keys()) - self.program.live:
            if not self.program.values[name].lent:
                raise ScheduleError(f"{value_name(name)} is never freed")

    def _get(self, side: dict[int, _Buffer], name: int) -> _Buffer:
        if name not in side:
            raise ScheduleError(f"{value_name(name)} is not on the {'device' if side is self.device else 'host'}")
        return side[name]

    def _create(self, side: dict[int, _Buffer], name: int) -> None:
        if name in side:
            raise ScheduleError(f"{value_name(name)} is there already")
        side[name] = _Buffer()
        if side is self.host:
            self.host_used += self.program.values[name].nbytes
            self.host_peak = max(self.host_peak, self.host_used)
            return
        self.used += self.program.values[name].size
        self.peak = max(self.peak, self.used)
        if self.used > self.room:
            raise ScheduleError(f"it takes the device to {self.used:,} of {self.room:,} bytes")

    def _touch(self, queue: Queue, side: dict[int, _Buffer], name: int, writing: bool) -> _Buffer:
        buffer, clock = self._get(side, name), self.clocks[queue]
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
