"""Find the output projection and the loss, and replace them by ops that run in chunks of rows.

A wide value has a column for each class: the logits, their log-probabilities, and the gradients of both.
It need never be whole if every op that makes or reads it treats its rows apart, and nobody keeps it.
An outlet is such an op whose own result is kept: the loss of each row, or a gradient of the projection.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from partitioner.passes.constants import MIN_LOGITS_BYTES
from partitioner.passes.ir.graph import Graph, Op, Phase, Ref, map_refs
from partitioner.passes.ir.op_info import NLL, aten
from partitioner.passes.ir.op_table import Tiles
from partitioner.passes.rewrites.transposed_loss import classes_last
from partitioner.passes.tiling.builder import Builder
from partitioner.passes.tiling.chunks import CHUNK_COUNTS, Chunks, in_chunks
from partitioner.passes.tiling.rules import Along, Axis, as_rows, axes
from partitioner.passes.tiling.stretches import Pick
from partitioner.runtime.spec.ops import label_weight, reduce_loss
from partitioner.runtime.spec.tensor_layout import TensorLayout, rounded

_SEEDS = (aten._log_softmax.default, aten._log_softmax_backward_data.default)
_NONE, _MEAN = 0, 1  # reductions

Members = list[Axis | Pick]


def chunk_losses(graph: Graph) -> Graph:
    seeds = [op for op in graph.ops if (ref := _scores(op)) and graph.sizes[ref.value] >= MIN_LOGITS_BYTES]
    for seed in seeds:
        if seed in graph.position and not seed.folded:
            restated, seed, moved = classes_last(graph, seed) if seed.target in _SEEDS else (graph, seed, set())
            scores = _scores(seed)
            assert scores is not None
            width = scores.layout.shape[-1]
            region = _Region(_dense_columns(_split_reductions(restated, width), width), scores)
            if (rewritten := region.rewritten()) and region.wide.keys() >= moved:
                graph = rewritten
    return graph


def _scores(op: Op) -> Ref | None:
    """The wide value that an op shows to be part of a loss."""
    if op.target is aten.logsumexp.default and op.refs and op.args[1] in ([-1], [len(op.refs[0].layout.shape) - 1]):
        return op.refs[0] if len(op.refs[0].layout.shape) > 1 else None
    return op.outputs[0] if op.target in _SEEDS else None


def _dense_columns(graph: Graph, width: int) -> Graph:
    """Labels or weights that are a slice, as shifted ones are, cannot be cut by rows until they have been copied."""
    builder, ops = Builder(dict(graph.values)), list[Op]()

    def dense(op: Op, ref: Ref) -> Ref:
        shape = ref.layout.shape
        if len(shape) < 3 or shape[-1] >= width or shape[:-1] != op.refs[0].layout.shape[:-1] or as_rows(ref):
            return ref
        copy = builder.temporary(TensorLayout.contiguous(ref.layout.dtype, shape), op.module)
        builder.add(op, aten.clone.default, [ref], {"memory_format": torch.contiguous_format}, [copy])
        return copy

    for op in graph.ops:
        by_rows = op.facts.tiles is Tiles.PICKS or (op.facts.elementwise and op.fresh)
        if by_rows and not op.done and any(ref.layout.shape[-1:] == (width,) for ref in op.refs):
            args = tuple(map_refs(functools.partial(dense, op), arg) for arg in op.args)
            if builder.ops:
                ops, op = ops + builder.take(()), replace(op, args=args)
        ops.append(op)
    return graph if len(ops) == len(graph.ops) else replace(graph, values=builder.values, ops=tuple(ops))


def _split_reductions(graph: Graph, width: int) -> Graph:
    """Take the loss of each row first. The total weight, which backward needs, then waits for no logits."""
    builder = Builder(dict(graph.values))
    parts: dict[Op, list[Op]] = {}
    for op in graph.ops:
        if op.target is not NLL or op.done or op.refs[0].layout.shape[1:] != (width,) or type(op.args[1]) is not Ref:
            continue
        if len(op.outputs) == 1:  # it is a part of one that has been split already
            continue
        (scores, labels, weight, reduction, ignored), (loss, total) = op.args, op.outputs
        dtype, (rows, classes) = scores.layout.dtype, scores.layout.shape
        builder.add(op, label_weight, [labels, weight, ignored, classes, reduction != _NONE, dtype], outputs=[total])
        losses = loss if reduction == _NONE else builder.temporary(TensorLayout.contiguous(dtype, (rows,)), op.module)
        builder.add(op, NLL, [scores, labels, weight, _NONE, ignored], outputs=[losses])
        if reduction != _NONE:
            builder.add(op, reduce_loss, [losses, total if reduction == _MEAN else None], outputs=[loss])
        parts[op] = builder.take(op.completes)
    return replace(graph, values=builder.values, ops=tuple(part for op in graph.ops for part in parts.get(op, (op,))))


def _rows_viewed(layout: TensorLayout, matrix: TensorLayout) -> np.ndarray | None:
    """The rows of `matrix` that a view holds, if it holds the same columns of each, and holds them in order."""
    width = matrix.shape[1]
    column = layout.offset % width
    if layout.dtype != matrix.dtype or layout.stride[-1:] != (1,) or column + layout.shape[-1] > width:
        return None
    starts = np.array([layout.offset - column])
    for size, step in zip(layout.shape[:-1], layout.stride[:-1], strict=True):
        starts = (starts[:, None] + step * np.arange(size)).ravel()
    return None if (starts % width).any() or (np.diff(starts) <= 0).any() else starts // width


class _Region:
    """The wide values around one `log_softmax`, and the ops that make and read them."""

    def __init__(self, graph: Graph, first: Ref) -> None:
        self.graph, self.builder = graph, Builder(dict(graph.values))
        self.widths = {first.layout.shape[-1]}  # and that of a padded vocabulary, of which it is a slice
        self._note_padding(first)
        self.wide: dict[int, TensorLayout] = {}
        self.picked: dict[int, TensorLayout] = {}  # temporaries that hold some rows of a wide value
        self.members: dict[Op, Members] = {}
        self._grow(first.value)

    def rewritten(self) -> Graph | None:
        self._shrink()
        origins = self._origins() if self.wide else None
        if origins is None:
            return None
        graph = self.graph
        inner = [op for op in self.members if op.fresh[0] in self.wide]
        # An op that made a wide value stays as its recipe, for a backward pass that is not recorded yet.
        recipes = not graph.live.isdisjoint(self.wide)
        gone = {op for op in inner if not (recipes or op.done)}
        group = _OutletGroup(self, origins)
        outlets = [op for op in self.members if op.fresh[0] not in self.wide]
        for op in graph.ops:
            if op not in self.members:
                group.pass_by(op)
            elif op.fresh[0] not in self.wide:
                group.join(op, last=op is outlets[-1])
            elif op not in gone:
                group.ops.append(replace(op, done=True, folded=True))
        unused = self.picked.keys() | {op.fresh[0] for op in gone}
        values = {name: value for name, value in self.builder.values.items() if name not in unused}
        return replace(graph, values=values, ops=tuple(group.ops))

    def sources(self, names: Iterable[int]) -> set[Op]:
        """The members that make the wide ones among `names`, and those that they depend on."""
        found: set[Op] = set()
        todo = list(names)
        while todo:
            name = todo.pop()
            if name in self.wide and (op := self.graph.producer[name]) not in found:
                found.add(op)
                todo += op.reads
        return found

    def _grow(self, first: int) -> None:
        """Take in every value of this width that row-wise ops join to the first. A matmul is a border."""
        graph, todo = self.graph, [first]
        while todo:
            name = todo.pop()
            maker = graph.producer.get(name)
            made = maker.outputs[0] if maker and maker.fresh == (name,) and not maker.folded else None
            if name in self.wide or maker is None or made is None or not made.layout.dense or made.layout.offset:
                continue
            sizes = zip(made.layout.shape, made.layout.stride, strict=True)
            if not (width := next((size for size, step in sizes if step == 1 and size in self.widths), 0)):
                continue
            self.wide[name] = TensorLayout.contiguous(made.layout.dtype, (made.layout.numel // width, width))
            for op in (maker, *graph.readers[name]):
                by_rows = op.facts.tiles is Tiles.PADDING or any(type(a.output) is Along for a in axes(op))
                if by_rows and op.facts.tiles is not Tiles.MATMUL:
                    todo += op.fresh
                    todo += [r.value for r in op.refs if r.layout.span > width and 1 in r.layout.stride]
                    for ref in op.refs:
                        self._note_padding(ref)
                    if op.facts.tiles is Tiles.PADDING and op.refs[0].layout.shape[-1] in self.widths:
                        self.widths.add(op.args[1][-1])

    def _note_padding(self, ref: Ref) -> None:
        maker = self.graph.producer.get(ref.value)
        made = maker.outputs[0] if maker and maker.fresh == (ref.value,) else None
        sliced = len(ref.layout.shape) > 1 and ref.layout.shape[-1] in self.widths and ref.layout.stride[-1] == 1
        if made and sliced and made.layout.shape[-1:] == ref.layout.stride[-2:-1]:
            self.widths.add(made.layout.shape[-1])

    def _shrink(self) -> None:
        """Give up the values that must be whole after all."""
        graph = self.graph
        while True:
            touching = {op for name in self.wide for op in (graph.producer[name], *graph.readers[name])}
            found = {op: self._as_members(op) for op in sorted(touching, key=graph.position.__getitem__)}
            self.members = {op: members for op, members in found.items() if members}
            whole = {name for op in touching - self.members.keys() for name in op.reads + op.fresh} | graph.needed
            whole |= self._endangered()
            if whole.isdisjoint(self.wide):
                return
            self.wide = {name: layout for name, layout in self.wide.items() if name not in whole}

    def _endangered(self) -> set[int]:
        """Wide values that could not be computed late, because what they come from is overwritten."""
        graph = self.graph
        if not self.members:
            return set()
        first, last = (graph.position[op] for op in (next(iter(self.members)), next(reversed(self.members))))
        operands = {name for op in self.members for name in op.reads}
        if any(graph.position[graph.overwriter[name]] < last for name in operands & graph.overwriter.keys()):
            return set(self.wide)
        if graph.live.isdisjoint(self.wide):
            return set()
        for op in reversed(graph.ops[:last]):
            if not operands.isdisjoint(op.makes):
                operands.update(op.reads)
        later = (graph.overwriter[name] for name in operands & graph.overwriter.keys())
        return set(graph.live) if any(graph.position[op] > first for op in later) else set()

    def _as_members(self, op: Op) -> Members:
        """An op's work on rows, after any copies that gather its rows. Empty if it does not treat rows apart."""
        if op.writes or op.random or op.folded or len(op.fresh) != 1 or (op.done and op.fresh[0] not in self.wide):
            return []
        members: Members = []

        def whole(ref: Ref) -> Ref:
            matrix = self.wide.get(ref.value)
            rows = matrix and _rows_viewed(ref.layout, matrix)
            if matrix is None or rows is None or len(rows) == matrix.shape[0]:
                return ref
            (*leading, columns), width = ref.layout.shape, matrix.shape[1]
            dense = self.builder.temporary(TensorLayout.contiguous(matrix.dtype, (*leading, width)), "")
            self.picked[dense.value] = TensorLayout.contiguous(matrix.dtype, (len(rows), width))
            members.append(Pick(op, ref.value, dense.value, rows, spreads=False, larger=matrix))
            return Ref(dense.value, dense.layout._replace(shape=(*leading, columns), offset=ref.layout.offset % width))

        op = replace(op, args=tuple(map_refs(whole, arg) for arg in op.args))
        last: Axis | Pick | None = next(filter(self._is_by_rows, axes(op)), None)
        if last is None and op.facts.tiles is Tiles.PADDING:
            last = self._spread(op)
        return [*members, last] if last else []

    def _spread(self, op: Op) -> Pick | None:
        (source, _, dim, *bounds), result = op.args, op.outputs[0]
        matrix = (self.wide | self.picked).get(source.value)
        if (
            result is None
            or result.value not in self.wide
            or matrix is None
            or as_rows(source) != (source.value, matrix)
        ):
            return None
        shape = result.layout.shape
        if source.layout.shape[-1] != shape[-1] or not result.layout.is_contiguous:
            return None
        rows = np.arange(result.layout.numel // shape[-1]).reshape(*shape[:-1], 1)
        taken = rows[(slice(None),) * (dim % len(shape)) + (slice(*bounds),)]
        return Pick(op, source.value, result.value, taken.ravel(), spreads=True, larger=self.wide[result.value])

    def _is_by_rows(self, axis: Axis) -> bool:
        def fits(leaf: Any) -> bool:
            ref = leaf.ref if type(leaf) is Along else leaf
            matrix = self.wide.get(ref.value) or self.picked.get(ref.value) if type(ref) is Ref else None
            if matrix is None or type(leaf) is not Along:
                return matrix is None
            if leaf.dim:
                return bool(ref.layout == matrix._replace(shape=matrix.shape[::-1], stride=matrix.stride[::-1]))
            first, count = ref.layout.offset, ref.layout.shape[-1]  # of its columns, which may be a slice of them
            some = matrix._replace(shape=(matrix.shape[0], count), offset=first)
            return bool(ref.layout == some and 0 <= first <= matrix.shape[1] - count)

        return all(map(fits, (*axis.leaves(), axis.output)))

    def _origins(self) -> dict[int, np.ndarray] | None:
        """Where the rows of each height of value are among the tallest's, so that all can be cut in step."""
        heights = {layout.shape[0] for layout in self.wide.values()}
        origins = {max(heights): np.arange(max(heights))}
        picks = [member for members in self.members.values() for member in members if isinstance(member, Pick)]
        for pick in sorted(picks, key=lambda pick: -pick.larger.shape[0]):
            if (height := pick.larger.shape[0]) not in origins:
                return None
            if not np.array_equal(
                origins.setdefault(len(pick.rows), origins[height][pick.rows]), origins[height][pick.rows]
            ):
                return None
        return origins if heights <= origins.keys() and max(heights) >= CHUNK_COUNTS[0] else None


class _OutletGroup:
    """Gathers outlets into one op, at the place of the last. Small ops that need their results wait for it."""

    def __init__(self, region: _Region, origins: dict[int, np.ndarray]) -> None:
        self.region, self.origins = region, origins
        self.ops: list[Op] = []
        self._outlets: list[Op] = []
        self._waiting: list[Op] = []

    def join(self, outlet: Op, last: bool) -> None:
        needs = {name for op in (outlet, *self.region.sources(outlet.reads)) for name in op.reads}
        if self._outlets and (outlet.stage != self._outlets[0].stage or self._is_late(needs)):
            self._flush(outlet.phase)
        self._outlets.append(outlet)
        if last:
            self._flush(outlet.phase)

    def pass_by(self, op: Op) -> None:
        if self._outlets:
            overwrites = any(old in waiting.reads for old, _ in op.writes for waiting in self._waiting)
            if op.stage != self._outlets[0].stage or op.phase is Phase.UPDATE:
                self._flush(self._outlets[-1].phase)
            elif overwrites or self._is_late(op.reads):
                row_bytes = rounded(torch.float64.itemsize * max(self.origins))
                small = all(self.region.graph.sizes[name] <= row_bytes for name in op.makes)
                if small and not op.random and (op.facts.streaming or op.facts.elementwise or op.target is reduce_loss):
                    self._waiting.append(op)
                    return
                self._flush(op.phase)
        self.ops.append(op)

    def _is_late(self, names: Iterable[int]) -> bool:
        return not {name for op in self._outlets + self._waiting for name in op.makes}.isdisjoint(names)

    def _flush(self, phase: Phase) -> None:
        region, outlets = self.region, self._outlets
        phase = min(max(phase, outlets[-1].phase), max(Phase.BACKWARD, outlets[-1].phase))
        used = region.sources(name for op in outlets for name in op.reads).union(outlets)
        inner = tuple(op for op in region.members if op in used)
        wide = region.wide | region.picked
        chunks = Chunks(tuple(member for op in inner for member in region.members[op]), wide, self.origins)
        operands = list(dict.fromkeys(ref for op in inner for ref in op.refs if ref.value not in wide))
        nbytes = chunks.peak_bytes() // CHUNK_COUNTS[0]
        scratch = region.builder.temporary(TensorLayout.flat(torch.uint8, nbytes), "a chunk of the logits")
        outputs = (*(ref for op in outlets for ref in op.outputs if ref), scratch)
        covers = tuple(index for op in inner if not op.done for index in op.completes)
        fields: dict[str, Any] = {"phase": phase, "covers": covers, "inner": inner, "movable": False}
        self.ops.append(
            replace(outlets[-1], target=in_chunks, args=(operands, chunks), kwargs={}, outputs=outputs, **fields)
        )
        self.ops += [replace(op, phase=max(op.phase, phase)) for op in self._waiting]
        self._outlets, self._waiting = [], []
