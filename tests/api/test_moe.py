"""`MoE` against each paper stated with loops, against Hugging Face's Switch, and inside a budget."""

import copy
import math

import pytest
import torch
import transformers as hf
from torch import nn
from transformers.models.switch_transformers import modeling_switch_transformers as theirs

from partitioner.demo.training import eager_peak
from partitioner.nn import MoE
from support import SCALED, check_like_eager, jobs
from support.sparse_models import Sparse, step_of

ROUTERS = ["switch", "gshard", "noisy"]


# Each of these takes one group's real tokens. It gives each token's (expert, gate) pairs, best first, and the loss.


def switch(router, x, _):
    probabilities = (x @ router.weight.T).softmax(-1)
    best = [int(row.argmax()) for row in probabilities]
    loss = sum(best.count(e) / len(x) * probabilities[:, e].mean() for e in range(router.count))
    return [[(e, row[e])] for e, row in zip(best, probabilities, strict=True)], router.count * loss


def gshard(router, x, draws):
    probabilities, choices = (x @ router.weight.T).softmax(-1), []
    for row, draw in zip(probabilities, draws, strict=True):
        first, second = row.argsort(descending=True)[:2].tolist()
        gates = row[[first, second]] / (row[first] + row[second])
        choices.append([(first, gates[0])] + [(second, gates[1])] * bool(2 * gates[1] > draw))
    best = [pairs[0][0] for pairs in choices]
    loss = sum(best.count(e) / len(x) * probabilities[:, e].mean() for e in range(router.count)) / router.count
    return choices, router.count**2 * loss


def noisy(router, x, draws):
    importance, load, choices = [0.0] * router.count, [0.0] * router.count, []
    for token, draw in zip(x, draws, strict=True):
        clean, deviation = router.weight @ token, (router.noise_weight @ token).exp().log1p()
        h = clean + draw * deviation
        kept = h.argsort(descending=True)[: router.k].tolist()
        choices.append(list(zip(kept, h[kept].softmax(0), strict=True)))
        for e, gate in choices[-1]:
            importance[e] += gate
        for e in range(router.count):
            kth_of_others = torch.cat([h[:e], h[e + 1 :]]).sort(descending=True).values[router.k - 1]
            load[e] += torch.distributions.Normal(0, 1).cdf((clean[e] - kth_of_others) / deviation[e])
    totals = (torch.stack([torch.as_tensor(t, dtype=x.dtype) for t in each]) for each in (importance, load))
    return choices, sum((each.std(correction=0) / each.mean()) ** 2 for each in totals)


def by_the_paper(layer, name, x, mask):
    count, k = len(layer.experts), layer.router.k
    draws = torch.randn(*mask.shape, count, dtype=x.dtype) if name == "noisy" else torch.rand(mask.shape)
    draws = draws * layer.training
    capacity = math.ceil(k * x.shape[1] * (layer.capacity_factor or count) / count)
    y, loss, totals = torch.zeros_like(x), 0, torch.zeros(3, count, dtype=x.dtype)
    for group, real in enumerate(mask):
        tokens = real.nonzero().flatten().tolist()
        if tokens:
            choices, imbalance = globals()[name](layer.router, x[group, real], draws[group, real])
            loss += layer.balance * imbalance / len(x)
            for e, expert in enumerate(layer.experts):
                asks = (
                    (rank, t, pair) for t, own in zip(tokens, choices, strict=True) for rank, pair in enumerate(own)
                )
                queue = sorted((rank, token, gate) for rank, token, (wanted, gate) in asks if wanted == e)
                for _, token, gate in queue[:capacity]:
                    y[group, token] += gate * expert(x[group, token])
                totals[:, e] += totals.new_tensor([len(queue), len(queue[capacity:]), sum(q[2].item() for q in queue)])
    return y, (loss, *totals)


def with_gradients(layer, x, y, routing):
    loss = (y * torch.arange(y.numel()).view_as(y).sin()).sum() + 10 * routing[0]
    grads = torch.autograd.grad(loss, [x, *layer.parameters()], materialize_grads=True)
    return y, [each.to(x.dtype) for each in routing], grads


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("capacity_factor", "own_experts"), [(None, False), (0.6, False), (0.6, True), (2, True)])
@pytest.mark.parametrize(("name", "k"), [("switch", None), ("gshard", None), ("noisy", 1), ("noisy", 3)])
def test_each_router_is_its_papers(name, k, capacity_factor, own_experts, training):
    experts = [nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(5)] if own_experts else 5
    layer = MoE(6, experts, router=name, k=k, capacity_factor=capacity_factor).double().train(training)
    for param in layer.router.parameters():
        nn.init.normal_(param, std=0.5)
    x, mask = torch.randn(4, 13, 6, dtype=torch.float64, requires_grad=True), torch.rand(4, 13) > 0.2
    mask[0], mask[3] = True, False
    torch.manual_seed(1)
    got = with_gradients(layer, x, *layer(x, mask.long()))
    torch.manual_seed(1)
    torch.testing.assert_close(got, with_gradients(layer, x, *by_the_paper(layer, name, x, mask)))
    assert got[1][2].any() == (capacity_factor == 0.6) or capacity_factor == 2


def test_the_switch_layer_is_hugging_faces():
    sizes = {"d_model": 16, "d_ff": 40, "num_experts": 4, "expert_capacity": 5}
    other = theirs.SwitchTransformersSparseMLP(
        hf.SwitchTransformersConfig(**sizes, dropout_rate=0.0, router_jitter_noise=0.0)
    )
    layer, x = MoE(16, 4, hidden=40, capacity_factor=1, balance=1), torch.randn(3, 20, 16, requires_grad=True)
    layer.router.weight = other.router.classifier.weight
    for ours, expert in zip(layer.experts, other.experts.values(), strict=True):
        ours[0].weight, ours[3].weight = expert.wi.weight, expert.wo.weight
    logits, (y, routing) = other.router.classifier(x), layer(x)
    loss = theirs.load_balancing_loss_func(logits.softmax(-1), logits.argmax(-1))
    torch.testing.assert_close(with_gradients(layer, x, y, [routing.loss]), with_gradients(layer, x, other(x), [loss]))
    assert routing.dropped.sum() == (y == 0).all(-1).sum() > 0


@pytest.mark.parametrize("name", ROUTERS)
def test_the_router_is_float32_under_autocast_and_in_a_16_bit_model(name):
    layer, x = MoE(16, 8, router=name).eval(), torch.randn(2, 300, 16).bfloat16().float()
    layer.router.weight.data = torch.randn(8, 16).bfloat16().float()
    exact = layer(x)[1]
    with torch.autocast("cpu", torch.bfloat16):
        mixed = layer(x)
    for y, routing in (mixed, layer.bfloat16()(x.bfloat16())):
        assert y.dtype is torch.bfloat16
        torch.testing.assert_close(routing, exact, rtol=0, atol=0)


def test_jitter_moves_only_the_router_and_dropout_only_the_experts():
    x = torch.randn(64, 8)
    jittered, dropping = MoE(8, [nn.Identity()] * 4, jitter=0.5, capacity_factor=None), MoE(8, 4, dropout=0.5)
    (y, routing), calm = jittered(x), jittered.eval()(x)[1]
    torch.testing.assert_close(nn.functional.normalize(y), nn.functional.normalize(x))
    assert not torch.equal(routing.load, calm.load)
    (y, routing), (calm_y, calm) = dropping(x), dropping.eval()(x)
    assert torch.equal(routing.load, calm.load) and not torch.allclose(y, calm_y)


@pytest.mark.parametrize("shape", [(0, 8), (0, 3, 8), (2, 0, 8), (1, 8), (2, 3, 1, 8)])
@pytest.mark.parametrize("options", [{}, {"capacity_factor": None}, {"dropout": 0.1, "router": "noisy"}])
def test_an_expert_without_tokens_has_a_zero_gradient(shape, options):
    layer = MoE(8, 16, **options)
    y, routing = layer(torch.randn(shape))
    (y.sum() + routing.loss).backward()
    assert y.shape == shape and routing.loss.isfinite()
    assert [bool(expert[3].weight.grad.any()) for expert in layer.experts] == (routing.load > 0).tolist()


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: MoE(8, 4, router="swich"), ValueError, "Did you mean 'switch'"),
        (lambda: MoE(8, 4, k=2), ValueError, 'router="noisy" takes any k'),
        (lambda: MoE(8, 1, router="gshard"), ValueError, "at least that many"),
        (lambda: MoE(8, 2, router="noisy"), ValueError, "more experts than k"),
        (lambda: MoE(8, 10**9), ValueError, "up to 16,384"),
        (lambda: MoE(8, []), ValueError, "experts must be 1 or more"),
        (lambda: MoE(8, 4.0), TypeError, "experts must be a whole number"),
        (lambda: MoE(8, "4"), TypeError, "experts must be a whole number"),
        (lambda: MoE(8, nn.Sequential(nn.Linear(8, 8), nn.ReLU())), TypeError, "a list of modules"),
        (lambda: MoE(8, [nn.Linear(8, 8)], dropout=0.1), ValueError, "Build them into your own"),
        (lambda: MoE(8, 4, capacity_factor=0), ValueError, "None drops none"),
        (lambda: MoE(8, 4, capacity_factor=math.nan), ValueError, "capacity_factor must be"),
        (lambda: MoE(8, 4, jitter=1), ValueError, "less than 1"),
        (lambda: MoE(8, 4)(torch.ones(3, 7)), ValueError, r"takes \[..., tokens, 8\], not \[3, 7\]"),
        (lambda: MoE(8, 4)(torch.ones(2, 3, 8), torch.ones(3)), ValueError, r"mask must be \[2, 3\]"),
    ],
)
def test_bad_input(make, kind, message):
    with pytest.raises(kind, match=message):
        make()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"router": "gshard", "dropout": 0.2, "jitter": 0.01}, {"router": "noisy", "capacity_factor": None}],
    ids=ROUTERS,
)
def test_it_trains_as_in_eager_at_every_budget(target, options):
    def run(wrap):
        model = target.model(Sparse(**options))
        step = wrap(step_of(model, jobs.adamw(model.parameters())))
        return [step(x.to(target.device)) for x in torch.randn(3, 2, 24, 32)], model.state_dict()

    check_like_eager(target, run)


@pytest.mark.parametrize("name", ROUTERS)
def test_with_a_capacity_a_step_is_one_graph_whatever_the_routing(cpu, name):
    model = Sparse(router=name)
    step = cpu.compile(step_of(model, jobs.adamw(model.parameters())))
    built = []
    for x in torch.randn(6, 2, 24, 32):
        step(x)
        built.append(step.stats.plans_built)
    assert len(step.plan.parts) == 1 and built[2] == built[-1]


@pytest.mark.slow
def test_experts_of_eight_times_the_budget_train_and_each_has_its_own_place(cpu):
    model, batches = Sparse(64, 16), torch.randn(3, 2, 16, 64)
    budget = sum(param.nbytes for layer in model.layers for param in layer.experts.parameters()) // 8
    models = copy.deepcopy(model), model
    eager, step = (step_of(each, jobs.adamw(each.parameters())) for each in models)
    step = cpu.compile(step, budget)
    torch.testing.assert_close([step(x) for x in batches], [eager(x) for x in batches], rtol=1e-4, atol=1e-5)
    jobs.assert_same_weights(*models)
    cpu.check_peak(step, budget)
    plan = cpu.compile(step.__wrapped__, 28 * budget, hardware=SCALED).dry_run(batches[0])
    on_host = {"lives in host RAM" in plan.explain(f"layers.1.experts.{e}.0.weight") for e in range(16)}
    assert on_host == {True, False}


HUGGING_FACE = {
    "mixtral": lambda **options: hf.MixtralForCausalLM(
        hf.MixtralConfig(
            vocab_size=64, hidden_size=32, intermediate_size=96, num_hidden_layers=4, num_attention_heads=4,
            num_key_value_heads=2, num_local_experts=6, output_router_logits=True, use_cache=False, **options,
        )
    ),
    "switch": lambda: hf.SwitchTransformersForConditionalGeneration(
        hf.SwitchTransformersConfig(
            vocab_size=64, d_model=32, d_ff=96, d_kv=8, num_heads=4, num_experts=6, expert_capacity=4, num_layers=2,
            num_decoder_layers=2, num_sparse_encoder_layers=2, num_sparse_decoder_layers=2, decoder_start_token_id=0,
        )
    ),
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "options"), [("mixtral", {}), ("mixtral", {"experts_implementation": "eager"}), ("switch", {})], ids=str
)
@pytest.mark.slow
def test_hugging_faces_sparse_models_train_in_a_third_of_eagers_peak(cpu, name, options):
    def training():
        torch.manual_seed(0)
        model = HUGGING_FACE[name](**options)
        return model, jobs.language_step(model, jobs.adamw(model.parameters()), 1), torch.randint(64, (3, 4, 16))

    reference, step, batches = training()
    with eager_peak(reference, torch.device("cpu")) as peak:
        want = [step(batch) for batch in batches]
    model, step, _ = training()
    step = cpu.compile(step, peak() // 3)
    torch.testing.assert_close([step(batch) for batch in batches], want, rtol=1e-4, atol=1e-5)
    jobs.assert_same_weights(model, reference)
    cpu.check_peak(step, peak() // 3)
