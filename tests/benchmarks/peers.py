"""Beside each peer, at that peer's own peak.

A peer runs in a fresh process. Its measured peak becomes our budget in another, and the two then take steps in turn.
Memory is the same measure for both, over the timed steps: VmHWM less the process's size before the model was
built, or on a GPU the allocator's peak.
"""

import argparse
import contextlib
import functools
import importlib
import json
import os
import statistics
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import outside
import rivals
import shapes
import torch
from torch.utils import checkpoint

import partitioner

MIB = 1 << 20
FULL = "checkpoint every layer"
KEEPING = "eager, with malloc keeping its pages"
PEERS = ["eager", KEEPING, "checkpoint half the layers", FULL, "selective checkpoint"]
PEERS += [f"torch.compile {share}" for share in (1.0, 0.5, 0.1)]
AMPLE = ("eager", KEEPING, "torch.compile 1.0")  # the peers that we also meet with no budget
FUSING = [*PEERS[-3:], "Liger"]
HEADING = "| model | peer | its peak, MiB | its s/step | our peak | our s/step | our speed |\n" + "|---" * 7 + "|"
KEEP_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
SAVED = {"mm", "addmm", "bmm", "convolution"}  # and attention
MAX_WARM_UP = 6


class Result(NamedTuple):
    model: str
    peer: str
    ample: bool
    their_bytes: int
    their_seconds: float
    our_bytes: int
    our_seconds: float
    loss_gap: float
    speed_up: float  # the median of the rounds' own ratios


def _selective(context, op, *args, **kwargs):
    name = op.overloadpacket.__name__
    saved = name in SAVED or "attention" in name
    return checkpoint.CheckpointPolicy.MUST_SAVE if saved else checkpoint.CheckpointPolicy.PREFER_RECOMPUTE


def make_step(model, layers, setting, device):
    where = "cuda" if device == "cuda" else "cpu"
    if setting in rivals.RIVALS:
        return rivals.make_step(setting, model, layers, where)
    model.to(where)
    if setting.startswith("{"):
        return partitioner.compile(shapes.training_step(model), device=device, **json.loads(setting))
    if setting.startswith("torch.compile"):
        torch._functorch.config.activation_memory_budget = float(setting.split()[1])
        return shapes.training_step(model, torch.compile(model))
    options = {"use_reentrant": False}
    if "selective" in setting:
        options["context_fn"] = functools.partial(checkpoint.create_selective_checkpoint_contexts, _selective)
    for layer in layers[: len(layers) // 2 if "half" in setting else None] if "checkpoint" in setting else ():
        layer.forward = functools.partial(checkpoint.checkpoint, layer.forward, **options)
    return shapes.training_step(model)


def child(name, device, scale):
    importlib.import_module("torch._inductor.compile_fx")
    warnings.simplefilter("ignore")
    where, losses = "cuda" if device == "cuda" else "cpu", []
    shapes.ALL[name](0.01)  # so that its code is loaded
    step = batch = before = None

    def build(setting):
        nonlocal step, batch, before
        before = outside.size_now()
        torch.manual_seed(0)
        with torch.device(where):
            model, layers, batch = shapes.ALL[name](float(scale))
        step = make_step(model, layers, setting, device)

    def timed():
        start = time.perf_counter()
        losses.append(step(batch).item())
        return time.perf_counter() - start

    def warm_up():
        """Until a step builds nothing."""
        for count in range(MAX_WARM_UP):
            built = step.stats.plans_built if hasattr(step, "stats") else None
            timed()
            if count and (built is None or built == step.stats.plans_built):
                break
        torch.cuda.reset_peak_memory_stats() if device == "cuda" else outside.reset_peak()

    def peak():
        if device == "virtual" and hasattr(step, "stats"):
            return step.stats.peak_bytes
        return torch.cuda.max_memory_allocated() if device == "cuda" else outside.status("VmHWM") - before

    def floor():
        try:
            timed()
        except partitioner.BudgetError as error:
            return error.minimum_bytes

    outside.serve(build=build, warm_up=warm_up, step=timed, peak=peak, losses=lambda: losses, floor=floor)


def start(given, model, environment=None):
    return outside.Child(__file__, model, given.device, given.scale, environment=environment)


def ours_with(given, **options):
    return json.dumps(({"hardware": given.profile} if given.profile else {}) | options)


def prepare(given, stack, model, peer, more):
    """The peer and our steps, each warmed up in a process of its own."""
    theirs = stack.enter_context(start(given, model, KEEP_PAGES if peer == KEEPING else None))
    ours = {ample: stack.enter_context(start(given, model)) for ample in (False, True) if meets(peer, ample)}
    with ThreadPoolExecutor() as threads:

        def warm_up(child, setting):
            child.ask("build", setting)
            child.ask("warm_up")

        def warm_ours(ample, budget):
            warm_up(ours[ample], ours_with(given, budget=budget, fuse=peer in FUSING, **more))

        unbounded = threads.submit(warm_ours, True, None) if True in ours else None
        warm_up(theirs, peer)
        theirs.ask("step")
        peak = theirs.ask("peak")
        if False in ours:
            warm_ours(False, peak)
        if unbounded:
            unbounded.result()
    return theirs, peak, ours


def meets(peer, ample):
    return peer in AMPLE if ample else peer != KEEPING


def compare(given, cases):
    """Each case is a model, a peer and our further options. Several warm up at once; none while another is timed.

    Gives results and, for a case that failed, its error.
    """
    for first in range(0, len(cases), given.jobs):
        batch = cases[first : first + given.jobs]
        with contextlib.ExitStack() as stack:
            with ThreadPoolExecutor(given.jobs) as threads:
                prepared = [threads.submit(prepare, given, stack, *case) for case in batch]
            for (model, peer, _), future in zip(batch, prepared, strict=True):
                try:
                    theirs, peak, all_ours = future.result()
                    for ample, ours in all_ours.items():
                        rounds = [(theirs.ask("step"), ours.ask("step")) for _ in range(given.rounds)]
                        their_seconds, our_seconds = map(statistics.median, zip(*rounds, strict=True))
                        losses = zip(theirs.ask("losses"), ours.ask("losses"), strict=False)
                        gap = max(abs(a - b) for a, b in losses)
                        speed = statistics.median(a / b for a, b in rounds)
                        own = ours.ask("peak"), our_seconds
                        yield Result(model, peer, ample, peak, their_seconds, *own, gap, speed)
                except ChildProcessError as error:
                    yield ChildProcessError(f"| {model} | {peer} | failed: {error} |")


def floor(given, model):
    """Our peak and time under the least budget that we accept, with the disk tier."""
    budget = 1
    while True:
        with start(given, model) as ours:
            ours.ask("build", ours_with(given, budget=budget))
            if (more := ours.ask("floor")) is None:
                ours.ask("warm_up")
                return ours.ask("step"), ours.ask("peak")
            budget = more


def row(result):
    over = " **over**" * (not result.ample and result.our_bytes > result.their_bytes)
    cells = [result.model, result.peer, f"{result.their_bytes / MIB:.0f}", f"{result.their_seconds:.3g}"]
    cells += [f"{result.our_bytes / MIB:.0f}{over}" + " (no budget)" * result.ample, f"{result.our_seconds:.3g}"]
    return f"| {' | '.join(cells)} | {result.speed_up:.2f}×{' **loss**' * (result.speed_up < 1)} |"  # noqa: RUF001


def summary(results, floors):
    at_peaks = [r.speed_up for r in results if not r.ample]
    if len(at_peaks) > 1:
        mean, losses = statistics.geometric_mean(at_peaks), sum(speed < 1 for speed in at_peaks)
        yield f"- At the peers' {len(at_peaks)} peaks: {mean:.2f} times their speed, and slower at {losses} of them."
    for peer in (FULL, *AMPLE):
        if found := [r.speed_up for r in results if r.peer == peer and r.ample == (peer != FULL)]:
            where = "at its peak" if peer == FULL else "with no budget"
            mean = statistics.geometric_mean(found)
            yield f"- Against `{peer}`, {where}: {mean:.2f} times its speed, and {min(found):.2f} at least."
    for model, (seconds, nbytes) in floors.items():
        best = min(r.their_bytes for r in results if r.model == model)
        ratio = f"{best / nbytes:.1f} times below the best peer's"
        yield f"- {model}'s floor is {nbytes / MIB:.0f} MiB, {ratio}, at {seconds:.3g} s a step."
    yield f"- No loss differs from the peer's by more than {max(r.loss_gap for r in results):.0e}."


def plot(results, floors, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "partitioner"})
    models = list(dict.fromkeys(r.model for r in results))
    figure, grid = plt.subplots(
        1, len(models), figsize=(3.2 * len(models) + 1, 3.8), layout="constrained", squeeze=False
    )
    for axes, model in zip(grid[0], models, strict=True):
        own = [r for r in results if r.model == model and not r.ample]
        for word, marker, colour in (
            ("eager", "s", "#000000"),
            ("checkpoint", "^", "#d55e00"),
            ("compile", "D", "#009e73"),
        ):
            found = [r for r in own if word in r.peer]
            axes.plot(
                [r.their_bytes / MIB for r in found], [r.their_seconds for r in found], marker, color=colour, label=word
            )
        for fuse, label, colour in ((False, "partitioner", "#0072b2"), (True, "partitioner, fuse", "#56b4e9")):
            points = [(r.our_bytes / MIB, r.our_seconds) for r in own if ("compile" in r.peer) == fuse]
            points += [(floors[model][1] / MIB, floors[model][0])] if model in floors and not fuse else []
            axes.plot(*zip(*sorted(points), strict=True), "o-", color=colour, label=label)
        axes.set(title=model, xlabel="measured peak, MiB", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
    grid[0][0].set(ylabel="seconds per step")
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def arguments(*argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "virtual"])
    parser.add_argument("--models", nargs="*", default=list(shapes.MODELS), choices=list(shapes.MODELS))
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument(
        "--jobs", type=int, default=max(2, os.cpu_count() // 4), help="comparisons that warm up at once"
    )
    parser.add_argument("--floor", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--profile", help="a hardware profile for our plans")
    parser.add_argument("--plot", type=Path)
    return parser.parse_args(argv)


def main(given):
    print(HEADING)
    results, failed = [], False
    for result in compare(given, [(model, peer, {}) for model in given.models for peer in given.peers]):
        failed |= isinstance(result, Exception)
        results += [] if isinstance(result, Exception) else [result]
        print(result if isinstance(result, Exception) else row(result), flush=True)
    floors = {model: floor(given, model) for model in given.models if given.floor}
    print("", *summary(results, floors), sep="\n")
    if given.plot:
        plot(results, floors, given.plot)
    return failed


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else sys.exit(main(arguments(*sys.argv[1:])))
