"""The event simulator: how long a schedule takes on a hardware profile. Every result is modelled."""

from __future__ import annotations

from partitioner.passes.cost import Costs
from partitioner.passes.instructions import ROUTES, Action, Move, Record, Wait
from partitioner.passes.recompute import Step
from partitioner.passes.schedule import Schedule
from partitioner.passes.split import FRAMES
from partitioner.runtime.events import Queue

BOOKKEEPING_SHARE = 0.25  # an event or an allocation, against the time to issue an op
_DISK = (Queue.DISK_IN, Queue.DISK_OUT)


def simulate(schedule: Schedule, costs: Costs, repeated: bool = False) -> float:
    """Seconds until every queue is idle or, if `repeated`, from one run's end to the next one's.

    In a repeated schedule the CPU updates at the end of one run overlap the start of the next.
    """
    clock = _Clock(schedule, costs)
    first = clock.run()
    return clock.run() - first if repeated else first


class _Clock:
    def __init__(self, schedule: Schedule, costs: Costs) -> None:
        self.schedule, self.costs = schedule, costs
        self.python = 0.0
        self.busy = dict.fromkeys(Queue, 0.0)
        self.updated: dict[int, float] = {}  # when the CPU last finished writing each input's storage

    def run(self) -> float:
        costs, values, issue = self.costs, self.schedule.program.values, self.costs.hardware.issue_seconds
        ready, self.updated = self.updated, {}
        storage: dict[int, int] = {}
        events: dict[int, tuple[Queue, float]] = {}
        for instruction in self.schedule.instructions:
            self.python += issue * BOOKKEEPING_SHARE
            if isinstance(instruction, Step):
                op = instruction.op
                storage.update({new: storage.get(old, old) for old, new in op.writes})
                if op.target in FRAMES:
                    continue
                if instruction.reuse:
                    ready[op.fresh[0]] = ready.get(op.reads[0], 0.0)
                elif instruction.host:
                    end = self._queue(Queue.CPU, costs.cpu(op))
                    self.updated.update({storage[new]: end for _, new in op.writes})
                else:
                    self._queue(Queue.COMPUTE, costs.kernel(op))
            elif isinstance(instruction, Move):
                if instruction.action is Action.FETCH:
                    self.python = max(self.python, ready.get(instruction.value, 0.0))
                if instruction.action in ROUTES:
                    queue, nbytes = ROUTES[instruction.action][0], values[instruction.value].nbytes
                    self._queue(queue, costs.disk(nbytes) if queue in _DISK else costs.transfer(nbytes))
            elif isinstance(instruction, Record):
                events[instruction.event] = instruction.queue, self.busy[instruction.queue]
            elif isinstance(instruction, Wait):
                queue, time = events[instruction.event]
                self.busy[instruction.queue] = max(self.busy[instruction.queue], time)
                if queue in _DISK or (queue is Queue.CPU and instruction.queue not in _DISK):  # as in `Device.wait`
                    self.python = max(self.python, time)
        return max(self.python, *self.busy.values())

    def _queue(self, queue: Queue, seconds: float) -> float:
        self.python += self.costs.hardware.issue_seconds * (1 - BOOKKEEPING_SHARE)
        self.busy[queue] = max(self.busy[queue], self.python) + seconds
        return self.busy[queue]
