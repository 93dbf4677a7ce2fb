"""Random scripts for two processes: replicas train as under DDP, and what should agree and does not is an error."""

import copy
import random

import torch
from torch import nn

import partitioner

STEPS = 6
FOLLOWERS = [  # of a buffer that follows the batch
    lambda module, out: module.centre.lerp_(out.mean(0), 0.5),
    lambda module, out: setattr(module, "centre", 0.9 * module.centre + out.std(0)),
    lambda module, out: module.centre[:4].copy_(out[0, :4]),
    lambda module, out: module.centre.data.add_(out.abs().mean().item()),
    lambda module, out: None,
]


class Model(nn.Module):
    def __init__(self, follow):
        super().__init__()
        self.body, self.follow = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)), follow
        self.register_buffer("centre", torch.zeros(16))

    def forward(self, x):
        out = self.body(x)
        loss = (out - self.centre.clone() - x).square().mean()
        self.follow(self, out.detach())
        return loss


def step_of(model, optimizer):
    def step(x, rate):
        optimizer.zero_grad()
        model(x).backward()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()

    return step


def check(layout, seed):
    """Every process calls it. At one step the second gets another learning rate or, within one model, another input."""
    rng, odd = random.Random(seed), torch.distributed.get_rank() == 1
    torch.manual_seed(seed)
    model, replicas = Model(rng.choice(FOLLOWERS)), layout.data_ranks > 1
    reference = copy.deepcopy(model)
    kind, options = rng.choice([(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.AdamW, {"eps": 1e-4})])
    eager = nn.parallel.DistributedDataParallel(reference) if replicas else reference
    eager = step_of(eager, kind(reference.parameters(), **options))
    budget = rng.choice([1 << 30, 40_000])
    step = step_of(model, kind(model.parameters(), **options))
    step = partitioner.compile(step, device="virtual", layout=layout, budget=budget)
    wrong_at, wrong_rate = rng.randrange(STEPS), replicas or rng.random() < 0.5
    for number in range(STEPS):
        batch, rate = torch.randn(2, rng.choice([4, 6]), 16)[layout.data_rank], rng.uniform(0.001, 0.01)
        if number == wrong_at:
            other, kept = batch.clone(), model.centre.clone()
            other[rng.randrange(4), rng.randrange(16)] += odd and not wrong_rate
            try:
                step(other, rate * (1 + (odd and wrong_rate)))
            except partitioner.PeerError:
                model.centre = kept  # a sync may have let the forward pass run
            else:
                raise AssertionError(f"seed {seed}: the processes differed, and no error was raised")
        eager(batch, rate), step(batch, rate)
    torch.distributed.broadcast(reference.centre, 0)  # DDP would, at its next forward pass
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=2e-5)
    assert step.stats.peak_bytes <= budget
    partitioner.release(model)
