"""How an op divides when one of its operands is split between the processes of the tensor axis.

A split belongs to a storage: its elements go to the processes in turn, `chunk` at a time. So it passes through
every view, and a fused QKV weight is one whose turn comes round three times.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from partitioner.passes.ir.graph import Op
from partitioner.passes.ir.op_info import aten
from partitioner.passes.ir.op_table import Shards
from partitioner.passes.parallel.rewriting import norm_order
from partitioner.runtime.spec.mesh import SUM, Partial
from partitioner.runtime.spec.tensor_layout import TensorLayout

LOG_SOFTMAX, LOG_SOFTMAX_BACKWARD = aten._log_softmax.default, aten._log_softmax_backward_data.default
NLL_BACKWARD = aten.nll_loss_backward.default
SLICE_BACKWARD, SELECT_BACKWARD = aten.slice_backward.default, aten.select_backward.default
_FACTORS = ("self", "mat1", "mat2", "batch1", "batch2")  # the names of matmuls' tensors

Labels = Sequence[Hashable]  # one for each dimension. Equal labels are split together, and None never is.


class Sharding(NamedTuple):
    """A split of a tensor along one dimension."""

    dim: int
    block: int  # so many indices go to each process in turn

    def chunk(self, layout: TensorLayout) -> int:
        return self.block * layout.stride[self.dim]


class Division(NamedTuple):
    """How each operand and result of an op is split. None stands for a whole one."""

    operands: list[Sharding | None]
    outputs: list[Sharding | Partial | None]


def cut_of(layout: TensorLayout, chunk: int, count: int) -> Sharding | None:
    """The dimension whose index alone says which process has an element, if there is one."""
    period = chunk * count
    dims = enumerate(zip(layout.shape, layout.stride, strict=True))
    inner = sorted((step, size, dim) for dim, (size, step) in dims if size > 1 and step % period)
    if not inner or not layout.numel:
        return None
    step, size, dim = inner.pop()
    reach = layout.offset % period + sum((size - 1) * step for step, size, _ in inner)
    return None if chunk % step or size * step % period or reach >= step else Sharding(dim, chunk // step)


def local_layout(layout: TensorLayout, cut: Sharding, count: int) -> TensorLayout:
    """The same view, of one process's piece of the storage."""
    chunk = cut.chunk(layout)
    period = chunk * count
    shape = tuple(size // count if dim == cut.dim else size for dim, size in enumerate(layout.shape))
    stride = tuple(step if step % period else step // count for step in layout.stride)
    return layout._replace(shape=shape, stride=stride, offset=layout.offset // period * chunk + layout.offset % period)


def is_attention(op: Op) -> bool:
    return op.facts.shards is Shards.HEADS


def divide(op: Op, position: int, cut: Sharding, count: int) -> Division | None:
    """Given the cut of one operand."""
    results = [ref and ref.layout for ref in op.outputs]
    layouts = [*(ref.layout for ref in op.refs), *results]
    found = (
        None
        if op.random or (op.writes and op.facts.shards is not Shards.WHOLE)
        else _labels(op, cut.dim, [ref.layout for ref in op.refs], results)
    )
    if found is None or (label := found[0][position][cut.dim]) is None:
        return None
    operands, outputs, lacking = found
    size = layouts[position].shape[cut.dim]  # type: ignore[union-attr]
    cuts: list[Sharding | None] = []
    for layout, labels in zip(layouts, (*operands, *outputs), strict=True):
        dim = labels.index(label) if label in labels else None
        if layout is None or dim is None or (layout.shape[dim] == 1 and not is_attention(op)):
            cuts.append(None)
            continue
        # Grouped heads: each process has as many turns of queries as of keys.
        block, rest = divmod(cut.block * layout.shape[dim], size) if is_attention(op) else (cut.block, 0)
        if rest or not block or layout.shape[dim] % (block * count):
            return None
        cuts.append(Sharding(dim, block))
    made = list(zip(results, cuts[len(operands) :], strict=True))
    if any(layout and own and not layout.dense for layout, own in made) or not _fits(op, cuts, count):
        return None
    return Division(cuts[: len(operands)], [layout and (own or lacking) for layout, own in made])


def _fits(op: Op, cuts: Sequence[Sharding | None], count: int) -> bool:
    first = next(cut for cut in cuts if cut)
    if op.facts.shards in (Shards.LOOKUP, Shards.CLASSES):  # each process has one run of the classes
        return first.block * count == op.refs[cuts.index(first)].layout.shape[first.dim]
    if op.facts.shards is Shards.SLICE and op.args[2] % len(op.args[1]) == first.dim:
        start, _, step = slice(*op.args[3:6]).indices(op.args[1][first.dim])
        return step == 1 and not start % (first.block * count)
    return op.target is not aten.cat.default or all(cuts)


def _labels(
    op: Op, dim: int, operands: Sequence[TensorLayout], results: Sequence[TensorLayout | None]
) -> tuple[Sequence[Labels], Sequence[Labels], Partial | None] | None:
    """For the operands and the results, and what a result is that lacks the dimension that is split."""
    target, rule, rank = op.target, op.facts.shards, len(operands[0].shape)

    def from_right(layout: TensorLayout | None, labels: Labels | None = None) -> Labels:
        count = len(layout.shape) if layout else 0
        return range(-count, 0) if labels is None else labels[len(labels) - count :]

    def named(rank: int = rank) -> int:
        return int(op.argument("dim", 0)) % max(rank, 1)

    if (order := norm_order(op)) is not None:
        return [range(rank)], [()], Partial("norm", order)
    if op.facts.elementwise or rule is Shards.BROADCAST:
        return [*map(from_right, operands)], [*map(from_right, results)], None
    if rule is Shards.MATMUL and len(operands) == sum(name in op.facts.arguments for name in _FACTORS):
        left, right = (from_right(layout, [*labels]) for layout, labels in zip(operands[-2:], ("bmk", "bkn")))  # noqa: B905
        made = from_right(results[0], [*"bmn"])
        return [*(from_right(layout, made) for layout in operands[:-2]), left, right], [made], SUM
    if is_attention(op):
        masks = [arg for name, arg in [*zip(op.facts.arguments, op.args), *op.kwargs.items()] if "attn_" in name]  # noqa: B905

        def heads(layout: TensorLayout | None, mask: bool = False) -> Labels:
            shape = layout.shape if layout and layout.numel else ()
            has = len(shape) == 4 and shape[1] > 1 if mask else len(shape) >= 3
            return ["heads" if has and d == 1 else None for d in range(len(shape))]

        return [heads(ref.layout, ref in masks) for ref in op.refs], [*map(heads, results)], None
    if rule is Shards.ALONG:
        same = [None if d == named() else d for d in range(rank)]
        return [same] * len(operands), [same], None
    if rule is Shards.REDUCTION and results[0] is not None:
        given = op.args[1] if len(op.args) > 1 and op.args[1] else range(rank)
        gone = {d % rank for d in given}
        kept = [None if d in gone else d for d in range(rank) if d not in gone or len(results[0].shape) == rank]
        return None if dim in gone and not op.facts.sums else ([range(rank)], [kept], SUM)
    if rule is Shards.LAYER_NORM:
        lead = rank - len(op.argument("normalized_shape"))
        rows = [d if d < lead else None for d in range(rank)]
        labels = [rows if layout and len(layout.shape) == rank else () for layout in (*operands, *results)]
        return labels[: len(operands)], labels[len(operands) :], SUM
    if rule is Shards.NEW_DIMENSION:
        new = named(rank + 1)
        return [range(rank)] * len(operands), [[*range(new), None, *range(new, rank)]], None
    if rule is Shards.SLICE:
        return [range(rank)], [range(rank)], None
    if rule is Shards.LOOKUP and len(operands) == 2 and operands[0].dtype.is_floating_point:
        return [("rows", None), [None] * len(operands[1].shape)], [()], SUM
    if rule is Shards.SAMPLES:
        shared = [op.argument(name) for name in op.facts.shared]

        def by_row(layout: TensorLayout | None, whole: bool = False) -> Labels:
            return [None if d or whole else "rows" for d in range(len(layout.shape) if layout else 0)]

        return [by_row(ref.layout, ref in shared) for ref in op.refs], [*map(by_row, results)], None
    if rule is Shards.CLASSES:
        scores = op.args[target is NLL_BACKWARD]
        classes = [(None, "classes") if ref is scores else [None] * len(ref.layout.shape) for ref in op.refs]
        outputs = [(None, "classes")] if target is NLL_BACKWARD else [(), ()]
        return (classes, outputs, SUM) if len(scores.layout.shape) == 2 else None
    return None
