"""Train well-known models, pretrained where there are weights, in a third of eager's peak on the virtual device.

PYTHONPATH=tests python tests/benchmarks/models.py [NAME ...]
"""

import argparse
import gc
import sys
import tempfile
import time

import torch
import transformers

import partitioner
from partitioner.demo.training import eager_peak
from support.real_models import MODELS, logged, trainer, training

STEPS = 6
MAX_LOSS_GAP = 1e-3  # relative


def in_a_loop(name, budget):
    """The losses, the peak, and the seconds of the last step."""
    model, step, make_batch = training(name, pretrained=True)
    if budget:
        step = partitioner.compile(step, budget=budget, device="virtual")
        losses = [step(make_batch()) for _ in range(STEPS - 1)]
    else:
        with eager_peak(model, torch.device("cpu")) as peak:
            losses = [step(make_batch()) for _ in range(STEPS - 1)]
    start = time.perf_counter()
    losses.append(step(make_batch()))
    return losses, step.stats.peak_bytes if budget else peak(), time.perf_counter() - start


def through_the_trainer(name, budget):
    """Under a budget, the run is abandoned halfway and a new trainer resumes it."""
    with tempfile.TemporaryDirectory() as folder:

        def fresh(**arguments):
            gc.collect()
            model, _, make_batch = training(name, pretrained=True)
            return trainer(model, make_batch, folder, STEPS, **arguments)

        if not budget:
            run = fresh()
            with eager_peak(run.model, torch.device("cpu")) as peak:
                run.train()
            return logged(run), peak(), None
        run = partitioner.attach(fresh(save_strategy="steps", save_steps=STEPS // 2), budget=budget, device="virtual")
        run.train()
        peak = run.stats.peak_bytes
        del run
        run = partitioner.attach(fresh(), budget=budget, device="virtual")
        run.train(resume_from_checkpoint=f"{folder}/checkpoint-{STEPS // 2}")
        return logged(run), max(peak, run.stats.peak_bytes), None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=", ".join(MODELS))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| model | eager, MiB | ours | last loss, eager | ours | largest gap | seconds a step, eager | ours |")
    print("|---|---|---|---|---|---|---|---|")
    failed = False
    for name in parser.parse_args().names or MODELS:
        run = through_the_trainer if name == "gpt2" else in_a_loop
        want, eager_bytes, eager_seconds = run(name, None)
        gc.collect()
        got, our_bytes, seconds = run(name, eager_bytes // 3)
        gc.collect()
        gap = max(abs(a - b) / abs(b) for a, b in zip(got, want, strict=True))
        failed |= gap > MAX_LOSS_GAP or our_bytes > eager_bytes // 3
        times = f"{eager_seconds:.1f} | {seconds:.1f}" if seconds else " | "
        print(
            f"| {name} | {eager_bytes / 2**20:.0f} | {our_bytes / 2**20:.0f} | {want[-1]:.4f} | {got[-1]:.4f} "
            f"| {gap:.0e} | {times} |",
            flush=True,
        )
    return failed


if __name__ == "__main__":
    sys.exit(main())
