"""Where autograd's own graph meets replayed calls that have outlived their compiled call.

An edge of autograd's cannot be changed once it is made. So a placeholder that outlives its call gets a node that leads
nowhere, and only notes its gradient. `crossing.py` takes the gradient on from there.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch

from partitioner.runtime import private_autograd
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.trace.replay.placeholders import Placeholder
from partitioner.trace.replay.redo import anchor

ALIVE: weakref.WeakSet[Join] = weakref.WeakSet()
_NUMBERS = itertools.count()
_OUT_OF_TURN = (
    "a backward pass that C++ began, or whose graph several threads made, has reached the result of a compiled "
    "model out of turn. Pass replay=False."
)


class Mailbox:
    """Holds a gradient between the two sides of a join, during one backward pass."""

    __slots__ = ("answers", "awaited", "gradients")

    def __init__(self) -> None:
        self.awaited = False
        self.answers = False  # the pass returns gradients, and takes an input that gets none for an unused one
        self.gradients: list[torch.Tensor | None] = []

    def take(self) -> torch.Tensor | None:
        if not self.gradients:
            raise UnsupportedError(_OUT_OF_TURN)
        return self.gradients.pop()


class Join:
    """Belongs to one placeholder's node, and lasts as long as that does. Autograd must be on, and nothing recorded."""

    def __init__(self, tensor: Placeholder) -> None:
        self.edge = tensor._edge  # until the graph catches up
        self.outlet: torch.Tensor | None = None  # after that: a root that passes the gradient to the real history
        self.mailbox = Mailbox()
        self.leaf = torch.empty(0, device="cpu", requires_grad=True)  # a pass to this runs the node
        _Inlet.apply(self.leaf, [tensor.requires_grad_(False)], self)  # type: ignore[no-untyped-call]
        self.number, tensor._joined = next(_NUMBERS), True
        ALIVE.add(self)

    def lead_to(self, real: torch.Tensor) -> None:
        self.edge, self.outlet = None, _Outlet.apply(real, self.mailbox)  # type: ignore[no-untyped-call]


def join_of(node: Any) -> Join | None:
    return node.join if private_autograd.function_of(node) is _Inlet else None


class _Inlet(torch.autograd.Function):
    """Takes a placeholder's gradient from the user's own graph."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, made: list[Placeholder], join: Join) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.join, ctx.nothing = join, join.leaf.detach()
        return made.pop()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, None, None]:
        mailbox = ctx.join.mailbox
        if not mailbox.awaited:
            raise UnsupportedError(_OUT_OF_TURN)
        mailbox.gradients[:] = grads
        return ctx.nothing if mailbox.answers else None, None, None


class _Outlet(torch.autograd.Function):
    """Gives that gradient to the history that autograd has built since."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, mailbox: Mailbox) -> torch.Tensor:
        ctx.mailbox = mailbox
        return anchor().detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Any, None]:
        return ctx.mailbox.take(), None
