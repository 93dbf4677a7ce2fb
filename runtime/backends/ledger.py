"""What the back ends that compute on the CPU share: work runs as it is issued, and a ledger measures memory."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from partitioner.runtime import private
from partitioner.runtime.backends.device import Device
from partitioner.runtime.backends.streams import Streams
from partitioner.runtime.memory.buffers import DeviceBuffer, Memory
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.spec.tensor_layout import rounded


class _Entry(weakref.ref[torch.UntypedStorage]):
    """A storage in a ledger."""

    __slots__ = ("key", "nbytes")
    key: int
    nbytes: int


class Ledger:
    """The bytes of live storages. A storage leaves when it dies, not when a schedule says so."""

    def __init__(self) -> None:
        self.live: dict[int, _Entry] = {}  # by the storage's id
        self.nbytes = 0

    def add(self, storage: torch.UntypedStorage, nbytes: int | None = None) -> None:
        """`nbytes` is for one of which only a part counts."""
        key = id(storage)
        if key not in self.live:
            entry = self.live[key] = _Entry(storage, self._forget)
            entry.key, entry.nbytes = key, rounded(storage.nbytes() if nbytes is None else nbytes)
            self.nbytes += entry.nbytes

    def remove(self, storage: torch.UntypedStorage) -> None:
        if id(storage) in self.live:
            self._forget(self.live[id(storage)])

    def _forget(self, entry: Any) -> None:
        if self.live.pop(entry.key, None) is not None:
            self.nbytes -= entry.nbytes


class LedgerDevice(Device):
    """A device that computes on the CPU, and measures its memory with a `Ledger`."""

    reported = native = torch.device("cpu")

    def __init__(self, streams: Streams) -> None:
        super().__init__(streams)
        self.capacity = self.available_bytes()
        self.ledger = Ledger()
        self._plain = Ledger()  # the tensors of the ops that this call has run directly
        self._peak = 0

    def take(self, storage: torch.UntypedStorage, nbytes: int) -> DeviceBuffer:
        buffer = super().take(storage, nbytes)
        self.ledger.add(storage)
        self._check_capacity(storage)
        self.access(Queue.COMPUTE, (), (buffer,))
        return buffer

    def count(self, result: torch.Tensor) -> None:
        self.ledger.add(storage := result.untyped_storage())
        self._check_capacity(storage)
        self._measure()

    def count_plain(self, tensor: torch.Tensor) -> int:
        """As when it is lent, a small view of a large tensor counts for itself alone."""
        storage, plain = private.storage(tensor), self._plain
        if id(storage) in plain.live or id(storage) in self.ledger.live:
            return 0
        before = plain.nbytes
        plain.add(storage, min(tensor.nbytes, storage.nbytes()))
        self._measure()
        return plain.nbytes - before

    def end_call(self) -> None:
        super().end_call()
        self._plain = Ledger()

    def adopt(self, storage: torch.UntypedStorage, nbytes: int) -> DeviceBuffer:
        self._plain.remove(storage)
        self.ledger.add(storage)
        return super().adopt(storage, nbytes)

    def borrow(self, storage: torch.UntypedStorage, base: int) -> DeviceBuffer:
        self.ledger.remove(storage)  # if it was ours, it now counts as the user's
        self._plain.remove(storage)
        return super().borrow(storage, base)

    def outside_bytes(self) -> int:
        return self.lent.nbytes + self._plain.nbytes

    def peak_bytes(self) -> int:
        return self._peak

    def reset_peak(self) -> None:
        self._peak = 0

    def begin(self, budget: int) -> None:
        self.capacity = budget

    def generator(self) -> torch.Generator:
        return torch.default_generator

    def access(self, queue: Queue, reads: Sequence[Memory], writes: Sequence[Memory]) -> None:
        if writes:  # so a plain tensor counts from the first op that uses it, and not from when that was recorded
            self._measure()

    def _check_capacity(self, storage: torch.UntypedStorage) -> None:
        """Called when `storage` has just joined the ledger."""

    def _measure(self) -> int:
        used = self.ledger.nbytes + self.outside_bytes()
        if used > self._peak:
            self._peak = used
        return used
