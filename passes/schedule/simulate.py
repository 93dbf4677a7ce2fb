"""The event simulator: how long a schedule takes on a hardware profile. Every result is modelled.

A loop's trips do not overlap, so its instructions are played once, and each takes as long as all of its runs.
"""

from __future__ import annotations

from partitioner.passes.constants import BOOKKEEPING_SHARE, LAST_TILE_SHARE
from partitioner.passes.cost.model import Costs, network_seconds
from partitioner.passes.ir.program import Step
from partitioner.passes.schedule.build import Schedule
from partitioner.passes.schedule.instructions import ROUTES, Action, Move, RecordEvent, Wait
from partitioner.passes.schedule.timeline import Cause, Timeline
from partitioner.passes.tiling.frames import FRAMES
from partitioner.runtime.spec.boxes import is_gathered
from partitioner.runtime.spec.ops import arrive, receive
from partitioner.runtime.spec.queues import Queue

_DISK = (Queue.DISK_IN, Queue.DISK_OUT)
_NOT_UPDATED = 0.0, 0.0, 0


def simulate(schedule: Schedule, costs: Costs, recording: float = 0.0) -> float:
    """Seconds until every queue is idle. If the CPU has work, from one run's end to the next one's.

    That is because the CPU updates at the end of one run overlap the start of the next. The device works during
    Python's `recording`, since it is started early, unless the CPU updates weights. Then only the CPU does.
    """
    return _Clock(schedule, costs, recording).steady(None)


def alone(schedule: Schedule, costs: Costs) -> float:
    """Seconds for one run, from idle queues to idle queues."""
    return _Clock(schedule, costs).run(None)


def timeline(schedule: Schedule, costs: Costs, recording: float = 0.0) -> Timeline:
    """All that happens in `simulate`'s run. A device that is no GPU does nothing during the `recording`."""
    log, alongside = Timeline(), costs.hardware.kind == "gpu"
    _Clock(schedule, costs, recording * alongside).steady(log, recording * (not alongside))
    return log


class _Clock:
    """The modelled time of Python and of each queue, as a schedule is played."""

    def __init__(self, schedule: Schedule, costs: Costs, recording: float = 0.0) -> None:
        self.schedule, self.costs, self.recording = schedule, costs, recording
        self.starts_late = recording > 0 and any(step.host and step.op.facts.update for step in schedule.program.steps)
        self.routed = schedule.traffic(costs)
        self.python = 0.0
        self.busy = [0.0] * len(Queue)
        self.links: dict[tuple[bool, bool], float] = {}  # when each is free: within a machine or not, out or in
        self.updated: dict[int, tuple[float, float, int]] = {}  # when the CPU last wrote each input, and in which op

    @property
    def reached(self) -> float:
        """The earliest that the device can start another op."""
        return max(self.python, self.busy[Queue.COMPUTE])

    def steady(self, log: Timeline | None, before: float = 0.0) -> float:
        """Only the log counts the seconds `before` the run."""
        repeated = self.recording or any(step.host and step.op.movable for step in self.schedule.program.steps)
        first = self.run(None) if repeated else 0.0
        origin = self.reached
        if log is not None:
            log.begin(origin - before, origin if before else self._recorded(), before or self.recording)
        seconds = max(self.run(log) - first, self.reached - origin)
        if log is not None:
            log.end(self.python, before + seconds)
        return seconds

    def _recorded(self) -> float:
        return (self.reached if self.starts_late else self.python) + self.recording

    def run(self, log: Timeline | None) -> float:
        costs, values, busy = self.costs, self.schedule.program.values, self.busy
        bookkeeping, python = costs.hardware.issue_seconds * BOOKKEEPING_SHARE, self._recorded()
        ready, self.updated = self.updated, {}
        storage: dict[int, int] = {}
        latest: list[int | None] = [None] * len(Queue)  # each queue's last instruction
        events: dict[int, tuple[Queue, float, int | None]] = {}
        arrivals: dict[int, tuple[float, int]] = {}
        for position, instruction in enumerate(self.schedule.instructions):
            python += bookkeeping
            if log is not None:
                log.reach(python)
            if type(instruction) is Step:
                op = instruction.op
                for old, new in op.writes:
                    storage[new] = storage.get(old, old)
                if instruction.reuse:
                    ready[op.fresh[0]] = ready.get(op.reads[0], _NOT_UPDATED)
                if instruction.reuse or op.target in FRAMES:
                    continue
                if op.target is arrive:
                    for end, started in sorted(arrivals[name] for name in op.reads if name in arrivals):
                        busy[Queue.COMPUTE] = max(busy[Queue.COMPUTE], end)
                        if log is not None:
                            log.hold(end, Cause.NETWORK, started)
                elif op.facts.collective:
                    link = op.args[0].span > costs.hardware.links.per_node, op.target is receive
                    start = max(python, busy[Queue.COMPUTE], self.links.get(link, 0.0))
                    end = self.links[link] = start + network_seconds(op, costs.hardware.links)
                    arrivals.update(dict.fromkeys(op.makes, (end, position)))
                    if log is not None:
                        log.work(position, None, start, end)
                queue, seconds = (Queue.CPU, costs.cpu(op)) if instruction.host else (Queue.COMPUTE, costs.kernel(op))
                issue = costs.issue_job if instruction.host else costs.issue_op * op.trips
                if (traffic := self.routed.get(position)) is not None:
                    # Python waits for the counts, and is then at most a few experts ahead of the device.
                    counted = max(python, busy[Queue.COMPUTE], busy[traffic.queue])
                    if log is not None:
                        log.block(python, counted)
                        log.hold(counted, traffic.queue, latest[traffic.queue])
                    seconds += costs.interference(sum(traffic.moves.values()))
                    seconds = max(seconds + traffic.first_seconds, traffic.link_seconds, traffic.python_seconds)
                    python, busy[traffic.queue] = counted, counted + traffic.link_seconds
            elif type(instruction) is Move and instruction.action in ROUTES:
                queue, value = ROUTES[instruction.action][0], values[instruction.value]
                seconds, issue = costs.moving(value, queue in _DISK), costs.issuing(value, queue in _DISK)
                if value.box and is_gathered(value.box) and queue not in _DISK:  # Python waits for the stream first
                    if log is not None:
                        log.block(python, busy[queue])
                    python = max(python, busy[queue])
                began, ended, update = ready.get(instruction.value, _NOT_UPDATED)
                if instruction.action is Action.FETCH and ended > python:  # each tile goes as soon as it is done
                    seconds -= min(max(0.0, ended - max(began, python, busy[queue])), seconds * (1 - LAST_TILE_SHARE))
                    if log is not None:
                        log.block(python, ended)
                        log.hold(ended, Queue.CPU, update)
                    python = ended
                busy[Queue.COMPUTE] += costs.interference(value.nbytes) * value.trips
                if log is not None:
                    log.hold(busy[Queue.COMPUTE], Cause.DRIVING_DISK, position)
            else:
                if type(instruction) is RecordEvent:
                    events[instruction.event] = instruction.queue, busy[instruction.queue], latest[instruction.queue]
                elif type(instruction) is Wait:
                    queue, time, awaited = events[instruction.event]
                    # As in `Streams.wait`.
                    blocks = queue in _DISK or (queue is Queue.CPU and instruction.queue not in _DISK)
                    if log is not None and (blocks or instruction.queue is Queue.COMPUTE):
                        log.hold(time, queue, awaited)
                        if blocks:
                            log.block(python, time)
                    busy[instruction.queue] = max(busy[instruction.queue], time)
                    python = max(python, time) if blocks else python
                continue
            python += issue - bookkeeping
            start, latest[queue] = max(busy[queue], python), position
            end = busy[queue] = start + seconds
            if position in self.routed:
                python += seconds if self.routed[position].queue in _DISK else self.routed[position].python_seconds
            if queue is Queue.CPU:
                self.updated.update({storage[new]: (start, end, position) for _, new in op.writes})
            if log is not None:
                log.work(position, queue, start, end)
        self.python = python
        return max(python, *busy)
