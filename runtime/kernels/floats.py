"""16-bit floats for numba, which has no such types.

An array of uint16 holds bfloat16 values and an array of int16 holds float16 values.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_TYPE_STRINGS = {torch.bfloat16: "u2", torch.float16: "i2", torch.float32: "f4", torch.uint8: "u1", torch.int8: "i1"}
_I16, _I32 = ir.IntType(16), ir.IntType(32)


def as_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """The elements of a dense CPU tensor in memory order, without a copy."""
    # `.numpy()` would pin the storage's size for good, and DLPack is slow.
    interface = {"shape": (tensor.numel(),), "typestr": _TYPE_STRINGS[tensor.dtype], "data": (tensor.data_ptr(), False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, memory=tensor.untyped_storage()))


@intrinsic
def widen(typing_context: Any, stored: Any) -> Any:
    """An array's element as a float32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (value,) = args
        if stored == types.uint16:
            return builder.bitcast(builder.shl(builder.zext(value, _I32), _I32(16)), ir.FloatType())
        if stored == types.int16:
            return builder.fpext(builder.bitcast(value, ir.HalfType()), ir.FloatType())
        return value

    return types.float32(stored), generate


@intrinsic
def narrow(typing_context: Any, value: Any, array: Any) -> Any:
    """A float32 as an element of `array`, rounded to nearest even as PyTorch does."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = args[0]
        if array.dtype == types.uint16:
            bits = builder.bitcast(wide, _I32)
            odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
            nearest = builder.lshr(builder.add(bits, builder.add(odd, _I32(0x7FFF))), _I32(16))
            is_nan = builder.fcmp_unordered("uno", wide, wide)
            return builder.trunc(builder.select(is_nan, _I32(0x7FC0), nearest), _I16)
        if array.dtype == types.int16:
            return builder.bitcast(builder.fptrunc(wide, ir.HalfType()), _I16)
        return wide

    return array.dtype(types.float32, array), generate
