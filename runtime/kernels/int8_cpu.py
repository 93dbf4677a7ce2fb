"""Vectorised CPU kernels for the format in `int8.py`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from partitioner.runtime.kernels.floats import as_array, narrow, widen
from partitioner.runtime.kernels.jit import jit
from partitioner.runtime.spec.coding import ACTIVATION_BLOCK

_INFINITY_BITS = 0x7F800000


@jit(error_model="numpy")
def _quantize(values: Any, scales: Any, codes: Any) -> None:
    for block in range(len(scales)):
        source, target = (
            values[block * ACTIVATION_BLOCK : (block + 1) * ACTIVATION_BLOCK],
            codes[block * ACTIVATION_BLOCK :],
        )
        # Magnitudes order as their bits do, with NaN on top, and an integer maximum vectorises.
        top = np.int32(0)
        for i in range(len(source)):
            top = max(top, np.int32(np.float32(widen(source[i])).view(np.int32) & 0x7FFFFFFF))
        largest = np.int32(top).view(np.float32)
        scale = largest / np.float32(127) if top < _INFINITY_BITS else np.float32(np.nan)
        scales[block] = scale
        if scale > 0:
            for i in range(len(source)):
                code = np.floor(widen(source[i]) / scale + np.float32(0.5))
                target[i] = np.int8(np.int32(min(max(code, np.float32(-127)), np.float32(127))))
        else:
            target[: len(source)] = 0


@jit(error_model="numpy")
def _dequantize(values: Any, scales: Any, codes: Any) -> None:
    for block in range(len(scales)):
        source, target = (
            codes[block * ACTIVATION_BLOCK : (block + 1) * ACTIVATION_BLOCK],
            values[block * ACTIVATION_BLOCK :],
        )
        scale = scales[block]
        for i in range(len(source)):
            target[i] = narrow(np.float32(source[i]) * scale, values)


def quantize(values: torch.Tensor, scales: torch.Tensor, codes: torch.Tensor) -> None:
    _quantize(as_array(values), as_array(scales), as_array(codes))


def dequantize(values: torch.Tensor, scales: torch.Tensor, codes: torch.Tensor) -> None:
    _dequantize(as_array(values), as_array(scales), as_array(codes))
