"""A GradScaler checks every gradient into one flag. Give each its own, so that it can be checked where it is."""

from __future__ import annotations

from dataclasses import replace

from partitioner.passes.ir.graph import Graph, Op, Ref
from partitioner.passes.ir.op_info import aten
from partitioner.passes.parallel.rewriting import ValueTable, beside, checks_one_gradient, with_refs, zeros_beside
from partitioner.passes.parallel.states import row
from partitioner.runtime.spec.tensor_layout import TensorLayout


def own_flags(graph: Graph) -> Graph:
    values, ops = ValueTable(graph), list[Op]()
    chains: dict[int, tuple[Ref, list[Ref]]] = {}  # by the shared flag's latest version: its first, and the new flags
    for op in graph.ops:
        if not checks_one_gradient(op):
            ops.append(op)
            continue
        shared = op.args[1]
        dtype, after = shared.layout.dtype, dict(op.writes)[shared.value]
        clear, checked, worst = (values.temporary(TensorLayout.contiguous(dtype, ())) for _ in range(3))
        ops.append(zeros_beside(op, clear))
        writes = tuple((clear.value, checked.value) if pair[1] == after else pair for pair in op.writes)
        ops.append(with_refs(op, (clear if ref is shared else ref for ref in op.refs), writes=writes))
        first, flags = chains.pop(shared.value, (shared, []))
        flags.append(checked)
        readers = graph.readers[after]
        if after not in graph.live and len(readers) == 1 and checks_one_gradient(readers[0]):
            chains[after] = first, flags
            continue
        stacked = values.temporary(row(dtype, len(flags)))
        ops.append(beside(op, aten.stack.default, [flags], [stacked]))
        ops.append(beside(op, aten.max.default, [stacked], [worst]))
        ops.append(beside(op, aten.clamp_min_.Tensor, [first, worst], writes=((first.value, after),)))
    return replace(graph, values=values.values, ops=tuple(ops))
