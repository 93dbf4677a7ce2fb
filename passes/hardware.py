"""Profiles that price a plan. They hold nominal figures, so every time derived from one is modelled."""

from __future__ import annotations

import re
from dataclasses import dataclass

_LINK = {3: 12e9, 4: 25e9, 5: 50e9}  # what x16 PCIe reaches each way, by generation
MATMUL_EFFICIENCY = 0.75  # good matmuls reach 80-87% of peak, and a model's are not all good


@dataclass(frozen=True)
class Hardware:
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


def _card(name: str, tflops16: float, tflops32: float, gigabytes: float, pcie: int) -> Hardware:
    rates = (tflops * 1e12 * MATMUL_EFFICIENCY for tflops in (tflops16, tflops32))
    return Hardware(name, next(rates), next(rates), gigabytes * 1e9, _LINK[pcie])


PROFILES = {
    card.name: card
    for card in (
        _card("t4", 65, 8.1, 300, 3),
        _card("v100", 125, 15.7, 900, 3),
        _card("a10g", 70, 35, 600, 4),
        _card("l4", 121, 30.3, 300, 4),
        _card("a100-40", 312, 19.5, 1555, 4),
        _card("a100-80", 312, 19.5, 2039, 4),
        _card("h100", 989, 67, 3350, 5),
        _card("h200", 989, 67, 4800, 5),
        _card("rtx3060", 25.5, 12.7, 360, 4),
        _card("rtx3090", 71, 35.6, 936, 4),
        _card("rtx4090", 165.2, 82.6, 1008, 4),
        _card("rtx5090", 209.5, 104.8, 1792, 5),
    )
}
DEFAULT = PROFILES["a100-80"]


def for_cpu(threads: int) -> Hardware:
    """A machine without a GPU, whose link is its disk."""
    flops, disk = threads * 60e9, 1e9
    return Hardware(
        "cpu", flops, flops, min(threads, 8) * 8e9, disk, disk_bytes_per_second=disk, link_latency_seconds=200e-6
    )


def for_card(product: str) -> Hardware:
    """The profile for a name as the driver gives it. An unknown card is priced as an A100."""
    words = re.split(r"[\s-]+", product.lower().replace("rtx ", "rtx"))
    if "a100" in words and "40gb" in words:
        return PROFILES["a100-40"]
    return next((PROFILES[word] for word in words if word in PROFILES), DEFAULT)
