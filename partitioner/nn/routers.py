"""Which experts each token asks for. Tokens come as [groups, tokens, width], and `real` is 0 for padding."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn
from torch.nn import functional

MIN_NOISE = 1e-6  # a standard deviation that is divided by
_TINY = 1e-10


class Choices(NamedTuple):
    """The experts that each token asks for, and the weight that it gives each."""

    experts: torch.Tensor  # [groups, tokens, k], best first. The number of experts stands for none.
    gates: torch.Tensor
    imbalance: torch.Tensor  # of each group


class Router(nn.Module):
    """The base of the routers, which score each token against each expert."""

    usual_k: ClassVar[int]
    usual_balance: ClassVar[float]

    def __init__(self, width: int, count: int, k: int, **factory: Any) -> None:
        super().__init__()
        self.count, self.k = count, k
        self.weight = nn.Parameter(torch.empty(count, width, **factory))
        self._finish()
        self.reset_parameters()

    def _finish(self) -> None:
        if self.k != self.usual_k or self.k > self.count:
            raise ValueError(
                f"this router sends a token to {self.usual_k} experts, so it needs k={self.usual_k} and at least that "
                f'many, not k={self.k} of {self.count}. router="noisy" takes any k.'
            )

    def reset_parameters(self) -> None:
        """The Switch paper's variance, a tenth of the usual one."""
        nn.init.normal_(self.weight, std=(0.1 / self.weight.shape[1]) ** 0.5)

    def _spread(self, experts: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Each expert's sum of the values of the tokens that chose it, for each group."""
        totals = values.new_zeros(*values.shape[:2], self.count)
        return totals.scatter(2, experts, values).sum(1)

    def _agreement(self, first: torch.Tensor, probabilities: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """The sum over experts of their share of the first choices, times their mean probability."""
        products = self._spread(first, real) * (probabilities * real).sum(1)
        return products.sum(1) / real.sum((1, 2)).clamp(min=1).square()


def _project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, weight.to(x.dtype))


class Switch(Router):
    """Fedus, Zoph and Shazeer, 2021."""

    usual_k, usual_balance = 1, 0.01

    def forward(self, x: torch.Tensor, real: torch.Tensor) -> Choices:
        probabilities = _project(x, self.weight).softmax(-1)
        gates, experts = probabilities.max(-1, keepdim=True)
        return Choices(experts, gates, self._agreement(experts, probabilities, real) * self.count)


class GShard(Router):
    """Lepikhin et al., 2020. In training, a second choice stands with a probability of twice its gate."""

    usual_k, usual_balance = 2, 0.01

    def forward(self, x: torch.Tensor, real: torch.Tensor) -> Choices:
        probabilities = _project(x, self.weight).softmax(-1)
        gates, experts = probabilities.topk(2)
        gates = gates / gates.sum(-1, keepdim=True)
        first, second = experts.split(1, -1)
        if self.training:
            chance = 2 * gates[..., 1:].detach()
            second = second.masked_fill(chance <= torch.rand(chance.shape, device=x.device), self.count)
        # The paper's loss is this over the square of the number of experts. At this scale one weight suits any number.
        imbalance = self._agreement(first, probabilities, real) * self.count
        return Choices(torch.cat([first, second], -1), gates, imbalance)


class Noisy(Router):
    """Shazeer et al., 2017."""

    usual_k, usual_balance = 2, 0.1

    def _finish(self) -> None:
        if self.k >= self.count:
            raise ValueError(f"the noisy router needs more experts than k, and has {self.count} for k={self.k}.")
        self.noise_weight = nn.Parameter(torch.empty_like(self.weight))

    def reset_parameters(self) -> None:
        """Only noise chooses at first, so the load starts even."""
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.noise_weight)

    def forward(self, x: torch.Tensor, real: torch.Tensor) -> Choices:
        clean, deviation = _project(x, self.weight), functional.softplus(_project(x, self.noise_weight))
        noisy = clean + torch.randn_like(clean) * deviation if self.training else clean
        best, ranked = noisy.topk(self.k + 1)
        experts, gates = ranked[..., :-1], best[..., :-1].softmax(-1)
        # With its own noise drawn afresh, an expert is chosen if it passes the k-th best of the others.
        last_in, first_out = best[..., -2:].split(1, -1)
        to_pass = torch.where(noisy >= last_in, first_out, last_in)
        load = (torch.special.ndtr((clean - to_pass) / deviation.clamp(min=MIN_NOISE)) * real).sum(1)
        return Choices(
            experts, gates, _squared_variation(self._spread(experts, gates * real)) + _squared_variation(load)
        )


def _squared_variation(totals: torch.Tensor) -> torch.Tensor:
    mean = totals.mean(-1, keepdim=True)
    return ((totals - mean).square() / (mean.square() + _TINY)).mean(-1)


ROUTERS: dict[str, type[Router]] = {"switch": Switch, "gshard": GShard, "noisy": Noisy}
