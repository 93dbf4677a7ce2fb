"""The fused updates for the CPU: one vectorised pass over memory, in tiles, without the GIL."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch

from partitioner.runtime.kernels.coded import HUGE, TINY
from partitioner.runtime.kernels.floats import as_array, narrow, widen
from partitioner.runtime.kernels.jit import jit
from partitioner.runtime.kernels.lanes import (
    LANES,
    LINE_BYTES,
    decode_lanes,
    encode_lanes,
    fence,
    load_scale,
    prefetch,
    store_scale,
    stream_line,
)
from partitioner.runtime.kernels.split_cpu import Parts
from partitioner.runtime.kernels.updates import aligned, twin
from partitioner.runtime.spec.coding import MAX_BLOCK, SCALE_BYTES, block_of
from partitioner.runtime.spec.updates import Hyper, Maybe, Update
from partitioner.runtime.workers import Job, Workers, flushing_denormals

# A smaller tile spends more time in Python than in the kernel. A larger one delays its transfer.
MIN_TILE, MAX_TILE = 1 << 17, 1 << 21
SPLIT_TILE = 1 << 16  # of a weight in 24 bits, so many values at a time are float32, which stay in the cache
PARAM_DTYPES = (torch.float32, torch.bfloat16)  # for which the kernel rounds as eager does
AHEAD, STRETCH, LINE = 512, 64, 16  # elements: from a prefetch to its use, between prefetches, in a float32 cache line

# Indices are unsigned, because numba's check for negative ones keeps a loop from being vectorised.
_index = np.uint64
_kernel = functools.partial(jit, error_model="numpy", fastmath={"contract"})
_part = functools.partial(numba.njit, forceinline=True, error_model="numpy", fastmath={"contract"}, _nrt=False)


@_part
def _stored(value: Any, array: Any) -> Any:
    """Round as eager does when it writes an intermediate result in the state's dtype."""
    return widen(narrow(value, array))


@_part
def _largest(v: Any, third: Any, i: Any) -> Any:
    """AMSGrad divides by the largest second moment so far."""
    if third is None:
        return v
    old = widen(third[i])
    top = old if old > v or old != old else v
    third[i] = narrow(top, third)
    return top


@_part
def _step(p: Any, g: Any, j: Any, like: Any, first: Any, second: Any, third: Any, i: Any, k: Any) -> Any:
    """The new weight and moments. Adam has two moments, and SGD one or none."""
    scale, penalty, rate = k[:3]
    g = _stored(_stored(g, like) * scale, like)
    g = _stored(g + penalty * p, like) if penalty != 0 else g
    if first is None:
        return p - rate * g, g, g
    m = widen(first[j])
    if second is None:
        momentum, weight, nesterov = k[3:6]
        m = _stored(_stored(m * momentum, like) + weight * g, like)
        return p - rate * (_stored(g + momentum * m, like) if nesterov != 0 else m), m, m
    decay, weight1, beta2, weight2, correction, eps = k[3:]
    m = _stored(m + weight1 * (g - m), like)
    v = _stored(_stored(widen(second[j]) * beta2, like) + weight2 * g * g, like)
    denominator = _stored(_stored(_stored(np.sqrt(_largest(v, third, i)), like) * correction, like) + eps, like)
    return _stored(p * decay, like) - rate * m / denominator, m, v


@_part
def _weight(i: Any, param: Any, shown: Any) -> Any:
    p = widen(param[i])
    if shown is None:
        return p
    return p if narrow(p, shown) == shown[i] else widen(shown[i])


@_part
def _put(array: Any, i: Any, value: Any) -> None:
    if array is not None:
        array[i] = narrow(value, array)


@_part
def _fetch(array: Any, i: Any) -> None:
    if array is not None:
        prefetch(array, i)


@_part
def _send(copy: Any, start: Any, count: Any, staged: Any) -> None:
    """Only the link will read the 16-bit copy, so it goes round the cache where it can."""
    if copy is not None:
        if count == STRETCH and copy.ctypes.data % LINE_BYTES == 0:
            for j in range(_index(0), _index(STRETCH), _index(LINE_BYTES // copy.itemsize)):
                stream_line(copy, start + j, staged, j)
        else:
            for j in range(count):
                copy[start + j] = staged[j]


@_part
def _stretch(
    start: Any, count: Any, param: Any, grad: Any, first: Any, second: Any, shown: Any, third: Any, staged: Any,
    like: Any, k: Any,
) -> None:  # fmt: skip
    for j in range(count):
        i = start + j
        p, m, v = _step(_weight(i, param, shown), widen(grad[i]), i, like, first, second, third, i, k)
        _put(param, i, p)
        _put(first, i, m)
        _put(second, i, v)
        _put(shown, i, p)
        _put(staged, j, p)


@_kernel(_nrt=False)
def update_tile(
    param: Any, grad: Any, first: Any, second: Any, shown: Any, third: Any, copy: Any, staged: Any, like: Any, k: Any
) -> None:
    """In stretches of a fixed length, because the CPU's own prefetcher falls behind on this many streams."""
    full, rest = _index(STRETCH), _index(len(param) % STRETCH)
    end = _index(len(param)) - rest
    for start in range(_index(0), end, full):
        for j in range(_index(0), full, _index(LINE)):
            ahead = start + _index(AHEAD) + j
            _fetch(param, ahead)
            _fetch(grad, ahead)
            _fetch(first, ahead)
            _fetch(second, ahead)
            _fetch(shown, ahead)
            _fetch(third, ahead)
        _stretch(start, full, param, grad, first, second, shown, third, staged, like, k)
        _send(copy, start, full, staged)
    _stretch(end, rest, param, grad, first, second, shown, third, staged, like, k)
    _send(copy, end, rest, staged)
    fence()


@_part
def _extreme(values: Any, count: Any) -> Any:
    """The value of largest magnitude. With the sign moved to the lowest bit, that is an integer maximum."""
    top = np.uint32(0)
    for j in range(count):
        bits = np.float32(values[j]).view(np.uint32)
        top = max(top, np.uint32(np.uint32(bits << 1) | np.uint32(bits >> 31)))
    extreme = np.uint32(np.uint32(top >> 1) | np.uint32(top << 31)).view(np.float32)
    return extreme if abs(extreme) >= np.float32(TINY) else np.float32(0)


def _block_codec(signed: bool) -> tuple[Any, Any]:
    """Between a row and float32 scratch. A block of less than a vector passes through `spare` bytes."""

    @_part
    def decode(rows: Any, at: Any, block: Any, values: Any, spare: Any) -> None:
        if rows is not None:
            scale, codes = load_scale(rows, at), at + _index(SCALE_BYTES)
            for j in range(_index(0), block // _index(LANES)):
                decode_lanes(rows, codes + j * _index(LANES), values, j * _index(LANES), scale, signed)
            if block < LANES:
                for j in range(block):
                    spare[j] = rows[codes + j]
                decode_lanes(spare, 0, values, 0, scale, signed)

    @_part
    def encode(rows: Any, at: Any, block: Any, count: Any, values: Any, spare: Any) -> None:
        if rows is not None:
            scale, codes = _extreme(values, count), at + _index(SCALE_BYTES)
            store_scale(rows, at, scale)
            for j in range(count if scale != 0 else _index(0), block):
                values[j] = 0
            factor = np.float32(1) / scale if scale != 0 else scale
            for j in range(_index(0), block // _index(LANES)):
                encode_lanes(rows, codes + j * _index(LANES), values, j * _index(LANES), factor, signed)
            if block < LANES:
                encode_lanes(spare, 0, values, 0, factor, signed)
                for j in range(block):
                    rows[codes + j] = spare[j]

    return decode, encode


_decode_first, _encode_first = _block_codec(True)
_decode_second, _encode_second = _block_codec(False)


@_kernel(_nrt=False)
def coded_tile(
    param: Any, grad: Any, rows1: Any, rows2: Any, shown: Any, third: Any, copy: Any, first: Any, second: Any,
    spare: Any, block: Any, k: Any,
) -> None:  # fmt: skip
    """Each block's moments are decoded into `first` and `second`, which stay in the cache, and coded again."""
    huge, zero = np.float32(HUGE), np.float32(0)
    at = _index(0)
    for start in range(_index(0), _index(len(param)), block):
        count = min(block, _index(len(param)) - start)
        for i in range(start + _index(AHEAD), start + count + _index(AHEAD), _index(LINE)):
            prefetch(param, i)
            prefetch(grad, i)
        for byte in range(at + _index(AHEAD), at + block + _index(AHEAD), _index(4 * LINE)):
            _fetch(rows1, byte)
            _fetch(rows2, byte)
        _decode_first(rows1, at, block, first, spare)
        _decode_second(rows2, at, block, second, spare)
        for j in range(count):
            i = start + j
            p, m, v = _step(_weight(i, param, shown), widen(grad[i]), j, first, first, second, third, i, k)
            finite = abs(p) < np.float32(np.inf)
            _put(param, i, p)
            _put(first, j, min(max(m, -huge), huge) if finite else zero)
            _put(second, j, min(v, huge) if finite else zero)
            _put(shown, i, p)
            _put(copy, i, p)
        _encode_first(rows1, at, block, count, first, spare)
        _encode_second(rows2, at, block, count, second, spare)
        at += block + _index(SCALE_BYTES)


@_kernel()
def _hand_over_tile(param: Any, newer: Any, copy: Any) -> None:
    for i in range(_index(len(param))):
        p = widen(newer[i])
        _put(param, i, p)
        _put(copy, i, p)


def tiles(
    param: torch.Tensor,
    grad: torch.Tensor,
    first: Maybe,
    second: Maybe,
    scale: Maybe,
    h: Hyper | None,
    shown: Maybe = None,
    third: Maybe = None,
    *,
    copy: Maybe = None,
    threads: int = 1,
) -> list[tuple[float, Job]]:
    """Jobs that together do what an op of `updates.py` does, and write the new weights to the 16-bit `copy`.

    Each job comes with the share of the parameter that is done once it and those before it have run.
    No value is read until a job runs.
    """
    if not aligned(param, grad, first, second, shown, third, copy):

        def strided() -> None:
            with flushing_denormals(False):  # a thread that OpenMP starts now would inherit the setting for good
                param.copy_(grad) if h is None else twin(param, grad, first, second, scale, h, shown, third)
                if copy is not None:
                    copy.copy_(param)

        return [(1.0, strided)]

    block = block_of(first) if first is not None and first.dtype == torch.uint8 else 0
    halves = Parts.of(param, shown) if param.dtype.itemsize == 1 else None
    tensors = (
        (None, grad, first, second, None, third, copy) if halves else (param, grad, first, second, shown, third, copy)
    )
    arrays: list[Any] = [None if t is None else as_array(t) for t in tensors]

    def run(start: int, stop: int, wide: Any = None) -> None:
        parts = [None if array is None else array[start:stop] for array in arrays]
        parts[0] = parts[0] if wide is None else wide
        if h is None:
            return _hand_over_tile(parts[0], parts[1], parts[-1])  # type: ignore[no-any-return]
        k = tuple(map(np.float32, ((1.0 if scale is None else scale.item()) * (-1 if h.maximize else 1), *h.constants)))
        if not block:
            staged = None if copy is None else np.empty(STRETCH, arrays[-1].dtype)
            like = np.empty(0, np.float32) if h.fused else parts[0 if first is None else 2]
            return update_tile(*parts, staged, like, k)  # type: ignore[no-any-return]
        parts[2:4] = (None if rows is None else rows[start // block * (block + SCALE_BYTES) :] for rows in arrays[2:4])
        scratch = [None if rows is None else np.zeros(max(block, LANES), np.float32) for rows in arrays[2:4]]
        coded_tile(*parts, *scratch, np.zeros(LANES, np.uint8), _index(block), k)

    def run_split(start: int, stop: int) -> None:
        assert halves is not None
        scratch = np.empty(SPLIT_TILE, np.float32)
        for begin in range(start, min(stop, count), SPLIT_TILE):
            wide = scratch[: min(stop, count) - begin]
            halves.read(begin, wide)
            run(begin, begin + len(wide), wide)
            halves.write(begin, wide)

    count = grad.numel()
    size = -(-min(max(count // threads, MIN_TILE), MAX_TILE) // MAX_BLOCK) * MAX_BLOCK
    return [
        (min(1.0, (start + size) / count), functools.partial(run_split if halves else run, start, start + size))
        for start in range(0, count, size)
    ]


@functools.lru_cache(maxsize=1)
def _workers(threads: int, process: int) -> Workers:
    return Workers(threads)


def run_jobs(jobs: Sequence[Job]) -> None:
    """On every thread, and wait."""
    _workers(torch.get_num_threads(), os.getpid()).run_tiles(jobs)


def update(*operands: Any) -> None:
    update_many([Update(*operands)])


def update_many(updates: Sequence[Update]) -> None:
    run_jobs([job for one in updates for _, job in tiles(*one, threads=torch.get_num_threads())])
