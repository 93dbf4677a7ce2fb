"""What a schedule's grouped ops are expected to move, if each row goes to any expert alike.

No instruction says so, since the experts that have rows are known only when such an op runs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Op, Value
from partitioner.passes.ir.grouped import Grouped, grouped
from partitioner.passes.ir.op_table import Scratch
from partitioner.passes.ir.policy import Places
from partitioner.passes.ir.program import Program, Step
from partitioner.passes.schedule.instructions import ROUTES, Action, Instruction, Move
from partitioner.passes.tiling.frames import FRAMES
from partitioner.runtime.spec.queues import Queue


class Traffic(NamedTuple):
    """Of one op that runs an expert at a time."""

    moves: Mapping[Move, int]  # the bytes of each stack
    queue: Queue
    link_seconds: float
    first_seconds: float  # of that, what no kernel hides
    python_seconds: float  # with the experts that run on the CPU


def _routed(program: Program) -> Iterator[Grouped]:
    groups = (grouped(step.op) for step in program.steps if step.op.facts.scratch is Scratch.STATED)
    return (group for group in groups if group and group.framed)


def lasting_bytes(program: Program) -> int:
    """Of the stacks whose busy experts may stay on the device."""
    names = {one.ref.value for group in _routed(program) for one in group.framed if one.ref.lasting}
    return sum(program.values[name].size for name in names)


def expected_traffic(
    program: Program, places: Places, instructions: Sequence[Instruction], busy_bytes: int, costs: Costs
) -> dict[int, Traffic]:
    """By the position of each op's instruction, if the device keeps `busy_bytes` of the experts."""
    if next(_routed(program), None) is None:
        return {}
    kept, found = busy_bytes / (lasting_bytes(program) or 1), {}
    on_host, rewritten = {name for name, place in places.items() if place.host}, set[int]()
    for step in program.steps:
        rewritten.update(old for old, _ in step.op.writes)
    for position, item in enumerate(instructions):
        if type(item) is Move and item.action in (Action.OFFLOAD, Action.LOAD, Action.RESERVE_HOST):
            on_host.add(item.value)
        elif type(item) is Move and item.action in (Action.FREE_HOST, Action.EVICT):
            on_host.discard(item.value)
        elif type(item) is Step and item.host:
            on_host.update(new for old, new in item.op.writes if old in on_host)
            on_host.update(() if item.op.target in FRAMES else item.op.fresh)
        elif type(item) is Step and (group := grouped(item.op)) is not None and group.framed:
            # What an update overwrites is kept only from forward to backward.
            share = kept / (1 + (group.framed[0].ref.value in rewritten))
            found[position] = _traffic(item.op, group, on_host, share, costs)
    return found


def _traffic(op: Op, group: Grouped, on_host: set[int], kept: float, costs: Costs) -> Traffic:
    moves: Counter[Move] = Counter()
    link = python = first = 0.0
    for stack in group.framed:
        (_, nbytes, view), disk = stack.matrix, stack.ref.value not in on_host
        plain = not (disk or stack.coded) and (group.gradients or view.dtype == group.factors[0].layout.dtype)
        moved = 1.0 if disk and group.gradients else group.share_with_over(costs.rows_for_cpu(view) * plain)
        on_cpu = 1 - moved if group.gradients else group.share_with_over(0) - moved
        moved *= stack.experts * (1 - kept * stack.ref.lasting)
        action = ((Action.FETCH, Action.READ), (Action.OFFLOAD, Action.WRITE))[group.gradients][disk]
        moves[Move(action, stack.ref.value)] += round(moved * nbytes)
        first = costs.moving(Value(nbytes, view.dtype), disk)
        link += moved * first
        rows = min(group.rows / group.experts, costs.rows_for_cpu(view))
        python += moved * costs.issue_transfer + on_cpu * stack.experts * costs.on_cpu(view, rows)
    queue = ROUTES[max(moves, key=moves.__getitem__).action][0]
    return Traffic(moves, queue, link, link if op.argument("depth") == 1 else min(first, link), python)
