"""Pinned memory: slabs that are pinned once and serve any size."""

import threading

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import partitioner
from partitioner.runtime.backends.virtual import VirtualDevice
from partitioner.runtime.memory.buffers import QueuedWork
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.spec.sizes import PAGE, pooled_bytes
from support import mlp, plain_step


def test_the_pool_stays_bounded_when_sizes_keep_changing():
    pool = VirtualDevice().pool
    for i in range(200):
        pool.allocate(100_000 + 5000 * i)
    assert pool.held_bytes <= 1.05 * 1_100_000


def test_memory_is_pinned_once_for_any_size(monkeypatch):
    device = VirtualDevice()
    held = [device.pool.allocate(size) for size in (300_000, 500_000, 200_000)]
    held.clear()
    monkeypatch.setattr(device.streams, "pin", None)
    for sizes in ([1_000_000], [1, 777_777, 100_000], [90_000] * 11):
        assert len([device.pool.allocate(size) for size in sizes]) == len(sizes)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 20 * PAGE), st.integers(0, 9)), max_size=60))
def test_buffers_keep_their_bytes_and_the_limit_holds(requests):
    device, live = VirtualDevice(), {}
    pool = device.pool
    pool.limit = 64 * PAGE
    for mark, (nbytes, place) in enumerate(requests):
        live.pop(place, None)
        if pool.in_use() + pooled_bytes(nbytes) <= pool.limit:
            live[place] = pool.allocate(nbytes), mark
            live[place][0].raw().fill_(mark)
        assert sum(device.streams.pinned.values()) == pool.held_bytes <= pool.limit
        assert all(buffer.raw().eq(mark).all() for buffer, mark in live.values())
    for data in (buffer.raw() for buffer, _ in live.values() if buffer.nbytes):
        parts = [data[part] for part in pool.slabs.parts(data)]
        assert sum(map(len, parts)) == len(data)
        for start, stop in ((part.data_ptr(), part.data_ptr() + len(part)) for part in parts):
            assert any(low <= start and stop <= low + size for low, size in device.streams.pinned.items())
    pool.trim()
    assert pool.held_bytes == pool.in_use()


def test_a_buffer_waits_for_every_earlier_owner_of_its_pages():
    device, go = VirtualDevice(), threading.Event()
    first, second = (device.pool.allocate(8 * PAGE) for _ in range(2))
    early = device.streams.record(Queue.COPY_IN)
    device.streams.workers.submit(lambda: go.wait(60))
    first.read = {queue: QueuedWork(device.streams.record(queue), 0) for queue in (Queue.COPY_IN, Queue.CPU)}
    second.read, second.written = (
        {Queue.COPY_IN: QueuedWork(early, 0)},
        QueuedWork(device.streams.record(Queue.COPY_OUT), 0),
    )
    latest = {work.event for work in (*first.read.values(), second.written)}
    del first, second
    try:
        assert {work.event for work in device.pool.allocate(16 * PAGE).work(writing=True)} == latest
    finally:
        go.set()


def test_what_only_the_first_steps_needed_is_given_back(virtual):
    model = mlp(24)
    plain = plain_step(model, torch.optim.SGD(model.parameters(), 0.1))
    step, pool = partitioner.compile(plain, budget=4 << 20, device="virtual"), virtual.device.pool
    pool.allocate(64 << 20)
    for _ in range(5):
        step(torch.randn(512, 64), torch.randint(10, (512,)))
    assert pool.held_bytes <= 1.15 * max(step.plan.host_peak_bytes, 1 << 20)
