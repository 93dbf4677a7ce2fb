"""The memory that a kernel takes while it runs, beside its operands and results.

It comes from the op's rule in the table, until a run of that kind of op has shown the rule to be wrong.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from partitioner.passes.ir.graph import Op, Ref
from partitioner.passes.ir.op_table import Scratch
from partitioner.runtime.spec.ops import hand_over
from partitioner.runtime.spec.sizes import SMALL_BYTES
from partitioner.runtime.spec.tensor_layout import TensorLayout, rounded
from partitioner.runtime.spec.updates import FIRST, SHOWN

MARGIN = 17 / 16  # for the padding that other sizes get
FLOAT_BYTES = 4
LONG_COLUMN, PARTIAL_BYTES = 1024, 512  # the rows from which a reduction is shared out, and its bytes for each thread
KEY_BLOCK, KEY_SHARES = 64, 200  # the keys in a share, and the most shares that `attention_backward.cu` makes
SORT_BYTES = 64  # for each index: the sorted copies, and the bounds of their runs


@dataclass(frozen=True, eq=False)
class ScratchModel:
    """One device's. It never changes, so that a plan can be kept under it."""

    cuda: bool = False  # the rules describe CUDA's kernels. On a CPU, only an update's scratch is planned.
    one_pass: bool = False  # the device has our fused update
    threads: int = 132 * 2048  # that the card runs at once. This is an H100.
    measured: Mapping[Hashable, tuple[tuple[int, int], ...]] = field(default_factory=dict)  # (size, scratch), by kind

    def __call__(self, op: Op) -> int:
        rule = op.facts.scratch
        if rule is Scratch.STATED:
            return int(op.argument("scratch"))
        if self.measured and (points := self.measured.get(kind_of(op))):
            size = _size(op)
            known, nbytes = min(points, key=lambda point: abs(math.log(point[0] / size)))
            return rounded(math.ceil(nbytes * size / known * MARGIN))
        if rule is Scratch.UPDATE:
            return _update(op, self.one_pass)
        if rule is Scratch.NONE or not (self.cuda or callable(rule)):
            return 0
        if rule in _BY_CARD:
            return rounded(_BY_CARD[rule](op, self.threads))
        return rounded(math.ceil(op.evaluate(rule)) if callable(rule) else _RULES[rule](op))

    def corrected(self, op: Op, nbytes: int, tolerance: int) -> ScratchModel:
        """After `op` was seen to take `nbytes`. A rule may overstate, since it covers cases that one run does not.

        It may not understate by a large allocation, since a hole of the planned size is all that is made for it.
        """
        planned, guessed = self(op), op.facts.scratch is Scratch.UNKNOWN
        if nbytes <= planned + SMALL_BYTES and not (guessed and planned > 2 * nbytes + tolerance):
            return self
        kind = kind_of(op)
        others = (point for point in self.measured.get(kind, ()) if point[0].bit_length() != _size(op).bit_length())
        return replace(self, measured={**self.measured, kind: (*others, (_size(op), nbytes))})


NO_SCRATCH = ScratchModel(one_pass=True)
OF_A_CARD = ScratchModel(cuda=True, one_pass=True)  # for one that is not here


def kind_of(op: Op) -> Hashable:
    """Ops of one kind take scratch in proportion to their size."""
    return op.target, *[(ref.layout.dtype, ref.layout.is_contiguous) for ref in op.refs]


def trial_of(op: Op) -> Hashable:
    """A kind of op is measured once for each doubling of its size."""
    return kind_of(op), _size(op).bit_length()


def _bytes(layout: TensorLayout) -> int:
    return layout.numel * layout.dtype.itemsize


def _size(op: Op) -> int:
    return max(1, sum([ref.layout.touched_bytes for ref in (*op.refs, *op.outputs) if ref is not None]))


def _copies(op: Op) -> int:
    return sum([_bytes(ref.layout) for ref in op.refs if not ref.layout.is_contiguous])


def _mask(op: Op) -> int:
    """A safe softmax marks each score that is minus infinity, and each row of nothing else."""
    source = op.refs[0].layout
    return _copies(op) + source.numel + source.numel // max(source.shape[op.args[1]] if source.shape else 1, 1)


def _product(op: Op) -> int:
    """Softmax's backward first multiplies the gradient by the result."""
    return _copies(op) + _bytes(op.refs[0].layout)


def _matmul(op: Op) -> int:
    """cuBLAS takes a matrix as it is if one dimension has unit stride, and the other does not overlap it."""

    def usable(layout: TensorLayout) -> bool:
        (rows, columns), (down, across) = layout.shape[-2:], layout.stride[-2:]
        return min(rows, columns) == 1 or (across == 1 and down >= columns) or (down == 1 and across >= rows)

    return sum([_bytes(ref.layout) for ref in op.operands[-2:] if len(ref.layout.shape) > 1 and not usable(ref.layout)])


def _reduction(op: Op, threads: int) -> int:
    """Down long columns, each block of threads keeps partial results of its own: `Reduce.cuh` sizes them."""
    result, dims = next(filter(None, op.outputs), None), op.argument("dim")
    if not op.refs or result is None or result.layout.numel < 2 or not op.refs[0].layout.numel:
        return 0
    source = op.refs[0].layout
    inner = min((step, dim) for dim, step in enumerate(source.stride) if source.shape[dim] > 1)[1]
    along_rows = inner in {dim % len(source.shape) for dim in (dims if type(dims) is list else [dims or 0])}
    if along_rows or source.numel < LONG_COLUMN * result.layout.numel:
        return 0
    return int(MARGIN * max(min(8 * source.numel, PARTIAL_BYTES * threads), source.numel // 2))


def _split_keys(op: Op, threads: int) -> int:
    """With too few queries to fill the card, flash attention shares the keys out, and each share has a result."""
    query, key = (ref.layout for ref in op.refs[:2])
    blocks, at_once = math.prod(query.shape[:-2]) * -(-query.shape[-2] // 64), 2 * threads // 1536
    if op.random or not 0 < blocks < 0.8 * at_once:
        return 0
    return min(-(-2 * at_once // blocks), -(-key.shape[-2] // 128)) * query.numel * FLOAT_BYTES * 33 // 32


def _attention(op: Op) -> int:
    """Backward sums the queries' gradient in float32, and with grouped heads makes the keys' and values' for each."""
    grad, query, key, value = (ref.layout for ref in op.refs[:4])
    rows = math.prod(query.shape[:-2]) * (query.shape[-2] + 128)  # a sequence is padded to whole blocks
    sums = rows * (-(-query.shape[-1] // 32) * 32 + 1) * FLOAT_BYTES
    groups = query.numel // query.shape[-2] * key.shape[-2] // max(key.numel, 1) if query.numel else 0
    per_head = groups * (_bytes(key) + _bytes(value)) if groups > 1 else 0
    by_position = grad._replace(shape=_swapped(grad.shape), stride=_swapped(grad.stride)) if grad.numel else grad
    return sums + per_head + (0 if by_position.is_contiguous else 2 * _bytes(grad))


def _key_sums(op: Op) -> int:
    """With wide 16-bit heads, memory-efficient attention also sums a block of keys and values for each share."""
    key, value = (ref.layout for ref in op.refs[2:4])
    heads, widths = math.prod(key.shape[:-2]), (key.shape[-1], value.shape[-1])
    if key.dtype.itemsize == FLOAT_BYTES or max(widths) <= KEY_BLOCK:
        return _attention(op)
    shares = min(max(heads, KEY_SHARES), heads * -(-key.shape[-2] // KEY_BLOCK))
    return _attention(op) + shares * KEY_BLOCK * sum([-(-width // 128) * 128 for width in widths]) * FLOAT_BYTES


def _swapped(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes[:-3], sizes[-2], sizes[-3], sizes[-1]) if len(sizes) > 2 else sizes


def _sorted_rows(op: Op) -> int:
    """An embedding's gradient sorts its indices, and sums or copies the rows that go with them."""
    grad, indices = (ref.layout for ref in op.refs[-2:]) if len(op.refs) > 1 else (op.refs[0].layout,) * 2
    return grad.numel * FLOAT_BYTES + indices.numel * SORT_BYTES + _copies(op)


def _update(op: Op, one_pass: bool) -> int:
    """Eager's own passes need one temporary. They run where the fused kernel cannot."""
    param, first = op.args[0], op.args[FIRST]
    if op.target is hand_over or op.kwargs or type(param) is not Ref:
        return 0
    layouts = [ref.layout for ref in op.refs if ref.layout.shape and ref.layout.dtype != torch.uint8]
    aligned = not layouts or (layouts[0].dense and all(map(layouts[0].same_order, layouts)))
    alone = op.args[SHOWN] is None and param.layout.dtype.itemsize > 1
    plain = alone and (first is None or first.layout.dtype == param.layout.dtype)
    return 0 if aligned and (one_pass or not plain) else rounded(_bytes(param.layout))


_RULES = {
    Scratch.UNKNOWN: _size,  # as much again
    Scratch.COPIES: _copies,
    Scratch.MASK: _mask,
    Scratch.PRODUCT: _product,
    Scratch.MATMUL: _matmul,
    Scratch.ATTENTION: _attention,
    Scratch.KEY_SUMS: _key_sums,
    Scratch.SORTED_ROWS: _sorted_rows,
}
_BY_CARD: dict[Any, Callable[[Op, int], int]] = {Scratch.REDUCTION: _reduction, Scratch.SPLIT_KEYS: _split_keys}
