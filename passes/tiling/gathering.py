"""Find the stretches of a program: runs of steps, recomputed ones included, that treat the same rows apart."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from partitioner.passes.constants import LARGE_OP_SHARE, MAX_ROW_KINDS, STRETCH_SHARE
from partitioner.passes.ir.graph import Op, Value
from partitioner.passes.ir.program import Program, Step
from partitioner.passes.tiling.builder import Builder
from partitioner.passes.tiling.loops import RowStretch, sum_bytes
from partitioner.passes.tiling.rows import Member, Spreader, StorageRows


class Gathered(NamedTuple):
    """Steps that run as one stretch, with the rows in each of its windows."""

    steps: tuple[Step, ...]
    stretch: RowStretch
    width: int


def activation_bytes(op: Op, values: Mapping[int, Value]) -> int:
    """Of an op that could be cut by rows. A weight's cast or its gradient may be large too, but has none."""
    if op.movable or op.inner or op.done:
        return 0
    sizes = [values[name].size for name in op.reads + op.fresh if not values[name].weight]
    return sum(sizes) - (max(sizes, default=0) if op.facts.sums else 0)


def find_members(ops: Sequence[Op], values: Mapping[int, Value], room: int) -> dict[Op, Member]:
    """Of the kinds of row that the largest op has, those that would keep the most bytes from being whole, and so on."""
    found: dict[Op, Member] = {}
    users: dict[int, list[Op]] = {}
    for op in ops:
        for name in op.reads + op.makes:
            users.setdefault(name, []).append(op)

    def gain(members: Mapping[Op, Member]) -> tuple[bool, float]:
        rows = {name: own for each in members.values() for name, own in each.rows.items()}
        fine = all(own.row_bytes <= room // LARGE_OP_SHARE for own in rows.values())
        inner = (name for name in rows if not values[name].weight and all(op in members for op in users[name]))
        return fine, sum(values[name].size * (1.0 if rows[name].runs == 1 else 0.95) for name in inner)

    left = list(ops)
    for _ in range(MAX_ROW_KINDS):
        spreader = Spreader(left, values)
        largest = max(spreader.lines, key=lambda op: activation_bytes(op, values), default=None)
        if largest is None or activation_bytes(largest, values) < room // LARGE_OP_SHARE:
            break
        found |= max((spreader.spread(*seed) for seed in sorted(spreader.seeds(largest))), key=gain, default={})
        left = [op for op in left if op not in found and op is not largest]
    return found


def gather(program: Program, builder: Builder, room: int) -> Iterator[Step | Gathered]:
    steps, values = program.steps, builder.values
    members = find_members(list(dict.fromkeys(step.op for step in steps if not step.host)), values, room)
    last_reads = _last_reads(program)
    start = 0
    while start < len(steps):
        group = _Group(members, values, room)
        while start + len(group.steps) < len(steps) and group.take(steps[start + len(group.steps)]):
            pass
        count, stretch = group.best_length([last_reads[start + i] for i in range(len(group.steps))], start), None
        inside = [i for i in range(count) if i in group.inside]
        if any(activation_bytes(group.steps[i].op, values) >= room // LARGE_OP_SHARE for i in inside):
            kept = {name for i in inside for name, last in last_reads[start + i].items() if last >= start + count}
            stretch = RowStretch([members[group.steps[i].op] for i in inside], kept)
        if stretch is not None and (width := stretch.width(builder, room)) is not None:
            yield from (group.steps[i] for i in range(count) if i not in group.inside and i not in group.after)
            yield Gathered(tuple(group.steps[i] for i in inside), stretch, width)
            yield from (group.steps[i] for i in range(count) if i in group.after)
        else:
            yield from steps[start : start + max(count, 1)]
        start += max(count, 1)


def _last_reads(program: Program) -> list[dict[int, int]]:
    """For each step, the last one that reads each of its operands and results. Recomputation makes a name twice."""
    last, found = dict.fromkeys(program.live, len(program.steps)), []
    for position, step in reversed(list(enumerate(program.steps))):
        own = {name: last.pop(name, position) for name in step.op.makes}
        found.append(own | {name: last.setdefault(name, position) for name in step.op.reads})
    return found[::-1]


class _Group:
    """Steps that follow one another. One that is no member runs before the members if it can, or else after them."""

    def __init__(self, members: Mapping[Op, Member], values: Mapping[int, Value], room: int) -> None:
        self.members, self.values, self.room = members, values, room
        self.steps: list[Step] = []
        self.inside: set[int] = set()
        self.after: set[int] = set()
        self.full = False  # it ended because what must stay on the device would take too much of it
        self._seen: set[int] = set()
        self._cut: dict[int, StorageRows] = {}
        self._made: set[int] = set()  # of those that are cut
        self._whole: set[int] = set()
        self._late: set[int] = set()  # what exists only after the members
        self._awaited: set[int] = set()  # what is read only after them
        self._held = 0

    def take(self, step: Step) -> bool:
        op, member = step.op, None if step.host else self.members.get(step.op)
        if op.random or op.facts.collective or op.facts.checks_values or not self._seen.isdisjoint(op.makes):
            return False
        if not (self._may_join(member) if member else self.steps and self._made.isdisjoint(op.reads)):
            return False
        if member:
            self.inside.add(len(self.steps))
            self._cut.update(member.rows)
            self._made.update(name for name in op.makes if name in member.rows)
            self._late.update(name for name in op.makes if name not in member.rows)
            self._whole |= member.whole
        elif op.writes or op.facts.foreign or not self._late.isdisjoint(op.reads):
            self.after.add(len(self.steps))
            self._late.update(op.makes)
            self._awaited.update(op.reads)
        self._seen.update(op.reads + op.makes)
        self.steps.append(step)
        return True

    def _may_join(self, member: Member) -> bool:
        op = member.op
        if not (self._late.isdisjoint(op.reads) and member.whole.isdisjoint(self._cut)):
            return False
        if not self._whole.isdisjoint(member.rows) or any(old in self._awaited | self._whole for old, _ in op.writes):
            return False
        if self.steps and self.members[self.steps[0].op].count != member.count:
            return False
        if any(self._cut.get(name, own) != own for name, own in member.rows.items()):
            return False
        self._held += sum(self.values[name].size for name in member.whole - self._whole)
        self._held += sum(map(sum_bytes, member.sums))
        self.full = bool(self.inside) and self._held > self.room // STRETCH_SHARE
        return not self.full

    def best_length(self, last_reads: Sequence[Mapping[int, int]], start: int) -> int:
        """Up to the last member. If it is full, up to where the fewest bytes pass on for each op that it takes."""
        ends = sorted(i + 1 for i in self.inside)
        if not self.full:
            return max(ends, default=0)
        lasts = {name: last for i in self.inside for name, last in last_reads[i].items() if name in self._cut}
        firsts = {name: i for i in sorted(self.inside, reverse=True) for name in last_reads[i]}

        def cost(end: int) -> float:
            passed = (name for name, last in lasts.items() if firsts[name] < end <= last - start)
            return sum(self.values[name].size for name in passed) / end

        return min(reversed(ends), key=cost)
