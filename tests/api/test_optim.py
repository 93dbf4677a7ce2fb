"""`partitioner.optim` and `partitioner.nn`, with and without `compile`."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn

import partitioner
from partitioner import optim
from stored import make
from support import TESTS, assert_same, distance, mlp, plain_step, through_a_file

STORED = TESTS / "stored"
ADAM = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}
KINDS = [
    ("Adam", ADAM),
    ("AdamW", ADAM),
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
]


def train(target, kind, wrap=lambda step: step, dtype=torch.float32, steps=5, **options):
    torch.manual_seed(0)
    model = target.model(mlp(depth=2, width=80).to(dtype))
    groups = [{"params": model[0].parameters(), "lr": 3e-3}, {"params": model[1:].parameters()}]
    optimizer = kind(groups, **options)
    step = wrap(plain_step(model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), clip=1.0))
    for _ in range(steps):
        x, y = target.batch(16, 80)
        step(x.to(dtype), y)
    return model, optimizer, step


def state_bytes(optimizer):
    return sum(t.nbytes for entry in optimizer.state.values() for t in entry.values())


@pytest.mark.parametrize(("name", "options"), KINDS)
def test_32_bit_equals_torch_and_8_bit_is_near(cpu, name, options):
    want, theirs, _ = train(cpu, getattr(torch.optim, name), **options)
    got, ours, _ = train(cpu, getattr(optim, name), **options)
    torch.testing.assert_close(got.state_dict(), want.state_dict())
    torch.testing.assert_close({k: v for k, v in ours.state_dict()["state"].items() if v}, theirs.state_dict()["state"])
    coded, small, _ = train(cpu, getattr(optim, f"{name}8bit"), **options)
    start, _, _ = train(cpu, getattr(optim, name), steps=0, **options)
    assert distance(coded, want) < 0.03 * distance(start, want)
    assert state_bytes(small) <= 0.35 * state_bytes(ours)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [(optim.AdamW, torch.float32, ADAM), (optim.AdamW8bit, torch.float32, ADAM | {"block_size": 64}),
     (optim.SGD8bit, torch.float32, KINDS[3][1]), (optim.AdamW8bit, torch.bfloat16, ADAM | {"master_weights": True})],
)  # fmt: skip
@pytest.mark.parametrize("budget", [1 << 20, 40_000])
def test_compiled_they_train_as_they_do_alone(tiered, small_pieces, kind, dtype, options, budget):
    want, _, _ = train(tiered, kind, dtype=dtype, steps=3, **options)
    budget += tiered.fixed_bytes()  # with what the eager run has left
    got, _, step = train(tiered, kind, lambda step: tiered.compile(step, budget), dtype, steps=3, **options)
    start, _, _ = train(tiered, kind, dtype=dtype, steps=0, **options)
    assert distance(got, want) < (1e-3 if dtype is torch.float32 else 0.1) * distance(start, want)
    tiered.check_peak(step, budget)


def test_8_bit_state_takes_adam_from_16_bytes_a_parameter_to_10():
    for kind, want in ((torch.optim.AdamW, 16), (optim.AdamW8bit, 10 + 8 / 256)):
        param = nn.Parameter(torch.ones(1 << 16))
        param.grad, optimizer = torch.ones_like(param), kind([param])
        optimizer.step()
        assert (2 * param.nbytes + state_bytes(optimizer)) / param.numel() == pytest.approx(want, abs=1e-3)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.AdamW8bit, optim.SGD])
def test_master_weights_keep_updates_that_16_bits_would_lose_and_follow_edits(kind):
    def run(**options):
        param = nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
        optimizer = kind([param], lr=1e-3, weight_decay=0, **options)
        param.grad = torch.ones_like(param)
        for step in range(100):
            optimizer.step()
            if step == 49:
                param.data[0] = 2
        return param[:2].tolist()

    assert run() == [2, 1]
    assert run(master_weights=True) == pytest.approx([1.95, 0.9], abs=0.005)


def test_compile_warns_once_of_16_bit_adam_without_a_master_copy(cpu):
    for kind, options, count in ((torch.optim.AdamW, {}, 1), (optim.AdamW8bit, {}, 1),
                                 (optim.AdamW, {"master_weights": True}, 0), (torch.optim.SGD, {}, 0)):  # fmt: skip
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(cpu, kind, cpu.compile, torch.bfloat16, steps=2, **options)
        assert sum("master_weights=True" in str(w.message) for w in caught) == count


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_grad_scaler_unscales_and_skips(cpu, dtype, compiled):
    param = nn.Parameter(torch.ones(4096, dtype=dtype))
    optimizer = optim.SGD8bit([param], lr=1e3, momentum=0.5, master_weights=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**14)

    def step(factor):
        scaler.scale((param.float() * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    step = cpu.compile(step) if compiled else step
    for factor in (1e-8, float("inf"), 1e-4):  # the first gradient would vanish in float16 without its scale
        step(factor)
    assert scaler.get_scale() == 2.0**13
    weights = optimizer.state[param].get("master", param)
    assert weights[0].item() == pytest.approx(1 - 1.5e-5 - 0.1, abs=1e-4)
    assert optimizer.state[param].keys() >= {"momentum_buffer_8bit"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_layout_dtype_and_size(dtype):
    def run(kind, laid_out):
        torch.manual_seed(0)
        shapes = (16, 32, 3, 3), (), (0, 3)
        params = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
        params[0].data = laid_out(params[0].data)
        optimizer = kind(params)
        for _ in range(3):
            loss = optimizer.step(lambda: sum(p.sin().sum() for p in params).backward() or 7)
        assert loss == 7
        return params

    for kind in (optim.AdamW, optim.AdamW8bit):
        want = run(kind, lambda t: t)
        torch.testing.assert_close(run(kind, lambda t: t.contiguous(memory_format=torch.channels_last)), want)
        torch.testing.assert_close(run(kind, lambda t: t.repeat(1, 1, 1, 2)[..., :3]), want)


def test_an_update_is_seen_by_autograd():
    param = nn.Parameter(torch.ones(3))
    param.grad, loss = torch.ones(3), param.square().sum()
    optim.AdamW([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [({"amsgrad": True}, partitioner.UnsupportedError, "lacks amsgrad"),
     ({"maximize": True}, partitioner.UnsupportedError, "lacks maximize"),
     ({"percentile_clipping": 5}, partitioner.UnsupportedError, "lacks percentile_clipping"),
     ({"block_size": 100}, ValueError, "power of two"), ({"block_size": 4096}, ValueError, "up to 2048"),
     ({"lr": -1}, ValueError, "lr=-1"), ({"betas": (0.9, 1)}, ValueError, "betas")],
)  # fmt: skip
def test_what_we_lack_is_refused_wherever_it_is_set(options, error, message):
    param = nn.Parameter(torch.ones(3))
    param.grad = torch.ones(3)
    with pytest.raises(error, match=message):
        optim.AdamW8bit([param], **options)
    with pytest.raises(error, match=message):
        optim.AdamW8bit([{"params": [param], **options}])
    optimizer = optim.AdamW8bit([param])
    optimizer.param_groups[0].update(options)
    with pytest.raises(error, match=message):
        optimizer.step()
    assert not optimizer.state and param.eq(1).all()


def test_unknown_options_and_sparse_gradients_are_refused():
    table = nn.Embedding(4, 4, sparse=True)
    with pytest.raises(TypeError, match="Did you mean 'master_weights'"):
        optim.AdamW(table.parameters(), master_weight=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(partitioner.UnsupportedError, match="sparse"):
        optim.SGD(table.parameters()).step()


def resumed(saved, kind, **options):
    params = [nn.Parameter(weights.clone()) for weights in saved["before"]]
    optimizer = kind(params, **options)
    optimizer.load_state_dict(through_a_file(saved["optimizer"]))
    make.give_gradients(params, 3)
    optimizer.step()
    return [param.detach() for param in params]


@pytest.mark.parametrize("name", make.OPTIONS)
@pytest.mark.parametrize("nested", [True, False])
def test_bitsandbytes_state_takes_the_step_that_bitsandbytes_took(name, nested):
    saved = torch.load(STORED / "bitsandbytes.pt")[name]
    for entry in () if nested else saved["optimizer"]["state"].values():
        entry.update(entry.pop("__bnb_optimizer_quant_state__"))
    for kind in (name, name.removesuffix("8bit")):
        torch.testing.assert_close(resumed(saved, getattr(optim, kind)), saved["after"], rtol=0, atol=1e-6)


def test_format_1_still_loads():
    saved = torch.load(STORED / "optimizer-1.pt")["AdamW8bit"]
    assert saved["optimizer"]["partitioner_format"] == 1
    torch.testing.assert_close(resumed(saved, optim.AdamW8bit, master_weights=True), saved["after"])


@pytest.mark.parametrize("source", [torch.optim.AdamW, optim.AdamW, optim.AdamW8bit])
def test_any_adam_resumes_any_other(source):
    saved = make.sample(source, lr=1e-2)
    exact = 1e-6 if source is optim.AdamW8bit else 1e-3
    for kind, options, tolerance in (
        (optim.AdamW, {}, 1e-6), (optim.AdamW8bit, {}, exact), (optim.AdamW8bit, {"block_size": 2048}, 1e-3),
        *[(torch.optim.AdamW, {}, 1e-6)] * (source is not optim.AdamW8bit),
    ):  # fmt: skip
        torch.testing.assert_close(resumed(saved, kind, **options), saved["after"], rtol=0, atol=tolerance)


def test_a_placed_model_resumes_and_optimizers_copy(target):
    model, optimizer, step = train(target, optim.AdamW8bit, target.compile, steps=2, **ADAM)
    weights, state, batch = (
        through_a_file(model.state_dict()),
        through_a_file(optimizer.state_dict()),
        target.batch(16, 80),
    )
    want = [step(*batch) for _ in range(2)]
    model, optimizer, step = train(target, optim.AdamW8bit, target.compile, steps=1, **ADAM)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_same([step(*batch) for _ in range(2)], want, exact=False)
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert_same(twin.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda s: s.update(partitioner_format=3), "Upgrade partitioner"), (lambda s: s.pop("state"), "not an optimizer"),
     (lambda s: s["state"][1].update(exp_avg=torch.ones(2)), "does not fit"),
     (lambda s: s["state"][0].update(exp_avg_8bit=torch.ones(3, 260).byte()), "does not fit"),
     (lambda s: s["state"][1].update(max_exp_avg_sq=torch.ones(9)), "another optimizer's"),
     (lambda s: s["param_groups"][0].update(amsgrad=True), "lacks amsgrad")],
)  # fmt: skip
def test_a_bad_checkpoint_changes_nothing(spoil, message):
    saved = make.sample(optim.AdamW8bit, lr=0.5)
    spoil(saved["optimizer"])
    optimizer = optim.AdamW8bit([nn.Parameter(weights) for weights in saved["before"]])
    with pytest.raises((ValueError, partitioner.UnsupportedError), match=message):
        optimizer.load_state_dict(saved["optimizer"])
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 1e-3


@pytest.mark.parametrize("compiled", [False, True])
def test_stable_embedding_is_xavier_then_norm_and_keeps_32_bit_state(cpu, compiled):
    table = copy.deepcopy(partitioner.nn.StableEmbedding(200, 64, padding_idx=3))
    bound, tokens = (6 / 264) ** 0.5, torch.arange(200)
    assert 0.99 * bound < table.weight.abs().max() <= bound and not table.weight[3].any()
    torch.testing.assert_close(table(tokens), nn.functional.layer_norm(table.weight, (64,)))
    model = nn.Sequential(table, nn.Linear(64, 200))
    optimizer = (torch.optim.AdamW if compiled else optim.AdamW8bit)(model.parameters())
    step = plain_step(model, optimizer)
    step = cpu.compile(step, keep={"state8"}) if compiled else step
    step(tokens, tokens)
    if compiled:
        assert step.plan.lossy == {"state8": ["Sequential.1.weight"]}
    else:
        assert "exp_avg" in optimizer.state[table.weight] and "exp_avg_8bit" in optimizer.state[model[1].weight]


def test_a_load_hook_sees_and_edits_plain_state():
    weight = torch.nn.Parameter(torch.ones(4))
    weight.grad = torch.ones(4)
    (optimizer := partitioner.optim.AdamW([weight])).step()
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["state"][0].update(exp_avg=torch.zeros(4)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert not optimizer.state[weight]["exp_avg"].any()


@pytest.mark.parametrize("name", optim.__all__)
def test_whole_objects_that_were_stored_open_and_train_on(name):
    pickled, want = torch.load(STORED / "objects-1.pt")[name]
    model, optimizer = torch.load(io.BytesIO(pickled), weights_only=False)
    torch.manual_seed(1)
    make.step_once(model, optimizer)
    torch.testing.assert_close([param.detach().cpu() for param in model.parameters()], want)
