"""A stack has one matrix for each of a mixture's experts. This says where each is in the stack's bytes."""

from __future__ import annotations

from typing import NamedTuple

from partitioner.runtime.spec.tensor_layout import TensorLayout


class Coded(NamedTuple):
    """A stack that is given as its codes: how an op views the decoded values, and how many make a block."""

    view: TensorLayout
    block: int


class Matrix(NamedTuple):
    """One expert's part of a stack."""

    start: int  # in bytes, of the codes if it is coded
    nbytes: int
    view: TensorLayout  # of those bytes, or of what they decode to


def as_stack(layout: TensorLayout) -> TensorLayout:
    """A matrix is a stack of one."""
    return layout if len(layout.shape) == 3 else layout._replace(shape=(1, *layout.shape), stride=(0, *layout.stride))


def matrix_of(stored: TensorLayout, coded: Coded | None, expert: int) -> Matrix:
    stack = coded.view if coded else stored
    first, view = stack.offset + expert * stack.stride[0], TensorLayout(stack.dtype, stack.shape[1:], stack.stride[1:])
    if coded is None:
        return Matrix(first * view.dtype.itemsize, view.end_bytes, view)
    (block, skipped), width = divmod(first, coded.block), stored.shape[1]
    return Matrix(block * width, -(-(skipped + view.span) // coded.block) * width, view._replace(offset=skipped))
