"""Cut up the steps that do not fit, and find the least room in which a graph can run."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from partitioner.passes.constants import MIN_TILE_BYTES, TILE_SHARE
from partitioner.passes.ir.graph import Graph, Op, Phase, Value, map_refs
from partitioner.passes.ir.grouped import grouped
from partitioner.passes.ir.op_table import Tiles
from partitioner.passes.ir.program import IN_LOOPS, ByExpert, Choice, Expansion, Program, Step
from partitioner.passes.tiling.attention import Attention, Tile, has_tiles, why_whole
from partitioner.passes.tiling.builder import COUNTS, Builder
from partitioner.passes.tiling.chunks import CHUNK_COUNTS
from partitioner.passes.tiling.experts import ExpertCutter
from partitioner.passes.tiling.frames import FRAMES, open_windows, terms_of
from partitioner.passes.tiling.gathering import Gathered, gather
from partitioner.passes.tiling.head_major import Twins, with_twins
from partitioner.passes.tiling.lines import lines
from partitioner.passes.tiling.loops import NO_ROOM, RowStretch
from partitioner.passes.tiling.masks import Mask, Term, find_formulas, mask_of, parts_of, with_formulas
from partitioner.passes.tiling.rows import Spreader, alone
from partitioner.passes.tiling.rules import Axis, axes
from partitioner.passes.tiling.samples import by_samples
from partitioner.passes.tiling.single_op import Tiling


def floor(graph: Graph, enough: int = 0) -> tuple[int, str]:
    """The least room in which the graph can run, and what needs it. Or `enough`, if that is more."""
    needs = [(sum(graph.sizes[name] for name in graph.deliver), "what the step returns or asks for")]
    needs += [(graph.sizes[name] + graph.sizes[~name], "dequantizing") for name in graph.values if name < 0]
    best = max([*needs, (enough, "")], key=lambda need: need[0])
    splitter = Splitter(graph.values)
    ops = (op for op in _may_run(graph) if not op.movable and not op.folded)
    for op in sorted(ops, key=graph.working_set, reverse=True):
        if op.inner or graph.working_set(op) > best[0]:
            least = splitter.least(op, splitter.builder, best[0])
            if least > best[0]:
                best = least, _as_cause(op)
    return best


def _as_cause(op: Op) -> str:
    why = why_whole(op) if op.facts.tiles is Tiles.ATTENTION else None
    if op.facts.tiles is Tiles.WHOLE and not (op.inner or lines(op) or _axes(op) or grouped(op)):
        why = "it draws random numbers" if op.random else "there is no rule for cutting it"
    if why is None:
        return (op.inner[0] if op.inner else op).describe()
    return f"{op.describe()}{' in backward' * (op.phase is Phase.BACKWARD)}, which stays whole because {why},"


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


def split(program: Program, room: int, wish: int, windows: bool = False) -> Program:
    """Pieces are sized for `wish` where they can be, and always fit `room`. With `windows`, stretches come first."""
    splitter = Splitter(program.values, room, windows)
    splitter.away = program.away | program.visiting
    program = _masked(program, splitter, wish)
    program = _by_head(program, splitter, wish) if windows else program
    steps: list[Step] = []
    expansions, stretches = [], []
    for item in gather(program, splitter.builder, wish) if windows else program.steps:
        choices: list[Choice] = []
        if isinstance(item, Gathered):
            covers = tuple(index for step in item.steps for index in step.op.completes)
            steps += _as_steps(item.stretch.write(splitter.builder, item.width, covers), item.steps)
            stretches.append(item.steps)
        elif (ops := [item.op] if item.host else splitter.expand(item.op, wish, choices)) == [item.op]:
            steps.append(item)
        else:
            expansions.append(Expansion(item.op, tuple(choices), tuple(ops)))
            # No op reads a stack on the device, so any copy that it has there leaves.
            stacks = ops[0].reads if ByExpert in map(type, choices[:1]) else ()
            steps += _as_steps(ops, [item._replace(swaps=(*item.swaps, *stacks))])
    program = replace(program, expansions=tuple(expansions), stretches=tuple(stretches))
    return replace(program, values=splitter.builder.values, steps=tuple(steps))


def _as_steps(pieces: Sequence[Op], wholes: Sequence[Step]) -> Iterator[Step]:
    last_use = {name: op for op in pieces for name in op.reads + op.makes + terms_of(op).held}
    again, swaps = {step.op.index: step.again for step in wholes}, [name for step in wholes for name in step.swaps]
    for op in pieces:
        own = tuple(name for name in swaps if last_use.get(name) is op)
        yield Step(op, op.target in FRAMES, again.get(op.index, wholes[0].again), swaps=own)


def _masked(program: Program, splitter: Splitter, room: int) -> Program:
    """Tell the splitter which masks it is to make a block at a time."""
    large = {
        s.op
        for s in program.steps
        if has_tiles(s.op) and splitter.builder.working_set(s.op) > (room if splitter.windows else splitter.most)
    }
    found = find_formulas(program.steps, large)
    if formulas := {op: mask for op, mask in found if splitter.attention_tile(Attention(op, mask), room)}:
        program, restated = with_formulas(program, formulas)
        splitter.masks.update(restated)
    return program


def _by_head(program: Program, splitter: Splitter, room: int) -> Program:
    """If any attention is cut by heads, all of it takes twins, so that forward and backward share theirs."""
    builder, masks = splitter.builder, splitter.masks
    ops = dict.fromkeys(step.op for step in program.steps if has_tiles(step.op))
    large = [op for op in ops if op in masks or builder.working_set(op) > room]
    twins, restated, by_heads = Twins(builder), dict[Op, Op](), False
    for op in ops if large else ():
        attention = Attention(new := twins.restated(op), masks.get(op) or mask_of(op))
        copies = [copy for some in twins.copies(op, new) for copy in some]
        tile = splitter.attention_tile(attention, room) if copies else None
        if tile and all(splitter.least(copy, builder, room) <= room for copy in copies):
            restated[op], by_heads = new, by_heads or (op in large and tile.groups < attention.whole.groups)
    if not by_heads:
        return program
    masks.update({new: masks.get(op) for op, new in restated.items()})
    return with_twins(program, twins, restated)


class Splitter:
    """Finds the fewest pieces in which an op fits a room, and writes them out."""

    def __init__(self, values: Mapping[int, Value], most: int = 0, windows: bool = False) -> None:
        """A loop serves only one size, so it is for an op that cannot fit `most` otherwise, or a plan in `windows`."""
        self.builder, self.most, self.windows = Builder(dict(values)), most, windows
        self.masks: dict[Op, Mask | None] = {}  # the attention ops that must run in tiles, each with any formula
        self.away: frozenset[int] = frozenset()  # the inputs that are off the device between their uses
        self._needs: dict[Hashable, int] = {}
        self._tiles: dict[Hashable, Tile | None] = {}

    def least(self, op: Op, builder: Builder, enough: int) -> int:
        """The least room that it needs, or else some room that it fits and that is no more than `enough`."""
        if group := grouped(op):
            return min(builder.working_set(op), ExpertCutter(op, group, builder.values).least)
        if op.inner:
            needs = []
            for count in CHUNK_COUNTS[::3]:
                needs.append(self._chunks_need(op, count, builder, tiled=True, enough=enough))
                if needs[-1] <= enough:
                    break
        else:
            needs = [self._tiles_need(tiling, tiling.most, builder) for tiling in self.tilings(op, builder)]
            needs.append(builder.working_set(op))
        return min(needs) if min(needs) <= enough else min(*needs, self._least_in_loops(op, builder))

    def _least_in_loops(self, op: Op, builder: Builder) -> int:
        key = _likeness(op, builder.values)
        if key not in self._needs:
            needs = [stretch.need(builder, stretch.narrowest) for stretch in _stretches(op, builder, 0)]
            needs += [Attention(op, mask_of(op)).least(builder)] if has_tiles(op) else []
            self._needs[key] = min(needs, default=NO_ROOM)
        return self._needs[key]

    def attention_tile(self, attention: Attention, room: int) -> Tile | None:
        parts = parts_of(attention.mask) if attention.mask else ()
        formula = [(part.op.target, part.layout) if isinstance(part, Term) else part.layout for part in parts]
        if (key := (_likeness(attention.op, self.builder.values), room, *formula)) not in self._tiles:
            self._tiles[key] = attention.tile(self.builder, room)
        return self._tiles[key]

    def _in_loops(self, op: Op, room: int) -> list[Op] | None:
        """For an op that a few tiles cannot bring within the room."""
        if has_tiles(op):
            attention = Attention(op, self.masks.get(op) or mask_of(op))
            tile = self.attention_tile(attention, room)
            return tile and attention.write(self.builder, tile)
        for stretch in _stretches(op, self.builder, room):
            if (width := stretch.width(self.builder, room)) is not None:
                return stretch.write(self.builder, width, op.completes)
        return None

    def expand(self, op: Op, room: int, choices: list[Choice]) -> list[Op]:
        """The pieces. What was chosen on the way is added to `choices`."""
        if group := grouped(op):
            routing = ExpertCutter(op, group, self.builder.values)
            choices.append(choice := routing.choose(room, self.away))
            return routing.write(self.builder, choice) if choice else [op]
        looped = op in self.masks or self._is_too_large(op, room if self.windows else max(room, self.most))
        if looped and (pieces := self._in_loops(op, room) or self._in_loops(op, self.most)):
            choices.append(IN_LOOPS)
            return pieces
        if op.inner:
            choices.append(count := self._chunk_count(op, room))
            ops = op.args[1].write(self.builder, count, op.completes)
            return [tile for piece in ops for tile in self.expand(piece, room, choices)]
        found = self._tiling(op, room)
        choices.append(found and (found[0].number, found[1]))
        return [op] if found is None else found[0].write(self.builder, found[1])

    def repeat(self, op: Op, choices: Iterator[Choice]) -> list[Op] | None:
        """Cut an op as one of other sizes was cut. None if those choices mean nothing for it."""
        choice = next(choices, IN_LOOPS)
        if choice == IN_LOOPS or bool(op.inner) != isinstance(choice, int):
            return None
        if isinstance(choice, int):
            parts = [self.repeat(piece, choices) for piece in op.args[1].write(self.builder, choice, op.completes)]
            return None if None in parts else [tile for part in parts for tile in part or ()]
        if choice is None:
            return [op]
        if isinstance(choice, ByExpert):
            group = grouped(op)
            return group and ExpertCutter(op, group, self.builder.values).write(self.builder, choice)
        number, count = choice
        tiling = next((Tiling(axis, self.builder.values, number) for axis in _axes(op)[number:]), None)
        return tiling.write(self.builder, count) if tiling and tiling.most else None

    def _is_too_large(self, op: Op, room: int) -> bool:
        builder = self.builder
        if op.inner and self.windows:
            return self._resident_chunks(op, room) is None
        if op.inner:
            ways = [(count, tiled) for tiled in (False, True) for count in CHUNK_COUNTS[::3]]
            return all(self._chunks_need(op, count, builder, tiled) > room for count, tiled in ways)
        if builder.working_set(op) <= room:
            return False
        return all(self._tiles_need(tiling, tiling.most, builder) > room for tiling in self.tilings(op, builder))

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

    def _resident_chunks(self, op: Op, room: int) -> int | None:
        """The fewest chunks with which everything stays on the device."""
        *kept, scratch = (self.builder.values[name].size for name in op.reads + op.fresh)
        counts = (count for count in CHUNK_COUNTS if sum(kept) + scratch * CHUNK_COUNTS[0] // count <= room)
        return next((count for count in counts if self._chunks_need(op, count, self.builder, False) <= room), None)

    def _chunk_count(self, op: Op, room: int) -> int:
        """If nothing keeps it all on the device, the fewest chunks that run at all."""
        limits = ((limit, count) for limit in (room, self.most) for count in CHUNK_COUNTS)
        tiled = (count for limit, count in limits if self._chunks_need(op, count, self.builder, tiled=True) <= limit)
        return self._resident_chunks(op, room) or next(tiled)

    def _chunks_need(self, op: Op, count: int, builder: Builder, tiled: bool, enough: int = 0) -> int:
        trial, need = builder.trial(), enough
        for piece in sorted(op.args[1].write(trial, count, ()), key=trial.working_set, reverse=True):
            if trial.working_set(piece) > need:
                need = max(need, self.least(piece, trial, need) if tiled else trial.working_set(piece))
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
            self._needs[key] = tiling.stretch.largest_step(builder, count)
        return self._needs[key]


def _likeness(op: Op, values: Mapping[int, Value]) -> Hashable:
    """Ops that have the same are cut alike."""
    names = op.reads + op.fresh
    shapes = tuple((names.index(ref.value), ref.layout) for ref in (*op.refs, *filter(None, op.outputs)))
    sizes = tuple((values[name].nbytes, values[name].lent, values[name].weight) for name in names)
    others = () if op.inner else [map_refs(lambda _: "", arg) for arg in (*op.args, *op.kwargs.values())]
    return op.target, op.random, op.inner, shapes, sizes, repr(others)


def _stretches(op: Op, builder: Builder, room: int) -> Iterator[RowStretch]:
    """The ways to run an op by itself in windows of rows, with those that move the least first."""
    yield from (found := sorted(_along_lines(op, builder), key=lambda stretch: stretch.most_runs))
    for stretch in sorted(found, key=lambda stretch: stretch.members[0].line.crosswise):
        yield from stretch.with_passing(builder, room)


def _along_lines(op: Op, builder: Builder) -> Iterator[RowStretch]:
    """The ops around a loss may be one stretch."""
    if not op.inner:
        if builder.working_set(op) >= 2 * MIN_TILE_BYTES:
            yield from (RowStretch([member], op.makes) for member in alone(op, builder.values))
        return
    wide = op.args[1].wide
    values = ChainMap({name: Value(layout.end_bytes, layout.dtype) for name, layout in wide.items()}, builder.values)
    name = next(name for inner in op.inner for name in inner.fresh if name in wide)
    rows, columns = wide[name].shape
    members = Spreader(op.inner, values).spread(name, rows, columns * wide[name].dtype.itemsize)
    summed = {ref.value for member in members.values() for ref in member.sums}
    if len(members) == len(op.inner) and all(summed.isdisjoint(inner.reads) for inner in op.inner):
        yield RowStretch([members[inner] for inner in op.inner], op.fresh)


def _axes(op: Op) -> list[Axis]:
    return [*axes(op), *by_samples(op)]
