"""The plain tensors in which a quantized weight, or a quantized moment, really has its bytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from partitioner.runtime import private
from partitioner.trace.tensors.tensor import plain_class

MAX_DEPTH = 3  # of objects within objects, as in a quantization state that has one for its own scales


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether its class has a way of its own to move it, as one must that keeps more than its own memory."""
    return private.is_flattenable(tensor) or plain_class(tensor).to is not torch.Tensor.to


def companions(tensor: torch.Tensor, name: str = "", module: Any = None) -> Iterator[tuple[str, torch.Tensor]]:
    """Those of a subclass that PyTorch can flatten, or the attributes of a packed weight and of its `module`."""
    if private.is_flattenable(tensor):
        yield from ((f"{name}.{i}", inner) for i, inner in enumerate(private.flattened(tensor)))
    elif is_packed(tensor):
        found = {id(item): (f"{name}.{key}", item) for owner in (module, tensor) for key, item in _held(owner, 0)}
        yield from (pair for pair in found.values() if pair[1].dim() and pair[1].device == tensor.device)


def _held(owner: Any, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    ours = getattr(type(owner), "WRAPPED_ATTRIBUTES", ())
    for key, item in getattr(owner, "__dict__", {}).items():
        if isinstance(item, torch.Tensor):
            yield from [(key, item)] if item.layout is torch.strided and not item.requires_grad else []
        elif depth < MAX_DEPTH and key not in ours and not callable(item):
            yield from _held(item, depth + 1)
