"""How tensors are stored in fewer bits.

A coded tensor is a matrix of bytes with one row per block: a float32 scale, then the codes, of which two
4-bit ones share a byte, low half first. A value is its code's entry in the book times the scale. The scale is
the block's value of largest magnitude, sign included, so that value is exact and coding twice changes nothing.

Weights in 24 bits have rows too, but no scale and no book: `kernels/split.py` describes them. A saved activation is
packed in a simpler way, which `kernels/int8.py` describes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from partitioner.runtime.spec.tensor_layout import TensorLayout

Array = np.ndarray[Any, Any]
DECADES = 7
ACTIVATION_BLOCK = 256
SCALE_BYTES = 4
STATE_BLOCK, MAX_BLOCK = 256, 2048
SPLIT_BLOCK, MAX_CORRECTION = 256, 127
BLOCKS = tuple(1 << power for power in range(MAX_BLOCK.bit_length()))
FULL_STATE = "_partitioner_full_state"  # an attribute of a parameter whose optimizer state is never coded
MIN_CODED_NUMEL = 4096  # a smaller tensor saves little, and biases and norms are sensitive


class Book:
    """The values between -1 and 1 that a code can stand for: 16 or 256 rising ones, with 0 and 1 among them."""

    def __init__(self, name: str, values: Array) -> None:
        self.name, self.values = name, np.asarray(values, dtype=np.float32)
        self.bits = (len(self.values) - 1).bit_length()
        self.tensors: dict[torch.device, torch.Tensor] = {}  # copies of the values, which kernels make as they need

    @property
    def edges(self) -> Array:
        """Where each code ends and the next begins."""
        edges: Array = (self.values[:-1] + self.values[1:]) / 2
        return edges


def _dynamic(signed: bool) -> Book:
    """The dynamic tree of Dettmers et al.: each decade is cut evenly, into twice the cells of the one below."""
    values = [0.0, 1.0]
    for decade in range(DECADES):
        cuts = torch.linspace(0.1, 1, 2 ** (decade + (not signed)) + 1, dtype=torch.float32, device="cpu")
        centres = ((cuts[:-1] + cuts[1:]) / 2 * 10.0 ** (decade - DECADES + 1)).tolist()
        values += centres + [-centre for centre in centres if signed]
    return Book("signed dynamic" if signed else "unsigned dynamic", np.sort(values))


SIGNED, UNSIGNED = _dynamic(True), _dynamic(False)
SPLIT = Book("bfloat16 with a correction", np.zeros(1))  # it only names that format
SPLIT.bits = 24


def linear(bits: int) -> Book:
    half = 1 << (bits - 1)
    return Book("linear", np.arange(1 - half, half + 1) / half)


@dataclass(frozen=True)
class Coding:
    """How a tensor is stored as codes, and what it is when decoded."""

    book: Book
    block: int
    numel: int
    dtype: torch.dtype  # of the values that it stands for

    @property
    def rows(self) -> TensorLayout:
        shape = -(-self.numel // self.block), SCALE_BYTES * (self.book is not SPLIT) + self.block * self.book.bits // 8
        return TensorLayout.contiguous(torch.uint8, shape)

    @property
    def flat(self) -> TensorLayout:
        return TensorLayout(self.dtype, (self.numel,), (1,))


def split_coding(numel: int) -> Coding:
    return Coding(SPLIT, SPLIT_BLOCK, numel, torch.float32)


def block_of(rows: torch.Tensor | TensorLayout, bits: int = 8) -> int:
    return SPLIT_BLOCK if rows.shape[1] == 3 * SPLIT_BLOCK else (rows.shape[1] - SCALE_BYTES) * 8 // bits


def block_for(rows: TensorLayout, numel: int) -> int:
    """The same without the book, from the number of values."""
    return next(block for block in BLOCKS if block * rows.shape[0] >= numel and block >= block_of(rows))


def packed_bytes(numel: int, dtype: torch.dtype) -> int:
    """Of a mask in bits, or of an activation in 8 bits."""
    return -(-numel // 8) if dtype is torch.bool else SCALE_BYTES * -(-numel // ACTIVATION_BLOCK) + numel
