"""The placement cut: which ops run on the CPU, and at which moments weights, gradients and state are on the device.

The source is the device and the sink is the host. Each edge puts loads on the queues of one span, or on memory at its
start. So a busy queue's price sends work elsewhere: with a dear CPU, the cut streams updates through the device.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from partitioner.passes.constants import LIKE_SIZE
from partitioner.passes.cost.model import usual
from partitioner.passes.ir.graph import Graph, Op, Phase
from partitioner.passes.ir.policy import Leave, Policy
from partitioner.passes.ir.program import copy_dtype
from partitioner.passes.solver.families import FIXED, GIVEN, Families, Lifetime, Pattern, Task
from partitioner.passes.solver.mincut import SINK, SOURCE, Cut, FlowNetwork, Loads
from partitioner.passes.solver.spans import Need, Resource

_TASK, _AT, _NEEDED, _ONLY_HERE, _AGAIN, _EITHER = range(6)  # the kinds of node


class Placed(NamedTuple):
    """A placement as a policy."""

    policy: Policy
    in_transit: list[int]  # at the start of each span: bytes that it has sent off, or will want, and that are here


class Placement:
    """One network for all patterns of family, each a part of it.

    Without a `room` it is relaxed for the lower bound: it then allows whatever any schedule could do, and not only
    what a policy can ask for. Without `copies`, the host has no room to keep weights' 16-bit copies.
    """

    def __init__(self, families: Families, room: int | None, copies: bool = True) -> None:
        self.families, self.spans, self.costs = families, families.spans, families.spans.costs
        self.room, self.relaxed, self.copies = room, room is None, copies
        self.patterns = list(families.by_pattern)
        self.counts = [len(families.by_pattern[pattern]) for pattern in self.patterns]
        self._updates = sum(n * _cpu_updates(pattern) for pattern, n in zip(self.patterns, self.counts, strict=True))
        backward = [op for op in families.graph.ops if op.phase is Phase.BACKWARD]
        # How long the CPU would go on after backward, if it added up every gradient.
        self._lag = max(0.0, sum(self.costs.cpu(op) if op.movable else -self.costs.kernel(op) for op in backward))
        self._usual_bytes = usual(
            [life.nbytes for pattern, n in zip(self.patterns, self.counts, strict=True) for life in pattern.lives * n]
        )
        self.network = FlowNetwork()
        for part, pattern in enumerate(self.patterns):
            self.network.part = part
            for number, task in enumerate(pattern.tasks):
                self._add_task(pattern, number, task)
            for number, life in enumerate(pattern.lives):
                self._add_life(pattern, number, life)

    def _node(self, *words: int) -> Hashable:
        return self.network.part, *words

    def _side(self, task: int) -> Hashable:
        return SOURCE if task == FIXED else self._node(_TASK, task)

    def _on_device(self, task: Task, span: int) -> Loads:
        return {Resource(Need.DEVICE, span): task.on_device, Resource(Need.PYTHON, span): self.costs.issue_op}

    def _on_cpu(self, task: Task, behind: float = 0.0) -> Loads:
        """In forward, the device waits for it and for the jobs that it is queued `behind`."""
        spans, release, due = self.spans, task.release, task.due
        if not self.relaxed:
            release = task.span
            if self._updates and spans.turn <= task.span < spans.update:  # the queue is in order
                due = min(due, spans.update - (not task.update))
        return {
            Resource(Need.CPU, release, min(max(due, release), release + spans.count - 1)): task.on_cpu,
            Resource(Need.PYTHON, task.span): self.costs.issue_job,
            Resource(Need.STALL, task.span): 0.0 if self.relaxed else behind,
        }

    def _add_task(self, pattern: Pattern, number: int, task: Task) -> None:
        node = self._side(number)
        too_large = self.room is not None and task.working_set > self.room
        self.network.add(node, SINK, None if too_large else self._on_device(task, task.span))
        if not task.copy:
            behind = self._lag + self._updates - _cpu_updates(pattern) if task.looks_up else 0.0
            self.network.add(SOURCE, node, self._on_cpu(task, behind))

    def _add_life(self, pattern: Pattern, number: int, life: Lifetime) -> None:
        network, spans = self.network, self.spans
        nbytes = life.least_bytes if self.relaxed else life.nbytes
        reads = life.reads if self.relaxed or life.decoded is None else (*life.reads, (life.decoded, FIXED))
        last = max([life.last, *(span for span, _ in reads)])
        if self.relaxed and any(task != FIXED for _, task in reads):  # it may leave late, for a CPU that lags
            last = max(last, spans.update + spans.count * (last >= spans.count))
        given = life.maker == GIVEN
        moments = range(life.born + (not given), last + (not life.circular))
        maker = self._node(_ONLY_HERE, number) if given else self._side(life.maker)
        gap = self._add_cast(pattern, number, life, maker)

        def at(moment: int) -> Hashable:
            return self._node(_AT, number, moment % spans.count if life.circular else moment)

        # The memory that is left keeps the busiest of such experts, which is worth more than keeping whole stacks.
        routed = life.routed if self.room is not None else None
        by_expert = routed is not None and (routed.few_rows or routed.working_set > (self.room or 0))
        fetched = round(nbytes * routed.share) if routed and by_expert else nbytes
        for moment in moments:
            if by_expert:
                network.tie(at(moment), SINK)
            unless = self._node(_AGAIN, number) if moment in gap else SINK
            network.add(at(moment), unless, spans.held(Need.MEMORY, nbytes, [moment]))
        for span in range(life.born, last + (not life.circular)):
            needed, had = self._node(_NEEDED, number, span), at(span) if span in moments else maker
            users = [task for when, task in reads if when == span]
            for task in users:
                network.tie(self._side(task), needed)
            if span + 1 in moments or life.circular:
                network.tie(at(span + 1), needed)
                # A policy cannot ask for a fetch that no op waits for. `prefetch.py` makes some, but not across calls.
                if not self.relaxed and FIXED not in users and (span + 1) % spans.count == 0:
                    network.tie(at(span + 1), had)
            early = self.relaxed and had is maker and life.source is not None
            network.add_cheapest(
                needed, had, [self._fetch(fetched, k, span) for k in range(span * (not early), span + 1)]
            )
        if given:
            for moment in moments:
                network.tie(maker, at(moment))
            network.add(SOURCE, maker, spans.held(Need.HOST, nbytes, moments))
            for task in {task for _, task in reads} - {FIXED}:
                network.tie(maker, self._side(task))
        else:
            kept = self.copies and not self.relaxed and life.maker != FIXED and pattern.tasks[life.maker].copy
            network.add(SOURCE, maker, spans.held(Need.HOST, nbytes, range(spans.count) if kept else moments))
            self._add_way_out(number, maker, nbytes, reads, range(life.born, last + 1))
        if self.room is not None:
            for moment, task in life.brief:
                network.add(
                    self._side(task), at(moment), {Resource(Need.STALL, life.born): 2 * self.costs.transfer(nbytes)}
                )
            for span, task in ((life.born, life.maker), *reads):
                if task >= 0 and pattern.tasks[task].update and 2 * pattern.tasks[task].working_set > self.room:
                    # It runs in tiles, whose wholes must be off the device.
                    moment = span + (task == life.maker and span == life.born)
                    if moment in moments:
                        network.tie(at(moment), SINK)
        if not self.relaxed and spans.count in moments:
            # What lingers from the last call leaves during forward. It would crowd a micro-batch with no use for it.
            first_use = min((span for span, _ in reads if span >= spans.count), default=last)
            decided = spans.count + spans.turn * (spans.repeats == 1)
            for moment in range(decided + 1, first_use + 1) if first_use >= spans.count + spans.turn else ():
                network.tie(at(decided), at(moment))

    def _crossing(self, use: Need, nbytes: int, span: int) -> Loads:
        """In the update, the two directions work at once only on values of like size."""
        spans, excess = self.spans, nbytes - LIKE_SIZE * self._usual_bytes
        loads = spans.crossing(use, nbytes, span)
        if self.relaxed or span % spans.count != spans.update or excess <= 0:
            return loads
        return {**loads, Resource(Need.STALL, spans.update): self.costs.transfer(excess) / 2}

    def _fetch(self, nbytes: int, span: int, needed_in: int) -> Loads:
        spans = self.spans
        return {
            **self._crossing(Need.COPY_IN, nbytes, span),
            **spans.held(Need.MEMORY, nbytes, range(span + 1, needed_in + 1)),
        }

    def _add_way_out(
        self, number: int, maker: Hashable, nbytes: int, reads: Sequence[tuple[int, int]], during: range
    ) -> None:
        """What the device makes is copied out once, before it is dropped or the CPU reads it."""
        network, earlier = self.network, maker
        for span in during:
            only_here = self._node(_ONLY_HERE, number, span)  # when the span ends
            network.add(earlier, only_here, self._crossing(Need.COPY_OUT, nbytes, span))
            network.tie(only_here, earlier)
            if span + 1 in during:
                network.tie(only_here, self._node(_AT, number, span + 1))
                network.add(maker, only_here, self.spans.held(Need.HOST, nbytes, [span + 1]))
            for when, task in reads:
                if task != FIXED and span == (during[-1] if self.relaxed else when):
                    network.tie(only_here, self._side(task))
            earlier = only_here

    def _add_cast(self, pattern: Pattern, number: int, life: Lifetime, cast: Hashable) -> range:
        """The moments at which a weight's cast can do without memory, if backward casts it again."""
        if life.source is None:
            return range(0)
        network, spans, task, weight = self.network, self.spans, pattern.tasks[life.maker], pattern.lives[life.source]
        if task.copy and not (self.copies and weight.maker == GIVEN):  # only an update on the CPU renews the copy
            network.add(self._side(weight.maker) if self.copies else SOURCE, cast, self._on_cpu(task, self._updates))
        before = [span for span, _ in life.reads if span < spans.turn]
        after = [span for span, _ in life.reads if span >= spans.turn]
        if not after or life.brief or (span := after[0] + spans.count * (weight.maker != GIVEN)) > weight.last:
            return range(0)
        again = self._node(_AGAIN, number)
        network.add(again, SINK, self._on_device(task, after[0]))
        network.tie(again, cast)
        network.tie(again, self._node(_NEEDED, life.source, span))
        return range(max([life.born, *before]) + 1, after[0] + 1)

    def policy(self, cuts: Sequence[Sequence[Cut]]) -> Placed:
        """From a cut for each family of each pattern."""
        choices = _Choices(self.families)
        for part, pattern in enumerate(self.patterns):
            for family, cut in zip(self.families.by_pattern[pattern], cuts[part], strict=True):
                hosted = {op for number, op in enumerate(family.ops) if cut.has((part, _TASK, number))}
                choices.hosted |= hosted
                again = {
                    n
                    for n in range(len(pattern.lives))
                    if (part, _AGAIN, n) in self.network.nodes and not cut.has((part, _AGAIN, n))
                }
                recast = {pattern.lives[number].source: family.names[number][0] for number in again}
                for number, (life, names) in enumerate(zip(pattern.lives, family.names, strict=True)):
                    absent = {k for k in range(life.born, life.last + 1) if cut.has((part, _AT, number, k))}
                    choices.follow(life, names, absent, number in again, recast.get(number))
                    stays = len(names) > 1 and self.spans.count not in absent
                    if stays and cut.has((part, _ONLY_HERE, number, self.spans.update)):
                        choices.written_back.add(names[0])
        return Placed(choices.policy(self.copies), choices.in_transit)


def _cpu_updates(pattern: Pattern) -> float:
    return sum(task.on_cpu for task in pattern.tasks if task.update)


class _Choices:
    """Turns the moments at which each value is absent into a policy's words."""

    def __init__(self, families: Families) -> None:
        self.graph, self.spans = families.graph, families.spans
        self.hosted: set[Op] = set()
        self.away: set[int] = set()
        self.lingering: set[int] = set()
        self.written_back: set[int] = set()
        self.in_transit = [0] * self.spans.count
        self.leaves: defaultdict[int, tuple[tuple[int, Leave], ...]] = defaultdict(tuple)

    def follow(self, life: Lifetime, names: tuple[int, ...], absent: set[int], again: bool, cast: int | None) -> None:
        """It is a cast that backward makes `again`, or a weight whose `cast` backward makes again, or neither."""
        graph, spans, count = self.graph, self.spans, self.spans.count
        absent |= {count + moment for moment in absent if life.circular}
        if (0 if life.maker == GIVEN else count) in absent:
            self.away.update(names)
        if not absent and not again:
            return
        maker = graph.producer.get(names[0])
        users = [(0, names[0], maker)] if maker else []
        users += [(count * k, name, op) for k, name in enumerate(names) for op in graph.readers[name]]
        if cast is not None:
            reader = next(op for op in graph.readers[cast] if spans.of(graph.position[op]) >= spans.turn)
            users.append((count * (len(names) - 1), names[-1], reader))
            users.sort(key=lambda user: (user[0], graph.position[user[2]]))
        visits = [(lap + spans.of(graph.position[op]), name, op) for lap, name, op in users if op not in self.hosted]
        if life.circular and visits:
            ends = [*(span for span, _, _ in visits[1:]), count + visits[0][0]]
        else:
            ends = [*(span for span, _, _ in visits[1:]), life.last]
            if visits and visits[0][2] is not maker:
                self._on_its_way(life, range(life.born + (maker is not None), visits[0][0] + 1), absent)
        for (span, name, op), end in zip(visits, ends, strict=False):
            gap = range(span + 1, end + 1)
            if again and span < spans.turn <= end:
                self.leaves[op.index] += ((name, Leave.DROP),)
            elif not absent.isdisjoint(gap):
                if count in gap and count not in absent:
                    self.lingering.add(names[-1])
                    if absent.isdisjoint(range(gap.start, count)):
                        self._on_its_way(life, range(count, gap.stop), absent)
                        continue
                self.leaves[op.index] += ((name, Leave.SWAP),)
                self._on_its_way(life, gap, absent)

    def _on_its_way(self, life: Lifetime, moments: range, absent: set[int]) -> None:
        if not absent.isdisjoint(moments) or life.maker != GIVEN:
            for moment in set(moments) - absent:
                self.in_transit[moment % self.spans.count] += life.nbytes

    def policy(self, copies: bool) -> Policy:
        host_ops = frozenset(op.index for op in self.hosted)
        kept = kept_copies(self.graph, host_ops) if copies else {}
        policy = Policy(host_ops, frozenset(self.away), dict(self.leaves), kept, solved=True)
        return replace(policy, lingering=frozenset(self.lingering), written_back=frozenset(self.written_back))


def kept_copies(graph: Graph, host_ops: frozenset[int]) -> dict[int, torch.dtype]:
    """The CPU updates whose weights the next forward will cast there too, and the casts of weights that stay."""
    on_host = [op for op in graph.ops if op.index in host_ops]
    cast = {graph.storage[op.reads[0]]: dtype for op in on_host if (dtype := copy_dtype(graph, op))}
    updates = ((op, op.refs[0]) for op in on_host if op.facts.update)
    steady = (op for op in on_host if op.phase is Phase.FORWARD and op.reads and op.reads[0] not in graph.producer)
    kept = {
        op.index: dtype for op in steady if op.reads[0] not in graph.overwriter and (dtype := copy_dtype(graph, op))
    }
    return kept | {
        op.index: cast[graph.storage[name]]
        for op, (name, layout) in updates
        if graph.storage[name] in cast and layout.dense and layout.touched_bytes == graph.values[name].nbytes
    }
