"""The tensor axis: each op runs on this process's piece of its operands wherever `sharding_rules.py` knows how."""

from __future__ import annotations

from dataclasses import replace

import torch

from partitioner.passes.ir.graph import Op, Phase, Ref, Value
from partitioner.passes.ir.op_info import ACCUMULATE, CAST, LOOKUP, LOOKUP_BACKWARD, NLL, aten
from partitioner.passes.parallel import sharding_rules
from partitioner.passes.parallel.rewriting import Home, Rewriter, checks_one_gradient, with_refs
from partitioner.passes.parallel.sharding_rules import Division, Sharding, cut_of, local_layout
from partitioner.passes.parallel.states import State, covers, row
from partitioner.runtime.spec import ops
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.mesh import SUM, Partial
from partitioner.runtime.spec.ops import all_gather, gradient_of_rows, lookup_rows, mark
from partitioner.runtime.spec.tensor_layout import TensorLayout


def own_elements(value: Value, chunk: int, count: int, position: int) -> TensorLayout:
    turns = value.nbytes // value.dtype.itemsize // (chunk * count)
    return TensorLayout(value.dtype, (turns, chunk), (chunk * count, 1), position * chunk)


class TensorPass(Rewriter):
    """Follows each split through the ops, and joins or sums it where it cannot go on."""

    def piece_of(self, value: Value, state: State) -> Value:
        return replace(value, nbytes=value.nbytes // self.channel.size) if type(state) is int else value

    def own_view(self, name: int, state: State) -> Ref:
        return Ref(name, own_elements(self.values[name], state, self.channel.size, self.channel.position))

    def join(self, name: int, at: int) -> int:
        value, chunk, count = self.graph.values[name], self.state(name), self.channel.size
        own = self.flat(self.local(name))
        gathered, numel = self._gather(own, at, value), own.layout.numel
        if numel == chunk:
            return gathered
        turns = TensorLayout(value.dtype, (numel // chunk, count, chunk), (chunk, numel, 1))
        return self.copy(Ref(gathered, turns), at, value).value

    def _gather(self, own: Ref, at: int, like: Value | None = None) -> int:
        numel, count = own.layout.numel, self.channel.size
        layout = row(own.layout.dtype, numel * count)
        result = self.temporary(layout) if like is None else Ref(self.add(like), layout)
        return self.collective(at, all_gather, [tuple(range(0, numel * count + 1, numel)), own], [result])[0]

    def divide(self, op: Op) -> bool:
        if self._stays_partial(op):
            refs = [Ref(self.local(ref.value), ref.layout) for ref in op.refs]
            self.emit_divided(op, refs, [ref and (ref.layout, SUM) for ref in op.outputs])
            return True
        if checks_one_gradient(op) and (cut := self._cut(op.refs[0])):
            return self.check_for_infinities(op, self._operand(op.refs[0], cut))
        self.settle(op.reads)
        if op.target is LOOKUP_BACKWARD:
            return self._table_gradient(op)
        if op.facts.update and any(ref.layout.dtype is torch.uint8 for ref in op.refs) and self._cut(op.refs[0]):
            raise UnsupportedError(
                f"{op.source} steps an 8-bit optimizer, whose blocks the tensor axis would part. Use its 32-bit "
                'twin with keep={"state8"}, which codes each process\'s piece.'
            )
        # A weight stays as it was placed, so it has the last word on its gradient and its update.
        leaders = [1] if op.target is mark else [i for i, ref in enumerate(op.refs) if self._writes_weight(op, ref)]
        for position in leaders or range(len(op.refs)):
            cut = self._cut(op.refs[position])
            division = cut and sharding_rules.divide(op, position, cut, self.channel.size)
            if division and self._can_write(op, division):
                self._emit(op, division)
                return True
        return False

    def _writes_weight(self, op: Op, ref: Ref) -> bool:
        return self.graph.values[ref.value].weight and any(old == ref.value for old, _ in op.writes)

    def _stays_partial(self, op: Op) -> bool:
        """A sum of partial sums is reduced once."""
        adds = op.target in (aten.add.Tensor, ACCUMULATE) and len(op.reads) == 2
        linear = adds or (op.target is CAST and op.phase is Phase.BACKWARD and len(op.reads) == 1)
        return linear and all(
            self.state(ref.value) == SUM and covers(ref, self.values[ref.value].nbytes) for ref in op.refs
        )

    def _cut(self, ref: Ref) -> Sharding | None:
        chunk = self.state(ref.value)
        if type(chunk) is not int or ref.layout.dtype.itemsize != self.values[ref.value].dtype.itemsize:
            return None
        return cut_of(ref.layout, chunk, self.channel.size)

    def _can_write(self, op: Op, division: Division) -> bool:
        written = {old for old, _ in op.writes}
        return all(
            cut is not None and (cut == self._cut(ref) or (covers(ref, value.nbytes) and not value.lent))
            for ref, cut in zip(op.refs, division.operands, strict=True)
            if ref.value in written and (value := self.graph.values[ref.value])
        )

    def _operand(self, ref: Ref, cut: Sharding | None) -> Ref:
        count, layout = self.channel.size, ref.layout
        if cut is None:
            return Ref(self.whole(ref.value), layout)
        if cut == self._cut(ref):
            return Ref(self.local(ref.value), local_layout(layout, cut, count))
        (dim, block), whole = cut, self.whole(ref.value)
        own = layout.narrow(dim, self.channel.position * block, (self.channel.position + 1) * block)
        turns = layout.shape[dim] // (block * count)
        if turns == 1:
            return Ref(whole, own)
        shape = (*own.shape[:dim], turns, *own.shape[dim:])
        stride = (*own.stride[:dim], block * count * own.stride[dim], *own.stride[dim:])
        copy = self.copy(Ref(whole, own._replace(shape=shape, stride=stride)), self.now)
        return Ref(copy.value, TensorLayout.contiguous(own.dtype, (*shape[:dim], turns * block, *shape[dim + 2 :])))

    def _output(self, layout: TensorLayout, how: Sharding | Partial | None) -> tuple[TensorLayout, State]:
        return (
            (local_layout(layout, how, self.channel.size), how.chunk(layout))
            if type(how) is Sharding
            else (layout, how)
        )

    def _emit(self, op: Op, division: Division) -> None:
        count, position = self.channel.size, self.channel.position
        written = {old for old, _ in op.writes}
        for ref, cut in zip(op.refs, division.operands, strict=True):
            if cut is not None and ref.value in written and cut != self._cut(ref):
                self.take_piece(ref.value, cut.chunk(ref.layout))
        refs = list(map(self._operand, op.refs, division.operands))
        outputs = [ref and self._output(ref.layout, how) for ref, how in zip(op.outputs, division.outputs, strict=True)]
        first = next(cut for cut in division.operands if cut)
        args, start = with_refs(op, refs).args, position * first.block
        if op.target in (aten.addmm.default, aten.baddbmm.default) and division.outputs[0] == SUM:
            kwargs = {**op.kwargs, "beta": 0} if position else op.kwargs  # one process adds the bias
            self.emit_divided(op, refs, outputs, kwargs=kwargs)
        elif op.target is LOOKUP:
            args = *refs, start, first.block * count
            self.emit_divided(op, refs, outputs, target=lookup_rows, args=args, kwargs={})
        elif op.target is NLL:
            assert outputs[1] is not None
            outputs[1] = outputs[1][0], None
            args = *args, start, first.block * count
            self.emit_divided(op, refs, outputs, target=ops.split_nll, args=args)
        elif op.target is sharding_rules.NLL_BACKWARD:
            self.emit_divided(op, refs, outputs, target=ops.split_nll_backward, args=(*args, start))
        elif op.target in (sharding_rules.LOG_SOFTMAX, sharding_rules.LOG_SOFTMAX_BACKWARD):
            self._log_softmax(op, refs, outputs, first.dim)
        elif op.target in (sharding_rules.SLICE_BACKWARD, sharding_rules.SELECT_BACKWARD):
            assert outputs[0] is not None
            args = args[0], list(outputs[0][0].shape), *args[2:]
            if op.target is sharding_rules.SLICE_BACKWARD and args[2] % len(args[1]) == first.dim:
                low = slice(*args[3:6]).indices(op.args[1][first.dim])[0] // count
                args = *args[:3], low, low + refs[0].layout.shape[first.dim], 1
            self.emit_divided(op, refs, outputs, args=args)
        else:
            self.emit_divided(op, refs, outputs)

    def _log_softmax(self, op: Op, refs: list[Ref], outputs: list[tuple[TensorLayout, State] | None], dim: int) -> None:
        """Over split classes, only one number for each row crosses."""
        source = refs[0].layout
        if op.args[len(refs)] % len(source.shape) != dim:
            return self.emit_divided(op, refs, outputs)
        assert outputs[0] is not None
        shape = (*source.shape[:dim], 1, *source.shape[dim + 1 :])
        wide = torch.promote_types(source.dtype, torch.float32)
        own = self.temporary(TensorLayout.contiguous(wide, shape))
        if op.target is sharding_rules.LOG_SOFTMAX:
            self.add_op(self.now, ops.log_sums, [refs[0], dim], [own])
            sums = Ref(
                self._gather(self.flat(own.value), self.now), TensorLayout.contiguous(wide, (self.channel.size, *shape))
            )
            target, extra = ops.split_log_softmax, sums
        else:
            self.add_op(self.now, aten.sum.dim_IntList, [refs[0], [dim], True], [own], kwargs={"dtype": wide})
            self.homes[own.value] = Home(own.value, Partial("sum"))
            target, extra = ops.split_log_softmax_backward, Ref(self.whole(own.value), own.layout)
        return self.emit_divided(op, refs, outputs, target=target, args=(*refs, extra, outputs[0][0].dtype))

    def _table_gradient(self, op: Op) -> bool:
        """Only this process's rows, if there is a table of this size that is split so."""
        result, count = op.outputs[0], self.channel.size
        assert result is not None
        rows, chunk = result.layout.shape[0] // count, result.layout.numel // count
        tables = (name for name, value in self.graph.values.items() if value.weight and name in self.homes)
        split = any(self.state(n) == chunk and self.graph.values[n].nbytes == result.layout.end_bytes for n in tables)
        if not split or result.layout.shape[0] % count or len(op.refs) != 2 or op.args[4]:
            return False
        refs = [Ref(self.whole(ref.value), ref.layout) for ref in op.refs]
        args = *refs, self.channel.position * rows, rows, op.args[3]
        output = local_layout(result.layout, Sharding(0, rows), count), chunk
        self.emit_divided(op, refs, [output], target=gradient_of_rows, args=args)
        return True
