"""PyTorch's own savers and loaders, on our tensors and inside the budget for RAM.

The first six are gates of lasting rows in `patch_table.py`. Each leaves other tensors alone.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import torch

from partitioner import saved_tables
from partitioner.driver.devices import any_in_call
from partitioner.driver.owner import Owner
from partitioner.driver.weights.constructing import little_room
from partitioner.runtime import private, system
from partitioner.runtime.backends.device import Device
from partitioner.runtime.disk import mapped
from partitioner.runtime.disk.spill import default_directory
from partitioner.runtime.machine import staging
from partitioner.runtime.memory.buffers import Buffer
from partitioner.trace.tensors import wrappers
from partitioner.trace.tensors.entries import StateEntry, source_of
from partitioner.trace.tensors.tensor import Managed, Wrapper

_LOADING: contextvars.ContextVar[tuple[Device, bool] | None] = contextvars.ContextVar("loading", default=None)


def load_module(original: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    owner = next((param._cell.keeper for param in module.parameters() if isinstance(param, Managed)), None)
    with loading_into(owner) if isinstance(owner, Owner) else contextlib.nullcontext():
        return original(module, *args, **kwargs)


def resolve_data(original: Any, planner: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.distributed.checkpoint` looks into the storage of what it writes, and keeps it until a file is closed."""
    data = original(planner, *args, **kwargs)
    return _snapshot(data) if isinstance(data, Wrapper) else data


def plan_load(original: Any, planner: Any) -> Any:
    """It loads in place, so a table's entry is first given the size of the one that was saved."""
    for key, entry in planner.state_dict.items():
        saved = getattr(planner.metadata.state_dict_metadata.get(key), "size", None)
        if isinstance(entry, saved_tables.TableState) and saved is not None and saved != entry.shape:
            large = mapped.suits(nbytes := saved.numel()) and nbytes > system.share_bytes() // saved_tables.RAM_SHARE
            entry.data = mapped.copy_of((), nbytes, default_directory()) if large else entry.new_empty(nbytes)
    return original(planner)


def stage_tensor(original: Any, stager: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """`async_save` copies each tensor to RAM, by its storage."""
    if not isinstance(tensor, Wrapper):
        return original(stager, tensor, *args, **kwargs)
    values = _snapshot(tensor)
    return original(stager, values, *args, **kwargs) if stager.share_memory else values


def stage_state_dict(original: Any, stager: Any, state_dict: Any) -> Any:
    """The same, where `async_save` is given a writer."""
    leaves = private.tree_leaves(state_dict)
    if not any(isinstance(leaf, Wrapper) for leaf in leaves):
        return original(stager, state_dict)
    others = [leaf for leaf in leaves if not isinstance(leaf, Wrapper)]
    staged = iter(original(stager, {"others": others})["others"])
    return private.tree_map(lambda leaf: _snapshot(leaf) if isinstance(leaf, Wrapper) else next(staged), state_dict)


def unwrap_codes(original: Any, quantizer: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Transformers saves MXFP4 codes past `state_dict`, and may reorder them first. It is given copies on the CPU."""
    with wrappers.replaced(model, _snapshot):
        return original(quantizer, model, *args, **kwargs)


def _snapshot(tensor: Wrapper) -> torch.Tensor:
    """A plain copy, whose memory is a file's if RAM is short."""
    if isinstance(tensor, StateEntry) and tensor._is_divided():
        return tensor._values()
    source = source_of(tensor)
    return source._cell.keeper.read(source._cell, source._layout, may_map=True).detach()


@contextlib.contextmanager
def loading_into(owner: Owner) -> Iterator[None]:
    """A job resumes before its first step has stated a budget. A model that was placed on disk then stays there."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mapped.loading())
        if not (owner.accounts.has_budget or any_in_call()) and owner.device.disk.in_use():
            stack.enter_context(owner.accounts.aside())
            owner.accounts.use(account := little_room(owner))
            with private.unrecorded():
                account.impose(owner.device)
        yield


@contextlib.contextmanager
def loading_within_budget(device: Device, nbytes: int) -> Iterator[None]:
    """Inside this, `torch.load` gives CPU tensors. If `nbytes` would crowd the budget, their memory is files'."""
    _register_reader()
    token = _LOADING.set((device, device.has_ram_for(2 * nbytes)))  # loading copies them once more
    try:
        yield
    finally:
        _LOADING.reset(token)


@functools.cache
def _register_reader() -> None:
    torch.serialization.register_package(0, lambda _: None, _restore)


def _restore(storage: Any, location: str) -> Any:
    """`torch.load` reads one storage at a time, and asks us where to put it."""
    if (loading := _LOADING.get()) is None:
        return None
    (device, fits), nbytes = loading, storage.nbytes()
    if fits or not mapped.suits(nbytes):
        return storage
    system.trim_heap()  # of the storage before this one
    with private.unrecorded():
        parts = staging.parts_of(Buffer(storage, nbytes).raw())
        return mapped.copy_of(parts, nbytes, device.disk.file.directory).untyped_storage()
