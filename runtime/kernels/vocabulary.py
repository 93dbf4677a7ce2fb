"""The loss over classes that are split between processes. Each has the columns from `start` on, of `classes`."""

from __future__ import annotations

import torch

from partitioner.runtime.spec import ops
from partitioner.runtime.spec.ops import label_weight

NO_REDUCTION, MEAN = 0, 1


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@ops.log_sums.kernel
def log_sums(scores: torch.Tensor, dim: int) -> torch.Tensor:
    return scores.to(wide(scores.dtype)).logsumexp(dim, keepdim=True)


@ops.split_log_softmax.kernel
def split_log_softmax(scores: torch.Tensor, sums: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`sums` has each process's `log_sums` along its first dimension."""
    return (scores - sums.logsumexp(0)).to(dtype)


@ops.split_log_softmax_backward.kernel
def split_log_softmax_backward(
    grad: torch.Tensor, output: torch.Tensor, total: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    return output.to(total.dtype, copy=True).exp_().mul_(-total).add_(grad).to(dtype)


def _own_labels(
    labels: torch.Tensor, weight: torch.Tensor | None, ignored: int, start: int, scores: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each row's column here, whether it has one, and its weight."""
    labels = labels.long()
    inside = (labels >= start) & (labels < start + scores.shape[1]) & (labels != ignored)
    weights = inside.to(scores.dtype) if weight is None else weight[labels * inside]
    return ((labels - start) * inside).unsqueeze(1), inside, weights


@ops.split_nll.kernel
def split_nll(
    scores: torch.Tensor, labels: torch.Tensor, weight: torch.Tensor | None, reduction: int, ignored: int, start: int,
    classes: int,
) -> tuple[torch.Tensor, torch.Tensor]:  # fmt: skip
    """This process's term of `nll_loss_forward`, and the whole of the labels' weight."""
    if not labels.is_cpu:  # raise for a bad label, as the whole loss would
        torch.embedding(scores[:1, :1].expand(classes, 1), labels.where(labels != ignored, 0))
    total = label_weight(labels, weight, ignored, classes, reduction != NO_REDUCTION, wide(scores.dtype))
    columns, inside, weights = _own_labels(labels, weight, ignored, start, scores)
    losses = (-scores.gather(1, columns).squeeze(1) * weights).where(inside, 0)
    if reduction != NO_REDUCTION:
        losses = losses.sum(dtype=total.dtype) / (total if reduction == MEAN else 1)
    return losses.to(scores.dtype), total.to(scores.dtype)


@ops.split_nll_backward.kernel
def split_nll_backward(
    grad: torch.Tensor, scores: torch.Tensor, labels: torch.Tensor, weight: torch.Tensor | None, reduction: int,
    ignored: int, total: torch.Tensor, start: int,
) -> torch.Tensor:  # fmt: skip
    columns, inside, weights = _own_labels(labels, weight, ignored, start, scores)
    rows = (-(grad / total if reduction == MEAN else grad) * weights).where(inside, 0)
    return scores.new_zeros(scores.shape).scatter_(1, columns, rows.unsqueeze(1))
