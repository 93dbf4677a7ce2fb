"""Time against memory for pretrained GPT-2 on `cpu`, beside eager and Hugging Face's checkpointing.

Float32, AdamW, clipping, batch 4 x 512, attention dropout off. Each setting runs in a fresh process. Memory is
VmHWM from the second call on, less the process's size before the model was built. Time is the median call
from the fourth on, since the solver runs until the third. Ratios are to eager.
"""

import argparse
import json
import statistics
import sys
from pathlib import Path

import outside
import torch
import transformers
from transformers import GPT2LMHeadModel

import partitioner
from partitioner.demo.text import read_text

NAME, BATCH, LENGTH, MIB = "openai-community/gpt2", 4, 512, 1 << 20
BUDGETS = [4000, 1000, 500, 200]


def train(setting, calls):
    text = read_text(None)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False).input_ids[0]
    starts = torch.randint(len(tokens) - LENGTH, (calls, BATCH, 1), generator=torch.Generator().manual_seed(0))
    before = outside.size_now()
    torch.manual_seed(0)
    model = GPT2LMHeadModel.from_pretrained(NAME, attn_pdrop=0.0, use_cache=False).train()
    if setting == "checkpointing":
        model.gradient_checkpointing_enable()
    wrap = partitioner.compile(budget=int(setting) * MIB, device="cpu") if setting.isdigit() else lambda step: step
    cached, batches = outside.page_cache(), (tokens[start + torch.arange(LENGTH)] for start in starts)
    step, losses, seconds = outside.train_language_model(model, batches, wrap)
    if setting.isdigit():
        print(step.plan, seconds, file=sys.stderr)
    return {
        "setting": setting,
        "mib": (outside.status("VmHWM") - before) / MIB,
        "seconds": statistics.median(seconds[3:]),
        "losses": losses,
        "page_cache_mib": (outside.page_cache() - cached) / MIB,
    }


def plot(runs, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "partitioner"})
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    ours = [run for run in runs if run["setting"].isdigit()]
    axes.plot([r["mib"] for r in ours], [r["seconds"] for r in ours], "o-", color="#0072b2", label="partitioner")
    for name, marker, colour in (("eager", "s", "#000000"), ("checkpointing", "^", "#d55e00")):
        peers = [run for run in runs if run["setting"] == name]
        axes.plot([r["mib"] for r in peers], [r["seconds"] for r in peers], marker, color=colour, label=name)
    ticks = [125, 250, 500, 1000, 2000, 4000, 8000]
    axes.set(xscale="log", xlabel="peak RAM, MiB", ylabel="seconds per step", ylim=(0, None))
    axes.set(xticks=ticks, xticklabels=ticks, title="GPT-2 124M, batch 4 x 512, on a CPU (measured)")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budgets", type=int, nargs="*", default=BUDGETS, metavar="MIB")
    parser.add_argument("--calls", type=int, default=5)
    parser.add_argument("--plot", type=Path, nargs="*", default=[], help="needs matplotlib")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(train(args.child, args.calls)))
        return
    settings = ["eager", "checkpointing", *args.budgets]
    runs = [outside.in_child(__file__, setting, "--calls", args.calls) for setting in settings]
    mib, seconds = runs[0]["mib"], runs[0]["seconds"]
    print("| setting | peak, MiB | less than eager | s/step | of eager's time | gap in loss | page cache, MiB |")
    print("|---|---|---|---|---|---|---|")
    for run in runs:
        name = f"budget {run['setting']} MiB" if run["setting"].isdigit() else run["setting"]
        gap = max(abs(a - b) for a, b in zip(run["losses"], runs[0]["losses"], strict=True))
        print(
            f"| {name} | {run['mib']:.0f} | {mib / run['mib']:.1f}x | {run['seconds']:.1f} | "
            f"{run['seconds'] / seconds:.2f}x | {gap:.0e} | {run['page_cache_mib']:+.0f} |"
        )
    for path in args.plot:
        plot(runs, path)


if __name__ == "__main__":
    main()
