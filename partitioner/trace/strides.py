"""Learn the order in which a kernel lays out its results, before the step's Python or a random op depends on it.

Fake kernels mostly predict that order, and err where an operand is not contiguous. So the first time that an op meets
operands in some order, its real kernel runs on small made-up ones in the same order, beside the fake one.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from partitioner.passes.ir.graph import Input, Ref
from partitioner.passes.ir.op_info import facts
from partitioner.runtime import private
from partitioner.runtime.spec.arguments import HERE, ShapeOf
from partitioner.runtime.spec.tensor_layout import TensorLayout

SMALL_SIZE = 4  # a dimension no longer than this stays as it is
SHORTER_SIZES = 2, 8  # what a longer one becomes: the first that the op accepts
SMALL_BYTES = 16 << 10  # operands and results that take no more are not made smaller
MAX_BYTES = 2 << 20  # nor is a kernel run on more, since no plan has room for it
MAX_PATTERNS = 100_000

Order = tuple[int, ...]  # dimensions, from the outermost in memory


class TrialCall(NamedTuple):
    """A tensor among the arguments is a `Ref` or a `ShapeOf`."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def leaves(self) -> Iterator[Any]:
        for arg in (*self.args, *self.kwargs.values()):
            yield from arg if type(arg) is list else [arg]

    @property
    def layouts(self) -> list[TensorLayout]:
        return [leaf.layout for leaf in self.leaves() if type(leaf) in (Ref, ShapeOf)]

    def mapped(self, function: Callable[[Any], Any]) -> TrialCall:
        def apply(arg: Any) -> Any:
            return list(map(function, arg)) if type(arg) is list else function(arg)

        return TrialCall(self.target, tuple(map(apply, self.args)), {k: apply(v) for k, v in self.kwargs.items()})


Predict = Callable[[TrialCall], Sequence[TensorLayout | None]]  # raises for a call that makes no sense


def order_of(layout: TensorLayout) -> Order:
    return tuple(sorted(range(len(layout.shape)), key=lambda d: (-layout.stride[d], layout.shape[d] == 1)))


def in_order(layout: TensorLayout, order: Order) -> TensorLayout:
    """The dense layout of that shape."""
    stride, step = [0] * len(order), 1
    for dim in reversed(order):
        stride[dim], step = step, step * max(layout.shape[dim], 1)
    return layout._replace(stride=tuple(stride), offset=0)


class Strides:
    """What real kernels on small operands have shown of the order of their results."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._known: dict[Hashable, dict[int, Order]] = {}  # the results that a fake kernel gets wrong

    def corrections(
        self,
        call: TrialCall,
        inputs: Sequence[Any],
        results: Sequence[TensorLayout | None],
        flags: Hashable,
        predict: Predict,
    ) -> dict[int, Order]:
        """The true order of each of the predicted `results` that has another."""
        known = facts(call.target)
        ambiguous = any(layout and sum(size > 1 for size in layout.shape) > 1 for layout in results)
        if not ambiguous or known.true_strides:
            return {}
        key = pattern(call, flags)
        if key not in self._known:
            if known.foreign and not known.replayable:
                return {}
            if len(self._known) >= MAX_PATTERNS:
                self._known.clear()
            small = _shrunk(call, results, predict)
            if small is None:
                return {}
            self._known[key] = self._observe(*small, inputs)
        return self._known[key]

    def correct(self, call: TrialCall, flags: Hashable, position: int, real: TensorLayout) -> None:
        """After a real run has shown an order that no small one did."""
        if not facts(call.target).true_strides:
            self._known.setdefault(pattern(call, flags), {})[position] = order_of(real)

    def _observe(
        self, call: TrialCall, predicted: Sequence[TensorLayout | None], inputs: Sequence[Any]
    ) -> dict[int, Order]:
        device, arguments = self._device, facts(call.target).arguments
        # Zero is a valid index, one a valid probability, and pivots count from one.
        pivots = {arg for name, arg in zip(arguments, call.args, strict=False) if "pivots" in name and type(arg) is Ref}

        def real(leaf: Any) -> Any:
            if type(leaf) is Input:
                return None if type(item := inputs[leaf.position]) is torch.Generator else item
            if type(leaf) not in (Ref, ShapeOf):
                return device if leaf is HERE else leaf
            dtype, shape, stride, *_ = layout = leaf.layout
            fill = dtype.is_floating_point or dtype.is_complex or leaf in pivots
            data = torch.full((layout.span,), int(fill), dtype=dtype, device=device)
            return private.set_view_bits(data.as_strided(shape, stride), layout)

        on_gpu = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        state = generator.get_state()
        try:
            with warnings.catch_warnings(action="ignore"):
                _, args, kwargs = call.mapped(real)
                returned = private.tree_leaves(call.target(*args, **kwargs))
        except Exception:  # it is another device's kernel, or does not take these values
            return {}
        finally:
            generator.set_state(state)
        wrong = {}
        for position, (layout, tensor) in enumerate(zip(predicted, returned, strict=False)):
            seen = TensorLayout.of(tensor) if isinstance(tensor, torch.Tensor) else None
            if layout and seen and seen.shape == layout.shape and seen.dense and not seen.same_order(layout):
                wrong[position] = order_of(seen)
        return wrong


def pattern(call: TrialCall, flags: Hashable) -> Hashable:
    """All of a call but its sizes."""

    def brief(leaf: Any) -> Any:
        if type(leaf) not in (Ref, ShapeOf):
            return (type(leaf), leaf) if type(leaf) is not int or abs(leaf) <= SMALL_SIZE else int
        layout = leaf.layout
        kinds = tuple([(size > 1, step == 0) for size, step in zip(layout.shape, layout.stride, strict=True)])
        return layout.dtype, order_of(layout), kinds, layout.dense

    return id(call.target), flags, *call.kwargs, *map(brief, call.leaves())


def _shrunk(call: TrialCall, results: Sequence[TensorLayout | None], predict: Predict) -> tuple[TrialCall, Any] | None:
    """The call with its long dimensions shortened, leading ones first, and what that is predicted to return."""

    def nbytes() -> int:
        return sum(layout.span * layout.dtype.itemsize for layout in (*call.layouts, *filter(None, results)))

    places = sorted((dim, size) for layout in call.layouts for dim, size in enumerate(layout.shape))
    numbers = [leaf for leaf in call.leaves() if type(leaf) is int]
    for size in dict.fromkeys([*(size for _, size in places), *numbers]):
        if nbytes() <= SMALL_BYTES:
            break
        trials = ((short, both) for short in SHORTER_SIZES for both in (True, False) if max(short, SMALL_SIZE) < size)
        for short, both in trials:
            trial = _resized(call, size, short, both)
            try:
                call, results = trial, predict(trial)
                break
            except Exception:
                continue
    return (call, results) if nbytes() <= MAX_BYTES else None


def _resized(call: TrialCall, size: int, short: int, numbers_too: bool) -> TrialCall:
    def resized(leaf: Any) -> Any:
        if type(leaf) not in (Ref, ShapeOf):
            return short if numbers_too and type(leaf) is int and leaf == size else leaf
        old = leaf.layout
        shape = tuple(short if length == size else length for length in old.shape)
        stride, step, old_step = [0] * len(shape), 1, 1
        for dim in (dim for dim in reversed(order_of(old)) if old.stride[dim]):
            stride[dim] = step * (2 if old.stride[dim] > old_step and old.shape[dim] > 1 else 1)  # a gap stays a gap
            if old.shape[dim] > 1:
                step, old_step = stride[dim] * shape[dim], old.stride[dim] * old.shape[dim]
        return leaf._replace(layout=old._replace(shape=shape, stride=tuple(stride), offset=0))

    return call.mapped(resized)
