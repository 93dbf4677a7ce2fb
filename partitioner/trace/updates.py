"""Record Adam, AdamW and SGD as one op per parameter.

Only the arithmetic at the bottom of `step` is replaced. Hooks, closures, the creation of state and any
override of `step` run as they always do, and an option that the kernels lack is recorded op by op.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from partitioner.passes.precision import CODED_DTYPES, DELAYED, STATE8
from partitioner.runtime import private
from partitioner.runtime.kernels.coded import MIN_CODED_NUMEL
from partitioner.runtime.kernels.updates import AdamStep, SgdStep, Update, aligned
from partitioner.runtime.kernels.updates_cpu import PARAM_DTYPES
from partitioner.trace.recorder import Recorder
from partitioner.trace.tensor import Managed, is_whole, wrap

_LACKING = ("amsgrad", "maximize", "capturable", "differentiable", "fused", "has_complex", "has_sparse_grad")
_ADAM_NUMBERS = ("lr", "beta1", "beta2", "eps", "weight_decay")
_SGD_NUMBERS = ("lr", "momentum", "dampening", "weight_decay")


def _numbers(options: dict[str, Any], names: Sequence[str]) -> list[float] | None:
    if any(map(options.get, _LACKING)) or any(torch.is_tensor(options[name]) for name in names):
        return None
    return [float(options[name]) for name in names]


def _foreach(options: dict[str, Any], params: list[torch.Tensor]) -> bool:
    return private.defaults_to_foreach(params) if options.get("foreach") is None else bool(options["foreach"])


def record_adam(recorder: Recorder, original: Callable[..., None], *lists: Any, **options: Any) -> None:
    """Stands in for `torch.optim.adam.adam`."""
    _warn_of_narrow(recorder, lists[0] if lists else [])
    numbers = _numbers(options, _ADAM_NUMBERS) if len(lists) == 6 else None
    if numbers is None:
        return original(*lists, **options)
    params, grads, means, squares, _, steps = lists
    with private.unrecorded():
        ours: list[Any] = []
        rest: list[Any] = []
        for *tensors, step in zip(params, grads, means, squares, steps, strict=True):
            counted = type(step) is torch.Tensor and step.is_cpu and recorder.ownership.lent_cell(step) is None
            (ours if counted and _supported(recorder, *tensors) else rest).append((*tensors, step))
        recorder.journal.save_scalars([row[-1] for row in ours])
        flags = bool(options.get("decoupled_weight_decay")), _foreach(options, params)
        hypers = (AdamStep._make((*numbers, flags[0], row[-1].add_(1).item(), flags[1])) for row in ours)
        record_updates(recorder, [Update._make((*row[:4], None, h, None)) for row, h in zip(ours, hypers, strict=True)])
    if rest:
        columns = [list(column) for column in zip(*rest, strict=True)]
        original(*columns[:4], [], columns[4], **options)


def _warn_of_narrow(recorder: Recorder, params: Iterable[torch.Tensor]) -> None:
    choices = recorder.lossy.choices
    with private.no_function_modes():
        narrow = not choices.warned and any(param.dtype.itemsize == 2 for param in params)
    if narrow:
        choices.warned = True
        warnings.warn(
            "Adam is updating 16-bit weights without a float32 copy, so small updates round away, as they do in "
            "eager. Use partitioner.optim.AdamW(..., master_weights=True), or float32 weights under autocast.",
            stacklevel=2,
        )


def record_sgd(recorder: Recorder, original: Callable[..., None], *lists: Any, **options: Any) -> None:
    """Stands in for `torch.optim.sgd.sgd`."""
    numbers = _numbers(options, _SGD_NUMBERS) if len(lists) == 3 else None
    if numbers is None:
        return original(*lists, **options)
    params, grads, buffers = lists
    with private.unrecorded():
        h = SgdStep._make((*numbers, bool(options["nesterov"]), _foreach(options, params)))
        rows = zip(params, grads, buffers if h.momentum else [None] * len(params), strict=True)
        supported = all(_supported(recorder, *(t for t in row if t is not None)) for row in rows)
    # In this one case eager leaves its search direction in `.grad`, which an exact step must do too.
    writes_gradients = h.nesterov and h.foreach and not h.weight_decay and not recorder.lossy.choices.allowed
    if not supported or writes_gradients:
        return original(*lists, **options)
    updates = []
    for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
        if new := h.momentum and buffers[i] is None:
            buffers[i] = torch.zeros_like(grad)
        step = h._replace(dampening=0.0) if new else h
        updates.append(Update(param, grad, buffers[i] if h.momentum else None, None, None, step, None))
    with private.unrecorded():
        record_updates(recorder, updates)


def _supported(recorder: Recorder, param: torch.Tensor, *others: torch.Tensor) -> bool:
    return (
        type(param) is Managed
        and param._cell.keeper is recorder.keeper
        and param.dtype in PARAM_DTYPES
        and all(type(t) is Managed and t.dtype == param.dtype and t.shape == param.shape for t in others)
    )


def record_updates(recorder: Recorder, updates: Sequence[Update]) -> None:
    lossy, optimizer = recorder.lossy, recorder.updating
    _warn_of_narrow(recorder, (update.param for update in updates if isinstance(update.h, AdamStep)))
    if optimizer is not None and not recorder.handed_over and lossy.delayed:
        # All of them go first, so that the next forward pass waits for no update.
        weights = (p for group in optimizer.param_groups for p in group["params"] if type(p) is Managed)
        lossy.hand_over(dict.fromkeys(p._cell for p in weights if p._cell.newer is not None))
    recorder.handed_over = True
    for update in updates:
        recorded = _with_choices(recorder, update) if type(update.weight) is Managed else update
        recorder.record_own(update.target, *recorded)
        written = update.param, update.first, update.second, update.shown
        torch.autograd.graph.increment_version([tensor for tensor in written if tensor is not None])


def _with_choices(recorder: Recorder, update: Update) -> Update:
    lossy, weight = recorder.lossy, update.weight
    assert type(weight) is Managed
    cell, choices = weight._cell, lossy.choices
    if choices.allowed:
        count = int(update.h.step) if isinstance(update.h, AdamStep) else cell.updates + 1
        recorder.journal.save_attribute(cell, "updates")
        cell.updates = count
    moments = tuple(t for t in (update.first, update.second) if type(t) is Managed)
    codable = choices.allowed and moments and weight.numel() >= MIN_CODED_NUMEL and moments[0].dtype in CODED_DTYPES
    if codable and all(map(is_whole, moments)) and aligned(update.param, update.grad, *moments):
        lossy.moments[cell] = moments
        codings = [moment._cell.version.value.coding for moment in moments]
        if choices.has(weight, STATE8) and all(codings):
            rows = [wrap(moment._cell, coding.rows) for moment, coding in zip(moments, codings, strict=True) if coding]
            update = update._replace(**dict(zip(("first", "second"), rows, strict=False)))  # type: ignore[arg-type]
    if choices.has(weight, DELAYED) and cell.updates > choices.delay_after and recorder.updating is not None:
        newer = lossy.delay(weight)
        return update._replace(param=newer) if update.shown is None else update._replace(shown=newer)
    if cell.newer is not None:
        lossy.drain()
    return update
