"""Why a graph has no plan yet, in words for the log."""

from __future__ import annotations

from collections.abc import Iterable

from partitioner.passes.ir.graph import Graph, Op, refs_in


def where(graph: Graph) -> str:
    """The first line of the user's that the graph's ops come from, as the end of a phrase."""
    return next((f" from {op.source}" for op in graph.ops if op.source), "")


def novelty(graph: Graph, earlier: Iterable[Graph]) -> str:
    """How a graph differs from the first of the earlier ones that has the same ops."""
    targets = [op.target for op in graph.ops]
    twin = next((other for other in earlier if [op.target for op in other.ops] == targets), None)
    if twin is None:
        return "its ops are new"
    for now, before in zip(graph.ops, twin.ops, strict=True):
        for shape, old in zip(_shapes(now), _shapes(before), strict=False):
            if shape != old:
                return f"its shapes are new: {shape}, where an earlier plan has {old}"
    return "its ops have other arguments, dtypes or strides than before, or other values are kept after them"


def _shapes(op: Op) -> list[list[int]]:
    return [list(ref.layout.shape) for ref in refs_in([*op.args, *op.outputs])]
