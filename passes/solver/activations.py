"""The activation cut: what each block saves for backward, and what it recomputes.

Ops on the sink's side are recomputed, at the cost of their time. A value whose edge from its maker is cut
is saved, at the price of its bytes. Each cut is then crossed with the ways to save: keep, swap, quantize.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from partitioner.passes.constants import FUSED_SHARE, MAX_ACTIVATION_CUTS, MIN_MOVED_BYTES, SHARED_BLOCKS
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Graph, Op, Phase
from partitioner.passes.ir.op_info import CAST
from partitioner.passes.ir.policy import Leave, Policy
from partitioner.passes.solver.blocks import block_starts
from partitioner.passes.solver.fragile import fragile_values, with_sources
from partitioner.passes.solver.mincut import SINK, SOURCE, FlowNetwork
from partitioner.runtime.spec.coding import packed_bytes
from partitioner.runtime.spec.ops import decode
from partitioner.runtime.spec.tensor_layout import rounded


@dataclass(frozen=True, eq=False)
class Block:
    """A stretch of the forward pass, such as a layer, and the stretch of backward that answers it."""

    forward: range  # positions in the graph's ops
    backward: range
    owned: tuple[int, ...]  # the values whose last forward use is here


@dataclass(frozen=True, eq=False)
class Option:
    """One way for a block to get its values to backward, with its costs in time and memory."""

    seconds: float  # beyond the block's own ops
    kept: int  # bytes on the device from this block's forward to its backward
    in_transit: int  # bytes on their way out during the next block's forward, and back during its backward
    positions: np.ndarray  # the block's timeline, with a recomputation at the op that waits for it
    memory: np.ndarray  # what its values take at each of those
    leaves: Mapping[int, Leave]


def _only_fused_readers(graph: Graph, name: int, phase: Phase) -> bool:
    return all(reader.fusible for reader in graph.readers[name] if reader.phase is phase)


def seconds_to_save(graph: Graph, name: int, costs: Costs) -> float:
    """A value that fusion would keep in registers must be written and read again."""
    maker = graph.producer.get(name)
    if costs.hardware.fuses and maker and maker.fusible and _only_fused_readers(graph, name, Phase.FORWARD):
        return 2 * graph.sizes[name] / costs.hardware.memory_bytes_per_second
    return 0.0


def seconds_to_repeat(graph: Graph, op: Op, costs: Costs) -> float:
    if costs.hardware.fuses and op.fusible and all(_only_fused_readers(graph, n, Phase.BACKWARD) for n in op.makes):
        return costs.kernel(op) * (FUSED_SHARE if op.facts.elementwise else 1)
    return costs.device(op)


def activation_network(
    graph: Graph, ops: list[Op], owned: set[int], wanted: set[int], fixed: Callable[[Op], bool], costs: Costs
) -> FlowNetwork:
    """`owned` values are made by `ops` or come into the block. Backward reads the `wanted` ones."""
    network = FlowNetwork()
    overwritten = {old for op in ops for old, _ in op.writes}
    maker = {name: op for op in ops if not fixed(op) for name in op.makes}
    for name in sorted(owned):
        op = maker.get(name)
        tail = ("op", op.index) if op else SOURCE
        if name in overwritten:  # it is gone by backward, so it cannot be saved
            network.tie(tail, name)
        else:
            network.add(tail, name, seconds_to_save(graph, name, costs), graph.sizes[name])
        if name in wanted:
            network.tie(name, SINK)
    for op in ops:
        if not fixed(op):
            assert op.replay is not None
            network.add(SOURCE, ("op", op.index), seconds_to_repeat(graph, op, costs))
            for name in owned.intersection(op.replay.reads):
                network.tie(name, ("op", op.index))
    return network


class Activations:
    """The blocks of a graph that has a backward pass, and a menu for each."""

    def __init__(self, graph: Graph, costs: Costs, may_pack: Callable[[Op], bool]) -> None:
        self.graph, self.costs, self.may_pack = graph, costs, may_pack
        backward = [i for i, op in enumerate(graph.ops) if op.phase is Phase.BACKWARD]
        self.turn, self.end = (backward[0], backward[-1] + 1) if backward else (0, 0)
        self.born = {name: i for i, op in enumerate(graph.ops) for name in op.makes}
        self.uses: defaultdict[int, list[int]] = defaultdict(list)
        for i, op in enumerate(graph.ops):
            for name in op.reads:
                self.uses[name].append(i)
        self.overwritten = {old: i for i, op in enumerate(graph.ops) for old, _ in op.writes}
        self._clock = list(itertools.accumulate(map(costs.device, graph.ops), initial=0.0))
        self.sweeps: dict[Hashable, list[list[int]]] = {}  # the sink's nodes in each cut: equal layers share them
        self.fragile = fragile_values(graph)
        self.shared: dict[int, int] = {}  # value -> the first block that reads it
        self.blocks = self._blocks() if self.turn else []
        self._menus: dict[tuple[int, frozenset[int], frozenset[int]], list[Option]] = {}

    def last_forward_use(self, name: int) -> int:
        return max([self.born[name], *(i for i in self.uses[name] if i < self.turn)])

    def menu(self, number: int, away: frozenset[int], host_ops: frozenset[int]) -> list[Option]:
        """A block's options, keep-everything first. Placement has already decided on `away` and `host_ops`."""
        block = self.blocks[number]
        hosted = host_ops.intersection(self.graph.ops[i].index for i in block.forward)
        key = number, away.intersection(block.owned), hosted
        if key not in self._menus:
            made_on_host = {name for name in block.owned if self.graph.producer[name].index in host_ops}
            owned = set(block.owned) - away - made_on_host
            self._menus[key] = list(_Menu(self, number, owned, hosted).options())
        return self._menus[key]

    def leaves(self, options: Iterable[Option], placed: Policy) -> Policy:
        """A placement, with one option for each block."""
        leaves = defaultdict(tuple, placed.leaves)
        for name, how in (leave for option in options for leave in option.leaves.items()):
            leaves[self.graph.ops[self.last_forward_use(name)].index] += ((name, how),)
        return replace(placed, leaves=dict(leaves))

    def seconds(self, positions: range) -> float:
        return self._clock[positions.stop] - self._clock[positions.start]

    def _blocks(self) -> list[Block]:
        graph = self.graph
        starts = block_starts(graph, graph.ops[: self.turn])
        number = np.searchsorted(starts, np.arange(self.turn), side="right") - 1
        owned: list[list[int]] = [[] for _ in starts]
        for name, born in self.born.items():
            uses = self.uses[name]
            late = uses and (uses[-1] >= self.end or self.overwritten.get(name, -1) >= self.turn)
            if born >= self.turn or late or name in graph.live or graph.values[name].lent:
                continue
            readers = sorted({int(number[i]) for i in uses if i < self.turn})
            if len(readers) >= SHARED_BLOCKS:
                self.shared[name] = readers[0]
            else:
                owned[number[self.last_forward_use(name)]].append(name)
        blocks = []
        end = self.end
        for b, (start, stop) in enumerate(zip(starts, [*starts[1:], self.turn], strict=True)):
            first_use = min((i for name in owned[b] for i in self.uses[name] if i >= self.turn), default=end)
            begin = self.turn if stop == self.turn else min(first_use, end)
            blocks.append(Block(range(start, stop), range(begin, end), tuple(owned[b])))
            end = begin
        return blocks


class _Menu:
    """Works out the options of one block."""

    def __init__(self, parent: Activations, number: int, owned: set[int], hosted: frozenset[int]) -> None:
        self.parent, self.graph, self.costs = parent, parent.graph, parent.costs
        self.number, self.block, self.owned, self.hosted = number, parent.blocks[number], owned, hosted
        self.ops = [self.graph.ops[i] for i in self.block.forward]
        self.wanted = {name for name in owned if any(i >= parent.turn for i in parent.uses[name])}

    def options(self) -> Iterator[Option]:
        network = activation_network(self.graph, self.ops, self.owned, self.wanted, self._fixed, self.costs)
        key, nodes = tuple(network.edges), list(network.nodes)
        if key not in self.parent.sweeps:
            self.parent.sweeps[key] = [
                [network.nodes[n] for n in cut.sink_side] for cut in network.sweep(MAX_ACTIVATION_CUTS)
            ]
        sides = ({nodes[number] for number in side} for side in self.parent.sweeps[key])
        recomputations = [[op for op in self.ops if ("op", op.index) in side] for side in sides]
        for recomputed in [[], *filter(None, recomputations)]:
            yield from self._ways_to_save(recomputed)

    def _fixed(self, op: Op) -> bool:
        """Whether an op cannot be run again, or would then make or need what is another block's to decide."""
        if op.replay is None or op.index in self.hosted or not self.owned.issuperset(op.replay.makes):
            return True
        parent = self.parent
        return any(
            name not in self.owned
            and (
                # An early update overwrites a weight only after its own block's backward.
                (parent.overwritten.get(name, parent.end) < parent.end and not self.graph.values[name].weight)
                or (name in self._owned_elsewhere and name not in parent.shared)
            )
            for name in op.replay.reads
        )

    @cached_property
    def _owned_elsewhere(self) -> set[int]:
        parent = self.parent
        made = {name for op in self.ops for name in op.reads if name in parent.born and name not in self.graph.live}
        return {name for name in made if parent.last_forward_use(name) >= self.block.forward.stop}

    def _ways_to_save(self, recomputed: list[Op]) -> Iterator[Option]:
        sizes, hardware = self.graph.sizes, self.costs.hardware
        positions, forward_lives, backward_lives = self._timeline(recomputed)
        dropped = {name: Leave.DROP for op in recomputed for name in op.makes if name in self.owned}
        saved = sorted(set(backward_lives) - set(dropped), key=lambda name: (-sizes[name], name))
        recompute_seconds = sum(seconds_to_repeat(self.graph, op, self.costs) for op in recomputed)
        recompute_seconds += sum(seconds_to_save(self.graph, name, self.costs) for name in saved)

        def option(moved: list[int], how: Leave, seconds: float, hidden: bool = False) -> Option:
            leaves = dropped | dict.fromkeys(moved, how)
            change = np.zeros(len(positions) + 1, dtype=np.int64)
            kept = 0
            lives = [(*life, sizes[name]) for lives in (forward_lives, backward_lives) for name, life in lives.items()]
            for name in saved:
                idle = forward_lives[name][1], backward_lives[name][0]
                if name not in leaves:
                    lives.append((*idle, sizes[name]))
                    kept += sizes[name]
                elif how is Leave.PACK:
                    value = self.graph.values[name]
                    small = rounded(packed_bytes(value.nbytes // value.dtype.itemsize, value.dtype))
                    lives.append((max(idle[0] - 1, 0), min(idle[1] + 1, len(positions)), small))
                    kept += small
                elif hidden:  # it is still here when forward ends, and back when backward begins
                    lives.append((*idle, sizes[name]))
            for start, stop, size in lives:
                change[start] += size
                change[stop] -= size
            in_transit = sum(sizes[name] for name in moved) if hidden else 0
            seconds += sum(2 * self.costs.interference(sizes[name]) for name in moved if how is Leave.SWAP)
            return Option(recompute_seconds + seconds, kept, in_transit, positions, np.cumsum(change)[:-1], leaves)

        yield option([], Leave.SWAP, 0.0)
        large = [name for name in saved if sizes[name] >= MIN_MOVED_BYTES]
        if not large:
            return
        link = np.cumsum([self.costs.transfer(sizes[name]) for name in large])
        yield option(large, Leave.SWAP, 2 * float(link[-1]) + self._issue_seconds(len(large)))
        if self.number + 1 < len(self.parent.blocks):
            following = self.parent.blocks[self.number + 1]
            covers = self.parent.seconds(following.forward), self.parent.seconds(following.backward)
            for count in {int(np.searchsorted(link, min(covers))), len(large)} - {0}:
                exposed = sum(max(0.0, float(link[count - 1]) - cover) for cover in covers)
                yield option(large[:count], Leave.SWAP, exposed + self._issue_seconds(count), hidden=True)
        masks = [name for name in large if self.graph.values[name].dtype is torch.bool]
        exact = with_sources(self.parent.fragile, recomputed)
        lossy = [name for name in large if name not in exact and self._may_quantize(name)]
        for count in sorted({0, min(2, len(lossy)), len(lossy)}):
            if packing := masks + lossy[:count]:
                traffic = 1.5 * sum(sizes[name] for name in packing) / hardware.memory_bytes_per_second
                yield option(packing, Leave.PACK, 2 * max(traffic, len(packing) * hardware.issue_seconds))

    def _issue_seconds(self, swaps: int) -> float:
        """A swap is two copies and their events. Python's time to issue them hides behind long kernels."""
        issue = self.costs.hardware.issue_seconds
        windows = self.block.forward, self.block.backward
        spare = sum(self.parent.seconds(window) - issue * len(window) for window in windows)
        return max(4 * swaps * issue - spare, swaps * issue / 100)

    def _may_quantize(self, name: int) -> bool:
        op, dtype = self.graph.producer[name], self.graph.values[name].dtype
        sources = [self.graph.producer.get(read) for read in op.reads if op.target is CAST]
        decoded = any(maker and maker.target is decode for maker in (op, *sources))
        weight = decoded or (any(self.graph.values[read].weight for read in op.reads) and op.movable)
        wide = dtype.is_floating_point and dtype.itemsize in (2, 4)
        return wide and not weight and name not in self.parent.fragile and self.parent.may_pack(op)

    def _timeline(self, recomputed: list[Op]) -> tuple[np.ndarray, dict[int, list[int]], dict[int, list[int]]]:
        """The block's steps, and when each value is in use in forward and in backward, as [start, stop)."""
        positions: list[int] = []
        maker = {name: op.replay for op in recomputed for name in op.makes if op.replay}
        forward_lives: dict[int, list[int]] = {}
        backward_lives: dict[int, list[int]] = {}

        def step(position: int, op: Op, lives: dict[int, list[int]], makes: bool) -> None:
            now = len(positions)
            positions.append(position)
            for name in self.owned.intersection(op.reads):
                lives.setdefault(name, [0 if lives is forward_lives else now, 0])[1] = now + 1
            for name in self.owned.intersection(op.makes) if makes else ():
                lives[name] = [now if name in op.fresh else now + 1, now + 1]

        def recompute(position: int, names: set[int]) -> None:
            todo, found = list(names), set()
            while todo:
                op = maker.get(todo.pop())
                if op and op not in found and not any(name in backward_lives for name in op.makes):
                    found.add(op)
                    todo += op.reads
            for op in sorted(found, key=lambda op: self.parent.born[op.makes[0]]):
                step(position, op, backward_lives, makes=True)

        for i in self.block.forward:
            step(i, self.graph.ops[i], forward_lives, makes=True)
        for i in self.block.backward:
            recompute(i, self.owned.intersection(self.graph.ops[i].reads))
            step(i, self.graph.ops[i], backward_lives, makes=False)
        outlasting = {name for name in self.wanted if self.parent.uses[name][-1] >= self.block.backward.stop}
        recompute(self.block.backward.stop - 1, outlasting)
        for name in outlasting:
            backward_lives.setdefault(name, [len(positions), 0])[1] = len(positions)
        return np.array(positions), forward_lives, backward_lives
