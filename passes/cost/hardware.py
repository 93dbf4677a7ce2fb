"""The profile that prices a plan. `cards.py` has the built-in ones."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from partitioner.passes.constants import THREAD_BYTES_PER_SECOND, THREAD_FLOPS

Curve = tuple[tuple[float, float], ...]  # (roofline seconds, measured seconds), by rising roofline


class Links(NamedTuple):
    """Between the devices of a job. Speeds are each way."""

    per_node: int = 8  # devices
    within_node: float = 100e9  # bytes a second from each device: what collectives reach on a V100's NVLink
    between_nodes: float = 12.5e9  # from each machine: one 100 Gb/s card
    latency_seconds: float = 10e-6


USUAL_LINKS = Links()


@dataclass(frozen=True)
class Hardware:
    """The rates and latencies of a device and its host, in bytes, FLOPs and seconds."""

    name: str
    flops16: float
    flops32: float
    memory_bytes_per_second: float
    link_bytes_per_second: float
    cpu_bytes_per_second: float = 100e9  # a server's RAM; CPU work is all streaming
    disk_bytes_per_second: float = 2e9  # a modest NVMe drive, each way
    disk_latency_seconds: float = 200e-6
    link_latency_seconds: float = 10e-6
    kernel_seconds: float = 3e-6  # the shortest kernel
    issue_seconds: float = (
        25e-6  # Python's time to issue one op. `host_time.py` measures this and the time to record one.
    )
    cpu_job_seconds: float = 30e-6  # handing a job to a worker
    record_seconds: float = 60e-6
    kind: str = "gpu"  # or "cpu"
    memory_bytes: int = 80 << 30
    host_bytes: int = 0  # 0 if it is not known
    capability: float = 8.0  # CUDA's, which decides the attention kernel and whether there is bfloat16
    threads: int = 0  # of the host, or that it was measured with; 0 if they are not known
    source: str = ""
    # These are no part of a profile's file.
    fuses: bool = False  # a step's `fuse` option
    links: Links = USUAL_LINKS
    ops: Mapping[str, Curve] = field(default_factory=dict, repr=False, hash=False)  # by `cost.kind_of`


def for_cpu(threads: int) -> Hardware:
    """A machine without a GPU, whose link is its disk."""
    flops, disk = threads * THREAD_FLOPS, 1e9
    return Hardware(
        "cpu",
        flops,
        flops,
        min(threads, 8) * 8e9,
        disk,
        disk_bytes_per_second=disk,
        link_latency_seconds=200e-6,
        kind="cpu",
        threads=threads,
        source="a guess from the number of threads; partitioner calibrate measures it",
    )


def without_disk(profile: Hardware) -> Hardware:
    """Its disk is priced so high that a plan uses it only where nothing else would fit."""
    return replace(profile, disk_bytes_per_second=min(profile.disk_bytes_per_second, 1e6))


def sharing(profile: Hardware, processes: int, threads: int = 0) -> Hardware:
    """For one of a machine's processes. They divide its RAM, its cores, and the speed of its RAM and its disk.

    `threads` are those that the process is known to have.
    """
    threads = threads or (profile.threads and max(1, profile.threads // processes))
    each = max(THREAD_BYTES_PER_SECOND, profile.cpu_bytes_per_second / (profile.threads or math.inf))
    return replace(
        profile,
        host_bytes=profile.host_bytes // processes,
        cpu_bytes_per_second=min(profile.cpu_bytes_per_second / processes, each * threads or math.inf),
        disk_bytes_per_second=profile.disk_bytes_per_second / processes,
    )
