"""A call's key: all of its arguments but the values in its tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from partitioner.runtime import private, private_autograd
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.recorder import Recorder
from partitioner.trace.replay.placeholders import Placeholder
from partitioner.trace.tensors.tensor import Managed
from partitioner.trace.tensors.watching import Awaited

_AS_THEY_ARE = frozenset([int, str, type(None), type(...), torch.memory_format])
_TENSORS = frozenset([Placeholder, Managed, torch.Tensor, torch.nn.Parameter, Awaited])
_SEQUENCES = frozenset([tuple, list, torch.Size])
# What a tensor is to autograd. They are no arguments, so no key can be read in two ways.
_PLACEHOLDER, _CONSTANT, _INFERRED, _LEAF, _REAL, _AGAIN = (object() for _ in range(6))


class Arguments:
    """Those of one call, taken apart."""

    __slots__ = ("casts", "key", "leaves", "numbers", "odd", "ours", "placeholders", "tensors")

    def __init__(self, *start: Any) -> None:
        self.key = list(start)
        self.tensors: list[Any] = []  # each once
        self.numbers: dict[int, int] = {}  # their places, by id
        self.leaves: list[Managed] = []  # those that require a gradient
        self.ours = self.placeholders = False  # whether it has any such tensor
        self.odd = False  # some tensor has a real history, or is one that autograd treats in a way of its own
        self.casts = False  # it names a dtype


class KeyReader:
    """Takes calls apart for one device."""

    def __init__(self, recorder: Recorder, see_parameter: Callable[[torch.Tensor], None]) -> None:
        self._recorder, self._see_parameter = recorder, see_parameter
        self._keeper, self._device = recorder.keeper, recorder.device.reported

    def take(self, found: Arguments, items: Iterable[Any]) -> bool:
        """False if one of them is of a kind that no script can serve."""
        key = found.key
        for item in items:
            kind = type(item)
            if kind in _AS_THEY_ARE:
                key.append(item)
            elif kind in _TENSORS:
                if id(item) in found.numbers:
                    key += _AGAIN, found.numbers[id(item)]
                    continue
                if kind is Placeholder:
                    if item._edge is None or item._cell.keeper is not self._keeper:
                        return False
                    key += _PLACEHOLDER, item._layout
                    found.ours = found.placeholders = True
                elif not self._take_tensor(found, item):
                    return False
                found.numbers[id(item)] = len(found.tensors)
                found.tensors.append(item)
            elif kind in _SEQUENCES:
                key += kind, len(item)
                if not self.take(found, item):
                    return False
            elif kind is float or kind is bool:
                key += kind, item or repr(item)  # the sign of a zero matters
            elif kind is slice:
                key.append(slice)
                if not self.take(found, (item.start, item.stop, item.step)):
                    return False
            elif (kind is torch.dtype and not item.is_complex) or (kind is torch.device and item == self._device):
                key.append(item)
                found.casts = True
            else:
                return False
        return True

    def _take_tensor(self, found: Arguments, tensor: Any) -> bool:
        if id(tensor) not in self._recorder.parameters and (
            type(tensor) is torch.nn.Parameter or private.PARAMETER_MARK in tensor.__dict__
        ):
            self._see_parameter(tensor)
        if type(tensor) is not Managed:
            return self._take_plain(found, tensor)
        layout = tensor._layout
        if tensor._cell.keeper is not self._keeper or layout.neg or layout.dtype.is_complex:
            return False
        if not tensor.requires_grad:
            kind = _INFERRED if tensor.is_inference() else _CONSTANT
        elif not private_autograd.is_view(tensor) and tensor.is_leaf:  # a view may raise if it is asked that
            usual = tensor.grad_dtype is layout.dtype and not tensor.is_inference()
            kind = _LEAF if usual else _REAL
            found.leaves.append(tensor)
        else:
            kind = _REAL
        found.key += kind, layout
        found.ours = True
        found.odd |= kind is _REAL or kind is _INFERRED
        return True

    def _take_plain(self, found: Arguments, tensor: torch.Tensor) -> bool:
        strided = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not strided or tensor.requires_grad or tensor.is_complex() or tensor.is_neg():
            return False
        device = tensor.device
        found.key += TensorLayout(tensor.dtype, tuple(tensor.shape), tensor.stride()), device, tensor.is_inference()
        found.odd |= tensor.is_inference()
        return device == self._device or (tensor.is_cpu and tensor.dim() == 0)
