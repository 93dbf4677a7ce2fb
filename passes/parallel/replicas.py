"""The shard and data axes, whose processes see different data.

A marked gradient is averaged when it is due, or else when something first reads it, and the collective goes where
backward last added to it. On the shard axis each process gets only its shard of the mean. The update follows that
shard, so optimizer state is made in shards.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from partitioner.passes.constants import ALONE_SHARE
from partitioner.passes.ir.graph import Graph, Op, Phase, Ref, Value
from partitioner.passes.ir.op_info import ACCUMULATE, CAST, aten
from partitioner.passes.parallel.rewriting import (
    CONTIGUOUS,
    Home,
    LocalGraph,
    Rewriter,
    checks_one_gradient,
    norm_order,
    with_refs,
)
from partitioner.passes.parallel.states import (
    SHARDS_GRADIENT,
    SHARDS_WEIGHT,
    Bounds,
    State,
    Unreduced,
    covers,
    row,
)
from partitioner.runtime.spec.coding import block_of
from partitioner.runtime.spec.mesh import MEAN, SUM, Channel, Partial
from partitioner.runtime.spec.ops import all_gather, mark, mark_expert, reduce_scatter


def without_marks(graph: Graph) -> LocalGraph:
    """For a step that was recorded as a replica's, and has none."""
    names: dict[int, int] = {}
    ops = []
    for op in graph.ops:
        if op.target is mark:
            names.update((new, names.get(old, old)) for old, new in op.writes)
        elif names.keys().isdisjoint(op.reads):
            ops.append(op)
        else:
            refs = (Ref(names.get(ref.value, ref.value), ref.layout) for ref in op.refs)
            ops.append(with_refs(op, refs, writes=tuple((names.get(old, old), new) for old, new in op.writes)))
    homes = {name: Home(names.get(name, name), None) for name in graph.live}
    values = {name: value for name, value in graph.values.items() if name not in names}
    return LocalGraph(Graph(values, tuple(ops), frozenset(names.get(n, n) for n in graph.live), frozenset()), homes)


class ReplicaPass(Rewriter):
    """Averages or scatters the gradients over one axis, and makes each update follow its shard."""

    def __init__(
        self,
        graph: Graph,
        channel: Channel,
        given: Mapping[int, State],
        levels: Mapping[int, int],
        bucket_bytes: int,
        passes_marks: bool,
    ) -> None:
        """`levels` has the weights whose state is sharded. With `passes_marks`, another axis averages afterwards."""
        super().__init__(graph, channel, given)
        self.levels, self.bucket_bytes, self.passes_marks = levels, bucket_bytes, passes_marks
        self._marker = mark_expert if channel.name.startswith("expert") else mark
        self._unreduced = {name: None for name, state in given.items() if type(state) is Unreduced}
        self._due: dict[int, bool] = {}  # and whether the last micro-batch has added to it

    def piece_of(self, value: Value, state: State) -> Value:
        if type(state) is not Bounds:
            return value
        low, high = state.edges[self.channel.position : self.channel.position + 2]
        return replace(value, nbytes=(high - low) * value.dtype.itemsize)

    def own_view(self, name: int, state: State) -> Ref:
        low, high = state.edges[self.channel.position : self.channel.position + 2]
        return Ref(name, row(self.values[name].dtype, high - low, low))

    def join(self, name: int, at: int) -> int:
        whole = self.flat(self.add(self.graph.values[name]))
        return self.collective(at, all_gather, [self.state(name).edges, self.flat(self.local(name))], [whole])[0]

    def whole(self, name: int) -> int:
        if self._is_away(name):
            self.homes[name] = Home(self.join(name, self.last_touch(name)), None)
        return super().whole(name)

    def _is_away(self, name: int) -> bool:
        """Whether it is a weight that stays whole, and is in shards for its update."""
        level = self.levels.get(self.graph.storage.get(name, -1), 0)
        return type(self.state(name)) is Bounds and self.values[name].weight and level < SHARDS_WEIGHT

    def finish(self) -> None:
        super().finish()
        self._average_what_is_due()
        for name in sorted(filter(self._is_away, self.graph.live), key=self.last_touch):
            self.whole(name)

    def divide(self, op: Op) -> bool:
        if op.target is self._marker:
            self._mark(op)
            return True
        if op.target is mark_expert:  # no other replica has that expert
            ((old, new),) = op.writes
            self.homes[new] = self.homes[old]
            return True
        if not self._due.keys().isdisjoint(op.reads):
            self._average_what_is_due()
        if op.target is ACCUMULATE and op.phase is Phase.BACKWARD and len(op.reads) == 2 and self._accumulate(op):
            return True
        checks = checks_one_gradient(op)
        self.settle(op.reads[:1] if checks else op.reads)
        shard = next((ref for ref in op.refs if self._is_shard(ref)), None)
        # Elsewhere than in an update, a whole operand differs from one replica to the next.
        if shard is None or op.random or (op.phase is not Phase.UPDATE and op.target is not CAST):
            return False
        own = self._own(shard, self.state(shard.value))
        if checks:
            return self.check_for_infinities(op, own)
        order, result = norm_order(op), op.outputs[0] if op.outputs else None
        if result is not None and not result.layout.shape and (order or op.target is aten.sum.default):
            self.emit_divided(op, [own], [(result.layout, Partial("norm", order) if order else SUM)])
            return True
        return op.facts.elementwise and self._elementwise(op, shard)

    # Gradients

    def _mark(self, op: Op) -> None:
        (old, new), (_, weight, due) = op.writes[0], op.args
        if type(self.state(old)) is Partial:
            self.settle([old])
        level = self.levels.get(self.graph.storage[weight.value], 0) if weight else 0
        self.homes[new] = Home(self.local(old), self.state(old))
        self._unreduced.pop(old, None)
        self._due.pop(old, None)
        if type(self.state(new)) is Bounds:
            self._pass_mark(new, due, self.now)
        elif self.values[new].nbytes:
            self.homes[new] = Home(self.local(new), Unreduced(level > 0))
            self._unreduced[new] = None
            if due or level >= SHARDS_GRADIENT:
                self._due[new] = due

    def _pass_mark(self, name: int, due: bool, at: int) -> None:
        if self.passes_marks:
            old = self.local(name)
            new = self.add(self.values[old])
            self.add_op(at, self._marker, [self.flat(old), None, due], writes=((old, new),))
            self.homes[name] = Home(new, self.state(name))

    def _accumulate(self, op: Op) -> bool:
        total, addend = op.refs
        if self.state(addend.value) is not None:
            return False
        if type(self.state(total.value)) is Unreduced:
            self.emit_divided(op, [Ref(self.local(ref.value), ref.layout) for ref in op.refs], [None] * len(op.outputs))
            del self._unreduced[total.value]
            self._unreduced[op.writes[0][1]] = None
            return True
        if not self._is_shard(total) or addend.layout[:2] != total.layout[:2]:
            return False
        new = Ref(self.local(addend.value), addend.layout)
        if not (addend.layout.same_order(total.layout) and covers(new, self.values[new.value].nbytes)):
            dims = sorted(range(len(total.layout.shape)), key=lambda dim: -total.layout.stride[dim])
            shape, stride = (tuple(sizes[dim] for dim in dims) for sizes in addend.layout[1:3])
            new = self.copy(Ref(new.value, addend.layout._replace(shape=shape, stride=stride)), self.now)
        bounds = self.state(total.value)
        mean = self._scatter(new.value, bounds, self.now)
        self.emit_divided(op, [self._own(total, bounds), self.flat(mean)], [None] * len(op.outputs))
        return True

    def settle(self, names: Iterable[int]) -> None:
        names = list(names)
        if any(name in self._unreduced for name in names):
            self._due.clear()
            self._average(list(self._unreduced), due=True)
        super().settle(names)

    def _average_what_is_due(self) -> None:
        names, self._due = self._due, {}
        for due in (False, True):
            self._average([name for name in names if names[name] == due], due)

    def _average(self, names: Sequence[int], due: bool) -> None:
        ready = sorted((self.last_touch(name), name) for name in names if self._unreduced.pop(name, False) is None)
        for _, run in itertools.groupby(ready, key=lambda pair: self.graph.ops[pair[0]].stage):
            buckets: dict[torch.dtype, list[tuple[int, int]]] = {}
            for at, name in run:
                value = self.graph.values[name]
                if self.state(name).scatter:
                    bounds = Bounds.even(value.nbytes // value.dtype.itemsize, self.channel.size)
                    self.homes[name] = Home(self._scatter(self.local(name), bounds, at), bounds)
                    self._pass_mark(name, due, at)
                elif value.nbytes * ALONE_SHARE >= self.bucket_bytes:
                    self._reduce_bucket([(at, name)], due)
                else:
                    bucket = buckets.setdefault(value.dtype, [])
                    bucket.append((at, name))
                    if sum(self.graph.values[other].nbytes for _, other in bucket) * 2 >= self.bucket_bytes:
                        self._reduce_bucket(buckets.pop(value.dtype), due)
            for bucket in buckets.values():
                self._reduce_bucket(bucket, due)

    def _reduce_bucket(self, bucket: Sequence[tuple[int, int]], due: bool) -> None:
        at = bucket[-1][0]
        self.reduce([name for _, name in bucket], MEAN, at)
        for _, name in bucket:
            self._pass_mark(name, due, at)

    def _scatter(self, local: int, bounds: Bounds, at: int) -> int:
        own = self.flat(self.add(self.piece_of(self.values[local], bounds)))
        spare = self.temporary(row(own.layout.dtype, own.layout.numel * (self.channel.size - 2)), "terms")
        return self.collective(at, reduce_scatter, [bounds.edges, self.flat(local)], [own, spare])[0]

    # Updates

    def _is_shard(self, ref: Ref) -> bool:
        value = self.graph.values[ref.value]
        same = ref.layout.dtype.itemsize == value.dtype.itemsize and value.dtype is not torch.uint8
        return type(self.state(ref.value)) is Bounds and same and covers(ref, value.nbytes)

    def _own(self, ref: Ref, bounds: Bounds) -> Ref:
        low, high = bounds.edges[self.channel.position : self.channel.position + 2]
        if self.state(ref.value) == bounds:
            return Ref(self.local(ref.value), row(ref.layout.dtype, high - low))
        return Ref(self.whole(ref.value), row(ref.layout.dtype, high - low, ref.layout.offset + low))

    def _elementwise(self, op: Op, shard: Ref) -> bool:
        bounds, written = self.state(shard.value), {old for old, _ in op.writes}
        divided: dict[Ref, Bounds] = {}
        for ref in (*op.refs, *filter(None, op.outputs)):
            layout, value = ref.layout, self.graph.values[ref.value]
            if op.facts.update and layout.dtype is torch.uint8:  # 8-bit state, with a row to a block
                block = block_of(layout)
                if any(edge % block for edge in bounds.edges[:-1]):
                    return False
                divided[ref] = Bounds(tuple(-(-edge // block) * layout.shape[1] for edge in bounds.edges))
            elif layout.same_order(shard.layout) and not (layout.conj or layout.neg):
                divided[ref] = bounds
            elif layout.numel > 1 or ref.value in written:
                return False
            if ref.value in written and (value.lent or not covers(ref, value.nbytes)):
                return False
        for ref in (ref for ref in op.refs if ref.value in written):
            self.take_piece(ref.value, divided[ref])

        def operand(ref: Ref) -> Ref:
            if ref not in divided:  # one number, whose rank decides how dtypes promote
                ones = (1,) * bool(ref.layout.shape)
                return Ref(self.whole(ref.value), ref.layout._replace(shape=ones, stride=ones))
            own = self._own(ref, divided[ref])
            if divided[ref] is bounds:
                return own
            return Ref(own.value, ref.layout.narrow(0, 0, own.layout.numel // ref.layout.shape[1]))

        numel = self._own(shard, bounds).layout.numel
        outputs = [ref and (row(ref.layout.dtype, numel), bounds) for ref in op.outputs]
        fields = {"kwargs": {**op.kwargs, **CONTIGUOUS}} if "memory_format" in op.kwargs else {}
        self.emit_divided(op, list(map(operand, op.refs)), outputs, **fields)
        return True
