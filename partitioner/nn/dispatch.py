"""Line the tokens up by expert, with one sort."""

from __future__ import annotations

import torch


class Queues:
    """One for each expert in each group. First choices go before second ones, and earlier tokens before later ones.

    A request is one choice of one token, numbered as in a tensor of [k, groups, tokens].
    """

    def __init__(self, experts: torch.Tensor, count: int) -> None:
        groups, device = len(experts), experts.device
        keys = experts.permute(2, 0, 1) * groups + torch.arange(groups, device=device)[:, None]
        keys, self._requests = keys.flatten().sort(stable=True)
        edges = torch.searchsorted(keys, torch.arange(count * groups + 1, device=device))
        self._starts, self.lengths = edges[:-1].view(count, groups), edges.diff().view(count, groups)

    def padded(self, capacity: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The request in each of [experts, groups, capacity] places, and whether there really is one."""
        places = torch.arange(capacity, device=self._starts.device)
        positions = (self._starts[..., None] + places).clamp(max=len(self._requests) - 1)
        return self._requests[positions].flatten(), (places < self.lengths[..., None]).flatten()

    def all(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Every request, with those of no expert last, and where each expert's end."""
        return self._requests, self.lengths.sum(1).cumsum(0, dtype=torch.int32)

    def packed(self, capacity: int | None) -> tuple[torch.Tensor, list[int]]:
        """The requests that are served, and how many each expert has. It waits for the device."""
        if capacity:
            requests, filled = self.padded(capacity)
            return requests[filled], self.lengths.clamp(max=capacity).sum(1).tolist()
        sizes = self.lengths.sum(1).tolist()
        return self._requests[: sum(sizes)], sizes
