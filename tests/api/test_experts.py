"""Experts one at a time: what is fetched, what stays, what runs on the CPU, and that training is the same."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from transformers.integrations import moe as hugging_faces

import partitioner
from partitioner.nn import MoE
from partitioner.passes.cost import cards
from support import SCALED, assert_same, jobs, slow, smallest_budget
from support.mixtures import OWN, freeze_experts, layer_bytes, mixture, stacks, trainer
from support.sparse_models import Sparse, step_of

EXPERTS, WIDTH = 16, 128
MATRIX = WIDTH * WIDTH * 4


def like_eager(target, model, budget, lengths=(16,) * 7, reference=None, **options):
    """The number of plans that had been built after each step."""
    reference, built = target.model(reference or copy.deepcopy(model)), []
    eager, want = trainer(reference), []
    batches = [torch.randint(3, 64, (2, length)) for length in lengths]
    want = [eager(batch.to(target.device)).item() for batch in batches]
    weights = {name: weight.cpu() for name, weight in reference.state_dict().items()}
    del eager, reference
    budget += target.fixed_bytes()
    step = target.compile(trainer(partitioner.place(model, target.name)), budget, **options)
    for batch, loss in zip(batches, want, strict=True):
        assert step(batch.to(target.device)).item() == pytest.approx(loss, rel=1e-5)
        built.append(step.stats.plans_built)
    torch.testing.assert_close({k: v.cpu() for k, v in model.state_dict().items()}, weights, rtol=1e-4, atol=2e-5)
    target.check_peak(step, budget)
    assert "only the experts that have tokens" in str(step.plan)
    return built


@pytest.mark.parametrize("name", ["qwen3_moe", *(slow(name) for name in OWN if name != "qwen3_moe")])
def test_hugging_faces_mixtures_train_in_half_of_one_layers_experts_with_one_plan(cpu, name):
    model = mixture(name)
    built = like_eager(cpu, model, layer_bytes(model) // 2)
    assert built[4] == built[-1]


def test_a_loop_over_the_experts_fits_under_one_stack_although_some_have_no_rows(cpu):
    def looped(model):
        def step(x, sizes):
            parts = zip(x.split(sizes), model["stack"], strict=True)
            (loss := torch.cat([rows @ matrix for rows, matrix in parts]).square().mean()).backward()
            return loss.detach(), x.grad

        return step

    model = nn.ParameterDict({"stack": nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH), requires_grad=False)})
    eager, step = looped(copy.deepcopy(model)), cpu.compile(looped(partitioner.place(model, "virtual")), 4 * MATRIX)
    for sizes in ([3, 0] * 8, [3, 0] * 8, [3, 0] * 8, [2, 0] * 8, [3, 2] * 8, [0, 3] * 8):
        x = torch.randn(sum(sizes), WIDTH)
        assert_same(step(x.clone().requires_grad_(), sizes), eager(x.requires_grad_(), sizes), exact=False)
    cpu.check_peak(step, 4 * MATRIX)


@pytest.mark.slow
def test_lengths_may_vary(cpu):
    model = freeze_experts(mixture("mixtral"))
    built = like_eager(cpu, model, layer_bytes(model) // 2, (16, 16, 16, 16, 15, 13, 14, 12, 11))
    assert built[-1] <= built[3] + 2


@pytest.mark.slow
def test_on_a_card_that_has_no_grouped_kernel(cpu, monkeypatch):
    monkeypatch.setattr(hugging_faces, "_can_use_grouped_mm", lambda *_: False)
    for model in (mixture("mixtral"), freeze_experts(mixture("mixtral"))):
        like_eager(cpu, model, layer_bytes(model) // 2, (16,) * 3)


class Routed(nn.Module):
    """Rows that are in order of expert already, through two stacks."""

    def __init__(self, width=WIDTH, trained=False):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))
        self.stacks = nn.ParameterList(torch.randn(EXPERTS, width, width) / width**0.5 for _ in range(2))
        self.stacks.requires_grad_(trained)

    def forward(self, x, counts):
        x = x * self.scale
        for stack in self.stacks:
            x = nn.functional.grouped_mm(x, stack.mT, offs=counts.cumsum(0, dtype=torch.int32)).tanh()
        return x.square().mean()


def routed_step(model):
    optimizer = torch.optim.SGD([param for param in model.parameters() if param.requires_grad], 0.5)

    def step(x, counts):
        loss = model(x, counts)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def among(experts, rows=16):
    counts = torch.bincount(torch.tensor(experts).repeat(rows)[:rows], minlength=EXPERTS)
    return torch.randn(rows, WIDTH), counts


def both(target, budget, trained=False, **options):
    """A step that checks itself against eager, and returns the matrices' worth of bytes that it has fetched."""
    model = Routed(trained=trained)
    eager = routed_step(copy.deepcopy(model))
    step = target.compile(routed_step(partitioner.place(model, target.name)), budget, **options)

    def fetched(x, counts):
        assert_same(step(x, counts), eager(x, counts), exact=False)
        target.check_peak(step, budget)
        return round(step.stats.bytes_to_device / MATRIX)

    fetched.step = step
    return fetched


def test_the_bytes_fetched_follow_the_experts_that_have_rows(cpu):
    fetched = both(cpu, 2 * MATRIX)  # which leaves no expert room to stay
    for _ in range(3):
        fetched(*among([0]))
    built = fetched.step.stats.plans_built
    assert [fetched(*among(range(3, 3 + count))) for count in (1, 5, 2, 13)] == [4, 20, 8, 52]
    assert fetched.step.stats.plans_built == built


def test_the_busiest_experts_stay_and_give_way_to_busier_ones(cpu):
    fetched = both(cpu, 10 * MATRIX)
    for busy in ([1, 2], [8, 9]):
        rare = [fetched(*among([*busy, 10 + step % 6])) for step in range(12)]
        assert rare[-1] <= 4 and fetched(*among(busy)) == 0
    assert fetched.step.stats.peak_bytes <= fetched.step.plan.peak_bytes


def test_no_expert_that_has_stayed_outlives_its_weights(cpu):
    model, (x, counts) = partitioner.place(Routed(), "virtual"), among([1, 2])
    step = cpu.compile(lambda: model(x, counts).detach(), 10 * MATRIX)
    before = [step() for _ in range(3)]
    assert cpu.owner().device.experts.nbytes
    other = Routed()
    model.load_state_dict(partitioner.place(copy.deepcopy(other), "virtual").state_dict())
    assert_same(step(), other(x, counts).detach(), exact=False)
    with torch.no_grad():
        model.stacks[1][1:3].zero_()
    assert step() == 0 != before[0]
    partitioner.release(model)
    assert cpu.owner().device.experts.nbytes == 0


@pytest.mark.parametrize("trained", [False, True])
def test_an_expert_with_few_rows_runs_on_the_cpu_where_that_is_quicker(cpu, trained):
    x, counts = torch.randn(80, WIDTH), torch.tensor([1, 2, 77] + [0] * (EXPERTS - 3))
    fast = dataclasses.replace(SCALED, link_bytes_per_second=1e12, cpu_bytes_per_second=1e11)
    moved = []
    for hardware in (SCALED, fast):
        fetched = both(cpu, 4 * MATRIX, trained, hardware=hardware)
        moved.append([fetched(x, counts) for _ in range(3)][-1])
    assert moved[0] < moved[1] and (trained or moved[0] <= 5 < 12 <= moved[1])


@pytest.mark.parametrize("trained", [False, True])
def test_experts_come_from_the_disk_and_their_gradients_go_there(tiered, trained):
    model, batches = Routed(trained=trained), [among(range(step, 9 + step)) for step in range(3)]
    reference = copy.deepcopy(model)
    want = [routed_step(reference)(*batch) for batch in batches]

    def attempt(budget):
        placed = partitioner.place(copy.deepcopy(model), tiered.name)
        step = tiered.compile(routed_step(placed), budget)
        got = [step(*(tensor.to(tiered.device) for tensor in batch)).cpu() for batch in batches]
        tiered.check_peak(step, budget)
        return got, {name: weight.cpu() for name, weight in placed.state_dict().items()}

    budget, results = smallest_budget(attempt)
    assert budget - tiered.fixed_bytes() < EXPERTS * MATRIX
    torch.testing.assert_close(results, (want, dict(reference.state_dict())))


@pytest.mark.parametrize(("option", "sizes"), [("weights4", {}), slow("weights8", {"hidden_size": 72})], ids=str)
def test_quantized_experts_are_decoded_one_at_a_time(cpu, option, sizes):
    """With the second sizes, an expert's codes begin inside a block."""
    sizes |= {"moe_intermediate_size": 132} if sizes else {}
    model = freeze_experts(mixture("qwen3_moe", **sizes))
    coded = copy.deepcopy(model)
    cpu.compile(lambda: coded(torch.ones(1, 2, dtype=torch.long)).logits.detach(), keep={option})()
    partitioner.release(coded)
    assert all(
        0 < (ours - theirs).abs().max() < 0.02 for ours, theirs in zip(stacks(model), stacks(coded), strict=True)
    )
    like_eager(cpu, model, layer_bytes(model) // 4, (8,) * 3, coded, keep={option})


@pytest.mark.gpu
def test_on_a_card_in_less_than_one_stack(cuda):
    model, budget = Routed(1024), cuda.fixed_bytes() + (48 << 20)
    eager = routed_step(copy.deepcopy(model))
    step = cuda.compile(routed_step(partitioner.place(model, "cuda")), budget)
    for number in range(6):
        x, counts = torch.randn(16, 1024), among([1, 2, 3 + number])[1]
        assert_same(step(x.cuda(), counts.cuda()).cpu(), eager(x, counts), exact=False)
    cuda.check_peak(step, budget)
    assert step.stats.bytes_to_device < 10 * (4 << 20) and cuda.owner().device.experts.nbytes


@pytest.mark.parametrize(("autocast", "trained"), [(False, False), slow(True, True)])
def test_our_layer_without_a_capacity_has_one_plan_and_moves_only_experts_with_tokens(cpu, autocast, trained):
    model = Sparse(64, 32, capacity_factor=None, dropout=0.1)
    for layer in model.layers:
        layer.experts.requires_grad_(trained)
    reference, budget = copy.deepcopy(model), sum(p.nbytes for p in model.layers[0].experts.parameters()) // 8

    def training(each):
        each.forward = torch.autocast("cpu", torch.bfloat16, enabled=autocast)(each.forward)
        return step_of(each, jobs.adamw(each.parameters()))

    eager, step, built = training(reference), cpu.compile(training(partitioner.place(model, "virtual")), budget), []
    for seed, x in enumerate(torch.randn(7, 1, 4, 64)):
        torch.manual_seed(seed)
        want = eager(x)
        torch.manual_seed(seed)
        assert_same(step(x), want, exact=False)
        built.append(step.stats.plans_built)
    cpu.check_peak(step, budget)
    assert built[4] == built[-1] and len(step.plan.parts) == 1
    assert trained or step.stats.bytes_to_device < 5 * budget  # each pass over all the experts would be 16 times it


def test_our_layer_calls_an_expert_that_someone_has_hooked_or_wrapped():
    moe, x, seen = MoE(8, 3, capacity_factor=None), torch.randn(2, 9, 8, dtype=torch.float32), []
    want = moe(x)[0]
    moe.experts[1][0].register_forward_hook(lambda *_: seen.append(True))
    torch.testing.assert_close(moe(x)[0], want)
    assert seen == [True]


def test_our_layers_products_have_second_derivatives():
    moe = MoE(4, 3, hidden=5, router="gshard", capacity_factor=None, dtype=torch.float64).eval()
    names, weights = zip(*moe.experts.named_parameters("experts"), strict=True)
    mask, x = torch.tensor([[1, 1, 0, 1, 1]]), torch.randn(1, 5, 4, dtype=torch.float64, requires_grad=True)

    def run(x, *weights):
        return torch.func.functional_call(moe, dict(zip(names, weights, strict=True)), (x, mask))[0]

    assert moe.experts.run_as_one and torch.autograd.gradgradcheck(run, (x, *weights), fast_mode=True)


def test_a_plan_with_few_tokens_is_not_under_its_bound():
    with torch.device("meta"):
        model = freeze_experts(mixture("qwen3_moe", hidden_size=2048, moe_intermediate_size=768, num_experts=128))
    step = partitioner.compile(trainer(model), budget="1GiB", hardware=cards.PROFILES["rtx4090"])
    plan = step.dry_run(torch.ones(1, 16, dtype=torch.long))
    assert plan.lower_bound_seconds <= plan.seconds < 2 * layer_bytes(model) / 25e9  # one pass that fetched them all
