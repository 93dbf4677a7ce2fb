"""What the commonest ops return on new sizes, without the fake kernels, which take a millisecond each.

A rule here gives only a shape. The dtype and the order of the strides are those that the fake kernel gave for the
same call on other sizes, and the rule is used only if it gave that call's layout exactly.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from partitioner.passes.ir.graph import Ref
from partitioner.passes.ir.op_info import CAST, aten, facts
from partitioner.runtime.spec.schemas import OpOverload
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.strides import MAX_PATTERNS, Order, TrialCall, in_order, order_of, pattern

Shape = tuple[int, ...]
Rule = Callable[[Sequence[Shape]], Shape | None]  # from the operands' shapes. None if they do not go together.


def _broadcast(shapes: Sequence[Shape]) -> Shape | None:
    sizes = [{shape[-i] for shape in shapes if len(shape) >= i} - {1} for i in range(max(map(len, shapes)), 0, -1)]
    return None if any(len(found) > 1 for found in sizes) else tuple([max(found, default=1) for found in sizes])


def _product(shapes: Sequence[Shape]) -> Shape | None:
    *added, (*batch, rows, inner), (*others, depth, columns) = shapes
    shape = (*batch, rows, columns)
    return shape if (batch, inner) == (others, depth) and _broadcast([*added, shape]) == shape else None


_RULES: dict[Any, Rule] = {aten.mm.default: _product, aten.addmm.default: _product, aten.bmm.default: _product}
_RULES[CAST] = _broadcast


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
        shape = _shape(call, inputs)
        known = None if shape is None else self._known.get(_key(call, inputs, flags))
        return in_order(TensorLayout(known.dtype, shape, ()), known.order) if known and shape else None

    def note(self, call: TrialCall, inputs: Sequence[Any], flags: Hashable, result: TensorLayout) -> None:
        """Learn what the fake kernel says of a call with one result."""
        shape, order = _shape(call, inputs), order_of(result)
        if shape and in_order(TensorLayout(result.dtype, shape, ()), order) == result:
            if len(self._known) >= MAX_PATTERNS:
                self.clear()
            self._known[_key(call, inputs, flags)] = _Precedent(result.dtype, order)


def _shape(call: TrialCall, inputs: Sequence[Any]) -> Shape | None:
    target = call.target
    pointwise = type(target) is OpOverload and target.namespace == "aten" and torch.Tag.pointwise in target.tags
    rule = _broadcast if pointwise else _RULES.get(target)
    if rule is None or facts(target).written or any(isinstance(item, torch.Tensor) and item.dim() for item in inputs):
        return None
    layouts = [leaf.layout for leaf in call.leaves() if type(leaf) is Ref]
    if not layouts or any(0 in layout.shape or layout.conj or layout.neg for layout in layouts):
        return None
    return rule([layout.shape for layout in layouts])


def _key(call: TrialCall, inputs: Sequence[Any], flags: Hashable) -> Hashable:
    kinds: list[Any] = [item.dtype if isinstance(item, torch.Tensor) else type(item) for item in inputs]
    return pattern(call, flags), *kinds
