"""A mixture of experts."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from partitioner import files
from partitioner.driver.devices import calling_owner
from partitioner.nn import grouped
from partitioner.nn.checks import number, whole_number
from partitioner.nn.dispatch import Queues
from partitioner.nn.routers import ROUTERS, Choices
from partitioner.runtime import private

MAX_EXPERTS = 1 << 14


class Routing(NamedTuple):
    """Where a mixture sent the tokens of one call, and the loss that evens that out."""

    loss: torch.Tensor  # the balance loss, already weighted: add it to yours
    load: torch.Tensor  # for each expert, the tokens that asked for it
    dropped: torch.Tensor  # those that it had no room for
    importance: torch.Tensor  # the sum of their gates


class Expert(nn.Sequential):
    """The default expert, which is an MLP with one hidden layer."""

    def __init__(self, width: int, hidden: int, dropout: float, **factory: Any) -> None:
        up, down = nn.Linear(width, hidden, False, **factory), nn.Linear(hidden, width, False, **factory)
        super().__init__(up, nn.ReLU(), nn.Dropout(dropout), down)

    @property
    def draws(self) -> bool:
        return any(isinstance(layer, nn.Dropout) and layer.training and layer.p for layer in self)


def _is_untouched(module: nn.Module, kind: type) -> bool:
    return type(module) is kind and "forward" not in vars(module) and not private.has_module_hooks(module)


def _outline(expert: Any) -> Hashable:
    """The same for usual experts that can run as one. None for any that has to be called."""
    kinds = nn.Linear, nn.ReLU, nn.Dropout, nn.Linear
    if not (_is_untouched(expert, Expert) and len(expert) == len(kinds) and all(map(_is_untouched, expert, kinds))):
        return None
    up, _, dropout, down = expert
    if any(layer.bias is not None or private.is_flattenable(layer.weight) for layer in (up, down)):
        return None
    return dropout.p * dropout.training, *((layer.weight.shape, layer.weight.dtype) for layer in (up, down))


class Experts(nn.ModuleList):
    """A mixture's experts. Each is called on the rows that were routed to it."""

    def forward(self, rows: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        """Each takes its `sizes` of the rows."""
        owner = None if torch.compiler.is_compiling() else calling_owner()
        if owner is not None and owner.recorder.exchange is not None:
            return owner.recorder.exchange.serve(self, rows, sizes)
        return torch.cat([expert(part) for expert, part in zip(self, rows.split(sizes), strict=True)])

    @property
    def run_as_one(self) -> bool:
        """Whether `together` gives what calling them would, since nobody has changed, wrapped or hooked any."""
        outlines = set(map(_outline, self))
        return len(outlines) == 1 and None not in outlines and _is_untouched(self, Experts)

    def together(self, rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        """Each takes the rows up to its end, which stays on the device. Any after the last get zeros."""
        experts: list[Any] = list(self)
        hidden = grouped.linear(rows, ends, [expert[0].weight for expert in experts]).relu()
        return grouped.linear(experts[0][2](hidden), ends, [expert[3].weight for expert in experts])


class MoE(nn.Module):
    """A mixture of experts. Capacity and balance are reckoned for each sequence.

    Args:
        width: The size of a token.
        experts: A number of ReLU MLPs without biases, up to 16,384. It may instead be a list of your own modules, which
            must treat each row on its own.
        hidden: The inner width of those MLPs. The default is four times `width`.
        router: "switch", "gshard" or "noisy".
        k: The number of experts for a token, with the "noisy" router. The default is 2.
        capacity_factor: An expert serves up to this times `k` times an even share of the tokens, rounded up. None drops
            no token.
        balance: The weight of the balance loss. The default is 0.1 for "noisy", and 0.01 for the others.
        dropout: The rate of dropout inside those MLPs.
        jitter: In training, the router's input is scaled by a random factor within this of 1.
        device: Where to make the parameters.
        dtype: Their dtype. The router computes in float32 whatever it is.

    Example:
        >>> moe = partitioner.nn.MoE(width=16, experts=4)
        >>> y, routing = moe(torch.randn(2, 10, 16))
        >>> (y.square().mean() + routing.loss).backward()
    """

    def __init__(
        self,
        width: int,
        experts: int | Iterable[nn.Module],
        *,
        hidden: int | None = None,
        router: str = "switch",
        k: int | None = None,
        capacity_factor: float | None = 1.25,
        balance: float | None = None,
        dropout: float = 0.0,
        jitter: float = 0.0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if router not in ROUTERS:
            raise ValueError(f"there is no router {str(router)[:60]!r}. {files.choices(str(router), ROUTERS)}")
        kind, factory = ROUTERS[router], {"device": device, "dtype": dtype}
        self.width = whole_number("width", width)
        self.capacity_factor = capacity_factor
        self._capacity(1, 1, 1)
        self.balance = kind.usual_balance if balance is None else number("balance", balance)
        self.jitter = number("jitter", jitter, below=1)
        if isinstance(experts, nn.Module) and not isinstance(experts, nn.ModuleList):
            raise TypeError("experts must be a number or a list of modules, one for each, not one module.")
        if isinstance(experts, Iterable) and not isinstance(experts, str):
            if hidden is not None or dropout:
                raise ValueError("hidden and dropout shape the usual experts. Build them into your own.")
            self.experts = Experts(experts)
            whole_number("experts", len(self.experts), MAX_EXPERTS)
        else:
            hidden, count = (
                whole_number("hidden", 4 * width if hidden is None else hidden),
                whole_number("experts", experts, MAX_EXPERTS),
            )
            self.experts = Experts(Expert(width, hidden, dropout, **factory) for _ in range(count))
        self.router = kind(width, len(self.experts), kind.usual_k if k is None else whole_number("k", k), **factory)

    def extra_repr(self) -> str:
        return f"k={self.router.k}, capacity_factor={self.capacity_factor}, balance={self.balance}"

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> tuple[torch.Tensor, Routing]:
        """Route each token to its experts.

        Args:
            x: Tokens, of shape `[..., tokens, width]`.
            mask: False or 0 for padding, which takes no expert's room and has no part in the loss.

        Returns:
            The output, which is zero for a token that no expert serves, and the routing. That has the weighted balance
            `loss`, and each expert's `load`, `dropped` and `importance`.
        """
        if x.dim() < 2 or x.shape[-1] != self.width:
            raise ValueError(f"MoE takes [..., tokens, {self.width}], not {list(x.shape)}.")
        if mask is not None and mask.shape != x.shape[:-1]:
            raise ValueError(f"the mask must be {list(x.shape[:-1])}, with one value a token, not {list(mask.shape)}.")
        groups, tokens, count = math.prod(x.shape[:-2]), x.shape[-2], len(self.experts)
        experts, gates, imbalance = self._choose(x.reshape(groups, tokens, self.width), mask)
        queues, capacity = Queues(experts, count), self._capacity(tokens, self.router.k, count)
        y = self._serve(x.reshape(groups * tokens, self.width), queues, gates, capacity)
        overflow = (queues.lengths - (tokens if capacity is None else capacity)).clamp(min=0)
        importance = gates.new_zeros(count + 1).index_add(0, experts.flatten(), gates.detach().flatten())[:count]
        loss = imbalance.sum() * (self.balance / max(groups, 1))
        return y.view(*x.shape[:-1], y.shape[-1]), Routing(loss, queues.lengths.sum(1), overflow.sum(1), importance)

    def _capacity(self, tokens: int, k: int, count: int) -> int | None:
        if self.capacity_factor is None:
            return None
        if not number("capacity_factor", self.capacity_factor):
            raise ValueError("capacity_factor=0 would drop every token. None drops none.")
        return min(tokens, max(1, math.ceil(round(k * tokens * self.capacity_factor / count, 6))))

    def _choose(self, x: torch.Tensor, mask: torch.Tensor | None) -> Choices:
        """In float32 at least: rounding a router's logits to 16 bits makes training unstable."""
        kind = x.device.type
        mixed = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        with torch.autocast(kind, enabled=False) if mixed else contextlib.nullcontext():
            x = x.to(torch.promote_types(x.dtype, torch.float32))
            if self.training and self.jitter:
                x = x * torch.empty_like(x).uniform_(1 - self.jitter, 1 + self.jitter)
            if mask is None:
                choices: Choices = self.router(x, x.new_ones(*x.shape[:2], 1))
                return choices
            real = mask.reshape(*x.shape[:2], 1) != 0
            choices = self.router(x, real.to(x.dtype))
            return Choices(choices.experts.where(real, len(self.experts)), *choices[1:])

    def _serve(self, rows: torch.Tensor, queues: Queues, gates: torch.Tensor, capacity: int | None) -> torch.Tensor:
        total, sizes, ends = len(rows), None, None
        if capacity is None and self.experts.run_as_one:
            requests, ends = queues.all()
            sources = requests % max(total, 1)
            targets = sources.where(torch.arange(len(requests), device=rows.device) < ends[-1], total)
        elif capacity is None or self._may_pack(rows, gates):
            requests, sizes = queues.packed(capacity)
            sources = targets = requests % max(total, 1)
        else:  # an empty place works on some token, and its result goes to a row that is thrown away
            requests, filled = queues.padded(capacity)
            sources = requests % max(total, 1)
            targets = sources.where(filled, total)
        inputs = rows.index_select(0, sources)
        sizes = sizes or [len(inputs) // len(self.experts)] * len(self.experts)
        outputs: torch.Tensor = self.experts(inputs, sizes) if ends is None else self.experts.together(inputs, ends)
        weights = gates.permute(2, 0, 1).flatten().index_select(0, requests).to(outputs.dtype)
        return outputs.new_zeros(total + 1, outputs.shape[1]).index_add_(0, targets, outputs * weights[:, None])[:total]

    def _may_pack(self, rows: torch.Tensor, gates: torch.Tensor) -> bool:
        """Eager on a CPU waits for nothing, so it can skip the empty places, where that changes no result."""
        eager = rows.is_cpu and type(gates) is torch.Tensor and not torch.compiler.is_compiling()
        return eager and all(type(expert) is Expert and not expert.draws for expert in self.experts)
