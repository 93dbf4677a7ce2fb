"""A `flex_attention` that the user has compiled is one op in each direction, which runs Inductor's own kernels.

Its score and mask functions are traced on every call, so a change in them is never missed. The tensors that they
capture become operands.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.fx

from partitioner.runtime import private
from partitioner.runtime.kernels.flex import FlexCall, FlexKernel, kernel_for
from partitioner.runtime.kernels.raw import Launch
from partitioner.runtime.spec.ops import flex_backward, flex_forward

_BLOCK_LISTS = slice(2, 10)  # of a block mask's tuple: the lists of partial and full blocks, by rows and by columns


class _Lifter(torch.fx.proxy.GraphAppendingTracer):
    """Traces a function of indices. Each tensor that it captures becomes one more argument."""

    def __init__(self) -> None:
        super().__init__(torch.fx.Graph())
        self.captured: list[torch.Tensor] = []
        self._inputs: list[torch.fx.Node] = []

    def trace(self, function: Callable[..., Any], count: int) -> torch.fx.Graph:
        result = function(*(torch.fx.Proxy(self._new_input(), self) for _ in range(count)))
        self.graph.output(self.create_arg(result))
        return self.graph

    def _new_input(self) -> torch.fx.Node:
        with self.graph.inserting_after(self._inputs[-1] if self._inputs else None):
            self._inputs.append(self.graph.placeholder(f"input{len(self._inputs)}"))
        return self._inputs[-1]

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, torch.Tensor):
            return super().create_arg(a)
        self.captured.append(a)
        return self._new_input()


def attend(
    gates: Any, operands: list[torch.Tensor], score_mod: Any, block_mask: tuple[Any, ...], call: FlexCall
) -> tuple[torch.Tensor, ...] | None:
    """None if the functions cannot be traced so, or the mask has more than its lists of blocks."""
    lists, lifters = block_mask[_BLOCK_LISTS], (_Lifter(), _Lifter())
    if any(item is not None for item in block_mask[_BLOCK_LISTS.stop : -3]):
        return None
    try:
        graphs = lifters[0].trace(score_mod, 5), lifters[1].trace(block_mask[-1], 4)
    except (torch.fx.proxy.TraceError, TypeError, NotImplementedError):
        return None
    call = call._replace(lists=tuple(item is not None for item in lists), captured=len(lifters[0].captured))
    tensors = [*operands, *(item for item in lists if item is not None), *lifters[0].captured, *lifters[1].captured]
    return _Attention.apply(gates, kernel_for(*graphs, call), *tensors)  # type: ignore[no-any-return, no-untyped-call]


def _record(gates: Any, op: Any, *args: Any) -> Any:
    with gates.lock, private.no_function_modes():
        return gates.recorder.record_own(op, *args)


class _Attention(torch.autograd.Function):
    """Its backward op runs the forward kernel again, since what Inductor saves would be out of the plan's sight."""

    @staticmethod
    def forward(ctx: Any, gates: Any, kernel: FlexKernel, *tensors: torch.Tensor) -> Any:
        ctx.keeper, ctx.kernel = gates.recorder.keeper, kernel
        ctx.save_for_backward(*tensors)
        results = _record(gates, flex_forward, Launch(kernel.forward), list(tensors), sum(kernel.call.statistics))
        ctx.mark_non_differentiable(*results[1 + kernel.call.statistics[0] :])
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        tensors, kernel = list(ctx.saved_tensors), ctx.kernel
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        arguments = Launch(kernel.backward), tensors, list(grads[: 1 + kernel.call.statistics[0]]), wanted
        made = ctx.keeper.record(lambda recorder: recorder.record_own(flex_backward, *arguments))
        given = dict(zip(wanted, made, strict=True))
        return None, None, *map(given.get, range(len(tensors)))
