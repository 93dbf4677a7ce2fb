"""Policies for steps whose activations are large beside the device, as with a long sequence or a large batch.

Their stretches run in windows, so all that a block saves waits off the device. The room that limits it is the host's.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from partitioner.passes.constants import HEADROOM_SHARE, LARGE_OP_SHARE, MIN_MOVED_BYTES, MIN_TILES_UNSOLVED, TILE_SHARE
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Graph, Op, Phase
from partitioner.passes.ir.op_table import Flops
from partitioner.passes.ir.policy import LINEAR, Leave, Policy
from partitioner.passes.solver.activations import Activations, Option
from partitioner.passes.solver.blocks import Blocks, block_starts
from partitioner.passes.solver.variants import PLAIN, Forms
from partitioner.passes.tiling.builder import MAX_PIECES
from partitioner.passes.tiling.gathering import activation_bytes
from partitioner.passes.tiling.lines import lines


def large_ops(graph: Graph, room: int) -> list[Op]:
    """Those that a stretch could take in, and that are worth one."""
    least = room // LARGE_OP_SHARE
    large = (op for op in graph.ops if graph.working_set(op) >= least and activation_bytes(op, graph.values) >= least)
    return [op for op in large if lines(op)]


def count_tiles(graph: Graph, room: int) -> int:
    """About how many pieces its large activations would be cut into, an op at a time.

    If a loss's own operands do not fit, each of its chunks has tiles of them.
    """
    sizes = [graph.working_set(op) for op in large_ops(graph, room)]
    for op in (op for op in graph.ops if op.inner):
        chunks = min(MAX_PIECES, -(-op.args[1].peak_bytes() // max(room, 1)))
        sizes += [2 * size] * chunks if (size := sum(graph.sizes[n] for n in op.reads + op.fresh[:-1])) > room else []
    return sum(TILE_SHARE * size // max(room, 1) for size in sizes if size > room)


def window_share(graph: Graph, room: int, floor: int) -> float:
    """Of the room, that windows and tiles are sized for. Weights that can stay on the device then take no RAM.

    That gains nothing once attention is larger than they are, since smaller tiles of it have float32 totals in RAM.
    """
    given = sum(size for name, size in graph.sizes.items() if name not in graph.producer)
    spare = room - room // HEADROOM_SHARE - given
    attention = max((graph.working_set(op) for op in graph.ops if op.facts.flops is Flops.ATTENTION), default=0)
    return spare / room if spare >= max(floor, room // LARGE_OP_SHARE, 1) and attention < given else 1.0


def unsolved_policy(forms: Forms, room: int) -> Policy:
    """For ops whose micro-batch is not known yet. Saving everything would take a long one's RAM many times over.

    It keeps what passes from each block to the next, and what attention makes. Backward computes the rest again.
    """
    level = max(forms.fitting(room), default=PLAIN)
    graph = forms.graphs[level]
    if count_tiles(graph, room) < MIN_TILES_UNSOLVED:
        return LINEAR
    forward = list(itertools.takewhile(lambda op: op.phase is Phase.FORWARD, graph.ops))
    starts = block_starts(graph, forward) if forward else []
    last = {name: i for i, op in enumerate(forward) for name in op.reads + op.makes}
    kept = {name for op in graph.ops if op.inner for name in op.reads}  # a loss in chunks is the block after the last
    leaves: defaultdict[int, tuple[tuple[int, Leave], ...]] = defaultdict(tuple)
    for i, op in enumerate(forward):
        for name in () if op.done or op.movable or op.facts.flops is Flops.ATTENTION else op.makes:
            passed_on = bisect.bisect(starts, last[name]) - bisect.bisect(starts, i) == 1
            if not passed_on and name not in kept and graph.sizes[name] >= MIN_MOVED_BYTES:
                leaves[forward[last[name]].index] += ((name, Leave.DROP),)
    return Policy(leaves=dict(leaves), form=level, windows=True)


def _unpacked(option: Option) -> Option:
    """Packing takes a whole value, which would end a stretch."""
    leaves = {place: how for place, how in option.leaves.items() if how is not Leave.PACK}
    return option._replace(leaves=leaves)


class WindowChoices:
    """What each block saves. A saved byte goes out and comes back, and about one of those two trips is hidden."""

    def __init__(self, graph: Graph, costs: Costs) -> None:
        self._activations = Activations(Blocks(graph), costs, lambda op: False)
        hardware = costs.hardware
        self._on_disk = 2 / hardware.disk_bytes_per_second
        price = 1 / hardware.disk_bytes_per_second if hardware.kind == "cpu" else 1 / hardware.link_bytes_per_second
        self._menus = [[_unpacked(option) for option in menu] for menu in self._activations.menus]
        self._costs = [
            [(saved := sum(option.saved.values()), option.seconds + price * saved) for option in menu]
            for menu in self._menus
        ]

    def policy(self, room: int) -> tuple[Policy, int]:
        """If what is saved beyond `room` goes to the disk. With the bytes that it saves.

        Each block starts with its leanest option, and the change that gains the most for a byte is made until none is
        left. Of equal blocks the last goes first: recomputing takes room too, which backward has more of as it goes on.
        """
        picks = [min(range(len(menu)), key=menu.__getitem__) for menu in self._costs]
        while True:
            saved = sum(menu[pick][0] for menu, pick in zip(self._costs, picks, strict=True))
            changes = [
                change for block, pick in enumerate(picks) for change in self._changes(block, pick, room - saved)
            ]
            if not changes:
                options = [menu[pick] for menu, pick in zip(self._menus, picks, strict=True)]
                return self._activations.policy(Policy(windows=True), options), saved
            _, block, picks[block] = max(changes)

    def _changes(self, block: int, pick: int, spare: int) -> Iterator[tuple[float, int, int]]:
        saved, seconds = self._costs[block][pick]
        for other, (more, less) in enumerate(self._costs[block]):
            gain = seconds - less - self._on_disk * max(0, more - saved - max(0, spare))
            if more > saved and gain > 0:
                yield round(math.log(gain / (more - saved)), 2), block, other
