"""Memory and time against the sequence's length on `cpu`, in one budget, beside eager and checkpointing.

The first four layers of pretrained SmolLM2-135M, in float32 with AdamW and clipping, on one sequence of Shakespeare.
Each run is a fresh process. Memory is VmHWM from the second call on, less the process's size before the model was
built. Time is the fastest call after the first. A peer is skipped where its last peak, scaled, would pass the free RAM.
"""

import argparse
import json
import sys
from pathlib import Path

import outside
import psutil
import torch
import transformers

import partitioner
from partitioner.demo.text import read_text

NAME, LAYERS, MIB = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 1 << 20
LENGTHS = [2048, 4096, 8192, 16384, 32768]
STYLES = {"eager": ("s-", "#000000"), "checkpointing": ("^-", "#d55e00"), "partitioner": ("o-", "#0072b2")}


def train(setting, length, calls, budget):
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(read_text(None), return_tensors="pt", verbose=False)
    starts = torch.randint(tokens.input_ids.shape[1] - length, (calls,), generator=torch.Generator().manual_seed(0))
    batches = [tokens.input_ids[:, start : start + length].clone() for start in starts]
    build = transformers.LlamaForCausalLM.from_pretrained
    del tokens
    before = outside.size_now()
    model = build(NAME, num_hidden_layers=LAYERS, use_cache=False, dtype=torch.float32).train()
    if setting == "checkpointing":
        model.gradient_checkpointing_enable()
    wrap = partitioner.compile(budget=budget * MIB, device="cpu") if setting == "partitioner" else lambda step: step
    step, losses, seconds = outside.train_language_model(model, batches, wrap)
    mib = (outside.status("VmHWM") - before) / MIB
    print(setting, length, f"{mib:.0f} MiB", seconds, getattr(step, "plan", ""), file=sys.stderr)
    return {"mib": mib, "seconds": min(seconds[1:]), "losses": losses}


def calls_at(length):
    """Our first calls plan, which is much of a short step's time and little of a long one's."""
    return max(2, min(5, 17 - length.bit_length()))


def plot(runs, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "partitioner"})
    figure, panels = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
    lengths = list(runs["partitioner"])
    for axes, key, label in zip(panels, ("mib", "seconds"), ("peak RAM, MiB", "seconds per step"), strict=True):
        for name, (marker, colour) in STYLES.items():
            axes.loglog(list(runs[name]), [run[key] for run in runs[name].values()], marker, color=colour, label=name)
        axes.set(xlabel="tokens", ylabel=label, xticks=lengths, xticklabels=[f"{length:,}" for length in lengths])
        axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        axes.grid(alpha=0.3)
    panels[0].legend()
    figure.suptitle("Four layers of SmolLM2-135M on a CPU (measured)")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def row(length, runs):
    found = {name: each[length] for name, each in runs.items() if length in each}
    ours, peer = found["partitioner"], found.get("checkpointing")
    cells = [f"{found[n]['mib']:.0f} MiB, {found[n]['seconds']:.1f} s" if n in found else "too large" for n in STYLES]
    gap = peer and max(abs(a - b) for a, b in zip(ours["losses"], peer["losses"], strict=False))
    cells += [f"{ours['seconds'] / peer['seconds']:.2f}x", f"{gap:.0e}"] if peer else ["", ""]
    return f"| {length:,} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="*", default=LENGTHS)
    parser.add_argument("--budget", type=int, default=256, metavar="MIB")
    parser.add_argument("--calls", type=int, help="by default, from 5 for the shortest length to 2 for the longest")
    parser.add_argument("--plot", type=Path, nargs="*", default=[], help="needs matplotlib")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(train(args.child, args.lengths[0], args.calls, args.budget)))
        return
    runs = {name: {} for name in STYLES}
    print(f"| tokens | {' | '.join(STYLES)} | of checkpointing's time | gap in loss |\n{'|---' * 6}|")
    for length in sorted(args.lengths):
        for name, known in runs.items():
            expected = min((run["mib"] * MIB * length / other for other, run in known.items()), default=0)
            if name == "partitioner" or expected < psutil.virtual_memory().available:
                calls = args.calls or (calls_at(length) if name == "partitioner" else max(2, calls_at(length) - 2))
                flags = "--lengths", length, "--calls", calls, "--budget", args.budget
                known[length] = outside.in_child(__file__, name, *flags)
        print(row(length, runs), flush=True)
    for path in args.plot:
        plot(runs, path)


if __name__ == "__main__":
    main()
