"""Restate experts' products so that no stack of experts need ever be whole on the device."""

from __future__ import annotations

from dataclasses import replace

from partitioner.passes.ir.graph import Graph, Input, Op, Ref
from partitioner.passes.ir.grouped import Grouped, Stack, grouped, transposed
from partitioner.passes.ir.op_info import aten
from partitioner.passes.ir.op_table import Groups
from partitioner.passes.tiling.builder import Builder, restate
from partitioner.passes.tiling.experts import own_call, result_of
from partitioner.runtime.spec.arguments import ShapeOf
from partitioner.runtime.spec.coding import block_for
from partitioner.runtime.spec.ops import decode
from partitioner.runtime.spec.stacks import Coded


def by_expert(graph: Graph) -> Graph:
    return _decode_inside(_gradients_apart(_idle_experts_left_out(graph)))


def _idle_experts_left_out(graph: Graph) -> Graph:
    """A loop over the experts also multiplies those with no rows. That gives zeros, and needs nothing of the stack."""

    def write(builder: Builder, op: Op) -> None:
        empty, result = next(ref for ref in op.refs if not ref.layout.numel), result_of(op)
        assert result is not None
        builder.add(op, aten.new_zeros.default, [empty, list(result.shape)], outputs=op.outputs)

    products = (op for op in graph.ops if op.target is aten.mm.default and not op.done)
    return restate(graph, {op for op in products if not all(ref.layout.numel for ref in op.refs)}, write)


def _gradients_apart(graph: Graph) -> Graph:
    """One op that makes the gradients of both the rows and the stack becomes two, or one if the other is not used."""

    def write(builder: Builder, op: Op) -> None:
        (rows, stack, ends, grad), (of_rows, of_stack) = op.args, op.outputs
        assert of_rows is not None and of_stack is not None
        back = Grouped((grad,), ends, (Stack(Ref(stack.value, stack.layout.permuted((0, 2, 1)))),))
        builder.add(op, *own_call(back, [back.stacks[0].ref], of_rows.layout), outputs=[of_rows])
        if graph.readers[of_stack.value] or of_stack.value in graph.live:
            sums = Grouped((transposed(rows), grad), ends, (Stack(of_stack),))
            builder.add(op, *own_call(sums, [ShapeOf(of_stack.layout)]), outputs=[of_stack])
        else:
            del builder.values[of_stack.value]

    both = (op for op in graph.ops if op.facts.groups is Groups.BOTH_GRADIENTS and not op.done)
    return restate(graph, {op for op in both if all(ref.layout.numel for ref in op.refs)}, write)


def _decode_inside(graph: Graph) -> Graph:
    """A product takes the codes of a quantized stack, and decodes only the experts that have rows, one at a time."""
    replaced: dict[Op, Op | None] = {}

    def decoding(op: Op, stack: Stack) -> Op | None:
        maker = graph.producer.get(name := stack.ref.value)
        if maker is None or maker.target is not decode or (maker.done, maker.stage) != (op.done, op.stage):
            return None
        alone = graph.readers[name] == [op] and name not in graph.live and maker.reads[0] not in graph.overwriter
        return maker if alone and stack.view.dtype == graph.values[name].dtype else None

    for op in graph.ops:
        if (group := grouped(op)) is None or group.gradients:
            continue
        makers = [decoding(op, stack) for stack in group.stacks]
        if folded := list(dict.fromkeys(filter(None, makers))):
            group = group._replace(stacks=tuple(map(_as_codes, group.stacks, makers)))
            target, args = own_call(group, [stack.ref for stack in group.stacks], result_of(op))
            covers = (*(index for maker in folded for index in maker.completes), *op.completes)
            replaced |= dict.fromkeys(folded)
            replaced[op] = replace(op, target=target, args=tuple(args), kwargs={}, covers=covers)
    if not replaced:
        return graph
    gone = {op.fresh[0] for op, new in replaced.items() if new is None}
    values = {name: value for name, value in graph.values.items() if name not in gone}
    return replace(graph, values=values, ops=tuple(new for op in graph.ops if (new := replaced.get(op, op))))


def _as_codes(stack: Stack, decoding: Op | None) -> Stack:
    if decoding is None:
        return stack
    rows, book, like = decoding.args
    coded = Coded(stack.view, block_for(rows.layout, like.layout.numel))
    return Stack(rows, coded, Input(book.position, decoding.index) if type(book) is Input else book)
