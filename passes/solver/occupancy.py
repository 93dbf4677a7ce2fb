"""Device memory over a whole micro-batch under a placement, before anything is recomputed or evicted.

It gives what `residency.py` would in unlimited room, in a tenth of the time, which the solver needs.
"""

from __future__ import annotations

import numpy as np

from partitioner.passes.ir.graph import Graph, Phase
from partitioner.passes.ir.policy import Policy


def memory(graph: Graph, policy: Policy) -> np.ndarray:
    """Bytes during each op, and at the end."""
    end, sizes = len(graph.ops), graph.sizes
    change = [0] * (end + 2)
    # For each value on the device, its last op so far.
    last = {name: -1 for name in graph.values if name not in graph.producer and name not in policy.away}
    change[0] = sum(sizes[name] for name in last)
    for i, op in enumerate(graph.ops):
        if op.done or (op.movable and op.index in policy.host_ops):
            continue
        change[i] += op.scratch
        change[i + 1] -= op.scratch
        for name in op.reads + op.fresh:
            if name not in last:
                change[i] += sizes[name]
            last[name] = i
        for old, new in op.writes:
            change[i + 1] += sizes[new] - sizes[old]
            last[new] = last.pop(old)
        for name, _ in policy.leaves.get(op.index, ()):
            if last.pop(name, None) is not None:
                change[i + 1] -= sizes[name]
    for name, i in last.items():
        visitor = name in policy.away and name not in graph.deliver and graph.ops[i].phase is not Phase.FORWARD
        if name not in graph.live or visitor:
            change[i + 1] -= sizes[name]
    change[end] += sum(sizes[name] for name in graph.deliver if name not in last)
    return np.cumsum(change)[:-1]
