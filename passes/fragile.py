"""The saved values that must stay exact, because backward would magnify their error."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from partitioner.passes.ir import Graph, Op
from partitioner.passes.ops import names

# Their results, or their operands, end up in an exponent or a denominator.
_STEEP = names(
    "_log_softmax _softmax _safe_softmax logsumexp logcumsumexp exp exp2 expm1 log log2 log10 log1p logit xlogy "
    "rsqrt sqrt reciprocal binary_cross_entropy"
)
_STATISTICS = names("sum mean var std var_mean std_mean norm linalg_vector_norm amax amin max min prod")


def fragile_values(graph: Graph) -> set[int]:
    found: set[int] = set()
    for op in graph.ops:
        name = op.facts.name.removesuffix("_")
        found.update(op.fresh[1:])  # the statistics of a norm or of attention, and indices
        if name in _STEEP:
            found.update(op.reads + op.makes)
        elif name in _STATISTICS or (name in ("_to_copy", "clone") and not found.isdisjoint(op.reads)):
            found.update(op.makes)
        elif name == "div":
            found.update(ref.value for ref in op.refs[1:])
        elif name.startswith("_scaled_dot_product") and "backward" not in name:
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
