"""The entries of a state dict: CPU tensors that stand for ours, and have no memory until someone asks for it.

An op that writes an entry, or mixes it with tensors on the device, runs on the tensor that it stands for, in program
order. Any other op gets that tensor's present values. Code that takes a pointer, as safetensors does, gets a mirror.
Where tensors are divided among processes, an entry holds a mirror from the start, so that one can read it alone.
"""

from __future__ import annotations

import copy
import weakref
from typing import Any, ClassVar

import torch

from partitioner.passes.ir.op_info import facts
from partitioner.runtime import private
from partitioner.runtime.memory.buffers import Buffer
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.shapes import map_leaves
from partitioner.trace.tensors import conversions
from partitioner.trace.tensors.storage import Version
from partitioner.trace.tensors.tensor import Managed, Wrapper, dress, on_host, read, wrap, written_tensors
from partitioner.trace.tensors.turning import become

_CPU, _COPY = torch.device("cpu"), torch.ops.aten.copy_.default
_CLONE = torch.ops.aten.clone.default
_PICKLED: weakref.WeakKeyDictionary[Version, weakref.ref[torch.UntypedStorage]] = weakref.WeakKeyDictionary()


class StateEntry(Wrapper):
    """What a state dict holds for one of our tensors. It passes its ops on to that tensor."""

    WRAPPED_ATTRIBUTES = ("_source", "_memory", "_gathered")
    # Under the launcher a script takes its entries for the GPU's tensors, and expects what it makes of them there.
    COMPUTES_ON_DEVICE: ClassVar[bool] = False
    _source: Managed
    _memory: torch.Tensor  # the mirror, once its address is known outside
    _gathered: torch.Tensor | None  # the mirror, where tensors are divided

    @classmethod
    @private.hidden_from_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return run(op, args, kwargs or {})

    def _values(self) -> torch.Tensor:
        if not self._is_divided():
            return read(self._source)
        mirror = self._mirror(exposed=False)
        with private.unrecorded():
            return mirror.clone()

    def _passing_values(self) -> torch.Tensor:
        """Only to be read. Their memory is a file's if RAM is short."""
        if self._is_divided():
            return self._mirror(exposed=False)
        return self._source._cell.keeper.read(self._source._cell, self._source._layout, may_map=True)

    def _is_divided(self) -> bool:
        return self._gathered is not None and self._source._cell.keeper.stays_spread(self._source._cell)

    def _mirror(self, exposed: bool = True) -> torch.Tensor:
        source = self._source
        mirror = source._cell.keeper.mirror(source, exposed, gather=self._gathered is None)
        return mirror if mirror.is_cpu else _whole_copy(source).view(source._layout)  # its model has been released

    def _viewed_by(self, viewer: object) -> None:
        self._source._viewed_by(viewer)

    def _addressable(self) -> torch.Tensor:
        self._memory = self._mirror()
        return self._memory

    def data_ptr(self) -> int:
        return self._addressable().data_ptr()

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        return private.storage(self._addressable())

    def __dlpack__(self, **options: Any) -> Any:
        self._viewed_by(mirror := self._mirror())
        return mirror.__dlpack__(**options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Tied entries stay tied. A mirror would be kept up to date for as long as the pickler's garbage lives."""
        source = self._source
        if source._cell.loan is not None or source._cell.mirrored or source._cell.newer is not None:
            values = self._mirror(exposed=False)
        else:
            reference = _PICKLED.get(source._cell.version)
            storage = reference() if reference else None
            copied = _whole_copy(source) if storage is None else Buffer(storage, storage.nbytes())
            _PICKLED[source._cell.version] = weakref.ref(copied.storage)
            with private.unrecorded():
                values = copied.view(source._layout)
        with private.unrecorded():
            return dress(values, self, dict).__reduce_ex__(protocol)

    def __copy__(self) -> StateEntry:
        return entry_of(self._source, self._gathered)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        source = self._source
        if self._stands_for_the_device():
            return self._own_copy(self._values())
        if source._cell.loan is not None:
            values = self._values()
        else:
            if id(source._cell) not in memo:  # tied entries stay tied
                memo[id(source._cell)] = self._whole()
            with private.unrecorded():
                values = memo[id(source._cell)].view(source._layout).detach()
        with private.unrecorded():
            return dress(values, self, lambda attributes: copy.deepcopy(attributes, memo))

    def _stands_for_the_device(self) -> bool:
        return self.COMPUTES_ON_DEVICE and not self._source.is_cpu and self._gathered is None

    def _own_copy(self, values: torch.Tensor) -> StateEntry:
        """The entry of a copy that is ours too, since a copy of every weight may not fit the device."""
        with private.unrecorded():
            copied = on_host(self._source._cell.keeper, values)
            copied._cell.lasting = True
            return entry_of(copied)

    def _whole(self) -> Buffer:
        if not self._is_divided():
            return _whole_copy(self._source)
        storage = private.storage(self._mirror(exposed=False))
        with private.unrecorded():
            return Buffer(storage.clone(), storage.nbytes())

    def cpu(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.to("cpu", *args, **kwargs)

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """A script for a GPU says `.cpu()` to keep a copy, so that must not give an entry that follows the weight."""
        named = "device" in kwargs or any(isinstance(arg, str | int | torch.device | torch.Tensor) for arg in args[:1])
        if not named or self._source.is_cpu:
            return super().to(*args, **kwargs)
        return (self._values() if self._is_divided() else self._source).to(*args, **kwargs)


def entry_of(tensor: Managed, gathered: torch.Tensor | None = None) -> StateEntry:
    entry: StateEntry = private.make_wrapper(StateEntry, tensor._layout, _CPU)
    entry._source, entry._gathered = wrap(tensor._cell, tensor._layout), gathered
    return entry


def source_of(tensor: Wrapper) -> Managed:
    source = tensor._source if isinstance(tensor, StateEntry) else tensor
    assert isinstance(source, Managed)
    return source


def _whole_copy(source: Managed) -> Buffer:
    cell = source._cell
    nbytes = cell.version.value.exact.nbytes
    data = cell.keeper.read(cell, TensorLayout.flat(torch.uint8, nbytes), may_map=True)
    return Buffer(private.storage(data), nbytes)


def run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    known, first = facts(op), args[0]
    if "cpu" in known.composite_on:
        return private.decompose(op, args, kwargs)
    if known.view and isinstance(first, StateEntry):
        with torch.inference_mode(first.is_inference()):
            return map_leaves(lambda view: entry_of(view, first._gathered), op(first._source, *args[1:], **kwargs))
    if op is torch.ops.aten.set_.source_Tensor:
        first.data = args[1]
        return first
    tensors = private.tree_tensors((args, kwargs))
    written = [tensor for tensor in written_tensors(known, args, kwargs) if isinstance(tensor, StateEntry)]
    device = written[0]._source.device if written else _device_among(tensors, kwargs.get("device"))
    entries: dict[int, StateEntry] = {}
    # Between steps, work on the user's own tensors is no business of the budget.
    plain = not (written or private.recording() or any(isinstance(tensor, Managed) for tensor in tensors))
    only_entries = all(
        isinstance(t, StateEntry) and t._stands_for_the_device() for t in tensors if t.dim() or t is first
    )
    if only_entries and plain and isinstance(first, StateEntry) and kwargs.get("device") is None:
        if op is _CLONE:
            return first._own_copy(_copied(op, args, kwargs))
        device, plain = first._source.device, False
    if plain and all(isinstance(t, StateEntry) for t in tensors) and conversions.is_large_copy(op, tensors, kwargs):
        return _copied(op, args, kwargs)

    def operand(leaf: Any) -> Any:
        if isinstance(leaf, StateEntry):
            if plain:
                return leaf._values() if device is None or op is _COPY else leaf._values().to(device)
            alone = leaf._is_divided() and not private.recording() and not any(leaf is one for one in written)
            if leaf._source.device == device and not alone:
                entries[id(leaf._source)] = leaf
                return leaf._source
            leaf = leaf._values().to(device if alone and op is not _COPY else _CPU)
        follows = written and isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.dim()
        return leaf.to(device) if follows and op is not _COPY else leaf

    result = op(*map_leaves(operand, args), **{name: map_leaves(operand, arg) for name, arg in kwargs.items()})
    for entry in written:
        if TensorLayout.of(entry) != entry._source._layout:  # as after `t_` or `resize_`
            become(entry, entry_of(entry._source, entry._gathered))
        if entry._is_divided() and not private.recording():  # every process writes, and then one may read alone
            entry._mirror(exposed=False)
    return map_leaves(lambda leaf: entries.get(id(leaf), leaf), result)


def _copied(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    first = next(tensor for tensor in private.tree_tensors(args) if isinstance(tensor, StateEntry))
    return conversions.copy(first._source._cell.keeper.device, op, args, kwargs, StateEntry._passing_values)


def _device_among(tensors: list[torch.Tensor], target: torch.device | None) -> torch.device | None:
    """Where an op that only reads entries meets their tensors. None if it is plain work for the CPU."""
    ours = (t.device for t in tensors if isinstance(t, Managed) or not t.is_cpu)
    return next(ours, None) or (_CPU if private.recording() and target in (None, _CPU) else None)
