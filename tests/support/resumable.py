"""A training script for torchrun that resumes by itself: resumable.py FOLDER [where to die on the first attempt]."""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import partitioner

STEPS, FATAL_STEP = 6, 3


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def train(layout, folder, fate=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 64), nn.Linear(64, 64))
    batches = torch.randn(STEPS, 8, 64)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    items = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    torch.manual_seed(layout.data_rank)

    @partitioner.compile(device="virtual", layout=layout)
    def step(batch):
        for part in batch.chunk(2):
            (model(part) - part).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    first = (partitioner.checkpoint.load(folder, **items) or {"done": 0})["done"]
    for number in range(first, STEPS):
        if number == FATAL_STEP and fate and os.environ["RANK"] == "1":
            arrange_death(fate)
        step(batches[number].chunk(layout.data_ranks)[layout.data_rank])
        partitioner.checkpoint.save(folder, **items, done=number + 1)
    return first


def arrange_death(fate):
    """At the second call of something that a step, or a save, calls many times."""
    from partitioner.checkpoint.tensors import SavePlanner
    from partitioner.runtime.machine.machine import Machine

    owner, name = {"mid-step": (Machine, "arrive"), "mid-save": (SavePlanner, "resolve_data")}[fate]
    original, calls = getattr(owner, name), []

    def doomed(*args, **kwargs):
        calls.append(None)
        return die() if len(calls) == 2 else original(*args, **kwargs)

    setattr(owner, name, doomed)


if __name__ == "__main__":
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    began = train(partitioner.Layout(shard=2), sys.argv[1], None if attempt else sys.argv[2])
    Path(f"{sys.argv[1]}.began").write_text(f"attempt {attempt} at step {began}")
