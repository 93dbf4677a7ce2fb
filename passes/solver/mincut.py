"""Minimum cuts under a price on memory."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from ortools.graph.python import max_flow

SOURCE, SINK = "source", "sink"
_RESOLUTION = 2.0**50  # the finite capacities are scaled to add up to this
_UNCUTTABLE = 1 << 52


@dataclass(frozen=True)
class Cut:
    """The nodes on the sink's side of a minimum cut, and the time and the memory that its edges add up to."""

    sink_side: frozenset[Hashable]
    seconds: float
    nbytes: int

    def cost(self, price: float) -> float:
        return self.seconds + price * self.nbytes


class FlowNetwork:
    """Cutting an edge, from the source's side to the sink's, costs its seconds plus a price on its bytes."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, int] = {SOURCE: 0, SINK: 1}
        self.edges: list[tuple[int, int, float, int]] = []

    def add(self, tail: Hashable, head: Hashable, seconds: float = 0.0, nbytes: int = 0) -> None:
        ends = (self.nodes.setdefault(node, len(self.nodes)) for node in (tail, head))
        self.edges.append((next(ends), next(ends), seconds, nbytes))

    def tie(self, tail: Hashable, head: Hashable) -> None:
        """If `tail` is on the source's side, so is `head`."""
        self.add(tail, head, math.inf)

    def cut(self, price: float) -> Cut:
        """The cheapest cut at `price` seconds per byte. Of several, the one with the smallest sink side."""
        if not self.edges:
            return Cut(frozenset(), 0.0, 0)
        tails, heads, seconds, nbytes = (np.array(column) for column in zip(*self.edges, strict=True))
        cost = seconds + price * nbytes
        finite = np.isfinite(cost)
        scaled = np.ceil(np.where(finite, cost, 0) * (_RESOLUTION / (cost[finite].sum() or 1.0)))
        solver = max_flow.SimpleMaxFlow()
        # All flow enters through one arc, so that no sum of uncuttable capacities can overflow.
        entry = len(self.nodes)
        solver.add_arc_with_capacity(entry, 0, _UNCUTTABLE * 2)
        solver.add_arc_with_capacity(1, 0, 0)
        capacities = np.where(finite, scaled, _UNCUTTABLE).astype(np.int64)
        solver.add_arcs_with_capacity(tails.astype(np.int32), heads.astype(np.int32), capacities)
        if solver.solve(entry, 1) != solver.OPTIMAL or solver.optimal_flow() >= _UNCUTTABLE:
            raise ValueError("the network has no finite cut")
        on_sink_side = np.zeros(entry + 1, dtype=bool)
        on_sink_side[solver.get_sink_side_min_cut()] = True
        crossing = ~on_sink_side[tails] & on_sink_side[heads]
        sink_side = frozenset(node for node, index in self.nodes.items() if index > 1 and on_sink_side[index])
        return Cut(sink_side, float(seconds[crossing].sum()), int(nbytes[crossing].sum()))

    def sweep(self, limit: int) -> list[Cut]:
        """The best cut at every price, from most bytes to fewest, up to `limit` of them.

        Two cuts cost the same at one price. Any cut that lies between them is cheaper than both there.
        """
        dearest = sum(seconds for _, _, seconds, _ in self.edges if seconds < math.inf) + 1e-9
        cuts = {cut.nbytes: cut for cut in (self.cut(dearest), self.cut(0.0))}
        gaps = deque([(cuts[max(cuts)], cuts[min(cuts)])] if len(cuts) > 1 else [])
        while gaps and len(cuts) < limit:
            roomy, tight = gaps.popleft()
            price = max(0.0, tight.seconds - roomy.seconds) / (roomy.nbytes - tight.nbytes)
            middle = self.cut(price)
            if tight.nbytes < middle.nbytes < roomy.nbytes and middle.cost(price) < roomy.cost(price) * (1 - 1e-9):
                cuts[middle.nbytes] = middle
                gaps += [(roomy, middle), (middle, tight)]
        return [cuts[nbytes] for nbytes in sorted(cuts, reverse=True)]
