"""The saved values that must stay exact, because backward would magnify their error."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from partitioner.passes.ir.graph import Graph, Op
from partitioner.passes.ir.op_table import Fragile


def fragile_values(graph: Graph) -> set[int]:
    found: set[int] = set()
    for op in graph.ops:
        rule = op.facts.fragile
        found.update(op.fresh[1:])  # the statistics of a norm or of attention, and indices
        if rule is Fragile.ALL:  # its results, or its operands, end up in an exponent or a denominator
            found.update(op.reads + op.makes)
        elif rule is Fragile.RESULTS or (rule is Fragile.COPY and not found.isdisjoint(op.reads)):
            found.update(op.makes)
        elif rule is Fragile.DIVISOR:
            found.update(ref.value for ref in op.refs[1:])
        elif rule is Fragile.SCORES:
            # Backward takes the exponential of queries times keys plus the mask, against a saved normaliser.
            found.update(ref.value for ref in (*op.refs[:2], *op.refs[3:]))
    return found


def with_sources(fragile: Collection[int], recomputed: Sequence[Op]) -> set[int]:
    """What `recomputed` makes fragile values from. A norm makes its statistics anew, so the trail ends there."""
    sources: set[int] = set()
    for op in reversed(recomputed):
        if not op.facts.normalizes and any(name in fragile or name in sources for name in op.makes):
            sources.update(op.reads)
    return sources
