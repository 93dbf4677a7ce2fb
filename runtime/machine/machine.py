"""The instructions that generated code calls to run ops. `transfers.py` has those that move values."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from partitioner.runtime import private
from partitioner.runtime.backends.device import Device
from partitioner.runtime.distributed.network import Wait
from partitioner.runtime.kernels import updates_cpu
from partitioner.runtime.machine import joining
from partitioner.runtime.machine.courier import Courier, Remote
from partitioner.runtime.machine.transfers import CPU, Transfers, Writes, on_device, on_host
from partitioner.runtime.memory.buffers import Buffer, DeviceBuffer, HostBuffer, Operand, Slot
from partitioner.runtime.spec.arguments import HERE, ShapeOf
from partitioner.runtime.spec.draws import Draw
from partitioner.runtime.spec.errors import DeviceFault, UnsupportedError
from partitioner.runtime.spec.first_run import FirstRun
from partitioner.runtime.spec.flags import Flags
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.spec.tensor_layout import TensorLayout, rounded

Outputs = Sequence[Operand | None]
Watch = Callable[[], contextlib.AbstractContextManager[None]]


class Machine(Transfers):
    """One run of one schedule."""

    def __init__(self, device: Device, origin: Callable[[int], str] = str) -> None:
        """`origin` says where an op came from, for an error that a CPU worker raises later."""
        super().__init__(device)
        self._origin = origin
        self.current: int | None = None  # the op being launched
        self.blocking = False  # it is a CPU op, and we are waiting for it
        self.strides: list[tuple[int, int, TensorLayout]] = []  # (step, output, its real layout) where we were wrong
        self.watches: Mapping[int, Watch] = {}  # what to launch a step inside, by its position
        self.seen = FirstRun()
        self._joined: list[joining.JoinedCall] = []

    def flags(self, flags: Flags) -> None:
        private.set_flags(flags)

    def framed(self, operand: Operand, lasting: bool) -> Remote:
        """A stack of experts, for an op that moves those that it needs."""
        return Remote(Courier(self), *operand, lasting)

    def reuse(self, op: int, source: Slot, target: Slot) -> None:
        """Stand in for a cast on the CPU: the last update, or an earlier cast, has written its result already."""
        copy = on_host(source).copy
        if copy is None:
            raise DeviceFault("a schedule reuses a 16-bit copy that no update wrote")
        target.host = copy[1]
        self.finished += 1

    def launch(
        self,
        op: int,
        target: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        out: Outputs = (),
        writes: Writes = (),
        draw: Draw | None = None,
        scratch: int = 0,
    ) -> None:
        """Run an op on the compute queue."""
        self.current = op
        device, unfilled = self.device, self.unfilled
        if device.allocator.fragments:
            device.allocator.make_way([scratch, *[operand[0].nbytes for operand in out if operand]], self.slots)
        reads: list[Buffer] = []
        bound = list(args)
        for position, arg in enumerate(args):  # `_bind`, with the usual cases written out
            if type(arg) is Operand:
                slot, layout = arg
                buffer = slot.device
                if buffer is None or slot in unfilled:
                    buffer = self._filled(slot)
                reads.append(buffer)
                bound[position] = buffer.result if buffer.layout is layout else buffer.view(layout)
            elif type(arg) is not int:
                bound[position] = bind_one(arg, self._filled, device.native, reads)
        kwargs = _bind((), kwargs, self._filled, device.native, reads)[1] if kwargs else {}
        device.access(Queue.COMPUTE, reads, [on_device(old) for old, _ in writes] if writes else ())
        watch = self.watches.get(self.finished)
        results = [operand and operand.layout for operand in out]
        kernel = device.kernel(target, results, sum([operand.slot.nbytes for operand in out if operand]))
        if draw is None and watch is None:
            returned = self._insisting(lambda: kernel(*bound, **kwargs))
        else:
            returned = self._insisting(self._run_inside, draw, watch, target, kernel, bound, kwargs)
        for old, new in writes:
            new.device, old.device = old.device, None
        if out:
            self._own_all(returned, out, [buffer.storage for buffer in reads], target)
        self.current = None
        self.finished += 1

    def _own_all(self, returned: Any, out: Outputs, taken: list[torch.UntypedStorage], target: object) -> None:
        listed = type(returned) is not torch.Tensor
        results = _flatten(returned) if listed else [returned]
        regular = not listed or (returned is not None and all(map(operator.is_, results, returned)))
        for index, tensor in enumerate(results[: len(out)]):
            if (operand := out[index]) is not None:
                buffer = operand.slot.device = self._own(tensor, *operand, taken, target, index)
                regular &= buffer.layout is not None and not operand.slot.on_cpu
        if listed:
            self.seen.listed.add(self.finished)
        if not regular or len(results) < len(out):
            self.seen.irregular.add(self.finished)

    def _run_inside(
        self,
        draw: Draw | None,
        watch: Watch | None,
        target: object,
        kernel: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        shapes = [(arg, arg.shape) for arg in args if type(arg) is torch.Tensor]
        with draw.active() if draw else contextlib.nullcontext(), watch() if watch else contextlib.nullcontext():
            returned = kernel(*args, **kwargs)
        if any(arg.shape != shape for arg, shape in shapes):
            raise UnsupportedError(
                f"{target} resized an argument that was not empty, which its fake kernel does not do. Resize it before "
                "the call, or return a new tensor."
            )
        return returned

    def join(
        self,
        op: int,
        target: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        out: Outputs = (),
        writes: Writes = (),
        scratch: int = 0,
        last: bool = False,
    ) -> None:
        """Like `launch`, for an op that waits for the next ones, up to the `last`, to go in one kernel with them."""
        self._joined.append(joining.JoinedCall(op, target, args, kwargs, out, writes, scratch))
        if last:
            self._launch_joined()

    def _launch_joined(self) -> None:
        calls, self._joined, strides = self._joined, [], len(self.strides)
        for run in joining.runs(calls):
            one = joining.merged(run)
            Machine.launch(self, one.op, one.target, one.args, one.kwargs, one.out, one.writes, scratch=one.scratch)
            self.seen.launches[self.finished - 1] = len(run)
            self.finished += len(run) - 1
        del self.strides[strides:]  # they name no one step's result

    def start(
        self, op: int, target: Callable[..., Wait | None], args: tuple[Any, ...], out: Outputs = (), writes: Writes = ()
    ) -> None:
        """Start a collective. Nothing reads its results before `arrive`, and moving any of its memory waits for it."""
        self.current = op
        device = self.device
        buffers: list[Buffer] = []
        for slot, _ in filter(None, out):
            slot.device = self._insisting(device.allocate, slot.nbytes)
        for operand in (item for arg in args for item in (arg if type(arg) is list else [arg])):
            if type(operand) is Operand:
                self._land(operand.slot)
        bound, _ = _bind((*args, *out), None, self._filled, device.native, buffers)
        device.access(Queue.COMPUTE, buffers, [on_device(old) for old, _ in writes])
        if (wait := target(device.network, *bound)) is not None:
            written = [on_device(slot) for slot, _ in (*filter(None, out), *writes)]
            self._in_flight.update(dict.fromkeys(buffers, (wait, buffers, written)))
        self._end(op, writes)

    def arrive(self, op: int, slots: Sequence[Slot], writes: Writes = ()) -> None:
        self.current = op
        self.device.access(
            Queue.COMPUTE, [self._land(slot, early=False) for slot in slots], [on_device(old) for old, _ in writes]
        )
        self._end(op, writes)

    def _end(self, op: int, writes: Writes) -> None:
        for old, new in writes:
            new.device, old.device = old.device, None
        self.current = None
        self.finished += 1

    def call(
        self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], written: Sequence[Slot]
    ) -> Any:
        """Run an op whose results could not be predicted, and return them as they are."""
        reads: list[Buffer] = []
        args, kwargs = _bind(args, kwargs, on_device, self.device.native, reads)
        self.device.access(Queue.COMPUTE, reads, [on_device(slot) for slot in written])
        return target(*args, **kwargs)

    def host(
        self,
        op: int,
        target: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        out: Outputs = (),
        writes: Writes = (),
        block: bool = False,
        keep: bool = False,
    ) -> None:
        """Queue an op on the CPU. `block` is for an op that can fail on its data, as a lookup can.

        `keep` is for a cast whose result later runs may reuse.
        """
        self.current = op
        written = [self._writable(old) for old, _ in writes]
        reads: list[Buffer] = []
        args, kwargs = _bind(args, kwargs, on_host, CPU, reads)
        made = [None if o is None else self.device.pool.allocate(o.slot.nbytes) for o in out]
        views = [b.view(o.layout) if b and o else None for b, o in zip(made, out, strict=True)]
        written += [buffer for buffer in made if buffer is not None]

        def job(keep_alive: object = (reads, written)) -> None:
            for view, result in zip(views, _flatten(target(*args, **kwargs)), strict=False):
                if view is not None:
                    view.copy_(result)

        self._begin_host(reads, written)
        future = self.device.streams.workers.submit(job, "" if block else self._origin(op))
        self._note(self.record(Queue.CPU), reads, written)
        if block:
            self.blocking = True
            future.result()
            self.blocking = False
        for operand, buffer in zip(out, made, strict=True):
            if operand is not None:
                operand.slot.host = buffer
            if keep and operand is not None and buffer is not None and isinstance(reads[0], HostBuffer):
                buffer.shared, reads[0].copy = True, (operand.layout.dtype, buffer)
        self._end_host(op, writes)

    def host_update(self, op: int, args: tuple[Any, ...], writes: Writes, copy: torch.dtype | None = None) -> None:
        """Queue the fused update, which also writes the weights in the `copy` dtype."""
        self.current = op
        written = [self._writable(old) for old, _ in writes]
        slot, layout = args[0]
        reads: list[Buffer] = []
        operands, _ = _bind(args, None, on_host, CPU, reads)
        whole = layout.offset == 0 and layout.dense and layout.end_bytes == slot.nbytes
        copy_view = None
        if copy is not None and whole:
            copy_layout = layout._replace(dtype=copy)
            buffer = self.device.pool.allocate(copy_layout.end_bytes)
            buffer.shared = True
            written.append(buffer)
            on_host(slot).copy = copy, buffer
            copy_view = buffer.view(copy_layout)
        workers = self.device.streams.workers
        tiles = updates_cpu.tiles(*operands, copy=copy_view, threads=workers.threads)
        self._begin_host(reads, written)
        futures = workers.submit_tiles([job for _, job in tiles], self._origin(op))
        event = self.record(Queue.CPU)
        self._note(event, reads, written)
        if whole:
            tiled = dataclasses.replace(event, tiles=tuple(zip((s for s, _ in tiles), futures, strict=True)))
            self._note(tiled, (), [on_host(slot), *written[len(writes) :]])
        self._end_host(op, writes)

    def _begin_host(self, reads: Sequence[Any], writes: Sequence[HostBuffer]) -> None:
        self._inherit(Queue.CPU, reads, writes)
        self.device.access(Queue.CPU, reads, writes)

    def _end_host(self, op: int, writes: Writes) -> None:
        for old, new in writes:
            new.host, old.host = old.host, None
        self.current = None
        self.finished += 1

    def _own(
        self,
        tensor: Any,
        slot: Slot,
        layout: TensorLayout,
        taken: list[torch.UntypedStorage],
        target: object,
        index: int,
    ) -> DeviceBuffer:
        """A buffer of the output's own, laid out as the user's Python was told."""
        device, nbytes = self.device, slot.nbytes
        if tensor is None:  # a gradient that nobody asked for, which the shape function made anyway
            with device.allocator.unlimited():
                zeros = torch.zeros(nbytes, dtype=torch.uint8, device=device.native)
            return device.take(zeros.untyped_storage(), nbytes)
        storage: torch.UntypedStorage = tensor.untyped_storage()
        slot.on_cpu = tensor.device != device.native
        bits = tensor.is_conj(), tensor.is_neg()
        exact = (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), *bits) == layout
        usable = exact or self._is_equivalent(TensorLayout.of(tensor), layout, target, index)
        if usable and nbytes <= storage.nbytes() <= rounded(nbytes) and storage not in taken:
            taken.append(storage)
            buffer = device.take(storage, nbytes)
            if exact and True not in bits and not tensor.requires_grad and not tensor.is_inference():
                buffer.keep(tensor, layout)
            return buffer
        with device.allocator.unlimited():  # the op has run, and may have written
            storage = torch.empty(nbytes, dtype=torch.uint8, device=tensor.device).untyped_storage()
        Buffer(storage, nbytes).view(layout).copy_(tensor)
        return device.take(storage, nbytes)

    def _is_equivalent(self, real: TensorLayout, layout: TensorLayout, target: object, index: int) -> bool:
        if real[:2] != layout[:2]:
            raise UnsupportedError(
                f"{target} returned {real} where its shape function promised {layout}. "
                "Correct the op's fake kernel, or call it outside the compiled step."
            )
        if real.stride != layout.stride and not real.same_order(layout):
            self.strides.append((self.finished, index, real))
            return False
        return real[3:] == layout[3:]


def _flatten(result: Any) -> list[Any]:
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in _flatten(item)]
    return [result]


def _bind(
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None,
    side: Callable[[Slot], Buffer],
    where: torch.device,
    reads: list[Buffer],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turn operands into tensors on one side, and list their buffers in `reads`."""
    bound = tuple([bind_one(arg, side, where, reads) for arg in args])
    return bound, {name: bind_one(arg, side, where, reads) for name, arg in (kwargs or {}).items()}


def bind_one(arg: Any, side: Callable[[Slot], Buffer], where: torch.device, reads: list[Buffer]) -> Any:
    kind = type(arg)
    if kind is Operand:
        buffer = side(arg.slot)
        reads.append(buffer)
        return buffer.view(arg.layout)
    if kind is list:
        return [bind_one(item, side, where, reads) for item in arg]
    if kind is ShapeOf:
        return torch.empty_strided(arg.layout.shape, arg.layout.stride, dtype=arg.layout.dtype, device="meta")
    if kind is torch.Tensor and where is CPU:
        return arg.cpu()
    return where if arg is HERE else arg
