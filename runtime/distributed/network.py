"""This process's links to the others of its job: process groups, and the sends that are still on their way."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import functools
import math
import os
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from partitioner.runtime.memory.buffers import DeviceBuffer, Tally
from partitioner.runtime.spec.errors import PeerError
from partitioner.runtime.spec.mesh import AXES, DIGITS, Channel, Mesh

TIMEOUT_SECONDS = 1800
# A pipeline has two channels. A GPU runs one channel's messages in order, and stages order their passes differently.
_AXIS_OF = {axis: axis for axis in DIGITS} | {"forward": "pipeline"}
# These carry small Python objects, on gloo whatever the device.
_COMPANIES = {"model": ("pipeline", "tensor"), "replicas": ("data", "shard"), "experts": ("expert",), "all": AXES}
_ABANDONED: list[object] = []
Wait = Callable[[], None]


def timeout() -> datetime.timedelta:
    text = os.environ.get("PARTITIONER_TIMEOUT", "").strip()
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text or TIMEOUT_SECONDS)) < math.inf:
            return datetime.timedelta(seconds=seconds)
    raise ValueError(f"PARTITIONER_TIMEOUT={text[:60]!r} is not a number of seconds, such as 600.")


@contextlib.contextmanager
def talking(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, PeerError | torch.OutOfMemoryError):
            raise
        raise PeerError(
            f"another process has ended, or did not join in {what} within {timeout().total_seconds():g} seconds "
            "(PARTITIONER_TIMEOUT). Every process must make the same calls, and read the same tensors in the same "
            "places. If one has died, restart the job from its last checkpoint."
        ) from error


def place_in_job() -> tuple[int, int]:
    """This process's rank, and how many there are. It need not have joined them yet."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def join_job(servers: int = 0) -> None:
    """The default group leaves out the job's last processes, which are `servers`."""
    if not dist.is_initialized():
        with talking("the job"):
            store, rank, world = _meeting_with_servers() if servers else _meeting()
            dist.init_process_group("gloo", store=store, rank=rank, world_size=world - servers, timeout=timeout())


def rows_group(servers: int) -> Any:
    """Every process, servers too, for the tables' own use."""
    with talking("setting up a table"):
        if not servers:
            join_job()
            return dist.new_group(timeout=timeout(), backend="gloo")
        store, rank, world = _meeting_with_servers()
        if rank < world - servers:
            join_job(servers)
        return dist.ProcessGroupGloo(dist.PrefixStore("rows", store), rank, world, timeout())  # type: ignore[attr-defined]


def _meeting() -> tuple[Any, int, int]:
    store, rank, world = next(rendezvous("env://", timeout=timeout()))
    return dist.PrefixStore(f"attempt {_attempt(store, rank, world)}", store), rank, world  # type: ignore[attr-defined]


@functools.cache
def _meeting_with_servers() -> tuple[Any, int, int]:
    if dist.is_initialized():
        raise ValueError("with servers, the job must be joined by partitioner. Leave out init_process_group.")
    return _meeting()


def _attempt(store: Any, rank: int, world: int) -> int:
    """A number that no earlier start of the job had.

    Torchrun's store outlives a restart, and still has the addresses of the processes that died. Its own count of
    restarts may differ between machines.
    """
    if rank:
        attempt = int(store.get(f"answer {rank} {store.add(f'asked {rank}', 1)}"))
        store.set(f"heard {rank} {attempt}", "")
        return attempt
    attempt, deadline = int(store.add("attempts", 1)), time.monotonic() + timeout().total_seconds()
    for other in range(1, world):
        while not store.check([f"heard {other} {attempt}"]):
            if time.monotonic() > deadline:
                raise RuntimeError(f"process {other} has not started")
            store.set(f"answer {other} {store.add(f'asked {other}', 0)}", str(attempt))
            time.sleep(0.005)
    return attempt


class Network:
    """The collectives and messages of one process under one layout, with a count of the bytes that it sends."""

    def __init__(self, mesh: Mesh, device: torch.device, tally: Tally) -> None:
        """`tally` is charged for each message until it has left."""
        self.mesh, self.device, self._tally = mesh, device, tally
        self.bytes_sent = 0
        self.batch: Hashable = None  # what sends are filed under
        self._outbox: dict[Hashable, list[tuple[Wait, DeviceBuffer]]] = {}
        join_job()
        backend = "nccl" if device.type == "cuda" else "gloo"
        used = {name: axis for name, axis in _AXIS_OF.items() if mesh.expert > 1 or "expert" not in axis}
        self._groups = {name: self._group(backend, axis) for name, axis in used.items()}
        self._groups |= {name: self._group("gloo", *axes) for name, axes in _COMPANIES.items()}
        for name in ("forward", "pipeline") if backend == "nccl" and mesh.pipeline > 1 else ():
            dist.all_reduce(torch.zeros(1, device=device), group=self._groups[name])  # NCCL connects on first use

    def _group(self, backend: str, *axes: str) -> Any:
        groups = self.mesh.groups(*axes)
        if len(groups[0]) == 1:
            return None
        with talking("setting up the layout"):
            return dist.new_subgroups_by_enumeration(groups, timeout(), backend)[0]

    # Python objects

    def everyone(self, company: str, item: Any, what: str) -> list[Any]:
        """Each process's `item`."""
        group = self._groups[company]
        if group is None:
            return [item]
        items: list[Any] = [None] * group.size()
        with talking(what):
            dist.all_gather_object(items, item, group)
        return items

    def agree(self, company: str, number: int, what: str) -> bool:
        """Whether each process has the same 63-bit number."""
        extremes = torch.tensor([number, -number], device="cpu")
        if self._groups[company] is not None:
            with talking(what):
                dist.all_reduce(extremes, dist.ReduceOp.MAX, self._groups[company])
        return not int(extremes.sum())

    def from_first(self, data: torch.Tensor, what: str, company: str = "all") -> None:
        """Overwrite a CPU tensor with that of the company's first process."""
        with talking(what):
            dist.broadcast(data, group=self._groups[company], group_src=0)

    # Device memory. Each of these starts its work, and returns the way to wait for it.

    def all_reduce(self, channel: Channel, data: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> Wait:
        self.bytes_sent += 2 * data.nbytes * (channel.size - 1) // channel.size
        return self._start(channel, lambda group: [dist.all_reduce(_unowned(data), op, group, async_op=True)], data)

    def all_gather(self, channel: Channel, whole: torch.Tensor, own: torch.Tensor, bounds: Sequence[int]) -> Wait:
        """Process `i` has the elements of `whole` from `bounds[i]` to `bounds[i + 1]`."""
        parts = whole.tensor_split(list(bounds[1:-1]))
        if self._is_native(parts):
            self.bytes_sent += own.nbytes * (channel.size - 1)
            return self._start(channel, lambda group: [dist.all_gather_into_tensor(whole, own, group, True)], whole)
        wait = self._exchange(channel, [own] * channel.size, parts)
        parts[channel.position].copy_(own)
        return wait

    def reduce_scatter(
        self, channel: Channel, own: torch.Tensor, whole: torch.Tensor, bounds: Sequence[int], spare: torch.Tensor
    ) -> Wait:
        """The reverse, summing. `spare` is as large as `own` for each process after the second."""
        parts = whole.tensor_split(list(bounds[1:-1]))
        if self._is_native(parts):
            self.bytes_sent += whole.nbytes - own.nbytes
            return self._start(
                channel, lambda group: [dist.reduce_scatter_tensor(own, whole, group=group, async_op=True)], whole
            )
        others = list(spare.view(channel.size - 2, len(own)))
        targets = [own, *others]
        targets.insert(channel.position, own)
        arrived = self._exchange(channel, parts, targets)

        def wait() -> None:
            arrived()
            for addend in (parts[channel.position], *others):
                own.add_(addend)

        return wait

    def all_to_all(
        self, channel: Channel, result: torch.Tensor, data: torch.Tensor, received: list[int], sent: list[int]
    ) -> Wait:
        """The counts are of elements, by process."""
        self.bytes_sent += (len(data) - sent[channel.position]) * data.itemsize
        ends = _unowned(result), _unowned(data), received, sent
        return self._start(channel, lambda group: [dist.all_to_all_single(*ends, group, async_op=True)], result, data)

    def send(self, channel: Channel, peer: int, parts: Sequence[torch.Tensor]) -> None:
        """The message is a copy, so nothing here waits for the receiver. `flush` does."""
        message = torch.cat(list(parts))
        self.bytes_sent += message.nbytes
        wait = self._start(channel, lambda group: [dist.isend(_unowned(message), group=group, group_dst=peer)], message)
        buffer = DeviceBuffer(message.untyped_storage(), message.nbytes, self._tally)
        self._outbox.setdefault(self.batch, []).append((wait, buffer))

    def receive(self, channel: Channel, peer: int, message: torch.Tensor) -> Wait:
        return self._start(channel, lambda group: [dist.irecv(_unowned(message), group=group, group_src=peer)], message)

    def flush(self, *batches: Hashable) -> None:
        """Wait until the sends of these batches have left. The default is all of them."""
        for batch in batches or list(self._outbox):
            for wait, _ in self._outbox.pop(batch, ()):
                wait()

    def _is_native(self, parts: Sequence[torch.Tensor]) -> bool:
        """NCCL wants equal parts. Gloo's own gathers and scatters copy into memory that no budget would count."""
        return self.device.type == "cuda" and len(set(map(len, parts))) == 1

    def _exchange(self, channel: Channel, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor]) -> Wait:
        peers = [(channel.position + step) % channel.size for step in range(1, channel.size)]
        self.bytes_sent += sum(sent[peer].nbytes for peer in peers)

        def start(group: Any) -> list[Any]:
            ends = [(dist.irecv, received), (dist.isend, sent)]
            ops = [dist.P2POp(op, _unowned(data[i]), group=group, group_peer=i) for op, data in ends for i in peers]
            return dist.batch_isend_irecv(ops)

        return self._start(channel, start, sent, received)

    def _start(self, channel: Channel, start: Callable[[Any], list[Any]], *memory: object) -> Wait:
        what = f"a collective of the {_AXIS_OF[channel.name]} group"
        with talking(what), torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            works = start(self._groups[channel.name])

        def wait(keep_alive: object = memory) -> None:
            try:
                with talking(what):
                    for work in works:
                        work.wait()
            except BaseException:
                abandon((works, keep_alive))
                raise

        return wait


def abandon(memory: object) -> None:
    """Keep for good what a collective that was given up may still write to."""
    if memory:
        _ABANDONED.append(memory)


def _unowned(data: torch.Tensor) -> torch.Tensor:
    """The same row of memory. Gloo's threads let go of a tensor a moment late, which a ledger would count."""
    if not data.is_cpu:
        return data
    if not data.nbytes:
        return data.new_empty(0)
    return torch.frombuffer((ctypes.c_char * data.nbytes).from_address(data.data_ptr()), dtype=data.dtype)
