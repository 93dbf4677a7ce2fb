"""Budgets that are too small, options that are wrong, and steps that fail."""

import _signal
import copy
import itertools
import os
import pickle
import signal
import sys

import pytest
import torch
from torch import nn

import partitioner
from partitioner.options import parse_budget
from partitioner.runtime.kernels import updates_cpu
from partitioner.runtime.machine.machine import Machine
from support import AMPLE, assert_same, before_each_kernel, check_like_eager, mlp, on_cpu, plain_step


def trainer(target, kind=torch.optim.AdamW):
    torch.manual_seed(0)
    model = target.model(nn.Sequential(nn.BatchNorm1d(64), mlp(dropout=0.1)))
    optimizer = kind(model.parameters(), lr=1e-2, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=20, cycle_momentum=False)

    def state():
        saved = model.state_dict(), optimizer.state_dict()["state"], [group["lr"] for group in optimizer.param_groups]
        grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        return on_cpu((*saved, grads, scheduler.last_epoch, target.generator().get_state()))

    return model, plain_step(model, optimizer, scheduler, clip=1.0), state


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_budget_error_changes_nothing_and_names_a_budget_that_works(target, steps_before, kind):
    model, step, state = trainer(target, kind)
    x, y = target.batch(256)
    roomy = target.compile(step)
    for _ in range(steps_before):
        roomy(x, y)
    if steps_before:  # gradients left by an accumulation step must survive too
        target.compile(lambda: model(x).sum().backward())()
    before = state()
    with pytest.raises(
        partitioner.BudgetError, match=r"\w+ \(Sequential\.1\.\d\.\d, __init__.py:\d+\) needs"
    ) as caught:
        target.compile(step, budget=1000)(x, y)
    assert_same(state(), before)
    minimum = caught.value.minimum_bytes
    assert f"{minimum:,}" in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).minimum_bytes == minimum
    with pytest.raises(partitioner.BudgetError):
        # On CUDA the named budget has a margin, for what the user keeps and for partly empty pages.
        target.compile(step, budget=minimum - 1 - (2 << 20) * (target.name == "cuda"))(x, y)
    fitted = target.compile(step, budget=minimum)
    for _ in range(3):
        fitted(x, y)
    target.check_peak(fitted, minimum)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("8GiB", 8 << 30), ("7.5 GB", 7_500_000_000), (" 512 mib\n", 512 << 20), ("1_000", 1000), ("2\xa0KB", 2000),
     (".5TiB", 1 << 39), (8e9, 8_000_000_000), ("80%", 800), ("12.5 %", 125)],
)  # fmt: skip
def test_budgets_as_people_write_them(text, nbytes):
    assert parse_budget(text).resolve(total_bytes=1000) == nbytes


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budget": "8G"}, ValueError, "ambiguous: write GiB"),
        ({"budget": "8 gigs"}, ValueError, "unknown unit"),
        ({"budget": "7,5 GB"}, ValueError, "is not a size"),
        ({"budget": ""}, ValueError, "is not a size"),
        ({"budget": "9" * 10**6}, ValueError, "is not a size"),
        ({"budget": "120%"}, ValueError, "at most 100%"),
        ({"budget": "0 GiB"}, ValueError, "positive whole number"),
        ({"budget": 0.8}, ValueError, '"80%"'),
        ({"budget": -1}, ValueError, "positive whole number"),
        ({"budget": float("nan")}, ValueError, "positive whole number"),
        ({"budget": True}, TypeError, "cannot be a bool"),
        ({"device": "gpu"}, ValueError, "is unknown"),
        ({"device": "cuda:99"}, ValueError, "is not available"),
        ({"device": 0}, TypeError, "cannot be a int"),
        ({"hardware": "rtx409"}, ValueError, "Did you mean 'rtx4090'"),
        ({"allow": {"activation8"}}, ValueError, "Did you mean 'activations8'"),
        ({"allow": {"activations8": 1}}, TypeError, "patterns"),
        ({"allow": True}, TypeError, "collection"),
        ({"budjet": 1}, TypeError, "Did you mean 'budget'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_options_are_refused_at_decoration(options, error, message):
    with pytest.raises(error, match=message):
        partitioner.compile(**options)


def test_what_is_not_a_step_is_refused():
    with pytest.raises(TypeError, match="budget='8GiB'"):
        partitioner.compile("8GiB")
    with pytest.raises(partitioner.UnsupportedError, match="generator"):
        partitioner.compile(lambda: (yield))


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_failing_op_leaves_what_eager_would(target, accumulate):
    if target.name == "cuda":
        pytest.skip("a bad label is a device-side assert, which ends the CUDA context")

    def run(wrap):
        model, step, state = trainer(target)
        step, states = wrap(step), []
        partial = accumulate and wrap(lambda x: model(x).square().mean().backward())
        for i in range(6):
            x, y = target.batch()
            if accumulate:
                partial(x)
            try:
                step(x, y + 10 * (i in (0, 4)))
            except IndexError:
                states.append(state())
        assert len(states) == 2
        return states, state()

    check_like_eager(target, run)


def test_a_late_error_names_the_users_line():
    step = partitioner.compile(lambda x, i: x.relu()[i].sum(), device="virtual")
    with pytest.raises(IndexError) as caught:
        step(torch.ones(3), torch.tensor([5]))
    assert "test_errors.py:" in caught.value.__notes__[0]


def test_a_shape_error_is_eagers_own_and_can_be_caught_in_the_step():
    @partitioner.compile(device="virtual")
    def step(x):
        with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
            (x + 1) @ x
        return x * 2

    assert step(torch.ones(2, 3)).tolist() == [[2.0] * 3] * 2


def test_an_exception_in_the_step_keeps_what_came_before_it(target):
    def run(wrap):
        model, _, state = trainer(target)

        @wrap
        def step(x):
            model(x).square().mean().backward()
            raise KeyError

        for _ in range(3):
            with pytest.raises(KeyError):
                step(target.batch()[0])
        return state()

    check_like_eager(target, run)


def test_ctrl_c_waits_for_the_update(target, monkeypatch):
    _, step, state = trainer(target)
    step(*target.batch())
    want = state()
    _, step, state = trainer(target)
    launch = Machine.launch

    def interrupted(self, op, function, *args, **kwargs):
        if function.__name__ == "adam":
            os.kill(os.getpid(), signal.SIGINT)
        launch(self, op, function, *args, **kwargs)

    monkeypatch.setattr(Machine, "launch", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            target.compile(step)(*target.batch())
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_same(state(), want)


@pytest.mark.slow
def test_ctrl_c_at_any_moment_leaves_a_whole_update_or_none():
    """The signal arrives at the n-th function call or return of ours, for many n."""
    model = mlp(1, 16)
    optimizer = torch.optim.AdamW(model.parameters())
    step = partitioner.compile(plain_step(model, optimizer, clip=1.0), budget=20_000, device="virtual")
    batch, countdown = (torch.randn(32, 16), torch.randint(10, (32,))), [0]
    package = os.path.dirname(partitioner.__file__)

    def profiler(frame, event, arg):
        if frame.f_code.co_filename.startswith(package):
            countdown[0] -= 1
            if countdown[0] == 0:
                _signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)  # the one that a real signal would reach

    def run(calls):
        countdown[0] = calls
        sys.setprofile(profiler)
        try:
            step(*batch)
        finally:
            sys.setprofile(None)
        return -countdown[0]

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        total = min(run(0) for _ in range(10)) * 98 // 100
        for calls in range(1, total, total // 150):
            before = on_cpu(model.state_dict())
            with pytest.raises(KeyboardInterrupt):
                run(calls)
            moved = {not torch.equal(before[name], value) for name, value in on_cpu(model.state_dict()).items()}
            assert len(moved) == len({float(entry["step"]) for entry in optimizer.state.values()}) == 1
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            optimizer.zero_grad()
            assert step(*batch).isfinite()
    finally:
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_while_an_update_is_recorded_cancels_all_of_it():
    class Interrupted(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].data.add_(1)
            raise KeyboardInterrupt

    model = mlp()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyboardInterrupt):
        partitioner.compile(plain_step(model, Interrupted(model.parameters())), device="virtual")(
            torch.randn(4, 64), torch.randint(10, (4,))
        )
    assert_same(model.state_dict(), before)


def test_a_workers_error_reaches_the_caller_and_says_what_it_interrupted(monkeypatch):
    model = mlp(2, 128)
    step = partitioner.compile(
        plain_step(model, torch.optim.AdamW(model.parameters())), budget=200_000, device="virtual"
    )
    batch = torch.randn(16, 128), torch.randint(10, (16,))
    with monkeypatch.context() as patch:
        patch.setattr(updates_cpu, "update_tile", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError) as caught:
            for _ in range(2):
                step(*batch)
    assert any("interrupted an optimizer's update" in note for note in caught.value.__notes__)
    assert "raised by adam, recorded at __init__.py:" in caught.value.__notes__[0]
    assert step(*batch).isfinite()


@pytest.mark.slow
@pytest.mark.parametrize("fails_at", [3, 30, -2])
@pytest.mark.parametrize("budget", [AMPLE, 150_000])
def test_running_out_of_memory_plans_the_rest_again(target, monkeypatch, fails_at, budget):
    """As when fragmentation, or a kernel's scratch, takes what the plan counted on."""

    def run(wrap):
        _, step, state = trainer(target)
        step, batch = wrap(step), target.batch()
        for _ in range(5):
            launches.clear()
            step(*batch)
        failures.append(fails_at % max(len(launches), 1))
        launches.clear()
        step(*batch)
        return state()

    launches, failures = [], []

    def flaky(op, args):
        launches.append(op)
        if failures == [len(launches)]:
            failures.clear()
            raise torch.OutOfMemoryError

    want = run(lambda step: step)
    failures.clear()
    before_each_kernel(monkeypatch, target.owner().device, flaky)
    assert_same(run(lambda step: target.compile(step, budget + target.fixed_bytes() + 20_000)), want, exact=False)
    assert not failures


@pytest.mark.parametrize("foreach", [False, True])
def test_running_out_of_memory_among_clipped_updates_leaves_later_steps_a_plan(cpu, monkeypatch, foreach):
    """The clipping is folded into the updates, so the ops that it was recorded as never run."""

    def train(wrap):
        torch.manual_seed(0)
        model = mlp(4, 128)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)

        @wrap
        def step(x):
            assert x.square().sum().item() > 0
            model(x).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach)
            optimizer.step()
            optimizer.zero_grad()

        for x in torch.randn(3, 8, 128):
            step(x)
        return model.state_dict()

    def flaky(op, args):
        if "adam" in str(op) and next(updates) == failing:
            raise torch.OutOfMemoryError

    want = train(lambda step: step)
    before_each_kernel(monkeypatch, cpu.owner().device, flaky)
    for failing in (1, 2, 3):
        updates = itertools.count()
        assert_same(train(lambda step: cpu.compile(step, 400_000)), want, exact=False)
        assert next(updates) > failing
