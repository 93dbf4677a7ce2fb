"""Large convolutions on the CPU, a few samples at a time.

Whole, they take scratch as large as their operands, which no plan counts, in pages that must be mapped afresh.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from partitioner.runtime.spec.tensor_layout import TensorLayout

SLICE_BYTES = 4 << 20  # for each thread
MIN_GAIN = 8  # a slice holds this many times the weight's bytes, since each passes over the weight and its gradient
FORWARD, BACKWARD = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default


def in_slices(
    target: Any,
    args: tuple[Any, ...],
    results: Sequence[TensorLayout | None],
    empty: Callable[[TensorLayout], torch.Tensor],
) -> list[torch.Tensor | None] | None:
    """The op's results, or None if it is too small to gain."""
    count = 1 if target is FORWARD else 2
    images, (weight, *rest) = args[:count], args[count:]
    nbytes = sum(image.nbytes for image in images) + (results[0].end_bytes if results[0] else 0)
    most, batch = max(SLICE_BYTES * torch.get_num_threads(), MIN_GAIN * weight.nbytes), len(images[0])
    if nbytes <= 2 * most or batch < 2 or images[0].dim() != weight.dim():
        return None
    size = max(1, batch * most // nbytes)
    whole = results[0] and empty(results[0])
    wide = torch.promote_types(weight.dtype, torch.float32)
    sums = [layout and torch.zeros(layout.shape, dtype=wide) for layout in results[1:]]
    for start in range(0, batch, size):
        made = target(*(image[start : start + size] for image in images), weight, *rest)
        first, *others = made if target is BACKWARD else (made,)
        if whole is not None:
            whole[start : start + size] = 0 if first is None else first
        for total, part in zip(sums, others, strict=True):
            if total is not None and part is not None:
                total += part
    pairs = zip(results[1:], sums, strict=True)
    return [
        whole,
        *(None if layout is None or total is None else empty(layout).copy_(total) for layout, total in pairs),
    ]
