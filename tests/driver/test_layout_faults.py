"""What goes wrong in a job gets an error in every process, and none hangs."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import partitioner
from partitioner import BudgetError, Layout, PeerError, UnsupportedError
from support import jobs


def trainer(layout, model=None, extra=lambda loss: loss, **options):
    model = model or nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(batch):
        loss = extra(model(batch).square().mean())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return model, partitioner.compile(step, device="virtual", layout=layout, **options) if layout else step


def disagreements(layout):
    """Each is refused before anything runs, so the job goes on."""
    odd, batch = jobs.rank() == 1, torch.randn(8, 32)
    changes = [lambda loss: loss]
    model, step = trainer(layout, extra=lambda loss: changes[-1](loss))
    reference, eager = trainer(None, copy.deepcopy(model))
    with pytest.raises(PeerError, match=r"different inputs\. Feed each process part layout\.data_rank"):
        step(batch + odd)
    with pytest.raises(PeerError, match="process 0 and process 1 recorded different graphs"):
        step(batch[: 4 + odd])
    changes.append(lambda loss: loss.sin() if odd else loss.cos())
    with pytest.raises(PeerError, match=r"One has cos.* where the other has sin"):
        step(batch)
    changes.append(lambda loss: loss * torch.rand_like(loss))
    torch.manual_seed(jobs.rank())
    with pytest.raises(PeerError, match="different random numbers"):
        step(batch)
    changes.append(changes[0])
    for _ in range(5):
        torch.testing.assert_close(step(batch), eager(batch))
    batch[-1, -1] += odd
    with pytest.raises(PeerError, match="different inputs"):
        step(batch)
    jobs.assert_same_weights(model, reference)


@pytest.mark.parametrize(
    "layout", [Layout(tensor=2), pytest.param(Layout(pipeline=2), marks=pytest.mark.slow)], ids=str
)
def test_the_processes_of_one_model_must_do_the_same(layout):
    jobs.run(layout, disagreements)


def unlike_replicas(layout):
    odd, batch = jobs.rank() == 1, torch.randn(8, 32)
    with pytest.raises(PeerError, match="use different weights"):
        trainer(layout, nn.Linear(32, 32 + odd))[1](batch)
    model, step = trainer(layout)
    step(batch)
    model[0].weight.requires_grad_(not odd)
    with pytest.raises(PeerError, match="would average different gradients"):
        step(batch)
    model[0].weight.requires_grad_(True)
    with pytest.raises(BudgetError):
        trainer(layout, model, budget=2_000 if odd else 1 << 30)[1](batch)
    step(batch)


def test_replicas_must_train_the_same_weights_and_one_that_does_not_fit_stops_all():
    jobs.run(Layout(data=2), unlike_replicas)


def stalling(layout):
    step, batch = trainer(layout)[1], torch.randn(8, 32)
    step(batch)
    if jobs.rank():
        return time.sleep(8)
    with pytest.raises(PeerError, match=r"within 5 seconds \(PARTITIONER_TIMEOUT\)"):
        step(batch)


@pytest.mark.slow
def test_a_process_that_stalls_is_given_up_on():
    jobs.run(Layout(shard=2), stalling, PARTITIONER_TIMEOUT=5)


def refusals(layout):
    batch = torch.randn(8, 32)
    with pytest.raises(UnsupportedError, match="statistics over one process's part of the batch"):
        trainer(layout, nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)))[1](batch)
    model, step = trainer(layout)
    step(batch)
    with pytest.raises(UnsupportedError, match="create_graph"):
        partitioner.compile(lambda: model(batch).sum().backward(create_graph=True), layout=layout, device="virtual")()
    plain = torch.ones(32, requires_grad=True)
    optimizer = torch.optim.SGD([plain], 0.1)
    options = {"layout": layout, "device": "virtual"}
    with pytest.raises(UnsupportedError, match=r"Make it a torch\.nn\.Parameter"):
        partitioner.compile(lambda: (model(batch * plain).sum().backward(), optimizer.step()), **options)()
    hook = model[0].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with hook, pytest.raises(UnsupportedError, match="steps an optimizer inside backward"):
        step(batch)
    model.zero_grad()
    with pytest.raises(UnsupportedError, match=r"laid out as \(data=2\)"):
        trainer(Layout(shard=2), model)[1](batch)
    partitioner.release(model)
    trainer(Layout(shard=2), model)[1](batch)


def test_what_a_layout_cannot_honour_is_refused():
    jobs.run(Layout(data=2), refusals)


def own_collective(layout):
    model = nn.Linear(32, 32)

    @partitioner.compile(device="virtual", layout=layout)
    def step(batch):
        loss = model(batch).square().mean()
        loss.backward()
        total = loss.detach().clone()
        dist.all_reduce(total)
        return loss.detach(), total / 2

    dist.init_process_group("gloo")
    loss, mean = step(torch.randn(8, 32) * (1 + jobs.rank()))
    assert mean.item() == pytest.approx(jobs.mean_over_job(loss)) != pytest.approx(loss.item())


def test_a_step_may_make_collectives_of_its_own():
    jobs.run(Layout(data=2), own_collective)


def test_a_layout_must_match_the_job(monkeypatch):
    with pytest.raises(ValueError, match=r"is for 4 processes, and this job has 1\. Start it with torchrun"):
        trainer(Layout(data=2, tensor=2))[1](torch.randn(8, 32))
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ValueError, match="make the sizes multiply to 3"):
        _ = Layout(data=2).data_rank


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: Layout(data=0), ValueError, "1 or more"),
        (lambda: Layout(tensor="2"), TypeError, "a number of processes, not a str"),
        (lambda: Layout(data=1 << 20, shard=2), ValueError, "more than 1,048,576"),
        (lambda: trainer({"data": 2}), TypeError, r"or a partitioner\.Layout"),
        (lambda: trainer(Layout(data=2), verify=True), UnsupportedError, "in one process"),
        (lambda: trainer(Layout(data=2), allow="weights8"), UnsupportedError, '"state8" does'),
    ],
)
def test_bad_options(make, kind, message):
    with pytest.raises(kind, match=message):
        make()


def test_a_layout_cannot_be_disabled(monkeypatch):
    monkeypatch.setenv("PARTITIONER_DISABLE", "1")
    with pytest.raises(UnsupportedError, match="train alone"):
        trainer(Layout(data=2))[1](torch.randn(8, 32))
