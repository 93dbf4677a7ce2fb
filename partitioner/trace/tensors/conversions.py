"""Ops that only copy a state dict's entries. A saver may run them on every entry before it writes any.

Transformers does so to give a mixture's experts the keys of their checkpoint. So the results keep to the budget for
RAM as any other copy for a saver does, and their memory is a file's where it has no room.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from partitioner.passes.ir.op_info import aten
from partitioner.runtime import private
from partitioner.runtime.backends.device import Device
from partitioner.runtime.constants import PART_BYTES
from partitioner.runtime.disk import mapped
from partitioner.runtime.machine import staging
from partitioner.runtime.memory.buffers import Buffer
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.shapes import map_leaves, meta_tensor

_JOINS = {aten.cat.default: aten.cat.out, aten.stack.default: aten.stack.out}
_COPIES = (aten.clone.default, aten._to_copy.default)


def is_large_copy(op: Any, tensors: list[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    """Into ordinary memory on the CPU."""
    ordinary = (kwargs.get("device") or tensors[0].device).type == "cpu" and not kwargs.get("pin_memory")
    return (op in _JOINS or op in _COPIES) and ordinary and mapped.suits(sum(tensor.nbytes for tensor in tensors))


def copy(
    device: Device, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], values: Callable[[Any], torch.Tensor]
) -> torch.Tensor:
    """`values` gives those of an entry."""
    plain = map_leaves(lambda leaf: values(leaf) if isinstance(leaf, torch.Tensor) else leaf, args)
    with private.unrecorded():
        shapes = map_leaves(_on_meta, plain)
        layout = TensorLayout.of(op(*shapes, **{name: arg for name, arg in kwargs.items() if name != "device"}))
        data = staging.in_a_file(device, (), layout.end_bytes)
        data = staging.in_ram(device, layout.end_bytes, counted=True) if data is None else data
        result = Buffer(data.untyped_storage(), len(data)).view(layout).detach()
        if op in _JOINS:
            _JOINS[op](*plain, **kwargs, out=result)
        else:
            _copy_in_parts(result, plain[0])
    return result


def _copy_in_parts(target: torch.Tensor, source: torch.Tensor) -> None:
    """A copy touches pages faster than the thread that unmaps them looks."""
    count = 1 + max(target.nbytes, source.nbytes) // PART_BYTES
    for place, part in zip(*(torch.atleast_1d(each).chunk(count) for each in (target, source)), strict=True):
        place.copy_(part)
        mapped.unmap(target.untyped_storage())
        mapped.unmap(source.untyped_storage())


def _on_meta(leaf: Any) -> Any:
    return meta_tensor(TensorLayout.of(leaf)) if isinstance(leaf, torch.Tensor) else leaf
