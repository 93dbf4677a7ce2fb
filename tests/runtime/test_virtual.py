"""The rules of a GPU that the virtual device enforces, the host pool, and an audit of the ledger."""

import threading

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import partitioner
from partitioner.driver.devices import OWNERS
from partitioner.driver.owner import Owner
from partitioner.runtime.backends.virtual import VirtualDevice, VirtualStreams
from partitioner.runtime.kernels import updates_cpu
from partitioner.runtime.machine.machine import Machine
from partitioner.runtime.machine.staging import stage
from partitioner.runtime.memory.buffers import Slot
from partitioner.runtime.spec.errors import DeviceFault
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.runtime.spec.updates import AdamStep
from partitioner.runtime.workers import Workers
from support import assert_same, mlp, plain_step

FLOATS = TensorLayout.flat(torch.float32, 1024)
aten = torch.ops.aten


def ones(rt):
    slot = Slot(1024)
    rt.launch(0, aten.ones.default, ([256],), out=[slot[FLOATS]])
    return slot


def test_allocations_round_up_and_capacity_is_enforced():
    device = VirtualDevice()
    device.begin(1024)
    held = [device.allocate(1), device.allocate(512)]
    assert device.peak_bytes() == 1024
    with pytest.raises(DeviceFault, match="out of memory"):
        device.allocate(1)
    held.pop()
    device.allocate(512)


def test_a_storage_counts_until_it_dies_whatever_the_schedule_says():
    rt = Machine(VirtualDevice())
    slot = ones(rt)
    leaked = slot.device.view(FLOATS)
    rt.free(slot)
    assert rt.device.ledger.nbytes == 1024
    del leaked
    assert rt.device.ledger.nbytes == 0


def test_operands_must_be_on_the_ops_side():
    rt = Machine(VirtualDevice())
    slot = ones(rt)
    with pytest.raises(DeviceFault, match="not on the host"):
        rt.host(1, aten.neg.default, (slot[FLOATS],))
    with pytest.raises(DeviceFault, match="wrong side"):
        rt.device.access(Queue.CPU, [slot.device], [])


def test_a_copy_waits_for_the_kernel_and_a_free_waits_for_the_copy():
    rt = Machine(VirtualDevice())
    slot = ones(rt)
    with pytest.raises(DeviceFault, match="COPY_OUT queue reads"):
        rt.offload(slot)
    rt.wait(Queue.COPY_OUT, rt.record(Queue.COMPUTE))
    rt.offload(slot)
    with pytest.raises(DeviceFault, match="COMPUTE queue writes or frees"):  # what record_stream is for
        rt.free(slot)
    rt.wait(Queue.COMPUTE, rt.record(Queue.COPY_OUT))
    rt.free(slot)
    rt.allocate(slot)
    rt.wait(Queue.COPY_IN, rt.record(Queue.COPY_OUT))
    with pytest.raises(DeviceFault, match="COPY_IN queue writes"):  # the block's last owner may still run
        rt.fetch(slot)


def test_a_recycled_host_block_carries_its_unfinished_work():
    rt = Machine(VirtualDevice())
    slot = ones(rt)
    rt.wait(Queue.COPY_OUT, rt.record(Queue.COMPUTE))
    rt.offload(slot)
    address = slot.host.storage.data_ptr()
    rt.free_host(slot)
    recycled = rt.device.pool.allocate(1024)
    assert recycled.storage.data_ptr() == address
    with pytest.raises(DeviceFault, match="no event orders"):
        rt.device.access(Queue.CPU, [], [recycled])
    (work,) = recycled.work(writing=True)
    rt.wait(Queue.CPU, work.event)
    rt.device.access(Queue.CPU, [], [recycled])


def test_pageable_memory_is_a_warning_and_changes_nothing():
    def run(wrap):
        torch.manual_seed(0)
        model = mlp()
        step = wrap(plain_step(model, torch.optim.SGD(model.parameters(), lr=0.1)))
        return [step(torch.randn(64, 64), torch.randint(10, (64,))) for _ in range(3)]

    OWNERS["virtual"] = Owner(VirtualDevice(streams=VirtualStreams(pinnable_bytes=20_000)))
    with pytest.warns(RuntimeWarning, match="using pageable memory") as caught:
        assert_same(run(partitioner.compile(budget=120_000, device="virtual")), run(lambda step: step))
    assert len(caught) == 1


def test_workspaces_count_towards_the_budget():
    OWNERS["virtual"] = Owner(VirtualDevice(workspace_bytes=1 << 20))
    with pytest.raises(partitioner.BudgetError) as caught:
        partitioner.compile(lambda x: x * 2, budget=1 << 20, device="virtual")(torch.ones(128))
    assert caught.value.minimum_bytes == (1 << 20) + 2 * 512


def test_a_call_returns_while_its_cpu_update_runs(monkeypatch):
    model = mlp(2, 128)
    step = partitioner.compile(
        plain_step(model, torch.optim.AdamW(model.parameters())), budget=200_000, device="virtual"
    )
    batch = torch.randn(16, 128), torch.randint(10, (16,))
    for _ in range(3):
        step(*batch)
    OWNERS["virtual"].device.streams.drain()
    before = model[0][0].weight.tolist()
    go, kernel, threads = threading.Event(), updates_cpu.update_tile, []

    def held_back(*args):
        threads.append(threading.current_thread())
        assert go.wait(60)
        kernel(*args)

    monkeypatch.setattr(updates_cpu, "update_tile", held_back)
    step(*batch)
    assert not OWNERS["virtual"].device.streams.workers.last.done()
    threading.Timer(0.05, go.set).start()
    assert model[0][0].weight.tolist() != before  # a reader waits for the update
    assert threading.main_thread() not in threads


def test_a_fetch_sends_each_tile_as_soon_as_its_update_ends(monkeypatch):
    device, layout = VirtualDevice(), TensorLayout.flat(torch.float32, 3 * 4 * updates_cpu.MIN_TILE)
    device.streams.threads[Queue.CPU] = Workers(3)
    slots = [Slot(layout.end_bytes) for _ in range(7)]
    for slot in slots[:4]:
        stage(device, slot, torch.ones(layout.shape))
    start, kernel, copy, sent = slots[0].host.storage.data_ptr(), updates_cpu.update_tile, device.streams.copy, []
    released = [threading.Event() for _ in range(4)]

    def one_at_a_time(param, *args):
        assert released[(param.ctypes.data - start) // param.nbytes].wait(60)
        kernel(param, *args)

    def send(queue, target, source):
        copy(queue, target, source)
        sent.append(len(source))
        released[len(sent)].set()  # the next tile is updated only once this one has gone

    monkeypatch.setattr(updates_cpu, "update_tile", one_at_a_time)
    monkeypatch.setattr(device.streams, "copy", send)
    step = AdamStep(0.5, 0.0, 0.0, 0.0, 0.0, True, 1.0, False)
    writes = list(zip([slots[0], *slots[2:4]], slots[4:], strict=True))
    Machine(device).host_update(0, (*(slot[layout] for slot in slots[:4]), None, step), writes)
    released[0].set()
    rt, weight = Machine(device), slots[4]
    rt.allocate(weight)
    rt.wait(Queue.COPY_IN, rt.record(Queue.COMPUTE))
    rt.fetch(weight)
    assert len(sent) == 3
    assert weight.device.view(layout).unique().tolist() == [0.5]


@pytest.mark.parametrize("budget", [1 << 30, 1_500_000, 600_000])
def test_the_profiler_sees_the_peak_that_the_ledger_reports(budget):
    """These ops take no scratch, and host buffers do not come from PyTorch's allocator."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128, bias=False), nn.Tanh()) for _ in range(8)))
    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.randn(256, 128)

    @partitioner.compile(budget=budget, device="virtual")
    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    partitioner.place(model, "virtual")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for _ in range(3):
            step()
    events = sorted(
        (e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    peak = torch.tensor([event.nbytes() for event in events]).cumsum(0).max().item() + x.nbytes
    assert peak == pytest.approx(step.stats.peak_bytes, rel=0.01)
    assert step.stats.peak_bytes <= budget
