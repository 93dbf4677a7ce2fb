"""The overlap that `delayed_update` buys on `virtual`, by the clock. One core is the device, and one the host.

python tests/benchmarks/delayed_update.py [--rounds N]
"""

import argparse
import dataclasses
import statistics
import time

import torch

import partitioner
from partitioner.driver.devices import OWNERS
from partitioner.passes.cost import hardware

LAYERS, WIDTH, STEPS = 12, 1536, 6
WEIGHT_BYTES = 4 * LAYERS * WIDTH**2
# Roughly this machine: a core's arithmetic and memory on each side, and a link that is a memcpy.
ONE_CORE = dataclasses.replace(
    hardware.for_cpu(1), name="one core", cpu_bytes_per_second=20e9, link_bytes_per_second=10e9
)


def build(rows, **options):
    """Returns a function that times some steps, and gives the seconds per step and the share spent waiting."""
    OWNERS.pop("virtual", None)  # each contender has a device of its own
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    optimizer, x = torch.optim.AdamW(model.parameters(), lr=1e-5), torch.randn(rows, WIDTH)

    @partitioner.compile(budget=int(1.5 * WEIGHT_BYTES), device="virtual", hardware=ONE_CORE, delay_after=1, **options)
    def step():
        model(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(5):
        step()
    device = OWNERS["virtual"].device

    def measure():
        step()
        start, busy = time.perf_counter(), time.thread_time()
        for _ in range(STEPS):
            step()
        seconds, busy = time.perf_counter() - start, time.thread_time() - busy
        device.streams.catch_up()
        return seconds / STEPS, (seconds - busy) / STEPS

    return step, measure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| rows in a batch | lossy options | ms a step | of which waiting |\n|---|---|---|---|")
    for rows in (16, 64):
        contenders = {"exact": build(rows), "delayed": build(rows, keep={"delayed_update"})}
        runs = [{name: measure() for name, (_, measure) in contenders.items()} for _ in range(args.rounds)]
        for name, (step, _) in contenders.items():
            seconds, waiting = (statistics.median(run[name][i] for run in runs) * 1e3 for i in range(2))
            print(f"| {rows} | {', '.join(step.plan.lossy) or 'none'} | {seconds:.1f} | {waiting:.1f} |")


if __name__ == "__main__":
    main()
