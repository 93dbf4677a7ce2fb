"""What stands among a recorded op's arguments for something that is known only when it runs."""

from __future__ import annotations

from typing import NamedTuple

from partitioner.runtime.spec.tensor_layout import TensorLayout


class ShapeOf(NamedTuple):
    """An operand whose values the op does not read, as in `zeros_like`."""

    layout: TensorLayout


class Framed(NamedTuple):
    """An operand or a result that stays off the device, inside a frame. The op itself moves the parts that it needs."""

    value: int
    layout: TensorLayout
    lasting: bool = False  # it is a weight


class _Here:
    """The `device` argument of an op: whichever side runs it."""

    def __repr__(self) -> str:
        return "HERE"


HERE = _Here()
