"""Python's time for a step on `cuda`, under the stand-in driver with kernels that do nothing (`make bench-cuda`).

Each side has a process, and so a card, of its own. They take steps in turn.
"""

import contextlib
import functools
import random
import statistics
import sys
import time

import outside
import torch
from on_cuda import model_of, step_of

import partitioner

SETTLING, STEPS, AMPLE = 10, 31, "400GiB"
GPT2, LLAMA = functools.partial(model_of, "gpt2", torch.float32), functools.partial(model_of, "llama-3.2-3b")
VARYING = [1024, 1024, *random.Random(0).sample(range(400, 1024), STEPS - 2)]
CASES = {
    "GPT-2, 8 x 1024": (GPT2, 8, [1024] * STEPS, AMPLE),
    "the same in 2 GiB": (GPT2, 8, [1024] * STEPS, "2GiB"),
    "Llama-3.2-3B, 2 x 2048": (functools.partial(LLAMA, torch.float32), 2, [2048] * STEPS, AMPLE),
    "8 of its layers, LoRA, a new length in each batch": (
        functools.partial(LLAMA, torch.bfloat16, lora=True, num_hidden_layers=8), 2, VARYING, AMPLE,
    ),
}  # fmt: skip


def child(name, side):
    make, batch, _, budget = CASES[name]
    step = step_of(make())
    if side != "eager":
        step = partitioner.compile(step, budget=budget, host_budget="64GiB", hardware="rtx4090", replay=side == "ours")

    def timed(length):
        """Eager's backward pass has a thread of its own. Under a tight budget ours has others for the CPU's updates."""
        clock = time.process_time if side == "eager" else time.thread_time
        start = clock()
        step(batch, length)
        return clock() - start

    outside.serve(step=timed)


def main():
    print("| step | eager, ms | ours | of eager's time | with `replay=False` |\n|---|---|---|---|---|")
    for name, (_, _, lengths, _) in CASES.items():
        with contextlib.ExitStack() as stack:
            sides = [stack.enter_context(outside.Child(__file__, name, side)) for side in ("eager", "ours", "recorded")]
            rounds = [[side.ask("step", length) for side in sides] for length in lengths][SETTLING:]
        means = [statistics.mean(column) for column in zip(*rounds, strict=True)]
        paired = [statistics.median(times[i] / times[0] for times in rounds) for i in (1, 2)]
        ratios = paired if len(set(lengths)) == 1 else [mean / means[0] for mean in means[1:]]
        cells = [*(f"{mean * 1e3:.0f}" for mean in means[:2]), *(f"{ratio:.1f}" for ratio in ratios)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
