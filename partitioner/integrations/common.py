"""What every trainer needs: its steps compiled, on the one device that the budget is for."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from partitioner.driver.weights.savers import loading_within_budget
from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.steps import Runner


def compile_method(target: Any, name: str, runner: Runner, keep_open: bool = False) -> None:
    method = getattr(target, name)

    @functools.wraps(method)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return runner.run(method, args, kwargs, keep_open)

    setattr(target, name, compiled)


class Figures:
    """What a trainer's logs are told of its steps."""

    def __init__(self, runner: Runner) -> None:
        self._stats, self._plans = runner.stats, runner.stats.plans_built

    def since_the_last(self) -> dict[str, int]:
        stats = self._stats
        before, self._plans = self._plans, stats.plans_built
        return {
            "partitioner/peak_bytes": stats.reserved_peak_bytes,
            "partitioner/bytes_to_device": stats.bytes_to_device,
            "partitioner/bytes_to_host": stats.bytes_to_host,
            "partitioner/new_plans": stats.plans_built - (before if before <= stats.plans_built else 0),
        }


def loading(runner: Runner, folder: Any) -> contextlib.AbstractContextManager[None]:
    """For a trainer that is about to read a checkpoint's folder."""
    pickles = (path for path in (Path(folder).glob("*") if folder else ()) if path.suffix in (".pt", ".bin"))
    return loading_within_budget(runner.find_device(()).device, sum(path.stat().st_size for path in pickles))


@contextlib.contextmanager
def setting(target: Any, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        vars(target).update(before)


def saving(runner: Runner, tensors: Callable[[], Any], writes: Callable[[], bool]) -> Callable[..., Any]:
    """A gate for a method that every process of a layout calls, and in which only one that `writes` reads `tensors`."""

    def gate(original: Any, *args: Any, **kwargs: Any) -> Any:
        with runner.find_device(()).real_values.gathered(private.tree_tensors(tensors()), keep=writes()):
            return original(*args, **kwargs)

    return gate


def check_device(runner: Runner, device: torch.device, processes: int, fix: str) -> None:
    if processes > 1:
        raise UnsupportedError(f"the trainer is set up for {processes} devices, and the step for one. {fix}")
    if device.type not in ("cuda", "cpu"):
        raise UnsupportedError(f"the trainer runs on {device}, and partitioner plans for CUDA or the CPU.")
    reported = runner.use_device(device).device.reported
    if reported.type != device.type or (reported.index or 0) != (device.index or 0):
        raise UnsupportedError(f"the trainer runs on {device}, and device={runner.options.device!r} means {reported}.")
