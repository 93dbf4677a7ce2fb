"""Grouped products, an expert at a time. The rows are in order of expert, and `ends` says where each one's stop.

A stack may be a single matrix. It is a tensor, or is off the device. Its `courier`, of `machine/courier.py`,
then brings the matrices that have rows, and no others.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from partitioner.runtime.kernels.packing import decode
from partitioner.runtime.spec import ops
from partitioner.runtime.spec.coding import Book
from partitioner.runtime.spec.stacks import Coded, Matrix, as_stack, matrix_of
from partitioner.runtime.spec.tensor_layout import TensorLayout


class ExpertRows(NamedTuple):
    """One matrix of a stack, with its rows."""

    stack: Any
    number: int  # in that stack
    rows: slice
    matrix: Matrix
    coded: Coded | None
    book: Book | None

    @property
    def row_count(self) -> int:
        return int(self.rows.stop - self.rows.start)


Work = Callable[[ExpertRows, torch.Tensor], None]  # it is given the bytes of the expert's matrix, on the device


def _experts(ends: torch.Tensor, rows: int, stacks: Sequence[Any], codes: Sequence[Any]) -> Iterator[ExpertRows]:
    """It waits for the device."""
    edges = itertools.pairwise(itertools.accumulate([0, *ends.tolist()], lambda last, end: min(max(last, end), rows)))
    for stack, code in zip(stacks, codes, strict=True):
        coded, book = code or (None, None)
        stored = TensorLayout.of(stack) if isinstance(stack, torch.Tensor) else stack.layout
        for number in range(as_stack(coded.view if coded else stored).shape[0]):
            yield ExpertRows(stack, number, slice(*next(edges)), matrix_of(stored, coded, number), coded, book)


def _values(expert: ExpertRows, data: torch.Tensor) -> torch.Tensor:
    view = expert.matrix.view
    if expert.coded is None or expert.book is None:
        return data.view(view.dtype).as_strided(view.shape, view.stride)
    like = torch.empty(view.offset + view.span, dtype=view.dtype, device="meta")
    return decode(data.view(-1, expert.stack.shape[1]), expert.book, like).as_strided(*view[1:4])


def _in_place(expert: ExpertRows) -> torch.Tensor:
    if expert.coded is None:
        matrix: torch.Tensor = expert.stack[expert.number] if expert.stack.dim() == 3 else expert.stack
        return matrix
    start, nbytes, _ = expert.matrix
    return _values(expert, expert.stack.view(-1)[start : start + nbytes])


def _is_here(expert: ExpertRows) -> bool:
    return isinstance(expert.stack, torch.Tensor)


@ops.expert_products.kernel
def expert_products(
    rows: torch.Tensor,
    ends: torch.Tensor,
    stacks: Sequence[Any],
    codes: Sequence[Any],
    like: torch.Tensor,
    filled: float = 1.0,
    depth: int = 0,
    scratch: int = 0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each expert's rows times its matrix. Rows past the last end get zeros.

    If only a share of the rows is expected to be `filled`, the rest are spare room, and are not written.
    `codes` has a `Coded` and a book for each stack that is coded. Up to `depth` matrices are on their way at once.
    """
    result = rows.new_empty_strided(like.shape, like.stride()) if out is None else out
    experts = list(_experts(ends, len(rows), stacks, codes))
    if filled == 1:
        result[experts[-1].rows.stop :].zero_()

    def multiply(expert: ExpertRows, matrix: torch.Tensor) -> None:
        torch.mm(rows[expert.rows], matrix.to(rows.dtype), out=result[expert.rows])

    away = [expert for expert in experts if not _is_here(expert)]
    on_cpu = {
        position: (rows[expert.rows].cpu(), matrix)
        for position, expert in enumerate(away)
        if expert.row_count and not expert.coded and expert.stack.layout.dtype == rows.dtype
        if (matrix := expert.stack.courier.on_cpu(expert, writing=False)) is not None
    }
    for expert in experts:
        if expert.row_count and _is_here(expert):
            multiply(expert, _in_place(expert))
    if away:
        brought = [expert for position, expert in enumerate(away) if expert.row_count and position not in on_cpu]
        skipped = [expert for position, expert in enumerate(away) if not expert.row_count or position in on_cpu]
        away[0].stack.courier.bring(brought, skipped, depth, lambda one, data: multiply(one, _values(one, data)))
    # The device works on the others meanwhile, so no result is copied to it until all are made.
    for position, product in [(position, torch.mm(*factors)) for position, factors in on_cpu.items()]:
        result[away[position].rows].copy_(product)
    return result


@ops.expert_gradients.kernel
def expert_gradients(
    left: torch.Tensor,
    right: torch.Tensor,
    ends: torch.Tensor,
    stacks: Sequence[Any],
    filled: float = 1.0,
    depth: int = 0,
    scratch: int = 0,
) -> list[torch.Tensor]:
    """For each expert, its columns of `left` times its rows of `right`. A stack on `meta` is made and returned."""
    made = [
        left.new_empty_strided(stack.shape, stack.stride(), dtype=stack.dtype)
        for stack in stacks
        if isinstance(stack, torch.Tensor)
    ]

    def multiply(first: torch.Tensor, second: torch.Tensor, matrix: torch.Tensor) -> None:
        if not len(second):
            matrix.zero_()
        elif matrix.dtype == first.dtype:
            torch.mm(first, second, out=matrix)
        else:
            matrix.copy_(torch.mm(first, second))

    def on_device(expert: ExpertRows, matrix: torch.Tensor) -> None:
        multiply(left[:, expert.rows], right[expert.rows], matrix)

    sent, on_cpu = [], []
    for expert in _experts(ends, len(right), made or stacks, [None] * len(stacks)):
        if made:
            on_device(expert, _in_place(expert))
        elif (matrix := expert.stack.courier.on_cpu(expert, writing=True)) is not None:
            on_cpu.append((left[:, expert.rows].cpu(), right[expert.rows].cpu(), matrix))
        else:
            sent.append(expert)
    if sent:
        sent[0].stack.courier.send(sent, depth, lambda one, data: on_device(one, _values(one, data)))
    for operands in on_cpu:
        multiply(*operands)
    return made
