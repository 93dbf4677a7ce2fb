"""The machine's basic rates, each from one simple loop."""

from __future__ import annotations

import concurrent.futures
import statistics
import time
from collections.abc import Callable

import torch

from partitioner.runtime.backends.device import Device
from partitioner.runtime.constants import PART_BYTES
from partitioner.runtime.kernels import updates_cpu
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.spec.updates import AdamStep
from partitioner.runtime.system import map_pages

SECONDS = 0.5  # for each loop
STREAM_BYTES = 256 << 20  # of each array, to be well past any cache
ADAM_BYTES = 28  # per parameter: it reads four arrays and writes three
MAX_SIDE = 8192


def _seconds(device: Device, work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 4 or sum(times) < SECONDS:
        start = time.perf_counter()
        work()
        if device.native.type == "cuda":
            torch.cuda.synchronize(device.native)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def matmul(device: Device, dtype: torch.dtype) -> float:
    """FLOPs a second, on the first square product that takes long enough to time."""
    side = 256
    while True:
        left, right, result = torch.randn(3, side, side, device=device.native).to(dtype)
        seconds = _seconds(device, lambda: torch.mm(left, right, out=result))  # noqa: B023
        if seconds > SECONDS / 25 or side >= MAX_SIDE:
            return 2 * side**3 / seconds
        side *= 2


def memory(device: Device) -> float:
    left, right, result = torch.ones(3, STREAM_BYTES // 4, device=device.native)
    return 3 * STREAM_BYTES / _seconds(device, lambda: torch.add(left, right, out=result))


def link(device: Device) -> tuple[float, float]:
    """Bytes a second in the slower direction, and the time of the smallest copy."""
    host = torch.ones(STREAM_BYTES, dtype=torch.uint8, pin_memory=device.native.type == "cuda")
    there = torch.empty_like(host, device=device.native)
    pairs = (there, host), (host, there), (there[:1], host[:1])
    *ways, smallest = (_seconds(device, lambda: target.copy_(source, non_blocking=True)) for target, source in pairs)  # noqa: B023
    return STREAM_BYTES / max(ways), smallest


def cpu_update(device: Device) -> float:
    param, grad, first, second = torch.ones(4, STREAM_BYTES // 4)
    step, workers = AdamStep(1e-3, 0.9, 0.999, 1e-8, 0.01, True, 10, False), device.streams.workers

    def update() -> None:
        tiles = updates_cpu.tiles(param, grad, first, second, None, step, threads=workers.threads)
        for future in concurrent.futures.wait(workers.submit_tiles([job for _, job in tiles])).done:
            future.result()

    return ADAM_BYTES * len(param) / _seconds(device, update)


def disk(device: Device) -> tuple[float, float]:
    """Bytes a second over a write and a read of the spill file, and the time of the smallest transfer."""
    data = torch.frombuffer(map_pages(PART_BYTES), dtype=torch.uint8).random_()
    extent = device.disk.file.allocate(STREAM_BYTES)

    def both_ways(total: int, part: int) -> None:
        for queue in (Queue.DISK_OUT, Queue.DISK_IN):
            for start in range(0, total, part):
                device.disk.transfer(queue, extent.window(start, part), data[:part])

    whole = _seconds(device, lambda: both_ways(STREAM_BYTES, min(PART_BYTES, STREAM_BYTES)))
    return 2 * STREAM_BYTES / whole, _seconds(device, lambda: both_ways(4096, 4096)) / 2
