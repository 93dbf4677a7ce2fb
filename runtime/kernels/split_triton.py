"""Triton kernels between float32 and the two parts that `split.py` describes."""

import torch
import triton
import triton.language as tl

from partitioner.runtime.kernels.coded_triton import OPTIONS, TILE, narrowed
from partitioner.runtime.spec import coding

_BLOCK, _MOST = tl.constexpr(coding.SPLIT_BLOCK), tl.constexpr(coding.MAX_CORRECTION)


@triton.jit
def in_rows(rows: tl.tensor, offsets: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to both parts of some values."""
    block, within = offsets // _BLOCK, offsets % _BLOCK
    high = rows.to(tl.pointer_type(tl.bfloat16)) + block * (3 * _BLOCK // 2) + within
    return high, rows.to(tl.pointer_type(tl.int8)) + block * (3 * _BLOCK) + 2 * _BLOCK + within


@triton.jit
def load_split(high: tl.tensor, low: tl.tensor, inside: tl.tensor) -> tl.tensor:
    bits = tl.load(high, mask=inside, other=0.0).to(tl.int16, bitcast=True).to(tl.int32)
    size, steps = bits & 0x7FFF, tl.load(low, mask=inside, other=0).to(tl.int32)
    return ((bits << 16) + (tl.where((size > 0) & (size < 0x7F80), steps, 0) << 8)).to(tl.float32, bitcast=True)


@triton.jit
def store_split(high: tl.tensor, low: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    nearest = narrowed(values, high)
    bits = nearest.to(tl.int16, bitcast=True).to(tl.int32)
    steps = tl.minimum(tl.maximum((values.to(tl.int32, bitcast=True) - (bits << 16) + 128) >> 8, -_MOST), _MOST)
    tl.store(high, nearest, mask=inside)
    tl.store(low, tl.where((bits & 0x7FFF) < 0x7F80, steps, 0).to(tl.int8), mask=inside)


@triton.jit
def decode_kernel(values: tl.tensor, rows: tl.tensor, numel: tl.int64, TILE: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    high, low = in_rows(rows, offsets)
    tl.store(values + offsets, load_split(high, low, offsets < numel), mask=offsets < numel)


def decode(values: torch.Tensor, rows: torch.Tensor) -> None:
    decode_kernel[(triton.cdiv(len(values), TILE),)](values, rows, len(values), TILE, **OPTIONS)
