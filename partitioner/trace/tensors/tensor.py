"""Our tensors: views on a cell, with no memory of their own."""

from __future__ import annotations

import copy
import functools
import weakref
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch

from partitioner.passes.ir.graph import Value
from partitioner.passes.ir.op_info import Facts
from partitioner.runtime import private
from partitioner.runtime.machine.staging import stage
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.origins import user_line
from partitioner.trace.tensors.storage import Cell, Keeper, Version

_MAX_DEAD_WRAPPERS = 64


class Wrapper(torch.Tensor):
    """A tensor without memory. Here are the methods that would reach for it without going through the dispatcher."""

    WRAPPED_ATTRIBUTES: ClassVar[tuple[str, ...]]  # those that are not the user's
    PLAIN: ClassVar[type[torch.Tensor] | None] = None  # the user's own subclass, if it stands for one

    __torch_function__ = private.NO_TORCH_FUNCTION

    def __new__(cls, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        """For libraries that remake a parameter with `type(old)(values, requires_grad=...)`."""
        return (cls.PLAIN or torch.nn.Parameter)(data, *args, **kwargs)

    def _values(self) -> torch.Tensor:
        """A CPU copy."""
        raise NotImplementedError

    def _mirror(self) -> torch.Tensor:
        """A CPU copy that behaves as if it shared the memory."""
        raise NotImplementedError

    def _viewed_by(self, viewer: object) -> None:
        """Say what shows the mirror."""
        raise NotImplementedError

    def tolist(self) -> Any:
        values = self._values()
        with private.unrecorded():
            return values.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force and self.device.type != "cpu":
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        if not force and self.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy().")
        values = self._mirror() if self.device.type == "cpu" else self._values()
        with private.unrecorded():
            array = values.numpy(force=force)
        if self.device.type == "cpu":
            self._viewed_by(array)
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        values = self._values()
        with private.unrecorded():
            text = repr(values).removesuffix(")")
        suffixes = [f"device='{self.device}'"] if self.device.type != "cpu" else []
        if self.grad_fn is not None:
            suffixes.append(f"grad_fn=<{type(self.grad_fn).__name__}>")
        elif self.requires_grad:
            suffixes.append("requires_grad=True")
        heading = "Parameter containing:\n" if isinstance(self, torch.nn.Parameter) else ""
        return f"{heading}{', '.join([text, *suffixes])})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def apply_(self, function: Any) -> torch.Tensor:
        return self.copy_(self._values().apply_(function))

    def map_(self, other: torch.Tensor, function: Any) -> torch.Tensor:
        return self.copy_(self._values().map_(other._values() if isinstance(other, Wrapper) else other, function))


class Managed(Wrapper):
    """One of our tensors. It has a shape and a device like any other, and its bytes are wherever the plan puts them."""

    WRAPPED_ATTRIBUTES: ClassVar[tuple[str, ...]] = ("_cell", "_layout")
    _cell: Cell
    _layout: TensorLayout
    saved_for_backward = False  # Python holds it in autograd's place

    @classmethod
    @private.hidden_from_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        others = (kind for kind in types if not issubclass(kind, Managed))
        if any(issubclass(kind, Wrapper) or private.is_flattenable(kind) for kind in others):
            return NotImplemented
        first = next(t for t in private.tree_tensors((args, kwargs)) if isinstance(t, Managed))
        return first._cell.keeper.run_outside(op, args, kwargs or {})

    def _values(self) -> torch.Tensor:
        return read(self)

    def _mirror(self) -> torch.Tensor:
        return self._cell.keeper.mirror(self)

    def _viewed_by(self, viewer: object) -> None:
        self._cell.keeper.add_viewer(self._cell, viewer)

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = self._cell.keeper.read(self._cell, self._layout, may_map=True)
        with private.unrecorded():
            return dress(values, self, dict).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support deepcopy")
        values = self._cell.keeper.read(self._cell, self._layout, may_map=True)
        with private.unrecorded():
            if self.device.type != "cpu":  # a plain copy could break the budget
                values = on_host(self._cell.keeper, values, self._cell.version.value.weight)
                values._cell.lasting = True
            memo[id(self)] = result = dress(values, self, lambda attributes: copy.deepcopy(attributes, memo))
        if self.grad is not None and not isinstance(self, torch.nn.Parameter):
            result.grad = copy.deepcopy(self.grad, memo)
        return result

    def as_subclass(self, cls: Any) -> Any:
        with private.no_function_modes():
            alias = torch.ops.aten.alias.default(self)
        alias.__class__ = managed_class(cls)
        return alias

    def is_shared(self) -> bool:
        return not self.is_cpu

    def share_memory_(self) -> torch.Tensor:
        if self.is_cpu:  # as on any GPU, it otherwise does nothing
            self._cell.keeper.give_back(self)
            return self.share_memory_()
        return self

    def _with_memory(self) -> torch.Tensor:
        """A compiled model's large result becomes plain for code that needs its memory. Any other is refused."""
        if not self._cell.lingers or private.recording():
            _refuse_pointer()
        self._cell.keeper.give_back(self)
        return self

    def data_ptr(self) -> Any:
        if self._cell.lasting and not private.recording():
            return _Address(id(self._cell), self._layout.offset * self._layout.dtype.itemsize)
        return self._with_memory().data_ptr()

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._with_memory().untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._with_memory().__dlpack__(**options)


def _refuse_pointer(*_: Any) -> NoReturn:
    raise UnsupportedError(
        f"{user_line()} asks for the memory of a tensor that partitioner manages, which has no fixed "
        "address. Wrap a raw kernel in torch.library.custom_op; outside a step, copy the tensor with "
        ".clone() or call partitioner.release(model) first."
    )


@dataclass(frozen=True)
class _Address:
    """Scripts compare pointers to find tied weights. This serves for that, and refuses to be used as a number."""

    cell: int
    offset: int

    __index__ = __int__ = __add__ = __sub__ = __mod__ = __and__ = __lt__ = __gt__ = _refuse_pointer


private.register_foreach_type(Managed)


@functools.cache
def managed_class(kind: type[torch.Tensor]) -> type[Managed]:
    """A subclass of the user's keeps its methods, and `isinstance` still finds it."""
    if kind in (torch.Tensor, torch.nn.Parameter) or issubclass(kind, Managed):
        return kind if issubclass(kind, Managed) else Managed
    own = next(vars(base)["__torch_function__"] for base in kind.__mro__ if "__torch_function__" in vars(base))

    def torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        types = tuple(getattr(one, "PLAIN", None) or one for one in types)
        return kind.__torch_function__(func, types, args, kwargs)

    function = own if own is private.NO_TORCH_FUNCTION else classmethod(torch_function)
    return type(kind)(kind.__name__, (Managed, kind), {"PLAIN": kind, "__torch_function__": function})  # type: ignore[misc, no-any-return]


def plain_class(tensor: torch.Tensor) -> type[torch.Tensor]:
    """What it would be without us."""
    if not private.dispatches(type(tensor)):
        return type(tensor)
    own: type[torch.Tensor] | None = getattr(tensor, "PLAIN", None)
    return own or (torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor)


def wrap(cell: Cell, layout: TensorLayout) -> Managed:
    tensor: Managed = private.make_wrapper(Managed, layout, cell.keeper.device.reported)
    if cell.wrappers:
        point(tensor, cell, layout)
    else:
        tensor._cell, tensor._layout, cell.wrappers = cell, layout, [] if cell.lasting else [weakref.ref(tensor)]
    return tensor


def point(tensor: Any, cell: Cell, layout: TensorLayout) -> None:
    tensor._cell, tensor._layout = cell, layout
    if not cell.lasting:
        if len(cell.wrappers) % _MAX_DEAD_WRAPPERS == _MAX_DEAD_WRAPPERS - 1:
            cell.wrappers = [ref for ref in cell.wrappers if ref() is not None]
        cell.wrappers.append(weakref.ref(tensor))


def repoint(tensor: Managed, cell: Cell, layout: TensorLayout) -> None:
    """Make an existing tensor another view."""
    cell.lasting |= tensor._cell.lasting
    with private.no_modes():
        private.set_data(tensor, wrap(cell, layout._replace(offset=max(layout.offset, 0))))
    point(tensor, cell, layout)


def is_delayed(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Managed) and tensor._cell.newer is not None


def is_whole(tensor: Managed) -> bool:
    """Whether it views each element of a storage of ours exactly once."""
    layout, cell = tensor._layout, tensor._cell
    return cell.loan is None and layout.dense and layout.touched_bytes == cell.version.value.exact.nbytes


def read(tensor: Managed) -> torch.Tensor:
    return tensor._cell.keeper.read(tensor._cell, tensor._layout)


def on_host(keeper: Keeper, values: torch.Tensor, weight: bool = False) -> Managed:
    """A tensor that reports the keeper's device, with a copy of `values` in host memory or on disk."""
    layout = TensorLayout.of(values)._replace(offset=0, conj=False, neg=False)
    flat = TensorLayout(layout.dtype, (layout.span,), (1,))
    cell = Cell(keeper, Value(layout.end_bytes, layout.dtype, weight=weight))
    stage(keeper.device, cell.version, values.as_strided(flat.shape, flat.stride))
    return wrap(cell, layout)


def dress(values: torch.Tensor, like: Wrapper, copy_attributes: Any) -> torch.Tensor:
    """`values`, which nothing else refers to, as the kind of leaf that `like` is, with its attributes."""
    kind, values = plain_class(like), values.detach().requires_grad_(like.requires_grad)
    values.__class__ = managed_class(kind) if isinstance(values, Managed) else kind
    if isinstance(like, torch.nn.Parameter) and not isinstance(values, torch.nn.Parameter):
        private.mark_parameter(values)
    ours = (*like.WRAPPED_ATTRIBUTES, private.PARAMETER_MARK)
    values.__dict__.update(copy_attributes({k: v for k, v in like.__dict__.items() if k not in ours}))
    return values


def version_of(tensor: torch.Tensor) -> Version | None:
    """Where one of our tensors has its bytes, and in what form. None for a plain tensor."""
    return tensor._cell.version if isinstance(tensor, Managed) else None


def written_tensors(known: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    named = {**dict(zip(known.arguments, args, strict=False)), **kwargs}
    return private.tree_tensors([named.get(name) for name in known.written])
