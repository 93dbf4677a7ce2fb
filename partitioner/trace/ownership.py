"""Who owns a tensor's memory: taking over weights, borrowing plain tensors, and handing results back.

A tensor changes hands by swapping what its Python object stands for, so every reference to it, in a
module, an optimizer or a closure, follows.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from partitioner.passes.ir import Value
from partitioner.runtime import private
from partitioner.runtime.errors import UnsupportedError
from partitioner.runtime.layout import Layout
from partitioner.runtime.staging import stage
from partitioner.trace.origins import user_line
from partitioner.trace.storage import Cell, Keeper, Version
from partitioner.trace.tensor import OWN_ATTRIBUTES, Managed, on_host, point, repoint, wrap


class Ownership:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._device = keeper, keeper.device
        self._lent: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()  # by id(storage)
        self._spans: dict[Cell, list[tuple[int, int]]] = {}  # what this call has viewed of each
        self.attached: weakref.WeakSet[Any] = weakref.WeakSet()  # where results join recorded autograd graphs
        self.notes: dict[int, str] = {}  # why a weight was left where it is

    def end_call(self) -> None:
        for cell in list(self._spans):
            self.forget(cell)

    def native(self, tensor: torch.Tensor) -> torch.Tensor:
        native = self._device.native_tensor(tensor)
        if native is None:
            raise UnsupportedError(
                f"{user_line()} uses a {type(tensor).__name__}, a tensor subclass that partitioner cannot "
                "plan. Convert it to a plain tensor before the step."
            )
        return native

    def lent_cell(self, tensor: torch.Tensor) -> Cell | None:
        """The cell of a plain tensor that the tape uses."""
        native = self._device.native_tensor(tensor)
        if native is None or native.layout is not torch.strided or not self._lent:
            return None
        with private.no_function_modes():
            return self._lent.get(id(private.storage(native)))

    def borrow(self, tensor: torch.Tensor) -> tuple[Cell, Layout]:
        """A cell over a plain tensor's storage.

        Offsets count from the first view that the call used, so `data[i]` has one layout for every `i`.
        """
        native = self.native(tensor)
        storage, layout = private.storage(native), Layout.of(native)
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
        if cell.loan is not None and not cell.lasting and not any(type(ref()) is Managed for ref in cell.wrappers):
            cell.loan.charge(0)
            self._lent.pop(id(cell.loan.storage), None)

    def adopt(self, tensor: torch.Tensor, label: str = "", weight: bool = False) -> bool:
        """Take over a plain tensor on our device, with its gradient. Returns whether the tensor is ours."""
        if type(tensor) is Managed and (tensor._cell.version.value.label or not label):
            with private.no_function_modes():
                if not tensor.is_leaf or tensor.grad is None or type(tensor.grad) is Managed:
                    return True
        with private.unrecorded():
            if type(tensor) is not Managed and not self._adopt(tensor, label, weight):
                return False
            assert type(tensor) is Managed
            version = tensor._cell.version
            if label and version.value.label != label and not version.value.label:
                version.value = replace(version.value, label=label)
            grad = tensor.grad if tensor.is_leaf else None
            if grad is not None and type(grad) is not Managed:
                tensor.grad = None
                self._adopt(grad, f"{label}.grad", weight=False)
                tensor.grad = grad
        return True

    def adopt_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Take over state that was loaded, or made without us. A step count on the CPU stays as it is."""
        for entry in optimizer.state.values():
            for name, item in entry.items():
                if (
                    type(item) is not Managed
                    and isinstance(item, torch.Tensor)
                    and not (name == "step" and item.is_cpu)
                ):
                    self.adopt(item, name)

    def _adopt(self, tensor: torch.Tensor, label: str, weight: bool) -> bool:
        device = self._device
        native = device.native_tensor(tensor)
        if native is None or tensor.device != device.reported or tensor.layout is not torch.strided:
            return False
        if tensor.is_quantized or not tensor.is_leaf or tensor.is_inference():
            return False
        if private.holders(tensor) or private.aliases(native) or self.lent_cell(tensor):
            if weight and native.numel():
                self.notes[id(tensor)] = (
                    f"{label or 'a parameter'} cannot leave the device: another tensor or an autograd graph "
                    "refers to its memory. Drop that reference, or use partitioner.place."
                )
            return False
        self.notes.pop(id(tensor), None)
        if device.reported.type == "cpu":  # it has no device to be on yet
            wrapper = on_host(self._keeper, native, weight)
        else:
            storage = private.storage(native)
            cell = Cell(self._keeper, Value(storage.nbytes(), native.dtype, weight=weight))
            cell.version.device = device.adopt(storage)
            device.note(cell.version)
            wrapper = wrap(cell, Layout.of(native))
        wrapper._cell.home = tensor.device
        become(tensor, wrapper, label)
        return True

    def lend(self, cell: Cell) -> None:
        """Give a value that is on the device to the user. Tensors that still view the cell share its memory."""
        version = cell.version
        if version.value.lent:
            return
        assert version.device is not None
        storage = self._device.export(version.device.storage)
        version.device = cell.loan = self._device.borrow(storage, 0)
        version.device.nbytes, version.host, version.disk = version.nbytes, None, None
        version.device.charge(version.nbytes)
        version.value = replace(version.value, lent=True)
        self._lent[id(storage)] = cell

    def rebind(self, tensor: torch.Tensor, source: torch.Tensor, in_call: bool) -> Callable[[], None] | None:
        """`tensor.data = source`, after which the two share memory. Returns how to undo it, where that is possible."""
        if not isinstance(source, torch.Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(source).__name__}")
        if type(tensor) is not Managed:
            if type(source) is Managed:
                cell = source._cell
                self._keeper.record(lambda recorder: recorder.lossy.make_exact(cell))
                self._keeper.finish_all()
                self._keeper.sync([source._cell.version], on_device=True)
                self.lend(source._cell)
                source = self.plain(source).detach()
            private.set_data(tensor, source)
            return None
        if type(source) is not Managed and not (in_call and source.device == tensor.device):
            become(tensor, source.detach())  # plain, until a step can take it over again
            return None
        undo = functools.partial(repoint, tensor, tensor._cell, tensor._layout)
        repoint(tensor, *((source._cell, source._layout) if type(source) is Managed else self.borrow(source)))
        return undo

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
        buffer = tensor._cell.loan
        assert buffer is not None
        with private.unrecorded():
            result = self._device.user_tensor(buffer.view(tensor._layout).detach())
            if tensor.requires_grad and not tensor.is_leaf:
                with torch.enable_grad():
                    joined: torch.Tensor = _Attached.apply(tensor, [result])  # type: ignore[no-untyped-call]
                self.attached.add(joined.grad_fn)
                return joined
            return result.requires_grad_(tensor.requires_grad)


class _Attached(torch.autograd.Function):
    """Joins a plain result to the recorded graph, and passes on the news if it is then written in place."""

    @staticmethod
    def forward(ctx: Any, recorded: Managed, real: list[torch.Tensor]) -> torch.Tensor:
        result = real.pop()
        ctx.cell, ctx.watcher = weakref.ref(recorded._cell), result.detach()
        ctx.watcher.data = result.new_empty(0)  # it shares the version counter, and no memory
        ctx.version = private.version(ctx.watcher)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, None]:
        cell = ctx.cell()
        if cell is not None and private.version(ctx.watcher) != ctx.version:
            # Autograd then raises, as in eager, if backward needs the old values.
            torch.autograd.graph.increment_version([t for ref in cell.wrappers if type(t := ref()) is Managed])
        return grads[0], None


def _merged(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if merged and low <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return merged


def become(tensor: torch.Tensor, other: torch.Tensor, label: str = "") -> None:
    """Make the Python object `tensor` stand for `other`, keeping its role, attributes, hooks and gradient."""
    parameter, grad = isinstance(tensor, torch.nn.Parameter), tensor.grad if tensor.is_leaf else None
    if tensor.is_leaf:
        if private.holders(tensor) and tensor.requires_grad:
            with torch.enable_grad():
                torch.autograd.graph.get_gradient_edge(tensor).node.register_prehook(_stale_graph)
        if parameter and type(other) is torch.Tensor:
            other = torch.nn.Parameter(other, tensor.requires_grad)
        other.requires_grad_(tensor.requires_grad)
        tensor.grad = None
    ours, theirs = (_take_attributes(t) for t in (tensor, other))
    private.swap(tensor, other)
    tensor.__dict__.update(theirs)
    other.__dict__.update(ours)
    if parameter and type(tensor) not in (torch.nn.Parameter, torch.Tensor):
        private.mark_parameter(tensor)
    if type(tensor) is Managed:
        cell = tensor._cell
        cell.lasting, cell.version.value = True, replace(cell.version.value, label=label)
        point(tensor, cell, tensor._layout)
    if grad is not None and grad.device == tensor.device and grad.dtype == tensor.dtype:
        tensor.grad = grad


def _take_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """The attributes that belong to a wrapper's kind, rather than to the user."""
    names = OWN_ATTRIBUTES + getattr(type(tensor), "WRAPPED_ATTRIBUTES", ())
    return {name: tensor.__dict__.pop(name) for name in names if name in tensor.__dict__}


def _stale_graph(grads: Any) -> None:
    raise UnsupportedError(
        "this backward pass goes through a graph that was built before its parameters moved into or out of "
        "partitioner. Run the forward pass again."
    )
