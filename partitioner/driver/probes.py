"""A probe is a parameter of two elements that stands for a table's rows, among a model's and an optimizer's."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

MARK = "partitioner_probe"
FIRST_RATE = "probe_lr"  # in a group that holds a probe: the learning rate that it was made with
ON_SKIP: list[Callable[[], None]] = []  # called when a loss scaler has skipped a step
_STEPS = threading.local()


def note_step() -> None:
    """Of an optimizer, or of a table."""
    _STEPS.taken = True


def scaler_step(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    """The gate of `GradScaler.step`."""
    _STEPS.taken = False
    result = original(scaler, *args, **kwargs)
    for listener in () if _STEPS.taken else ON_SKIP:
        listener()
    return result


def add_group(original: Any, optimizer: torch.optim.Optimizer, param_group: Any) -> Any:
    """The gate of `Optimizer.add_param_group`."""
    result = original(optimizer, param_group)
    if "lr" in param_group and any(hasattr(param, MARK) for param in param_group["params"]):
        param_group[FIRST_RATE] = float(param_group["lr"] or 0)
    return result


def with_probes(optimizer: torch.optim.Optimizer, saved: Any) -> Any:
    """An optimizer's state dict, with a place for each probe. One from before tables had probes lacks those."""
    groups = saved.get("param_groups") if isinstance(saved, Mapping) else None
    if not isinstance(groups, list) or len(groups) != len(optimizer.param_groups):
        return saved
    filled = []
    for group, own in zip(groups, optimizer.param_groups, strict=True):
        probes = [hasattr(param, MARK) for param in own["params"]]
        if any(probes) and len(group["params"]) == probes.count(False):
            numbers = iter(group["params"])
            group = {key: item for key, item in group.items() if key != "param_names"}
            group[FIRST_RATE] = own.get(FIRST_RATE)
            group["params"] = [object() if probe else next(numbers) for probe in probes]
        filled.append(group)
    return {**saved, "param_groups": filled} if any(a is not b for a, b in zip(filled, groups, strict=True)) else saved
