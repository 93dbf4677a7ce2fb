"""The lossy options: each against a plain statement of it, and the solver's choice of where to use them."""

import copy
import dataclasses
import json

import pytest
import torch
from torch import nn

import partitioner
from partitioner import optim
from partitioner.runtime.spec.ops import decode, quantize
from partitioner.trace.tensors.tensor import version_of
from support import AMPLE, SCALED, assert_same, distance, mlp, on_cpu, plain_step, steps_of, through_a_file

EVERYTHING = {"state8", "activations8", "weights8", "weights4", "delayed_update"}
SLOW_HOST = dataclasses.replace(SCALED, link_bytes_per_second=2e9, cpu_bytes_per_second=5e9)
ADAM = {"lr": 1e-2, "eps": 1e-4}
WIDTH = 128


def setup(target, kind=torch.optim.AdamW, frozen=0, dtype=torch.float32, clip=1.0, **options):
    torch.manual_seed(0)
    model = target.model(mlp(4, WIDTH).to(dtype))
    for block in model[:frozen]:
        block[0].requires_grad_(False)
    optimizer = kind([p for p in model.parameters() if p.requires_grad], **(options or ADAM))
    return model, optimizer, plain_step(model, optimizer, clip=clip)


def run(target, step, count, first=0, dtype=torch.float32):
    losses = []
    for number in range(first, first + count):
        torch.manual_seed(number)
        x, y = target.batch(8, WIDTH)
        losses.append(step(x.to(dtype), y).item())
    return losses


def near(target, model, want):
    return distance(model, want) < 2e-3 * distance(setup(target)[0], want)


def weights(*blocks):
    return [f"Sequential.{block}.0.weight" for block in blocks]


# 8-bit state


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("AdamW", ADAM), ("SGD", {"lr": 0.1, "momentum": 0.9})])
@pytest.mark.parametrize("budget", [AMPLE, 100_000])
def test_state8_trains_as_the_8_bit_optimizer_does_in_every_tier(tiered, small_pieces, name, options, budget):
    want, _, step = setup(tiered, getattr(optim, f"{name}8bit"), **options)
    run(tiered, step, 4)
    budget += tiered.fixed_bytes()  # with what the eager run has left
    model, optimizer, step = setup(tiered, getattr(torch.optim, name), **options)
    step = tiered.compile(step, budget, keep={"state8"}, verify=budget > AMPLE // 2)
    run(tiered, step, 4)
    assert near(tiered, model, want)
    assert step.plan.lossy == {"state8": weights(0, 1, 2, 3)}
    moment = next(t for t in optimizer.state[model[0][0].weight].values() if t.dim())
    assert version_of(moment).nbytes == WIDTH * WIDTH * 260 // 256 and moment.dtype == torch.float32
    tiered.check_peak(step, budget)


def test_coded_state_is_ordinary_outside_the_step_and_resumes_either_way(target):
    model, optimizer, plain = setup(target)
    step = target.compile(plain, keep={"state8"})
    run(target, step, 3)
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    moment = optimizer.state[model[0][0].weight]["exp_avg"]
    assert_same(
        [moment * 1, moment[3, 5:9], copy.deepcopy(moment)], [m := saved[1]["state"][0]["exp_avg"], m[3, 5:9], m]
    )
    want = run(target, step, 3, first=3)
    for wrap, tolerance in (
        (lambda step: target.compile(step, keep={"state8"}), 1e-5), (target.compile, 1e-2), (lambda step: step, 1e-2),
    ):  # fmt: skip
        other, loaded, resumed = setup(target)
        other.load_state_dict(saved[0])
        loaded.load_state_dict(copy.deepcopy(saved[1]))
        assert run(target, wrap(resumed), 3, first=3) == pytest.approx(want, abs=tolerance)
    moment.fill_(1 / 3)[0, 0] = 1
    assert moment[0, 1].item() == torch.tensor(1 / 3).item()  # a write is exact
    run(target, step, 1)
    run(target, target.compile(plain), 1)  # a step that does not allow it gets full precision back
    assert version_of(moment).value.coding is None


def test_the_solver_takes_state8_where_it_pays_and_only_as_far_as_allowed(cpu):
    def attempt(budget, **options):
        model, _, step = setup(cpu)
        run(cpu, step := cpu.compile(step, budget, hardware=SLOW_HOST, **options), 4)
        partitioner.release(model)
        cpu.check_peak(step, budget)
        return step

    exact, lossy = attempt(785_000), attempt(785_000, allow={"state8"})
    assert not exact.plan.lossy and "state8" in str(lossy.plan)
    assert lossy.plan.seconds < exact.plan.seconds / 2
    assert lossy.stats.bytes_to_host == 0 < exact.stats.bytes_to_host
    assert set(attempt(785_000, allow={"state8": ["[12].*"]}).plan.lossy["state8"]) <= set(weights(1, 2))
    assert attempt(785_000, allow={"state8": ["2.0"]}).plan.lossy == {"state8": weights(2)}
    fast_host = dataclasses.replace(SCALED, link_bytes_per_second=1e18, cpu_bytes_per_second=1e18)
    step = cpu.compile(setup(cpu)[2], 785_000, hardware=fast_host, allow={"state8"})
    run(cpu, step, 3)
    assert not step.plan.lossy


# Frozen weights


@pytest.mark.slow
@pytest.mark.parametrize(("option", "error", "nbytes"), [("weights8", 0.006, 260 / 256), ("weights4", 0.08, 36 / 64)])
@pytest.mark.parametrize("budget", [AMPLE, 50_000])
def test_coded_weights_train_as_their_state_dict_would(tiered, small_pieces, option, error, nbytes, budget):
    want, _, eager = setup(tiered, frozen=3)
    budget += tiered.fixed_bytes()
    model, _, step = setup(tiered, frozen=3)
    step = tiered.compile(step, budget, keep={option})
    losses = run(tiered, step, 3)
    assert step.plan.lossy == {option: weights(0, 1, 2)}
    for block in range(3):
        coded, exact = model.state_dict()[f"{block}.0.weight"], on_cpu(want[block][0].weight)
        assert 0 < (coded - exact).norm() < error * exact.norm()
        assert version_of(model[block][0].weight).nbytes == nbytes * WIDTH**2
        want[block][0].weight.data.copy_(coded)
    assert losses == pytest.approx(run(tiered, eager, 3), abs=1e-4)
    tiered.check_peak(step, budget)


def test_the_solver_codes_no_more_weights_and_no_fewer_bits_than_pay(cpu):
    def attempt(budget):
        model, _, plain = setup(cpu, frozen=4)
        step = cpu.compile(plain, budget, hardware=SLOW_HOST, allow={"weights8", "weights4"})
        dry = step.dry_run(*cpu.batch(8, WIDTH))
        assert not any(version.value.coding for version in map(version_of, model.parameters()) if version)
        run(cpu, step, 4)
        assert step.stats.bytes_to_device == 0 and dry.lossy == step.plan.lossy
        assert dry.peak_bytes == pytest.approx(step.plan.peak_bytes, rel=0.02)
        return {option: len(names) for option, names in step.plan.lossy.items()}

    assert attempt(AMPLE) == {}
    assert attempt(300_000) == {"weights8": 2}
    assert attempt(260_000) == {"weights8": 3}
    assert attempt(170_000) == {"weights4": 4}


def test_tables_trained_weights_and_broken_ones_stay_exact(cpu):
    model = nn.Sequential(nn.Embedding(64, WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    optimizer, tokens = torch.optim.SGD(model[1].parameters()), torch.arange(8)
    plain_step(model, optimizer)(tokens, tokens)
    model[2].weight.data[0, 0] = torch.inf
    step = cpu.compile(plain_step(model, optimizer), keep={"weights4"})
    step(tokens, tokens)  # all of it requires a gradient
    assert not step.plan.lossy
    model[:4].requires_grad_(False)
    step(tokens, tokens)
    assert step.plan.lossy == {"weights4": ["Sequential.3.weight"]}


def test_a_coded_weight_can_be_read_edited_unfrozen_and_released(target):
    model, optimizer, step = setup(target, frozen=4)
    held = partitioner.place(model, target.name).state_dict()
    step = target.compile(step, keep={"weights4"})
    run(target, step, 1)
    first, second, third, fourth = (block[0].weight for block in model[:4])
    coded = on_cpu([first, second, third, fourth])
    assert_same([held["0.0.weight"], first.t()[5], first.sum(0)], [coded[0], coded[0].t()[5], coded[0].sum(0)], False)
    first.copy_(fresh := torch.randn(WIDTH, WIDTH).to(target.device))
    held["1.0.weight"][0, 0] = coded[1][0, 0] = 0.123
    optimizer.add_param_group({"params": [third.requires_grad_()]})
    assert_same([first, second], [fresh, coded[1]])
    run(target, step, 1)
    assert (on_cpu(third) - coded[2]).abs().max() == pytest.approx(ADAM["lr"], rel=0.1)
    assert "Sequential.2.0.weight" not in step.plan.lossy["weights4"]
    assert any(s.op.target is decode for s in steps_of(step.plan))
    partitioner.release(model)
    assert_same(fourth, coded[3])


def test_an_error_leaves_coded_tensors_as_they_were(cpu):
    model, optimizer, plain = setup(cpu, frozen=2)
    run(cpu, cpu.compile(plain, keep=EVERYTHING, delay_after=1), 3)
    before = through_a_file([model.state_dict(), optimizer.state_dict()["state"]])

    def edit(x, y):
        plain(x, y)
        model[0][0].weight.mul_(2)

    x, y = cpu.batch(8, WIDTH)
    with pytest.raises(IndexError):
        cpu.compile(edit)(x, y + 10)
    assert_same([model.state_dict(), optimizer.state_dict()["state"]], before)


# Delayed updates


def delayed_by_hand(model, twin, kind, after, **options):
    """The optimizer works on a copy, and the model gets each result one step late. Returns a step and a drain."""
    optimizer, pairs, steps = (
        kind(twin.parameters(), **options),
        list(zip(model.parameters(), twin.parameters(), strict=True)),
        [],
    )

    def catch_up():
        for shown, newer in pairs:
            shown.data.copy_(newer.data)

    def step(x, y):
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for shown, newer in pairs:
            newer.grad, shown.grad = shown.grad, None
        catch_up()
        optimizer.step()
        steps.append(loss)
        if len(steps) <= after:
            catch_up()
        return loss

    return step, catch_up


@pytest.mark.parametrize(
    ("kind", "dtype", "options", "budget"),
    [(torch.optim.AdamW, torch.float32, ADAM, AMPLE), (torch.optim.AdamW, torch.float32, ADAM, 250_000),
     (torch.optim.SGD, torch.float32, {"lr": 0.1, "momentum": 0.9}, 450_000),
     (optim.AdamW8bit, torch.bfloat16, ADAM | {"master_weights": True}, AMPLE)],
)  # fmt: skip
def test_delayed_update_is_the_plain_algorithm(cpu, kind, dtype, options, budget):
    want = setup(cpu, dtype=dtype)[0]
    by_hand, catch_up = delayed_by_hand(want, copy.deepcopy(want), kind, 2, **options)
    model, _, plain = setup(cpu, kind, dtype=dtype, **options)
    step = cpu.compile(plain, budget, keep={"delayed_update"}, delay_after=2, hardware=SCALED)
    losses, tolerance = run(cpu, step, 6, dtype=dtype), max(1e-4, 2 * torch.finfo(dtype).eps)
    assert losses == pytest.approx(run(cpu, by_hand, 6, dtype=dtype), abs=tolerance)
    undelayed = run(cpu, setup(cpu, kind, dtype=dtype, **options)[2], 6, dtype=dtype)
    assert losses[:3] == pytest.approx(undelayed[:3], abs=1e-4) and abs(losses[3] - undelayed[3]) > 3e-4
    catch_up()
    assert distance(model, want) < (1e-3 if dtype is torch.float32 else 0.05) * distance(setup(cpu)[0], want)
    assert run(cpu, step, 3, dtype=dtype) == pytest.approx(run(cpu, by_hand, 3, dtype=dtype), abs=tolerance)
    cpu.check_peak(step, budget)


def evaluated(model, x):
    with torch.no_grad():
        return model(x)


DRAINS = {
    "state_dict": lambda model, x, target: model.state_dict(),
    "save": lambda model, x, target: through_a_file({name: p.data for name, p in model.named_parameters()}),
    "deepcopy": lambda model, x, target: copy.deepcopy(model).state_dict(),
    "eager evaluation": lambda model, x, target: evaluated(model, x),
    "compiled evaluation": lambda model, x, target: target.compile(lambda: model(x).detach())(),
    "edit": lambda model, x, target: [model[1][0].weight.data.mul_(0.5).sum(), model[0][0].bias.data + 0],
    "release": lambda model, x, target: partitioner.release(model).state_dict(),
}


@pytest.mark.parametrize("name", DRAINS)
def test_anything_but_training_sees_every_update(target, name):
    want = setup(target)[0]
    by_hand, catch_up = delayed_by_hand(want, setup(target)[0], torch.optim.AdamW, 0, **ADAM)
    model, _, step = setup(target)
    run(target, target.compile(step, keep={"delayed_update"}, delay_after=0), 3)
    run(target, by_hand, 3)
    catch_up()
    x, _ = target.batch(8, WIDTH)
    plainly = DRAINS["state_dict" if name in ("save", "deepcopy") else name]  # the other device's tensors allow neither
    assert_same(DRAINS[name](model, x, target), plainly(want, x, target), exact=False)


def test_a_compiled_model_delays_and_its_evaluation_and_a_held_state_dict_do_not(cpu):
    want = setup(cpu)[0]
    by_hand, catch_up = delayed_by_hand(want, copy.deepcopy(want), torch.optim.AdamW, 1, **ADAM)
    model, _, step = setup(cpu)
    held = cpu.compile(model, 300_000, keep={"delayed_update"}, delay_after=1).state_dict()
    for _ in range(2):
        assert run(cpu, step, 4) == pytest.approx(run(cpu, by_hand, 4), abs=1e-4)
        catch_up()
        assert_same(held, want.state_dict(), exact=False)
        x, _ = cpu.batch(8, WIDTH)
        assert_same(evaluated(model, x), evaluated(want, x), exact=False)


def test_the_solver_delays_when_that_hides_the_cpu_and_waits_40_steps(cpu):
    hardware = dataclasses.replace(SCALED, flops32=2e10, cpu_bytes_per_second=1e10, link_bytes_per_second=1e10)
    want = run(cpu, setup(cpu)[2], 43)
    step = cpu.compile(setup(cpu)[2], 520_000, hardware=hardware, allow={"delayed_update"})
    losses = run(cpu, step, 40)
    before = step.plan.seconds
    losses += run(cpu, step, 3, first=40)
    assert losses[:41] == pytest.approx(want[:41], abs=1e-3) and abs(losses[41] - want[41]) > 2e-3
    assert len(step.plan.lossy["delayed_update"]) == 18 and step.plan.seconds < 0.9 * before


# Activations


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.query, self.key, self.value, self.out = nn.LayerNorm(32), *(nn.Linear(32, 32) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))

    def forward(self, x):
        h = self.norm(x)
        scaled = h / h.square().mean(-1, keepdim=True).sqrt()
        heads = (f(scaled).unsqueeze(1) for f in (self.query, self.key, self.value))
        mixed = nn.functional.scaled_dot_product_attention(*heads).squeeze(1)
        return x + self.mlp(self.out(mixed).softmax(-1))


NO_OTHER_WAY = dataclasses.replace(SCALED, link_bytes_per_second=1e4, flops32=1e9)


def packed(step):
    """The op that made each value that was packed."""
    steps = steps_of(step.plan)
    makers = {name: s.op for s in steps for name in s.op.makes if s.op.index >= 0}
    return [(makers[s.op.reads[0]], s.op.reads[0]) for s in steps if s.op.target is quantize]


def test_activations8_leaves_alone_what_backward_would_magnify(cpu):
    model, x = nn.Sequential(*(Attention() for _ in range(4))), torch.randn(8, 128, 32)

    def gradients():
        model.zero_grad()
        model(x).square().mean().backward()

    gradients()
    want, ample = on_cpu([p.grad for p in model.parameters()]), cpu.compile(gradients)
    ample()
    step = cpu.compile(gradients, int(ample.stats.peak_bytes * 0.45), hardware=NO_OTHER_WAY, allow={"activations8"})
    for _ in range(2):
        step()
    assert packed(step) and step.plan.lossy["activations8"]
    for op, name in packed(step):
        assert name == op.fresh[0] and op.facts.name not in ("_softmax", "sqrt", "mean")
        assert not op.module.endswith(("query", "key"))
    got = on_cpu([p.grad for p in model.parameters()])
    assert 0 < sum((a - b).norm() for a, b in zip(got, want, strict=True)) < 0.02 * sum(g.norm() for g in want)


def test_masks_are_packed_without_being_allowed_and_exactly(target):
    param = nn.Parameter(torch.randn(256, 256).to(target.device))

    def step():
        x = param
        for _ in range(24):
            x = torch.native_dropout(x, 0.01, True)[0]
        return torch.autograd.grad(x.sum(), param)[0].sum(0)

    torch.manual_seed(0)
    want = [step() for _ in range(2)]
    hardware = dataclasses.replace(NO_OTHER_WAY, memory_bytes_per_second=1e9)
    step = target.compile(step, target.fixed_bytes() + 1_500_000, hardware=hardware, verify=True)
    torch.manual_seed(0)
    assert_same([step() for _ in range(2)], want)
    assert packed(step) and "saved as bits" in str(step.plan) and not step.plan.lossy


# All of them


def test_with_an_ample_budget_allowing_everything_changes_nothing(target):
    want, _, step = setup(target, frozen=2)
    run(target, step, 4)
    model, _, step = setup(target, frozen=2)
    step = target.compile(step, allow=EVERYTHING, delay_after=0, hardware=SLOW_HOST)
    run(target, step, 4)
    assert_same(model.state_dict(), want.state_dict())
    assert not step.plan.lossy and "lossy" not in str(step.plan)


def test_a_resumed_run_keeps_the_choices_under_another_budget(cpu):
    model, optimizer, step = setup(cpu, frozen=2)
    step = cpu.compile(step, 250_000, allow=EVERYTHING - {"activations8"}, delay_after=2, hardware=SLOW_HOST)
    run(cpu, step, 4)
    trained = {name: t for name, t in model.state_dict().items() if model.get_parameter(name).requires_grad}
    (trained, state), lossy = through_a_file([trained, optimizer.state_dict()]), json.dumps(step.plan.lossy)
    want = run(cpu, step, 4, first=4)
    assert len(step.plan.lossy) >= 2
    model, optimizer, resumed = setup(cpu, frozen=2)  # the frozen weights are the originals again
    model.load_state_dict(trained, strict=False)
    optimizer.load_state_dict(state)
    resumed = cpu.compile(resumed, keep=json.loads(lossy), delay_after=2)
    assert run(cpu, resumed, 4, first=4) == pytest.approx(want, abs=2e-5)
    assert resumed.plan.lossy == step.plan.lossy


@pytest.mark.parametrize(
    ("options", "message"),
    [({"keep": {"state4"}}, "keep has 'state4'.*Did you mean 'state8'"), ({"delay_after": -1}, "number of updates"),
     ({"delay_after": "40"}, "number of updates"), ({"keep": {"state8": [3]}}, "patterns")],
)  # fmt: skip
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        partitioner.compile(**options)
