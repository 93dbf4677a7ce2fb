"""A schedule: instructions on named queues, in the order that Python issues them."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from partitioner.passes.cost import Costs
from partitioner.passes.ir import Graph
from partitioner.passes.overlap import overlap
from partitioner.passes.policy import Places, Policy
from partitioner.passes.recompute import Program, Step, sequence
from partitioner.passes.residency import Residency, plan_residency
from partitioner.runtime.events import Queue

HEADROOM_SHARE = 8  # the linear-time planner leaves up to this fraction of the room free for transfers


class Action(enum.Enum):
    ALLOCATE = "allocate"
    FETCH = "fetch"
    OFFLOAD = "offload"
    FREE = "free"
    FREE_HOST = "free_host"


class Move(NamedTuple):
    action: Action
    value: int


class Record(NamedTuple):
    queue: Queue
    event: int


class Wait(NamedTuple):
    queue: Queue
    event: int


class Finish(NamedTuple):
    kept: tuple[int, ...]  # what stays on the device, and a copy queue has touched


Instruction = Step | Move | Record | Wait | Finish


@dataclass(frozen=True, eq=False)
class Schedule:
    program: Program
    places: Places  # at the start
    instructions: tuple[Instruction, ...]


def floor(graph: Graph) -> tuple[int, str]:
    """The least room in which the graph can run, and what needs it."""
    needs = [(sum(graph.sizes[name] for name in graph.deliver), "what the step returns or asks for")]
    fixed = [op for op in graph.ops if not op.movable]
    if fixed:
        op = max(fixed, key=graph.working_set)
        needs.append((graph.working_set(op), op.describe()))
    needs += [(graph.sizes[name] + graph.sizes[~name], "dequantizing") for name in graph.values if name < 0]
    return max(needs, key=lambda need: need[0])


def schedule(graph: Graph, places: Places, policy: Policy, room: int, costs: Costs) -> Schedule:
    program = sequence(graph, places, policy, room)
    residency = plan_residency(program, places, room)
    if not policy.solved and any(stay.offload is not None or stay.previous for stay in residency.stays):
        headroom = min(room // HEADROOM_SHARE, 4 * max(graph.sizes.values()))
        residency = plan_residency(program, places, room, headroom)
    overlap(program, residency, room, costs)
    return Schedule(program, places, tuple(insert_waits(list(_instructions(program, residency)), places)))


def _instructions(program: Program, residency: Residency) -> Iterator[Step | Move | Finish]:
    fetches: defaultdict[int, list[int]] = defaultdict(list)
    after: defaultdict[int, list[Move]] = defaultdict(list)
    for stay in residency.stays:
        if stay.fetched:
            fetches[stay.first].append(stay.value)
        if stay.offload is not None:
            after[stay.offload].append(Move(Action.OFFLOAD, stay.value))
    for stay in residency.stays:
        if stay.freed:
            after[stay.last].append(Move(Action.FREE, stay.value))
    for t, name in residency.host_frees:
        after[t].append(Move(Action.FREE_HOST, name))
    end = len(program.steps)
    yield from after[-1]
    for t in range(end + 1):
        yield from (Move(Action.ALLOCATE, name) for name in fetches[t])
        yield from (Move(Action.FETCH, name) for name in fetches[t])
        if t < end:
            yield program.steps[t]
        yield from after[t]
    copied = (stay for stay in residency.stays if stay.fetched or stay.offload is not None)
    yield Finish(tuple(stay.value for stay in copied if stay.last == end and not stay.freed))


_Buffer = tuple[bool, int]  # (on the device, value)
_START = -1  # stands for the work that the compute queue had before this schedule


def _accesses(instruction: Step | Move | Finish) -> tuple[Queue | None, list[_Buffer], list[_Buffer]]:
    """An instruction's queue, reads and writes. Allocating and freeing count as writes by the compute queue."""
    if isinstance(instruction, Finish):
        return Queue.COMPUTE, [], [(True, name) for name in instruction.kept]
    if isinstance(instruction, Step):
        if instruction.reuse:
            return None, [], [(False, name) for name in instruction.fresh]
        op, side = instruction.op, not instruction.host
        written = [*instruction.fresh, *(name for pair in op.writes for name in pair)]
        return Queue.COMPUTE if side else Queue.CPU, [(side, n) for n in op.reads], [(side, n) for n in written]
    device, host = (True, instruction.value), (False, instruction.value)
    if instruction.action is Action.FETCH:
        return Queue.COPY_IN, [host], [device]
    if instruction.action is Action.OFFLOAD:
        return Queue.COPY_OUT, [device], [host]
    if instruction.action is Action.FREE_HOST:
        return None, [], [host]  # the pool orders the next owner after any work in flight
    return Queue.COMPUTE, [], [device]


def insert_waits(instructions: list[Step | Move | Finish], places: Places) -> Iterator[Instruction]:
    """Add an event wherever one queue touches what another has, unless earlier events order them already."""
    # Per queue, the latest instruction on each queue that it follows.
    seen = {queue: [_START - 1] * len(Queue) for queue in Queue}
    seen[Queue.COMPUTE][Queue.COMPUTE] = _START
    done = {_START: (Queue.COMPUTE, seen[Queue.COMPUTE])}
    writer: dict[_Buffer, int] = {(True, name): _START for name, place in places.items() if place.device}
    readers: defaultdict[_Buffer, dict[Queue, int]] = defaultdict(dict)
    waits: defaultdict[int, list[Wait]] = defaultdict(list)
    for i, instruction in enumerate(instructions):
        queue, reads, writes = _accesses(instruction)
        if queue is not None:
            earlier = {writer[buffer] for buffer in reads + writes if buffer in writer}
            earlier.update(j for buffer in writes for j in readers[buffer].values())
            for j in sorted(earlier, reverse=True):
                other, clock = done[j]
                if seen[queue][other] < j:
                    waits[i].append(Wait(queue, j))
                    seen[queue] = list(map(max, seen[queue], clock))
            seen[queue] = [i if other is queue else j for other, j in zip(Queue, seen[queue], strict=True)]
            done[i] = queue, seen[queue]
            for buffer in reads:
                readers[buffer][queue] = i
        for buffer in writes:
            readers.pop(buffer, None)
            writer[buffer] = i
            if queue is None:
                del writer[buffer]
    awaited = sorted({wait.event for group in waits.values() for wait in group})
    events = {i: number for number, i in enumerate(awaited)}
    if _START in events:
        yield Record(Queue.COMPUTE, events[_START])
    for i, instruction in enumerate(instructions):
        yield from (wait._replace(event=events[wait.event]) for wait in waits.get(i, ()))
        yield instruction
        if i in events:
            yield Record(done[i][0], events[i])
