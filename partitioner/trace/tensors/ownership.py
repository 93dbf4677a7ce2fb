"""Who owns a tensor's memory: taking over weights, borrowing plain tensors, and handing results back."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from partitioner.passes.ir.graph import Value
from partitioner.runtime import private
from partitioner.runtime.machine.staging import stage
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.origins import user_line
from partitioner.trace.tensors.attachments import Attachments
from partitioner.trace.tensors.companions import companions
from partitioner.trace.tensors.entries import StateEntry, entry_of
from partitioner.trace.tensors.fingerprints import Fingerprints
from partitioner.trace.tensors.referrers import MustStay, Referrers
from partitioner.trace.tensors.storage import Cell, Keeper, Version
from partitioner.trace.tensors.tensor import Managed, on_host, repoint, wrap
from partitioner.trace.tensors.turning import become
from partitioner.trace.tensors.watching import Watch, make_plain


class Ownership:
    """Adopts parameters, borrows plain tensors, and makes results plain again, for one device."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._device = keeper, keeper.device
        self._lent: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()  # by id(storage)
        self._spans: dict[Cell, list[tuple[int, int]]] = {}  # what this call has viewed of each
        self.watch, self.fingerprints = Watch(keeper), Fingerprints(self._device)
        self.attached = Attachments()
        self.notes: dict[int, str] = {}  # why a weight was left where it is
        self.referrers = Referrers(self._device)
        self._on_trial: list[tuple[torch.Tensor, torch.Tensor]] | None = None  # taken over, with what each was

    def end_call(self) -> None:
        self.referrers.look_again()
        self.forget_all()

    def forget_all(self) -> None:
        for cell in list(self._spans):
            self.forget(cell)
        self.fingerprints.forget_all()  # also those of plain memory that was read through a tensor of ours

    def awaited(self, only_writes: bool) -> bool:
        """Whether the tape may have yet to write a plain tensor, or else to use one."""
        return any(not cell.version.present for cell in self._spans) if only_writes else bool(self._spans)

    def stop_watching(self, tensor: torch.Tensor) -> None:
        if (cell := self.lent_cell(tensor)) is not None:
            self.watch.stop(cell)

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        """Tensors that are taken over inside keep their memory where it is, and get it back at the end."""
        self._on_trial = taken = list[tuple[torch.Tensor, torch.Tensor]]()
        try:
            yield
        finally:
            self._on_trial = None
            with private.unrecorded():
                for tensor, old in taken:
                    become(tensor, old)
                    self._device.borrow(private.storage(self.native(old)), 0)  # the device stops counting it as ours

    def native(self, tensor: torch.Tensor) -> torch.Tensor:
        native = self._device.native_tensor(tensor)
        if native is None:
            raise UnsupportedError(
                f"{user_line()} uses a {type(tensor).__name__}, a tensor subclass that partitioner cannot "
                "plan. Convert it to a plain tensor before the step, or give its class a __tensor_flatten__."
            )
        return native

    def lent_cell(self, tensor: torch.Tensor) -> Cell | None:
        """The cell of a plain tensor that the tape uses."""
        native = self._device.native_tensor(tensor)
        if native is None or native.layout is not torch.strided or not self._lent:
            return None
        with private.no_function_modes():
            return self._lent.get(id(private.storage(native)))

    def borrow(self, tensor: torch.Tensor) -> tuple[Cell, TensorLayout]:
        """A cell over a plain tensor's storage.

        Offsets count from the first view that the call used, so `data[i]` has one layout for every `i`.
        """
        native = self.native(tensor)
        storage, layout = private.storage(native), TensorLayout.of(native)
        start, itemsize = layout.offset * layout.dtype.itemsize, layout.dtype.itemsize
        cell = self._lent.get(id(storage))
        if cell is None:
            cell = self._lent[id(storage)] = Cell(self._keeper, Value(0, layout.dtype, lent=True))
            cell.version.device = self._device.borrow(storage, start)
            cell.loan = cell.version.device
        buffer = cell.loan
        assert buffer is not None
        if buffer.base % itemsize:
            raise UnsupportedError(f"{user_line()} views one tensor as dtypes that do not align. Clone it first.")
        layout = layout._replace(offset=layout.offset - buffer.base // itemsize)
        if cell not in self._spans:
            self.watch.on_first_use(cell, tensor)
        spans = self._spans.setdefault(cell, [])
        span = start, start + layout.span * itemsize
        if not any(low <= span[0] and span[1] <= high for low, high in spans):
            spans[:] = _merged([*spans, span])
            buffer.charge(sum(high - low for low, high in spans))
            buffer.nbytes = max(buffer.nbytes, layout.end_bytes)
        return cell, layout

    def forget(self, cell: Cell) -> None:
        """Stop counting a plain tensor, unless one of ours views its memory."""
        self._spans.pop(cell, None)
        self.watch.stop(cell)
        self.fingerprints.forget(cell)
        if cell.loan is not None and not cell.lasting and not any(isinstance(ref(), Managed) for ref in cell.wrappers):
            cell.loan.charge(0)
            self._lent.pop(id(cell.loan.storage), None)

    def adopt(self, tensor: torch.Tensor, label: str = "", weight: bool = False) -> bool:
        """Take over a plain tensor on our device, with its gradient. Returns whether the tensor is ours."""
        if isinstance(tensor, Managed) and (tensor._cell.version.value.label or not label):
            with private.no_function_modes():
                if not tensor.is_leaf or tensor.grad is None or isinstance(tensor.grad, Managed):
                    return True
        with private.unrecorded():
            for name, part in companions(tensor, label):
                self.adopt(part, name, weight)
            if not isinstance(tensor, Managed) and not self._adopt(tensor, label, weight):
                return False
            assert isinstance(tensor, Managed)
            version = tensor._cell.version
            if label and version.value.label != label and not version.value.label:
                version.value = replace(version.value, label=label)
            grad = tensor.grad if tensor.is_leaf else None
            if grad is not None and not isinstance(grad, Managed):
                tensor.grad = None
                self._adopt(grad, f"{label}.grad", weight=False)
                tensor.grad = grad
        return True

    def adopt_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Take over state that was loaded, or made without us. A number on the CPU, such as a count, stays as it is."""
        for param, entry in optimizer.state.items():
            for name, item in entry.items():
                if not isinstance(item, Managed) and isinstance(item, torch.Tensor):
                    number = name == "step" or (isinstance(param, torch.Tensor) and item.dim() == 0 < param.dim())
                    if not (number and item.is_cpu):
                        self.adopt(item, name)

    def _adopt(self, tensor: torch.Tensor, label: str, weight: bool) -> bool:
        device = self._device
        if isinstance(tensor, StateEntry) and tensor._source.is_cpu:  # as after `load_state_dict(..., assign=True)`
            become(tensor, tensor._source)
            return True
        native = device.native_tensor(tensor)
        if native is None or tensor.device != device.reported or tensor.layout is not torch.strided:
            return False
        if tensor.is_quantized or tensor.is_nested or not tensor.is_leaf or tensor.is_inference():
            return False
        followers = self.followers([tensor], label if weight else None)
        if followers is None:
            return False
        # On the CPU it has no device to be on yet. An old graph would keep its memory from being freed.
        if self._on_trial is None and (device.reported.type == "cpu" or private.aliases(native) > len(followers)):
            wrapper = on_host(self._keeper, native, weight)
        else:
            storage = private.storage(native)
            cell = Cell(self._keeper, Value(storage.nbytes(), native.dtype, weight=weight))
            cell.version.device = device.adopt(storage, storage.nbytes())
            device.note(cell.version)
            wrapper = wrap(cell, TensorLayout.of(native))
        wrapper._cell.home = tensor.device
        if self._on_trial is not None:
            self._on_trial += [(one, one.data) for one in (tensor, *(entry for entry, _ in followers))]
        become(tensor, wrapper, label)
        follow(followers)
        return True

    def followers(self, group: list[torch.Tensor], label: str | None) -> list[tuple[torch.Tensor, Any]] | None:
        """What `follow` takes, once these are ours. None if they must stay; the plan then explains any `label`."""
        try:
            if self.lent_cell(group[0]):
                raise MustStay("the step has used another tensor that shares its memory")
            followers = self.referrers.followers(group)
        except MustStay as stay:
            if label is not None:
                self.notes[id(group[0])] = (
                    f"{label or 'a parameter'} cannot leave the device: {stay}. Drop that reference, or give it a copy."
                )
            return None
        self.notes.pop(id(group[0]), None)
        return followers

    def lend(self, cell: Cell) -> None:
        """Give a value that is on the device to the user. Tensors that still view the cell share its memory."""
        version = cell.version
        if version.value.lent:
            return
        assert version.device is not None
        self.lend_at(cell, self._device.export(version.device.storage))

    def lend_at(self, cell: Cell, storage: torch.UntypedStorage) -> None:
        """The same, where the user has been given its values in `storage`."""
        version = cell.version
        version.device = cell.loan = self._device.borrow(storage, 0)
        version.device.nbytes, version.host, version.disk = version.nbytes, None, None
        version.device.charge(version.nbytes)
        version.value = replace(version.value, lent=True)
        self._lent[id(storage)] = cell

    def lent_view(self, tensor: Managed) -> torch.Tensor:
        """A plain tensor that shares the memory of one of ours, which from now on stays on the device."""
        cell = tensor._cell
        self._keeper.record(lambda recorder: recorder.lossy.make_exact(cell))
        self._keeper.finish_all()
        self._keeper.sync([cell.version], on_device=True)
        self.lend(cell)
        return self.values_of(tensor)

    def rebind(self, tensor: torch.Tensor, source: torch.Tensor, in_call: bool) -> Callable[[], None]:
        """`tensor.data = source`, after which the two share memory. Returns how to undo it."""
        if isinstance(source, StateEntry):
            source = source._source if source._source.device == tensor.device else source
        make_plain(tensor)
        old, weight = tensor.data, isinstance(tensor, torch.nn.Parameter)
        if isinstance(tensor, Managed) and isinstance(source, Managed):
            repoint(tensor, source._cell, source._layout)
        elif isinstance(tensor, Managed) and in_call and source.device == tensor.device:
            repoint(tensor, *self.borrow(source))
        elif isinstance(source, Managed) and (is_lazy(tensor) or not (weight or source._cell.lasting)):
            become(tensor, self.lent_view(source))
        else:
            become(tensor, source)  # if that is plain, a step can take it over again
        return functools.partial(_point_back, tensor, old)

    def detach_from_user(self, version: Version) -> bool:
        """Give a lent version a copy of its own, so that the user may write to the tensor. False if we cannot."""
        cell, loan = version.cell(), version.device
        if cell is not None and loan is not None and any(low < loan.base for low, _ in self._spans.get(cell, ())):
            return False
        if cell is not None and cell.version is version:
            cell.version = Version(cell, version.value)
            cell.version.device = loan
        if loan is not None:
            version.nbytes, version.device = loan.nbytes, None
            stage(self._device, version, loan.raw())
        version.value = replace(version.value, nbytes=version.nbytes, lent=False)
        return True

    def plain(self, tensor: Managed) -> torch.Tensor:
        """A plain tensor over the memory of a lent cell, attached to autograd where `tensor` is."""
        with private.unrecorded():
            if tensor.requires_grad and not tensor.is_leaf:
                return self.attached.attach(tensor, self.values_of(tensor))
            return self.values_of(tensor).requires_grad_(tensor.requires_grad)

    def values_of(self, tensor: Managed) -> torch.Tensor:
        """The same, with no history."""
        buffer = tensor._cell.loan
        assert buffer is not None
        with private.unrecorded():
            return self._device.user_tensor(buffer.view(tensor._layout).detach())


def _point_back(tensor: torch.Tensor, old: torch.Tensor) -> None:
    if isinstance(tensor, Managed) and isinstance(old, Managed):
        repoint(tensor, old._cell, old._layout)
    else:
        become(tensor, old)


def follow(followers: list[tuple[torch.Tensor, Managed]]) -> None:
    """Make each entry of an earlier state dict stand for its tensor, on the device that it reports."""
    for entry, tensor in followers:
        become(entry, entry_of(tensor) if entry.is_cpu else wrap(tensor._cell, tensor._layout))


def _merged(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if merged and low <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return merged
