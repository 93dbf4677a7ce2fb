"""What an op returns, worked out once per signature with fake tensors."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch

from partitioner.passes.ir.graph import Input, Ref, Value
from partitioner.passes.ir.op_info import facts
from partitioner.runtime import private
from partitioner.runtime.spec.arguments import HERE, ShapeOf
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.ops import LAUNCHES
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.analogies import Analogies
from partitioner.trace.origins import user_line
from partitioner.trace.signatures import Result, Same, Signature
from partitioner.trace.strides import Order, Strides, TrialCall, in_order, order_of

MAX_SIGNATURES = 100_000
SCRIPT_WEIGHT = 6  # a script with its backward pass takes the RAM of about so many signatures
_FAKE_LOG = logging.getLogger("torch._subclasses.fake_tensor")


def flatten(tree: Any) -> list[Any]:
    return [leaf for item in tree for leaf in flatten(item)] if isinstance(tree, tuple | list) else [tree]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)([map_leaves(function, item) for item in tree])
    return function(tree)


def meta_tensor(layout: TensorLayout) -> torch.Tensor:
    storage = torch.empty(max(layout.offset, 0) + layout.span, dtype=layout.dtype, device="meta")
    return private.set_view_bits(storage.as_strided(layout.shape, layout.stride, max(layout.offset, 0)), layout)


class Shapes:
    """The signatures and the views' layouts that have been worked out for one device."""

    def __init__(self, native: torch.device) -> None:
        self._native = native
        self._mode = private.fake_mode()
        self.known: dict[Hashable, Signature | None] = {}
        self.refusal = ""  # what a fake kernel last raised
        self._strides = Strides(native)
        self._analogies = Analogies()
        self._views: dict[Hashable, Any] = {}
        self.scripts: dict[Hashable, Any] = {}  # replay's, which name signatures
        self.prices: dict[Hashable, int] = {}  # the bytes that a call's results take, for `direct.py`

    @property
    def count(self) -> int:
        return len(self.known) + len(self._views) + len(self.prices) + SCRIPT_WEIGHT * len(self.scripts)

    def clear(self) -> None:
        self.known.clear()
        self._views.clear()
        self.scripts.clear()
        self.prices.clear()

    def keep_price(self, key: Hashable, nbytes: int) -> int:
        if len(self.prices) >= MAX_SIGNATURES:
            self.prices.clear()
        self.prices[key] = nbytes
        return nbytes

    def view(self, op: Any, layout: TensorLayout, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The layout, or layouts, of a view."""
        key: Hashable = id(op), layout
        if args or kwargs:
            key = key, *[tuple(arg) if type(arg) is list else arg for arg in args], *kwargs.items()
        found = self._views.get(key)
        if found is None:
            if "nested" in facts(op).name:
                raise UnsupportedError(
                    f"{user_line()} makes a nested tensor that is a view, or has the jagged layout, and neither can be "
                    "planned. Pad the batch, or use torch.nested.nested_tensor with the strided layout."
                )
            if len(self._views) >= MAX_SIGNATURES:
                self._views.clear()
            with private.unrecorded():
                base = meta_tensor(layout)
                if op is torch.ops.aten.as_strided.default:  # it may reach past the view that it is given
                    base.untyped_storage().resize_(1 << 60)
                found = self._views[key] = map_leaves(TensorLayout.of, op(base, *args, **kwargs))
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
        if target in LAUNCHES:
            self.known[key] = Signature(target, args, kwargs, flags, None, (None,), hash(target))
            return self.known[key]
        call = TrialCall(target, args, kwargs)
        if (layout := self._analogies.result(call, inputs, flags)) is not None:
            returns = Result(layout, Value(layout.end_bytes, layout.dtype))
        else:
            try:
                returns = self._from_kernels(call, flags, inputs, returned)
            except OutResized:
                raise
            except Exception as error:
                self.refusal = f"{facts(target).name}: {str(error).strip().partition(chr(10))[0][:300]}"
                return None  # not remembered: the error may be due to a number that the key leaves out
            if type(returns) is Result:
                self._analogies.note(call, inputs, flags, returns.layout)
        structure = hash((target, *(layout.dtype for layout in call.layouts)))
        self.known[key] = Signature(target, args, kwargs, flags, returns, _results(returns), structure)
        return self.known[key]

    def _from_kernels(
        self, call: TrialCall, flags: tuple[Any, ...], inputs: list[Any], returned: tuple[str | None, ...]
    ) -> Any:
        """What the fake kernel returns, in the order that the real one has shown."""

        def predict(small: TrialCall) -> list[TensorLayout | None]:
            return _layouts(self._predict(small, inputs, returned))

        logged, _FAKE_LOG.disabled = _FAKE_LOG.disabled, True  # it logs each error that it raises
        try:
            with private.unrecorded():
                returns = self._predict(call, inputs, returned)
                wrong = self._strides.corrections(call, inputs, _layouts(returns), flags, predict)
        finally:
            _FAKE_LOG.disabled = logged
        for position, order in wrong.items():
            returns = _reordered(returns, position, order)
        return returns

    def _predict(self, call: TrialCall, inputs: list[Any], returned: tuple[str | None, ...]) -> Any:
        operands: list[tuple[torch.Tensor, TensorLayout]] = []

        def fake(item: Any) -> Any:
            if type(item) is Input:
                item = inputs[item.position]
                if not isinstance(item, torch.Tensor):
                    return item
                return private.fake_tensor(self._mode, meta_tensor(TensorLayout.of(item)), item.device)
            if type(item) in (Ref, ShapeOf):
                operands.append((private.fake_tensor(self._mode, meta_tensor(item.layout), self._native), item.layout))
                return operands[-1][0]
            return self._native if item is HERE else item

        target, args, kwargs = (
            call.target,
            map_leaves(fake, call.args),
            {k: map_leaves(fake, v) for k, v in call.kwargs.items()},
        )
        with self._mode:
            returns = _describe(_real_dtypes(target, args, (facts(target).fake or target)(*args, **kwargs)), returned)
        if any(tuple(tensor.shape) != layout.shape for tensor, layout in operands):
            raise OutResized([TensorLayout.of(tensor) for tensor, _ in operands])
        return returns

    def correct(self, wrong: Signature, position: int, real: TensorLayout) -> None:
        """Remember the strides that the real kernel gave, so that later calls see eager's, at any size."""
        if wrong.results[position] is None or not real.dense:
            return
        self._analogies.clear()
        self.scripts.clear()
        self._strides.correct(TrialCall(wrong.target, wrong.args, wrong.kwargs), wrong.flags, position, real)
        returns = _reordered(wrong.returns, position, order_of(real))
        right = replace(wrong, returns=returns, results=_results(returns))
        self.known.update({key: right for key, signature in self.known.items() if signature is wrong})


def _results(returns: Any) -> tuple[Result | None, ...]:
    return tuple(leaf if type(leaf) is Result else None for leaf in flatten(returns))


def _layouts(returns: Any) -> list[TensorLayout | None]:
    return [result.layout if result else None for result in _results(returns)]


def _reordered(returns: Any, position: int, order: Order) -> Any:
    old = flatten(returns)[position]
    layout = in_order(old.layout, order)
    new = Result(layout, replace(old.value, nbytes=layout.end_bytes))
    return map_leaves(lambda leaf: new if leaf is old else leaf, returns)


class OutResized(Exception):
    """An op gave an `out=` argument another shape."""

    def __init__(self, layouts: list[TensorLayout]) -> None:
        self.layouts = layouts


def _real_dtypes(target: Any, args: tuple[Any, ...], returns: Any) -> Any:
    """Correct the fake kernels that are known to give another dtype than the real ones."""
    if facts(target).normalizes and "cpu" not in facts(target).composite_on and args[0].device.type == "cpu":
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
        if leaf.layout is not torch.strided or leaf.is_quantized or leaf.is_nested:
            raise NotImplementedError("only strided results can be planned")
        layout = TensorLayout.of(leaf)
        nbytes = layout.end_bytes
        return Result(layout, Value(nbytes, layout.dtype))

    if len(returned) == 1 and returned[0]:
        return Same(returned[0])
    if any(returned):
        return tuple(Same(name) if name else result(leaf) for name, leaf in zip(returned, returns, strict=True))
    return map_leaves(result, tuple(returns) if isinstance(returns, tuple) else returns)
