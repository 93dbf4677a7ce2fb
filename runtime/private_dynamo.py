"""Our uses of the private interfaces of Dynamo and of its higher-order ops. `test_private.py` tests each."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from partitioner.runtime.spec.errors import unknown_version

# What each call of a `torch.compile`d function asks for its compiler.
COMPILER_ENTRY = "torch._dynamo.eval_frame", "_callback_from_stance"
# The classes of the higher-order ops, whose `__call__` each goes through.
COND = "torch._higher_order_ops.cond:CondOp"
WHILE_LOOP = "torch._higher_order_ops.while_loop:WhileLoopOp"
FLEX_ATTENTION = "torch._higher_order_ops.flex_attention:FlexAttentionHOP"
# It is told which statistics the caller wants, and its result reaches the op.
FLEX_OPTIONS_ENTRY = "torch.nn.attention.flex_attention", "_apply_kernel_options"


class CompiledCall:
    """A call of a compiled function that is about to ask for its compiler."""

    def __init__(self, variables: dict[str, Any]) -> None:
        if not {"self", "fn", "args", "kwargs", "cleanups", "callback"} <= variables.keys():
            raise unknown_version("the call of a compiled function cannot be followed")
        self.key, self.function = variables["self"], variables["fn"]  # the first lasts as long as the compiled one
        self.arguments = variables["args"], variables["kwargs"]
        self.at_end: Callable[[Callable[[], None]], None] = variables["cleanups"].append
        self._counts_graphs = variables.get("fullgraph_count_enabled", False)
        backend = variables["callback"]
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
        self.wants_inductor = getattr(backend, "compiler_name", None) == "inductor"

    @classmethod
    def in_progress(cls) -> CompiledCall | None:
        """For a replacement of `COMPILER_ENTRY`. None if something else is asking."""
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_globals["__name__"] != COMPILER_ENTRY[0]:
            frame = frame.f_back
        if frame.f_code.co_name != "compile_wrapper":
            return None
        return cls(frame.f_locals)

    def allow_no_graph(self) -> None:
        """With `fullgraph=True` it would raise at its end, for having compiled nothing."""
        if self._counts_graphs:
            count = sys.modules[COMPILER_ENTRY[0]].set_fullgraph_compiled_frame_count
            count(-1)  # a count that is running cannot be set
            count(1)


def seen_as(replacement: Any, original: Any) -> Any:
    """Dynamo traces the original wherever it meets the replacement."""
    if inspect.isfunction(original):
        replacement._torchdynamo_inline = original
    return replacement


def uncompiled(function: Any) -> Any:
    """What `torch.compile` was given, or the function itself."""
    return getattr(function, "_torchdynamo_orig_callable", function)


def compiled_like(compiled: Any, function: Any) -> Any:
    """`function`, compiled with the options of another."""
    return inspect.getclosurevars(compiled).nonlocals["self"](function)


def over_positions(function: Callable[..., Any], with_score: bool, *args: Any) -> torch.Tensor:
    """Call a score or mask function of `flex_attention` on every combination of its four indices."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    captured = (None,) * (len(args) - 4 - with_score)
    with TransformGetItemToIndex():
        return _vmap_for_bhqkv(function, prefix=(0,) * with_score, suffix=captured)(*args)  # type: ignore[no-any-return]


def leaves_scores(score_mod: Any) -> bool:
    return score_mod is sys.modules[FLEX_OPTIONS_ENTRY[0]]._identity


def safe_softmax(scores: torch.Tensor) -> torch.Tensor:
    """Over the last dimension. A row with nothing but minus infinity gives zeros."""
    return torch._safe_softmax(scores, -1)
