"""Queues, and the events that order work between them."""

from __future__ import annotations

import enum
import itertools
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any


class Queue(enum.IntEnum):
    """Work on one queue runs in order. Only events order work on different queues."""

    COMPUTE = 0
    COPY_IN = 1
    COPY_OUT = 2
    CPU = 3
    DISK_IN = 4
    DISK_OUT = 5


@dataclass(frozen=True, slots=True, eq=False)
class Event:
    """The end of all the work that was on `queue` when the event was recorded."""

    queue: Queue
    native: Any
    future: Future[None] | None = None  # only for the queues that are threads: the CPU's and the disk's
    tiles: tuple[tuple[float, Future[None]], ...] = ()  # (share of the buffer written, when)
    serial: int = field(default_factory=itertools.count().__next__)  # a later event of its queue has a larger one
