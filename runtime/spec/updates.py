"""The operands and the hyperparameters of the ops that update one parameter."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from partitioner.runtime.spec.coding import SIGNED, UNSIGNED
from partitioner.runtime.spec.ops import adam, sgd

GRAD, FIRST, SECOND, SCALE, HYPER, SHOWN, THIRD = range(1, 8)
BOOKS = SIGNED, UNSIGNED  # of the first and the second moment
MAX_TOGETHER = 256  # updates in one launch
Maybe = torch.Tensor | None


class AdamStep(NamedTuple):
    """The hyperparameters of one step of Adam, which are run-time inputs of a schedule."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    step: float
    foreach: bool  # whether eager would use the foreach kernels, which round differently on CUDA
    maximize: bool = False
    fused: bool = False  # whether eager would use its fused kernel, which rounds 16-bit state only at the end

    @property
    def step_size(self) -> float:
        return float(self.lr / (1 - self.beta1**self.step))

    @property
    def root_correction(self) -> float:
        return float((1 - self.beta2**self.step) ** 0.5)

    @property
    def constants(self) -> tuple[float, ...]:
        """For the fused kernels."""
        penalty, decay = (0.0, 1 - self.lr * self.weight_decay) if self.decoupled else (self.weight_decay, 1.0)
        weights = 1 - self.beta1, self.beta2, 1 - self.beta2
        return penalty, self.step_size, decay, *weights, 1 / self.root_correction, self.eps


class SgdStep(NamedTuple):
    """The hyperparameters of one step of SGD, which are run-time inputs of a schedule."""

    lr: float
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    foreach: bool
    maximize: bool = False
    fused: bool = False

    @property
    def constants(self) -> tuple[float, ...]:
        return self.weight_decay, self.lr, self.momentum, 1 - self.dampening, float(self.nesterov), 0.0, 0.0, 0.0


Hyper = AdamStep | SgdStep


class Update(NamedTuple):
    """The operands of one parameter's update."""

    param: torch.Tensor  # the weight, a float32 master copy, the int8 corrections of `shown`, or rows with both parts
    grad: torch.Tensor  # it is multiplied by `scale`, and is left unchanged
    first: Maybe  # the moments
    second: Maybe
    scale: Maybe
    h: Hyper
    shown: Maybe = None  # with a master copy or corrections: the model's own 16-bit weight, which is written too
    third: Maybe = None  # for AMSGrad: the largest second moment so far, which is never coded

    @property
    def target(self) -> Callable[..., None]:
        return adam if isinstance(self.h, AdamStep) else sgd

    @property
    def weight(self) -> torch.Tensor:
        """The one that the model sees."""
        return self.param if self.shown is None else self.shown

    @property
    def split(self) -> bool:
        """Whether the weight is kept in 24 bits."""
        return self.param.dtype.itemsize == 1

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [t for t in (self.param, self.grad, self.first, self.second, self.shown, self.third) if t is not None]

    @property
    def plain(self) -> bool:
        """Whether the state is as `torch.optim` would keep it."""
        alone = self.shown is None and not self.split
        return alone and (self.first is None or self.first.dtype == self.param.dtype)

    @property
    def rounds_often(self) -> bool:
        """Whether eager would round each intermediate result to 16 bits."""
        return self.plain and self.param.dtype.itemsize == 2 and not self.h.fused

    def detached(self) -> Update:
        return Update._make(item.detach() if isinstance(item, torch.Tensor) else item for item in self)
