"""Spend spare memory on launching neighbouring ops as one kernel.

An optimizer's ops over lists are recorded a tensor at a time, so that each can be placed alone. Where several of them
stay on the device and follow one another, they are put together again.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from partitioner.passes.ir.graph import Ref
from partitioner.passes.ir.program import Program, Step
from partitioner.passes.schedule.residency import Residency
from partitioner.runtime.spec.ops import adam, sgd
from partitioner.runtime.spec.updates import MAX_TOGETHER


def _may_join(step: Step) -> bool:
    op = step.op
    return not (step.host or step.again or op.random) and (op.facts.per_item or op.target in (adam, sgd))


def gather_norms(program: Program, residency: Residency, room: int) -> Program:
    """In a program that fits whole, put gradients' norms off until they are needed, while there is room to."""
    steps = program.steps
    waiting = {t for t, step in enumerate(steps) if step.op.facts.norm and _may_join(step) and not step.swaps}
    if len(waiting) < 2 or any(stay.offload is not None or stay.previous for stay in residency.stays):
        return program
    spare, last_use = room - residency.memory(program), {stay.value: stay.last for stay in residency.stays}
    ordered: list[Step] = []
    held: list[Step] = []
    reads: set[int] = set()
    makes: set[int] = set()
    outlived: Counter[int] = Counter()  # the bytes that would have been freed after each step
    extra = 0
    for t, step in enumerate(steps):
        op = step.op
        extra += outlived.pop(t - 1, 0)
        touched = not (makes.isdisjoint(op.reads) and reads.isdisjoint([*(old for old, _ in op.writes), *step.swaps]))
        if touched or extra > spare[t]:
            ordered, held, reads, makes, outlived, extra = ordered + held, [], set(), set(), Counter(), 0
        if t not in waiting:
            ordered.append(step)
            continue
        held.append(step)
        for name in set(op.reads) - reads:
            outlived[last_use[name]] += program.values[name].size
        extra += sum(program.values[name].size for name in op.fresh if last_use[name] == t)
        reads.update(op.reads)
        makes.update(op.makes)
    return replace(program, steps=(*ordered, *held))


def join(program: Program, residency: Residency, room: int) -> Program:
    """Mark the steps that go with the next one. What they free is freed later, by widening the stays of `residency`."""
    steps = list(program.steps)
    candidates = [t for t in range(len(steps) - 1) if _alike(steps[t], steps[t + 1])]
    if not candidates:
        return program
    memory = residency.memory(program)
    parted = {stay.first - 1 for stay in residency.stays if stay.fetched} | {stay.offload for stay in residency.stays}
    first_of: dict[int, int] = {}
    makes: set[int] = set()
    used = 0
    for t in candidates:
        if t not in first_of:
            makes, used = set(), int(memory[t])
        makes.update(steps[t].op.makes)
        following = steps[t + 1].op
        used += following.scratch + sum(program.values[name].size for name in following.fresh)
        # A flag that every item sets, as a loss scaler's, is the one thing that they may pass on.
        flags = {arg.value for arg in following.args if type(arg) is Ref and following.facts.per_item}
        flags &= {old for old, _ in following.writes}
        apart = t in parted or not flags.issuperset(makes.intersection(following.reads))
        if not apart and used <= room and t + 1 - first_of.get(t, t) < MAX_TOGETHER:
            first_of[t + 1], steps[t] = first_of.get(t, t), steps[t]._replace(joined=True)
    for first, last in {first: last for last, first in first_of.items()}.items():
        if steps[first].op.facts.update:  # only those of the same dtypes can share a kernel
            group = sorted(steps[first : last + 1], key=lambda step: [str(ref.layout.dtype) for ref in step.op.refs])
            steps[first : last + 1] = [step._replace(joined=step is not group[-1]) for step in group]

    def launched_at(t: int) -> int:
        while 0 <= t < len(steps) and steps[t].joined:
            t += 1
        return t

    for stay in residency.stays:
        stay.last = launched_at(stay.last) if stay.freed else stay.last
    residency.host_frees = [(launched_at(t), name) for t, name in residency.host_frees]
    return replace(program, steps=tuple(steps))


def _alike(step: Step, following: Step) -> bool:
    one, other = step.op, following.op
    same = one.target is other.target and one.flags == other.flags and _may_join(step) and _may_join(following)
    return same and set(one.reads).isdisjoint(old for old, _ in other.writes if old not in one.makes)
