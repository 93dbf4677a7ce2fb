"""Restate a large `tril` or `triu` as a comparison of positions, so that a mask which is made by one is a formula."""

from __future__ import annotations

import torch

from partitioner.passes.constants import MIN_SAVED_BYTES
from partitioner.passes.ir.graph import Graph, Op, Ref
from partitioner.passes.ir.op_info import aten
from partitioner.passes.tiling.builder import Builder, restate
from partitioner.runtime.spec.arguments import HERE
from partitioner.runtime.spec.tensor_layout import TensorLayout

# Which positions each zeroes, by their column and their row, and the op that does so.
_TRIANGLES = {
    aten.tril.default: (aten.gt.Tensor, aten.masked_fill.Scalar),
    aten.tril_.default: (aten.gt.Tensor, aten.masked_fill_.Scalar),
    aten.triu.default: (aten.lt.Tensor, aten.masked_fill.Scalar),
    aten.triu_.default: (aten.lt.Tensor, aten.masked_fill_.Scalar),
}


def compare_positions(graph: Graph) -> Graph:
    large = {op for op in graph.ops if op.target in _TRIANGLES and op.refs and not op.done and _is_large(op)}
    return restate(graph, large, _compare)


def _compare(builder: Builder, op: Op) -> None:
    (compare, fill), (rows, columns) = _TRIANGLES[op.target], op.refs[0].layout.shape[-2:]
    across, down = _positions(builder, op, 0, columns), _positions(builder, op, op.argument("diagonal", 0), rows)
    outside = builder.temporary(TensorLayout.contiguous(torch.bool, (rows, columns)), op.module)
    column = Ref(down.value, TensorLayout.contiguous(torch.int64, (rows, 1)))
    builder.add(op, compare, [across, column], outputs=[outside])
    builder.add(op, fill, [op.refs[0], outside, 0], outputs=op.outputs, writes=op.writes)


def _is_large(op: Op) -> bool:
    rows, columns = op.refs[0].layout.shape[-2:]
    return rows * columns >= MIN_SAVED_BYTES


def _positions(builder: Builder, op: Op, first: int, count: int) -> Ref:
    made = builder.temporary(TensorLayout.contiguous(torch.int64, (count,)), op.module)
    builder.add(op, aten.arange.start, [first, first + count], {"dtype": torch.int64, "device": HERE}, [made])
    return made
