"""CPU kernels that decode the format in `spec/coding.py`, and that pack masks into bits."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from partitioner.runtime.kernels.floats import as_array, narrow
from partitioner.runtime.kernels.jit import jit
from partitioner.runtime.kernels.lanes import load_scale
from partitioner.runtime.spec.coding import SCALE_BYTES, Book, block_of

PART = 1 << 18  # flags at a time, which bounds numpy's temporaries


@jit()
def _decode(values: Any, rows: Any, book: Any, block: Any, halves: Any) -> None:
    width = SCALE_BYTES + (block // 2 if halves else block)
    for number in range(len(rows) // width):
        scale, codes = load_scale(rows, number * width), rows[number * width + SCALE_BYTES :]
        target = values[number * block : (number + 1) * block]
        if halves:
            for i in range(len(target)):
                target[i] = narrow(book[(codes[i >> 1] >> (4 * (i & 1))) & 15] * scale, values)
        else:
            for i in range(len(target)):
                target[i] = narrow(book[codes[i]] * scale, values)


def decode(values: torch.Tensor, rows: torch.Tensor, book: Book) -> None:
    _decode(as_array(values), as_array(rows), book.values, block_of(rows, book.bits), book.bits == 4)


def convert_bits(flags: torch.Tensor, bits: torch.Tensor, pack: bool) -> None:
    wide, packed = as_array(flags.view(torch.uint8)), as_array(bits)
    for start in range(0, len(wide), PART):
        part, small = wide[start : start + PART], packed[start // 8 : (start + PART) // 8]
        if pack:
            small[:] = np.packbits(part, bitorder="little")
        else:
            part[:] = np.unpackbits(small, count=len(part), bitorder="little")
