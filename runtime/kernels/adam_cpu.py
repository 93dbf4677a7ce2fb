"""Fused Adam and AdamW for the CPU: one vectorised pass, in tiles, without the GIL."""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np
import torch

from partitioner.runtime.kernels.adam import AdamStep, adam
from partitioner.runtime.kernels.floats import as_array, narrow, widen
from partitioner.runtime.layout import Layout
from partitioner.runtime.workers import Job

# A smaller tile spends more time in Python than in the kernel. A larger one delays its transfer.
MIN_TILE, MAX_TILE = 1 << 17, 1 << 21
PARAM_DTYPES = (torch.float32, torch.bfloat16)


@numba.njit(inline="always")
def _stored(value: Any, array: Any) -> Any:
    """Round as eager does when it writes an intermediate result in the parameter's dtype."""
    return widen(narrow(value, array))


@numba.njit(inline="always")
def _element(i: Any, param: Any, grad: Any, mean: Any, square: Any, k: Any) -> Any:
    scale, penalty, decay, weight1, beta2, weight2, correction, eps, step_size = k
    p = widen(param[i])
    g = _stored(_stored(widen(grad[i]), param) * scale, param)
    g = _stored(g + penalty * p, param) if penalty != 0 else g
    m = widen(mean[i])
    m = _stored(m + weight1 * (g - m), param)
    v = _stored(_stored(widen(square[i]) * beta2, param) + weight2 * g * g, param)
    denominator = _stored(_stored(_stored(np.sqrt(v), param) * correction, param) + eps, param)
    p = _stored(p * decay, param) - step_size * m / denominator
    param[i], mean[i], square[i] = narrow(p, param), narrow(m, param), narrow(v, param)
    return p


@numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"contract"})
def _tile(param: Any, grad: Any, mean: Any, square: Any, copy: Any, k: Any) -> None:
    for i in range(len(param)):
        p = _element(i, param, grad, mean, square, k)
        if copy is not None:
            copy[i] = narrow(p, copy)


def tiles(
    param: torch.Tensor,
    grad: torch.Tensor,
    mean: torch.Tensor,
    square: torch.Tensor,
    scale: torch.Tensor | None,
    h: AdamStep,
    copy: torch.Tensor | None,
    threads: int,
) -> list[tuple[float, Job]]:
    """Jobs that together do what `adam` does, and write the new weights to the 16-bit `copy`.

    Each job comes with the share of the parameter that is done once it and those before it have run.
    No value is read until a job runs.
    """
    layout = Layout.of(param)
    others = [grad, mean, square] + ([] if copy is None else [copy])
    if not (layout.numel and layout.dense and all(layout.same_order(Layout.of(t)) for t in others)):

        def strided() -> None:
            adam(param, grad, mean, square, scale, h)
            if copy is not None:
                copy.copy_(param)

        return [(1.0, strided)]

    arrays = [as_array(t) for t in (param, grad, mean, square)]
    copy_array = None if copy is None else as_array(copy)
    penalty, decay = (0.0, 1 - h.lr * h.weight_decay) if h.decoupled else (h.weight_decay, 1.0)
    constants = (penalty, decay, 1 - h.beta1, h.beta2, 1 - h.beta2, 1 / h.root_correction, h.eps, h.step_size)

    def run(part: slice) -> None:
        k = tuple(map(np.float32, (1.0 if scale is None else scale.item(), *constants)))
        _tile(*(array[part] for array in arrays), None if copy_array is None else copy_array[part], k)

    count = layout.numel
    size = -(-min(max(count // threads, MIN_TILE), MAX_TILE) // 1024) * 1024
    return [
        (min(1.0, (start + size) / count), functools.partial(run, slice(start, start + size)))
        for start in range(0, count, size)
    ]
