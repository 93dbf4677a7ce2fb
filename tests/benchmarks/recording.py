"""What a call costs in Python per op, on a model so small that arithmetic is nothing, and how long planning takes.

python tests/benchmarks/recording.py
"""

import statistics
import time

import torch

import partitioner
from partitioner.demo.gpt import GPT, Shape
from partitioner.runtime import private


class Counter(private.DispatchMode):
    ops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops += 1
        return op(*args, **(kwargs or {}))


def make_step(shape):
    model = GPT(shape, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(64, (shape.batch, shape.length))

    def step():
        torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def timed(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main():
    torch.set_num_threads(1)
    shape = Shape(layers=12, width=16, heads=2, batch=1, length=4)
    counter, watched = Counter(), make_step(shape)

    def under_a_mode():
        counter.ops = 0
        with counter:
            watched()

    steps = {
        "eager": make_step(shape),
        "eager under an empty dispatch mode": under_a_mode,
        "recorded, then run on virtual": partitioner.compile(make_step(shape), device="virtual"),
    }
    rounds = [[timed(step) for step in steps.values()] for _ in range(25)][5:]
    print(f"{counter.ops} eager ops a step, median of {len(rounds)} interleaved rounds")
    for name, seconds in zip(steps, map(statistics.median, zip(*rounds, strict=True)), strict=True):
        print(f"  {name:36} {seconds * 1e3:6.1f} ms {seconds / counter.ops * 1e6:6.1f} us per eager op")

    print("Planning: the second call less a steady one, under a fifth of the ample peak")
    for layers in (8, 16, 32):
        shape = Shape(layers, width=64, heads=2, batch=4, length=64)
        ample = partitioner.compile(make_step(shape), device="virtual")
        ample(), ample()
        budget = ample.stats.peak_bytes // 5
        del ample
        step = partitioner.compile(make_step(shape), device="virtual", budget=budget)
        seconds = [timed(step) for _ in range(5)]
        print(f"  {layers} layers: {seconds[1] - seconds[-1]:.2f} s")
        del step


if __name__ == "__main__":
    main()
