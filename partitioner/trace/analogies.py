"""What the commonest ops return on new sizes, without the fake kernels, which take a millisecond each.

A rule here gives only a shape. The dtype and the order of the strides are those that the fake kernel gave for the
same call on other sizes, and the rule is used only if it gave that call's layout exactly.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from partitioner.passes.ir.graph import Ref
from partitioner.passes.ir.op_info import CAST, aten, facts
from partitioner.runtime.spec.schemas import OpOverload
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.strides import MAX_PATTERNS, SMALL_SIZE, Order, TrialCall, in_order, order_of, pattern

Shape = tuple[int, ...]
Rule = Callable[..., Shape | None]  # from the operands' shapes and the arguments. None if they do not go together.


def _broadcast(shapes: Sequence[Shape], *_: Any) -> Shape | None:
    sizes = [{shape[-i] for shape in shapes if len(shape) >= i} - {1} for i in range(max(map(len, shapes)), 0, -1)]
    return None if any(len(found) > 1 for found in sizes) else tuple([max(found, default=1) for found in sizes])


def _product(shapes: Sequence[Shape], *_: Any) -> Shape | None:
    *added, (*batch, rows, inner), (*others, depth, columns) = shapes
    shape = (*batch, rows, columns)
    return shape if (batch, inner) == (others, depth) and _broadcast([*added, shape]) == shape else None


def _same(shapes: Sequence[Shape], *_: Any) -> Shape | None:
    return shapes[0] if len(set(shapes)) == 1 else None


def _joined(shapes: Sequence[Shape], _: Any, dim: int = 0) -> Shape | None:
    dim %= len(shapes[0])
    before, after = shapes[0][:dim], shapes[0][dim + 1 :]
    alike = all(len(shape) > dim and (shape[:dim], shape[dim + 1 :]) == (before, after) for shape in shapes)
    return (*before, sum([shape[dim] for shape in shapes]), *after) if alike else None


def _reduced(shapes: Sequence[Shape], _: Any, dims: Sequence[int] | None, keep: bool = False) -> Shape | None:
    (shape,) = shapes
    gone = {dim % len(shape) for dim in dims or range(len(shape))}
    return tuple([1 if dim in gone else size for dim, size in enumerate(shape) if keep or dim not in gone])


def _looked_up(shapes: Sequence[Shape], *_: Any) -> Shape | None:
    return *shapes[1], *shapes[0][1:]


def _unsliced(shapes: Sequence[Shape], _: Any, whole: Sequence[int], dim: int, *bounds: int) -> Shape | None:
    part = list(whole)
    part[dim] = len(range(whole[dim])[slice(*bounds)])
    return tuple(whole) if tuple(part) == shapes[0] and bounds[-1] > 0 else None


_RULES: dict[Any, Rule] = {
    CAST: _broadcast,
    **dict.fromkeys([aten.mm.default, aten.addmm.default, aten.bmm.default], _product),
    **dict.fromkeys([aten._softmax.default, aten._softmax_backward_data.default, aten.cumsum.default], _same),
    **dict.fromkeys([aten._log_softmax.default, aten._log_softmax_backward_data.default], _same),
    **dict.fromkeys([aten.sum.dim_IntList, aten.mean.dim], _reduced),
    aten.cat.default: _joined,
    aten.embedding.default: _looked_up,
    aten.slice_backward.default: _unsliced,
}


class _Precedent(NamedTuple):
    """What a call returned, but for its shape."""

    dtype: torch.dtype
    order: Order


class Analogies:
    """The calls for which a rule has agreed with the fake kernel."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Precedent] = {}

    def clear(self) -> None:
        self._known.clear()

    def result(self, call: TrialCall, inputs: Sequence[Any], flags: Hashable) -> TensorLayout | None:
        """The layout of a call's one result, if it has a precedent."""
        rule = _rule(call, inputs)
        if rule is None or (known := self._known.get(_key(call, inputs, flags))) is None:
            return None
        shape = rule()  # the precedent has shown that its dimensions exist
        return in_order(TensorLayout(known.dtype, shape, ()), known.order) if shape else None

    def note(self, call: TrialCall, inputs: Sequence[Any], flags: Hashable, result: TensorLayout) -> None:
        """Learn what the fake kernel says of a call with one result."""
        rule = _rule(call, inputs)
        shape, order = rule() if rule else None, order_of(result)
        if shape and in_order(TensorLayout(result.dtype, shape, ()), order) == result:
            if len(self._known) >= MAX_PATTERNS:
                self.clear()
            self._known[_key(call, inputs, flags)] = _Precedent(result.dtype, order)


def _rule(call: TrialCall, inputs: Sequence[Any]) -> Callable[[], Shape | None] | None:
    target = call.target
    pointwise = type(target) is OpOverload and target.namespace == "aten" and torch.Tag.pointwise in target.tags
    rule = _broadcast if pointwise else _RULES.get(target)
    if rule is None or facts(target).written:
        return None
    if any(isinstance(item, torch.Tensor) and (item.dim() or rule is not _broadcast) for item in inputs):
        return None  # the rule would not be given its shape
    layouts = [leaf.layout for leaf in call.leaves() if type(leaf) is Ref]
    if not layouts or any(0 in layout.shape or layout.conj or layout.neg for layout in layouts):
        return None
    shapes = [layout.shape for layout in layouts]
    if rule is not _broadcast and not all(0 < len(shape) <= SMALL_SIZE for shape in shapes):
        return None  # a key tells dimensions apart only while their numbers are small
    return functools.partial(rule, shapes, *call.args)


def _key(call: TrialCall, inputs: Sequence[Any], flags: Hashable) -> Hashable:
    kinds: list[Any] = [item.dtype if isinstance(item, torch.Tensor) else type(item) for item in inputs]
    return pattern(call, flags), *kinds
