"""One description of the ops that multiply rows by their experts' matrices, or make those matrices' gradients."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from partitioner.passes.constants import FEW_ROWS
from partitioner.passes.ir.graph import Op, Ref
from partitioner.passes.ir.op_table import Groups
from partitioner.runtime.spec.arguments import Framed
from partitioner.runtime.spec.stacks import Coded, Matrix, as_stack, matrix_of
from partitioner.runtime.spec.tensor_layout import TensorLayout, rounded


class Stack(NamedTuple):
    """Some experts' matrices in one value."""

    ref: Any  # a Ref, or a Framed
    coded: Coded | None = None
    book: Any = None

    @property
    def view(self) -> TensorLayout:
        view: TensorLayout = self.coded.view if self.coded else self.ref.layout
        return view

    @property
    def experts(self) -> int:
        return self.view.shape[0]

    @property
    def matrix(self) -> Matrix:
        """As large as any of them."""
        first = matrix_of(self.ref.layout, self.coded, 0)
        ragged = self.coded and self.experts > 1 and self.view.stride[0] % self.coded.block
        return first._replace(nbytes=first.nbytes + self.ref.layout.shape[1]) if ragged else first


class Grouped(NamedTuple):
    """The rows are in order of expert, and `ends` says where each one's stop."""

    factors: tuple[Ref, ...]  # the rows. For gradients: a matrix with a column for each row, and the rows.
    ends: Ref
    stacks: tuple[Stack, ...]  # operands, or else the gradients
    filled: float = 1.0  # the share of the rows that are expected to be in a group

    @property
    def gradients(self) -> bool:
        return len(self.factors) == 2

    @property
    def rows(self) -> int:
        return math.ceil(self.factors[-1].layout.shape[0] * self.filled)

    @property
    def experts(self) -> int:
        return self.ends.layout.numel

    @property
    def has_few_rows(self) -> bool:
        """Whether some experts are likely to have none."""
        return self.rows < FEW_ROWS * self.experts

    def share_with_over(self, rows: int) -> float:
        """Of the experts, if each row goes to any of them alike. Their numbers of rows are then about Poisson's."""
        mean = self.rows / self.experts
        terms = (math.exp(count * math.log(mean) - mean - math.lgamma(count + 1)) for count in range(rows + 1))
        return max(0.0, 1 - sum(terms))

    @property
    def conversion_bytes(self) -> int:
        """For decoding one matrix, and for having it in the rows' dtype."""

        def needs() -> Iterator[int]:
            for stack in self.stacks:
                view, dtype = stack.matrix.view, self.factors[0].layout.dtype
                decoded = rounded((view.span + stack.coded.block) * view.dtype.itemsize) if stack.coded else 0
                yield decoded + rounded(view.numel * dtype.itemsize) * (view.dtype != dtype)

        return max(needs())

    @property
    def framed(self) -> list[Stack]:
        return [stack for stack in self.stacks if type(stack.ref) is Framed]


def grouped(op: Op) -> Grouped | None:
    """None for another op, for a form of one that has no rows in groups, and for one with nothing to do."""
    found = op.facts.groups and parts_of(op)
    return found if found and found.rows else None


def parts_of(op: Op) -> Grouped | None:
    """The same, though it may have no rows."""
    found = op.facts.groups and _parts(op, op.facts.groups)
    if found is None or any(type(ref) is not Ref for ref in (*found.factors, found.ends)):
        return None
    layouts = [found.ends.layout, *(stack.view for stack in found.stacks)]
    return found if all(layout.numel and not (layout.conj or layout.neg) for layout in layouts) else None


def _stacks(refs: Any, transposed: bool = False) -> tuple[Stack, ...]:
    order = (0, 2, 1) if transposed else (0, 1, 2)
    return tuple(Stack(Ref(ref.value, as_stack(ref.layout).permuted(order))) for ref in refs)


def transposed(ref: Ref) -> Ref:
    return Ref(ref.value, ref.layout.permuted((1, 0)))


def _parts(op: Op, rule: Groups) -> Grouped | None:
    args = op.args
    if rule is Groups.OWN_PRODUCTS:
        stacks = (Stack(ref, *(code or ())) for ref, code in zip(*args[2:4], strict=True))
        return Grouped(args[:1], args[1], tuple(stacks), op.argument("filled"))
    if rule is Groups.OWN_GRADIENTS:
        return Grouped(args[:2], args[2], _stacks(op.outputs) or tuple(map(Stack, args[3])), op.argument("filled"))
    if rule is Groups.LISTED_PRODUCTS:
        return Grouped(args[:1], args[1], _stacks(args[2], args[3]))
    if rule is Groups.LISTED_GRADIENTS:
        return Grouped((transposed(args[0]), args[1]), args[2], _stacks(op.outputs))
    if rule is not Groups.STACKED or len(op.refs) != 3 or type(ends := op.argument("offs")) is not Ref:
        return None
    (left, right), result = args[:2], op.outputs[0]
    if len(left.layout.shape) != 2 or result is None or result.layout.dtype != left.layout.dtype:
        return None
    if len(right.layout.shape) == 2:
        return Grouped((left, right), ends, _stacks([result]))
    return Grouped((left,), ends, _stacks([right]))
