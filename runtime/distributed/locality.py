"""One process's part of its machine: its GPU, and its share of the cores that are near that."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from partitioner.runtime import private, system
from partitioner.runtime.distributed.joining import place_in_job

PCI_DEVICES = Path("/sys/bus/pci/devices")


def take_own_card(named: int | None = None) -> None:
    """In a job, make this process's GPU the current one, unless the script has chosen another than the first.

    It is that of the local rank, if none is `named`. PyTorch makes a context on the current GPU for many reasons.
    """

    def take() -> None:
        if index < torch.cuda.device_count() and not torch.cuda.current_device():
            torch.cuda.set_device(index)

    text = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID", "")
    index = named if named is not None else int(text) if text.isdecimal() else 0
    if index and place_in_job()[1] > 1:
        private.once_cuda_starts(take)


class Cores(NamedTuple):
    """How many threads a process's CPU updates have, and where they may run. With none named, that is anywhere."""

    threads: int
    cpus: frozenset[int] = frozenset()

    def bind(self) -> None:
        """The calling thread, and any that it starts. Linux gives a thread its memory on the node where it runs."""
        if self.cpus:
            os.sched_setaffinity(0, self.cpus)


def own_cores(card: int | None = None) -> Cores:
    """A machine's processes divide the cores that their launcher has. Those with GPUs divide each NUMA node's."""
    threads, processes = torch.get_num_threads(), system.local_processes()
    if processes == 1 or not hasattr(os, "sched_getaffinity"):
        return Cores(threads)
    own, pool, near = os.sched_getaffinity(0), os.sched_getaffinity(os.getppid()), _near(card)
    if near & own:
        cards = range(min(processes, torch.cuda.device_count()))
        neighbours = sum(_near(other) == near for other in cards) if len(cards) == processes else processes
        own, pool, processes = own & near, pool & near, max(1, neighbours)
    threads_per_core = max(1, (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or 1))
    share = max(1, min(len(own), len(pool) // processes) // threads_per_core)
    by_torchrun = threads == 1 and "TORCHELASTIC_RUN_ID" in os.environ  # which sets one thread unless it is told
    return Cores(share if by_torchrun else min(threads, share), frozenset(own & near))


def _near(card: int | None) -> set[int]:
    """The CPUs of a GPU's NUMA node, if the system says."""
    if card is None:
        return set()
    found: Any = torch.cuda.get_device_properties(card)
    address = f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"
    with contextlib.suppress(OSError):
        runs = (run.split("-") for run in (PCI_DEVICES / address / "local_cpulist").read_text().split(","))
        return {cpu for run in runs if run[0].strip() for cpu in range(int(run[0]), int(run[-1]) + 1)}
    return set()
