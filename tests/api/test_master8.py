"""Weights in 24 bits: the format, the optimizers' `master_weights="8bit"`, and the lossy option."""

import copy

import pytest
import torch
from torch import nn

import partitioner
from partitioner import optim
from partitioner.passes.cost import cards
from partitioner.runtime.kernels import split, split_cpu, updates_cpu
from partitioner.trace.tensors.tensor import version_of
from stored import make
from support import TESTS, jobs, mlp, plain_step, smallest_budget, split_cases


def test_24_bits_keep_16_of_precision_and_round_to_their_own_bfloat16():
    values = split_cases.weights(100_000)
    high, low = split.split(values)
    whole, finite = split.joined(high, low), high.isfinite()
    torch.testing.assert_close(high, values.bfloat16(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(whole[finite], values[finite], rtol=2**-15, atol=0)
    torch.testing.assert_close(split.split(whole), (high, low), rtol=0, atol=0, equal_nan=True)
    assert not split.joined(torch.zeros_like(high), low).any()  # a stale correction


@pytest.mark.parametrize("case", split_cases.UPDATES, ids=str)
def test_the_cpu_kernels_equal_their_twins(case):
    split_cases.check_updates(updates_cpu.update_many, *case, sizes=(200_001, 300))
    split_cases.check_decode(split_cpu)


def descend(kind, steps=200, **options):
    """Each step is far below a bfloat16's last place."""
    param = nn.Parameter(torch.ones(80, 64, dtype=torch.bfloat16))
    optimizer = kind([param], lr=2e-4, **options)
    for _ in range(steps):
        param.grad = torch.ones_like(param)
        optimizer.step()
    return param, optimizer


@pytest.mark.parametrize("kind", [optim.Adam, optim.Adam8bit, optim.SGD])
def test_small_steps_add_up(kind):
    assert (descend(kind)[0] == 1).all()
    torch.testing.assert_close(descend(kind, master_weights="8bit")[0].float().mean().item(), 0.96, rtol=0, atol=0.003)


def test_with_8_bit_moments_a_parameter_takes_under_7_1_bytes():
    param, optimizer = descend(optim.AdamW8bit, 1, master_weights="8bit")
    assert sum(tensor.nbytes for tensor in (param, param.grad, *optimizer.state[param].values())) <= 7.1 * param.numel()


@pytest.mark.parametrize(("saved", "loaded"), [(True, "8bit"), ("8bit", True), ("8bit", "8bit"), ("8bit", False)])
def test_each_form_resumes_the_other_whichever_is_loaded_first(saved, loaded):
    param, optimizer = descend(optim.Adam, 7, master_weights=saved)
    state, weight = copy.deepcopy((optimizer.state_dict(), param.detach()))
    assert state["partitioner_format"] == (2 if saved == "8bit" else 1)
    other = nn.Parameter(torch.zeros_like(param))
    resumed = optim.Adam([other], master_weights=loaded)
    resumed.load_state_dict(state)
    other.data.copy_(weight)
    other.grad = param.grad
    resumed.step()
    entry = resumed.state[other]
    assert entry.keys() & {"master", "master_8bit"} == {True: {"master"}, "8bit": {"master_8bit"}, False: set()}[loaded]
    if loaded:
        whole = entry["master"] if loaded is True else split.joined(other.detach(), entry["master_8bit"])
        torch.testing.assert_close(whole.mean().item(), 1 - 8 * 2e-4, rtol=0, atol=3e-5)


def test_a_correction_survives_a_trip_through_torchs_optimizer():
    param, optimizer = descend(optim.Adam, 7, master_weights="8bit")
    theirs, again = torch.optim.Adam([param]), optim.Adam([param], master_weights="8bit")
    theirs.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    again.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(again.state[param]["master_8bit"], optimizer.state[param]["master_8bit"])


def test_format_2_still_loads():
    saved = torch.load(TESTS / "stored" / "optimizer-2.pt")
    params = [nn.Parameter(weight.clone()) for weight in saved["before"]]
    optimizer = optim.AdamW8bit(params, master_weights="8bit")
    optimizer.load_state_dict(saved["optimizer"])
    make.give_gradients(params, 3)
    optimizer.step()
    assert saved["optimizer"]["partitioner_format"] == 2
    torch.testing.assert_close([param.detach() for param in params], saved["after"], rtol=0, atol=0)


def test_bad_input():
    with pytest.raises(ValueError, match='must be True, False or "8bit"'):
        optim.Adam([nn.Parameter(torch.ones(1))], master_weights="int8")
    with pytest.raises(ValueError, match='must be True, False or "8bit"'):
        optim.Adam([nn.Parameter(torch.ones(1))], master_weights=8)


def training(target, dtype, optimizer, wrap):
    torch.manual_seed(0)
    model = target.model(mlp(2, 128).to(dtype))
    optimizer = optimizer(model.parameters())
    step, batches = wrap(plain_step(model, optimizer, clip=1.0)), [target.batch(16, 128) for _ in range(4)]
    losses = [step(x.to(dtype), y).item() for x, y in batches]
    return model, optimizer, step, losses


def test_the_option_keeps_float32_weights_in_three_bytes_at_every_budget(tiered, small_pieces):
    reference, *_, want = training(tiered, torch.float32, jobs.adamw, lambda step: step)
    weights = {name: weight.cpu() for name, weight in reference.state_dict().items()}
    del reference, _

    def attempt(budget):
        model, _, step, got = training(
            tiered, torch.float32, jobs.adamw, lambda step: tiered.compile(step, budget, keep={"master8"})
        )
        assert got == pytest.approx(want, rel=1e-3) and len(step.plan.lossy["master8"]) == 2
        assert version_of(model[0][0].weight).nbytes == 3 * 128 * 128
        ours = {name: weight.cpu() for name, weight in model.state_dict().items()}
        torch.testing.assert_close(ours, weights, rtol=0, atol=3e-4)
        assert not (ours["0.0.weight"].view(torch.int32) & 255).any()
        tiered.check_peak(step, budget)

    attempt(1 << 30)
    smallest_budget(attempt)


def test_the_option_shrinks_our_optimizers_master_copy(target, tmp_path):
    def run(master, wrap):
        return training(target, torch.bfloat16, lambda params: optim.AdamW(params, master_weights=master), wrap)

    model, optimizer, _, got = run(True, lambda step: target.compile(step, keep={"master8", "state8"}))
    assert got == pytest.approx(run("8bit", lambda step: step)[-1], rel=2e-2)
    assert "master_8bit" in optimizer.state[model[0][0].weight] and "master" in optimizer.state[model[0][0].bias]
    other, resumed, *_ = run(True, target.compile)
    partitioner.checkpoint.save(tmp_path, model=model, optimizer=optimizer)
    partitioner.checkpoint.load(tmp_path, model=other, optimizer=resumed)
    ours, theirs = (each.state_dict()["state"][0]["master_8bit"].cpu() for each in (optimizer, resumed))
    assert ours.any() and torch.equal(ours, theirs)


def test_a_write_in_the_step_is_honoured(cpu):
    model, optimizer, *_ = training(cpu, torch.float32, jobs.adamw, lambda step: step)
    inner = plain_step(model, optimizer)

    def clamping(x, y):
        inner(x, y)
        with torch.no_grad():
            model[0][0].weight.clamp_(-0.03125, 0.03125)

    step = cpu.compile(clamping, keep={"master8"})
    for _ in range(3):
        step(*cpu.batch(16, 128))
    assert model[0][0].weight.abs().max() == 0.03125 and version_of(model[0][0].weight).nbytes == 3 * 128 * 128


@pytest.mark.slow
def test_the_solver_takes_it_where_ram_is_short():
    with torch.device("meta"):
        model = mlp(8, 4096)
    step = plain_step(model, jobs.adamw(model.parameters()))
    batch, numel = (torch.ones(64, 4096), torch.ones(64).long()), sum(p.numel() for p in model.parameters())
    options = {"budget": "300MiB", "host_budget": int(5.6 * numel), "hardware": cards.PROFILES["rtx4090"]}
    plans = [
        partitioner.compile(step, allow=allowed, **options).dry_run(*batch)
        for allowed in ({"state8"}, {"state8", "master8"})
    ]
    assert plans[1].lossy["master8"] and plans[1].seconds < plans[0].seconds
