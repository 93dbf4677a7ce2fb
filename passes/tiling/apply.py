"""Cut up the steps that do not fit, and find the least room in which a graph can run."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from partitioner.passes.constants import MIN_TILE_BYTES, TILE_SHARE
from partitioner.passes.ir.graph import Graph, Op, Value
from partitioner.passes.ir.program import Choice, Expansion, Program, Step
from partitioner.passes.tiling.builder import COUNTS, Builder
from partitioner.passes.tiling.rules import Axis, axes
from partitioner.passes.tiling.samples import by_samples
from partitioner.passes.tiling.single_op import Tiling, close_windows, open_windows
from partitioner.passes.tiling.stretches import CHUNK_COUNTS

FRAMES = (open_windows, close_windows)


def floor(graph: Graph) -> tuple[int, str]:
    """The least room in which the graph can run, and what needs it."""
    needs = [(sum(graph.sizes[name] for name in graph.deliver), "what the step returns or asks for")]
    needs += [(graph.sizes[name] + graph.sizes[~name], "dequantizing") for name in graph.values if name < 0]
    best = max(needs, key=lambda need: need[0])
    splitter = Splitter(graph.values)
    ops = (op for op in _may_run(graph) if not op.movable and not op.folded)
    for op in sorted(ops, key=graph.working_set, reverse=True):
        if op.inner or graph.working_set(op) > best[0]:
            least = splitter.least(op, splitter.builder)
            if least > best[0]:
                best = least, (op.inner[0] if op.inner else op).describe()
    return best


def _may_run(graph: Graph) -> list[Op]:
    """All but the recipes that nothing calls for here. A write to what one reads may call for any."""
    recipes = [op for op in graph.ops if op.done]
    if any(
        not graph.overwriter[name].done for op in recipes for name in op.reads + op.makes if name in graph.overwriter
    ):
        return list(graph.ops)
    wanted, found = set(graph.needed), []
    for op in reversed(graph.ops):
        if not op.done or not wanted.isdisjoint(op.makes):
            found.append(op)
            wanted.update(op.reads)
    return found[::-1]


class Cuts(NamedTuple):
    """How a program's ops were cut into pieces."""

    pieces: tuple[int, ...]  # of each op that is cut
    tiled: bool


def cuts(graph: Graph, room: int, wish: int) -> Cuts:
    """What `split` would do."""
    splitter = Splitter(graph.values, room)
    large = (op for op in graph.ops if not op.done and (op.inner or 2 * graph.working_set(op) > wish))
    pieces = [ops for op in large if not op.movable and len(ops := splitter.expand(op, wish, [])) > 1]
    return Cuts(tuple(map(len, pieces)), any(op.target is open_windows for ops in pieces for op in ops))


def split(program: Program, room: int, wish: int) -> Program:
    """Pieces are sized for `wish` where they can be, and always fit `room`."""
    splitter = Splitter(program.values, room)
    steps: list[Step] = []
    expansions = []
    for step in program.steps:
        choices: list[Choice] = []
        ops = [step.op] if step.host else splitter.expand(step.op, wish, choices)
        if ops == [step.op]:
            steps.append(step)
            continue
        expansions.append(Expansion(step.op, tuple(choices), tuple(ops)))
        last_use = {name: op for op in ops for name in op.reads + op.makes}
        for op in ops:
            swaps = tuple(name for name in step.swaps if last_use.get(name) is op)
            steps.append(Step(op, op.target in FRAMES, step.again, swaps=swaps))
    return replace(program, values=splitter.builder.values, steps=tuple(steps), expansions=tuple(expansions))


class Splitter:
    """Finds the fewest pieces in which an op fits a room, and writes them out."""

    def __init__(self, values: Mapping[int, Value], most: int = 0) -> None:
        self.builder, self.most = Builder(dict(values)), most
        self._needs: dict[Hashable, int] = {}

    def least(self, op: Op, builder: Builder) -> int:
        if op.inner:
            return min(self._chunks_need(op, count, builder, tiled=True) for count in CHUNK_COUNTS[::3])
        needs = [self._tiles_need(tiling, tiling.most, builder) for tiling in self.tilings(op, builder)]
        return min([builder.working_set(op), *needs])

    def expand(self, op: Op, room: int, choices: list[Choice]) -> list[Op]:
        """The pieces. What was chosen on the way is added to `choices`."""
        if op.inner:
            choices.append(count := self._chunk_count(op, room))
            ops = op.args[1].write(self.builder, count, op.completes)
            return [tile for piece in ops for tile in self.expand(piece, room, choices)]
        found = self._tiling(op, room)
        choices.append(found and (found[0].number, found[1]))
        return [op] if found is None else found[0].write(self.builder, found[1])

    def repeat(self, op: Op, choices: Iterator[Choice]) -> list[Op] | None:
        """Cut an op as one of other sizes was cut. None if those choices mean nothing for it."""
        choice = next(choices, None)
        if bool(op.inner) != isinstance(choice, int):
            return None
        if isinstance(choice, int):
            parts = [self.repeat(piece, choices) for piece in op.args[1].write(self.builder, choice, op.completes)]
            return None if None in parts else [tile for part in parts for tile in part or ()]
        if choice is None:
            return [op]
        number, count = choice
        tiling = next((Tiling(axis, self.builder.values, number) for axis in _axes(op)[number:]), None)
        return tiling.write(self.builder, count) if tiling and tiling.most else None

    def _tiling(self, op: Op, room: int) -> tuple[Tiling, int] | None:
        """With its number of tiles."""
        builder = self.builder
        # Whole updates that fill the room would each wait for their transfers.
        limit = room // 2 if op.facts.update else room
        if builder.working_set(op) <= limit:
            return None
        needs = {tiling: self._tiles_need(tiling, tiling.most, builder) for tiling in self.tilings(op, builder)}
        tiling = min(needs, key=needs.__getitem__, default=None)
        if tiling is None or needs[tiling] >= builder.working_set(op):
            return None
        wish = needs[tiling] + (room - needs[tiling]) // TILE_SHARE
        counts = (count for count in COUNTS if count < tiling.most and self._tiles_need(tiling, count, builder) <= wish)
        return tiling, next(counts, tiling.most)

    def _chunk_count(self, op: Op, room: int) -> int:
        """The fewest chunks with which everything stays on the device, or else the fewest that run at all."""
        builder = self.builder
        *kept, scratch = (builder.values[name].size for name in op.reads + op.fresh)
        for count in CHUNK_COUNTS:
            fits = sum(kept) + scratch * CHUNK_COUNTS[0] // count <= room
            if fits and self._chunks_need(op, count, builder, tiled=False) <= room:
                return count
        limits = ((limit, count) for limit in (room, self.most) for count in CHUNK_COUNTS)
        return next(count for limit, count in limits if self._chunks_need(op, count, builder, tiled=True) <= limit)

    def _chunks_need(self, op: Op, count: int, builder: Builder, tiled: bool) -> int:
        trial = builder.trial()
        need = 0
        for piece in sorted(op.args[1].write(trial, count, ()), key=trial.working_set, reverse=True):
            if trial.working_set(piece) > need:
                need = max(need, self.least(piece, trial) if tiled else trial.working_set(piece))
        return need

    @staticmethod
    def tilings(op: Op, builder: Builder) -> list[Tiling]:
        if builder.working_set(op) < 2 * MIN_TILE_BYTES:
            return []
        tilings = (Tiling(axis, builder.values, number) for number, axis in enumerate(_axes(op)))
        return [tiling for tiling in tilings if tiling.most > 1]

    def _tiles_need(self, tiling: Tiling, count: int, builder: Builder) -> int:
        op = tiling.op
        names = op.reads + op.fresh
        shapes = tuple((names.index(ref.value), ref.layout) for ref in (*op.refs, *filter(None, op.outputs)))
        dims = tuple(getattr(leaf, "dim", None) for leaf in (*tiling.axis.leaves(), *tiling.axis.results))
        key = op.target, count, shapes, dims, tuple(builder.values[name].size for name in names)
        if key not in self._needs:
            trial = builder.trial()
            tiles = (tile for tile in tiling.write(trial, count, sample=True) if tile.target not in FRAMES)
            self._needs[key] = max(map(trial.working_set, tiles))
        return self._needs[key]


def _axes(op: Op) -> list[Axis]:
    return [*axes(op), *by_samples(op)]
