"""What an op returns, worked out once per signature with fake tensors."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from partitioner.passes.ir import Input, Ref, Value
from partitioner.passes.ops import facts
from partitioner.runtime import private
from partitioner.runtime.kernels.raw import raw_kernel
from partitioner.runtime.layout import Layout
from partitioner.runtime.machine import HERE, ShapeOf

MAX_SIGNATURES = 100_000
_FAKE_LOG = logging.getLogger("torch._subclasses.fake_tensor")
_KEEP_CHANNELS_LAST = {
    f"{kind}_pad{rank}d": order
    for kind in ("reflection", "replication")
    for rank, order in ((2, torch.channels_last), (3, torch.channels_last_3d))
}


@dataclass(frozen=True, slots=True)
class Result:
    layout: Layout
    value: Value


@dataclass(frozen=True, slots=True)
class Same:
    """A result that is one of the op's arguments."""

    argument: str


@dataclass(frozen=True, slots=True, eq=False)
class Signature:
    """An op with everything but its data. In `args` and `kwargs` a `Ref` names an operand by position."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    flags: tuple[Any, ...]
    returns: Any  # the op's result, with `Result` or `Same` for each tensor
    results: tuple[Result | None, ...]  # the same, flattened
    structure: int  # equal for the same op on other sizes


def flatten(tree: Any) -> list[Any]:
    return [leaf for item in tree for leaf in flatten(item)] if isinstance(tree, tuple | list) else [tree]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)([map_leaves(function, item) for item in tree])
    return function(tree)


def meta_tensor(layout: Layout) -> torch.Tensor:
    storage = torch.empty(max(layout.offset, 0) + layout.span, dtype=layout.dtype, device="meta")
    return private.set_view_bits(storage.as_strided(layout.shape, layout.stride, max(layout.offset, 0)), layout)


class Shapes:
    def __init__(self, native: torch.device) -> None:
        self._native = native
        self._mode = private.fake_mode()
        self.known: dict[Hashable, Signature | None] = {}
        self.refusal = ""  # what a fake kernel last raised
        self._views: dict[Hashable, Any] = {}

    def view(self, op: Any, layout: Layout, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The layout, or layouts, of a view."""
        key: Hashable = id(op), layout
        if args or kwargs:
            key = key, *[tuple(arg) if type(arg) is list else arg for arg in args], *kwargs.items()
        found = self._views.get(key)
        if found is None:
            if len(self._views) >= MAX_SIGNATURES:
                self._views.clear()
            with private.unrecorded():
                base = meta_tensor(layout)
                if op is torch.ops.aten.as_strided.default:  # it may reach past the view that it is given
                    base.untyped_storage().resize_(1 << 60)
                found = self._views[key] = map_leaves(Layout.of, op(base, *args, **kwargs))
        return found

    def learn(
        self,
        key: Hashable,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        flags: tuple[Any, ...],
        inputs: list[Any],
        returned: tuple[str | None, ...],
    ) -> Signature | None:
        """The signature for `key`, or None if only the real op can tell what it returns, or raises."""
        if len(self.known) >= MAX_SIGNATURES:
            self.known.clear()
        if target is raw_kernel:
            self.known[key] = Signature(target, args, kwargs, flags, None, (None,), hash(target))
            return self.known[key]
        operands: list[tuple[torch.Tensor, Layout]] = []

        def fake(item: Any) -> Any:
            if type(item) is Input:
                item = inputs[item.position]
                if not isinstance(item, torch.Tensor):
                    return item
                return private.fake_tensor(self._mode, meta_tensor(Layout.of(item)), item.device)
            if type(item) in (Ref, ShapeOf):
                operands.append((private.fake_tensor(self._mode, meta_tensor(item.layout), self._native), item.layout))
                return operands[-1][0]
            return self._native if item is HERE else item

        logged, _FAKE_LOG.disabled = _FAKE_LOG.disabled, True  # it logs each error that it raises
        try:
            with private.unrecorded():
                fake_args, fake_kwargs = map_leaves(fake, args), {k: map_leaves(fake, v) for k, v in kwargs.items()}
                with self._mode:
                    returns = _describe(_as_real(target, fake_args, target(*fake_args, **fake_kwargs)), returned)
                if any(tuple(tensor.shape) != layout.shape for tensor, layout in operands):
                    raise Resized([Layout.of(tensor) for tensor, _ in operands])
        except Resized:
            raise
        except Exception as error:
            self.refusal = f"{facts(target).name}: {str(error).strip().partition(chr(10))[0][:300]}"
            return None  # not remembered: the error may be due to a number that the key leaves out
        finally:
            _FAKE_LOG.disabled = logged
        results = tuple(leaf if type(leaf) is Result else None for leaf in flatten(returns))
        structure = hash((target, *(layout.dtype for _, layout in operands)))
        self.known[key] = Signature(target, args, kwargs, flags, returns, results, structure)
        return self.known[key]

    def correct(self, wrong: Signature, position: int, real: Layout) -> None:
        """Remember the strides that the real kernel gave, so that later calls see eager's."""
        old, real = wrong.results[position], real._replace(offset=0)
        if old is None or not real.dense:
            return
        new = Result(real, replace(old.value, nbytes=real.end_bytes))
        returns = map_leaves(lambda leaf: new if leaf is old else leaf, wrong.returns)
        right = replace(wrong, returns=returns, results=tuple(new if r is old else r for r in wrong.results))
        self.known.update({key: right for key, signature in self.known.items() if signature is wrong})


class Resized(Exception):
    """An op gave an `out=` argument another shape."""

    def __init__(self, layouts: list[Layout]) -> None:
        self.layouts = layouts


def _as_real(target: Any, args: tuple[Any, ...], returns: Any) -> Any:
    """Correct the fake kernels that are known to give another dtype, or other strides, than the real ones."""
    if (order := _KEEP_CHANNELS_LAST.get(facts(target).name)) and args[0].device.type == "cpu":
        dense = torch.empty_like(args[0])
        if dense.is_contiguous(memory_format=order) and not dense.is_contiguous():
            return torch.empty_like(returns, memory_format=order)
    if facts(target).normalizes and args[0].device.type == "cpu":
        # Statistics are float32 where any parameter is, and otherwise follow the input.
        wide = any(isinstance(arg, torch.Tensor) and arg.dtype == torch.float32 for arg in args[1:])
        return returns[0], *(t.to(torch.float32 if wide else args[0].dtype) for t in returns[1:])
    if target is torch.ops.aten.native_group_norm_backward.default and returns[0] is not None:
        return returns[0].to(args[1].dtype), *returns[1:]  # float32 parameters do not widen the input's gradient
    return returns


def _describe(returns: Any, returned: tuple[str | None, ...]) -> Any:
    def result(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.layout is not torch.strided or leaf.is_quantized:
            raise NotImplementedError("only strided results can be planned")
        layout = Layout.of(leaf)
        nbytes = layout.end_bytes
        return Result(layout, Value(nbytes, layout.dtype))

    if len(returned) == 1 and returned[0]:
        return Same(returned[0])
    if any(returned):
        return tuple(Same(name) if name else result(leaf) for name, leaf in zip(returned, returns, strict=True))
    return map_leaves(result, tuple(returns) if isinstance(returns, tuple) else returns)
