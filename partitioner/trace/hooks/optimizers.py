"""Record Adam, AdamW and SGD as one op per parameter.

Only the arithmetic at the bottom of `step` is replaced. Hooks, closures, the creation of state and any
override of `step` run as they always do, and an option that the kernels lack is recorded op by op. A number that
is given as a tensor, such as `lr`, is read.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from partitioner.passes.solver.lossy import CODED_DTYPES, DELAYED, MASTER8, STATE8
from partitioner.runtime import private
from partitioner.runtime.kernels.updates import aligned
from partitioner.runtime.kernels.updates_cpu import PARAM_DTYPES
from partitioner.runtime.spec.coding import MIN_CODED_NUMEL, SPLIT, SPLIT_BLOCK, block_of
from partitioner.runtime.spec.updates import AdamStep, SgdStep, Update
from partitioner.trace.recorder import Recorder
from partitioner.trace.rows import RowRecorder
from partitioner.trace.tensors.tensor import Managed, is_whole, wrap

_ADAM_NUMBERS = ("lr", "beta1", "beta2", "eps", "weight_decay")
_SGD_NUMBERS = ("lr", "momentum", "dampening", "weight_decay")
_SHARED = {"params", "foreach", "fused", "grad_scale", "found_inf", "maximize"}
ADAM_KNOWS = frozenset({*_SHARED, *_ADAM_NUMBERS, "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "state_steps"})
ADAM_KNOWS |= {"amsgrad", "capturable", "decoupled_weight_decay"}
SGD_KNOWS = frozenset({*_SHARED, *_SGD_NUMBERS, "d_p_list", "momentum_buffer_list", "nesterov"})


def adam(gates: Any, original: Callable[..., None], *lists: Any, **options: Any) -> None:
    """Stands in for `torch.optim.adam.adam`."""
    with gates.lock:
        _record_adam(gates.recorder, original, *lists, **options)


def sgd(gates: Any, original: Callable[..., None], *lists: Any, **options: Any) -> None:
    """Stands in for `torch.optim.sgd.sgd`."""
    with gates.lock:
        _record_sgd(gates.recorder, original, *lists, **options)


def _flags(options: dict[str, Any], params: list[torch.Tensor]) -> tuple[bool, bool, bool]:
    """A step's `foreach`, `maximize` and `fused`."""
    fused, foreach = bool(options.get("fused")), options.get("foreach")
    if foreach is None:
        foreach = private.defaults_to_foreach(params)
    return bool(foreach), bool(options.get("maximize")), fused


def _unscaled(grads: list[torch.Tensor], options: dict[str, Any]) -> bool:
    """Do what a GradScaler leaves to a fused optimizer. False if the step is to be skipped."""
    found_inf, scale = options.pop("found_inf", None), options.pop("grad_scale", None)
    if found_inf is not None and float(found_inf):
        return False
    if scale is not None and grads:
        private.foreach("mul_")(grads, scale.double().reciprocal().float().to(grads[0].device))
    return True


def _record_adam(recorder: Recorder, original: Callable[..., None], *lists: Any, **options: Any) -> None:
    _warn_of_narrow(recorder, lists[0] if lists else [])
    # Eager refuses `capturable` on the CPU. A dry run may be for a GPU.
    refused = options.get("capturable") and not options.get("fused") and recorder.conduct.kernels_of == "cpu"
    if len(lists) != 6 or (refused and recorder.device.reported.type == "cpu"):
        return original(*lists, **options)
    params, grads, means, squares, largest, steps = lists
    if not _unscaled(grads, options):
        return
    ours: list[Any] = []
    rest: list[Any] = []
    with private.unrecorded():
        flags = _flags(options, params)
        for row in zip(params, grads, means, squares, largest or [None] * len(params), steps, strict=True):
            (ours if _supported(recorder, *row[:5]) else rest).append(row)
    numbers = *(float(options[name]) for name in _ADAM_NUMBERS), bool(options.get("decoupled_weight_decay"))
    counts = recorder.counts.advance([row[-1] for row in ours])
    with private.unrecorded():
        hypers = (AdamStep._make((*numbers, count, *flags)) for count in counts)
        updates = [Update._make((*row[:4], None, h, None, row[4])) for row, h in zip(ours, hypers, strict=True)]
        record_updates(recorder, updates)
    if rest:
        columns = [list(column) for column in zip(*rest, strict=True)]
        original(*columns[:4], columns[4] if largest else [], columns[5], **options)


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


def _record_sgd(recorder: Recorder, original: Callable[..., None], *lists: Any, **options: Any) -> None:
    if len(lists) != 3:
        return original(*lists, **options)
    params, grads, buffers = lists
    numbers = [float(options[name]) for name in _SGD_NUMBERS]
    with private.unrecorded():
        h = SgdStep._make((*numbers, bool(options["nesterov"]), *_flags(options, params)))
        rows = zip(params, grads, buffers if h.momentum else [None] * len(params), strict=True)
        supported = all(_supported(recorder, *row) for row in rows)
    # In this one case eager leaves its search direction in `.grad`, which an exact step must do too.
    writes_gradients = h.nesterov and h.foreach and not (h.weight_decay or h.maximize or h.fused)
    if not supported or (writes_gradients and not recorder.lossy.choices.allowed):
        return original(*lists, **options)
    if not _unscaled(grads, options):
        return
    updates = []
    for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
        if new := h.momentum and buffers[i] is None:
            buffers[i] = torch.zeros_like(grad)
        step = h._replace(dampening=0.0) if new else h
        updates.append(Update(param, grad, buffers[i] if h.momentum else None, None, None, step, None))
    with private.unrecorded():
        record_updates(recorder, updates)


def _supported(recorder: Recorder, param: torch.Tensor, *others: torch.Tensor | None) -> bool:
    if not isinstance(param, Managed) or param._cell.keeper is not recorder.keeper or param.dtype not in PARAM_DTYPES:
        return False
    like = param._layout[:2]
    return all([t is None or (isinstance(t, Managed) and t._layout[:2] == like) for t in others])


def record_updates(recorder: Recorder, updates: Sequence[Update]) -> None:
    lossy, optimizer = recorder.lossy, recorder.call.updating
    _warn_of_narrow(recorder, (update.param for update in updates if isinstance(update.h, AdamStep)))
    if optimizer is not None and not recorder.call.handed_over and lossy.delayed:
        # All of them go first, so that the next forward pass waits for no update.
        weights = (p for group in optimizer.param_groups for p in group["params"] if isinstance(p, Managed))
        lossy.hand_over(dict.fromkeys(p._cell for p in weights if p._cell.newer is not None))
    recorder.call.handed_over = True
    rows: dict[Any, RowRecorder] = {}
    written: list[torch.Tensor | None] = []
    try:
        for update in updates:
            recorded = _with_choices(recorder, update) if lossy.choices.allowed or lossy.delayed else update
            if (alike := rows.get(kind := type(update.h))) is None:
                alike = rows[kind] = RowRecorder(recorder)
            usual_way = functools.partial(recorder.record_own, update.target, *recorded)
            alike.record([item for item in recorded if item is not update.h], usual_way, [update.h])
            written += update.param, update.first, update.second, update.shown, update.third
    finally:
        torch.autograd.graph.increment_version([tensor for tensor in written if tensor is not None])
    recorder.keep_short()


def _may_split(update: Update) -> bool:
    param, moments = update.param, (update.first, update.second)
    blocks = {block_of(moment) for moment in moments if moment is not None and moment.dtype == torch.uint8}
    whole = update.shown is None and isinstance(param, Managed) and is_whole(param) and param.dtype == torch.float32
    return whole and param.is_contiguous() and aligned(*update.tensors) and blocks <= {SPLIT_BLOCK}


def _with_choices(recorder: Recorder, update: Update) -> Update:
    lossy, weight = recorder.lossy, update.weight
    if not isinstance(weight, Managed):
        return update
    cell, choices = weight._cell, lossy.choices
    if choices.allowed:
        count = int(update.h.step) if isinstance(update.h, AdamStep) else cell.updates + 1
        recorder.journal.save_attribute(cell, "updates")
        cell.updates = count
    moments = tuple(t for t in (update.first, update.second) if isinstance(t, Managed))
    codable = choices.allowed and moments and weight.numel() >= MIN_CODED_NUMEL and moments[0].dtype in CODED_DTYPES
    if codable and all(map(is_whole, moments)) and aligned(update.param, update.grad, update.third, *moments):
        lossy.moments[cell] = moments
        codings = [moment._cell.version.value.coding for moment in moments]
        if choices.has(weight, STATE8) and all(codings):
            rows = [wrap(moment._cell, coding.rows) for moment, coding in zip(moments, codings, strict=True) if coding]
            update = update._replace(**dict(zip(("first", "second"), rows, strict=False)))  # type: ignore[arg-type]
    if choices.has(weight, MASTER8) and _may_split(update):
        lossy.masters.add(cell)
        if (coding := cell.version.value.coding) is not None and coding.book is SPLIT:
            update = update._replace(param=wrap(cell, coding.rows))
    if choices.has(weight, DELAYED) and cell.updates > choices.delay_after and recorder.call.updating is not None:
        newer = lossy.delay(weight)
        return update._replace(param=newer) if update.shown is None else update._replace(shown=newer)
    if cell.newer is not None:
        lossy.drain()
    return update
