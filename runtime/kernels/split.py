"""A float32 in 24 bits: its nearest bfloat16, and a correction of 8 bits. These are the twins of the fast kernels.

The correction counts 256ths of the bfloat16's last place, away from zero. It stops short of half a place, so the two
together round to that same bfloat16 again. After someone has written the bfloat16, a stale correction does no harm.
"""

from __future__ import annotations

import torch

from partitioner.runtime.spec.coding import MAX_CORRECTION, SPLIT_BLOCK


def split(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    values = values.float()
    high = values.to(torch.bfloat16)
    gap = values.view(torch.int32) - high.float().view(torch.int32)
    low = ((gap + 128) >> 8).clamp(-MAX_CORRECTION, MAX_CORRECTION).where(high.isfinite(), 0)
    return high, low.to(torch.int8)


def joined(high: torch.Tensor, low: torch.Tensor) -> torch.Tensor:
    steps = low.int().where(high.isfinite() & (high != 0), 0)
    return (high.float().view(torch.int32) + (steps << 8)).view(torch.float32)


def to_rows(values: torch.Tensor) -> torch.Tensor:
    """Both parts in one matrix of bytes. Each row has a block's bfloat16s, and then its corrections."""
    blocks = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % SPLIT_BLOCK)).view(-1, SPLIT_BLOCK)
    return torch.cat([part.view(torch.uint8) for part in split(blocks)], dim=1)


def from_rows(rows: torch.Tensor, numel: int) -> torch.Tensor:
    high, low = (part.contiguous() for part in rows.split(2 * SPLIT_BLOCK, dim=1))
    return joined(high.view(torch.bfloat16), low.view(torch.int8)).flatten()[:numel]
