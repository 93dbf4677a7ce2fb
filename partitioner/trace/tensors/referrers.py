"""Find out who else can reach a tensor's memory, before that memory is taken away.

The entries of a state dict can follow the tensor, and an old autograd graph loses nothing. Anything else would be left
with stale values, so the tensor then stays where it is.
"""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch

from partitioner.runtime import private
from partitioner.runtime.backends.device import Device
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.origins import users_file

_AT_ONCE = 10_000  # objects whose referents are listed together


class MustStay(Exception):
    """Its text says who would be left behind."""


class _Census:
    """What Python's heap holds. Taking it takes some tenths of a second, and it keeps nothing alive."""

    def __init__(self, device: Device) -> None:
        self._device = device

    @functools.cached_property
    def tensors(self) -> dict[int, list[weakref.ref[torch.Tensor]]]:
        """By the address of their storage."""
        kinds, found = family(torch.Tensor), dict[int, list[weakref.ref[torch.Tensor]]]()
        natives = {id(t): (t, self._device.native_tensor(t)) for t in gc.get_objects() if type(t) in kinds}
        inner = {id(native) for tensor, native in natives.values() if native is not tensor}
        for key, (tensor, native) in natives.items():
            if native is not None and key not in inner and private.has_storage(native):
                found.setdefault(private.storage_address(native), []).append(weakref.ref(tensor))
        return found

    @functools.cached_property
    def in_dicts(self) -> set[int]:
        kinds = family(torch.Tensor)
        dicts = [item for item in gc.get_objects() if issubclass(type(item), dict)]
        return {id(item) for item in _referents(dicts) if type(item) in kinds}

    @functools.cached_property
    def arrays(self) -> list[tuple[int, int]]:
        """The bounds of each numpy array's memory. The collector does not list arrays, only what holds them."""
        kinds = family(np.ndarray) | {dict}
        holders = gc.get_objects()  # a list that was made before this call would hold itself, and so keep all alive
        holders += _users_locals()
        held = [item for item in _referents(holders) if type(item) in kinds]
        held += gc.get_referents(*(item for item in held if type(item) is dict and not gc.is_tracked(item)))
        arrays = {id(item): item for item in held if issubclass(type(item), np.ndarray)}
        return [(array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays.values()]


class Referrers:
    """Searches the process for whatever else shares a tensor's memory."""

    def __init__(self, device: Device) -> None:
        self._device, self._census = device, _Census(device)
        # So that a tensor that must stay costs no search on later steps: its storage's views then, and the reason.
        self._declined: weakref.WeakKeyDictionary[Any, tuple[int, str]] = weakref.WeakKeyDictionary()

    def look_again(self) -> None:
        self._census = _Census(self._device)

    def followers(self, group: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Of tensors that share one storage: each state dict entry, with the tensor that it stands for."""
        native = self._native(group[0])
        if not native.numel():
            return []
        if private.shared_between_processes(native):
            raise MustStay("its memory is shared with other processes or a file")
        if private.storage_is_held(native):
            raise MustStay("its storage is held elsewhere")
        if any(
            private.holders(t) > sum(private.view_base(u) is t for u in group) for t in group if not t.requires_grad
        ):
            raise MustStay("an autograd graph, TorchScript or an extension holds it")
        views, reason = self._declined.get(private.storage(native), (-1, ""))
        if views == private.aliases(native):
            raise MustStay(reason)
        try:
            self._check_arrays(native)
            return self._entries(group, native) if private.aliases(native) >= len(group) else []
        except MustStay as stay:
            self._declined[private.storage(native)] = private.aliases(native), str(stay)
            raise

    def _native(self, tensor: torch.Tensor) -> torch.Tensor:
        native = self._device.native_tensor(tensor)
        assert native is not None
        return native

    def _check_arrays(self, native: torch.Tensor) -> None:
        storage = private.storage(native)
        if native.is_cpu and not storage.resizable():  # PyTorch did not allocate it, or numpy has seen it
            start = storage.data_ptr()
            if any(low < start + storage.nbytes() and start < high for low, high in self._census.arrays):
                raise MustStay("a numpy array shares its memory")

    def _entries(self, group: Sequence[torch.Tensor], native: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        ours, layouts = set(map(id, group)), {TensorLayout.of(tensor): tensor for tensor in group}
        seen = {
            id(t): t
            for ref in self._census.tensors.get(private.storage_address(native), ())
            if (t := ref()) is not None
        }
        if not ours <= seen.keys():  # as after `gc.freeze`
            raise MustStay("another tensor shares its memory")
        entries, in_graphs = [], private.aliases(native) + 1 - len(group)
        for key in seen.keys() - ours:
            if id(private.view_base(seen[key])) in ours and not private.held_by_python(seen, key):
                continue
            like = layouts.get(TensorLayout.of(seen[key]))
            if (
                like is None
                or seen[key].requires_grad
                or private.holders(seen[key])
                or key not in self._census.in_dicts
            ):
                raise MustStay("another tensor shares its memory")
            entries.append((seen[key], like))
        if in_graphs - len(entries) > sum(map(private.holders, group)):  # each view that a graph saved holds its base
            raise MustStay("another tensor shares its memory")
        return entries


def family(kind: type) -> set[type]:
    return {kind}.union(*map(family, type.__subclasses__(kind)))


def _referents(objects: list[Any]) -> Iterator[Any]:
    for start in range(0, len(objects), _AT_ONCE):
        yield from gc.get_referents(*objects[start : start + _AT_ONCE])


def _users_locals() -> Iterator[list[Any]]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if users_file(frame.f_code.co_filename):
            yield list(frame.f_locals.values())
        frame = frame.f_back
