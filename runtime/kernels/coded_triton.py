"""Triton kernels that decode the format in `spec/coding.py`, and that pack masks into bits."""

import torch
import triton
import triton.language as tl

from partitioner.runtime.kernels.books import entries_on
from partitioner.runtime.spec import coding
from partitioner.runtime.spec.coding import Book

TILE = 2048  # values per program
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
_SCALE_BYTES = tl.constexpr(coding.SCALE_BYTES)


@triton.jit
def narrowed(x: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """A float32 in the pointer's dtype."""
    if pointer.dtype.element_ty == tl.bfloat16:
        # Round with integers: the interpreter's own conversion truncates.
        bits = x.to(tl.uint32, bitcast=True)
        nearest = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(pointer.dtype.element_ty)
    return result


@triton.jit
def load_scales(rows: tl.tensor, starts: tl.tensor, present: tl.tensor) -> tl.tensor:
    """A byte at a time, since a row need not be aligned."""
    byte = tl.arange(0, _SCALE_BYTES)[None, :]
    parts = tl.load(rows + starts + byte, mask=present, other=0).to(tl.int32) << (8 * byte)
    return tl.sum(parts, axis=1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def decode_kernel(
    values: tl.tensor, rows: tl.tensor, book: tl.tensor, numel: tl.int64, first_block: tl.int64, BITS: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    blocks = (first_block + tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    within = tl.arange(0, BLOCK)[None, :]
    present, starts = blocks * BLOCK < numel, blocks * (BLOCK * BITS // 8 + _SCALE_BYTES)
    codes = tl.load(rows + starts + _SCALE_BYTES + within * BITS // 8, mask=present, other=0).to(tl.int32)
    if BITS == 4:
        codes = (codes >> (4 * (within % 2))) & 15
    x = tl.load(book + codes) * load_scales(rows, starts, present)
    offsets = blocks * BLOCK + within
    tl.store(values + offsets, narrowed(x, values), mask=offsets < numel)


@triton.jit
def bits_kernel(
    flags: tl.tensor, bits: tl.tensor, numel: tl.int64, first_byte: tl.int64, PACK: tl.constexpr, ROWS: tl.constexpr
) -> None:
    places = (first_byte + tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    bit = tl.arange(0, 8)[None, :]
    offsets = places * 8 + bit
    if PACK:
        parts = (tl.load(flags + offsets, mask=offsets < numel, other=0) != 0).to(tl.int32) << bit
        tl.store(bits + places, tl.sum(parts, axis=1, keep_dims=True).to(tl.uint8), mask=places * 8 < numel)
    else:
        byte = tl.load(bits + places, mask=places * 8 < numel, other=0).to(tl.int32)
        tl.store(flags + offsets, ((byte >> bit) & 1).to(tl.uint8), mask=offsets < numel)


def decode(values: torch.Tensor, rows: torch.Tensor, book: Book, first_block: int = 0) -> None:
    block = coding.block_of(rows, book.bits)
    grid = (triton.cdiv(len(rows) - first_block, TILE // block),)
    operands = values, rows, entries_on(book, rows.device), len(values), first_block
    decode_kernel[grid](*operands, book.bits, block, TILE // block, **OPTIONS)


def convert_bits(flags: torch.Tensor, bits: torch.Tensor, pack: bool, first_byte: int = 0) -> None:
    grid = (triton.cdiv(len(bits) - first_byte, TILE // 8),)
    bits_kernel[grid](flags.view(torch.uint8), bits, len(flags), first_byte, pack, TILE // 8, **OPTIONS)
