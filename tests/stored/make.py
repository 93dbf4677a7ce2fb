"""Writes the samples in this folder. It needs bitsandbytes. A sample of a released format is never written again.

python tests/stored/make.py bitsandbytes | optimizer-1
"""

import copy
import sys
from pathlib import Path

import torch

SHAPES = (65, 64), (9,)  # one that is coded, with a ragged last block, and one that is too small
OPTIONS = {
    "AdamW8bit": {"lr": 1e-2},
    "Adam8bit": {"lr": 1e-2, "weight_decay": 0.5},
    "SGD8bit": {"lr": 1e-2, "momentum": 0.8},
}


def give_gradients(params, step):
    for param in params:
        param.grad = torch.arange(param.numel()).mul(0.37 + step).sin().view_as(param).mul(0.1).to(param.dtype)


def sample(kind, dtype=torch.float32, **options):
    """The state after three steps, and the weights before and after the fourth."""
    params = [torch.nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in SHAPES]
    optimizer = kind(params, **options)
    for step in range(4):
        saved = copy.deepcopy({"optimizer": optimizer.state_dict(), "before": [p.detach() for p in params]})
        give_gradients(params, step)
        optimizer.step()
    return saved | {"after": [p.detach() for p in params]}


if __name__ == "__main__":
    if sys.argv[1] == "bitsandbytes":
        import bitsandbytes

        samples = {name: sample(getattr(bitsandbytes.optim, name), **options) for name, options in OPTIONS.items()}
    else:
        from partitioner import optim

        samples = {"AdamW8bit": sample(optim.AdamW8bit, torch.bfloat16, lr=1e-2, master_weights=True)}
    torch.save(samples, Path(__file__).with_name(f"{sys.argv[1]}.pt"))
