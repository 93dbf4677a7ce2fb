"""Changes that PyTorch and Python have no call for, made by writing to their objects' memory.

Each finds its place by comparing objects that were made through ordinary calls, so no offset is written down here.
A version in which that fails is refused. `tests/runtime/test_private.py` tests each on every version that we support.
"""

from __future__ import annotations

import ctypes
import functools
import gc
from collections.abc import Callable
from typing import Any

import torch

from partitioner.runtime.spec.errors import unknown_version

_C: Any = torch._C
_TENSOR_WORDS, _STORAGE_BYTES = 24, 72  # less than the size of a `TensorImpl`, and of a `StorageImpl`
_POINTER_FLAGS = 3  # in a row: whether to check at all, then to refuse writable and read-only pointers
_IMMUTABLE_TYPE = 1 << 8
MISSING = object()
# All of the process's addresses. Writing through these needs no new `ctypes` value each time.
_BYTES = memoryview((ctypes.c_uint8 * (1 << 57)).from_address(0)).cast("B")
_WORDS = _BYTES.cast("Q")


class _Probe(torch.Tensor):
    """A tensor subclass that is made only to be compared with others."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise NotImplementedError


def _probe(kind: type) -> torch.Tensor:
    return torch.Tensor._make_wrapper_subclass(kind, (1,), device=torch.device("cpu"))


@functools.cache
def _dispatch_keys() -> tuple[int, int]:
    """Where a tensor keeps its dispatch keys, and the bits that send its ops to `__torch_dispatch__`."""
    keys = _C.DispatchKeySet(_C.DispatchKey.Python).add(_C.DispatchKey.PythonTLSSnapshot)
    probe = _probe(_Probe)
    words = (ctypes.c_uint64 * _TENSOR_WORDS).from_address(probe._cdata)
    places = [i for i, word in enumerate(words) if word == _C._dispatch_keys(probe).raw_repr()]
    if len(places) != 1:
        raise unknown_version("a tensor's dispatch keys cannot be found")
    return places[0] * ctypes.sizeof(ctypes.c_uint64), keys.raw_repr()


def set_python_dispatch(tensor: torch.Tensor, on: bool) -> None:
    """`TensorImpl::set_python_dispatch`, which PyTorch calls only when it makes a tensor."""
    offset, bits = _dispatch_keys()
    keys = ctypes.c_uint64.from_address(tensor._cdata + offset)
    keys.value = keys.value | bits if on else keys.value & ~bits


def add_dispatch_keys(tensor: torch.Tensor, bits: int) -> None:
    _WORDS[(tensor._cdata + _dispatch_keys()[0]) >> 3] |= bits


@functools.cache
def _read_only_flag() -> int:
    """Where a storage keeps the flag that refuses read-only pointers: just after the one for writable pointers."""
    probe = _probe(_Probe)
    address = _C._storage_address(probe)
    before = ctypes.string_at(address, _STORAGE_BYTES)
    _C._set_throw_on_mutable_data_ptr(probe)
    after = ctypes.string_at(address, _STORAGE_BYTES)
    changed = [i for i in range(_STORAGE_BYTES - 1) if before[i] != after[i]]
    if changed and changed[0] + _POINTER_FLAGS - 2 >= changed[-1] and not after[changed[-1] + 1]:
        ctypes.c_bool.from_address(address + changed[-1] + 1).value = True
        try:
            _C._data_address(probe)
        except RuntimeError:
            return changed[-1] + 1
    raise unknown_version("a tensor without memory cannot be kept from C++")


def forbid_pointers(wrapper: torch.Tensor) -> None:
    """Make C++ that asks for its memory raise, instead of getting null. Only CUDA builds have a call for all of it."""
    _C._set_throw_on_mutable_data_ptr(wrapper)
    _BYTES[_C._storage_address(wrapper) + _read_only_flag()] = True


def suspend_pointers(tensor: torch.Tensor) -> Callable[[], object]:
    """The same for a tensor that has memory. Returns how to undo it, which must be done while its storage lives."""
    flags = _C._storage_address(tensor) + _read_only_flag() + 1 - _POINTER_FLAGS
    before = ctypes.string_at(flags, _POINTER_FLAGS)
    forbid_pointers(tensor)
    return functools.partial(ctypes.memmove, flags, before, _POINTER_FLAGS)


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """`setattr`, or `delattr` for `MISSING`. It can also replace a method of a class that is written in C."""
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE_TYPE:
        (attributes,) = gc.get_referents(vars(owner))
        attributes[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    elif value is MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
