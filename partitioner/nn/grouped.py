"""Multiply rows by their experts' matrices as one op, whose shapes do not depend on the routing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from partitioner.runtime.kernels import grouped


@torch.library.custom_op("partitioner::expert_products", mutates_args=())
def expert_products(rows: Tensor, ends: Tensor, matrices: list[Tensor], transposed: bool) -> Tensor:
    """The rows up to each of the `ends` meet one matrix, which is cast to their dtype. Any after the last get zeros."""
    like = torch.empty(len(rows), matrices[0].shape[not transposed], device="meta")
    factors = [matrix.mT for matrix in matrices] if transposed else matrices
    with torch.autocast(rows.device.type, enabled=False):
        return grouped.expert_products(rows, ends, factors, [None] * len(matrices), like)


@torch.library.custom_op("partitioner::expert_gradients", mutates_args=())
def expert_gradients(left: Tensor, right: Tensor, ends: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """For each group of rows, `left.T @ right`."""
    like = torch.empty(left.shape[1], right.shape[1], dtype=dtype, device="meta")
    with torch.autocast(left.device.type, enabled=False):
        return grouped.expert_gradients(left.mT, right, ends, [like] * len(ends))


@expert_products.register_fake
def _(rows: Tensor, ends: Tensor, matrices: list[Tensor], transposed: bool) -> Tensor:
    return rows.new_empty(len(rows), matrices[0].shape[not transposed])


@expert_gradients.register_fake
def _(left: Tensor, right: Tensor, ends: Tensor, dtype: torch.dtype) -> list[Tensor]:
    return [left.new_empty(left.shape[1], right.shape[1], dtype=dtype) for _ in range(len(ends))]


def _save_products(ctx: Any, inputs: Any, output: Tensor) -> None:
    rows, ends, matrices, ctx.transposed = inputs
    ctx.trained = any(matrix.requires_grad for matrix in matrices)
    ctx.save_for_backward(rows if ctx.trained else None, ends, *matrices)


def _products_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    rows, ends, *matrices = ctx.saved_tensors
    of_matrices: list[Any] = [None] * len(matrices)
    if ctx.trained:
        factors = (grad, rows) if ctx.transposed else (rows, grad)
        of_matrices = expert_gradients(*factors, ends, matrices[0].dtype)
    of_rows = expert_products(grad, ends, matrices, not ctx.transposed) if ctx.needs_input_grad[0] else None
    return of_rows, None, of_matrices, None


def _save_gradients(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3])


def _gradients_backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    left, right, ends = ctx.saved_tensors
    return expert_products(right, ends, grads, True), expert_products(left, ends, grads, False), None, None


expert_products.register_autograd(_products_backward, setup_context=_save_products)
expert_gradients.register_autograd(_gradients_backward, setup_context=_save_gradients)


def linear(rows: Tensor, ends: Tensor, weights: list[Tensor]) -> Tensor:
    """`F.linear` for each group of rows, in autocast's dtype if that is on."""
    kind = rows.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind) and rows.dtype != torch.float64:
        rows = rows.to(torch.get_autocast_dtype(kind))
    elif rows.dtype != weights[0].dtype:
        raise RuntimeError(f"the tokens are {rows.dtype}, and the experts' weights are {weights[0].dtype}.")
    result: Tensor = expert_products(rows, ends, weights, True)
    return result
