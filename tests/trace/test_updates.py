"""Every option of Adam, AdamW and SGD takes our kernels, on the device and on the CPU."""

import copy

import pytest
import torch
from torch import nn

from partitioner.runtime.backends import cuda as cuda_back_end
from partitioner.runtime.kernels import updates
from partitioner.trace.tensors.tensor import version_of
from support import assert_same, check_like_eager, mlp, needs_the_stand_in, on_cpu, plain_step, steps_of

OPTIONS = [
    ("AdamW", {"fused": True}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1, "betas": (0.9, 0.5)}),
    ("AdamW", {"maximize": True, "amsgrad": True, "fused": True, "betas": (0.9, 0.5)}),
    ("AdamW", {"lr": "tensor"}),
    ("AdamW", {"capturable": True, "lr": "tensor"}),
    ("SGD", {"maximize": True, "momentum": 0.9, "nesterov": True}),
    ("SGD", {"fused": True, "momentum": 0.9, "dampening": 0.1, "lr": "tensor"}),
]


def make(target, name, options, model):
    if target.device.type != "cuda" and options.get("capturable"):
        pytest.skip("PyTorch allows it only on a GPU")
    if target.device.type == "other" and options.get("fused"):
        pytest.skip("PyTorch has no fused kernel for this device")
    lr = torch.tensor(1e-2, device=target.device if options.get("capturable") else "cpu")
    return getattr(torch.optim, name)(model.parameters(), **options | {"lr": lr if "lr" in options else 1e-2})


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_options_match_eager_on_both_sides(target, name, options):
    sides = set()

    def run(wrap):
        model = target.model(mlp(3, 128))
        optimizer = make(target, name, options, model)
        step = wrap(plain_step(model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7), clip=1.0))
        losses = [step(*target.batch(16, 128)) for _ in range(4)]
        if hasattr(step, "plan"):
            ops = [(s.op, s.host) for s in steps_of(step.plan)]
            sides.update(host for op, host in ops if op.facts.update)
            assert not any(op.facts.name.startswith(("_fused", "addcdiv", "_foreach_addcdiv")) for op, _ in ops)
        return losses, [t for entry in optimizer.state.values() for _, t in sorted(entry.items()) if t.numel() != 128]

    check_like_eager(target, run)
    assert sides == {True, False}


def test_a_count_on_the_device_is_no_sync_and_survives_a_checkpoint(target):
    def run(wrap):
        torch.manual_seed(0)
        model = target.model(mlp(2))
        optimizer = make(target, "AdamW", {"fused": True}, model)
        step = wrap(plain_step(model, optimizer))
        for call in range(6):
            step(*target.batch())
            assert call == 4 or "syncs" not in str(getattr(step, "plan", ""))
            if call == 1:
                saved = copy.deepcopy(optimizer.state_dict())
            if call == 3:
                optimizer.load_state_dict(saved)
        return on_cpu(([entry["step"] for entry in optimizer.state.values()], list(model.parameters())))

    got = run(target.compile)
    assert_same(got, run(lambda step: step), exact=False)
    assert set(map(float, got[0])) == {4}


@pytest.mark.parametrize("unscale", [False, True])
def test_a_grad_scaler_with_a_fused_optimizer(target, unscale):
    def run(wrap):
        model = target.model(mlp(2))
        optimizer = make(target, "AdamW", {"fused": True}, model)
        scaler = torch.amp.GradScaler(target.device.type, init_scale=1024)

        @wrap
        def step(x, y, factor):
            optimizer.zero_grad()
            scaler.scale(nn.functional.cross_entropy(model(x), y) * factor).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()

        for factor in (1.0, float("inf"), 1.0):
            step(*target.batch(), factor)
        counts = [entry["step"] for entry in optimizer.state.values()]
        return counts, scaler.get_scale(), model[-1].weight, model[-1].weight.grad

    check_like_eager(target, run)


@pytest.mark.parametrize("options", [{"fused": True}, {"amsgrad": True}, {"maximize": True}], ids=str)
def test_state8_is_kept_with_any_option(target, options):
    model = target.model(mlp(2, 128))
    optimizer = make(target, "AdamW", options, model)
    step = target.compile(plain_step(model, optimizer), keep={"state8"})
    losses = [float(step(*batch)) for batch in [target.batch(16, 128)] * 4]
    assert version_of(optimizer.state[model[0][0].weight]["exp_avg_sq"]).value.coding is not None
    assert (losses[3] > losses[0]) == ("maximize" in options)


def test_neighbouring_updates_and_norms_share_a_launch(cpu):
    model = mlp(6)
    step = cpu.compile(plain_step(model, torch.optim.AdamW(model.parameters(), foreach=True), clip=1.0))
    for _ in range(2):
        step(*cpu.batch())
    steps = [step for step in steps_of(step.plan) if step.op.facts.update or step.op.facts.per_item]
    assert len(steps) == 2 * 26 and sum(not step.joined for step in steps) == 2
    assert not any(step.scratch for step in steps)


def test_a_list_op_whose_first_argument_is_a_number(target):
    def run(wrap):
        step = wrap(lambda *tensors: torch._foreach_pow(0.9, [t * 1 for t in tensors]))
        return step(*(torch.randn(size).to(target.device) for size in (3, 4, 5)))

    check_like_eager(target, run)


@pytest.mark.gpu
@needs_the_stand_in
@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_a_step_that_fits_makes_no_more_launches_than_eager(cuda, standin, monkeypatch, options, triton):
    for module in (updates, cuda_back_end):
        monkeypatch.setattr(module, "triton_compiles", lambda device: triton)

    def run(wrap):
        torch.manual_seed(0)
        model = mlp(8).cuda()
        step = wrap(plain_step(model, torch.optim.AdamW(model.parameters(), **options), clip=1.0))
        for _ in range(3):
            batch = cuda.batch()
            with standin.counting() as moved:
                step(*batch)
        return moved, on_cpu(list(model.parameters()))

    (ours, got), (eager, want) = run(cuda.compile), run(lambda step: step)
    assert_same(got, want)
    assert ours.get("triton_launches", 0) == triton
    assert ours["launches"] <= eager["launches"] + (0 if triton else 3)
