"""Our CPU AdamW beside torch.optim.AdamW(fused=True), and beside a pass that only moves the same bytes.

python tests/benchmarks/cpu_adam.py [--parameters N] [--rounds N]
"""

import argparse
import functools
import itertools
import statistics
import time

import numba
import torch

from partitioner.runtime.kernels import updates_cpu
from partitioner.runtime.spec.updates import AdamStep


@numba.njit(nogil=True)
def stream(param, grad, mean, square):
    for i in range(len(param)):
        g = grad[i]
        param[i] += g
        mean[i] += g
        square[i] += g


def contenders(count, threads):
    """Name -> (one step, bytes moved per parameter). All work on the same memory."""
    param = torch.nn.Parameter(torch.randn(count))
    param.grad = grad = torch.rand(count) * 1e-3
    fused = torch.optim.AdamW([param], fused=True)
    fused.step()
    weights, mean, square = param.detach(), fused.state[param]["exp_avg"], fused.state[param]["exp_avg_sq"]
    step = AdamStep(1e-3, 0.9, 0.999, 1e-8, 0.01, True, 10.0, False)

    run = updates_cpu.run_jobs

    def ours(grad, scale, copy):
        run([job for _, job in updates_cpu.tiles(weights, grad, mean, square, scale, step, copy=copy, threads=threads)])

    def limit():
        parts = zip(*(t.chunk(threads) for t in (weights, grad, mean, square)), strict=True)
        run([functools.partial(stream, *(t.numpy() for t in part)) for part in parts])

    mixed = functools.partial(ours, grad.bfloat16(), torch.tensor(0.5), weights.bfloat16())
    return {
        "torch fused, fp32": (fused.step, 28),
        "ours, fp32": (functools.partial(ours, grad, None, None), 28),
        "ours, bf16 gradient + clip + bf16 copy": (mixed, 28),
        "bandwidth limit (same bytes, one add)": (limit, 28),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parameters", type=int, nargs="*", default=[1 << 25, 1 << 20], help="the last fits a cache")
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    print("| parameters | threads | update | ms | GB/s | speed against PyTorch's |\n" + "|---" * 6 + "|")
    for count, threads in itertools.product(args.parameters, sorted({1, torch.get_num_threads()})):
        torch.set_num_threads(threads)
        steps = contenders(count, threads)
        times = {name: [] for name in steps}
        for _ in range(args.rounds + 1):
            for name, (step, _) in steps.items():
                time.sleep(0.02)  # OpenMP's threads spin for a while after their work
                repeats = max(1, (1 << 24) // count)
                start = time.perf_counter()
                for _ in range(repeats):
                    step()
                times[name].append((time.perf_counter() - start) / repeats)
        medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
        for name, seconds in medians.items():
            rate = steps[name][1] * count / seconds / 1e9
            speed = medians["torch fused, fp32"] / seconds
            print(f"| {count:,} | {threads} | {name} | {seconds * 1e3:.3g} | {rate:.1f} | {speed:.2f} |")


if __name__ == "__main__":
    main()
