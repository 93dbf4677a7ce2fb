"""Seeded random training scripts: chains, skips, shared weights, views, in-place ops, dropout and syncs."""

import functools
import random

import torch
from torch import nn
from torch.nn import functional as F

WIDTH, CALLS = 32, 6
KINDS = ["linear"] * 4 + ["skip", "gate", "view", "slice", "in_place", "dropout", "norm", "batch_norm", "tanh", "noise"]
OPTIMIZERS = [
    lambda params: torch.optim.AdamW(params, lr=1e-3, eps=1e-3),
    lambda params: torch.optim.Adam(params, lr=1e-3, eps=1e-3, weight_decay=0.1, foreach=True),
    lambda params: torch.optim.SGD(params, lr=0.01, momentum=0.9),
    lambda params: torch.optim.RMSprop(params, lr=1e-3, eps=1e-2),
]


class Layer(nn.Module):
    def __init__(self, rng, linears):
        super().__init__()
        self.kind, self.back = rng.choice(KINDS), rng.randint(1, 5)
        if self.kind == "linear":
            shared = linears and rng.random() < 0.2
            self.inner = rng.choice(linears) if shared else nn.Linear(WIDTH, WIDTH, bias=rng.random() < 0.7)
            linears.append(self.inner.requires_grad_(rng.random() < 0.9))
        elif self.kind in ("norm", "batch_norm"):
            self.inner = nn.LayerNorm(WIDTH) if self.kind == "norm" else nn.BatchNorm1d(WIDTH)

    def forward(self, history):
        x, earlier = history[-1], history[-min(self.back, len(history))]
        if self.kind == "skip":
            return (x + earlier) * 0.7
        if self.kind == "gate":
            return x * torch.sigmoid(earlier)
        if self.kind == "view":
            return x.reshape(-1, 4, WIDTH // 4).transpose(1, 2).reshape(-1, WIDTH).sin()
        if self.kind == "slice":
            left, right = x.chunk(2, dim=1)
            return torch.cat([right, F.gelu(left)], dim=1)
        if self.kind == "in_place":
            y = x * 1.5
            y[:, : WIDTH // 2].mul_(0.5)
            y += earlier
            return y.relu_()
        if self.kind == "dropout":
            return F.dropout(x, 0.2)
        if self.kind == "noise":
            return x + 0.1 * torch.randn_like(x)
        return x.tanh() if self.kind == "tanh" else self.inner(x)


class Stack(nn.ModuleList):
    def forward(self, history, skipped, after_layer, kept):
        for i, layer in enumerate(self):
            history.append(history[-1] if i == skipped else layer(history))
            after_layer(i, history)
        seen = [history[-1]] + history[1::6] + ([] if kept is None else [history[kept + 1]])
        history.clear()
        return seen


def script(seed, target, wrap, after_call=lambda step, raised: None, whole_step=True):
    """Train, and return everything that a user could see. `wrap` gets the step, or else the stack of layers."""
    rng, linears = random.Random(seed), []
    torch.manual_seed(seed)
    depth = rng.randint(3, 24)
    layers = Stack(Layer(rng, linears) for _ in range(depth))
    model = target.model(nn.ModuleDict({"layers": layers, "head": nn.Linear(WIDTH, 8)}))
    optimizer = rng.choice(OPTIMIZERS)([p for p in model.parameters() if p.requires_grad])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    rows, micro_batches, clip = rng.choice([16, 64, 256]), rng.choice([1, 1, 2, 3]), rng.random() < 0.5
    period, zero_first = rng.choice([1, 1, 1, 2]), rng.random() < 0.3
    places = [*range(depth), "loss", "backward", "update"]

    def random_syncs():
        return {rng.choice(places): rng.randint(1, 6) for _ in range(rng.choice([0, 0, 1, 3]))}

    usual = {"syncs": random_syncs(), "skipped": None, "kept": rng.choice([None, rng.randrange(depth)]), "rows": rows}
    departures = {
        "syncs": random_syncs(),
        "skipped": rng.randrange(depth),
        "kept": rng.randrange(depth),
        "rows": rng.choice([rows * 3 // 4, rows * 2]),
        "no_backward": True,
        "bad_label": rng.randrange(micro_batches) if target.name != "cuda" else None,
    }
    seen = []

    def sync(habits, place, tensors):
        if place in habits["syncs"]:
            seen.append(tensors[-min(habits["syncs"][place], len(tensors))].detach().abs().max().item())

    def step(batches, habits, update):
        if zero_first and period == 1:
            optimizer.zero_grad()
        for x, y in batches:
            history = layers([x.to(target.device)], habits["skipped"], functools.partial(sync, habits), habits["kept"])
            loss = F.cross_entropy(model["head"](history[0]), y)
            sync(habits, "loss", [*history, loss])
            kept = None if habits["kept"] is None else history[-1].detach()
            del history
            if "no_backward" not in habits:
                loss.backward()
                sync(habits, "backward", [model["head"].weight.grad, loss])
        if update:
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            sync(habits, "update", [model["head"].weight, loss])
            if not (zero_first and period == 1):
                optimizer.zero_grad()
        return loss.detach(), kept

    compiled = wrap(step if whole_step else layers)
    step, outputs = compiled if whole_step else step, []
    for call in range(CALLS):
        habits = dict(usual)
        if call >= 3 and rng.random() < 0.6:
            habits.update([rng.choice(list(departures.items()))])
        sizes = [habits["rows"]] * micro_batches
        batches = [(torch.randn(n, WIDTH), torch.randint(8, (n,)).to(target.device)) for n in sizes]
        if habits.get("bad_label") is not None:
            batches[habits["bad_label"]][1].add_(8)
        mark = len(seen)
        try:
            loss, kept = step(batches, habits, call % period == period - 1)
        except IndexError:
            del seen[mark:]  # Python's own side effects run on until the error surfaces
            after_call(compiled, True)
            continue
        outputs.append((loss.cpu(), torch.zeros(0) if kept is None else kept.cpu()))
        del loss, kept
        after_call(compiled, False)
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    next_draw = torch.rand_like(torch.empty(4, device=target.device))
    return outputs, seen, model.state_dict(), optimizer.state_dict()["state"], grads, next_draw
