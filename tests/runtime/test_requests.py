"""A disk queue keeps several requests in flight, and reports them in order."""

import itertools
import threading

import pytest
import torch

from partitioner.runtime.backends.virtual import VirtualDevice
from partitioner.runtime.constants import DIRECT_REQUEST_BYTES
from partitioner.runtime.disk.requests import Requests
from partitioner.runtime.disk.spill import SpillFile
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.spec.sizes import PAGE
from partitioner.runtime.system import map_pages

PATIENCE = 30


@pytest.fixture
def queue():
    return Requests(4, lambda: None)


def test_requests_of_one_transfer_and_of_several_are_in_flight_together(queue):
    everyone = threading.Barrier(4, timeout=PATIENCE)
    for count in (2, 1, 1):
        queue.submit_requests([everyone.wait] * count)
    queue.last.result(PATIENCE)


def test_none_is_reported_before_an_earlier_one_and_a_failure_fails_those_after_it(queue):
    go, ended = threading.Event(), threading.Event()

    def failing():
        assert go.wait(PATIENCE)
        raise OSError("broken")

    first, second = queue.submit_requests([failing]), queue.submit_requests([ended.set])
    assert ended.wait(PATIENCE) and not second.done()
    go.set()
    assert type(second.exception(PATIENCE)) is OSError and first.exception() is queue.drain()
    queue.submit_requests([ended.clear]).result(PATIENCE)
    assert not ended.is_set()


def test_a_hold_keeps_later_requests_back_and_a_job_alone_waits_for_earlier_ones(queue):
    go, order = threading.Event(), []
    queue.hold(lambda: order.append(go.wait(PATIENCE)))
    queue.submit_requests([lambda: order.append("request")])
    last = queue.submit(lambda: order.append("alone"))
    go.set()
    last.result(PATIENCE)
    assert order == [True, "request", "alone"]


def test_a_value_in_whole_pages_of_ram_moves_in_few_large_requests(tmp_path, monkeypatch):
    disk, lengths, read = VirtualDevice().disk, [], SpillFile.read
    disk.configure(tmp_path, 1 << 30)
    monkeypatch.setattr(SpillFile, "read", lambda *args: lengths.append(len(args[-1])) or read(*args))
    nbytes = 2 * DIRECT_REQUEST_BYTES + 5
    data, back = (torch.frombuffer(map_pages(nbytes), dtype=torch.uint8)[:nbytes] for _ in range(2))
    disk.transfer(Queue.DISK_OUT, extent := disk.file.allocate(nbytes), data.random_())
    disk.transfer(Queue.DISK_IN, extent, back)
    assert torch.equal(back, data) and sorted(lengths) == [PAGE, DIRECT_REQUEST_BYTES, DIRECT_REQUEST_BYTES]


def test_windows_that_share_pages_are_written_together_and_lose_nothing(tmp_path):
    disk = VirtualDevice().disk
    disk.configure(tmp_path, 1 << 30)
    data = torch.randint(256, (9_000_001,), dtype=torch.uint8)
    extent, back = disk.file.allocate(len(data)), torch.empty_like(data)
    edges = [0, *range(7, 60_000, 1001), 3_000_003, len(data)]
    for start, stop in itertools.pairwise(edges):
        written = disk.submit(Queue.DISK_OUT, extent.window(start, stop - start), data[start:stop])
    written.result(PATIENCE)
    disk.transfer(Queue.DISK_IN, extent, back)
    assert torch.equal(back, data)
