"""Triton kernels for the format in `int8.py`. Both move each byte once, so memory bandwidth bounds them."""

import torch
import triton
import triton.language as tl

from partitioner.runtime.kernels.coded_triton import narrowed
from partitioner.runtime.spec.coding import ACTIVATION_BLOCK

ROWS = 8  # blocks per program
# Fused multiply-adds would round differently from the twins.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


@triton.jit
def quantize_kernel(
    values: tl.tensor, scales: tl.tensor, codes: tl.tensor, numel: tl.int64, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    offsets = rows[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = offsets < numel
    x = tl.load(values + offsets, mask=inside, other=0.0).to(tl.float32)
    # Magnitudes order as their bits do, with NaN on top. A float maximum would skip it.
    top = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1)
    scale = tl.math.div_rn(top.to(tl.float32, bitcast=True), tl.full((ROWS,), 127.0, tl.float32))
    nan = tl.full((ROWS,), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)
    scale = tl.where(top < 0x7F800000, scale, nan)
    usable = scale[:, None] > 0
    divisor = tl.broadcast_to(tl.where(usable, scale[:, None], 1.0), (ROWS, BLOCK))
    code = tl.floor(tl.math.div_rn(tl.where(usable, x, 0.0), divisor) + 0.5)
    tl.store(codes + offsets, tl.minimum(tl.maximum(code, -127.0), 127.0).to(tl.int8), mask=inside)
    tl.store(scales + rows, scale, mask=rows * BLOCK < numel)


@triton.jit
def dequantize_kernel(
    values: tl.tensor, scales: tl.tensor, codes: tl.tensor, numel: tl.int64, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    offsets = rows[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = offsets < numel
    scale = tl.load(scales + rows, mask=rows * BLOCK < numel, other=0.0)
    x = tl.load(codes + offsets, mask=inside, other=0).to(tl.float32) * scale[:, None]
    tl.store(values + offsets, narrowed(x, values), mask=inside)


def quantize(values: torch.Tensor, scales: torch.Tensor, codes: torch.Tensor) -> None:
    grid = (triton.cdiv(len(scales), ROWS),)
    quantize_kernel[grid](values, scales, codes, len(values), ACTIVATION_BLOCK, ROWS, **OPTIONS)


def dequantize(values: torch.Tensor, scales: torch.Tensor, codes: torch.Tensor) -> None:
    grid = (triton.cdiv(len(scales), ROWS),)
    dequantize_kernel[grid](values, scales, codes, len(values), ACTIVATION_BLOCK, ROWS, **OPTIONS)
