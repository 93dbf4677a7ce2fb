"""The fused updates in Triton: decode, update and code again in registers, so that each byte moves once."""

import torch
import triton
import triton.language as tl

from partitioner.runtime.kernels import coded, dynamic
from partitioner.runtime.kernels.coded_triton import load_scales, narrowed
from partitioner.runtime.kernels.updates import Hyper, Maybe

TILE = 1024  # elements per program, unless a block is larger
ELEMENTS_PER_WARP = 128
REGISTERS = 64  # per thread and TILE. Left to itself, Triton 3.6's assembler aims for 48 and spills.

_SCALE_BYTES, _TINY, _HUGE = (tl.constexpr(x) for x in (coded.SCALE_BYTES, coded.TINY, coded.HUGE))
_ZERO_CODE, _BASE, _ALMOST_TWO = (tl.constexpr(x) for x in (dynamic.ZERO_CODE, dynamic.BASE, dynamic.ALMOST_TWO))
_ENDS, _GAINS, _SLOPES, _OFFSETS = (
    tl.constexpr(unsigned + signed) for unsigned, signed in zip(dynamic.LINES[False], dynamic.LINES[True], strict=True)
)


@triton.jit
def _decode(
    rows: tl.tensor, starts: tl.tensor, present: tl.tensor, BLOCK: tl.constexpr, SIGNED: tl.constexpr
) -> tl.tensor:
    codes = tl.load(rows + starts + _SCALE_BYTES + tl.arange(0, BLOCK)[None, :], mask=present, other=0).to(tl.int32)
    k = tl.abs(codes - _ZERO_CODE) if SIGNED else codes + 1
    value = tl.zeros(codes.shape, tl.float32)
    for decade in tl.static_range(8):
        line = k.to(tl.float32) * _SLOPES[8 * SIGNED + decade] + _OFFSETS[8 * SIGNED + decade]
        value = tl.where(k >= 1 << (decade + 1 - SIGNED), line, value)
    if SIGNED:
        value = tl.where(codes < _ZERO_CODE, -value, value)
    return value * load_scales(rows, starts, present)


@triton.jit
def _encode(
    rows: tl.tensor, starts: tl.tensor, present: tl.tensor, values: tl.tensor, BLOCK: tl.constexpr, SIGNED: tl.constexpr
) -> None:
    low, high = tl.min(values, axis=1, keep_dims=True), tl.max(values, axis=1, keep_dims=True)
    scale = tl.where(-low >= high, low, high)
    usable = tl.abs(scale) >= _TINY
    scaled = tl.where(usable, values, 0.0) * (1.0 / tl.where(usable, scale, 1.0))
    size = tl.abs(scaled)
    gain = tl.full(values.shape, _GAINS[8 * SIGNED], tl.float32)
    cells = tl.full(values.shape, 2 - SIGNED, tl.float32)
    for decade in tl.static_range(1, 8):
        above = size > _ENDS[8 * SIGNED + decade - 1]
        gain = tl.where(above, _GAINS[8 * SIGNED + decade], gain)
        cells = tl.where(above, cells + cells, cells)
    k = (cells * tl.minimum(size * gain + _BASE, _ALMOST_TWO)).to(tl.int32)
    if SIGNED:
        codes = tl.maximum(_ZERO_CODE + tl.where(scaled < 0, -k, k), 0)
    else:
        codes = tl.where(usable & (values > 0), tl.maximum(k - 1, 1), 0)
    tl.store(rows + starts + _SCALE_BYTES + tl.arange(0, BLOCK)[None, :], codes.to(tl.uint8), mask=present)
    byte = tl.arange(0, _SCALE_BYTES)[None, :]
    bits = tl.where(usable, scale, 0.0).to(tl.int32, bitcast=True)
    tl.store(rows + starts + byte, ((bits >> (8 * byte)) & 255).to(tl.uint8), mask=present)


@triton.jit
def update_kernel(
    param: tl.tensor, grad: tl.tensor, first: tl.tensor, second: tl.tensor, scale: tl.tensor, shown: tl.tensor,
    numel: tl.int64, first_block: tl.int64, penalty: tl.float32, rate: tl.float32, k0: tl.float32, k1: tl.float32,
    k2: tl.float32, k3: tl.float32, k4: tl.float32, k5: tl.float32, CODED: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The numbers are the step's `constants`. tl.tensor of `first`, `second`, `scale` and `shown` may be None."""
    blocks = (first_block + tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    offsets = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, present, starts = offsets < numel, blocks * BLOCK < numel, blocks * (BLOCK + _SCALE_BYTES)
    p = tl.load(param + offsets, mask=inside, other=0.0).to(tl.float32)
    if shown is not None:
        seen = tl.load(shown + offsets, mask=inside, other=0.0).to(tl.float32)
        p = tl.where(narrowed(p, shown).to(tl.float32) == seen, p, seen)
    g = tl.load(grad + offsets, mask=inside, other=0.0).to(tl.float32)
    if scale is not None:
        g *= tl.load(scale).to(tl.float32)
    g = tl.where(penalty != 0, g + penalty * p, g)
    if first is not None:
        m = _decode(first, starts, present, BLOCK, 1) if CODED else tl.load(first + offsets, mask=inside, other=0.0)
    if second is not None:
        v = _decode(second, starts, present, BLOCK, 0) if CODED else tl.load(second + offsets, mask=inside, other=0.0)
        m += k1 * (g - m)
        v = v * k2 + k3 * g * g
        p = p * k0 - rate * m / (tl.sqrt_rn(v) * k4 + k5)
    elif first is not None:
        m = m * k0 + k1 * g
        p -= rate * tl.where(k2 != 0, g + k0 * m, m)
    else:
        p -= rate * g
    tl.debug_barrier()  # several threads read each scale, and one of them is about to overwrite it
    tl.store(param + offsets, narrowed(p, param), mask=inside)
    if shown is not None:
        tl.store(shown + offsets, narrowed(p, shown), mask=inside)
    if CODED:
        kept = inside & (tl.abs(p) < float("inf"))
        _encode(first, starts, present, tl.where(kept, tl.minimum(tl.maximum(m, -_HUGE), _HUGE), 0.0), BLOCK, 1)
        if second is not None:
            _encode(second, starts, present, tl.where(kept, tl.minimum(v, _HUGE), 0.0), BLOCK, 0)
    else:
        if first is not None:
            tl.store(first + offsets, m, mask=inside)
        if second is not None:
            tl.store(second + offsets, v, mask=inside)


def shape(block: int) -> dict[str, int]:
    tiles = max(1, block // TILE)
    warps = tiles * TILE // ELEMENTS_PER_WARP
    return {"BLOCK": block, "ROWS": max(1, TILE // block), "num_warps": warps, "maxnreg": REGISTERS * tiles}


def update(
    param: torch.Tensor,
    grad: torch.Tensor,
    first: Maybe,
    second: Maybe,
    scale: Maybe,
    h: Hyper,
    shown: Maybe = None,
    first_block: int = 0,
) -> None:
    """Moments are coded or float32. Blocks before `first_block` are left alone."""
    block = coded.block_of(first) if first is not None and first.dtype == torch.uint8 else 0
    options = shape(block or TILE)
    grid = (triton.cdiv(triton.cdiv(param.numel(), options["BLOCK"]) - first_block, options["ROWS"]),)
    scale = None if scale is None else scale.to(param.device)
    operands = param, grad, first, second, scale, shown, param.numel(), first_block
    update_kernel[grid](*operands, *map(float, h.constants), bool(block), **options, enable_fp_fusion=True)
