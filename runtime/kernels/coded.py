"""Coding and decoding by a code book, in plain PyTorch. These are the twins of the fast kernels."""

from __future__ import annotations

import torch

from partitioner.runtime.kernels import split
from partitioner.runtime.kernels.books import entries_on
from partitioner.runtime.spec.coding import SCALE_BYTES, SPLIT, UNSIGNED, Book

# Between these a scale has a reciprocal that is no denormal. Smaller blocks are zero, and larger moments are clamped.
TINY, HUGE = 2.0**-126, 2.0**123


def join(scales: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return torch.cat([scales.reshape(-1, 1).contiguous().view(torch.uint8), codes], dim=1)


def encode_twin(values: torch.Tensor, book: Book, block: int) -> torch.Tensor:
    """Each value gets its nearest code. NaN becomes zero, and infinity the largest value allowed."""
    if book is SPLIT:
        return split.to_rows(values)
    finite = values.flatten().float().nan_to_num(0).clamp(-HUGE, HUGE)
    blocks = torch.nn.functional.pad(finite, (0, -len(finite) % block)).view(-1, block)
    low, high = blocks.aminmax(dim=1, keepdim=True)
    scales = torch.where(-low >= high, low, high)
    usable = scales.abs() >= TINY
    entries = entries_on(book, values.device)
    codes = torch.bucketize((blocks / scales).where(usable, 0), (entries[:-1] + entries[1:]) / 2, out_int32=True)
    if book is UNSIGNED:  # a second moment that became zero would leave only eps to divide by
        codes = codes.maximum((blocks > 0) & usable)
    if book.bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return join(scales.where(usable, 0), codes.to(torch.uint8))


def decode_twin(rows: torch.Tensor, book: Book, numel: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    if book is SPLIT:
        return split.from_rows(rows, numel).to(dtype)
    scales, codes = rows[:, :SCALE_BYTES].flatten().clone().view(torch.float32), rows[:, SCALE_BYTES:].int()
    if book.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    return (entries_on(book, rows.device)[codes] * scales.unsqueeze(1)).flatten()[:numel].to(dtype)
