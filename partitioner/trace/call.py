"""Where the call in progress stands."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from partitioner.runtime.spec.errors import BudgetError
from partitioner.trace.regions import CheckpointRegion
from partitioner.trace.tensors.storage import Cell


def _nothing() -> None:
    pass


@dataclass(slots=True)
class CallState:
    """Everything that lasts for one compiled call. A new one is made when the call ends, so nothing is reset by hand.

    Between calls it has no `thread`, and it lasts for one op.
    """

    thread: int | None = None  # the one that made the call
    cells: list[weakref.ref[Cell]] = field(default_factory=list)  # that the call has made
    copied_bytes: int = 0  # of CPU tensors that were copied as they were recorded, and still wait on the tape
    regions: list[CheckpointRegion] = field(default_factory=list)  # the checkpointed functions that are running
    refusal: BudgetError | None = None  # it has dropped ops that eager would have run, so the call must fail
    replayed: int = 0  # ops
    reshaping_inside: bool = False  # a call that replay is watching changes the shape of a tensor of its own
    running: bool = False  # a schedule is
    direct: int = 0  # the calls that were run as they were made
    end_direct: Callable[[], None] = _nothing  # stops that, before the tape runs

    optimizers: dict[int, torch.optim.Optimizer] = field(default_factory=dict)  # that have stepped, by their ids
    updating: torch.optim.Optimizer | None = None  # the one whose step is running
    handed_over: bool = False  # its delayed weights have had their last update
    stepped: bool = False  # an optimizer has, since the last forward pass began
    torn: bool = False  # an update has begun, and the next forward pass has not
