"""This process's links to the others of its job: process groups, and the sends that are still on their way."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import socket
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from partitioner.runtime import private
from partitioner.runtime.distributed.joining import join_job, talking, timeout
from partitioner.runtime.memory.buffers import DeviceBuffer, Tally
from partitioner.runtime.spec.mesh import AXES, DIGITS, Channel, Mesh

# A pipeline has two channels. A GPU runs one channel's messages in order, and stages order their passes differently.
_AXIS_OF = {axis: axis for axis in DIGITS} | {"forward": "pipeline"}
# These carry small Python objects, on gloo whatever the device.
_COMPANIES = {"model": ("pipeline", "tensor"), "replicas": ("data", "shard"), "experts": ("expert",), "all": AXES}
_PAIRWISE = ("forward", "pipeline", "shard", "expert", "expert shard")  # their processes also send to one another
# PyTorch 2.14 has renamed these.
_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_ABANDONED: list[object] = []
Wait = Callable[[], None]


class Network:
    """The collectives and messages of one process under one layout, with a count of the bytes that it sends."""

    def __init__(self, mesh: Mesh, device: torch.device, tally: Tally) -> None:
        """`tally` is charged for each message until it has left."""
        self.mesh, self.device, self._tally = mesh, device, tally
        self.bytes_sent = 0
        self.batch: Hashable = None  # what sends are filed under
        self._outbox: dict[Hashable, list[tuple[Wait, DeviceBuffer]]] = {}
        self._waited: Any = None  # on a GPU: an event after the latest wait
        join_job()
        self._groups = {name: self._group("gloo", *axes) for name, axes in _COMPANIES.items()}
        used = {name: axis for name, axis in _AXIS_OF.items() if mesh.expert > 1 or "expert" not in axis}
        if device.type != "cuda":
            self._groups |= {name: self._group("gloo", axis) for name, axis in used.items()}
            return
        self._refuse_shared_cards()
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # or each algorithm takes its buffers when first chosen
        with _surviving_errors():
            self._groups |= {name: self._group("nccl", axis) for name, axis in used.items()}
        for name, axis in used.items():
            if self._groups[name] is not None:
                self._connect(mesh.channel(axis, name))
        self.confirm()

    def _refuse_shared_cards(self) -> None:
        own = socket.gethostname(), str(torch.cuda.get_device_properties(self.device).uuid)
        cards = self.everyone("all", own, "setting up the layout")
        for rank, card in enumerate(cards):
            if (first := cards.index(card)) != rank:
                raise ValueError(
                    f"processes {first} and {rank} use the same GPU, and each needs its own. Start no more processes "
                    'than there are GPUs, and call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before '
                    "anything is moved there."
                )

    def _connect(self, channel: Channel) -> None:
        """NCCL makes a communicator, and the buffers of each pair, at their first use. Both wait for the others."""
        sent, received = torch.zeros(2, channel.size, 1, device=self.device)
        self.all_reduce(channel, sent)()
        if channel.name in _PAIRWISE:
            self._exchange(channel, list(sent), list(received))()
        self.bytes_sent = 0

    def confirm(self) -> None:
        """Raise if work on a GPU has failed. Waiting for it holds only a stream, which goes on when it is aborted."""
        if self._waited is None:
            return
        self._waited.synchronize()
        self._waited = None
        for name, group in self._groups.items():
            with talking(f"a collective of the {_AXIS_OF.get(name)} group"):
                if name in _AXIS_OF and group is not None and (error := private.nccl_error(group, self.device)):
                    raise dist.DistBackendError(f"the NCCL communicator was aborted, with {error}")

    def close(self) -> None:
        """Free NCCL's buffers. Every process does so at the same point."""
        self.confirm()
        for name in _AXIS_OF if self.device.type == "cuda" else ():
            if (group := self._groups.pop(name, None)) is not None:
                dist.destroy_process_group(group)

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

    def broadcast(self, data: torch.Tensor, what: str, company: str = "all", source: int = 0) -> None:
        """Overwrite a CPU tensor with that of one of the company's processes."""
        with talking(what):
            dist.broadcast(data, group=self._groups[company], group_src=source)

    # Device memory. Each of these starts its work, and returns the way to wait for it.

    def all_reduce(self, channel: Channel, data: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> Wait:
        self.bytes_sent += 2 * data.nbytes * (channel.size - 1) // channel.size
        return self._start(channel, lambda group: [dist.all_reduce(_unowned(data), op, group, async_op=True)], data)

    def all_gather(self, channel: Channel, whole: torch.Tensor, own: torch.Tensor, bounds: Sequence[int]) -> Wait:
        """Process `i` has the elements of `whole` from `bounds[i]` to `bounds[i + 1]`."""
        parts = whole.tensor_split(list(bounds[1:-1]))
        if self._is_native(parts):
            self.bytes_sent += own.nbytes * (channel.size - 1)
            return self._start(channel, lambda group: [_GATHER(whole, own, group, True)], whole)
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
            return self._start(channel, lambda group: [_SCATTER(own, whole, group=group, async_op=True)], whole)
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
        wait = self._start(channel, functools.partial(_pairwise, [(dist.isend, message, peer)]), message)
        buffer = DeviceBuffer(message.untyped_storage(), message.nbytes, self._tally)
        self._outbox.setdefault(self.batch, []).append((wait, buffer))

    def receive(self, channel: Channel, peer: int, message: torch.Tensor) -> Wait:
        return self._start(channel, functools.partial(_pairwise, [(dist.irecv, message, peer)]), message)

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
        ends = [(op, data[peer], peer) for op, data in ((dist.irecv, received), (dist.isend, sent)) for peer in peers]
        return self._start(channel, functools.partial(_pairwise, ends), sent, received)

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
            if self.device.type == "cuda":
                self._waited = torch.cuda.current_stream(self.device).record_event()

        return wait


def _pairwise(ends: Sequence[tuple[Any, torch.Tensor, int]], group: Any) -> list[Any]:
    """As a batch, even of one, they go on the group's own communicator. Else NCCL would make one for each pair."""
    if ends[0][1].is_cpu:  # gloo has no batches, and PyTorch's checks of one take longer than a small message
        return [(group.send if op is dist.isend else group.recv)([_unowned(data)], i, 0) for op, data, i in ends]
    return dist.batch_isend_irecv([dist.P2POp(op, _unowned(data), group=group, group_peer=i) for op, data, i in ends])


@contextlib.contextmanager
def _surviving_errors() -> Iterator[None]:
    """Groups that are made in this abort their communicators after an error, and not the whole process."""
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    before, os.environ[name] = os.environ.get(name), "2"  # CleanUpOnly, in ProcessGroupNCCL.hpp
    try:
        yield
    finally:
        os.environ.pop(name) if before is None else os.environ.update({name: before})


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
