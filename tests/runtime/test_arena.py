"""The CPU's pages: values never overlap, and freed pages are used again or given back."""

import random
import sys

import pytest
import torch
from torch.nn import functional as F

import partitioner
from partitioner.runtime import system
from partitioner.runtime.backends.cpu import CpuDevice
from partitioner.runtime.memory.arena import Arena
from partitioner.runtime.spec.sizes import PAGE
from support import assert_same

MIB = 1 << 20


def as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_live_values_keep_their_bytes_through_any_history(seed):
    rng, arena, live = random.Random(seed), Arena(), {}
    for mark in range(1, 256):
        nbytes = rng.randint(1, 100_000)
        storage = arena.reuse(nbytes) if rng.random() < 0.8 else None
        live[mark] = as_bytes(arena.grow(nbytes, 300_000) if storage is None else storage).fill_(mark)
        assert len(live[mark]) == nbytes and not live[mark].data_ptr() % PAGE
        for gone in rng.sample(list(live), min(len(live), rng.choice([0, 0, 0, 1, 3]))):
            del live[gone]
        arena.release(rng.choice([0, 0, 50_000]))
        arena.sweep()
        assert all((values == key).all() for key, values in live.items())
    del storage, live
    arena.release(arena.idle_bytes())
    assert not arena.idle_bytes() and not arena.mapped_bytes


def test_neighbours_that_were_freed_serve_a_larger_value():
    arena = Arena()
    parts = [arena.grow(MIB, 8 * MIB) for _ in range(4)]
    address = parts[1].data_ptr()
    del parts[1:3]
    assert arena.idle_bytes() == 2 * MIB and arena.reuse(3 * MIB) is None
    assert arena.reuse(2 * MIB).data_ptr() == address


@pytest.mark.skipif(not system.resident_bytes(), reason="the system does not report resident memory")
def test_released_pages_leave_the_process():
    arena = Arena()
    kept, freed = (as_bytes(arena.grow(nbytes, 128 * MIB)).fill_(1) for nbytes in (MIB, 64 * MIB))
    del freed
    before = system.resident_bytes()
    arena.release(48 * MIB)
    assert before - system.resident_bytes() > 40 * MIB
    assert arena.idle_bytes() == 16 * MIB and kept.all()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages are resident")
def test_pages_are_unfilled_until_they_are_written_or_freed():
    arena = Arena()
    written, waiting = (as_bytes(arena.grow(16 * MIB, 16 * MIB)) for _ in range(2))
    assert arena.unfilled_bytes() == 32 * MIB
    written.fill_(1)
    assert arena.unfilled_bytes() == waiting.nbytes
    del written, waiting
    assert not arena.unfilled_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages are resident")
def test_fetches_under_way_do_not_hide_what_malloc_keeps(monkeypatch):
    device = CpuDevice()
    device.begin(MIB)
    device.settle()
    device.begin(384 * MIB)  # of which tensors may take 256
    kept = [torch.frombuffer(system.map_pages(64 * MIB), dtype=torch.uint8).fill_(1)]
    monkeypatch.setattr(system, "trim_heap", kept.clear)
    fetches = [device.allocate(30 * MIB) for _ in range(4)]
    assert kept
    fetches += [device.allocate(30 * MIB) for _ in range(4)]
    assert not kept


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_kernels_that_write_into_it_give_eagers_bits(small_pieces, dtype, order):
    def results(x):
        x = x.detach().requires_grad_()
        pooled = F.max_pool2d(x, 2), F.avg_pool2d(x, 3, 1), x[:, 1::2].mean(1, keepdim=True)
        scaled = [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]
        made = [*pooled, *scaled, x.pow(3)]
        return [t.detach() for t in made], [torch.autograd.grad(t.sin().sum(), x)[0] for t in made]

    x = torch.randn(4, 6, 32, 32, dtype=dtype).contiguous(memory_format=order)
    assert_same(partitioner.compile(results, device="cpu")(x), results(x))
