"""Mixtures of experts on real processes, against one process on the joined batch."""

import copy
import itertools

import pytest
import torch
from torch import nn

import partitioner
from partitioner import Layout, UnsupportedError, checkpoint
from partitioner.runtime.spec.mesh import Mesh
from partitioner.trace.tensors.tensor import version_of
from support import jobs, slow
from support.jobs import own_part, train_both
from support.sparse_models import Sparse, step_of

PAIR = Layout(data=2, expert=2)


def batches():
    return torch.randn(3, 4, 24, 32)


def as_one_process(layout, options, budget):
    model = Sparse(**options)
    for layer in model.layers:  # so that each expert is called. `test_stack_layouts.py` has those that run as one.
        layer.experts[0].register_forward_hook(lambda *_: None)
    step = train_both(layout, model, step_of, batches(), budget=budget)
    held = [version_of(expert[0].weight) for expert in model.layers[0].experts]
    return [version.spread is None or version.piece is not None for version in held], dict(step.plan.summary.rows)


@pytest.mark.parametrize(
    ("layout", "options", "budget"),
    [
        (PAIR, {"experts": 5}, 1 << 30),
        slow(PAIR, {"capacity_factor": None}, 1 << 30),
        slow(PAIR, {"experts": 1}, 1 << 30),
        slow(Layout(shard=2, expert=2), {}, 250_000),
        slow(Layout(data=4, expert=2), {}, 1 << 30),
        slow(Layout(shard=4, expert=2), {}, 1 << 30),
        slow(Layout(shard=4, expert=2), {}, 250_000),
        slow(Layout(data=2, shard=2, expert=4), {"capacity_factor": None}, 1 << 30),
        slow(Layout(data=2, expert=2, tensor=2), {}, 1 << 30),
        slow(Layout(data=2, expert=2, pipeline=2), {}, 1 << 30),
        slow(Layout(data=2, expert=2, pipeline=3), {"capacity_factor": None}, 1 << 30),
    ],
    ids=str,
)
def test_experts_are_shared_out(layout, options, budget):
    results = jobs.run(layout, as_one_process, options, budget)
    for holders in zip(*(held for held, _ in results), strict=True):
        assert sum(holders) == layout.data_ranks // layout.expert * layout.tensor
    assert any("expert" in rows["network"] for _, rows in results) and "this process has" in results[0][1]["experts"]


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["data", "shard", "tensor", "pipeline"])
def test_the_other_axes_alone(axis):
    jobs.run(Layout(**{axis: 2}), as_one_process, {}, 1 << 30)


def accumulating_with_a_penalty(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")

    def step(x):
        optimizer.zero_grad(set_to_none=False)
        for part in x.chunk(2):
            loss = model(part) + 1e-3 * sum(param.square().sum() for param in model.parameters())
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return [max(param.grad.abs().max().item() for param in model.parameters())]

    return step


def habits(layout):
    optimizers = lambda params: torch.optim.RMSprop(params, 1e-3, eps=1e-3), jobs.adamw
    for make_step, optimizer in zip((step_of, accumulating_with_a_penalty), optimizers, strict=True):
        train_both(layout, Sparse(), make_step, batches(), optimizer)
    train_both(layout, Sparse(router="gshard").eval(), step_of, batches())
    model = Sparse(dropout=0.1, router="noisy")
    step = partitioner.compile(step_of(model, jobs.adamw(model.parameters())), device="virtual", layout=layout)
    predicted = step.dry_run(own_part(layout, batches()[0])).bytes_sent
    assert all(step(own_part(layout, x))[0].isfinite() for x in batches()) and step.stats.bytes_sent == predicted


@pytest.mark.slow
def test_peoples_habits():
    jobs.run(PAIR, habits)


def own_loop(layout):
    """Under autocast and with 8-bit state, so a token near a tie may choose another expert."""
    model = Sparse(64)
    reference = copy.deepcopy(model)
    partitioner.compile(model, device="virtual", layout=layout, keep={"state8"})
    optimizers = [torch.optim.SGD(each.parameters(), 0.5, momentum=0.5) for each in (model, reference)]
    before = reference.layers[0].experts[3][0].weight.detach().clone()
    for x in torch.randn(3, 4, 24, 64):
        for each, optimizer, part in zip((model, reference), optimizers, (own_part(layout, x), x), strict=True):
            with torch.autocast("cpu", torch.bfloat16):
                loss = each(part)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    ours, theirs = (each.state_dict()["layers.0.experts.3.0.weight"] for each in (model, reference))
    assert (ours - theirs).norm() < 0.2 * (theirs - before).norm()
    assert len(model.plan.lossy["state8"]) == 17


@pytest.mark.slow
def test_a_compiled_model_in_the_users_own_loop():
    jobs.run(Layout(shard=4, expert=2), own_loop)


def ragged_and_resumed(layout, folder):
    model = Sparse()
    reference, optimizer = copy.deepcopy(model), jobs.adamw(model.parameters())
    step = partitioner.compile(step_of(model, optimizer), device="virtual", layout=layout)
    eager = step_of(reference, jobs.adamw(reference.parameters()))
    alone = reference.forward
    reference.forward = lambda parts: sum(map(alone, parts)) / len(parts)
    for number in range(3):
        parts = [torch.randn(2, 9 + 5 * ((number + part) % 3), 32) for part in range(layout.data_ranks)]
        step(parts[layout.data_rank])
        eager(parts)
        if number == 1:
            checkpoint.save(folder, model=model, optimizer=optimizer)
            nn.init.zeros_(model.layers[0].experts[3][0].weight)
            checkpoint.load(folder, model=model, optimizer=optimizer)
    with torch.no_grad():  # between steps, each process has its own input
        own = parts[layout.data_rank]
        torch.testing.assert_close(model(own), alone(own))
    jobs.assert_same_weights(model, reference)


@pytest.mark.parametrize("layout", [PAIR, slow(Layout(shard=4, expert=2))], ids=str)
def test_batches_may_differ_in_length_and_a_checkpoint_has_every_expert(layout, tmp_path):
    jobs.run(layout, ragged_and_resumed, tmp_path / "run")


def refusals(layout):
    model = Sparse(hidden=32)
    model.inlet.weight = model.layers[0].experts[1][0].weight
    with pytest.raises(UnsupportedError, match="in that expert alone"):
        train_both(layout, model, step_of, batches())
    model, x = Sparse(), batches()[0].requires_grad_()
    with pytest.raises(UnsupportedError, match="second derivative"):
        partitioner.compile(
            lambda: torch.autograd.grad(model(x), x, create_graph=True), device="virtual", layout=layout
        )()


@pytest.mark.slow
def test_what_the_expert_axis_cannot_honour_is_refused():
    jobs.run(PAIR, refusals)


@pytest.mark.parametrize(("data", "shard", "expert"), [(4, 1, 2), (1, 6, 3), (2, 2, 4), (6, 4, 6), (3, 2, 1)])
def test_each_expert_is_in_one_process_of_each_group(data, shard, expert):
    meshes = [Mesh(2, data, shard, 2, rank, expert) for rank in range(4 * data * shard)]
    for axis in ("expert", "expert data", "expert shard", "data", "shard"):
        for group in meshes[0].groups(axis):
            assert [meshes[rank].position(axis) for rank in group] == list(range(meshes[0].size(axis)))
    places = [tuple(map(m.position, ("pipeline", "expert data", "expert shard", "expert", "tensor"))) for m in meshes]
    assert len(set(places)) == len(meshes) and meshes[0].size("expert") == expert
    assert [m.position("data") * shard + m.position("shard") for m in meshes[::2]] == [
        *itertools.chain(*[range(data * shard)] * 2)
    ]


def test_the_expert_axis_divides_the_replicas():
    with pytest.raises(ValueError, match=r"must divide data x shard, which is 1.*Layout\(data=2, expert=2\)"):
        Layout(expert=2)
