"""Profiles that price a plan. The built-in ones hold nominal figures, so every time derived from one is modelled."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from partitioner.passes.constants import MATMUL_EFFICIENCY, MEMORY_EFFICIENCY

_LINK = {3: 12e9, 4: 25e9, 5: 50e9}  # what x16 PCIe reaches each way, by generation
_ECC = 15 / 16  # what error correction leaves of a server card's GDDR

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
    issue_seconds: float = 10e-6  # Python's time to issue one op or copy
    cpu_job_seconds: float = 30e-6  # handing a job to a worker
    record_seconds: float = 0.0  # Python's time to record one op. Only a calibration knows it.
    kind: str = "gpu"  # or "cpu"
    memory_bytes: int = 80 << 30
    host_bytes: int = 0  # 0 if it is not known
    capability: float = 8.0  # CUDA's, which decides the attention kernel and whether there is bfloat16
    threads: int = 0  # that a CPU was measured with
    source: str = ""
    # These are no part of a profile's file.
    fuses: bool = False  # a step's `fuse` option
    links: Links = USUAL_LINKS
    ops: Mapping[str, Curve] = field(default_factory=dict, repr=False, hash=False)  # by `cost.kind_of`


def _card(
    name: str, gib: float, tflops16: float, tflops32: float, gigabytes: float, pcie: int, capability: float, source: str
) -> Hardware:
    flops16, flops32 = (tflops * 1e12 * MATMUL_EFFICIENCY for tflops in (tflops16, tflops32))
    rates = flops16, flops32, gigabytes * 1e9 * MEMORY_EFFICIENCY, _LINK[pcie]
    return Hardware(name, *rates, memory_bytes=int(gib * 2**30), capability=capability, source=source)


_PUBLISHED = "NVIDIA's published peak rates for the {}"
PROFILES = {
    card.name: card
    for card in (
        _card("t4", 16 * _ECC, 65, 8.1, 300, 3, 7.5, _PUBLISHED.format("T4")),
        _card("v100", 16, 125, 15.7, 900, 3, 7.0, _PUBLISHED.format("V100 SXM2")),
        _card("v100-32", 32, 125, 15.7, 900, 3, 7.0, _PUBLISHED.format("V100 SXM2")),
        _card("a10g", 24 * _ECC, 70, 35, 600, 4, 8.6, "commonly quoted rates; the TFLOPS have no confirmed source"),
        _card("l4", 24 * _ECC, 121, 30.3, 300, 4, 8.9, _PUBLISHED.format("L4")),
        _card("a100-40", 40, 312, 19.5, 1555, 4, 8.0, _PUBLISHED.format("A100 40GB")),
        _card("a100-80", 80, 312, 19.5, 2039, 4, 8.0, _PUBLISHED.format("A100 80GB SXM")),
        _card("h100", 80, 989, 67, 3350, 5, 9.0, _PUBLISHED.format("H100 SXM")),
        _card("h200", 141, 989, 67, 4800, 5, 9.0, _PUBLISHED.format("H200 SXM")),
        _card("rtx3060", 12, 25.5, 12.7, 360, 4, 8.6, _PUBLISHED.format("RTX 3060; 16-bit taken as twice fp32")),
        _card("rtx3090", 24, 71, 35.6, 936, 4, 8.6, _PUBLISHED.format("RTX 3090")),
        _card("rtx4090", 24, 165.2, 82.6, 1008, 4, 8.9, _PUBLISHED.format("RTX 4090")),
        _card("rtx5090", 32, 209.5, 104.8, 1792, 5, 12.0, _PUBLISHED.format("RTX 5090")),
    )
}
DEFAULT = PROFILES["a100-80"]


def for_cpu(threads: int) -> Hardware:
    """A machine without a GPU, whose link is its disk."""
    flops, disk = threads * 60e9, 1e9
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


def for_card(product: str) -> Hardware:
    """The profile for a name as the driver gives it. An unknown card is priced as an A100."""
    words = re.split(r"[\s-]+", product.lower().replace("rtx ", "rtx"))
    if "a100" in words and "40gb" in words:
        return PROFILES["a100-40"]
    return next((PROFILES[word] for word in words if word in PROFILES), DEFAULT)
