"""CPU kernels between float32 and the two parts that `split.py` describes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from partitioner.runtime.kernels.floats import as_array, narrow
from partitioner.runtime.kernels.jit import jit
from partitioner.runtime.spec.coding import MAX_CORRECTION, SPLIT_BLOCK

_MAGNITUDE, _INFINITY = 0x7FFF, 0x7F80  # of a bfloat16's bits
_index = np.uint64


@jit()
def _join(high: Any, low: Any, high_step: Any, low_step: Any, bits: Any) -> None:
    for block in range(-(-len(bits) // SPLIT_BLOCK)):
        highs, lows, target = high[block * high_step :], low[block * low_step :], bits[block * SPLIT_BLOCK :]
        for i in range(_index(min(SPLIT_BLOCK, len(target)))):
            size = np.int32(highs[i]) & np.int32(_MAGNITUDE)
            steps = np.int32(lows[i]) if 0 < size < _INFINITY else np.int32(0)
            target[i] = np.int32(np.int32(highs[i]) << 16) + np.int32(steps << 8)


@jit()
def _split(high: Any, low: Any, high_step: Any, low_step: Any, values: Any) -> None:
    for block in range(-(-len(values) // SPLIT_BLOCK)):
        highs, lows, source = high[block * high_step :], low[block * low_step :], values[block * SPLIT_BLOCK :]
        for i in range(_index(min(SPLIT_BLOCK, len(source)))):
            nearest = narrow(source[i], high)
            gap = np.int32(np.float32(source[i]).view(np.int32) - np.int32(np.int32(nearest) << 16))
            steps = min(max(np.int32((gap + 128) >> 8), np.int32(-MAX_CORRECTION)), np.int32(MAX_CORRECTION))
            highs[i], lows[i] = nearest, steps if nearest & _MAGNITUDE < _INFINITY else np.int32(0)


class Parts(NamedTuple):
    """The two parts of some values, with the elements of each from one block to the next."""

    high: Any
    low: Any
    high_step: int
    low_step: int

    @classmethod
    def of(cls, stored: torch.Tensor, high: torch.Tensor | None) -> Parts:
        """Corrections with their bfloat16s, or else rows that have both."""
        data = as_array(stored)
        if high is not None:
            return cls(as_array(high), data, SPLIT_BLOCK, SPLIT_BLOCK)
        return cls(data.view(np.uint16), data.view(np.int8)[2 * SPLIT_BLOCK :], 3 * SPLIT_BLOCK // 2, 3 * SPLIT_BLOCK)

    def _from(self, start: int) -> tuple[Any, ...]:
        block = start // SPLIT_BLOCK
        return self.high[block * self.high_step :], self.low[block * self.low_step :], *self[2:]

    def read(self, start: int, values: Any) -> None:
        """`start` is the first of a block, here and in `write`."""
        _join(*self._from(start), values.view(np.int32))

    def write(self, start: int, values: Any) -> None:
        _split(*self._from(start), values)


def decode(values: torch.Tensor, rows: torch.Tensor) -> None:
    Parts.of(rows, None).read(0, as_array(values))
