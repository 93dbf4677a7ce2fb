"""Queues, and the events that order work between them."""

from __future__ import annotations

import enum
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any


class Queue(enum.IntEnum):
    """Work on one queue runs in order. Only events order work on different queues."""

    COMPUTE = 0
    COPY_IN = 1
    COPY_OUT = 2
    CPU = 3


@dataclass(frozen=True, slots=True, eq=False)
class Event:
    """The end of all the work that was on `queue` when the event was recorded."""

    queue: Queue
    native: Any
    future: Future[None] | None = None  # CPU work only
    tiles: tuple[tuple[float, Future[None]], ...] = ()  # (share of the buffer written, when)
