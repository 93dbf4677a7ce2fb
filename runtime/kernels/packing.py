"""The ops that schedules launch to shrink a value and to restore it: Triton on a GPU, numba on the CPU."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from partitioner.runtime.kernels import int8
from partitioner.runtime.spec import ops
from partitioner.runtime.spec.coding import SPLIT, Book, packed_bytes


def _run(family: str, kernel: str, values: torch.Tensor, *rest: Any) -> None:
    if values.numel() and type(values) is torch.Tensor:  # and not a fake one
        # Imported on first use: both compilers are slow to load, and Triton is not on every platform.
        module = importlib.import_module(f"{__package__}.{family}_{'triton' if values.is_cuda else 'cpu'}")
        with torch.cuda.device_of(values):
            getattr(module, kernel)(values, *rest)


@ops.quantize.kernel
def quantize(values: torch.Tensor) -> torch.Tensor:
    """Pack a contiguous, one-dimensional tensor: a mask into bits, which is exact, and floats into 8 bits."""
    packed = torch.empty(packed_bytes(len(values), values.dtype), dtype=torch.uint8, device=values.device)
    if values.dtype is torch.bool:
        _run("coded", "convert_bits", values, packed, True)
    else:
        _run("int8", "quantize", values, *int8.split(packed, len(values)))
    return packed


@ops.dequantize.kernel
def dequantize(packed: torch.Tensor, numel: int, dtype: torch.dtype) -> torch.Tensor:
    values = torch.empty(numel, dtype=dtype, device=packed.device)
    if dtype is torch.bool:
        _run("coded", "convert_bits", values, packed, False)
    else:
        _run("int8", "dequantize", values, *int8.split(packed, numel))
    return values


@ops.decode.kernel
def decode(rows: torch.Tensor, book: Book, like: torch.Tensor) -> torch.Tensor:
    """The values of a coded tensor, with the length and the dtype of `like`."""
    values = torch.empty(like.numel(), dtype=like.dtype, device=rows.device)
    if book is SPLIT:
        _run("split", "decode", values, rows)
    else:
        _run("coded", "decode", values, rows, book)
    return values
