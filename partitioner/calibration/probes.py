"""Small models that between them use the common ops, at sizes from those that fit a cache to those that do not."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

HEAD_WIDTH = 64


class Probe(NamedTuple):
    """A model to time, and a batch for it."""

    model: nn.Module
    inputs: torch.Tensor


class _Dense(nn.Module):
    """Times matmuls, norms and elementwise ops."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.gate, self.scale = nn.Linear(width, width, bias=False), nn.Parameter(torch.ones(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + functional.dropout(self.down(functional.gelu(self.up(self.norm(x)))), 0.1)
        x = self.scale * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        x = functional.silu(self.gate(x)) * x
        mixed: torch.Tensor = torch.tanh(0.5 * x + x.pow(3.0)) - torch.sigmoid(x) / 2 + x.relu()
        return mixed


class _Attention(nn.Module):
    """Times attention and the ops around it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            part.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for part in self.project(x).chunk(3, -1)
        )
        half = HEAD_WIDTH // 2
        turned = query * 0.5 + torch.cat((-query[..., half:], query[..., :half]), -1)
        fused = sum(functional.scaled_dot_product_attention(turned, key, value, is_causal=c) for c in (False, True))
        by_hand = functional.dropout((query @ key.transpose(-1, -2) / 8).softmax(-1), 0.1) @ value
        mixed: torch.Tensor = (fused + by_hand).transpose(1, 2).flatten(2)
        return mixed


class _Tokens(nn.Module):
    """Times an embedding and the loss over a vocabulary."""

    def __init__(self, width: int, words: int) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(self.head(self.table(tokens)), tokens)


def _images(channels: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(3, 2, 1), nn.Conv2d(channels, 2 * channels, 3, padding=1), nn.GroupNorm(8, 2 * channels)),
        *(nn.Conv2d(2 * channels, channels, 1), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1)),
    )


def _rows(rows: int, width: int) -> torch.Tensor:
    return torch.randn(rows // 256 or 1, min(rows, 256), width, requires_grad=True)


# Each takes a number of rows and a width.
PROBES: dict[str, Callable[[int, int], Probe]] = {
    "dense layers": lambda rows, width: Probe(_Dense(width), _rows(rows, width)),
    "attention": lambda rows, width: Probe(_Attention(width), _rows(rows, width)),
    "tokens": lambda rows, width: Probe(_Tokens(width, 16 * width), torch.randint(16 * width, (rows,))),
    "convolutions": lambda rows, width: Probe(
        _images(width // 8), torch.randn(rows // 128 or 1, width // 8, 40, 40, requires_grad=True)
    ),
}
SIZES = {
    "cpu": ((32, 64), (256, 256), (256, 1024), (1024, 512), (2048, 768), (4096, 640)),
    "gpu": ((32, 64), (1024, 512), (2048, 2048), (8192, 1024), (8192, 2048)),
}
