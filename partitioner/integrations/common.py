"""What every trainer needs: its steps compiled, on the one device that the budget is for."""

from __future__ import annotations

import functools
from typing import Any

import torch

from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.steps import Runner


def compile_method(target: Any, name: str, runner: Runner, keep_open: bool = False) -> None:
    method = getattr(target, name)

    @functools.wraps(method)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return runner.run(method, args, kwargs, keep_open)

    setattr(target, name, compiled)


def check_device(runner: Runner, device: torch.device, processes: int, fix: str) -> None:
    if processes > 1:
        raise UnsupportedError(f"the trainer is set up for {processes} devices, and the step for one. {fix}")
    if runner.options.device is None and device.type != "cuda":
        raise UnsupportedError(f'the trainer runs on {device}. Use a GPU, or pass device="virtual" to try a budget.')
    reported = runner.find_device(torch.empty(0, device=device)).device.reported
    if reported.type != device.type or (reported.index or 0) != (device.index or 0):
        raise UnsupportedError(f"the trainer runs on {device}, and device={runner.options.device!r} means {reported}.")
