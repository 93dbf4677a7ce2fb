"""What placement decides on, in families: a weight with its copy, gradient and state, and the ops that tie them.

Families share only scalars, so each can be placed alone. Equal layers give families of one pattern.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import NamedTuple

import networkx as nx

from partitioner.passes.constants import NEAR_STEPS, NEGLIGIBLE_BYTES
from partitioner.passes.ir.graph import Graph, Op, Phase
from partitioner.passes.ir.grouped import grouped
from partitioner.passes.ir.op_info import LOOKUP
from partitioner.passes.ir.program import copy_dtype
from partitioner.passes.schedule.linearize import decodings
from partitioner.passes.solver.blocks import is_weights_cast
from partitioner.passes.solver.spans import Spans

FIXED, GIVEN = -1, -2  # in place of a task: an op that only the device runs, and the maker of an input


class Task(NamedTuple):
    """An op that either side may run."""

    span: int
    on_device: float
    on_cpu: float
    release: int  # the span in which its operands can first be ready
    due: int  # the span by whose end the device needs what follows from it
    working_set: int
    update: bool
    copy: bool  # a cast of a weight, whose result the host keeps from one call to the next
    looks_up: bool  # in a whole table, on the way to forward's first layer


class Routed(NamedTuple):
    """How a grouped op uses a stack of experts."""

    few_rows: bool
    share: float  # of the experts that are expected to have rows
    working_set: int


class Lifetime(NamedTuple):
    """A value from its making to its last use. A storage's last version lives on as the next call's first."""

    nbytes: int
    least_bytes: int  # that any op touches of it
    maker: int
    born: int  # spans from `Spans.count` on are the next call's
    last: int
    reads: tuple[tuple[int, int], ...]  # the span and the task
    brief: tuple[tuple[int, int], ...]  # the starts of spans that fall between two close uses, with the first's task
    circular: bool = False  # an input that no call changes
    source: int | None = None  # of a weight's cast: the life of that weight
    decoded: int | None = None  # of a quantized weight: the span in which backward decodes it again
    routed: Routed | None = None  # of frozen experts


class Pattern(NamedTuple):
    """All of a family that its placement depends on."""

    tasks: tuple[Task, ...]
    lives: tuple[Lifetime, ...]


class Members(NamedTuple):
    """The ops and values that stand in a pattern's places."""

    ops: tuple[Op, ...]
    names: tuple[tuple[int, ...], ...]  # of each life: one version, or a last and a first


def placed_values(graph: Graph) -> list[int]:
    """Inputs, gradients, and whatever a movable op touches."""
    first = graph.storage
    chosen = {name for name in graph.values if name not in graph.producer}
    chosen |= {first[name] for op in graph.ops if op.movable for name in op.reads + op.fresh}
    chosen |= {first[name] for name in graph.live - graph.deliver}
    chosen |= {first[name] for op in graph.ops if op.phase is Phase.UPDATE for name in op.reads}
    return [name for name in graph.values if first[name] in chosen and graph.sizes[name] > NEGLIGIBLE_BYTES]


class Families:
    """A graph's families by pattern, those of early layers first."""

    def __init__(self, graph: Graph, spans: Spans) -> None:
        self.graph, self.spans = graph, spans
        self._span = {op: spans.of(i) for i, op in enumerate(graph.ops)}
        storage = graph.storage
        self._next_call = {n: storage[n] for n in graph.live if n != storage[n] and storage[n] not in graph.producer}
        self._release, self._due = self._releases(), self._dues()
        self._decoded_in, self._routed = self._decodings(), self._stacks()
        continued = set(self._next_call.values())
        lives = [
            (name, self._next_call[name]) if name in self._next_call else (name,)
            for name in placed_values(graph)
            if name not in continued
        ]
        joined: nx.utils.UnionFind[object] = nx.utils.UnionFind(lives)
        for names in lives:
            joined.union(names, *(op for op in self._users(names) if op.movable))
        groups: defaultdict[object, list[tuple[int, ...]]] = defaultdict(list)
        for names in sorted(lives, key=min):
            groups[joined[names]].append(names)
        self.by_pattern: defaultdict[Pattern, list[Members]] = defaultdict(list)
        for group in groups.values():
            ops = {op for names in group for op in self._users(names) if op.movable}
            family = Members(tuple(sorted(ops, key=graph.position.__getitem__)), tuple(group))
            self.by_pattern[self._pattern(family)].append(family)
        self.ops = {op for families in self.by_pattern.values() for family in families for op in family.ops}

    def _users(self, names: tuple[int, ...]) -> list[Op]:
        maker = self.graph.producer.get(names[0])
        return [*([maker] if maker else []), *(op for name in names for op in self.graph.readers[name])]

    def _releases(self) -> dict[Op, int]:
        ready: dict[int, int] = {}  # the position after the last fixed op that a value depends on
        found = {}
        for i, op in enumerate(self.graph.ops):
            waits = max([ready.get(name, 0) for name in op.reads], default=0) if op.movable else i + 1
            ready.update(dict.fromkeys(op.makes, waits))
            if op.movable:
                found[op] = min(self.spans.of(waits), self._span[op])
        return found

    def _dues(self) -> dict[Op, int]:
        graph, count, of = self.graph, self.spans.count, self.spans.of
        movable = [op for op in reversed(graph.ops) if op.movable]
        due = dict.fromkeys(movable, 2 * count)

        def wanted(name: int) -> int:
            readers = graph.readers[name]
            return min([due[op] if op.movable else of(graph.position[op] - 1) for op in readers], default=2 * count)

        for op in movable * 2:  # the second time round, the next call's needs are known
            later = [count + wanted(self._next_call[name]) for name in op.makes if name in self._next_call]
            due[op] = min([due[op], *map(wanted, op.makes), *later])
        return due

    def _decodings(self) -> dict[int, int]:
        """Quantized weights, each with the span in which backward decodes it again."""
        graph, found = self.graph, {}
        for name in decodings(graph):
            if again := [self._span[op] for op in graph.readers[name] if op.phase is Phase.BACKWARD]:
                todo = [name]
                while todo:
                    if maker := graph.producer.get(source := todo.pop()):
                        todo += maker.reads
                    else:
                        found[source] = again[0]
        return found

    def _stacks(self) -> dict[int, Routed]:
        graph, found = self.graph, {}
        for op in graph.ops:
            if (group := grouped(op)) is not None and not group.gradients:
                routed = Routed(group.has_few_rows, group.share_with_over(0), graph.working_set(op))
                names = (stack.ref.value for stack in group.stacks if graph.values[stack.ref.value].weight)
                found.update(dict.fromkeys(names, routed))
        return found

    def _pattern(self, family: Members) -> Pattern:
        number = {op: i for i, op in enumerate(family.ops)}
        place = {names[-1]: i for i, names in enumerate(family.names)}
        return Pattern(tuple(map(self._task, family.ops)), tuple(self._life(n, number, place) for n in family.names))

    def _task(self, op: Op) -> Task:
        costs, forward = self.spans.costs, op.phase is Phase.FORWARD
        return Task(
            self._span[op],
            costs.kernel(op),
            costs.cpu(op),
            self._release[op],
            self._due[op],
            self.graph.working_set(op),
            op.facts.update,
            forward and copy_dtype(self.graph, op) is not None,
            forward and op.target is LOOKUP and not op.on_few_rows,
        )

    def _life(self, names: tuple[int, ...], number: dict[Op, int], place: dict[int, int]) -> Lifetime:
        graph, count, name = self.graph, self.spans.count, names[0]
        maker = graph.producer.get(name)
        readers = [(self._span[op] + count * k, op) for k, each in enumerate(names) for op in graph.readers[each]]
        born, lasts = self._span[maker] if maker else 0, name in graph.live
        if maker and maker.target is LOOKUP and not lasts:  # it is an activation, once it is on the device
            readers = [(span, op) for span, op in readers if span == born]
        reads = tuple(dict.fromkeys((span, number.get(op, FIXED)) for span, op in readers))
        last = max([born, count * lasts, *(span for span, _ in reads)])
        touched = [ref.layout.touched_bytes for _, op in readers for ref in op.refs if ref.value in names]
        sizes = graph.sizes[name], min([graph.values[name].nbytes, *touched])
        users = [(born, maker), *readers] if maker else readers
        brief = tuple(
            (moment, number.get(op, FIXED))
            for (span, op), (later, following) in itertools.pairwise(users)
            if span < later < span + count and 0 < graph.position[following] - graph.position[op] <= NEAR_STEPS
            if not following.movable
            for moment in range(span + 1, later + 1)
        )
        if (routed := self._routed.get(name)) is not None and routed.few_rows:
            sizes = sizes[0], 0  # it may be that none of its experts has to move
        if maker is None:
            given = Lifetime(*sizes, GIVEN, 0, last, reads, brief, lasts, decoded=self._decoded_in.get(name))
            return given._replace(routed=routed if lasts else None)
        if len(names) > 1 and names[-1] in self._decoded_in:
            decoded = count + self._decoded_in[names[-1]]
            return Lifetime(*sizes, number.get(maker, FIXED), born, max(last, decoded), reads, brief, decoded=decoded)
        cast = is_weights_cast(maker) and not lasts
        source = place.get(maker.reads[0]) if cast and name not in graph.overwriter else None
        return Lifetime(*sizes, number.get(maker, FIXED), born, last, reads, brief, source=source)
