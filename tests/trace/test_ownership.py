"""Taking weights over, giving them back, and what they are like in between."""

import copy
import gc
import io
import threading
import weakref

import torch
from torch import nn

import partitioner
from partitioner.trace.tensors.tensor import Managed
from support import assert_same, check_like_eager, mlp, plain_step


def trained(target, budget=150_000):
    torch.manual_seed(0)
    model = target.model(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    step = target.compile(plain_step(model, optimizer), budget + target.fixed_bytes())
    for _ in range(3):
        loss = step(*target.batch())
    return model, optimizer, step, loss


def test_a_weight_keeps_its_identity_attributes_hooks_and_gradient(target):
    model = target.model(nn.Linear(8, 8))
    weight, calls = model.weight, []
    weight.tag, weight.grad = "mine", torch.ones_like(weight)
    reference = weakref.ref(weight)
    weight.register_hook(lambda grad: grad * 0)
    weight.register_post_accumulate_grad_hook(calls.append)
    target.compile(lambda x: model(x).sum().backward())(torch.ones(2, 8, device=target.device))
    assert type(weight) is Managed
    assert isinstance(weight, nn.Parameter)
    assert model.weight is weight is reference() is calls[0]
    assert (weight.tag, weight.device, weight.grad.tolist()) == ("mine", target.device, [[1.0] * 8] * 8)


def test_a_weight_with_an_outside_alias_stays_and_the_plan_says_why():
    model = nn.Linear(8, 8)
    alias, optimizer = model.weight.detach()[0], torch.optim.SGD(model.parameters(), lr=0.1)
    step = partitioner.compile(plain_step(model, optimizer), device="virtual")
    before = alias.clone()
    step(torch.ones(2, 8), torch.tensor([0, 1]))
    assert type(model.weight) is nn.Parameter
    assert torch.equal(alias, model.weight[0])
    assert not torch.equal(alias, before)
    assert "Linear.weight cannot leave the device" in str(step.plan)


def test_results_are_plain_and_keep_their_aliasing(target):
    log = []

    @target.compile
    def step(x):
        y = x * 2
        log.append(y.sum())
        return {"y": y, "row": y[0], "input": x}

    x = torch.ones(2, 2, device=target.device)
    result = step(x)
    assert {type(t) for t in [*result.values(), *log]} == {type(x)}
    assert result["input"] is x
    result["row"].zero_()
    assert result["y"].tolist() == [[0, 0], [2, 2]]


def test_backward_can_follow_the_call(target):
    def run(wrap):
        model = target.model(mlp(2))
        forward = wrap(lambda x: model(x).tanh())
        forward(target.batch(8)[0]).sum().backward()
        return [p.grad for p in model.parameters()]

    want = run(lambda step: step)
    torch.manual_seed(0)
    assert_same(run(target.compile), want)


def test_place_moves_no_bytes_and_release_gives_plain_tensors_back(target):
    model = mlp()
    model[1][0].weight = model[0][0].weight
    reference = copy.deepcopy(model)
    before = target.fixed_bytes(), target.owner().device.own.nbytes
    assert partitioner.place(model, target.name) is model
    assert (target.fixed_bytes(), target.owner().device.own.nbytes) == before
    assert {p.device for p in model.parameters()} == {target.device}
    x, y = target.batch()
    optimizer, reference_optimizer = (torch.optim.AdamW(m.parameters(), eps=1e-4) for m in (model, reference))
    target.compile(plain_step(model, optimizer), 150_000 + before[0])(x, y)
    target.compile(lambda: model(x).sum().backward())()
    plain_step(reference, reference_optimizer)(x.cpu(), y.cpu())
    reference(x.cpu()).sum().backward()
    partitioner.release(model)
    assert model[1][0].weight is model[0][0].weight
    for p, q in zip(model.parameters(), reference.parameters(), strict=True):
        got, want = ([t.grad, *o.state[t].values()] for t, o in ((p, optimizer), (q, reference_optimizer)))
        assert (type(p), {type(t) for t in got}, p.device.type) == (nn.Parameter, {torch.Tensor}, "cpu")
        assert_same([p, *got], [q, *want], exact=False)
    assert target.owner().device.own.nbytes == before[1]


def test_place_casts_and_keeps_shared_storage():
    model = nn.Module()
    model.whole = nn.Parameter(torch.arange(6.0))
    model.register_buffer("tail", model.whole.detach()[4:])
    partitioner.place(model, "virtual")
    model.tail.zero_()
    assert model.whole.tolist() == [0, 1, 2, 3, 0, 0]
    assert partitioner.place(nn.Linear(2, 2), "virtual", dtype=torch.bfloat16).weight.dtype == torch.bfloat16


def test_a_first_call_sheds_weights_that_exceed_the_budget(target):
    model = target.model(mlp(12, 128))
    budget = 300_000 + (target.fixed_bytes() - sum(p.nbytes for p in model.parameters()) * (target.name == "cuda"))
    step = target.compile(plain_step(model, torch.optim.AdamW(model.parameters())), budget)
    step(*target.batch(16, 128))
    target.check_peak(step, budget)


def test_weights_are_ordinary_between_calls(target):
    def run(wrap):
        model = target.model(mlp())
        step, seen = wrap(plain_step(model, torch.optim.AdamW(model.parameters(), eps=1e-4))), []
        for i in range(4):
            seen.append(step(*target.batch()).item())
            weight = model[i][0].weight
            with torch.no_grad():
                weight.mul_(0.5)
                weight.data[0].clamp_(min=0)
                seen.append(model(target.batch(4)[0]).sum().item())
            weight.data = weight.data.flip(0)
        return seen, model.state_dict()

    check_like_eager(target, run)


def test_saving_and_copying_give_independent_values(target):
    model, optimizer, step, _ = trained(target)
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    clone = copy.deepcopy(model)
    step(*target.batch())
    file.seek(0)
    weights, state = torch.load(file, weights_only=True)
    assert {type(t) for t in [*weights.values(), *state["state"][0].values()]} == {torch.Tensor}
    assert_same(clone.state_dict(), weights)
    assert all(
        isinstance(p, nn.Parameter) and p.requires_grad and p.device == target.device for p in clone.parameters()
    )
    assert model[0][0].weight.tolist() != clone[0][0].weight.tolist()


def test_another_thread_can_read_a_tensor_during_a_step():
    seen = []

    @partitioner.compile(device="virtual")
    def step(x):
        y = x + 1
        thread = threading.Thread(target=lambda: seen.append((y * 2).sum().item()))
        thread.start()
        thread.join()
        return y + 1

    assert step(torch.ones(3)).tolist() == [3, 3, 3]
    assert seen == [12]


def test_all_memory_goes_with_the_model(target):
    device = target.owner().device
    gc.collect()
    before = device.own.nbytes, device.pool.in_use()
    trained(target)
    device.streams.drain()
    gc.collect()
    assert (device.own.nbytes, device.pool.in_use()) == before


def test_a_method_and_a_nested_step_can_be_compiled():
    class Trainer:
        scale = 3

        @partitioner.compile(device="virtual")
        def step(self, x):
            return partitioner.compile(lambda y: y + 1)(x) * self.scale

    trainer = Trainer()
    assert trainer.step(torch.ones(2)).tolist() == [6, 6]
    assert trainer.step.stats.plans_built == 1


def test_the_environment_can_turn_us_off(monkeypatch):
    monkeypatch.setenv("PARTITIONER_DISABLE", "1")
    model = partitioner.place(nn.Linear(2, 2), "virtual")
    step = partitioner.compile(lambda x: model(x), budget=1, device="virtual")
    assert step(torch.ones(2)).shape == (2,)
    assert (type(model.weight), step.plan) == (nn.Parameter, None)
