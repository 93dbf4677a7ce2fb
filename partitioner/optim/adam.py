"""Adam and AdamW."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from partitioner.optim.base import Optimizer, require
from partitioner.runtime import private
from partitioner.runtime.spec.updates import AdamStep


class Adam(Optimizer):
    """`torch.optim.Adam`, with one fused kernel for each parameter's update.

    Args:
        params: The parameters, or groups of them with options of their own.
        lr: The learning rate.
        betas: The rates at which the two moments decay.
        eps: The term that keeps the denominator from zero.
        weight_decay: The weight of the L2 penalty.
        amsgrad: It must be False.
        decoupled_weight_decay: Decay the weights directly, as AdamW does.
        options: `master_weights=True` updates 16-bit weights through a float32 copy, and `master_weights="8bit"`
            gives bfloat16 weights a correction of 8 bits instead. `foreach` and `fused` are accepted, and change
            nothing.

    Example:
        >>> optimizer = partitioner.optim.Adam(torch.nn.Linear(128, 128).parameters(), lr=1e-4)
    """

    _MOMENTS = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"amsgrad": amsgrad, "capturable": False, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, numbers | flags, options)

    def _check_numbers(self, group: dict[str, Any]) -> None:
        require(
            len(group["betas"]) == 2 and all(0 <= beta < 1 for beta in group["betas"]), group, "betas", "two in [0, 1)"
        )
        require(group["eps"] >= 0, group, "eps", "0 or more")

    def _advance(self, group: dict[str, Any], state: dict[str, Any], new: bool) -> AdamStep:
        with private.unrecorded():
            step = float(state.get("step", 0)) + 1
            state["step"] = torch.tensor(step, dtype=torch.float32 if step < 1 << 24 else torch.float64, device="cpu")
        numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        return AdamStep._make((*map(float, numbers), bool(group["decoupled_weight_decay"]), step, False, False, False))


class AdamW(Adam):
    """`torch.optim.AdamW`. It takes the arguments of `Adam`, and always decays the weights directly.

    Example:
        >>> optimizer = partitioner.optim.AdamW(torch.nn.Linear(128, 128).parameters(), lr=1e-4, master_weights=True)
    """

    _OWN = (*Adam._OWN, "decoupled_weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)


class Adam8bit(Adam):
    """`Adam` with both moments in 8 bits.

    It takes the arguments of `Adam`, and `block_size`. That is the number of values that share a scale, which is a
    power of two up to 2048, and 256 by default.

    Example:
        >>> optimizer = partitioner.optim.Adam8bit(torch.nn.Linear(128, 128).parameters(), lr=1e-4)
    """

    _CODED = True


class AdamW8bit(AdamW):
    """`AdamW` with both moments in 8 bits.

    It takes the arguments of `AdamW`, and `block_size`. That is the number of values that share a scale, which is a
    power of two up to 2048, and 256 by default.

    Example:
        >>> optimizer = partitioner.optim.AdamW8bit(torch.nn.Linear(128, 128).parameters(), lr=1e-4)
    """

    _CODED = True
