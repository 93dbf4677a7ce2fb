"""A process's share of its machine's cores, and what counts as another process's end."""

import os
import types

import psutil
import pytest
import torch
import torch.distributed as dist

import partitioner
from partitioner.runtime.distributed import locality
from partitioner.runtime.distributed.joining import talking
from partitioner.runtime.distributed.locality import Cores, own_cores


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Two NUMA nodes of 16 cores with two threads each. Three GPUs are on the first, and one is on the second."""
    for bus, cpus in enumerate(["0-15,32-47"] * 3 + ["16-31,48-63"]):
        (folder := tmp_path / f"0000:{bus:02x}:00.0").mkdir()
        (folder / "local_cpulist").write_text(f"{cpus}\n")
    monkeypatch.setattr(locality, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 64 if logical else 32)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    place = {"pci_domain_id": 0, "pci_device_id": 0}
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: types.SimpleNamespace(pci_bus_id=i, **place))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    return monkeypatch


def test_under_torchrun_a_process_has_its_share_of_the_cores_near_its_gpu(machine):
    machine.setenv("TORCHELASTIC_RUN_ID", "any")
    assert own_cores(1) == Cores(5, frozenset([*range(16), *range(32, 48)]))
    assert own_cores(3) == Cores(16, frozenset([*range(16, 32), *range(48, 64)]))
    assert own_cores() == Cores(8)


def test_otherwise_it_has_no_more_threads_than_pytorch_does(machine):
    assert own_cores(3).threads == torch.get_num_threads() == 1
    machine.setattr(torch, "get_num_threads", lambda: 32)
    assert own_cores(3).threads == 16
    machine.setenv("LOCAL_WORLD_SIZE", "1")
    assert own_cores(3) == Cores(32)


def test_only_silence_is_taken_for_the_end_of_another_process():
    with pytest.raises(partitioner.PeerError), talking("a test"):
        raise RuntimeError("[pair.cc:544] Connection closed by peer [192.0.2.1]:4000")
    with pytest.raises(dist.DistBackendError, match="unhandled cuda error"), talking("a test"):
        raise dist.DistBackendError("NCCL error: unhandled cuda error")
