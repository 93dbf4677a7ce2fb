"""Tensors stored by a code book: the format, and its plain PyTorch twins.

A coded tensor is a matrix of bytes with one row per block: a float32 scale, then the codes, of which two
4-bit ones share a byte, low half first. A value is its code's entry in the book times the scale. The scale is
the block's value of largest magnitude, sign included, so that value is exact and coding twice changes nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from partitioner.runtime.kernels.books import UNSIGNED, Book
from partitioner.runtime.spec.tensor_layout import TensorLayout

SCALE_BYTES = 4
STATE_BLOCK, MAX_BLOCK = 256, 2048
BLOCKS = tuple(1 << power for power in range(MAX_BLOCK.bit_length()))
FULL_STATE = "_partitioner_full_state"  # an attribute of a parameter whose optimizer state is never coded
MIN_CODED_NUMEL = 4096  # a smaller tensor saves little, and biases and norms are sensitive
# Between these a scale has a reciprocal that is no denormal. Smaller blocks are zero, and larger moments are clamped.
TINY, HUGE = 2.0**-126, 2.0**123


@dataclass(frozen=True)
class Coding:
    """How a tensor is stored as codes, and what it is when decoded."""

    book: Book
    block: int
    numel: int
    dtype: torch.dtype  # of the values that it stands for

    @property
    def rows(self) -> TensorLayout:
        shape = -(-self.numel // self.block), SCALE_BYTES + self.block * self.book.bits // 8
        return TensorLayout.contiguous(torch.uint8, shape)

    @property
    def flat(self) -> TensorLayout:
        return TensorLayout(self.dtype, (self.numel,), (1,))


def block_of(rows: torch.Tensor | TensorLayout, bits: int = 8) -> int:
    return (rows.shape[1] - SCALE_BYTES) * 8 // bits


def join(scales: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return torch.cat([scales.reshape(-1, 1).contiguous().view(torch.uint8), codes], dim=1)


def encode_twin(values: torch.Tensor, book: Book, block: int) -> torch.Tensor:
    """Each value gets its nearest code. NaN becomes zero, and infinity the largest value allowed."""
    finite = values.flatten().float().nan_to_num(0).clamp(-HUGE, HUGE)
    blocks = torch.nn.functional.pad(finite, (0, -len(finite) % block)).view(-1, block)
    low, high = blocks.aminmax(dim=1, keepdim=True)
    scales = torch.where(-low >= high, low, high)
    usable = scales.abs() >= TINY
    entries = book.on(values.device)
    codes = torch.bucketize((blocks / scales).where(usable, 0), (entries[:-1] + entries[1:]) / 2, out_int32=True)
    if book is UNSIGNED:  # a second moment that became zero would leave only eps to divide by
        codes = codes.maximum((blocks > 0) & usable)
    if book.bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return join(scales.where(usable, 0), codes.to(torch.uint8))


def decode_twin(rows: torch.Tensor, book: Book, numel: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    scales, codes = rows[:, :SCALE_BYTES].flatten().clone().view(torch.float32), rows[:, SCALE_BYTES:].int()
    if book.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    return (book.on(rows.device)[codes] * scales.unsqueeze(1)).flatten()[:numel].to(dtype)
