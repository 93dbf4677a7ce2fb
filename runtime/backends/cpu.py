"""The back end for a machine without a GPU: RAM is the fast tier, and the disk is the only other one.

`malloc` keeps what is freed, and filling pages that it maps afresh is slower than most kernels. So large
values live in an arena of our own. Kernels write their results straight into it where they can.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from partitioner.runtime import system
from partitioner.runtime.backends.ledger import LedgerDevice
from partitioner.runtime.backends.streams import Streams
from partitioner.runtime.constants import (
    CACHE_SHARE,
    COMPILER_BYTES,
    HEAP_SLACK_BYTES,
    HEAP_SLACK_SHARE,
    MIN_CACHE_BYTES,
    MIN_MAPPED_BYTES,
    RESERVE_BYTES,
    RESERVE_SHARE,
)
from partitioner.runtime.kernels import convolutions
from partitioner.runtime.kernels.fusion import in_use
from partitioner.runtime.kernels.updates import together
from partitioner.runtime.memory.arena import Arena
from partitioner.runtime.memory.buffers import Buffer, DeviceBuffer
from partitioner.runtime.spec import schemas
from partitioner.runtime.spec.ops import adam, expert_products, fused, sgd
from partitioner.runtime.spec.tensor_layout import TensorLayout

MAX_REGION_BYTES, REGION_SHARE = 1 << 30, 2  # of the budget, that the arena maps at a time
_COPY_BYTES = 4 << 20
_WRITE_IN_PLACE = (
    "mm", "addmm", "bmm", "cat", "nll_loss_backward", "_softmax", "_log_softmax", "upsample_", "avg_pool",
    "max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward",
)  # fmt: skip
aten: Any = torch.ops.aten


def _pad_slice(out: torch.Tensor, grad: torch.Tensor, sizes: Sequence[int], *where: int) -> torch.Tensor:
    aten.slice(out.zero_(), *where).copy_(grad)
    return out


Into = Callable[..., Any]  # takes the result's memory, and then the op's arguments
_BY_HAND: dict[Any, Into] = {
    aten.empty_strided.default: lambda out, *_, **__: out,
    aten.empty.memory_format: lambda out, *_, **__: out,
    aten.zeros_like.default: lambda out, *_, **__: out.zero_(),
    aten.mul.Scalar: lambda out, source, number: torch.mul(source, number, out=out),
    aten.div.Scalar: lambda out, source, number: torch.div(source, number, out=out),
    aten.slice_backward.default: _pad_slice,
    expert_products: lambda out, *args: expert_products(*args, out=out),
    aten.clone.default: lambda out, source, **_: out.copy_(source),
    aten._to_copy.default: lambda out, source, **_: out.copy_(source),
}


@functools.cache
def _writer(target: Any) -> Into | None:
    """A form of an op that writes into given memory, where that is the same kernel."""
    if target in _BY_HAND:
        return _BY_HAND[target]
    if not isinstance(target, schemas.OpOverload) or target.namespace != "aten":
        return None
    if torch.Tag.pointwise not in target.tags and not target.__name__.startswith(_WRITE_IN_PLACE):
        return None
    wanted = [(a.name, str(a.type)) for a in schemas.schema(target).arguments]
    for overload in (getattr(target.overloadpacket, name) for name in target.overloadpacket.overloads()):
        *given, last = schemas.schema(overload).arguments or [None]
        same = last is not None and last.is_out and [(a.name, str(a.type)) for a in given] == wanted
        if same and last is not None and torch.Tag.generated not in overload.tags:  # a generated one copies
            return functools.partial(_call_with_out, overload, last.name)
    return None


def _call_with_out(overload: Any, name: str, out: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    overload(*args, **kwargs, **{name: out})
    return out


class CpuDevice(LedgerDevice):
    """The CPU as a device, whose budget is the process's growth in RAM."""

    name = "cpu"
    runs_ahead = updates_in_one_pass = False
    shares_host = True

    def __init__(self) -> None:
        super().__init__(Streams())
        self._arena = Arena()
        self._most = 0  # that the ledger has held
        self._other_bytes = 0  # the rest of the process, when the heap was last trimmed

    def total_bytes(self) -> int:
        return system.system_bytes()[0]

    def available_bytes(self) -> int:
        return max(1, system.share_bytes() + self.own.nbytes)

    def reserve_bytes(self, budget: int) -> int:
        return min(self._wanted_reserve(budget), int(budget * RESERVE_SHARE))

    def _wanted_reserve(self, budget: int) -> int:
        caches = max(0, budget // CACHE_SHARE - MIN_CACHE_BYTES) + self.excess_cache_bytes
        return RESERVE_BYTES + COMPILER_BYTES * in_use() + caches

    def caveats(self, budget: int) -> list[str]:
        if self.reserve_bytes(budget) == self._wanted_reserve(budget):
            return []
        return ["a budget this small bounds the tensors only. Plans, and kernels' code and scratch, may take more RAM."]

    def allocate(self, nbytes: int, where: torch.device | None = None) -> DeviceBuffer:
        return super().allocate(nbytes) if nbytes < MIN_MAPPED_BYTES else self.take(self._mapped(nbytes), nbytes)

    def kernel(self, target: Any, results: Sequence[TensorLayout | None], nbytes: int) -> Callable[..., Any]:
        plain = super().kernel(target, results, nbytes)
        if target is fused:
            return functools.partial(plain, empty=self._empty)
        if target is adam or target is sgd:
            return lambda *row, **kwargs: together([row], **kwargs, empty=self._temporary)
        if nbytes < MIN_MAPPED_BYTES:
            return plain
        writer, first = _writer(target), results[0]
        if writer and first and len(results) == 1 and first.dense and not any(first[3:]):
            return lambda *args, **kwargs: writer(Buffer(self._mapped(nbytes), nbytes).view(first), *args, **kwargs)
        in_slices = target is convolutions.FORWARD or target is convolutions.BACKWARD

        def large(*args: Any, **kwargs: Any) -> Any:
            if in_slices and (made := convolutions.in_slices(target, args, results, self._empty)) is not None:
                return made[0] if target is convolutions.FORWARD else made
            self._make_way(nbytes)
            return plain(*args, **kwargs)

        return large

    def _temporary(self, like: torch.Tensor) -> torch.Tensor:
        layout = TensorLayout.of(torch.empty_like(like, device="meta"))
        return self.allocate(layout.end_bytes).view(layout)

    def _empty(self, layout: TensorLayout) -> torch.Tensor:
        if layout.end_bytes < MIN_MAPPED_BYTES:
            return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype)
        return Buffer(self._mapped(layout.end_bytes), layout.end_bytes).view(layout)

    def export(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        if storage not in self._arena:
            return storage
        self._make_way(_COPY_BYTES)
        source = Buffer(storage, storage.nbytes()).raw()
        plain = torch.empty_like(source)
        for start in range(0, len(source), _COPY_BYTES):
            part = source[start : start + _COPY_BYTES]
            plain[start : start + _COPY_BYTES] = part
            system.advise(part.data_ptr(), len(part), system.MADV_DONTNEED)
        return plain.untyped_storage()

    def trim(self) -> None:
        super().trim()
        self._arena.release(self._arena.idle_bytes())
        system.trim_heap()

    def running_directly(self, nbytes: int) -> contextlib.AbstractContextManager[None]:
        """Their results come from `malloc`, so the arena gives way."""
        room = self.capacity - self.reserve_bytes(self.capacity) - nbytes
        self._arena.release(self.ledger.nbytes + self._arena.idle_bytes() - room)
        return super().running_directly(nbytes)

    def settle(self) -> None:
        self._make_way(0)

    def _mapped(self, nbytes: int) -> torch.UntypedStorage:
        storage = self._arena.reuse(nbytes)
        if storage is None:
            self._make_way(nbytes)
            storage = self._arena.grow(nbytes, min(MAX_REGION_BYTES, self.capacity // REGION_SHARE))
        return storage

    def _rest(self, own_bytes: int) -> int:
        """The process's size beyond `own_bytes`, once the fetches that are under way have filled their pages."""
        return self._arena.unfilled_bytes() + system.resident_bytes() - own_bytes

    def _make_way(self, nbytes: int) -> None:
        """Give back memory that nothing uses, so that the process can grow by `nbytes`.

        The arena's goes first: in huge pages it fills again much faster than the heap does.
        """
        used, idle = self.ledger.nbytes, self._arena.idle_bytes()
        self._most = max(self._most, used + nbytes)
        room = self.capacity - self.reserve_bytes(self.capacity) - self.outside_bytes() - nbytes
        other = self._rest(used + idle)
        kept = other - self._other_bytes  # by `malloc`, as far as we can tell
        slack = min(HEAP_SLACK_BYTES, max(self.capacity, 2 * RESERVE_BYTES) // HEAP_SLACK_SHARE)
        if kept > slack + max(0, room - used):
            system.trim_heap()
            self._arena.sweep()
            self._other_bytes, kept = self._rest(used + idle), 0
        elif kept < 0:
            self._other_bytes = other
        room = min(room - max(0, kept - slack), self._most * 5 // 4 - nbytes)
        self._arena.release(used + idle - room)
