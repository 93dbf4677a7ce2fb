"""The placement cut: which ops run, and which weights, gradients and state live, on the device or the CPU.

The source is the device and the sink is the CPU. A storage that lives on one side pays for the link once
in each phase in which an op on the other side touches it. One that lives on the device pays for its bytes.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import networkx as nx
import torch

from partitioner.passes.constants import MAX_PLACEMENT_CUTS, NEGLIGIBLE_BYTES, STREAMED_SHARES
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Graph, Op, Phase
from partitioner.passes.ir.op_info import LOOKUP
from partitioner.passes.ir.policy import Leave, Policy
from partitioner.passes.ir.program import copy_dtype
from partitioner.passes.solver.mincut import SINK, SOURCE, FlowNetwork
from partitioner.runtime.spec.ops import adam, sgd

Side = frozenset[Hashable]  # the nodes on the CPU


@dataclass
class _Visit:
    """The ops that touch one storage in one phase."""

    ops: list[Op] = field(default_factory=list)
    reads_earlier: bool = False  # it needs what the storage held before
    writes: bool = False


class Placement:
    """The flow network of one graph's placement, and the chain of placements that its cuts give."""

    def __init__(self, graph: Graph, costs: Costs) -> None:
        self.graph, self._costs = graph, costs
        self._visits = _visits(graph)
        self.network = FlowNetwork()
        live = {graph.storage[name] for name in graph.live}
        for op in dict.fromkeys(op for by in self._visits.values() for v in by.values() for op in v.ops):
            if op.movable:
                # The CPU keeps a weight's 16-bit copy from one call to the next.
                on_cpu = 0.0 if op.phase is Phase.FORWARD and copy_dtype(graph, op) else costs.cpu(op)
                extra, node = on_cpu - costs.device(op), ("op", op.index)
                self.network.add(SOURCE, node, max(extra, 1e-9))  # the difference is enough; a tie goes to the device
                if extra < 0:
                    self.network.add(node, SINK, -extra)
        for storage, visits in self._visits.items():
            lasting = storage not in graph.producer or storage in live or len(visits) > 1
            self._add_storage(storage, costs.transfer(graph.sizes[storage]), lasting)

    def _add_storage(self, storage: int, crossing: float, lasting: bool) -> None:
        network, visits = self.network, self._visits[storage]
        home, held = ("home", storage), ("held", storage)
        both_passes = Phase.FORWARD in visits and Phase.BACKWARD in visits
        if both_passes:  # a copy can stay from forward to backward, wherever the storage lives
            network.tie(home, held)
        if lasting:
            network.add(held if both_passes else home, SINK, nbytes=self.graph.sizes[storage])
        for phase, visit in visits.items():
            nodes = [("op", op.index) if op.movable else SOURCE for op in visit.ops]
            on_device, on_cpu = ("on device", storage, phase), ("on cpu", storage, phase)
            for node in dict.fromkeys(nodes):
                network.tie(node, on_device)
                if node != SOURCE:
                    network.tie(on_cpu, node)
            if visit.reads_earlier:
                network.add(on_device, held if both_passes and phase is Phase.BACKWARD else home, crossing)
            if visit.writes and lasting:
                network.add(on_device, home, crossing)
            if any(node != SOURCE for node in nodes):
                if lasting:
                    network.add(home, on_cpu, crossing * (visit.reads_earlier + visit.writes))
                else:  # a temporary crosses once, if its ops are not all on one side
                    network.add(on_device, on_cpu, crossing)

    def chain(self) -> list[Side]:
        """Placements from everything on the device to as little as possible, a parameter at a time.

        One price moves all equal layers at once, so the step between two cuts is taken in its independent
        parts. Late layers go first, even where the cut, which knows nothing of time, prefers an early one:
        the next forward can then start while the CPU updates them.
        """
        names = list(self.network.nodes)
        links: nx.Graph[Hashable] = nx.Graph([(names[tail], names[head]) for tail, head, _, _ in self.network.edges])
        parts: list[Side] = []
        moved: Side = frozenset()
        for cut in self.network.sweep(MAX_PLACEMENT_CUTS):
            found = map(frozenset, nx.connected_components(links.subgraph(cut.sink_side - moved)))
            parts += sorted(found, key=self._earliness)
            moved |= cut.sink_side
        updates = {("op", op.index) for op in self.graph.ops if op.facts.update}
        late_first = iter(sorted((part for part in parts if part & updates), key=self._earliness))
        sides: list[Side] = [frozenset()]
        for part in parts:
            sides.append(sides[-1] | (next(late_first) if part & updates else part))
        return sides

    def streamed(self, side: Side) -> Iterator[Side]:
        """Where forward would wait for the CPU: the device takes ever more of its updates, and their state only visits.

        The cut cannot find these, since it adds up times that overlap. The device takes the last ones, so that the
        CPU has been given its own by then.
        """
        costs, ops = self._costs, self.graph.ops
        hosted = [op for op in reversed(ops) if op.target in (adam, sgd) and ("op", op.index) in side]
        seconds = list(itertools.accumulate(map(costs.cpu, hosted), initial=0.0))
        if seconds[-1] > sum(costs.device(op) for op in ops if op.phase is Phase.FORWARD):
            for count in dict.fromkeys(bisect.bisect(seconds, share * seconds[-1]) for share in STREAMED_SHARES):
                yield side - {("op", op.index) for op in hosted[:count]}

    def _earliness(self, part: Side) -> int:
        return -min(map(self.network.nodes.__getitem__, part))

    def policy(self, side: Side) -> Policy:
        graph = self.graph
        hosted = [op for op in graph.ops if ("op", op.index) in side]
        host_ops = frozenset(op.index for op in hosted if op.target is not LOOKUP or self._worth_the_wait(op, hosted))
        homes = {storage for storage in self._visits if ("home", storage) in side}
        leaves: defaultdict[int, list[tuple[int, Leave]]] = defaultdict(list)
        for storage in homes:
            visits = self._visits[storage]
            for phase, visit in visits.items():
                on_device = [op for op in visit.ops if op.index not in host_ops]
                kept = phase is Phase.FORWARD and Phase.BACKWARD in visits and ("held", storage) not in side
                if on_device and not kept:
                    last = on_device[-1]
                    versions = [name for name in last.reads + last.makes if graph.storage[name] == storage]
                    leaves[last.index].append((versions[-1], Leave.SWAP))
        return Policy(
            host_ops=host_ops,
            away=frozenset(name for name, storage in graph.storage.items() if storage in homes),
            leaves={index: tuple(pairs) for index, pairs in leaves.items()},
            copies=_copies(graph, host_ops),
            solved=True,
        )

    def _worth_the_wait(self, lookup: Op, hosted: list[Op]) -> bool:
        """On the CPU a lookup queues behind all of the last step's updates. A fetch waits only for its table's."""
        if lookup.on_few_rows:
            return True
        table, storage = self.graph.storage[lookup.reads[0]], self.graph.storage
        others = (op for op in hosted if op.facts.update and storage[op.reads[0]] != table)
        return sum(map(self._costs.cpu, others)) <= self._costs.transfer(self.graph.sizes[table])


def _visits(graph: Graph) -> dict[int, dict[Phase, _Visit]]:
    """The storages that placement decides on: inputs, gradients, and whatever a movable op touches."""
    first = graph.storage
    chosen = {name for name in graph.values if name not in graph.producer}
    chosen |= {first[name] for op in graph.ops if op.movable for name in op.reads + op.fresh}
    chosen |= {first[name] for name in graph.live - graph.deliver}
    chosen |= {first[name] for op in graph.ops if op.phase is Phase.UPDATE for name in op.reads}
    visits: defaultdict[int, dict[Phase, _Visit]] = defaultdict(dict)
    for op in graph.ops:
        for name in op.reads + op.makes:
            if first[name] in chosen and graph.sizes[name] > NEGLIGIBLE_BYTES:
                visit = visits[first[name]].setdefault(op.phase, _Visit(reads_earlier=name in op.reads))
                visit.writes |= name in op.makes
                if not visit.ops or visit.ops[-1] is not op:
                    visit.ops.append(op)
    return dict(visits)


def _copies(graph: Graph, host_ops: frozenset[int]) -> dict[int, torch.dtype]:
    """The CPU updates whose weights the next forward will cast there too, and the casts of weights that stay."""
    on_host = [op for op in graph.ops if op.index in host_ops]
    cast = {graph.storage[op.reads[0]]: dtype for op in on_host if (dtype := copy_dtype(graph, op))}
    updates = ((op, op.refs[0]) for op in on_host if op.facts.update)
    steady = (op for op in on_host if op.phase is Phase.FORWARD and op.reads and op.reads[0] not in graph.producer)
    kept = {
        op.index: dtype for op in steady if op.reads[0] not in graph.overwriter and (dtype := copy_dtype(graph, op))
    }
    return kept | {
        op.index: cast[graph.storage[name]]
        for op, (name, layout) in updates
        if graph.storage[name] in cast and layout.dense and layout.touched_bytes == graph.values[name].nbytes
    }
