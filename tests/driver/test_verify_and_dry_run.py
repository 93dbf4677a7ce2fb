import copy
import itertools

import pytest
import torch
from torch import nn

import partitioner
from partitioner.runtime.kernels import updates_cpu
from support import AMPLE, assert_same, mlp, on_cpu, plain_step
from support.random_models import script


@pytest.mark.parametrize("seed", range(4))
def test_verify_passes_correct_schedules_and_changes_nothing(target, seed):
    budget = 250_000 + target.fixed_bytes()
    got = script(seed, target, lambda step: target.compile(step, budget, verify=True))
    assert_same(got, script(seed, target, lambda step: step), exact=False)


def test_verify_catches_a_wrong_update(monkeypatch):
    model = mlp(2, 128)
    step = plain_step(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    monkeypatch.setattr(updates_cpu, "update_tile", lambda *args: None)
    with pytest.raises(partitioner.UnsupportedError, match=r"the result of adam \(__init__.py:\d+\) differs"):
        partitioner.compile(step, budget=200_000, device="virtual", verify=True)(
            torch.randn(8, 128), torch.randint(10, (8,))
        )


def test_verify_catches_a_kernel_with_hidden_state():
    counter = itertools.count()

    @torch.library.custom_op("tests::counting", mutates_args=())
    def counting(x: torch.Tensor) -> torch.Tensor:
        return x + next(counter)

    counting.register_fake(torch.empty_like)
    with pytest.raises(partitioner.UnsupportedError, match=r"tests\.counting"):
        partitioner.compile(lambda x: counting(x), device="virtual", verify=True)(torch.ones(2))


def training(device):
    with torch.device(device):
        model = nn.Sequential(nn.BatchNorm1d(64), mlp(6, dropout=0.1))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return model, optimizer, scheduler, plain_step(model, optimizer, scheduler, clip=1.0)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("budget", [AMPLE, 700_000])
def test_a_dry_run_predicts_the_steady_call_and_leaves_no_trace(budget, steps_before):
    model, optimizer, scheduler, step = training("cpu")
    step = partitioner.compile(step, budget=budget, device="virtual")
    x, y = torch.randn(256, 64), torch.randint(10, (256,))

    def state():
        grads = [p.grad is None for p in model.parameters()]
        return on_cpu([model.state_dict(), optimizer.state_dict()["state"], grads, torch.get_rng_state(),
                       optimizer.param_groups[0]["lr"], scheduler.last_epoch])  # fmt: skip

    for _ in range(steps_before):
        step(x, y)
    before = state()
    plan = step.dry_run(x, y)
    assert_same(state(), before)
    for _ in range(5):
        step(x, y)
    assert plan.peak_bytes == pytest.approx(step.plan.peak_bytes, rel=0.02)
    assert plan.seconds == pytest.approx(step.plan.seconds, rel=0.05)


@pytest.mark.parametrize("inputs", ["cpu", "meta"])
def test_a_dry_run_of_a_model_on_meta(inputs):
    plans = []
    for device in ("cpu", "meta"):
        model, optimizer, _, step = training(device)
        where = inputs if device == "meta" else "cpu"
        batch = torch.zeros(256, 64, device=where), torch.zeros(256, dtype=torch.long, device=where)
        plans.append(partitioner.compile(step, budget=AMPLE).dry_run(*batch))
    assert plans[1].peak_bytes == pytest.approx(plans[0].peak_bytes, rel=0.05)
    assert all(type(p) is nn.Parameter and p.is_meta and p.grad is None for p in model.parameters())
    assert all(type(t) is torch.Tensor and t.device.type in ("meta", inputs) for t in (*model.buffers(), *batch))
    assert not optimizer.state


def test_a_dry_run_computes_what_inputs_decide_and_names_what_it_assumes():
    model, seen = mlp(1), []
    before = copy.deepcopy(model.state_dict())

    @partitioner.compile(device="virtual")
    def step(x, mask):
        seen.append(int((mask * 2).sum()))
        loss = model(x).sum()
        seen.append(bool(loss.isfinite()))
        loss.backward()

    plan = step.dry_run(torch.ones(2, 64), torch.tensor([1, 0, 1]))
    assert seen == [4, True]
    assert str(plan).count("assumed") == 1
    assert (
        f"assumed True for the value read at test_verify_and_dry_run.py:{step.__wrapped__.__code__.co_firstlineno + 4}"
        in str(plan)
    )
    assert_same(model.state_dict(), before)


def test_a_dry_run_names_the_smallest_budget():
    _, _, _, step = training("cpu")
    batch = torch.randn(256, 64), torch.randint(10, (256,))
    with pytest.raises(partitioner.BudgetError) as caught:
        partitioner.compile(step, budget=1, device="virtual").dry_run(*batch)
    partitioner.compile(step, budget=caught.value.minimum_bytes, device="virtual")(*batch)


@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.ASGD])
def test_a_dry_run_leaves_an_optimizers_numbers_and_the_choice_of_device_alone(kind):
    def run(dry):
        torch.manual_seed(0)
        model = mlp(1)
        step = partitioner.compile(plain_step(model, kind(model.parameters(), foreach=True)), hardware="t4")
        batch = torch.randn(8, 64), torch.randint(10, (8,))
        for _ in range(2):
            if dry:
                step.dry_run(*batch)
            step(*batch)
        return on_cpu(model.state_dict()), step.plan.summary.device

    (got, device), (want, usual) = run(dry=True), run(dry=False)
    assert device == usual
    assert_same(got, want)


def test_a_dry_run_leaves_a_lazy_module_lazy():
    model = nn.LazyLinear(4)
    with pytest.raises(partitioner.UnsupportedError, match=r"LazyLinear.*Call the model once"):
        partitioner.compile(lambda x: model(x), device="virtual").dry_run(torch.ones(2, 4))
    assert model.has_uninitialized_params()


def test_a_dry_run_undoes_a_resize():
    model = nn.Module()
    model.register_buffer("seen", torch.ones(2))
    partitioner.place(model, "virtual")
    partitioner.compile(lambda: model.seen.resize_(400).zero_().sum(), device="virtual").dry_run()
    assert model.seen.tolist() == [1, 1]
