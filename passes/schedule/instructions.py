"""The instructions of a schedule."""

from __future__ import annotations

import enum
from typing import NamedTuple

from partitioner.passes.ir.program import Step
from partitioner.runtime.spec.queues import Queue


class Action(enum.Enum):
    """Each is named after the method of `Transfers` that does it."""

    ALLOCATE = "allocate"
    FREE = "free"
    FETCH = "fetch"  # host to device
    OFFLOAD = "offload"
    READ = "read"  # disk to device
    WRITE = "write"
    LOAD = "load"  # disk to host
    SPILL = "spill"
    RESERVE_HOST = "reserve_host"
    RESERVE_DISK = "reserve_disk"
    FREE_HOST = "free_host"
    EVICT = "evict"  # free the host's copy once the disk has one
    FREE_DISK = "free_disk"
    DROP_COPY = "drop_copy"


class Tier(enum.IntEnum):
    """A kind of memory, from the fastest to the slowest."""

    DEVICE = 0
    HOST = 1
    DISK = 2


# Each transfer's queue, source and target.
ROUTES = {
    Action.FETCH: (Queue.COPY_IN, Tier.HOST, Tier.DEVICE),
    Action.OFFLOAD: (Queue.COPY_OUT, Tier.DEVICE, Tier.HOST),
    Action.READ: (Queue.DISK_IN, Tier.DISK, Tier.DEVICE),
    Action.WRITE: (Queue.DISK_OUT, Tier.DEVICE, Tier.DISK),
    Action.LOAD: (Queue.DISK_IN, Tier.DISK, Tier.HOST),
    Action.SPILL: (Queue.DISK_OUT, Tier.HOST, Tier.DISK),
}


class Move(NamedTuple):
    """An instruction that allocates, transfers or frees one value."""

    action: Action
    value: int


class RecordEvent(NamedTuple):
    """An instruction that marks the point which a queue has reached."""

    queue: Queue
    event: int


class Wait(NamedTuple):
    """An instruction that holds a queue until another's event."""

    queue: Queue
    event: int


class Finish(NamedTuple):
    """The last instruction, which hands every buffer back to the compute queue."""

    kept: tuple[int, ...]  # what stays on the device, and a copy queue has touched


Work = Step | Move | Finish
Instruction = Work | RecordEvent | Wait
