"""Record Adam and AdamW as one op per parameter.

Only the arithmetic at the bottom of `Adam.step` is replaced. Hooks, closures, the creation of state and
any override of `step` run as they always do, and an option that the kernel lacks is recorded op by op.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from partitioner.runtime import private
from partitioner.runtime.kernels.adam import AdamStep, adam
from partitioner.runtime.kernels.adam_cpu import PARAM_DTYPES
from partitioner.trace.recorder import Recorder
from partitioner.trace.tensor import Managed

_LACKING = ("amsgrad", "maximize", "capturable", "differentiable", "fused", "has_complex")
_NUMBERS = ("lr", "beta1", "beta2", "eps", "weight_decay")


def record_adam(recorder: Recorder, original: Callable[..., None], *lists: Any, **options: Any) -> None:
    """Stands in for `torch.optim.adam.adam`."""
    if len(lists) != 6 or any(map(options.get, _LACKING)) or any(torch.is_tensor(options[n]) for n in _NUMBERS):
        return original(*lists, **options)
    params, grads, means, squares, _, steps = lists
    with private.unrecorded():
        rows = list(zip(params, grads, means, squares, steps, strict=True))
        ours = [_supported(recorder, *row) for row in rows]
        counters = [row[-1] for row, supported in zip(rows, ours, strict=True) if supported]
        recorder.journal.save_scalars(counters)
        counts = iter([counter.add_(1).item() for counter in counters])
        foreach = private.defaults_to_foreach(params) if options.get("foreach") is None else options["foreach"]
        numbers = [float(options[name]) for name in _NUMBERS]
        decoupled = bool(options.get("decoupled_weight_decay"))
        for (*tensors, _), supported in zip(rows, ours, strict=True):
            if supported:
                recorder.record_own(adam, *tensors, None, AdamStep._make((*numbers, decoupled, next(counts), foreach)))
                torch.autograd.graph.increment_version([tensors[0], *tensors[2:]])
    rest = [list(column) for column in zip(*(r for r, done in zip(rows, ours, strict=True) if not done), strict=True)]
    if rest:
        original(*rest[:4], [], rest[4], **options)


def _supported(recorder: Recorder, *row: torch.Tensor) -> bool:
    param, *others, step = row
    return (
        type(param) is Managed
        and param._cell.keeper is recorder.keeper
        and param.dtype in PARAM_DTYPES
        and all(type(t) is Managed and t.dtype == param.dtype and t.shape == param.shape for t in others)
        and type(step) is torch.Tensor
        and step.is_cpu
        and recorder.ownership.lent_cell(step) is None
    )
