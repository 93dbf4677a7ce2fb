"""Restate the products that could not be cut as they were written."""

from __future__ import annotations

from dataclasses import replace

import torch

from partitioner.passes.constants import MIN_SAVED_BYTES
from partitioner.passes.ir.graph import Graph, Op, Ref
from partitioner.passes.ir.op_info import aten
from partitioner.passes.tiling.builder import Builder, restate
from partitioner.runtime.spec.tensor_layout import TensorLayout

_BATCHED = (aten.bmm.default, aten.baddbmm.default)
_FUNCTIONAL = {
    aten.mm.out: aten.mm.default,
    aten.addmm.out: aten.addmm.default,
    aten.addmm_.default: aten.addmm.default,
}


def factors_apart(graph: Graph) -> Graph:
    """The scores of a fused projection's queries and keys cut one storage along two lines, so the keys are copied."""

    def shares(op: Op) -> bool:
        if op.target not in _BATCHED or op.done or any(type(arg) is not Ref for arg in op.args):
            return False
        left, right = (ref.value for ref in op.args[-2:])
        return left == right and graph.sizes[op.fresh[0]] >= max(MIN_SAVED_BYTES, 2 * graph.sizes[left])

    return restate(graph, set(filter(shares, graph.ops)), _with_own_factor)


def _with_own_factor(builder: Builder, op: Op) -> None:
    *others, right = op.args
    copy = builder.temporary(TensorLayout.contiguous(right.layout.dtype, right.layout.shape), op.module)
    builder.add(op, aten.clone.default, [right], {"memory_format": torch.contiguous_format}, [copy])
    builder.ops.append(replace(op, args=(*others, copy)))


def out_of_place(graph: Graph) -> Graph:
    """A product that is written into a small tensor becomes a product and a copy, which can run in tiles.

    Hand-written chunked losses do that with one slice of the vocabulary after another. A slice keeps its whole matrix
    on the device, unless the op that reads it is tiled.
    """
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
