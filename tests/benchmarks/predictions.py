"""On this CPU: a calibrated profile's predictions against real steps, and `tune`'s pick against timing them all."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import transformers as hf

import partitioner
from support import real_models

MODELS = ("gpt2", "bert", "llama_with_lora", "vit", "resnet", "t5", "unet")


def timed(step, *args):
    start = time.perf_counter()
    step(*args)
    return time.perf_counter() - start


def predictions(profile, calls):
    print("| model | predicted, s | measured, s | error |\n|---|---|---|---|")
    for name in MODELS:
        _, plain, make_batch = real_models.training(name, pretrained=True)
        step, batch = partitioner.compile(plain, device="cpu", hardware=profile), make_batch()
        predicted = step.dry_run(batch).seconds
        times = [timed(step, batch) for _ in range(3 + calls)][3:]
        measured = statistics.median(times)
        spread = f"{measured:.2f} ({min(times):.2f} to {max(times):.2f})"
        print(f"| {name} | {predicted:.2f} | {spread} | {predicted / measured - 1:+.0%} |", flush=True)


def tuning(profile, budget, rounds, total=32):
    torch.manual_seed(0)
    shape = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 6}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**shape, vocab_size=2048, use_cache=False))
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(2048, (total, 128))

    def step(*micro_batches):
        for batch in micro_batches:
            (model(batch, labels=batch).loss / len(micro_batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    options = {"budget": budget, "device": "cpu", "hardware": profile}
    start = time.perf_counter()
    result = partitioner.tune(step, lambda size: tokens[:size], total_batch=total, **options)
    took = time.perf_counter() - start
    steps = {size: partitioner.compile(step, **options) for size in (1, 2, 4, 8, 16, 32)}
    times = defaultdict(list)
    for _ in range(rounds):
        for size, compiled in steps.items():
            with contextlib.suppress(partitioner.BudgetError):
                steady = [timed(compiled, *tokens.split(size)) for _ in range(4)][2:]
                times[size] += steady
    medians = {size: statistics.median(found) for size, found in times.items()}
    each = ", ".join(f"{size}: {seconds:.2f} s" for size, seconds in medians.items())
    excess = medians[result.micro_batch] / min(medians.values()) - 1
    print(f"\n- In {budget}, `tune` took {took:.0f} s and picked {result.micro_batch}, {excess:.1%} over the best.")
    print(f"  - Each micro-batch size took: {each}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", help="instead of calibrating first")
    parser.add_argument("--calls", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--budgets", nargs="*", default=["320MiB"], help="for tune")
    given = parser.parse_args()
    os.environ["PARTITIONER_CACHE"] = "off"
    with tempfile.TemporaryDirectory() as folder:
        path = given.profile or str(Path(folder, "cpu.toml"))
        if not given.profile:
            subprocess.run(
                [sys.executable, "-m", "partitioner", "calibrate", "--device", "cpu", "--out", path],
                check=True,
                stdout=sys.stderr,
            )
        if given.calls:
            predictions(path, given.calls)
        for budget in given.budgets if given.rounds else ():
            tuning(path, budget, given.rounds)
