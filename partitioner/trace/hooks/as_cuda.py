"""Make a dry run on a machine without a GPU record the ops that CUDA would run.

Its tensors say "cpu", so PyTorch would choose the CPU's attention, dropout and autocast lists. Kernels on a
dispatch key above autocast choose CUDA's instead, also where the call comes from inside another op.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from partitioner.passes.ir.op_info import aten, facts
from partitioner.runtime import private
from partitioner.trace.shapes import flatten, map_leaves


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The dispatcher says which ops CUDA's autocast covers, and these say how. It runs the others in float32.
NARROWED = _names(
    "_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu "
    "addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot "
    "_thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell "
    "_scaled_dot_product_flash_attention scaled_dot_product_attention"
)
GIVEN_A_DTYPE = _names("prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum")
PROMOTED = _names("addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add")
_HALVES = (torch.float16, torch.bfloat16)
_WIDE_HEADS = (192, 128), (256, 256)  # of queries and values, that cuDNN takes beyond 128
_SINCE_2_14 = torch.__version__ >= "2.14"
_LOCAL = threading.local()


def autocast_on_cpu() -> contextlib.AbstractContextManager[Any]:
    """An `autocast` that this thread makes for CUDA is made for the CPU."""
    thread, start = threading.get_ident(), torch.autocast.__init__

    def on_cpu(self: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda" and threading.get_ident() == thread:
            device_type, dtype = "cpu", dtype or torch.float16
        start(self, device_type, dtype, *args, **kwargs)

    return mock.patch.object(torch.autocast, "__init__", on_cpu)


@contextlib.contextmanager
def as_cuda(capability: float) -> Iterator[None]:
    """Any autocast region counts as CUDA's, whichever device it names."""
    _install()
    _LOCAL.capability, _LOCAL.casts, clear = capability, {}, torch.clear_autocast_cache

    def clear_casts() -> None:
        getattr(_LOCAL, "casts", {}).clear()
        clear()

    with autocast_on_cpu(), mock.patch.object(torch, "clear_autocast_cache", clear_casts), private.interception():
        try:
            yield
        finally:
            _LOCAL.casts.clear()


@functools.cache
def _install() -> object:
    covered = private.autocast_ops("CUDA")
    kernels = {op: functools.partial(_kernel, op, op in covered) for op in {*covered, *private.autocast_ops("CPU")}}
    kernels |= {op: functools.partial(_kernel, op, False) for op in _CHOICES if op not in kernels}
    return private.intercept(kernels)


def _kernel(op: Any, covered: bool, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (covered and torch.is_autocast_enabled("cpu")):
        result = _CHOICES[op](*args, **kwargs) if op in _CHOICES else NotImplemented
        return proceed(*args, **kwargs) if result is NotImplemented else result
    known = facts(op)
    floats = [t for t in flatten([*args, *kwargs.values()]) if _eligible(t)]
    if known.name in GIVEN_A_DTYPE:
        position = known.arguments.index("dtype")
        if floats and position >= len(args) and kwargs.get("dtype") is None:
            kwargs["dtype"] = torch.float32
    else:
        narrow = known.name in NARROWED or (known.name in PROMOTED and all(t.dtype in _HALVES for t in floats))
        cast = functools.partial(_cast, torch.get_autocast_dtype("cpu") if narrow else torch.float32)
        args, kwargs = map_leaves(cast, args), {name: map_leaves(cast, arg) for name, arg in kwargs.items()}
    torch.set_autocast_enabled("cpu", False)
    try:
        return op(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", True)


def _eligible(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.is_floating_point() and item.dtype != torch.float64


def _cast(dtype: torch.dtype, item: Any) -> Any:
    if not _eligible(item) or item.dtype == dtype:
        return item
    trained = item.dtype == torch.float32 and item.requires_grad and item.is_leaf and private.view_base(item) is None
    if not (trained and torch.is_autocast_cache_enabled() and torch.is_grad_enabled()):
        return item.to(dtype)
    if (id(item), dtype) not in _LOCAL.casts:
        _LOCAL.casts[id(item), dtype] = item, item.to(dtype)
    return _LOCAL.casts[id(item), dtype][1]


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    tensors, ampere = (query, key, value), _LOCAL.capability >= 8
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, torch.zeros((), dtype=query.dtype), -math.inf)
    if all(t.dim() == 4 and t.stride(-1) == 1 and t.shape[0] == query.shape[0] and t.numel() for t in tensors):
        width, grouped = query.shape[-1], key.shape[1] != query.shape[1]
        square = not is_causal or query.shape[2] == key.shape[2]
        bias = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.shape[2])
        for_backward = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        if _prefers_cudnn(query, key, value, attn_mask, dropout_p) and (enable_gqa or not grouped):
            return private.cudnn_attention(*tensors, bias, for_backward, dropout_p, is_causal, scale=scale)[0]
        flash = ampere and query.dtype in _HALVES and attn_mask is None and value.shape[-1] == width <= 256
        if flash and square and (enable_gqa or not grouped):
            return private.flash_attention(*tensors, dropout_p, is_causal, scale=scale)[0]
        dtypes = (torch.float32, *_HALVES[: 1 + ampere])
        aligned = all(t.shape[-1] * t.dtype.itemsize % 16 == 0 for t in tensors)
        if query.dtype in dtypes and aligned and (not grouped or (enable_gqa and _SINCE_2_14)):
            return private.efficient_attention(*tensors, bias, for_backward, dropout_p, is_causal, scale=scale)[0]
    return private.math_attention(*tensors, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def _prefers_cudnn(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, dropout_p: float
) -> bool:
    """PyTorch tries it first on Hopper and on Blackwell's server cards. A test holds this to PyTorch's choice."""
    major, widths = int(_LOCAL.capability), (query.shape[-1], value.shape[-1])
    widest = 256 if major == 9 and not _SINCE_2_14 else 128
    wide = widths in _WIDE_HEADS and (_SINCE_2_14 or max(widths) < 256)
    sizes = (max(widths) <= widest and not any(width % 8 for width in widths)) or wide
    lengths = key.shape[2] > 1 and (query.shape[2] > 1 or major == 9 or not _SINCE_2_14)
    plain = not (mask is not None and mask.requires_grad) and not torch.are_deterministic_algorithms_enabled()
    rate = not _SINCE_2_14 or float(dropout_p * 16).is_integer()
    return major in (9, 10) and query.dtype in _HALVES and sizes and lengths and plain and rate


def _rms_norm(
    source: torch.Tensor, shape: list[int], weight: torch.Tensor | None = None, eps: float | None = None
) -> Any:
    same = source.is_floating_point() and (weight is None or weight.dtype == source.dtype)
    return _FusedRmsNorm.apply(source, shape, weight, eps) if same else NotImplemented  # type: ignore[no-untyped-call]


class _FusedRmsNorm(torch.autograd.Function):
    """For a tensor that says "cpu", autograd would take the op apart."""

    @staticmethod
    def forward(
        ctx: Any, source: torch.Tensor, shape: list[int], weight: torch.Tensor | None, eps: float | None
    ) -> Any:
        with private.below_autograd():
            result, scale = private.fused_rms_norm(source, shape, weight, eps)
        ctx.save_for_backward(source, scale, weight)
        ctx.shape = shape
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (source, scale, weight), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[::2])
        for_source, for_weight = private.fused_rms_norm_backward(grads[0], source, ctx.shape, scale, weight, wanted)
        return for_source, None, for_weight, None


def _dropout(source: torch.Tensor, p: float, train: bool) -> Any:
    return aten.native_dropout(source, p, train)[0] if train and 0 < p < 1 and source.numel() else NotImplemented


def _softmax(log: bool, source: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """CUDA's kernel reads float16 and writes float32, without a cast before it."""
    widens = source.dtype == torch.float16 and dtype == torch.float32
    return private.widening_softmax(source, dim, log) if widens else NotImplemented


_CHOICES: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.dropout.default: _dropout,
    aten.rms_norm.default: _rms_norm,
    aten.softmax.int: functools.partial(_softmax, False),
    aten.log_softmax.int: functools.partial(_softmax, True),
}
