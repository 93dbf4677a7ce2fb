"""A schedule: instructions on named queues, in the order that Python issues them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from partitioner.passes.constants import HEADROOM_SHARE
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Graph
from partitioner.passes.ir.policy import LINEAR, Places, Policy
from partitioner.passes.ir.program import Program
from partitioner.passes.schedule.channels_last import channels_last
from partitioner.passes.schedule.events import insert_waits
from partitioner.passes.schedule.fuse import fuse
from partitioner.passes.schedule.instructions import Action, Finish, Instruction, Move, Work
from partitioner.passes.schedule.join import gather_norms, join
from partitioner.passes.schedule.linearize import sequence
from partitioner.passes.schedule.prefetch import overlap
from partitioner.passes.schedule.residency import NEVER, Residency, plan_residency
from partitioner.passes.schedule.routing import Traffic, expected_traffic, lasting_bytes
from partitioner.passes.schedule.tiers import assign_tiers
from partitioner.passes.tiling.apply import split
from partitioner.runtime.spec.sizes import pooled_bytes


@dataclass(frozen=True, eq=False)
class Schedule:
    """A program with its transfers and events, as instructions."""

    program: Program
    places: Places  # at the start
    instructions: tuple[Instruction, ...]
    copy_bytes: int = 0  # of the host's 16-bit copies of weights
    busy_bytes: int = 0  # that the busiest experts may take on the device, beside its own values

    def traffic(self, costs: Costs) -> dict[int, Traffic]:
        return expected_traffic(self.program, self.places, self.instructions, self.busy_bytes, costs)


def schedule(graph: Graph, places: Places, policy: Policy, room: int, costs: Costs, host_room: int = NEVER) -> Schedule:
    copied = {name for name, place in places.items() if place.copy}
    updated = {graph.storage[op.reads[0]] for op in graph.ops if op.index in policy.copies and op.movable and op.reads}
    copy_bytes = sum(pooled_bytes(graph.values[name].nbytes // 2) for name in copied | updated)
    if copy_bytes and copy_bytes <= host_room // 2:
        program, work, busy_bytes = _work(graph, places, policy, room, costs, host_room - copy_bytes)
        if not any(type(item) is Move and item.action in (Action.EVICT, Action.WRITE) for item in work):
            return Schedule(program, places, tuple(insert_waits(work, places)), copy_bytes, busy_bytes)
    if copy_bytes:  # a short host has better uses for its room
        places, policy = {name: place._replace(copy=None) for name, place in places.items()}, replace(policy, copies={})
    program, work, busy_bytes = _work(graph, places, policy, room, costs, host_room)
    drops = [Move(Action.DROP_COPY, name) for name in sorted(copied)]
    return Schedule(program, places, tuple(insert_waits([*drops, *work], places)), 0, busy_bytes)


def _work(
    graph: Graph, places: Places, policy: Policy, room: int, costs: Costs, host_room: int
) -> tuple[Program, list[Work], int]:
    program = split(sequence(graph, places, policy, room), room, round(room * policy.piece_share), policy.windows)
    if policy is not LINEAR:  # which is for graphs that may never come again
        if costs.hardware.fuses:
            program = fuse(channels_last(program) if costs.hardware.kind == "cpu" else program, room)
        elif any(op.compiled for op in graph.ops):
            program = fuse(program, room, everything=False)
    residency = plan_residency(program, places, room)
    if not policy.solved and any(stay.offload is not None or stay.previous for stay in residency.stays):
        headroom = min(room // HEADROOM_SHARE, 4 * max(graph.sizes.values()))
        residency = plan_residency(program, places, room, headroom)
    launches = costs.hardware.kind == "gpu"  # only there does a launch cost more than its work
    if launches and (gathered := gather_norms(program, residency, room)) is not program:
        program, residency = gathered, plan_residency(gathered, places, room)
    moved = {stay.value for stay in residency.stays if stay.fetched or stay.offload is not None}
    spills = sum(program.values[name].moved_bytes for name in moved) > host_room
    overlap(program, residency, room, costs.through_disk() if spills else costs)
    program = join(program, residency, room) if launches else program
    stacks = lasting_bytes(program)
    busy_bytes = stacks and min(stacks, max(0, room - int(residency.memory(program).max())))
    return program, assign_tiers(list(_instructions(program, residency)), program, places, host_room), busy_bytes


def _instructions(program: Program, residency: Residency) -> Iterator[Work]:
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
