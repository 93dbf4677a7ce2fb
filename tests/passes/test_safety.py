"""A schedule that lacks a wait or a transfer is caught twice: by the verifier, and by the virtual device."""

import dataclasses

import pytest
import torch

import partitioner
from partitioner.driver.plans import planner
from partitioner.driver.plans.runnable import Runnable
from partitioner.passes.schedule.emit import emit
from partitioner.passes.schedule.instructions import Action, Move, Wait
from partitioner.passes.schedule.verify import ScheduleError, verify
from partitioner.runtime.backends.virtual import VirtualDevice
from partitioner.runtime.machine.machine import Machine
from partitioner.runtime.machine.staging import stage
from partitioner.runtime.memory.buffers import Slot
from partitioner.runtime.spec.errors import DeviceFault
from support import mlp


@pytest.fixture
def recorded(monkeypatch):
    """A schedule that uses every queue, with its run-time inputs."""
    model = mlp(2)
    optimizer = torch.optim.AdamW(model.parameters())

    @partitioner.compile(budget=75_000, device="virtual")
    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    units, policy = [], planner.Planner.policy
    monkeypatch.setattr(
        planner.Planner, "policy", lambda self, s, *rest: units.append(s.unit) or policy(self, s, *rest)
    )
    for _ in range(4):
        step(torch.randn(64, 64))
    return step.plan.parts[-1].compiled, units[-1].inputs


def run_unverified(compiled, schedule, inputs):
    """Run on a new device, over zeros. Blocks of host memory are never reused, which would add ordering."""
    device, values = VirtualDevice(), schedule.program.values
    allocate, kept = device.pool.allocate, []
    device.pool.allocate = lambda nbytes: kept.append(allocate(nbytes)) or kept[-1]
    slots = {name: Slot(value.nbytes) for name, value in values.items()}
    for name, place in schedule.places.items():
        zeros = torch.zeros(values[name].nbytes, dtype=torch.uint8)
        if place.host:
            stage(device, slots[name], zeros)
        if place.device:
            slots[name].device = device.take(zeros.untyped_storage(), zeros.nbytes)
    code = emit(schedule)
    try:
        Runnable(dataclasses.replace(compiled, code=code), 0, 0).run_checked(
            Machine(device), lambda name, _: slots[name], inputs, ()
        )
        if not all(slots[name].present for name in schedule.program.live):
            raise DeviceFault("a value that the user can reach is gone")
    finally:
        device.streams.drain()


def without(schedule, position):
    return dataclasses.replace(
        schedule, instructions=schedule.instructions[:position] + schedule.instructions[position + 1 :]
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Wait, Action.FETCH, Action.OFFLOAD])
def test_every_deletion_is_caught_twice(recorded, kind):
    compiled, inputs = recorded
    schedule = compiled.schedule
    run_unverified(compiled, schedule, inputs)
    positions = [
        i for i, x in enumerate(schedule.instructions) if type(x) is kind or (type(x) is Move and x.action is kind)
    ]
    assert len(positions) >= 5
    if kind is Wait:
        assert len({schedule.instructions[i].queue for i in positions}) == 4
    for position in positions:
        with pytest.raises(ScheduleError):
            verify(without(schedule, position), room=1 << 30)
        with pytest.raises(DeviceFault):
            run_unverified(compiled, without(schedule, position), inputs)


def test_the_verifier_checks_the_budget_and_leaks(recorded):
    compiled, _ = recorded
    schedule, peak = compiled.schedule, compiled.footprint.peak_bytes
    verify(schedule, peak)
    with pytest.raises(ScheduleError, match="takes the device to"):
        verify(schedule, peak - 1)
    last_free = max(i for i, x in enumerate(schedule.instructions) if type(x) is Move and x.action is Action.FREE)
    with pytest.raises(ScheduleError, match=r"never freed|no event orders|there already"):
        verify(without(schedule, last_free), room=1 << 30)
