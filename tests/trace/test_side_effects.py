"""Arguments, flags and state that an op's result does not show, and errors that a script catches."""

import contextlib
import contextvars
import functools
import itertools
import threading
import types
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import partitioner
from partitioner.trace.regions import CheckpointRegion
from support import jobs, on_cpu
from support.forms import Use, check, every_form, layers


def gradients(use, model, forward, calls=2):
    step = use.step(lambda x: forward(x).square().mean().backward())
    for _ in range(calls):
        step(use.batch())
    return [p.grad for p in model.parameters()], model.state_dict(), torch.rand(2)


@contextlib.contextmanager
def turned(dial):
    dial[0] = 3.0
    try:
        yield
    finally:
        dial[0] = 1.0


CHECKPOINTS = {
    "context": lambda dial: {"context_fn": lambda: (turned(dial), turned(dial))},
    "selective": lambda _: {
        "context_fn": functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    },
    "other_masks": lambda _: {"preserve_rng_state": False},
    "unchecked": lambda _: {"determinism_check": "none"},
}


@pytest.mark.parametrize("options", CHECKPOINTS)
def test_each_argument_of_checkpoint_is_honoured(target, options):
    def script(use):
        model, dial = use.model(layers()), [1.0]
        block = lambda x: nn.functional.dropout(model(x)).tanh() * dial[0]  # noqa: E731
        return gradients(use, model, lambda x: checkpoint(block, x, use_reentrant=False, **CHECKPOINTS[options](dial)))

    check(target, "step", script)


@pytest.mark.parametrize("change", ["tensor", "python", "after_forward"])
def test_a_checkpointed_function_whose_second_run_differs_runs_twice(target, change):
    def script(use):
        model, counter, numbers = use.model(layers()), torch.ones(16).to(use.device), [1.0]

        def block(x):
            if change == "tensor":
                counter.add_(1)
            elif change == "python":
                numbers.append(numbers[-1] + 1)
            return model(x * counter * numbers[-1]).tanh()

        def forward(x):
            result = checkpoint(block, x, use_reentrant=False)
            numbers[-1] += change == "after_forward"
            return result

        return gradients(use, model, forward), counter, numbers

    check(target, "step", script)


class Slotted:
    __slots__ = ("gain",)


def nested(depth):
    inner = outer = [1.0]
    for _ in range(depth):
        outer = SimpleNamespace(inner=outer)
    return outer, inner


def hidden_state(kind):
    """How to read a number, and how to change it."""
    if kind == "deep":
        outer, inner = nested(12)
        return lambda: functools.reduce(getattr, ["inner"] * 12, outer)[0], lambda: inner.__setitem__(0, 2.0)
    if kind in ("long", "too long", "array", "large array"):
        size = 1000 if kind in ("long", "array") else 200_000
        numbers = np.ones(size) if "array" in kind else [1.0] * size
        return lambda: float(numbers[-1]), lambda: numbers.__setitem__(-1, 2.0)
    if kind == "iterator":
        count = itertools.count(1)
        return lambda: next(count), lambda: None
    if kind == "generator":
        numbers = np.random.default_rng(0)
        return lambda: numbers.random(), lambda: None
    if kind == "context":
        variable = contextvars.ContextVar("gain")
        return lambda: variable.get(1.0), lambda: variable.set(2.0)
    makers = {"class": lambda: type("Settings", (), {}), "module": lambda: types.ModuleType("settings")}
    holder = (makers | {"slots": Slotted, "thread": threading.local, "layer": nn.Identity})[kind]()
    holder.gain = 1.0
    reached = nn.ModuleList([nn.Tanh(), holder]) if kind == "layer" else [holder]
    return lambda: reached[-1].gain, lambda: setattr(reached[-1], "gain", 2.0)


KINDS = "deep,long,too long,array,large array,iterator,generator,context,class,module,slots,thread,layer"


@pytest.mark.parametrize("kind", KINDS.split(","))
def test_a_checkpointed_function_follows_state_wherever_it_is_kept(cpu, kind):
    def script(use):
        model, (gain, change) = use.model(layers()), hidden_state(kind)

        def forward(x):
            result = checkpoint(lambda x: model(x * gain()).tanh(), x, use_reentrant=False)
            change()
            return result

        return gradients(use, model, forward, calls=1)

    check(cpu, "step", script)


@pytest.mark.parametrize("build", [jobs.gpt2, jobs.llama])
def test_a_transformers_layers_need_no_second_run(cpu, build, monkeypatch):
    model, verdicts, unchanged = build(), [], CheckpointRegion.unchanged
    model.gradient_checkpointing_enable({"use_reentrant": False})
    monkeypatch.setattr(
        CheckpointRegion, "unchanged", lambda region: verdicts.append(unchanged(region)) or verdicts[-1]
    )
    step = cpu.compile(lambda tokens: model(input_ids=tokens, labels=tokens).loss.backward())
    for _ in range(2):
        verdicts.clear()
        step(torch.randint(128, (2, 8)))
    assert verdicts == [True] * 4


@pytest.mark.parametrize(("gain", "runs"), [(1, 1), (2, 2)])
def test_a_setting_that_is_replaced_by_its_equal_causes_no_second_run(cpu, gain, runs, capsys):
    """TRL turns checkpointing off for its reference model, and on again, between forward and backward."""
    model, settings = layers(), SimpleNamespace(scale=functools.partial(torch.mul, other=1))

    def block(x):
        print("ran")
        return settings.scale(model(x)).tanh()

    def step(x):
        loss = checkpoint(block, x, use_reentrant=False).sum()
        settings.scale = functools.partial(torch.mul, other=gain)
        loss.backward()

    cpu.compile(step)(torch.ones(2, 16))
    assert capsys.readouterr().out.count("ran") == runs


def test_denormals_are_flushed_as_at_each_op(cpu):
    def step(x):
        torch.set_flush_denormal(True)
        flushed = x * 1e-10
        torch.set_flush_denormal(False)
        return (flushed != 0).sum(), (x * 1e-10 != 0).sum()

    x = torch.full((4,), 1e-30)
    assert on_cpu(cpu.compile(step)(x)) == on_cpu(step(x))


@every_form
def test_observers_size_their_own_buffers_and_keep_their_ranges(cpu, form):
    def script(use):
        observer = quantization.FusedMovingAvgObsFakeQuantize(
            quantization.MovingAveragePerChannelMinMaxObserver, -128, 127, ch_axis=0, dtype=torch.qint8
        )
        model = use.model(nn.Sequential(observer, layers()))
        return gradients(use, model, model, calls=3)

    check(cpu, form, script)


@every_form
def test_gradients_pass_through_packed_sequences(cpu, form):
    def script(use):
        model = use.model(nn.ModuleList([nn.Linear(16, 16), nn.GRU(16, 4)]))

        def forward(x):
            packed = rnn.pack_padded_sequence(model[0](x).view(4, 2, 16), torch.tensor([2, 4]), enforce_sorted=False)
            return rnn.pad_packed_sequence(model[1](packed)[0])[0]

        return gradients(use, model, forward)

    check(cpu, form, script)


@pytest.mark.parametrize("name", ["cholesky", "inv", "lu_factor"])
def test_a_failed_factorization_is_caught_where_it_is_called(cpu, name):
    def step(x):
        try:
            getattr(torch.linalg, name)(x * 0)
        except RuntimeError as error:
            return type(error)

    assert cpu.compile(step)(torch.eye(3)) is step(torch.eye(3)) is not None


def test_a_loss_scaler_and_the_generators_are_rolled_back_after_a_bad_label(cpu):
    def script(use):
        model, own = use.model(layers()), torch.Generator().manual_seed(1)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", growth_interval=1)

        @use.step
        def step(x, y):
            optimizer.zero_grad()
            scaler.scale(
                nn.functional.cross_entropy(model(x), y) + torch.rand(()) * torch.rand((), generator=own)
            ).backward()
            scaler.step(optimizer)
            scaler.update()

        for label in (1, 16, 2):
            with pytest.raises(IndexError) if label == 16 else contextlib.nullcontext():
                step(use.batch(), torch.full((8,), label))
        return model.state_dict(), scaler.get_scale(), torch.rand(2), torch.rand(2, generator=own)

    check(cpu, "step", script)


def test_a_buffer_that_is_rebound_after_a_failing_op_keeps_its_old_value(cpu):
    model = layers()
    model.register_buffer("mean", torch.ones(16))

    def step(x):
        picked = model(x)[torch.tensor([99])]
        model.mean = model.mean + picked[0].detach()

    with pytest.raises(IndexError):
        cpu.compile(step)(torch.ones(8, 16))
    assert model.mean.tolist() == [1] * 16


def test_a_recorded_assertion_is_never_dropped(cpu):
    with pytest.raises(RuntimeError, match="class values"):
        cpu.compile(lambda y: nn.functional.one_hot(y + 1, 3).shape)(torch.arange(3))


@pytest.mark.parametrize("wraps", [False, True])
def test_a_step_that_catches_a_budget_error_does_not_go_on_without_its_ops(cpu, wraps):
    weight = torch.zeros(4)

    def step(x):
        weight.add_(1)
        try:
            (x @ x).sum().item()
        except RuntimeError as error:
            if wraps:
                raise ValueError from error
        weight.mul_(2).add_(1)

    with pytest.raises(partitioner.BudgetError):
        cpu.compile(step, 20_000)(torch.ones(64, 64))
    assert not weight.any()


def test_the_default_generator_shows_its_true_state(target):
    def script(use):
        generator = target.generator()

        @use.step
        def step(x):
            x = nn.functional.dropout(x)
            state = generator.get_state()
            first = torch.rand(3, device=use.device)
            generator.set_state(state)
            return x, state, first, torch.rand(3, device=use.device), generator.initial_seed()

        return step(use.batch())

    check(target, "step", script)


@every_form
def test_an_outer_mode_sees_the_ops(cpu, form):
    def flops(use):
        train = use.trainer(use.model(layers()))
        train()
        with FlopCounterMode(display=False) as counter:
            train()
        return counter.get_total_flops()

    assert flops(Use(cpu, form)) == flops(Use(cpu)) > 0


def test_an_encoder_in_evaluation_treats_padding_as_in_eager(cpu):
    def script(use):
        model = use.model(nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1)).eval()
        padding = torch.tensor([[False] * 4, [False, False, True, True]])
        return use.step(torch.no_grad()(lambda x: model(x, src_key_padding_mask=padding)))(use.batch().view(2, 4, 16))

    check(cpu, "step", script)


def test_a_sobol_sequence_is_drawn_inside_a_step(cpu):
    def script(use):
        engine = torch.quasirandom.SobolEngine(4, True, seed=1)
        step = use.step(lambda: (torch.rand(4) + engine.draw(3), torch.quasirandom.SobolEngine(2, True).draw(2)))
        return step(), step()

    check(cpu, "step", script)
