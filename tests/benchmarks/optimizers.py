"""Our 8-bit and mixed-precision CPU AdamW beside bitsandbytes, torchao and DeepSpeed, and what 8-bit state saves.

python tests/benchmarks/optimizers.py [--parameters N] [--rounds N]     (`make bench-peers` installs the peers)
"""

import argparse
import functools
import gc
import statistics
import time

import bitsandbytes
import numba
import numpy as np
import torch
import torchao.optim
from deepspeed.ops.adam import DeepSpeedCPUAdam

import partitioner
from partitioner.runtime import system
from partitioner.runtime.kernels import updates_cpu
from partitioner.runtime.kernels.lanes import prefetch, stream_line
from partitioner.runtime.spec.updates import AdamStep
from partitioner.runtime.workers import Workers

TENSORS = 8
CHUNKS = (1 << 14, 1 << 16, 1 << 18, 1 << 20, 1 << 22)  # DeepSpeed's best is among these
CLIP = 0.5


@numba.njit(nogil=True)
def touch(weights, grad, first, second, copy):
    """Reads the gradient, rewrites the weights and moments, and writes the copy, with next to no arithmetic."""
    for start in range(np.uint64(0), np.uint64(len(weights)), np.uint64(64)):
        for i in range(start + np.uint64(512), start + np.uint64(576), np.uint64(16)):
            prefetch(weights, i)
            prefetch(grad, i)
            prefetch(first, i)
            prefetch(second, i)
        for j in range(np.uint64(64)):
            i = start + j
            g = grad[i]
            weights[i] ^= g
            first[i] ^= g
            second[i] ^= g
        if copy is not None:
            stream_line(copy, start, grad, start)
            stream_line(copy, start + np.uint64(32), grad, start + np.uint64(32))


def runner(threads):
    workers = Workers(threads)

    def run(jobs):
        workers.submit_tiles(jobs)
        workers.last.result()

    return run


def limit(count, threads, *dtypes):
    run = runner(threads)
    arrays = [dtype and torch.ones(count, dtype=dtype) for dtype in dtypes]
    parts = zip(
        *([None] * threads if t is None else [c.numpy() for c in t.chunk(threads)] for t in arrays), strict=True
    )
    return functools.partial(run, [functools.partial(touch, *part) for part in parts])


def parameters(count, dtype=torch.float32):
    params = [torch.nn.Parameter(torch.randn(count // TENSORS // 1024, 1024, dtype=dtype)) for _ in range(TENSORS)]
    for param in params:
        param.grad = torch.randn_like(param).mul_(1e-3)
    return params


def eight_bit(count, threads):
    kinds = {"ours": partitioner.optim, "bitsandbytes": bitsandbytes.optim, "torchao": torchao.optim}
    steps = {name: module.AdamW8bit(parameters(count)).step for name, module in kinds.items()}
    return steps | {"limit": limit(count, threads, torch.int32, torch.int32, torch.int8, torch.int8, None)}


def mixed(count, threads):
    """A bf16 gradient comes in and is clipped, float32 weights and moments are updated, and bf16 weights go out."""
    weights, first, second = torch.randn(count), torch.zeros(count), torch.zeros(count)
    grad, out, run = torch.randn(count).mul(1e-3).bfloat16(), weights.bfloat16(), runner(threads)
    h = AdamStep(1e-3, 0.9, 0.999, 1e-8, 0.01, True, 10.0, False)
    theirs = DeepSpeedCPUAdam([torch.nn.Parameter(torch.ones(1))], weight_decay=0.01)

    def ours():
        tiles = updates_cpu.tiles(weights, grad, first, second, torch.tensor(CLIP), h, copy=out, threads=threads)
        run([job for _, job in tiles])

    def deepspeed(size):
        """Its kernel takes a float32 gradient, so each chunk is widened while it can stay in the cache."""
        wide, kernels = torch.empty(size), theirs.ds_opt_adam
        numbers = theirs.opt_id, 10, h.lr, h.beta1, h.beta2, h.eps, h.weight_decay, True
        pieces = list(zip(*(t.split(size) for t in (weights, grad, first, second, out)), strict=True))

        def step():
            for w, g, m, v, o in pieces:
                if theirs.copy_supported():
                    kernels.adam_update_scaled_copy(*numbers, w, wide[: len(g)].copy_(g), m, v, CLIP, o)
                else:
                    kernels.adam_update_scaled(*numbers, w, wide[: len(g)].copy_(g), m, v, CLIP)
                    o.copy_(w)

        return step

    steps = {"ours": ours} | {f"DeepSpeed, chunks of {size:,}": deepspeed(size) for size in (*CHUNKS, count)}
    steps["ours as optim.AdamW, unclipped"] = partitioner.optim.AdamW(
        parameters(count, torch.bfloat16), master_weights=True
    ).step
    return steps | {"limit": limit(count, threads, torch.int32, torch.int16, torch.int32, torch.int32, torch.int16)}


def race(label, steps, rounds):
    times = {name: [] for name in steps}
    for _ in range(rounds + 2):  # the first two compile
        for name, step in steps.items():
            time.sleep(0.02)  # OpenMP's threads spin for a while after their work
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds[2:]) for name, seconds in times.items()}
    for slower in sorted((name for name in medians if name.startswith("DeepSpeed")), key=medians.get)[1:]:
        del medians[slower]
    for name, seconds in medians.items():
        print(f"| {label} | {name} | {seconds * 1e3:.1f} | {seconds / medians['ours']:.2f} |", flush=True)


def bytes_per_parameter(kind, count):
    """What weights, gradients and state add to the process's resident memory."""
    kind(parameters(1 << 16)).step()
    gc.collect()
    system.trim_heap()
    before = system.resident_bytes()
    optimizer = kind(parameters(count))
    optimizer.step()
    system.trim_heap()
    return (system.resident_bytes() - before) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parameters", type=int, default=1 << 25)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    for kind in (torch.optim.AdamW, partitioner.optim.AdamW8bit):
        print(f"- `{kind.__name__}` takes {bytes_per_parameter(kind, args.parameters):.2f} bytes of RAM a parameter.")
    rounds = {"8-bit": (eight_bit, args.rounds), "mixed precision": (mixed, 4 * args.rounds)}
    counts = sorted({1, torch.get_num_threads()})
    for threads in counts:
        torch.set_num_threads(threads)
        for kind, (contenders, count) in rounds.items():
            steps = contenders(args.parameters, threads)  # the peers print as they start
            print(f"\n| {kind}, threads | update | ms | of our time |\n|---|---|---|---|")
            race(threads, steps, count)
            del steps


if __name__ == "__main__":
    main()
