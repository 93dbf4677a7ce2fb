"""Run attention in tiles, with the kernel that PyTorch chose for it.

A tile has some samples and some heads, which gives the whole op's bits. If one group of heads is still too large, a
tile also has a block of the queries and a block of the keys. Forward then merges its blocks by their log-sum-exp, and
backward sums them. Those running totals are float32, and wait off the device with each tile's part in one run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from partitioner.passes.constants import (
    BLOCK_ROWS,
    GATHER_PRICE,
    MASK_ALIGNMENT,
    MAX_BLOCKS,
    MAX_UNROLLED,
    MIN_TILE_BYTES,
    ON_DEVICE_SHARE,
    TILE_PRICE_BYTES,
)
from partitioner.passes.ir.graph import Op, Ref, Value
from partitioner.passes.ir.op_info import ACCUMULATE, CAST, aten
from partitioner.passes.ir.op_table import Tiles
from partitioner.passes.tiling.builder import Builder
from partitioner.passes.tiling.collector import wide
from partitioner.passes.tiling.frames import Frames, in_trips
from partitioner.passes.tiling.lines import for_result
from partitioner.passes.tiling.masks import MASKS, Mask, Term, mask_of, parts_of
from partitioner.passes.tiling.rules import expanded
from partitioner.runtime.spec.arguments import HERE
from partitioner.runtime.spec.boxes import box_of, compacted, is_gathered
from partitioner.runtime.spec.ops import add_narrow, first_block, merged_lse, next_block
from partitioner.runtime.spec.tensor_layout import TensorLayout

SAMPLE, GROUP, QUERY, KEY = range(4)  # a tile's place. A group is one head of the keys, with its queries' heads.
ALONG = {"query": QUERY, "key": KEY, "value": KEY, "out": QUERY, "logsumexp": QUERY}
ALONG |= dict.fromkeys(("grad_out", "grad_out_"), QUERY)
STATISTICS = 3  # of each row, in `kernels/attention.py`


class Tile(NamedTuple):
    """The most that a tile has of each."""

    samples: int
    groups: int
    queries: int
    keys: int


def why_whole(op: Op) -> str | None:
    """Why an attention op cannot run in tiles. None if it can."""
    if op.random:
        return "its dropout draws inside the kernel, and tiles would draw other numbers than eager"
    if op.argument("grad_input_mask", [False])[-1]:
        return "its mask needs a gradient"
    tensors = [op.argument(name) for name in op.facts.arguments if name in ALONG]
    usual = all(type(ref) is Ref and ref.layout.numel and ref.layout.offset >= 0 for ref in tensors)
    if not usual or len(tensors[0].layout.shape) != 4 or op.argument("return_debug_mask"):
        return "it has unusual operands"
    return None if len({ref.layout.shape[0] for ref in tensors}) == 1 else "its operands' batches differ"


def has_tiles(op: Op) -> bool:
    return op.facts.tiles is Tiles.ATTENTION and why_whole(op) is None


def results_of(op: Op) -> list[Ref | None]:
    """The output and its log-sum-exp, or the three gradients."""
    return [ref if ref and ref.layout.numel else None for ref in op.outputs[: 3 if op.facts.backward else 2]]


def relayout(source: Ref, result: Ref) -> tuple[Any, tuple[Ref], dict[str, Any], tuple[Ref]]:
    """The target, arguments and results of a copy to a dense layout of the same shape."""
    order = sorted(range(len(result.layout.shape)), key=lambda dim: -result.layout.stride[dim])
    source, result = (Ref(ref.value, ref.layout.permuted(order)) for ref in (source, result))
    result = Ref(result.value, TensorLayout.contiguous(result.layout.dtype, result.layout.shape))
    return aten.clone.default, (source,), {"memory_format": torch.contiguous_format}, (result,)


class Attention:
    """One op, forward or backward, with its mask as a value or as a formula."""

    def __init__(self, op: Op, mask: Mask | None) -> None:
        self.op, self.mask, self.causal = op, mask, bool(op.argument("is_causal"))
        (samples, self.heads, queries, _), key = op.argument("query").layout.shape, op.argument("key").layout
        self.whole = Tile(samples, key.shape[1], queries, key.shape[2])
        self.results = results_of(op)
        self.others = [ref for ref in op.outputs if ref is not None and ref not in self.results]

    def least(self, builder: Builder) -> int:
        return min(self.measure(builder, tile)[0] for tile in self._smallest())

    def tile(self, builder: Builder, room: int) -> Tile | None:
        """Whole sequences if any fit, and of those the tile that moves the least. None if none fits."""
        found = []
        for samples, groups in self._batches():
            for queries, keys in self._blocks():
                need, price = self.measure(builder, tile := Tile(samples, groups, queries, keys))
                if need <= room:  # one that fills the room leaves none for the next one's transfers
                    found.append((self.in_blocks(tile), price * (1 + need / room), tile))
                    if need <= room // 2 or not self.in_blocks(tile):
                        break
        return min(found)[2] if found else None

    def in_blocks(self, tile: Tile) -> bool:
        return tile[QUERY:] != self.whole[QUERY:]

    def _batches(self) -> Iterator[tuple[int, int]]:
        yield from ((samples, self.whole.groups) for samples in _halvings(self.whole.samples))
        yield from ((1, groups) for groups in _halvings(self.whole.groups)[1:])

    def _blocks(self) -> list[tuple[int, int]]:
        """Longest first. A causal block must be square, and its kernel knows nothing of another mask's dead rows."""
        queries, keys = self.whole[QUERY:]
        widths = {max(queries, keys): None}
        if not self.causal or (queries == keys and self.mask is None):
            counts = (n << power for power in range(MAX_BLOCKS.bit_length()) for n in (2, 3))
            counts = (count for count in counts if count <= MAX_BLOCKS)
            widths |= dict.fromkeys(-(-max(queries, keys) // (count * BLOCK_ROWS)) * BLOCK_ROWS for count in counts)
        return list(dict.fromkeys((min(queries, width), min(keys, width)) for width in widths))

    def _smallest(self) -> list[Tile]:
        """That are worth their launches."""
        row = self.op.argument("query").layout
        row_bytes = self.heads // self.whole.groups * row.shape[3] * row.dtype.itemsize * 2 * len(self.results)
        blocks = [block for block in self._blocks() if block[0] * (row_bytes + block[1]) >= MIN_TILE_BYTES]
        return [Tile(1, 1, *block) for block in (self.whole[QUERY:], *blocks[-1:])]

    def measure(self, builder: Builder, tile: Tile) -> tuple[int, float]:
        """The room that such tiles need, and a price for all of them in bytes that cross the link."""
        writer, price = _Writer(self, builder.trial(), tile), float(TILE_PRICE_BYTES)
        place = np.zeros((1, 4), np.int64)
        for first in (True, False)[: 1 + self.in_blocks(tile)]:
            begun = len(writer.builder.ops)
            with writer.frames.frame(measure=True):
                writer.run(place, tile, (first, first), self.causal and first)
        opening, *ops, _ = writer.builder.ops[begun:]
        for value in (writer.builder.values[window.piece] for window in opening.args[1]):
            price += value.nbytes * (GATHER_PRICE if value.box and is_gathered(value.box) else 1)
        price += sum(map(writer.builder.working_set, ops)) / ON_DEVICE_SHARE
        if self.in_blocks(tile):
            with writer.frames.frame(measure=True):
                writer.finish(place, tile, (QUERY, KEY))
        counts = [-(-whole // part) for whole, part in zip(self.whole, tile, strict=True)]
        computed = 0.5 + 0.5 / counts[KEY] if self.causal else 1
        return writer.frames.need, price * math.prod(counts) * computed

    def write(self, builder: Builder, tile: Tile) -> list[Op]:
        for ref in self.others:  # generators' states and the like, which mean nothing without dropout
            sizes = list(ref.layout.shape), list(ref.layout.stride)
            builder.add(self.op, aten.empty_strided.default, sizes, {"dtype": ref.layout.dtype, "device": HERE}, [ref])
        writer, places = _Writer(self, builder, tile), self._places(tile)
        on_diagonal = places[:, QUERY] == places[:, KEY]
        firsts = [on_diagonal] * 2 if self.causal else [places[:, KEY] == 0, places[:, QUERY] == 0]
        kinds = [~firsts[0], ~firsts[1] & self.op.facts.backward]
        for (later, later_keys), size, trips in self._loops(tile, places, kinds):
            with writer.frames.frame(len(trips)):
                for column in trips.swapaxes(0, 1):
                    writer.run(column, size, (not later, not later_keys), self.causal and not later)
        for along in (QUERY, KEY)[: (1 + self.op.facts.backward) * self.in_blocks(tile)]:
            for _, size, trips in self._loops(tile, places[firsts[along - QUERY]], []):
                with writer.frames.frame(len(trips)):
                    for column in trips.swapaxes(0, 1):
                        writer.finish(column, size, (along,))
        writer.frames.finish(ref.value for ref in self.results if ref)
        return builder.take(self.op.completes)

    def _places(self, tile: Tile) -> np.ndarray:
        """A row for each tile. Those of one pair of blocks follow one another, and share no total."""
        ranges = [np.arange(0, whole, part) for whole, part in zip(self.whole, tile, strict=True)]
        grid = np.stack(np.meshgrid(*ranges, indexing="ij"), -1).transpose(QUERY, KEY, SAMPLE, GROUP, 4).reshape(-1, 4)
        return grid[grid[:, KEY] <= grid[:, QUERY]] if self.causal else grid

    def _loops(
        self, tile: Tile, places: np.ndarray, kinds: Sequence[np.ndarray]
    ) -> Iterator[tuple[list[int], Tile, np.ndarray]]:
        """The tiles that are alike in `kinds` and in size, by trip. Those that begin a total come first."""
        keys = np.column_stack([*kinds, np.minimum(np.subtract(self.whole, places), tile)])
        apart = self.whole.samples // tile.samples * (self.whole.groups // tile.groups)
        unrolled = max(n for n in range(1, MAX_UNROLLED + 1) if not (self.in_blocks(tile) and apart % n))
        for key in np.unique(keys, axis=0):
            alike = places[(keys == key).all(1)]
            for trips in in_trips(len(alike), unrolled):
                for some in [trips] if len(trips) > 1 or not self.in_blocks(tile) else trips.reshape(-1, 1, unrolled):
                    yield key[:-4].tolist(), Tile(*key[-4:].tolist()), alike[some]


def _halvings(count: int) -> list[int]:
    """Divisors, each at most half of the one before."""
    found = [count]
    while found[-1] > 1:
        found.append(next(n for n in range(found[-1] // 2, 0, -1) if not count % n))
    return found


class _Writer:
    """Writes the tiles of one op. A `place` has a row for each trip, and `size` is that tile's own."""

    def __init__(self, attention: Attention, builder: Builder, tile: Tile) -> None:
        self.attention, self.builder, self.tile, self.op = attention, builder, tile, attention.op
        op, parts = self.op, parts_of(attention.mask) if attention.mask else ()
        leaves = [part for part in parts if isinstance(part, Ref)]
        wholes = {op.argument(name).value for name in op.facts.arguments if name in ALONG}
        wholes.update(leaf.value for leaf in leaves if leaf.layout.shape)
        mask = mask_of(op)
        held = {ref.value for ref in op.refs if not (mask and ref.value == mask.value) and ref.value not in wholes}
        held.update(leaf.value for leaf in leaves if not leaf.layout.shape)
        self.frames = Frames(builder, op, (name for name in wholes if not builder.values[name].lent), sorted(held))
        self._totals: dict[int, int] = {}  # by the position of the result

    def run(self, place: np.ndarray, size: Tile, first: tuple[bool, bool], causal: bool) -> None:
        """`first` says whether it begins the totals of its queries, and of its keys."""
        op, attention, in_blocks = self.op, self.attention, self.attention.in_blocks(self.tile)
        mask = attention.mask and self._aligned(self._mask(attention.mask, place, size), size)
        given: dict[str, Any] = {"max_q": size.queries, "max_k": size.keys, "is_causal": causal}
        given |= {"compute_log_sumexp": True} if in_blocks else {}
        given |= dict.fromkeys(MASKS, mask)
        for name in (name for name in op.facts.arguments if name in ALONG):
            given[name] = self._fetch(op.argument(name), self._ranges(op.argument(name), ALONG[name], place, size))
        args = [given.get(name, arg) for name, arg in zip(op.facts.arguments, op.args, strict=False)]
        kwargs = {name: given.get(name, arg) for name, arg in op.kwargs.items()}
        along = (QUERY, KEY, KEY) if op.facts.backward else (QUERY, QUERY)
        outputs = [ref and self.builder.temporary(ref.layout, op.module) for ref in op.outputs[len(along) :]]
        foretold: Any = Op(op.index, op.target, tuple(args), kwargs, ()).evaluate(op.target)
        made = [self._result(position, foretold[position]) for position in range(len(along))]
        self.builder.add(op, op.target, args, kwargs, [*made, *outputs])
        pieces = [
            self._as_stored(piece, compacted(_narrowed(ref.layout, self._ranges(ref, each, place, size))))
            if ref and piece
            else piece
            for ref, piece, each in zip(attention.results, made, along, strict=True)
        ]
        if not in_blocks:
            for ref, piece, each in zip(attention.results, pieces, along, strict=True):
                if ref and piece:
                    self._store(piece, ref, self._ranges(ref, each, place, size))
        elif op.facts.backward:
            for position, piece in enumerate(pieces):
                if piece is not None:
                    self._add(position, along[position], piece, place, first[along[position] - QUERY])
        else:
            self._merge(pieces, mask, place, first[0])

    def finish(self, place: np.ndarray, size: Tile, which: Sequence[int]) -> None:
        """Turn the totals of the tile's queries, or of its keys, into the results."""
        op = self.op
        for position, ref in enumerate(self.attention.results):
            along = KEY if op.facts.backward and position else QUERY
            if ref is None or along not in which:
                continue
            ranges = self._ranges(ref, along, place, size)
            piece = self.builder.temporary(compacted(_narrowed(ref.layout, ranges)), op.module)
            if position and not op.facts.backward:
                total = self._total(position, along, place, _statistics(piece.layout, size.queries))
                target, args, kwargs = merged_lse, [total, list(piece.layout.shape), list(piece.layout.stride)], {}
            else:
                total = self._total(position, along, place, piece.layout._replace(dtype=wide(piece.layout.dtype)))
                target, args, kwargs = CAST, [total], {"dtype": piece.layout.dtype}
            self.builder.add(op, target, args, kwargs, [piece])
            self._store(piece, ref, ranges)

    def _ranges(self, ref: Ref, along: int, place: np.ndarray, size: Tile) -> list[tuple[np.ndarray, int]]:
        """The first index and the count, for each of three dimensions. The last block takes any padding too."""
        shape, whole = ref.layout.shape, self.attention.whole
        heads = shape[1] // whole.groups
        padding = shape[2] - whole[along] if size[along] != self.tile[along] or size[along] == whole[along] else 0
        samples, groups = (place[:, SAMPLE], size.samples), (place[:, GROUP] * heads, size.groups * heads)
        return [samples, groups, (place[:, along], size[along] + padding)]

    def _fetch(self, ref: Ref, ranges: Sequence[tuple[np.ndarray, int]]) -> Ref:
        view = _narrowed(ref.layout, ranges)
        if self.builder.values[ref.value].lent:
            start = _start(ref.layout, ranges) // view.dtype.itemsize - view.offset
            return self.frames.copy(self.op, Ref(ref.value, view), start)
        layout = compacted(view)
        return Ref(self.frames.fetch(ref.value, _start(ref.layout, ranges), layout.end_bytes, box_of(view)), layout)

    def _store(self, piece: Ref, ref: Ref, ranges: Sequence[tuple[np.ndarray, int]]) -> None:
        self.frames.store(piece.value, ref.value, _start(ref.layout, ranges), box_of(_narrowed(ref.layout, ranges)))

    def _result(self, position: int, foretold: torch.Tensor) -> Ref | None:
        """Forward's blocks have statistics even if only the merge wants them."""
        merged = not self.op.facts.backward and self.attention.in_blocks(self.tile)
        wanted = self.attention.results[position] or merged
        return self.builder.temporary(TensorLayout.of(foretold), self.op.module) if wanted else None

    def _as_stored(self, piece: Ref, layout: TensorLayout) -> Ref:
        if piece.layout.same_order(layout):
            return Ref(piece.value, layout)
        stored = self.builder.temporary(layout, self.op.module)
        self.builder.add(self.op, *relayout(piece, stored))
        return stored

    def _slot(self, position: int, along: int, place: np.ndarray, layout: TensorLayout) -> tuple[int, np.ndarray]:
        """The value that holds a result's totals, and where this tile's part of it starts."""
        tile, whole, axes = self.tile, self.attention.whole, (SAMPLE, GROUP, along)
        counts = [-(-whole[axis] // tile[axis]) for axis in axes]
        rows = layout.shape[-1 if position and not self.op.facts.backward else 2]
        nbytes = layout.end_bytes // rows * tile[along]
        if position not in self._totals:
            value = Value(nbytes * math.prod(counts), layout.dtype, self.op.module)
            self._totals[position] = self.builder.name(value, in_loop=False)
        return self._totals[position], nbytes * np.ravel_multi_index([place[:, a] // tile[a] for a in axes], counts)

    def _total(self, position: int, along: int, place: np.ndarray, layout: TensorLayout) -> Ref:
        return Ref(self.frames.fetch(*self._slot(position, along, place, layout), layout.end_bytes), layout)

    def _update(
        self,
        target: Any,
        totals: Sequence[tuple[int, TensorLayout]],
        along: int,
        place: np.ndarray,
        args: list[Any],
        first: bool,
    ) -> None:
        """Run an op that makes some totals if it is the `first`, and else writes them as its first operands."""
        builder, op = self.builder, self.op
        if first:
            made = [builder.temporary(layout, op.module) for _, layout in totals]
            builder.add(op, target, args, {"dtype": made[0].layout.dtype} if target is CAST else {}, made)
            names = [ref.value for ref in made]
        else:
            old = [self._total(position, along, place, layout) for position, layout in totals]
            names = [builder.name(builder.values[ref.value]) for ref in old]
            builder.add(op, target, [*old, *args], writes=zip((ref.value for ref in old), names, strict=True))
        for name, (position, layout) in zip(names, totals, strict=True):
            self.frames.store(name, *self._slot(position, along, place, layout))

    def _add(self, position: int, along: int, piece: Ref, place: np.ndarray, first: bool) -> None:
        layout = piece.layout._replace(dtype=wide(piece.layout.dtype))
        target = CAST if first else ACCUMULATE if layout == piece.layout else add_narrow
        self._update(target, [(position, layout)], along, place, [piece], first)

    def _merge(self, pieces: Sequence[Ref | None], mask: Ref | None, place: np.ndarray, first: bool) -> None:
        out, lse = pieces
        assert out is not None and lse is not None
        totals = [(0, out.layout._replace(dtype=lse.layout.dtype)), (1, _statistics(lse.layout, out.layout.shape[2]))]
        self._update(first_block if first else next_block, totals, QUERY, place, [out, lse, mask], first)

    def _mask(self, mask: Mask, place: np.ndarray, size: Tile) -> Ref:
        """A block of it, with a size of 1 wherever it has one."""
        heads = self.attention.heads // self.attention.whole.groups
        scales, layout = (1, heads, 1, 1), mask.layout
        ranges = [
            (place[:, axis] * scale * (own > 1), size[axis] * scale if own > 1 else 1)
            for axis, (scale, own) in enumerate(zip(scales, layout.shape, strict=False))
        ]
        if not isinstance(mask, Term):
            return self._fetch(mask, ranges) if ranges else mask
        op, made = mask.op, TensorLayout.contiguous(layout.dtype, tuple(count for _, count in ranges))

        def bound(name: str, arg: Any) -> Any:
            if type(arg) in (Term, Ref):
                block = self._mask(arg, place, size)
                return Ref(block.value, expanded(block.layout, made.shape) or made) if block.layout.shape else block
            return for_result(op, name, arg, made)

        args = list(itertools.starmap(bound, zip(op.facts.arguments, mask.args, strict=False)))
        kwargs = {key: torch.contiguous_format if key == "memory_format" else arg for key, arg in op.kwargs.items()}
        result = self.builder.temporary(made, op.module)
        if op.writes:
            self.builder.add(op, op.target, args, kwargs, writes=[(args[0].value, result.value)])
        else:
            self.builder.add(op, op.target, args, kwargs, [result])
        return result

    def _aligned(self, block: Ref, size: Tile) -> Ref:
        """CUDA's kernels want a bias with all four sizes, and with rows that begin on aligned addresses."""
        if "attn_bias" not in self.op.facts.arguments:
            return block
        outer, keys, padding = block.layout.shape[:3], size.keys, -size.keys % MASK_ALIGNMENT
        if self.attention.whole.keys % MASK_ALIGNMENT or block.layout.shape[3] != keys:
            block = Ref(block.value, expanded(block.layout, (*outer, keys)) or block.layout)
            padded = self.builder.temporary(TensorLayout.contiguous(block.layout.dtype, (*outer, keys + padding)), "")
            self.builder.add(self.op, aten.constant_pad_nd.default, [block, [0, padding]], outputs=[padded])
            block = Ref(padded.value, padded.layout.narrow(3, 0, keys))
        heads = self.attention.heads // self.attention.whole.groups * size.groups
        return Ref(block.value, expanded(block.layout, (size.samples, heads, *size[QUERY:])) or block.layout)


def _narrowed(layout: TensorLayout, ranges: Sequence[tuple[np.ndarray, int]]) -> TensorLayout:
    return layout._replace(shape=(*(count for _, count in ranges), *layout.shape[len(ranges) :]))


def _start(layout: TensorLayout, ranges: Sequence[tuple[np.ndarray, int]]) -> np.ndarray:
    steps = (first * step for (first, _), step in zip(ranges, layout.stride, strict=False))
    return np.asarray((layout.offset + sum(steps)) * layout.dtype.itemsize)


def _statistics(lse: TensorLayout, rows: int) -> TensorLayout:
    return TensorLayout.contiguous(lse.dtype, (STATISTICS, *lse.shape[:2], rows))
