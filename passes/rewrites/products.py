"""A product that is written into a small tensor becomes a product and a copy, which can run in tiles.

Hand-written chunked losses do that with one slice of the vocabulary after another. A slice keeps its whole matrix on
the device, unless the op that reads it is tiled.
"""

from __future__ import annotations

from dataclasses import replace

from partitioner.passes.constants import MIN_SAVED_BYTES
from partitioner.passes.ir.graph import Graph, Op, Ref
from partitioner.passes.ir.op_info import aten
from partitioner.passes.tiling.builder import Builder, restate
from partitioner.runtime.spec.tensor_layout import TensorLayout

_FUNCTIONAL = {
    aten.mm.out: aten.mm.default,
    aten.addmm.out: aten.addmm.default,
    aten.addmm_.default: aten.addmm.default,
}


def out_of_place(graph: Graph) -> Graph:
    return restate(graph, {op for op in graph.ops if op.target in _FUNCTIONAL and _dwarfed(graph, op)}, _with_copy)


def _with_copy(builder: Builder, op: Op) -> None:
    out = op.kwargs.get("out", op.args[0])
    product = builder.temporary(TensorLayout.contiguous(out.layout.dtype, out.layout.shape), op.module)
    builder.ops += [
        replace(op, target=_FUNCTIONAL[op.target], kwargs={}, outputs=(product,), writes=(), covers=()),
        replace(op, target=aten.copy_.default, args=(out, product), kwargs={}),
    ]


def _dwarfed(graph: Graph, op: Op) -> bool:
    if op.kwargs.keys() - {"out"} or len(op.writes) != 1 or any(type(arg) is not Ref for arg in op.args):
        return False
    largest = max(graph.sizes[ref.value] for ref in op.args[-2:])
    return largest >= max(MIN_SAVED_BYTES, 2 * graph.sizes[op.writes[0][0]])
