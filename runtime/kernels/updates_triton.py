"""The fused updates in Triton: decode, update and code again in registers, so that each byte moves once."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from partitioner.runtime.kernels import coded, dynamic
from partitioner.runtime.kernels.coded_triton import load_scales, narrowed
from partitioner.runtime.kernels.split_triton import in_rows, load_split, store_split
from partitioner.runtime.spec import coding
from partitioner.runtime.spec.updates import MAX_TOGETHER, Update

TILE = 1024  # elements per program, unless a block is larger
ELEMENTS_PER_WARP = 128
ALONE_NUMEL = 1 << 22  # a parameter this large fills the card, and its own launch knows how its tensors are aligned
REGISTERS = 64  # per thread and TILE. Left to itself, Triton 3.6's assembler aims for 48 and spills.
THIRD_REGISTERS = 16  # more of them, for amsgrad's maximum
SPLIT_REGISTERS = 8  # and for a weight in 24-bit rows

_SLOTS = tl.constexpr(MAX_TOGETHER)
_SCALE_BYTES, _TINY, _HUGE = (tl.constexpr(x) for x in (coding.SCALE_BYTES, coded.TINY, coded.HUGE))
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
        codes = tl.maximum(tl.where(scaled < 0, -k, k) + _ZERO_CODE, 0)
    else:
        codes = tl.where(usable & (values > 0), tl.maximum(k - 1, 1), 0)
    tl.store(rows + starts + _SCALE_BYTES + tl.arange(0, BLOCK)[None, :], codes.to(tl.uint8), mask=present)
    byte = tl.arange(0, _SCALE_BYTES)[None, :]
    bits = tl.where(usable, scale, 0.0).to(tl.int32, bitcast=True)
    tl.store(rows + starts + byte, ((bits >> (8 * byte)) & 255).to(tl.uint8), mask=present)


@triton.jit
def _stored(x: tl.tensor, param: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    """Round as eager does when it writes an intermediate result in the parameter's dtype."""
    return narrowed(x, param).to(tl.float32) if ROUNDS else x


@triton.jit
def _update_tile(
    param: tl.tensor, grad: tl.tensor, first: tl.tensor, second: tl.tensor, scale: tl.tensor, shown: tl.tensor,
    third: tl.tensor, numel: tl.int64, first_block: tl.int64, sign: tl.float32, penalty: tl.float32, rate: tl.float32,
    k0: tl.float32, k1: tl.float32, k2: tl.float32, k3: tl.float32, k4: tl.float32, k5: tl.float32,
    CODED: tl.constexpr, ROUNDS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    blocks = (first_block + tl.arange(0, ROWS))[:, None]
    offsets = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, present, starts = offsets < numel, blocks * BLOCK < numel, blocks * (BLOCK + _SCALE_BYTES)
    if param.dtype.element_ty == tl.uint8:
        high, low = in_rows(param, offsets)
        p = load_split(high, low, inside)
    elif param.dtype.element_ty == tl.int8:
        high, low = shown + offsets, param + offsets
        p = load_split(high, low, inside)
    else:
        p = tl.load(param + offsets, mask=inside, other=0.0).to(tl.float32)
        if shown is not None:
            seen = tl.load(shown + offsets, mask=inside, other=0.0).to(tl.float32)
            p = tl.where(narrowed(p, shown).to(tl.float32) == seen, p, seen)
    g = tl.load(grad + offsets, mask=inside, other=0.0).to(tl.float32) * sign
    if scale is not None:
        g = _stored(g * tl.load(scale).to(tl.float32), param, ROUNDS)
    g = tl.where(penalty != 0, _stored(g + penalty * p, param, ROUNDS), g)
    if first is not None:
        m = _decode(first, starts, present, BLOCK, 1) if CODED else tl.load(first + offsets, mask=inside, other=0.0)
        m = m.to(tl.float32)
    if second is not None:
        v = _decode(second, starts, present, BLOCK, 0) if CODED else tl.load(second + offsets, mask=inside, other=0.0)
        m = _stored(m + k1 * (g - m), param, ROUNDS)
        v = _stored(_stored(v.to(tl.float32) * k2, param, ROUNDS) + k3 * g * g, param, ROUNDS)
        top = v
        if third is not None:
            top = tl.load(third + offsets, mask=inside, other=0.0).to(tl.float32)
            top = tl.where((top > v) | (top != top), top, v)
            tl.store(third + offsets, narrowed(top, third), mask=inside)
        root = _stored(_stored(tl.sqrt_rn(top), param, ROUNDS) * k4, param, ROUNDS)
        p = _stored(p * k0, param, ROUNDS) - rate * m / _stored(root + k5, param, ROUNDS)
    elif first is not None:
        m = _stored(_stored(m * k0, param, ROUNDS) + k1 * g, param, ROUNDS)
        p -= rate * tl.where(k2 != 0, _stored(g + k0 * m, param, ROUNDS), m)
    else:
        p -= rate * g
    tl.debug_barrier()  # several threads read each scale, and one of them is about to overwrite it
    if param.dtype.element_ty == tl.uint8 or param.dtype.element_ty == tl.int8:
        store_split(high, low, p, inside)
    else:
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
            tl.store(first + offsets, narrowed(m, first), mask=inside)
        if second is not None:
            tl.store(second + offsets, narrowed(v, second), mask=inside)


@triton.jit
def update_kernel(
    param: tl.tensor, grad: tl.tensor, first: tl.tensor, second: tl.tensor, scale: tl.tensor, shown: tl.tensor,
    third: tl.tensor, table: tl.tensor, numel: tl.int64, first_block: tl.int64, sign: tl.float32, penalty: tl.float32,
    rate: tl.float32, k0: tl.float32, k1: tl.float32, k2: tl.float32, k3: tl.float32, k4: tl.float32, k5: tl.float32,
    CODED: tl.constexpr, ROUNDS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The numbers are the step's `constants`. Any tensor but `param` and `grad` may be None.

    With a `table` it updates several parameters, and the other tensors only give their types. The table's rows are
    each parameter's first program, its length, and the addresses of its tensors.
    """
    program, count = tl.program_id(0).to(tl.int64), numel
    if table is not None:
        entry = table + tl.sum((tl.load(table + tl.arange(0, _SLOTS)) <= program).to(tl.int32), axis=0) - 1
        program, count = program - tl.load(entry), tl.load(entry + _SLOTS)
        param, grad = tl.load(entry + 2 * _SLOTS).to(param.dtype), tl.load(entry + 3 * _SLOTS).to(grad.dtype)
        if first is not None:
            first = tl.load(entry + 4 * _SLOTS).to(first.dtype)
        if second is not None:
            second = tl.load(entry + 5 * _SLOTS).to(second.dtype)
        if shown is not None:
            shown = tl.load(entry + 6 * _SLOTS).to(shown.dtype)
        if third is not None:
            third = tl.load(entry + 7 * _SLOTS).to(third.dtype)
    _update_tile(
        param, grad, first, second, scale, shown, third, count, first_block + program * ROWS, sign, penalty, rate,
        k0, k1, k2, k3, k4, k5, CODED, ROUNDS, BLOCK, ROWS,
    )  # fmt: skip


def shape(block: int, third: bool, split: bool) -> dict[str, int]:
    tiles = max(1, block // TILE)
    warps = tiles * TILE // ELEMENTS_PER_WARP
    registers = (REGISTERS + third * THIRD_REGISTERS + split * SPLIT_REGISTERS) * tiles
    return {"BLOCK": block, "ROWS": max(1, TILE // block), "num_warps": warps, "maxnreg": registers}


def update(*operands: Any, first_block: int = 0) -> None:
    """Blocks before `first_block` are left alone."""
    _launch([Update(*operands)], first_block)


def update_many(updates: Sequence[Update]) -> None:
    """They have the same numbers, scale and dtypes. The small ones share a launch."""
    if small := [one for one in updates if one.grad.numel() < ALONE_NUMEL]:
        _launch(small)
    for one in updates:
        if one.grad.numel() >= ALONE_NUMEL:
            _launch([one])


def _launch(updates: Sequence[Update], first_block: int = 0) -> None:
    param, grad, first, second, scale, h, shown, third = updates[0]
    block = coding.block_of(first) if first is not None and first.dtype == torch.uint8 else 0
    options = shape(block or TILE, third is not None, param.dtype == torch.uint8)
    counts = [one.grad.numel() for one in updates]
    programs = (-((first_block - -(-count // options["BLOCK"])) // options["ROWS"]) for count in counts)
    *starts, total = itertools.accumulate(programs, initial=0)
    table = None
    if len(updates) > 1:
        tensors = ((one.param, one.grad, one.first, one.second, one.shown, one.third) for one in updates)
        rows = np.full((8, MAX_TOGETHER), total, dtype=np.int64)
        rows[:2, : len(updates)] = starts, counts
        rows[2:, : len(updates)] = np.array([[0 if t is None else t.data_ptr() for t in row] for row in tensors]).T
        table = torch.from_numpy(rows).to(param.device, non_blocking=True)  # CUDA copies pageable memory at the call
    scale = None if scale is None else scale.to(param.device)
    operands = param, grad, first, second, scale, shown, third, table, counts[0], first_block
    numbers = -1.0 if h.maximize else 1.0, *map(float, h.constants)
    update_kernel[(total,)](*operands, *numbers, bool(block), updates[0].rounds_often, **options, enable_fp_fusion=True)
