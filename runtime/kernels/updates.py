"""Optimizer updates as one op per parameter. All take the fields of `Update`.

On a GPU an update is one pass of our Triton kernel, and on the host one of our numba kernel. `twin` is the same in
PyTorch's ops. For state as `torch.optim` keeps it, that is eager's own arithmetic, bit for bit, with one temporary.
It runs where Triton cannot compile, and on the devices that compute on the CPU unless `one_pass` is set.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from partitioner.runtime import private
from partitioner.runtime.kernels import split
from partitioner.runtime.kernels.coded import decode_twin, encode_twin
from partitioner.runtime.kernels.compilers import triton_compiles
from partitioner.runtime.spec import ops
from partitioner.runtime.spec.coding import block_of
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.runtime.spec.updates import BOOKS, AdamStep, Hyper, Maybe, SgdStep, Update


@ops.adam.kernel
def adam(*operands: Any, one_pass: bool = False) -> None:
    together([operands], one_pass=one_pass)


@ops.sgd.kernel
def sgd(*operands: Any, one_pass: bool = False) -> None:
    together([operands], one_pass=one_pass)


@ops.hand_over.kernel
def hand_over(param: torch.Tensor, newer: torch.Tensor, *unused: None) -> None:
    """The visible half of a delayed update."""
    param.copy_(newer)


@ops.together.kernel
def together(
    rows: Sequence[Sequence[Any]], one_pass: bool = False, empty: Callable[[torch.Tensor], torch.Tensor] | None = None
) -> None:
    """Updates with the same numbers, scale and dtypes. `empty` gives a temporary like a tensor."""
    updates = [Update(*row) for row in rows]
    param = updates[0].param
    if type(param) not in (torch.Tensor, torch.nn.Parameter) or param.is_meta:  # it has no values
        return
    if updates[0].plain and not (triton_compiles(param.device) if param.is_cuda else one_pass):
        return _like_eager(updates, empty or torch.empty_like)
    walked = [aligned(*update.tensors) for update in updates]
    for update in (update for update, walks in zip(updates, walked, strict=True) if not walks):
        twin(*update)
    if updates := [update for update, walks in zip(updates, walked, strict=True) if walks]:
        # Imported on first use: both compilers are slow to load, and Triton is not on every platform.
        module = importlib.import_module(f"{__name__}_{'triton' if param.is_cuda else 'cpu'}")
        with torch.cuda.device_of(param):
            module.update_many(updates)


def aligned(*tensors: Maybe) -> bool:
    """Whether a kernel may walk all of these in the order of their memory."""
    param, *plain = [t for t in tensors if t is not None and t.dtype != torch.uint8]
    if param.is_contiguous() and all(t.is_contiguous() and t.shape == param.shape for t in plain):
        return bool(param.numel())
    layout = TensorLayout.of(param)
    return bool(layout.numel) and layout.dense and all(layout.same_order(TensorLayout.of(t)) for t in plain)


def twin(*operands: Any) -> None:
    """What the fused kernels compute, on any device and in any layout. Blocks follow the parameter's memory."""
    update = Update(*operands)
    if update.plain:
        return _like_eager([update], torch.empty_like)
    _widened(update)


def _widened(update: Update) -> None:
    param, shown = update.param, update.shown
    wide = _wide_weight(update)

    def moment(stored: Maybe, position: int) -> Maybe:
        if stored is None or stored.dtype != torch.uint8:
            return None if stored is None else stored.to(wide.dtype)
        return decode_twin(stored, BOOKS[position], wide.numel(), wide.dtype).as_strided(wide.shape, wide.stride())

    state = update.first, update.second, update.third
    first, second, third = moments = [moment(stored, position) for position, stored in enumerate(state)]
    _like_eager([Update(wide, update.grad, first, second, update.scale, update.h, None, third)], torch.empty_like)
    for stored, values, book in zip(state, moments, (*BOOKS, None), strict=True):
        if stored is None or values is None or values is stored:
            continue
        if book is not None and stored.dtype == torch.uint8:
            # A weight that has stopped being finite shows its own failure, and must not spoil its block.
            values.masked_fill_(~wide.isfinite(), 0)
            values = encode_twin(values.as_strided((values.numel(),), (1,)), book, block_of(stored))
        stored.copy_(values)
    param.copy_(wide if not update.split else split.to_rows(wide) if shown is None else split.split(wide)[1])
    if shown is not None:
        shown.copy_(wide)


def _wide_weight(update: Update) -> torch.Tensor:
    param, shown = update.param, update.shown
    if update.split:
        grad = update.grad
        return split.from_rows(param, grad.numel()).view(grad.shape) if shown is None else split.joined(shown, param)
    wide = param.to(torch.promote_types(param.dtype, torch.float32))
    if shown is not None:  # someone else wrote these weights since the last update
        wide.copy_(wide.where(wide.to(shown.dtype) == shown, shown))
    return wide


def _like_eager(updates: Sequence[Update], empty: Callable[[torch.Tensor], torch.Tensor]) -> None:
    h, scale = updates[0].h, updates[0].scale

    def apply(name: str, *operands: Any, **options: Any) -> None:
        if h.foreach:
            private.foreach(name)(*operands, **options)
            return
        method = getattr(torch.Tensor, name)
        for row in zip(*[x if type(x) is list else [x] * len(updates) for x in operands], strict=True):
            method(*row, **options)

    params, grads, firsts, seconds, *_, thirds = map(list, zip(*updates, strict=True))
    scratch = list(map(empty, params))  # all memory is taken before anything is written
    step = torch.full((), getattr(h, "step", 0), dtype=torch.float32, device=params[0].device) if h.fused else None
    natively = h.fused and all(aligned(*update.tensors) for update in updates)
    penalty = h.weight_decay != 0 and not (isinstance(h, AdamStep) and h.decoupled)
    changed = not natively and (penalty or h.maximize or (isinstance(h, SgdStep) and h.nesterov))
    if changed or scale is not None or grads[0].dtype != params[0].dtype:
        apply("copy_", scratch, grads)
        grads = scratch
    if scale is not None:
        apply("mul_", grads, scale.to(params[0].device) if h.foreach else scale)
    if natively:
        return _as_pytorch_fuses(params, grads, firsts, seconds, thirds, h, step)
    if h.maximize:
        apply("neg_", grads)
    if penalty:
        apply("add_", grads, params, alpha=h.weight_decay)
    elif h.weight_decay != 0:
        apply("mul_", params, 1 - h.lr * h.weight_decay)
    if isinstance(h, SgdStep):
        return _descend(apply, params, grads, None if firsts[0] is None else firsts, h)
    apply("lerp_", firsts, grads, 1 - h.beta1)
    apply("mul_", seconds, h.beta2)
    apply("addcmul_", seconds, grads, grads, value=1 - h.beta2)
    if thirds[0] is not None:
        apply("clamp_min_", thirds, seconds)
        seconds = thirds
    if h.foreach:  # it has no form that writes into given memory
        apply("copy_", scratch, seconds)
        apply("sqrt_", scratch)
    for second, root in () if h.foreach else zip(seconds, scratch, strict=True):
        torch.sqrt(second, out=root)
    apply("div_", scratch, h.root_correction)
    apply("add_", scratch, h.eps)
    apply("addcdiv_", params, firsts, scratch, value=-h.step_size)


def _as_pytorch_fuses(params: Any, grads: Any, firsts: Any, seconds: Any, thirds: Any, h: Hyper, step: Maybe) -> None:
    firsts, thirds = ([] if tensors[0] is None else tensors for tensors in (firsts, thirds))
    shared = {"lr": h.lr, "weight_decay": h.weight_decay, "maximize": h.maximize}
    if isinstance(h, SgdStep):
        own = {"momentum": h.momentum, "dampening": h.dampening, "nesterov": h.nesterov, "is_first_step": False}
        private.fused_optimizer("sgd")(params, grads, firsts, **shared, **own)
        return
    own = {"beta1": h.beta1, "beta2": h.beta2, "eps": h.eps, "amsgrad": bool(thirds)}
    kernel = private.fused_optimizer("adamw" if h.decoupled else "adam")
    kernel(params, grads, firsts, seconds, thirds, [step] * len(params), **shared, **own)


def _descend(apply: Callable[..., None], params: Any, grads: Any, velocities: Any, h: SgdStep) -> None:
    if velocities is not None:
        apply("mul_", velocities, h.momentum)
        apply("add_", velocities, grads, alpha=1 - h.dampening)
        if h.nesterov:
            apply("add_", grads, velocities, alpha=h.momentum)
    apply("add_", params, grads if velocities is None or h.nesterov else velocities, alpha=-h.lr)
