"""The expert axis for grouped products. Each process has a stretch of every stack, and rows go to it and back.

Routing is known only when the step runs, so a process has room for all of its group's rows. A stretch is a shard with
its edges between experts, so all else that touches a stack follows the rules of the shard axis.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from partitioner.passes.ir.graph import Graph, Op, Phase, Ref
from partitioner.passes.ir.grouped import Grouped, Stack, parts_of, transposed
from partitioner.passes.ir.op_info import ACCUMULATE, aten
from partitioner.passes.parallel.replicas import ReplicaPass
from partitioner.passes.parallel.rewriting import Home
from partitioner.passes.parallel.states import Bounds, State, covers, row
from partitioner.passes.tiling.experts import own_call
from partitioner.runtime.spec.arguments import ShapeOf
from partitioner.runtime.spec.mesh import Channel, first_experts
from partitioner.runtime.spec.ops import all_gather, from_owners, mark, mark_expert, own_ends, to_owners
from partitioner.runtime.spec.tensor_layout import TensorLayout

_SUMS = (ACCUMULATE, aten.add.Tensor, aten.clone.default)


def _bounds(group: Grouped, processes: int) -> Iterator[Bounds]:
    """Of each stack."""
    firsts = first_experts(group.experts, processes)
    for stack, before in zip(group.stacks, itertools.accumulate([0, *(s.experts for s in group.stacks)]), strict=False):
        each = stack.view.numel // stack.experts
        yield Bounds(tuple(each * min(max(first - before, 0), stack.experts) for first in firsts))


def _divides(graph: Graph, group: Grouped, processes: int) -> bool:
    def in_order(stack: Stack) -> bool:
        outermost = stack.experts == 1 or stack.view.stride[0] * stack.experts == stack.view.numel
        return outermost and covers(stack.ref, graph.values[stack.ref.value].nbytes)

    apart = len({stack.ref.value for stack in group.stacks}) == len(group.stacks)
    return apart and group.experts >= processes and all(map(in_order, group.stacks))


def find_stacks(graph: Graph, weights: Collection[int], processes: int) -> dict[int, Bounds]:
    """How to divide those of the weights that grouped products take."""
    found: dict[int, Bounds] = {}
    for op in graph.ops:
        if op.phase is Phase.FORWARD and (group := parts_of(op)) and not group.gradients:
            names = [graph.storage[stack.ref.value] for stack in group.stacks]
            if all(name in weights for name in names) and _divides(graph, group, processes):
                found = dict(zip(names, _bounds(group, processes), strict=True)) | found
    return found


def exchanged_bytes(group: Grouped) -> int:
    """Of one process's rows on their way to a product, and back. A gradient shares one operand with its product."""
    widths = group.stacks[0].view.shape[1:]
    return group.rows * (min(widths) if group.gradients else sum(widths)) * group.factors[0].layout.dtype.itemsize


class StackPass(ReplicaPass):
    """Runs each grouped op on this process's experts, for the rows of the whole group."""

    def __init__(self, graph: Graph, channel: Channel, given: Mapping[int, State], totals: Mapping[int, int]) -> None:
        """`totals` has the rows of the whole group, by the index of each grouped op."""
        super().__init__(graph, channel, given, {}, 0, passes_marks=False)
        self._totals = totals
        self._tables: dict[int, tuple[Ref, Ref]] = {}  # by a value of ends: everyone's, and those of the rows here
        self._arrived: dict[tuple[int, Ref, int, Phase], Ref] = {}
        self._wanted: set[int] = set()  # what is added up into the gradient of a divided stack
        for op in reversed(graph.ops):
            if op.target is mark and op.args[1] and graph.storage[op.args[1].value] in given:
                self._wanted.add(op.args[0].value)
            elif op.target in _SUMS and not self._wanted.isdisjoint(op.makes):
                self._wanted.update(op.reads)

    def _is_away(self, name: int) -> bool:
        return False

    def divide(self, op: Op) -> bool:
        if op.target is mark:
            return self._mark_stack(op)
        if (group := parts_of(op)) is not None:
            return self._route(op, group)
        if op.phase is Phase.BACKWARD and op.target in _SUMS and op.refs and all(map(self._is_shard, op.refs)):
            return self._elementwise(op, op.refs[0])
        return super().divide(op)

    def _mark_stack(self, op: Op) -> bool:
        (old, _), weight = op.writes[0], op.args[1]
        if weight is None or type(bounds := self.state(weight.value)) is not Bounds:
            return False
        if self.state(old) != bounds:  # it was made whole, from this process's data alone
            self.homes[old] = Home(self._scatter(self.whole(old), bounds, self.now), bounds)
        refs = [self.flat(self.local(ref.value)) for ref in op.refs]
        self.emit_divided(op, refs, [None] * len(op.outputs), target=mark_expert)
        return True

    def _route(self, op: Op, group: Grouped) -> bool:
        rows_apart = group.gradients or all(ref and ref.layout.is_contiguous for ref in op.outputs)
        if not (rows_apart and _divides(self.graph, group, self.channel.size)):
            return False
        names, bounds = [stack.ref.value for stack in group.stacks], list(_bounds(group, self.channel.size))
        if self._wanted.isdisjoint(names) if group.gradients else list(map(self.state, names)) != bounds:
            return False
        if group.gradients:
            for name, own in zip(names, bounds, strict=True):
                self.values[name], self.homes[name] = self.piece_of(self.values[name], own), Home(name, own)
                if not self.values[name].nbytes:
                    self.zeros(self.flat(name))
        table, ends = self._table(group.ends)
        total, stacks = self._totals[op.index], tuple(self._own_stacks(group, bounds))
        local = Grouped((), ends, stacks, filled=1 / self.channel.size)
        if group.gradients:
            left, right = self._for_a_mean([transposed(group.factors[0]), group.factors[1]])
            left, right = (self._to_owners(factor, group.ends, table, total) for factor in (left, right))
            local, results = local._replace(factors=(transposed(left), right)), [stack.ref for stack in stacks]
            self.add_op(self.now, *own_call(local, [ShapeOf(ref.layout) for ref in results]), results)
            return True
        (result,) = filter(None, op.outputs)
        local = local._replace(factors=(self._to_owners(group.factors[0], group.ends, table, total),))
        made = self.temporary(TensorLayout.contiguous(result.layout.dtype, (total, result.layout.shape[1])))
        self.add_op(self.now, *own_call(local, [stack.ref for stack in stacks], made.layout), [made])
        back = Ref(self.add(self.values[result.value]), result.layout)
        (name,) = self.collective(self.now, from_owners, [table, made], [back, self.temporary(made.layout, "routed")])
        self.homes[result.value] = Home(name, None)
        return True

    def _own_stacks(self, group: Grouped, bounds: Sequence[Bounds]) -> Iterator[Stack]:
        for stack, own in zip(group.stacks, bounds, strict=True):
            low, high = own.edges[self.channel.position : self.channel.position + 2]
            if count := (high - low) * stack.experts // stack.view.numel:
                yield Stack(Ref(self.local(stack.ref.value), stack.view.narrow(0, 0, count)))

    def _table(self, ends: Ref) -> tuple[Ref, Ref]:
        if ends.value not in self._tables:
            count, dtype, (_, size, position, _) = ends.layout.numel, ends.layout.dtype, self.channel
            own = self.copy(Ref(self.whole(ends.value), ends.layout), self.now)
            edges, every = tuple(range(0, count * size + 1, count)), self.temporary(row(dtype, count * size))
            (name,) = self.collective(self.now, all_gather, [edges, own], [every])
            table, firsts = Ref(name, TensorLayout.contiguous(dtype, (size, count))), first_experts(count, size)
            here = self.temporary(row(dtype, firsts[position + 1] - firsts[position]))
            self.add_op(self.now, own_ends, [table, position], [here])
            self._tables[ends.value] = table, here
        return self._tables[ends.value]

    def _key(self, rows: Ref, ends: Ref) -> tuple[int, Ref, int, Phase]:
        """Backward sends its rows again, since what has arrived takes the room of the whole group's."""
        op = self.graph.ops[self.now]
        return ends.value, rows, op.stage, op.phase

    def _for_a_mean(self, factors: list[Ref]) -> list[Ref]:
        """An expert's gradient is a sum over the group's data. A factor that no product will want is divided."""
        readers = [self.graph.readers[ref.value] for ref in factors]
        shared = [any(self._multiplies(op, ref) for op in ops) for ref, ops in zip(factors, readers, strict=True)]
        chosen = factors[place := int(shared[0])]
        divided = self.temporary(TensorLayout.contiguous(chosen.layout.dtype, chosen.layout.shape))
        operand = Ref(self.whole(chosen.value), chosen.layout)
        operand = operand if operand.layout.is_contiguous else self.copy(operand, self.now)
        self.add_op(self.now, aten.div.Scalar, [operand, self.channel.size], [divided])
        self.homes[divided.value] = Home(divided.value, None)
        return [divided if position == place else ref for position, ref in enumerate(factors)]

    @staticmethod
    def _multiplies(op: Op, rows: Ref) -> bool:
        return op.phase is Phase.BACKWARD and (group := parts_of(op)) is not None and group.factors == (rows,)

    def _to_owners(self, rows: Ref, ends: Ref, table: Ref, total: int) -> Ref:
        if (key := self._key(rows, ends)) not in self._arrived:
            sent = Ref(self.whole(rows.value), rows.layout)
            sent = sent if sent.layout.is_contiguous else self.copy(sent, self.now)
            layout = TensorLayout.contiguous(rows.layout.dtype, (total, rows.layout.shape[1]))
            buffers = [self.temporary(layout, "routed tokens") for _ in range(2)]
            self._arrived[key] = Ref(self.collective(self.now, to_owners, [table, sent], buffers)[0], layout)
        return self._arrived[key]
