"""Adam and AdamW in PyTorch ops. This runs on the device, and is the twin of the CPU kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from partitioner.runtime import private


class AdamStep(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    step: float
    foreach: bool  # whether eager would use the foreach kernels, which round differently on CUDA

    @property
    def step_size(self) -> float:
        return float(self.lr / (1 - self.beta1**self.step))

    @property
    def root_correction(self) -> float:
        return float((1 - self.beta2**self.step) ** 0.5)


def adam(
    param: torch.Tensor,
    grad: torch.Tensor,
    mean: torch.Tensor,
    square: torch.Tensor,
    scale: torch.Tensor | None,
    h: AdamStep,
    scratch: torch.Tensor | None = None,
) -> torch.Tensor:
    """Update one parameter and its moments with eager's arithmetic, bit for bit.

    The gradient is cast to the parameter's dtype and multiplied by `scale`, and is left unchanged.
    Returns the one temporary that this needs, so that plans and ledgers count it.
    """

    def apply(name: str, *operands: Any, **options: Any) -> None:
        if h.foreach:
            lists = ([x] if isinstance(x, torch.Tensor) else x for x in operands)
            private.foreach(name)(*lists, **options)
        else:
            getattr(operands[0], name)(*operands[1:], **options)

    scratch = torch.empty_like(param) if scratch is None else scratch
    penalty = h.weight_decay != 0 and not h.decoupled
    if scale is not None or penalty or grad.dtype != param.dtype:
        grad = scratch.copy_(grad)
    if scale is not None:
        grad.mul_(scale)
    if penalty:
        apply("add_", grad, param, alpha=h.weight_decay)
    elif h.weight_decay != 0:
        apply("mul_", param, 1 - h.lr * h.weight_decay)
    apply("lerp_", mean, grad, 1 - h.beta1)
    apply("mul_", square, h.beta2)
    apply("addcmul_", square, grad, grad, value=1 - h.beta2)
    torch.sqrt(square, out=scratch)
    apply("div_", scratch, h.root_correction)
    apply("add_", scratch, h.eps)
    apply("addcdiv_", param, mean, scratch, value=-h.step_size)
    return scratch
