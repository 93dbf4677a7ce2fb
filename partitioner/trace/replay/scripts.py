"""What is kept of a call: the ops that it turned into, on numbered tensors. It refers to no memory."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.tape import Precedent


@dataclass(frozen=True, slots=True)
class Use:
    """One tensor of a script. A script's inputs have the first numbers and registers."""

    number: int
    register: int  # which holds its cell. If it has no `layout`, it is a plain tensor, and that holds the tensor.
    layout: TensorLayout | None
    root: int  # the number of the tensor that it is a view of, or else its own


@dataclass(slots=True)
class ScriptOp:
    """One op as the recorder was given it, with a `Use` in place of each tensor."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any
    fresh: tuple[tuple[int, Use], ...] = ()  # the results that take a register, with their places among all
    tracked: bool = False  # autograd made a node for it
    cached: bool = False  # it is autocast's cast of a weight, which is made once for all calls in a block


class Play(NamedTuple):
    """A step that is not a mere view. One with a precedent needs only to be put on the tape."""

    like: Precedent | None
    reads: tuple[int, ...]  # registers
    inputs: Sequence[Any]  # its run-time numbers
    step: ScriptOp


@dataclass(slots=True)
class Script:
    """The ops of one call, or of its backward pass."""

    steps: list[ScriptOp] = field(default_factory=list)
    plays: list[Play] = field(default_factory=list)
    results: list[Use] = field(default_factory=list)
    reusable: bool = True  # another call with the same key would have the same ops

    def agrees_with(self, other: Script) -> bool:
        pairs = [
            (a.like.signature, b.like.signature)
            for a, b in zip(self.plays, other.plays, strict=False)
            if a.like and b.like
        ]
        alike = all(a.flags == b.flags and a.is_like(b) for a, b in pairs)
        return alike and (self.steps, self.results) == (other.steps, other.results)


class Saved(NamedTuple):
    """A tensor that autograd saves, as far as `torch.utils.checkpoint` looks at it."""

    layout: TensorLayout
    device: torch.device


class Backward(NamedTuple):
    """A call's backward pass. Its inputs are the call's retained registers, and then its outputs' gradients."""

    script: Script
    slots: tuple[int, ...]  # for each result: which of the call's slots it is a gradient of


@dataclass(slots=True, eq=False)
class Call:
    """A script with what autograd made of it."""

    script: Script
    container: Any = None  # the type that holds its results, if it has several
    outputs: tuple[Use, ...] = ()  # the results that have a gradient
    names: tuple[str, ...] = ()  # of their `grad_fn`
    slots: tuple[Use, ...] = ()  # the tensors that it passes gradients to
    sources: tuple[int, ...] = ()  # of those, among its arguments and then its cached casts
    saves: tuple[Saved, ...] = ()
    frees: bool = False  # its backward pass can run only once, unless the graph is retained
    retained: tuple[int, ...] = ()  # the registers that backward reads
    watched: tuple[int, ...] = ()  # the numbers of the arguments and results that must not be written until then
    views_an_argument: bool = False  # with a result that has no gradient. Only PyTorch can make such a view.
    backwards: dict[Hashable, Backward] = field(default_factory=dict)
