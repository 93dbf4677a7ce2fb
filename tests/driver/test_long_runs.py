import gc
import threading

import pytest
import torch
from torch import nn

import partitioner
from partitioner.driver.plans import caches, history, planner
from partitioner.report import summary
from partitioner.runtime.backends import device
from partitioner.trace import recorder, shapes
from support import mlp, plain_step


@pytest.mark.parametrize("whole_step", [True, False], ids=["step", "model"])
@pytest.mark.slow
def test_nothing_grows_over_2000_steps(virtual, whole_step):
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Dropout(0.1))
    inner = plain_step(model, torch.optim.AdamW(model.parameters()))
    compiled = partitioner.compile(inner if whole_step else model, budget=40_000, device="virtual")
    step = compiled if whole_step else inner

    def measure(steps):
        for _ in range(steps):
            step(torch.randn(4, 64), torch.randint(10, (4,))).item()
        virtual.device.streams.drain()
        gc.collect()
        return (
            len(gc.get_objects()),
            threading.active_count(),
            virtual.device.pool.held_bytes,
            compiled.stats.plans_built,
        )

    objects, threads, host_bytes, plans = measure(100)
    after = measure(1900)
    assert summary.tally(compiled.plan.parts)["cpu updates"]
    assert after[0] < objects + 200
    assert after[1] <= threads
    assert after[2] <= 2 * host_bytes
    assert after[3] == plans


def test_caches_are_bounded_when_every_call_is_new(virtual, monkeypatch):
    monkeypatch.setattr(planner, "MAX_KEPT_OPS", 1000)
    monkeypatch.setattr(shapes, "MAX_SIGNATURES", 20)
    step = partitioner.compile(lambda x, n: [x := x.t().sin() for _ in range(n)][-1], device="virtual")
    for n in range(2, 50):
        step(torch.ones(n, 2), n)
    caches = virtual.accounts.last.planner
    assert 0 < caches.kept_ops - caches.expectations.kept_ops <= 1000
    assert caches.expectations.kept_ops <= sum(range(50 - history.MAX_EXPECTATIONS, 50))
    assert len(virtual.recorder.shapes.known) <= 20


def test_plans_and_shapes_of_earlier_lengths_stay_inside_their_share(virtual, monkeypatch):
    monkeypatch.setattr(device, "MIN_CACHE_BYTES", room := 4 << 20)
    model = mlp(1)
    train = plain_step(model, torch.optim.AdamW(model.parameters()))
    step = partitioner.compile(train, device="virtual", host_budget="64MiB")
    for rows in range(2, 60):
        step(torch.ones(rows, 64), torch.ones(rows, dtype=torch.long))
    virtual.calls.caches.share_out(kept := virtual.accounts.last.planner)
    assert room / 2 < kept.kept_ops * caches.OP_BYTES + virtual.recorder.shapes.count * caches.SHAPE_BYTES <= room
    assert step.stats.resident_peak_bytes > step.stats.host_peak_bytes


@pytest.mark.parametrize(("limit", "value"), [("MAX_UNIT_OPS", 10), ("MAX_COPIED_BYTES", 4000)])
def test_a_tape_that_grows_too_large_runs(monkeypatch, limit, value):
    monkeypatch.setattr(recorder, limit, value)
    weight = nn.Parameter(torch.ones(256))

    @partitioner.compile(device="virtual")
    def step():
        sum((weight * torch.from_numpy(torch.tensor([float(i)] * 256).numpy())).sum() for i in range(20)).backward()

    step()
    assert len(step.plan.parts) > 3
    assert weight.grad.tolist() == [190] * 256
