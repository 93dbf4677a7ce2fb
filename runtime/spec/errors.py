"""The errors users see, and how sizes are written in them."""

from __future__ import annotations

import logging
from typing import Any

import torch

_LOG = logging.getLogger(__name__)


# Accelerate's and Lightning's batch-size finders look for these words, and not at the error's class.
AS_OUT_OF_MEMORY = " A batch-size finder will take this for CUDA running out of memory."


class BudgetError(torch.OutOfMemoryError):
    """No plan fits the budget. `minimum_bytes` is a budget that fits the ops seen so far."""

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message.removesuffix(AS_OUT_OF_MEMORY) + AS_OUT_OF_MEMORY)
        self.minimum_bytes = minimum_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.minimum_bytes)


class UnsupportedError(RuntimeError):
    """The step does something that cannot be run with eager PyTorch's results."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        _LOG.info("refused: %s", message)  # here, because a library may catch the error and go on


class PeerError(RuntimeError):
    """Another process of the job has ended, has not answered in time, or does not do what this one does."""


class DeviceFault(RuntimeError):
    """A schedule broke a rule of the device. This is a bug in partitioner, not in the step."""


def unknown_version(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"partitioner cannot record steps under PyTorch {torch.__version__}, where {what}. "
        "Install PyTorch 2.11, 2.13 or 2.14, or a newer partitioner."
    )


def format_bytes(nbytes: float) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes:.0f} B"


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"
