"""An op with everything but its data, and what it has in common with the same op on other sizes."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from partitioner.passes.ir.graph import Ref, Value
from partitioner.runtime.spec.arguments import ShapeOf
from partitioner.runtime.spec.tensor_layout import TensorLayout


@dataclass(frozen=True, slots=True)
class Result:
    """A result of an op that has a storage of its own."""

    layout: TensorLayout
    value: Value


@dataclass(frozen=True, slots=True)
class Same:
    """A result that is one of the op's arguments."""

    argument: str


@dataclass(frozen=True, eq=False)
class Signature:
    """An op with everything but its data. In `args` and `kwargs` a `Ref` names an operand by position."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    flags: tuple[Any, ...]
    returns: Any  # the op's result, with `Result` or `Same` for each tensor
    results: tuple[Result | None, ...]  # the same, flattened
    structure: int  # equal for the same op on other sizes

    @cached_property
    def layouts(self) -> tuple[TensorLayout, ...]:
        """Of its operands and its results."""
        leaves = _leaves([*self.args, *self.kwargs.values(), *self.results])
        return tuple([leaf.layout for leaf in leaves if type(leaf) in (Ref, ShapeOf, Result)])

    @cached_property
    def outline(self) -> Outline:
        """All that is left of it without its sizes and its other numbers."""
        parts = [*self.args, *self.kwargs.values(), *self.results]
        return _OUTLINES.setdefault((self.target, self.flags, *self.kwargs, _outline(parts)), Outline())

    def is_like(self, other: Signature) -> bool:
        """Of two with one outline. A signature that was forgotten is learned again as another object."""
        return self is other or (
            self.layouts == other.layouts and (self.args, self.kwargs) == (other.args, other.kwargs)
        )


class Outline:
    """What the signatures that differ only in sizes and numbers have in common. Only its identity matters."""


_OUTLINES: weakref.WeakValueDictionary[Hashable, Outline] = weakref.WeakValueDictionary()


def _leaves(items: list[Any]) -> list[Any]:
    return [leaf for item in items for leaf in (_leaves(item) if type(item) is list else [item])]


def _outline(item: Any) -> Any:
    """Kernels and passes treat sizes of 0 and 1 apart, and look at the order of strides, so those are kept."""
    kind = type(item)
    if kind is list:
        return tuple(map(_outline, item))
    if kind in (Ref, ShapeOf, Result):
        dtype, shape, stride, offset, *bits = item.layout
        order = sorted(range(len(shape)), key=lambda dim: stride[dim] * (shape[dim] > 1))
        sizes = [min(size, 2) for size in shape]
        return kind, item.value if kind is Ref else None, dtype, offset < 0, *bits, *sizes, *order
    return kind if kind in (int, float) else (kind, item)
