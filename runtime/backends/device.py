"""The interface between a schedule and a back end."""

from __future__ import annotations

import abc
import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from partitioner.runtime import private
from partitioner.runtime.backends.allocator import Allocator
from partitioner.runtime.backends.streams import Streams
from partitioner.runtime.constants import CACHE_SHARE, MIN_CACHE_BYTES
from partitioner.runtime.disk.lanes import Disk
from partitioner.runtime.distributed.network import Network
from partitioner.runtime.memory.buffers import DeviceBuffer, HostBuffer, Memory, Slot, Tally
from partitioner.runtime.memory.experts import BusyExperts
from partitioner.runtime.memory.pool import HostPool
from partitioner.runtime.spec.mesh import Mesh
from partitioner.runtime.spec.ops import OwnOp
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.spec.schemas import OpOverload
from partitioner.runtime.spec.tensor_layout import TensorLayout


class Limits(NamedTuple):
    """A step's budgets in bytes, and the folder for what exceeds them."""

    budget: int
    host_budget: int
    spill_dir: Path | None


class Device(abc.ABC):
    """A device's memory with the host's and the disk's behind it, the budgets for them, and a way to run a kernel.

    Its `streams` order work, and its `allocator` deals with a cache and with fragmentation.
    """

    name: str
    reported: torch.device  # what the user's tensors say
    native: torch.device  # where kernels really run
    limits: Limits  # the latest
    runs_ahead = True  # Python goes on while kernels run, or this stands in for a device where it does
    shares_host = False  # its memory is the host's, so there is one budget, with the disk behind it
    updates_in_one_pass = True

    def __init__(self, streams: Streams) -> None:
        self.streams, self.allocator = streams, Allocator()
        self.pool = HostPool(streams)
        self.host_room = self.pool.limit  # what the pool may hold
        self.disk = Disk(streams)
        self.held: weakref.WeakKeyDictionary[Slot, None] = weakref.WeakKeyDictionary()  # least recently used first
        self.experts = BusyExperts()  # its memory counts as `own`
        self.own = Tally()  # memory that a schedule may move or free
        self.lent = Tally()  # the user's plain tensors, while a call uses them
        self.copies: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # of whole values, made for the user
        self.bytes_to_device = 0
        self.bytes_to_host = 0
        self.runs = 0
        self.excess_cache_bytes = 0  # what a large step's plans take beyond `cache_bytes`
        self.network: Network | None = None  # once a step with a layout has run

    # Memory

    def allocate(self, nbytes: int, where: torch.device | None = None) -> DeviceBuffer:
        tensor = torch.empty(nbytes, dtype=torch.uint8, device=where or self.native)
        return self.take(tensor.untyped_storage(), nbytes)

    def take(self, storage: torch.UntypedStorage, nbytes: int) -> DeviceBuffer:
        """Own a storage that the compute queue has just written."""
        return DeviceBuffer(storage, nbytes, self.own)

    def count(self, result: torch.Tensor) -> None:  # noqa: B027
        """Learn of a kernel's result that gets no buffer, for a back end that measures memory by itself."""

    def count_plain(self, tensor: torch.Tensor) -> int:
        """The same for an operand or a result of an op that runs directly. Returns what `outside_bytes` has gained."""
        return 0

    def running_directly(self, nbytes: int) -> contextlib.AbstractContextManager[None]:
        """For ops that run with no schedule, and whose plain tensors take up to `nbytes`."""
        return self.allocator.limited()

    def adopt(self, storage: torch.UntypedStorage, nbytes: int) -> DeviceBuffer:
        """Own a storage that was on the device already, whatever the budget."""
        return DeviceBuffer(storage, nbytes, self.own)

    def borrow(self, storage: torch.UntypedStorage, base: int) -> DeviceBuffer:
        """Use a storage that stays the user's."""
        return DeviceBuffer(storage, 0, self.lent, base)

    def export(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """A storage that the user can treat as any other, in exchange for one of ours."""
        return storage

    def note(self, slot: Slot) -> None:
        """Learn that a value was just used, and takes memory on the device or the host."""
        self.held.pop(slot, None)
        self.held[slot] = None

    def takes_staged(self, nbytes: int) -> bool:
        """Whether a value from the user's RAM should go straight to the fast tier."""
        return self.shares_host and (
            not nbytes or self.own.nbytes + self.outside_bytes() + nbytes <= self.limits.budget // 2
        )

    def has_ram_for(self, nbytes: int) -> bool:
        """Whether copies of so many bytes, such as a saver or a loader makes, fit the budget for RAM beside ours."""
        if self.disk.in_use():
            return False
        nbytes += sum(storage.nbytes() for storage in self.copies)
        if self.shares_host:
            budget = self.limits.budget
            return self.own.nbytes + self.outside_bytes() + self.reserve_bytes(budget) + nbytes <= budget
        return self.pool.held_bytes + nbytes <= self.host_room

    def impose(self, limits: Limits) -> None:
        self.limits = limits
        self.begin(limits.budget)
        self.limit_host(limits.host_budget, limits.spill_dir)

    def limit_host(self, host_budget: int, spill_dir: Path | None) -> None:
        room = host_budget - self.disk.configure(spill_dir, host_budget)
        if host_budget >= CACHE_SHARE * MIN_CACHE_BYTES and not self.shares_host:  # a smaller one bounds tensors only
            room = max(room // 2, room - host_budget // CACHE_SHARE - self.excess_cache_bytes)
        self.host_room = 0 if self.shares_host else room
        self.pool.limit = room

    def cache_bytes(self) -> int:
        return max(
            MIN_CACHE_BYTES, (self.limits.budget if self.shares_host else self.limits.host_budget) // CACHE_SHARE
        )

    def host_peak_bytes(self) -> int:
        return self.pool.most_held + self.disk.ram_bytes if self.host_room else 0

    def settle(self) -> None:  # noqa: B027
        """A schedule has ended."""

    def end_call(self) -> None:
        """All of a call's work has been issued."""
        self.streams.end_call()

    def trim(self) -> None:
        """Give back to the system what no value uses."""
        self.experts.limit_to(0)
        self.pool.trim()
        self.disk.trim()

    def native_tensor(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The real tensor behind one of the user's, or None for a subclass that computes in its own way."""
        return None if private.dispatches(type(tensor)) else tensor

    def user_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """The reverse of `native_tensor`."""
        return tensor

    def network_for(self, mesh: Mesh) -> Network:
        if self.network is None or self.network.mesh != mesh:
            if self.network is not None:
                self.network.close()
            self.network = Network(mesh, self.native, self.lent)
        return self.network

    @abc.abstractmethod
    def total_bytes(self) -> int: ...

    @abc.abstractmethod
    def available_bytes(self) -> int:
        """The default budget."""

    @abc.abstractmethod
    def outside_bytes(self) -> int:
        """Device memory that counts towards the budget, and that no schedule can move."""

    @abc.abstractmethod
    def peak_bytes(self) -> int:
        """The measured peak since `reset_peak`. It owes nothing to any plan."""

    def reserved_peak_bytes(self) -> int:
        """The same, with what an allocator had taken from the device and not handed out."""
        return self.peak_bytes()

    @abc.abstractmethod
    def reset_peak(self) -> None: ...

    @abc.abstractmethod
    def begin(self, budget: int) -> None:
        """Prepare to run under a budget."""

    def caveats(self, budget: int) -> list[str]:
        """What the user should know of a budget on this device."""
        return []

    def reserve_bytes(self, budget: int) -> int:
        """Room to leave, where possible, for what a plan cannot foresee."""
        return 0

    def others_bytes(self) -> int:
        """The part of `outside_bytes` that is allocated."""
        return self.outside_bytes() - self.allocator.holes_bytes()

    def floor_bytes(self) -> int:
        """`outside_bytes`, and memory held in place that plans can use but a smaller budget would not free."""
        return self.outside_bytes() + self.allocator.stranded_bytes()

    # Work

    @abc.abstractmethod
    def generator(self) -> torch.Generator: ...

    def access(self, queue: Queue, reads: Sequence[Memory], writes: Sequence[Memory]) -> None:  # noqa: B027
        """Declare work that is about to be queued, for a back end that checks ordering."""

    def kernel(self, target: Any, results: Sequence[TensorLayout | None], nbytes: int) -> Callable[..., Any]:
        """What to call for an op that is expected to return `results`, of `nbytes` in all."""
        if isinstance(target, OwnOp):
            return target.__wrapped__
        function: Callable[..., Any] = target.op if type(target) is OpOverload else target
        foreign = isinstance(target, OpOverload) and target.namespace != "aten"
        return functools.partial(private.with_modes_of_its_own, function) if foreign else function

    # Host memory, from the calling thread

    def idle_host_buffer(self, nbytes: int) -> HostBuffer:
        """A host buffer that the calling thread may write."""
        buffer = self.pool.allocate(nbytes)
        for work in buffer.work(writing=True):
            if not self.streams.is_done(work.event):
                self.streams.synchronize(work.event)
        buffer.read, buffer.accesses = {}, None
        return buffer

    def settled(self, buffer: HostBuffer) -> HostBuffer:
        """The buffer, once the calling thread may read it."""
        if buffer.written is not None:
            self.streams.synchronize(buffer.written.event)
        return buffer
