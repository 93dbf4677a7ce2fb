"""Kernels for ops that run a piece at a time, where no aten op does a piece's work."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from partitioner.runtime.spec import ops

COPIED_NUMEL = 1 << 17  # at a time, by a kernel on the CPU


@ops.label_weight.kernel
def label_weight(
    labels: torch.Tensor, weight: torch.Tensor | None, ignored: int, classes: int, reduces: bool, dtype: torch.dtype
) -> torch.Tensor:
    """The second result of `nll_loss_forward`. A bad label raises here, where eager would have raised."""
    labels = labels.long()
    counted = labels != ignored
    if labels.is_cpu and (wrong := labels[counted & ((labels < 0) | (labels >= classes))]).numel():
        raise IndexError(f"Target {int(wrong[0])} is out of bounds.")
    if not reduces:
        return torch.zeros((), dtype=dtype, device=labels.device)
    return (counted if weight is None else weight.index_select(0, labels * counted).where(counted, 0)).sum().to(dtype)


@ops.reduce_loss.kernel
def reduce_loss(losses: torch.Tensor, total_weight: torch.Tensor | None) -> torch.Tensor:
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    return (total if total_weight is None else total / total_weight).to(losses.dtype)


@ops.copy_rows.kernel
def copy_rows(source: torch.Tensor, rows: int, runs: Sequence[tuple[int, int, int]]) -> torch.Tensor:
    """`rows` rows that are zero but for `runs`, each (first row of the source, first row of the result, count)."""
    result = source.new_empty(rows, source.shape[1])
    done = 0
    for origin, start, count in runs:
        result[done:start] = 0
        result[start : start + count] = source[origin : origin + count]
        done = start + count
    result[done:] = 0
    return result


@ops.copy_window.kernel
def copy_window(first: torch.Tensor, start: int, stride: Sequence[int]) -> torch.Tensor:
    """The view that lies `start` elements on from `first`, with these strides."""
    window = first.as_strided(first.shape, first.stride(), int(first.storage_offset() + start))
    return first.new_empty_strided(first.shape, stride).copy_(window)


@ops.norm_of_norms.kernel
def norm_of_norms(norms: torch.Tensor, order: float) -> torch.Tensor:
    result: torch.Tensor = norms.sum() if order == 0 else torch.linalg.vector_norm(norms, order)
    return result


def _local(indices: torch.Tensor, start: int, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    local = indices.long() - start
    inside = (local >= 0) & (local < rows)
    return local * inside, inside


@ops.lookup_rows.kernel
def lookup_rows(rows: torch.Tensor, indices: torch.Tensor, start: int, table_rows: int) -> torch.Tensor:
    """An embedding's result for the indices among `rows`, which begin at `start`. The others get zeros."""
    if not start:  # raise for a bad index as the whole table would
        torch.embedding(rows[:1, :1].expand(table_rows, 1), indices)
    local, inside = _local(indices, start, len(rows))
    return torch.embedding(rows, local).masked_fill_(~inside.unsqueeze(-1), 0)


@ops.add_to_rows.kernel
def add_to_rows(rows: torch.Tensor, grad: torch.Tensor, indices: torch.Tensor, start: int, padding: int) -> None:
    """Add an embedding's gradient to `rows`, which begin at `start`. Each branch adds in a fixed order."""
    indices, grad = indices.reshape(-1), grad.reshape(-1, rows.shape[1])
    local, inside = _local(indices, start, len(rows))
    inside &= indices != padding
    if not rows.is_cpu:
        rows.index_put_((local,), grad.where(inside.unsqueeze(-1), 0), accumulate=True)
    elif inside.all():
        rows.index_add_(0, local, grad)
    else:  # the rows that it picks are a copy, which no plan has room for
        for picked in inside.nonzero()[:, 0].split(max(1, COPIED_NUMEL // rows.shape[1])):
            rows.index_add_(0, local[picked], grad[picked])


@ops.add_rows.kernel
def add_rows(table: torch.Tensor, rows: torch.Tensor, values: torch.Tensor, alpha: float) -> None:
    """`table.add_(sparse, alpha=alpha)`."""
    table.index_add_(0, rows, values, alpha=alpha)


@ops.gradient_of_rows.kernel
def gradient_of_rows(grad: torch.Tensor, indices: torch.Tensor, start: int, count: int, padding: int) -> torch.Tensor:
    rows = grad.new_zeros(count, grad.shape[-1])
    add_to_rows(rows, grad, indices, start, padding)
    return rows


@ops.add_narrow.kernel
def add_narrow(total: torch.Tensor, addend: torch.Tensor) -> None:
    """`total += addend.float()`. A GPU widens in registers. A CPU makes a copy, so it gets a little at a time."""
    if not total.is_cpu or total.numel() <= COPIED_NUMEL:
        total.add_(addend)
        return
    flat = (tensor.as_strided((tensor.numel(),), (1,)).split(COPIED_NUMEL) for tensor in (total, addend))
    for part, narrow in zip(*flat, strict=True):
        part.add_(narrow)
