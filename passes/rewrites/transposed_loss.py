"""Restate `cross_entropy(logits.transpose(1, 2), labels)` as the loss over rows that `chunked_loss.py` finds.

Eager lays its values out as (batch, class, position). Here they become (batch, position, class), which only
values that are never whole may do: nothing outside the graph is told.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from partitioner.passes.ir.graph import Graph, Op, Ref, map_refs
from partitioner.passes.ir.op_info import NLL, aten
from partitioner.passes.tiling.rules import as_rows
from partitioner.runtime.spec.tensor_layout import TensorLayout

_DIM_ARGUMENT = {aten._log_softmax.default: 1, aten._log_softmax_backward_data.default: 2}
_NLL_2D, _NLL_2D_BACKWARD = aten.nll_loss2d_forward.default, aten.nll_loss2d_backward.default


class _NotWhole(Exception):
    """A view that does not keep the three dimensions apart."""


def classes_last(graph: Graph, seed: Op) -> tuple[Graph, Op, set[int]]:
    """The graph, the seed in it, and the values that were laid out anew. Nothing changes in any other case."""
    assert seed.outputs[0] is not None
    shape = seed.outputs[0].layout.shape
    if len(shape) != 3 or seed.args[_DIM_ARGUMENT[seed.target]] not in (1, -2):
        return graph, seed, set()
    moved: set[int] = set()
    todo = [seed.fresh[0]]
    while todo:
        maker = graph.producer.get(name := todo.pop())
        made = maker.outputs[0] if maker and maker.fresh == (name,) else None
        if maker and made and name not in moved and made.layout.is_contiguous:
            alike = made.layout.shape in (shape, (*shape[:2], 1, shape[2]))
            if alike and (maker.facts.elementwise or maker.target in (*_DIM_ARGUMENT, _NLL_2D_BACKWARD)):
                moved.add(name)
                todo += [other for op in (maker, *graph.readers[name]) for other in op.reads + op.fresh]
    try:
        restated = {op: _restate(op, moved, shape) for op in graph.ops if moved.intersection(op.reads + op.fresh)}
    except _NotWhole:
        return graph, seed, set()
    return replace(graph, ops=tuple(restated.get(op, op) for op in graph.ops)), restated.get(seed, seed), moved


def _restate(op: Op, moved: set[int], shape: tuple[int, ...]) -> Op:
    batch, classes, length = shape
    steps = {(batch, classes * length): classes * length, (classes, length): 1, (length, 1): classes}

    def relaid(ref: Ref) -> Ref:
        if ref.value not in moved:
            return ref
        dims = list(zip(ref.layout.shape, ref.layout.stride, strict=True))
        if ref.layout.offset or any(size > 1 and (size, step) not in steps for size, step in dims):
            raise _NotWhole
        return Ref(ref.value, ref.layout._replace(stride=tuple(steps.get(dim, 1) for dim in dims)))

    def swapped(ref: Any) -> Ref:
        sizes, strides = ((row[0], row[-1], row[1]) for row in ref.layout[1:3])
        return Ref(ref.value, ref.layout._replace(shape=sizes, stride=strides))

    def rows(ref: Any) -> Ref:
        if (matrix := as_rows(swapped(ref))) is None:
            raise _NotWhole
        return matrix

    def flat(ref: Any) -> Any:
        if type(ref) is not Ref or not ref.layout.shape:
            return ref
        layout: TensorLayout = ref.layout
        if (
            column := as_rows(Ref(ref.value, layout._replace(shape=(*layout.shape, 1), stride=(*layout.stride, 1))))
        ) is None:
            raise _NotWhole
        return Ref(ref.value, layout._replace(shape=(layout.numel,), stride=column.layout.stride[:1]))

    args = [map_refs(relaid, arg) for arg in op.args]
    kwargs = {name: map_refs(relaid, arg) for name, arg in op.kwargs.items()}
    target, outputs = op.target, [ref and relaid(ref) for ref in op.outputs]
    if target in _DIM_ARGUMENT and args[count := _DIM_ARGUMENT[target]] in (1, -2):
        args[: count + 1], outputs = [*map(swapped, args[:count]), 2], [swapped(outputs[0])]
    elif target is aten.sum.dim_IntList and args[1] in ([1], [-2]) and args[0].layout.shape == shape and not args[2:]:
        args = [swapped(args[0]), [2]]
    elif target is _NLL_2D:
        target, args[:2], outputs[0] = NLL, [rows(args[0]), flat(args[1])], flat(outputs[0])
    elif target is _NLL_2D_BACKWARD:
        target, args[:3] = aten.nll_loss_backward.default, [flat(args[0]), rows(args[1]), flat(args[2])]
        outputs = [rows(outputs[0])]
    return replace(op, target=target, args=tuple(args), kwargs=kwargs, outputs=tuple(outputs), covers=op.completes)
