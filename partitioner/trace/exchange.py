"""Record the way of a mixture's tokens to the processes that have their experts, and back."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from partitioner.runtime.kernels.experts import Table
from partitioner.runtime.spec.errors import PeerError, UnsupportedError
from partitioner.runtime.spec.mesh import Channel, owner_of_expert
from partitioner.runtime.spec.ops import from_experts, to_experts
from partitioner.trace.origins import user_line
from partitioner.trace.tensors.storage import Cell, Keeper
from partitioner.trace.tensors.tensor import Managed


class Exchange:
    """Records a mixture's experts on the rows of the whole group, between the two ends of an all-to-all."""

    def __init__(self, keeper: Keeper, channel: Channel, everyone: Callable[[Any], list[Any]]) -> None:
        self._keeper, self.channel, self._everyone = keeper, channel, everyone
        self.owners: weakref.WeakKeyDictionary[Cell, int] = weakref.WeakKeyDictionary()  # of experts' weights
        self.layers: weakref.WeakKeyDictionary[Cell, int] = weakref.WeakKeyDictionary()  # of the same

    def serve(self, experts: torch.nn.ModuleList, rows: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
        """Each expert's results for its `sizes` of the rows, in the same order."""
        size = self.channel.size
        for number, expert in enumerate(experts):
            for cell in _cells(expert.parameters()):
                self.owners.setdefault(cell, owner_of_expert(number, len(experts), size))
        self.layers.update(dict.fromkeys(_cells(experts.parameters()), id(experts)))
        told = self._keeper.record(lambda _: self._everyone(((len(experts), rows.shape[1], rows.dtype), list(sizes))))
        kinds, table = zip(*told, strict=True)
        if len(set(kinds)) > 1:
            raise PeerError(f"the processes have reached different MoE layers: (experts, width, dtype) are {kinds}.")
        # An expert's gradient is a sum over the group's data, and is to be a mean.
        parts = _out(self, table, size, rows)
        results = [expert(part) for expert, part in zip(experts, parts, strict=True)]
        for part, result in zip(parts, results, strict=True):
            if (result.shape, result.dtype) != ((len(part), results[0].shape[-1]), results[0].dtype):
                raise ValueError(
                    f"experts must give one row for each, all alike, not {list(result.shape)} {result.dtype}."
                )
        back: torch.Tensor = _back(self, table, 1 / size, *results)
        return back

    def own_op(self, target: Any, *args: Any) -> Any:
        return self._keeper.record(lambda recorder: recorder.record_own(target, *args))


def _cells(params: Iterable[torch.Tensor]) -> list[Cell]:
    return [param._cell for param in params if isinstance(param, Managed)]


def _given(ctx: Any) -> Any:
    if torch.is_grad_enabled():
        raise UnsupportedError(
            f"{user_line()} asks for a second derivative through experts that are in other processes. "
            "Leave out the layout's expert axis."
        )
    return ctx.given


class _Out(torch.autograd.Function):
    """`scale` is for the gradient alone."""

    @staticmethod
    def forward(ctx: Any, exchange: Exchange, table: Table, scale: float, rows: torch.Tensor) -> Any:
        ctx.given = exchange, table, scale
        return tuple(exchange.own_op(to_experts, rows.contiguous(), table))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        exchange, table, scale = _given(ctx)
        return None, None, None, _back(exchange, table, 1, *grads) * scale


class _Back(torch.autograd.Function):
    """The way of the experts' results to the processes whose tokens they are."""

    @staticmethod
    def forward(ctx: Any, exchange: Exchange, table: Table, scale: float, *parts: torch.Tensor) -> Any:
        ctx.given = exchange, table, scale
        return exchange.own_op(from_experts, [part.contiguous() for part in parts], table, exchange.channel.position)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        exchange, table, scale = _given(ctx)
        return None, None, None, *_out(exchange, table, 1, grad * scale)


_out: Callable[..., Any] = _Out.apply
_back: Callable[..., Any] = _Back.apply
