"""Our Switch layer beside Hugging Face's, and a Switch model beside the dense one of equal FLOPs.

python tests/benchmarks/experts.py [speed] [text] [--text FILE] [--steps N] [--seeds N]
"""

import argparse
import math
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

from partitioner.demo import gpt, text
from partitioner.nn import MoE

SHAPE, HIDDEN, EXPERTS = gpt.Shape(layers=2, width=64, heads=4, batch=32, length=64), 128, 8


def speed(_):
    from transformers import SwitchTransformersConfig
    from transformers.models.switch_transformers.modeling_switch_transformers import SwitchTransformersSparseMLP

    print("| width | experts | tokens | Hugging Face's, ms | ours, ms | our speed |\n" + "|---:" * 6 + "|")
    for width, count, batch, length in ((256, 8, 8, 128), (256, 64, 8, 512), (768, 8, 4, 512)):
        sizes = {"d_model": width, "d_ff": 4 * width, "expert_capacity": math.ceil(1.25 * length / count)}
        config = SwitchTransformersConfig(**sizes, num_experts=count, dropout_rate=0.0, router_jitter_noise=0.0)
        theirs, ours = SwitchTransformersSparseMLP(config), MoE(width, count)
        ours.router.weight = theirs.router.classifier.weight
        for expert, other in zip(ours.experts, theirs.experts.values(), strict=True):
            expert[0].weight, expert[3].weight = other.wi.weight, other.wo.weight
        x, times = torch.randn(batch, length, width, requires_grad=True), ([], [])
        torch.testing.assert_close(ours(x)[0], theirs(x))
        for _ in range(15):
            for layer, own in zip((theirs, ours), times, strict=True):
                ours.zero_grad()
                start = time.perf_counter()
                y, routing = ours(x) if layer is ours else (theirs(x), None)
                (y.square().mean() + (routing.loss if routing else 0)).backward()
                own.append(time.perf_counter() - start)
        ratio = statistics.median(a / b for a, b in zip(*times, strict=True))
        cells = " | ".join(f"{1e3 * statistics.median(each):.0f}" for each in times)
        print(f"| {width} | {count} | {batch * length} | {cells} | {ratio:.2f}x |", flush=True)


class Mixture(nn.Module):
    """The whole batch is one group. With a capacity factor of 1, no more rows are computed than a dense layer has."""

    def __init__(self, balance):
        super().__init__()
        self.layer = MoE(SHAPE.width, EXPERTS, hidden=HIDDEN, capacity_factor=1, balance=balance)

    def forward(self, x):
        y, self.routing = self.layer(x.flatten(0, 1))
        return y.view_as(x)


def dense():
    """Wider by as much arithmetic as a router does."""
    hidden = HIDDEN + EXPERTS // 2
    return nn.Sequential(nn.Linear(SHAPE.width, hidden, False), nn.ReLU(), nn.Linear(hidden, SHAPE.width, False))


def train(path, steps, seed, balance):
    """Validation loss, the busiest expert's load over an even one, and the share of tokens dropped."""
    torch.set_num_threads(1)
    tokens, vocabulary = text.tokenize(text.read_text(path), at_least=10_000)
    data, held_out = tokens.tensor_split([len(tokens) * 9 // 10])
    torch.manual_seed(seed)
    size, model = SHAPE.length + 1, gpt.GPT(SHAPE, vocabulary)
    batches = data[torch.randint(len(data) - size, (steps, SHAPE.batch, 1)) + torch.arange(size)]
    for block in model.blocks:
        block.mlp, block.dropout = dense() if balance is None else Mixture(balance), nn.Identity()
    mixtures = [block.mlp for block in model.blocks if balance is not None]
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, (0.9, 0.99), weight_decay=0.1, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps, pct_start=0.05, cycle_momentum=False)

    def loss_of(batch):
        return nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    for batch in batches:
        (loss_of(batch) + sum(each.routing.loss for each in mixtures)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    rows = held_out[: len(held_out) // size * size].view(-1, size)
    losses, counts = [], torch.zeros(len(model.blocks), 2, EXPERTS)
    with torch.no_grad():
        for batch in rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].split(SHAPE.batch):
            losses.append(loss_of(batch).item() * len(batch) / len(rows))
            for total, each in zip(counts, mixtures, strict=False):
                total += torch.stack([each.routing.load, each.routing.dropped])
    load, dropped = counts.unbind(1)
    return sum(losses), (load.amax(1) / load.mean(1)).mean().item(), (dropped.sum() / load.sum()).item()


def on_text(args):
    print("| model | validation loss | by seed | busiest expert | dropped |\n|---|---:|---|---:|---:|")
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        kinds = {"dense": None, "Switch": 0.01, "Switch, no balance loss": 0.0}
        runs = {
            n: [pool.submit(train, args.text, args.steps, s, b) for s in range(args.seeds)] for n, b in kinds.items()
        }
        for name, futures in runs.items():
            losses, busiest, dropped = zip(*(future.result() for future in futures), strict=True)
            load = f"{statistics.mean(busiest):.2f}x | {statistics.mean(dropped):.1%}" if name != "dense" else "|"
            each = ", ".join(f"{loss:.3f}" for loss in losses)
            print(f"| {name} | {statistics.mean(losses):.3f} | {each} | {load} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["speed", "text"])
    parser.add_argument("--text", type=Path, default=Path(text.__file__).with_name("shakespeare.txt"))
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=2)
    given = parser.parse_args()
    for part in given.parts:
        {"speed": speed, "text": on_text}[part](given)
