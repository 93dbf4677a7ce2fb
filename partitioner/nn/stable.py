"""An embedding that trains well beside 8-bit optimizer state."""

from __future__ import annotations

from typing import Any

import torch

from partitioner.runtime.spec.coding import FULL_STATE


class StableEmbedding(torch.nn.Embedding):
    """The embedding of Dettmers et al., with Xavier-uniform weights, a LayerNorm, and 32-bit optimizer state.

    Add position embeddings after it.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The size of a row.
        args: The other arguments of `torch.nn.Embedding`.
        kwargs: The same, by name.

    Example:
        >>> partitioner.nn.StableEmbedding(1000, 16)(torch.tensor([3, 7])).shape
        torch.Size([2, 16])
    """

    def __init__(self, num_embeddings: int, embedding_dim: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_embeddings, embedding_dim, *args, **kwargs)
        self.norm = torch.nn.LayerNorm(embedding_dim, device=self.weight.device, dtype=self.weight.dtype)
        self.register_load_state_dict_post_hook(_mark)  # type: ignore[no-untyped-call]
        _mark(self)

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.weight)
        if self.padding_idx is not None:
            torch.nn.init.zeros_(self.weight[self.padding_idx])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _mark(self)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        _mark(self)
        normed: torch.Tensor = self.norm(super().forward(input))
        return normed


def _mark(embedding: torch.nn.Module, *_: Any) -> None:
    """Copying, loading and tying can each replace the parameter, and the mark with it."""
    for param in embedding.parameters(recurse=False):
        setattr(param, FULL_STATE, True)
