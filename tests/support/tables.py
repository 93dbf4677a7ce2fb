"""A table of plain tensors that states what `TieredEmbeddingBag` is to do, and a model to train beside either."""

import os

import torch
from torch import nn

import partitioner
from partitioner.nn import TieredEmbeddingBag
from support import jobs, resumable

WIDTH, STEPS, FATAL_STEP = 8, 6, 3
TINY = 1500  # bytes of RAM: a dozen rows, fewer than a batch has
EXTREMES = [0, -1, 2**63 - 1, -(2**63), 1 << 32, 256]


def batches(steps=STEPS):
    generator = torch.Generator().manual_seed(1)
    keys = torch.cat([torch.tensor(EXTREMES), torch.randint(-(2**63), 2**63 - 1, (200,), generator=generator)])
    return keys[(torch.rand(steps, 24, 5, generator=generator) ** 2 * len(keys)).long()]


class InMemory(nn.Module):
    """A parameter for each key, so that PyTorch's own optimizers update only the rows that were used."""

    def __init__(self, optimizer, mode="mean"):
        super().__init__()
        keys = batches().unique()
        with torch.no_grad():
            start = TieredEmbeddingBag(WIDTH)(keys[:, None])
        self.rows = {key: row.clone().requires_grad_() for key, row in zip(keys.tolist(), start, strict=True)}
        self.mode, self.sums = mode, dict.fromkeys(self.rows, 0.0)
        kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}.get(optimizer)
        self.optimizer = kind and kind(self.rows.values(), 0.05, **({"eps": 1e-4} if optimizer == "adam" else {}))

    def forward(self, keys):
        rows = torch.stack([self.rows[key] for key in keys.flatten().tolist()]).view(*keys.shape, -1)
        return getattr(rows, self.mode.replace("max", "amax"))(1)

    def prefetch(self, keys):
        pass

    @torch.no_grad()
    def step(self):
        if self.optimizer:
            self.optimizer.step()
        for key, row in self.rows.items():
            if row.grad is not None and not self.optimizer:
                self.sums[key] += row.grad.square().mean()
                row -= 0.05 * row.grad / (self.sums[key].sqrt() + 1e-4)
            row.grad = None


def tiered(optimizer="adagrad", ram_budget=TINY, **options):
    return TieredEmbeddingBag(WIDTH, optimizer=optimizer, eps=1e-4, ram_budget=ram_budget, **options)


def training(table, place=lambda model: model):
    torch.manual_seed(0)
    model = nn.ModuleDict({"table": table, "tower": nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, 1))})
    place(model)
    optimizer = jobs.adamw(model.tower.parameters())

    def step(keys, coming):
        total = 0
        for part in keys.chunk(2):
            loss = (model.tower(table(part)).squeeze(1) - (part[:, 0] % 3)).square().mean()
            table.prefetch(coming)
            loss.backward()
            total = total + loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        table.step()
        return total

    return {"model": model, "optimizer": optimizer}, step


def outcome(model):
    with torch.no_grad():
        return model.table(batches().unique()[:, None]), model.tower.state_dict()


def expected(optimizer="adagrad", mode="mean"):
    items, step = training(InMemory(optimizer, mode))
    return [step(batch, batch).item() for batch in batches()], outcome(items["model"])


def train(layout, folder=None, fate=None, last=STEPS):
    """From the folder's checkpoint, if there is one. A server returns None."""
    if layout.is_server:
        if fate == "server":
            arrange_death()
        return partitioner.nn.serve(layout)
    items, step = training(tiered(layout=layout))
    step, data = partitioner.compile(step, device="virtual", layout=layout), batches()
    first = ((folder and partitioner.checkpoint.load(folder, **items)) or {"done": 0})["done"]
    for number in range(first, last):
        if number == FATAL_STEP and fate == "trainer" and os.environ["RANK"] == "1":
            arrange_death(after=0)
        step(jobs.own_part(layout, data[number]), jobs.own_part(layout, data[(number + 1) % STEPS]))
        if folder:
            partitioner.checkpoint.save(folder, **items, done=number + 1)
    rows, dense = outcome(items["model"])
    return first, (rows.clone(), {name: tensor.clone() for name, tensor in dense.items()})


def arrange_death(after=FATAL_STEP):
    """With half a file of rows written."""
    from partitioner.runtime.tables import saved

    original, calls = saved.write, []

    def doomed(path, blocks):
        calls.append(original(path, blocks))
        if len(calls) > after:
            os.truncate(path, path.stat().st_size // 2)
            resumable.die()

    saved.write = doomed
