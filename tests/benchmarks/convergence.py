"""Validation loss on Shakespeare under each lossy option, beside exact training, and the 8-bit paper's ablation.

python tests/benchmarks/convergence.py [--masters] [--text FILE] [--steps N] [--seeds N] [--processes N]

A character-level GPT learns the first 60% of the text from scratch. Its exact result is then frozen, and
fine-tuned with LoRA on the next 30%. The last 10% is for validation. Runs of one seed share weights and batches.
Fine-tuning and the ablation take a fifth of the steps. `--masters` runs only the options with smaller master weights.
"""

import argparse
import dataclasses
import math
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import nn

import partitioner
from partitioner.demo import gpt, text
from partitioner.driver.devices import OWNERS
from partitioner.passes.cost import cards
from partitioner.runtime.kernels import coded
from partitioner.runtime.spec import coding
from partitioner.runtime.spec.updates import BOOKS

SHAPE, RANK = gpt.Shape(layers=3, width=128, heads=4, batch=16, length=64), 32
# With a slow link and slow arithmetic, the solver would sooner quantize an activation than swap or recompute it.
PACKING = dataclasses.replace(cards.DEFAULT, flops32=1e10, link_bytes_per_second=1e6)
PACKING_SHARE = 0.45  # of the peak without a limit
SCRATCH = ["state8"], ["activations8"], ["delayed_update"], ["state8", "activations8", "delayed_update"]
MASTERS = ["master8"], ["state8", "master8"]
LORA = ["weights8"], ["weights4"], ["state8", "activations8", "weights8", "weights4", "delayed_update"]
ABLATIONS = {  # (dynamic book, blocks, stable embedding)
    "32-bit, stable embedding": None,
    "8-bit, all three": (True, True, True),
    "no stable embedding": (True, True, False),
    "no blocks": (True, False, True),
    "no dynamic book": (False, True, True),
    "none of the three": (False, False, False),
}


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = (
            base,
            nn.Linear(base.in_features, RANK, False),
            nn.Linear(RANK, base.out_features, False),
        )
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def with_lora(model, weights):
    model.load_state_dict(weights)
    model.requires_grad_(False)
    for block in model.blocks:
        block.qkv, block.mlp[0], block.mlp[2] = map(Adapted, (block.qkv, block.mlp[0], block.mlp[2]))


def round_state(optimizer, dynamic, blocks):
    """8-bit Adam stated plainly, with parts left out: after each step, round both moments to a book."""
    plain = coding.linear(8), coding.Book("linear", torch.linspace(0, 1, 256).numpy())
    for param, state in optimizer.state.items():
        if param.numel() >= coding.MIN_CODED_NUMEL and not getattr(param, coding.FULL_STATE, False):
            for name, book in zip(("exp_avg", "exp_avg_sq"), BOOKS if dynamic else plain, strict=True):
                rows = coded.encode_twin(state[name], book, coding.STATE_BLOCK if blocks else param.numel())
                state[name].copy_(coded.decode_twin(rows, book, param.numel()).view_as(param))


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def train(path, steps, seed, lossy=(), ablation="", base=None):
    """Returns the validation loss and the weights."""
    torch.set_num_threads(1)
    OWNERS.clear()
    tokens, vocabulary = text.tokenize(text.read_text(path), at_least=10_000)
    first, second, held_out = tokens.tensor_split([len(tokens) * 6 // 10, len(tokens) * 9 // 10])
    torch.manual_seed(seed)
    model, parts = gpt.GPT(SHAPE, vocabulary), ABLATIONS.get(ablation)
    if ablation and (stable := partitioner.nn.StableEmbedding(vocabulary, SHAPE.width)) and (not parts or parts[2]):
        model.tokens = stable
    if base is not None:
        with_lora(model, base)
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 1e-3, (0.9, 0.99), weight_decay=0.1
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: min((i + 1) / 40, 0.51 + 0.49 * math.cos(math.pi * i / steps))
    )

    def step(batch):
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    data, size = first if base is None else second, SHAPE.length + 1
    batches = data[torch.randint(len(data) - size, (steps, SHAPE.batch, 1)) + torch.arange(size)]
    options = {"device": "virtual", "hardware": PACKING, "keep": lossy}
    if "activations8" in lossy:
        options["budget"] = int(PACKING_SHARE * partitioner.compile(step, **options).dry_run(batches[0]).peak_bytes)
    step = partitioner.compile(step, **options) if lossy else step
    for batch in batches:
        step(batch)
        if parts:
            round_state(optimizer, *parts[:2])
    used = {option: len(names) for option, names in step.plan.lossy.items()} if lossy else {}
    assert used.keys() >= set(lossy) - {"weights8" * ("weights4" in lossy)}, f"{lossy} were asked for, and {used} used"
    with torch.no_grad():
        rows = held_out[: len(held_out) // size * size].view(-1, size)
        partitioner.release(model).eval()
        return sum(loss_of(model, part).item() * len(part) for part in rows.split(64)) / len(rows), model.state_dict()


def report(title, results):
    exact = [future.result()[0] for future in next(iter(results.values()))]
    print(f"\n| {title} | mean validation loss | change | largest change on one seed | spread between seeds |")
    print("|---" * 5 + "|")
    for name, futures in results.items():
        losses = [future.result()[0] for future in futures]
        mean, worst = statistics.mean(losses), max((a / b - 1 for a, b in zip(losses, exact, strict=True)), key=abs)
        change, spread = mean / statistics.mean(exact) - 1, (max(losses) - min(losses)) / mean
        print(f"| {name} | {mean:.4f} | {change:+.2%} | {worst:+.2%} | {spread:.2%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--masters", action="store_true")
    parser.add_argument("--text", type=Path, default=Path(text.__file__).with_name("shakespeare.txt"))
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:

        def runs(steps=args.steps, bases=None, **options):
            seeds = range(args.seeds)
            return [pool.submit(train, args.text, steps, seed, base=bases and bases[seed], **options) for seed in seeds]

        options = MASTERS if args.masters else SCRATCH
        scratch = {" + ".join(lossy) or "exact": runs(lossy=lossy) for lossy in ((), *options)}
        if args.masters:
            return report("from scratch", scratch)
        bases = [future.result()[1] for future in scratch["exact"]]
        lora = {" + ".join(lossy) or "exact": runs(args.steps // 5, bases, lossy=lossy) for lossy in ((), *LORA)}
        ablations = {name: runs(args.steps // 5, ablation=name) for name in ABLATIONS}
        ablations["32-bit, plain embedding"] = runs(args.steps // 5)
        for title, results in (("from scratch", scratch), ("LoRA", lora), ("optimizer state", ablations)):
            report(title, results)


if __name__ == "__main__":
    main()
