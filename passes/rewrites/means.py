"""Restate a large mean of everything as a sum, and a reduced pointwise loss as its terms, so that both can be cut."""

from __future__ import annotations

from typing import Any

from partitioner.passes.constants import MIN_SAVED_BYTES
from partitioner.passes.ir.graph import Graph, Op, Ref
from partitioner.passes.ir.op_info import CAST, aten
from partitioner.passes.tiling.builder import Builder, restate
from partitioner.passes.tiling.collector import wide
from partitioner.passes.tiling.lines import LOSS_BACKWARDS, LOSSES, MEAN, TERMS, TOTAL
from partitioner.runtime.spec.tensor_layout import TensorLayout


def as_sums(graph: Graph) -> Graph:
    return restate(graph, {op for op in graph.ops if not op.done and _is_reduced(op)}, _write)


def _is_reduced(op: Op) -> bool:
    if op.target is aten.mean.default:
        reduced = not op.kwargs
    elif op.target in LOSSES or op.target in LOSS_BACKWARDS:
        reduced = op.argument("reduction", MEAN) in ((MEAN, TOTAL) if op.target in LOSSES else (MEAN,))
    else:
        return False
    if not reduced or type(op.args[0]) is not Ref or len({ref.layout.dtype for ref in op.refs}) > 1:
        return False
    terms = max((ref.layout for ref in op.refs), key=lambda layout: layout.numel)
    return terms.dtype.is_floating_point and terms.touched_bytes >= MIN_SAVED_BYTES


def _write(builder: Builder, op: Op) -> None:
    def run(target: Any, layout: TensorLayout, *args: Any, **kwargs: Any) -> Ref:
        return builder.make(op, target, layout, args, kwargs)

    terms = max(op.refs, key=lambda ref: ref.layout.numel)
    dtype, count = terms.layout.dtype, terms.layout.numel
    if op.target in LOSS_BACKWARDS:
        share = run(aten.div.Scalar, TensorLayout.contiguous(dtype, op.args[0].layout.shape), op.args[0], count)
        return builder.add(op, op.target, [share, *_with_reduction(op, TOTAL)[1:]], op.kwargs, op.outputs)
    if op.target in LOSSES:
        layout = terms.layout if terms.layout.dense else TensorLayout.contiguous(dtype, terms.layout.shape)
        terms = run(op.target, layout, *_with_reduction(op, TERMS), **op.kwargs)
    scalar = TensorLayout.contiguous(wide(dtype), ())
    total = run(aten.sum.default, scalar, terms, dtype=scalar.dtype)
    if op.argument("reduction", MEAN) == MEAN:
        total = run(aten.div.Scalar, scalar, total, count)
    builder.add(op, CAST, [total], {"dtype": dtype}, op.outputs)


def _with_reduction(op: Op, reduction: int) -> list[Any]:
    """Any argument before it that was left out is an optional weight."""
    position = op.facts.arguments.index("reduction")
    return [*(*op.args, None, None)[:position], reduction, *op.args[position + 1 :]]
