"""The quantize and dequantize ops that schedules launch: Triton on a GPU, numba on the CPU."""

from __future__ import annotations

import importlib

import torch

from partitioner.runtime.kernels import int8


def _run(kernel: str, values: torch.Tensor, packed: torch.Tensor) -> None:
    if not values.numel():
        return
    # Imported on first use: both compilers are slow to load, and Triton is not on every platform.
    module = importlib.import_module(f"{int8.__name__}_{'triton' if values.is_cuda else 'cpu'}")
    with torch.cuda.device_of(values):
        getattr(module, kernel)(values, *int8.split(packed, values.numel()))


def quantize(values: torch.Tensor) -> torch.Tensor:
    """Pack a contiguous, one-dimensional tensor."""
    packed = torch.empty(int8.packed_bytes(values.numel()), dtype=torch.uint8, device=values.device)
    _run("quantize", values, packed)
    return packed


def dequantize(packed: torch.Tensor, numel: int, dtype: torch.dtype) -> torch.Tensor:
    values = torch.empty(numel, dtype=dtype, device=packed.device)
    _run("dequantize", values, packed)
    return values
