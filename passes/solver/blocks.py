"""Split the forward pass into blocks, each of which gets its own choice of what to save."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from partitioner.passes.constants import MAX_BLOCK_OPS, MIN_BLOCK_GAIN, NARROWEST_WITHIN_OPS
from partitioner.passes.ir.graph import Graph, Op

_REPEATED = re.compile(r"(.*?(?:^|\.)\d+)(?:\.|$)")  # a path up to its first list index: "layers.3"


def block_starts(graph: Graph, forward: Sequence[Op]) -> list[int]:
    """Positions in `forward`: where a repeated module begins or ends or, failing that, at narrow places."""
    count = len(forward)
    made = np.cumsum([0] + [sum(graph.sizes[name] for name in op.fresh) for op in forward])
    width = _widths(graph, forward)
    owners = [match[1] if (match := _REPEATED.match(op.module)) else op.module.split(".")[0] for op in forward]
    edges = [i for i in range(1, count) if owners[i] != owners[i - 1]]
    starts = _spaced(edges if len(edges) >= 2 else [], 0, count, made, width)
    result = []
    for start, end in zip(starts, [*starts[1:], count], strict=True):
        plain = len(edges) < 2 or end - start > MAX_BLOCK_OPS
        result += _spaced(_narrow_places(width, start, end), start, end, made, width) if plain else [start]
    return result


def _widths(graph: Graph, forward: Sequence[Op]) -> np.ndarray:
    """Before each op, the bytes made earlier that forward has yet to read."""
    born = {name: i for i, op in enumerate(forward) for name in op.makes}
    last = {name: i for i, op in enumerate(forward) for name in op.reads if name in born}
    change = np.zeros(len(forward) + 1, dtype=np.int64)
    for name, end in last.items():
        change[born[name] + 1] += graph.sizes[name]
        change[end + 1] -= graph.sizes[name]
    return np.cumsum(change)


def _narrow_places(width: np.ndarray, start: int, end: int) -> list[int]:
    """Where nothing just ahead, or nothing just behind, is narrower. Skip connections add a slope."""
    return [
        i
        for i in range(start + 1, end - 1)
        if (i + NARROWEST_WITHIN_OPS < end and width[i] <= width[i : i + NARROWEST_WITHIN_OPS].min())
        or (i - NARROWEST_WITHIN_OPS > start and width[i] <= width[i - NARROWEST_WITHIN_OPS : i].min())
    ]


def _spaced(candidates: list[int], start: int, end: int, made: np.ndarray, width: np.ndarray) -> list[int]:
    starts = [start]
    for i in candidates:
        if made[i] - made[starts[-1]] >= MIN_BLOCK_GAIN * width[i] and made[end] > made[i]:
            starts.append(i)
    return starts
