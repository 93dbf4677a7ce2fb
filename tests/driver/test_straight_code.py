"""After its first run, a schedule calls its kernels directly. It must fail and recover as the checked code does."""

import collections
import sys

import pytest
import torch

import partitioner
from partitioner.runtime.machine.machine import Machine
from partitioner.runtime.spec.errors import DeviceFault
from partitioner.runtime.spec.queues import Queue
from support import AMPLE, assert_same, before_each_kernel, mlp, on_cpu, plain_step, steps_of

aten = torch.ops.aten


def trainer(target, wrap, groups=lambda model: model.parameters()):
    torch.manual_seed(0)
    model = target.model(mlp(3, dropout=0.1))
    optimizer = torch.optim.AdamW(groups(model))
    return model, optimizer, wrap(plain_step(model, optimizer, clip=1.0))


@pytest.mark.parametrize("budget", [AMPLE, 150_000])
def test_a_steady_step_checks_no_launch(target, monkeypatch, budget):
    _, _, step = trainer(target, lambda step: target.compile(step, budget + target.fixed_bytes()))
    for _ in range(8):
        step(*target.batch())
    monkeypatch.setattr(Machine, "launch", None)
    assert step(*target.batch()).isfinite()


def test_a_launch_takes_few_python_calls(cpu):
    step = partitioner.compile(lambda x: [x := x.sin() for _ in range(100)][-1], device="cpu")
    calls, inside = collections.Counter(), []

    def count(frame, event, _):
        if frame.f_code.co_filename.startswith("<partitioner schedule") and event in ("call", "return"):
            inside.append(1) if event == "call" else inside.pop()
        calls[frame.f_code.co_name] += event == "call" and bool(inside)

    for _ in range(3):
        step(torch.ones(4))
    sys.setprofile(count)
    try:
        step(torch.ones(4))
    finally:
        sys.setprofile(None)
    assert 100 < calls.total() < 100 * 10, calls


def test_an_error_names_the_users_line_and_changes_no_weight(cpu):
    model, _, step = trainer(cpu, cpu.compile)
    x, y = cpu.batch()
    for _ in range(4):
        step(x, y)
    before, built = on_cpu(model.state_dict()), step.stats.plans_built
    with pytest.raises(IndexError) as raised:
        step(x, y + 10)
    assert "nll_loss_forward" in raised.value.__notes__[0] and "__init__.py:" in raised.value.__notes__[0]
    assert any(entry.frame.code.raw.co_filename.startswith("<partitioner") for entry in raised.traceback)
    assert_same(model.state_dict(), before)
    assert step(x, y).isfinite() and built > 0


@pytest.mark.slow
@pytest.mark.parametrize("budget", [AMPLE, 150_000])
def test_running_out_of_memory_at_any_kernel_loses_nothing(target, monkeypatch, budget):
    def run(wrap, fails_at):
        model, optimizer, step = trainer(target, wrap)
        for call in range(7):
            countdown[0] = fails_at if call == 5 else -1
            step(*target.batch())
        return on_cpu([model.state_dict(), [*optimizer.state.values()]])

    def flaky(op, _):
        countdown[0] -= 1
        if countdown[0] == 0:
            failed.append(op)
            raise torch.OutOfMemoryError

    countdown, failed = [-1], []
    want = run(lambda step: step, -1)
    before_each_kernel(monkeypatch, target.owner().device, flaky)
    for fails_at in range(2, 45, 7):
        assert_same(run(lambda step: target.compile(step, budget + target.fixed_bytes()), fails_at), want, exact=False)
    assert len(failed) == 7


def test_updates_that_were_launched_together_part_when_their_rates_do(target):
    def run(wrap):
        model, optimizer, step = trainer(target, wrap, lambda model: [{"params": [p]} for p in model.parameters()])
        for call in range(9):
            optimizer.param_groups[3]["lr"] = 0.1 if call in (5, 6) else 1e-3
            step(*target.batch())
        return step, on_cpu(model.state_dict())

    step, got = run(target.compile)
    assert any(one.joined and one.op.facts.update for one in steps_of(step.plan))
    assert_same(got, run(lambda step: step)[1])


def test_a_result_with_other_strides_than_in_the_first_run_is_laid_out_again(cpu, monkeypatch):
    device, find, turned = cpu.owner().device, cpu.owner().device.kernel, []

    def kernel(target, *results):
        plain = find(target, *results)
        return lambda x: plain(x.t().contiguous()).t() if turned and target is aten.sin.default else plain(x)

    monkeypatch.setattr(device, "kernel", kernel)
    step, x = cpu.compile(lambda x: x.sin()[1].cos()), torch.randn(3, 5)
    for _ in range(4):
        step(x)
    turned.append(True)
    assert_same(step(x), x.sin()[1].cos())


def test_the_virtual_device_still_finds_an_unordered_access(cpu, monkeypatch):
    _, _, step = trainer(cpu, lambda step: cpu.compile(step, 150_000))
    for _ in range(8):
        step(*cpu.batch())
    wait = Machine.wait
    monkeypatch.setattr(Machine, "launch", None)
    monkeypatch.setattr(Machine, "wait", lambda rt, queue, event: queue is Queue.COMPUTE or wait(rt, queue, event))
    with pytest.raises(DeviceFault, match="no event orders"):
        step(*cpu.batch())
