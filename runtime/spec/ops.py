"""The ops of our own that a graph may hold, beside PyTorch's. Each has its kernel in `runtime/kernels/`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


class OwnOp:
    """The passes know an op only by this object and its row in their table. Calling it runs its kernel."""

    __wrapped__: Callable[..., Any]

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def kernel(self, function: Kernel) -> Kernel:
        """Decorates the function that computes the op, whose name then stands for the op itself."""
        functools.update_wrapper(self, function)
        return cast(Kernel, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __repr__(self) -> str:
        return self.__name__

    __reduce__ = __repr__  # a copy of an op is that op


# Optimizers' updates, in `updates.py`
adam, sgd, together, hand_over = map(OwnOp, ["adam", "sgd", "together", "hand_over"])

# Parts of ops that run a piece at a time, in `pieces.py`
label_weight, reduce_loss, norm_of_norms = map(OwnOp, ["label_weight", "reduce_loss", "norm_of_norms"])
copy_rows, lookup_rows, gradient_of_rows = map(OwnOp, ["copy_rows", "lookup_rows", "gradient_of_rows"])
add_rows, add_to_rows, add_narrow = map(OwnOp, ["add_rows", "add_to_rows", "add_narrow"])
copy_window = OwnOp("copy_window")

# Attention's blocks, in `attention.py`
first_block, next_block, merged_lse = map(OwnOp, ["first_block", "next_block", "merged_lse"])

# Lossy storage, in `packing.py`
quantize, dequantize, decode = map(OwnOp, ["quantize", "dequantize", "decode"])

# A region that Inductor compiles, in `fusion.py`, and someone else's kernels, in `raw.py`
fused, raw_kernel, pure_kernel = map(OwnOp, ["fused", "raw_kernel", "pure_kernel"])
LAUNCHES = (raw_kernel, pure_kernel)

# PyTorch's compiled `flex_attention`, in `flex.py`
flex_forward, flex_backward = map(OwnOp, ["flex_forward", "flex_backward"])

# Collectives, in `collectives.py`. `arrive` waits for one, and the marks stand where a layout will put some.
all_reduce, all_gather, reduce_scatter = map(OwnOp, ["all_reduce", "all_gather", "reduce_scatter"])
all_to_all, send, receive = map(OwnOp, ["all_to_all", "send", "receive"])
arrive, mark, mark_expert = map(OwnOp, ["arrive", "mark", "mark_expert"])

# The exchanges around a grouped product, in `owners.py`
to_owners, from_owners, own_ends = map(OwnOp, ["to_owners", "from_owners", "own_ends"])
STARTS = (all_reduce, all_gather, reduce_scatter, all_to_all, send, receive, to_owners, from_owners)

# Grouped products that run an expert at a time, in `grouped.py`
expert_products, expert_gradients = map(OwnOp, ["expert_products", "expert_gradients"])

# The two ends of an exchange between experts, in `experts.py`
to_experts, from_experts = map(OwnOp, ["to_experts", "from_experts"])

# The loss over classes that are split between processes, in `vocabulary.py`
log_sums, split_nll, split_nll_backward = map(OwnOp, ["log_sums", "split_nll", "split_nll_backward"])
split_log_softmax, split_log_softmax_backward = map(OwnOp, ["split_log_softmax", "split_log_softmax_backward"])
