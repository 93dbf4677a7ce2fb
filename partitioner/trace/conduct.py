"""What the tracer does at the points where a dry run must do something else."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from partitioner.trace.tensors.ownership import Ownership
from partitioner.trace.tensors.storage import Cell


class Conduct:
    """The conduct of a real call. A dry run puts a subclass in its place."""

    undone = False  # whether all that is recorded will be taken back

    def __init__(self, ownership: Ownership, kernels_of: str) -> None:
        self._ownership = ownership
        self.kernels_of = kernels_of  # the kind of device whose kernels would run

    def before_module(self, module: torch.nn.Module) -> None:
        """A module is about to be called."""

    def on_sight(self, item: torch.nn.Module | torch.Tensor) -> None:
        """The step has reached a model, or a weight, for the first time."""

    def on_plain_read(self, cell: Cell, tensor: torch.Tensor, line: str) -> None:
        """An op that reads one of the user's plain tensors has been recorded."""
        self._ownership.fingerprints.on_read(cell, tensor, line)

    def on_plain_write(self, cell: Cell, tensor: torch.Tensor) -> None:
        self._ownership.watch.on_write(cell, tensor)

    def at_once(self, work: Callable[..., Any], *args: Any) -> Any:
        """The result of work that cannot wait on the tape, or NotImplemented if it was left undone."""
        return work(*args)

    def ask_others(self, ask: Callable[[object], list[object]], item: object, count: int) -> list[object]:
        """What each of `count` processes has in place of this one's `item`."""
        return ask(item)
