"""SGD."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from partitioner.optim.base import Optimizer, require
from partitioner.runtime.spec.updates import SgdStep


class SGD(Optimizer):
    """`torch.optim.SGD`, with one fused kernel for each parameter's update.

    Args:
        params: The parameters, or groups of them with options of their own.
        lr: The learning rate.
        momentum: The share of the last update that is carried on.
        dampening: The share of the gradient that is left out of the momentum.
        weight_decay: The weight of the L2 penalty.
        nesterov: Use Nesterov's momentum.
        options: `master_weights=True` updates 16-bit weights through a float32 copy, and `master_weights="8bit"`
            gives bfloat16 weights a correction of 8 bits instead. `foreach` and `fused` are accepted, and change
            nothing.

    Example:
        >>> optimizer = partitioner.optim.SGD(torch.nn.Linear(128, 128).parameters(), lr=1e-4, momentum=0.9)
    """

    _MOMENTS = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, numbers | {"nesterov": nesterov}, options)

    def _check_numbers(self, group: dict[str, Any]) -> None:
        require(group["momentum"] >= 0, group, "momentum", "0 or more")
        plain = group["momentum"] > 0 and not group["dampening"]
        require(plain or not group["nesterov"], group, "nesterov", "False without momentum, or with dampening")

    def _moments_of(self, group: dict[str, Any]) -> tuple[str, ...]:
        return self._MOMENTS if group["momentum"] else ()

    def _advance(self, group: dict[str, Any], state: dict[str, Any], new: bool) -> SgdStep:
        numbers = group["lr"], group["momentum"], 0 if new else group["dampening"], group["weight_decay"]
        return SgdStep._make((*map(float, numbers), bool(group["nesterov"]), False, False, False))


class SGD8bit(SGD):
    """`SGD` with its momentum in 8 bits.

    It takes the arguments of `SGD`, and `block_size`. That is the number of values that share a scale, which is a
    power of two up to 2048, and 256 by default.

    Example:
        >>> optimizer = partitioner.optim.SGD8bit(torch.nn.Linear(128, 128).parameters(), lr=1e-4, momentum=0.9)
    """

    _CODED = True
