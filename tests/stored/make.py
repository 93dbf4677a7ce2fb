"""Writes the samples in this folder. It needs bitsandbytes. A sample of a released format is never written again.
The whole objects in `objects-1.pt` were pickled by commit c864aa9.

python tests/stored/make.py bitsandbytes | optimizer-1 | optimizer-2 | table-state-2 | objects-1
PYTHONPATH=tests python tests/stored/make.py plan-2
torchrun --nproc-per-node 2 make.py checkpoint-2 | table-1     (from this folder)
"""

import copy
import io
import sys
from pathlib import Path

import torch

import partitioner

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


def trained(steps, layout=None):
    model = torch.nn.Linear(64, 65)
    for param in model.parameters():
        torch.nn.init.ones_(param)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)

    def step():
        model(torch.arange(64.0).sin()).mul(torch.arange(65.0)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(steps):
        (partitioner.compile(step, device="virtual", layout=layout) if layout else step)()
    return {"model": model, "optimizer": optimizer}


KEYS = torch.tensor([[0], [-1], [2**63 - 1], [12345], [7], [8]])


def stepped(table):
    table(KEYS).sub(torch.arange(4.0)).square().sum().backward()
    table.step()
    return table


def table(steps, layout=None):
    made = partitioner.nn.TieredEmbeddingBag(4, optimizer="adam", seed=5, layout=layout)
    for _ in range(steps):
        stepped(made)
    return made


def with_table(steps):
    model = torch.nn.Sequential(table(0), torch.nn.Linear(4, 1))
    for param in model[1].parameters():
        torch.nn.init.ones_(param)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
    for _ in range(steps):
        model(KEYS).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        model[0].step()
    return model, optimizer


def step_once(model, optimizer):
    tokens = torch.arange(64).view(2, 32)
    y, routing = model["experts"](model["embedding"](tokens))
    loss = model["head"](y).sin().mean() + routing.loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def objects():
    """Whole models and optimizers after a step, and the weights after the next. One model's step was compiled."""
    made = {}
    for name, router in zip(partitioner.optim.__all__, ["switch", "gshard", "noisy"] * 2, strict=True):
        torch.manual_seed(0)
        layers = {
            "embedding": partitioner.nn.StableEmbedding(64, 8),
            "experts": partitioner.nn.MoE(8, 3, router=router),
        }
        layers["head"] = torch.nn.Linear(8, 512 if name.endswith("8bit") else 1)  # large enough to be coded
        model, options = torch.nn.ModuleDict(layers), {"momentum": 0.5} if name.startswith("SGD") else {}
        optimizer = getattr(partitioner.optim, name)(model.parameters(), lr=0.01, **options)
        (partitioner.compile(step_once, device="virtual") if name == "AdamW8bit" else step_once)(model, optimizer)
        torch.save((model, optimizer), pickled := io.BytesIO())
        torch.manual_seed(1)
        step_once(model, optimizer)
        made[name] = pickled.getvalue(), [param.detach().cpu().clone() for param in model.parameters()]
    return made


if __name__ == "__main__":
    if sys.argv[1] == "objects-1":
        torch.save(objects(), Path(__file__).with_name("objects-1.pt"))
        sys.exit()
    if sys.argv[1] == "optimizer-2":
        made = sample(partitioner.optim.AdamW8bit, torch.bfloat16, lr=1e-2, master_weights="8bit")
        torch.save(made, Path(__file__).with_name("optimizer-2.pt"))
        sys.exit()
    if sys.argv[1] == "plan-2":
        from support import pages

        model, batch = (
            torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2))),
            (torch.ones(2, 8), torch.arange(2)),
        )
        pages.stages(model, batch, partitioner.Layout(pipeline=2), 1).save(Path(__file__).with_name("plan-2.json"))
        sys.exit()
    if sys.argv[1].startswith("table-state"):
        states = [each.state_dict() for each in with_table(2)]
        states[0]["0._extra_state"] = states[0]["0._extra_state"].detach()  # as safetensors would hold it
        torch.save({"model": states[0], "optimizer": states[1]}, Path(__file__).with_name(f"{sys.argv[1]}.pt"))
        sys.exit()
    if sys.argv[1] == "table-1":
        partitioner.checkpoint.save(sys.argv[1], table=table(2, partitioner.Layout(data=2)))
        sys.exit()
    if sys.argv[1] == "checkpoint-2":
        partitioner.checkpoint.save(sys.argv[1], **trained(1, partitioner.Layout(shard=2)), step=1)
        sys.exit()
    if sys.argv[1] == "bitsandbytes":
        import bitsandbytes

        samples = {name: sample(getattr(bitsandbytes.optim, name), **options) for name, options in OPTIONS.items()}
    else:
        samples = {"AdamW8bit": sample(partitioner.optim.AdamW8bit, torch.bfloat16, lr=1e-2, master_weights=True)}
    torch.save(samples, Path(__file__).with_name(f"{sys.argv[1]}.pt"))
