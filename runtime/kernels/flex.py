"""Run PyTorch's compiled `flex_attention` on real tensors, when its turn comes in a schedule."""

from __future__ import annotations

import functools
import importlib
import types
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.fx

from partitioner.runtime.kernels.fusion import THREAD_NAME
from partitioner.runtime.kernels.raw import Launch
from partitioner.runtime.spec import ops

BACKEND = "inductor"
MAX_KERNELS = 256
_KERNELS: dict[Hashable, FlexKernel] = {}


class FlexCall(NamedTuple):
    """All of a call but its tensors and its two functions."""

    scale: float
    block_size: tuple[int, int]
    options: tuple[tuple[str, Any], ...]
    statistics: tuple[bool, bool]  # whether each row's logsumexp is wanted too, and its largest score
    lists: tuple[bool, ...] = ()  # which of the mask's lists of blocks there are
    captured: int = 0  # tensors, by the score function. The mask function's come after them.


def kernel_for(scores: torch.fx.Graph, mask: torch.fx.Graph, call: FlexCall) -> FlexKernel:
    if (key := (str(scores), str(mask), call)) not in _KERNELS:
        if len(_KERNELS) >= MAX_KERNELS:
            _KERNELS.clear()
        _KERNELS[key] = FlexKernel(
            torch.fx.GraphModule({}, scores).forward, torch.fx.GraphModule({}, mask).forward, call
        )
    return _KERNELS[key]


class FlexKernel:
    """One pair of functions. It is given the queries, keys and values, the lists of blocks, and what was captured."""

    def __init__(self, score_mod: Callable[..., Any], mask_mod: Callable[..., Any], call: FlexCall) -> None:
        self.call, flex = call, importlib.import_module("torch.nn.attention.flex_attention")
        wanted = flex.AuxRequest(lse=call.statistics[0], max_scores=call.statistics[1])

        def attend(query: Any, key: Any, value: Any, lists: Any, for_scores: Any, for_mask: Any) -> Any:
            lengths = query.shape[2], key.shape[2]
            mask = flex.BlockMask(lengths, *lists, call.block_size, lambda b, h, m, n: mask_mod(b, h, m, n, *for_mask))
            out, aux = flex.flex_attention(
                query, key, value, lambda s, b, h, m, n: score_mod(s, b, h, m, n, *for_scores), mask, call.scale,
                query.shape[1] != key.shape[1], kernel_options=dict(call.options), return_aux=wanted,
            )  # fmt: skip
            return [one for one in (out, aux.lse, aux.max_scores) if one is not None]

        # Dynamo limits how often one code object is compiled, so each kernel has its own.
        own = types.FunctionType(attend.__code__.replace(), attend.__globals__, closure=attend.__closure__)
        self._compiled = torch.compile(own, backend=BACKEND, fullgraph=True)

    def _attend(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        rest, count = iter(tensors[3:]), self.call.captured
        lists = [next(rest) if present else None for present in self.call.lists]
        captured = list(rest)
        return self._compiled(*tensors[:3], lists, captured[:count], captured[count:])  # type: ignore[no-any-return]

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        with torch.no_grad():
            return self._attend([tensor.detach() for tensor in tensors])

    def backward(self, tensors: list[torch.Tensor], grads: list[torch.Tensor], wanted: list[int]) -> list[torch.Tensor]:
        leaves = [tensor.detach().requires_grad_(i in wanted) for i, tensor in enumerate(tensors)]
        results = self._attend(leaves)[: len(grads)]
        return list(torch.autograd.grad(results, [leaves[i] for i in wanted], grads, materialize_grads=True))


@functools.cache
def _thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, THREAD_NAME)


def _apart(launch: Launch, tensors: list[torch.Tensor], *args: Any) -> Any:
    """On a thread where no mode or guard of the step is on, and on the step's own stream."""
    stream = torch.cuda.current_stream(tensors[0].device) if tensors[0].is_cuda else None
    threads, box = torch.get_num_threads(), [(tensors, *args)]  # the thread must not keep them

    def run() -> Any:
        torch.set_num_threads(threads)
        if stream is not None:
            torch.cuda.set_stream(stream)
        return launch.run(*box.pop())

    return _thread().submit(run).result()


@ops.flex_forward.kernel
def flex_forward(launch: Launch, tensors: list[torch.Tensor], statistics: int) -> Any:
    return _apart(launch, tensors)


@ops.flex_backward.kernel
def flex_backward(launch: Launch, tensors: list[torch.Tensor], grads: list[torch.Tensor], wanted: list[int]) -> Any:
    return _apart(launch, tensors, grads, wanted)
