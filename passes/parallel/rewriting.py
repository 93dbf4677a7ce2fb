"""What the passes share: they copy a graph op by op, following where each value is, and put in collectives."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from partitioner.passes.ir.graph import Graph, Op, Phase, Ref, Value, map_refs
from partitioner.passes.ir.op_info import aten
from partitioner.passes.parallel.states import State, deliver, row
from partitioner.runtime.spec.arguments import HERE, ShapeOf
from partitioner.runtime.spec.mesh import MAX, MEAN, SUM, Channel, Partial
from partitioner.runtime.spec.ops import all_reduce, arrive
from partitioner.runtime.spec.tensor_layout import TensorLayout

CONTIGUOUS = {"memory_format": torch.contiguous_format}


class Home(NamedTuple):
    """Where a value of the whole graph is after a pass."""

    name: int | None  # of this process's part; None if it has none
    state: State


class LocalGraph(NamedTuple):
    """This process's part of a graph, after the pass of one axis."""

    graph: Graph
    homes: Mapping[int, Home]  # of each live value of the graph that was given


def with_refs(op: Op, refs: Iterable[Ref], **fields: Any) -> Op:
    given = iter(refs)
    args = tuple(map_refs(lambda _: next(given), arg) for arg in op.args)
    kwargs = {name: map_refs(lambda _: next(given), arg) for name, arg in op.kwargs.items()}
    return replace(op, args=args, kwargs=kwargs, **fields)


def beside(op: Op, target: Any, args: Sequence[Any], outputs: Sequence[Ref] = (), **fields: Any) -> Op:
    """A new op in the place of another."""
    context = {"phase": op.phase, "module": op.module, "source": op.source, "flags": op.flags, "stage": op.stage}
    return Op(-1, target, tuple(args), fields.pop("kwargs", {}), tuple(outputs), **context, **fields)


def zeros_beside(op: Op, result: Ref) -> Op:
    kwargs = {"dtype": result.layout.dtype, "layout": torch.strided, "device": HERE}
    return beside(op, aten.zeros.default, [list(result.layout.shape)], [result], kwargs=kwargs)


def checks_one_gradient(op: Op) -> bool:
    """For infinities, as a GradScaler does. The gradient and the flag are its first two operands."""
    checks = op.target is aten._amp_foreach_non_finite_check_and_unscale_.default
    return checks and len(op.args[0]) == 1 and type(op.args[0][0]) is type(op.args[1]) is Ref


def _is_fill(op: Op) -> bool:
    return op.facts.like and op.facts.elementwise and not op.facts.uninitialised


def norm_order(op: Op) -> float | None:
    """Of a norm over all of one tensor."""
    whole = op.target is aten._foreach_norm.Scalar or (
        op.target is aten.linalg_vector_norm.default and op.args[2:3] in ((), (None,))
    )
    order = op.args[1] if len(op.args) > 1 else 2
    return order if whole and len(op.refs) == 1 and type(order) in (int, float) and order else None


class ValueTable:
    """The values of a graph that is being written."""

    def __init__(self, graph: Graph) -> None:
        self.values = dict(graph.values)
        self._names = itertools.count(max(self.values, default=0) + 1)

    def add(self, value: Value) -> int:
        name = next(self._names)
        self.values[name] = value
        return name

    def temporary(self, layout: TensorLayout, label: str = "") -> Ref:
        return Ref(self.add(Value(layout.end_bytes, layout.dtype, label)), layout)

    def flat(self, name: int) -> Ref:
        value = self.values[name]
        return Ref(name, TensorLayout.flat(value.dtype, value.nbytes))

    def arrival(self, start: Op, results: Sequence[int]) -> tuple[Op, list[int]]:
        """The op that waits for a collective, and the names that its results then have."""
        writes = tuple((name, self.add(self.values[name])) for name in results)
        gone = {old for old, _ in start.writes}
        involved = [self.flat(name) for name in (*start.reads, *start.makes) if name not in gone]
        return beside(start, arrive, [involved], writes=writes), [new for _, new in writes]

    def only_draw(self, op: Op) -> Iterator[Op]:
        """Another process's random op, on zeros, leaves the generator where one process would have it."""
        if op.facts.backward and op.facts.dropout is not None:
            # Attention's backward draws nothing, and wants its seed on the CPU. Only its turn among the draws is kept.
            nothing = zeros_beside(op, self.flat(self.add(Value(1, torch.uint8))))
            yield replace(nothing, index=op.index, random=True)
            return
        names = {
            name: self.add(Value(self.values[name].nbytes, self.values[name].dtype)) for name in op.reads + op.makes
        }
        for name in op.reads:
            yield zeros_beside(op, self.flat(names[name]))
        outputs = tuple(ref and Ref(names[ref.value], ref.layout) for ref in op.outputs)
        writes = tuple((names[old], names[new]) for old, new in op.writes)
        yield with_refs(op, (Ref(names[ref.value], ref.layout) for ref in op.refs), outputs=outputs, writes=writes)


class Rewriter(ValueTable):
    """A subclass says how to `divide` an op, and how to take and to join the pieces of a value."""

    def __init__(self, graph: Graph, channel: Channel, given: Mapping[int, State]) -> None:
        super().__init__(graph)
        self.graph, self.channel = graph, channel
        self.homes = {name: Home(name, given.get(name)) for name in graph.values if name not in graph.producer}
        for name, state in given.items():
            self.values[name] = self.piece_of(graph.values[name], state)
        self.now = 0
        self._rows: list[list[Op]] = [[] for _ in graph.ops]  # what stands in the place of each op
        self._touched: dict[int, int] = {}
        self._copies: dict[tuple[int, int, Phase], int] = {}
        self._unmade: dict[int, Op] = {}  # new optimizer state, which is divided as its first reader wants

    def divide(self, op: Op) -> bool:
        """Write this process's part of an op. False has it run whole."""
        raise NotImplementedError

    def piece_of(self, value: Value, state: State) -> Value:
        raise NotImplementedError

    def own_view(self, name: int, state: State) -> Ref:
        """This process's elements of a whole value."""
        raise NotImplementedError

    def join(self, name: int, at: int) -> int:
        """A whole copy of a value that is in pieces."""
        raise NotImplementedError

    def run(self) -> LocalGraph:
        for position, op in enumerate(self.graph.ops):
            self.now = position
            if op.target is deliver:
                self.finish()
                self.run_whole(op, op.reads)
            elif op.phase is Phase.UPDATE and _is_fill(op) and not op.reads:
                self._unmade[op.fresh[0]] = op
                self.homes[op.fresh[0]] = Home(op.fresh[0], None)
            elif not self.divide(op):
                self.run_whole(op, [old for old, _ in op.writes])
        homes = {name: self.homes[name] for name in self.graph.live}
        live = frozenset(home.name for home in homes.values() if home.name is not None)
        return LocalGraph(Graph(self.values, tuple(itertools.chain(*self._rows)), live, frozenset()), homes)

    def finish(self) -> None:
        for name in [name for name in self._unmade if name in self.graph.live]:
            self.local(name)

    # Reading the graph so far

    def state(self, name: int) -> State:
        return self.homes[name].state

    def local(self, name: int) -> int:
        if name in self._unmade:
            self.emit(replace(self._unmade.pop(name), stage=self.graph.ops[self.now].stage))
        local = self.homes[name].name
        assert local is not None
        return local

    def is_unmade(self, name: int) -> bool:
        return name in self._unmade

    def last_touch(self, name: int) -> int:
        return self._touched.get(self.local(name), self.now)

    # Writing

    def emit(self, op: Op, at: int | None = None) -> Op:
        at = self.now if at is None else at
        self._rows[at].append(op)
        for name in (*op.reads, *op.makes):
            self._touched[name] = max(at, self._touched.get(name, at))
        return op

    def add_op(self, at: int, target: Any, args: Sequence[Any], outputs: Sequence[Ref] = (), **fields: Any) -> Op:
        return self.emit(beside(self.graph.ops[at], target, args, outputs, **fields), at)

    def zeros(self, ref: Ref) -> None:
        self.emit(zeros_beside(self.graph.ops[self.now], ref))

    def emit_divided(
        self, op: Op, refs: Sequence[Ref], outputs: Sequence[tuple[TensorLayout, State] | None], **fields: Any
    ) -> None:
        """`op` on local operands. What it writes stays as it is divided."""
        results: list[Ref | None] = []
        for ref, output in zip(op.outputs, outputs, strict=True):
            if ref is not None and output is not None:
                self.values[ref.value] = self.piece_of(self.values[ref.value], output[1])
                self.homes[ref.value] = Home(ref.value, output[1])
            results.append(ref and output and Ref(ref.value, output[0]))
        writes = tuple((self.local(old), new) for old, new in op.writes)
        for (old, new), (local, _) in zip(op.writes, writes, strict=True):
            self.values[new], self.homes[new] = self.values[local], Home(new, self.state(old))
        self.emit(replace(with_refs(op, refs, outputs=tuple(results), writes=writes), **fields))

    def run_whole(self, op: Op, moved: Iterable[int]) -> None:
        self.settle(op.reads)
        for name in moved:
            self.homes[name] = Home(self.whole(name), None)
        refs = [Ref(self.whole(ref.value), ref.layout) for ref in op.refs]
        self.emit_divided(op, refs, [ref and (ref.layout, None) for ref in op.outputs])

    def whole(self, name: int) -> int:
        """A copy lasts for one phase of one micro-batch, so that backward gathers again what forward has let go."""
        self.settle([name])
        if self.state(name) is None:
            return self.local(name)
        op = self.graph.ops[self.now]
        key = name, op.stage, op.phase
        if key not in self._copies:
            self._copies[key] = self.join(name, self.now)
        return self._copies[key]

    def take_piece(self, name: int, state: State) -> None:
        """From here on, keep only this process's piece of a value."""
        if self.state(name) == state:
            return
        value = self.piece_of(self.graph.values[name], state)
        flat = TensorLayout.flat(value.dtype, value.nbytes)
        if (op := self._unmade.pop(name, None)) is not None:
            self.values[name], self.homes[name] = value, Home(name, state)
            args, kwargs = (ShapeOf(flat), *op.args[1:]), {**op.kwargs, **CONTIGUOUS}
            stage = self.graph.ops[self.now].stage
            self.emit(replace(op, args=args, kwargs=kwargs, outputs=(Ref(name, flat),), stage=stage))
        else:
            self.homes[name] = Home(self.copy(self.own_view(self.whole(name), state), self.now, value).value, state)

    def copy(self, ref: Ref, at: int, value: Value | None = None) -> Ref:
        layout = TensorLayout.contiguous(ref.layout.dtype, ref.layout.shape)
        result = self.temporary(layout) if value is None else Ref(self.add(value), layout)
        self.add_op(at, aten.clone.default, [ref], [result], kwargs=CONTIGUOUS)
        return result

    def collective(
        self, at: int, target: Any, args: Sequence[Any], outputs: Sequence[Ref], written: Sequence[int] = ()
    ) -> list[int]:
        """The names of what it writes in place or else of its first output, once it has ended."""
        writes = tuple((name, self.add(self.values[name])) for name in written)
        start = self.add_op(at, target, [self.channel, *args], outputs, writes=writes)
        wait, results = self.arrival(start, [new for _, new in writes] or [outputs[0].value])
        self.emit(wait, at)
        return results

    def settle(self, names: Iterable[int]) -> None:
        """Combine the terms of those that are partial. Each reduction starts as soon as its terms are ready."""
        groups: defaultdict[tuple[Partial, torch.dtype], list[int]] = defaultdict(list)
        for name in dict.fromkeys(names):
            if type(state := self.state(name)) is Partial:
                groups[state, self.values[name].dtype].append(name)
        for (partial, _), group in groups.items():
            self.reduce(group, partial, max(map(self.last_touch, group)))

    def reduce(self, names: Sequence[int], partial: Partial, at: int) -> None:
        rows = [self.flat(self.local(name)) for name in names]
        numel = sum(ref.layout.numel for ref in rows) * (1 if partial in (SUM, MEAN) else self.channel.size)
        in_place = len(rows) == 1 and partial in (SUM, MEAN)
        bucket = [] if in_place else [self.temporary(row(rows[0].layout.dtype, numel), "bucket")]
        results = self.collective(at, all_reduce, [partial, rows], bucket, [ref.value for ref in rows])
        self.homes.update((name, Home(result, None)) for name, result in zip(names, results, strict=True))

    def check_for_infinities(self, op: Op, grad: Ref) -> bool:
        """A GradScaler's check of one piece of a gradient. The flag is set if any process sets it."""
        _, flag, *scale = op.refs
        if self.state(flag.value) not in (None, MAX) or self.values[flag.value].lent:
            return False
        self.homes[flag.value] = Home(self.local(flag.value), MAX)
        refs = grad, Ref(self.local(flag.value), flag.layout), *(Ref(self.whole(s.value), s.layout) for s in scale)
        self.emit_divided(op, refs, [None] * len(op.outputs))
        return True
