"""`partitioner plan --gpus` on large jobs, two of them published. Nothing runs: it is all modelled."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from partitioner import Layout
from partitioner.cli.jobs import parse_layout

# The source gives only the depth and the number of parameters. The width follows from those, for a GPT's shape.
PADDLE = {"model_type": "gpt2", "n_layer": 100, "n_embd": 13824, "n_head": 128, "vocab_size": 50304}
PADDLE |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
PADDLE_LAYOUTS = "data=2,pipeline=32,shard=2,tensor=4", "pipeline=64,shard=2,tensor=4", "data=2,pipeline=32,tensor=8"


PEAKS = {"device": "peak_bytes", "host": "host_peak_bytes", "disk": "disk_peak_bytes"}
AXES = "data", "shard", "tensor", "pipeline"


def plan(*flags):
    start = time.perf_counter()
    command = [sys.executable, "-m", "partitioner", "plan", *map(str, flags), "--json"]
    off = os.environ | {"PARTITIONER_CACHE": "off"}
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=off).stdout)
    return found, time.perf_counter() - start


def ranking(title, *flags):
    found, seconds = plan(*flags)
    peaks = ", ".join(f"{tier} {found[key] / 2**30:.1f} GiB" for tier, key in PEAKS.items())
    print(f"\n- {title}. The best layout's peaks are: {peaks}. Planning took {seconds:.0f} s.\n")
    print("| data | shard | tensor | pipeline | estimated tokens/s | simulated tokens/s |\n" + "|---:" * 6 + "|")
    for row in (row for row in found["layouts"] if row["simulated"]):
        estimate = row["tokens_per_second"] * row["seconds"] / row["estimated_seconds"]
        sizes = " | ".join(str(row[axis]) for axis in AXES)
        print(f"| {sizes} | {estimate:,.0f} | {row['tokens_per_second']:,.0f} |", flush=True)


def llama():
    dgx2 = "--layout", "shard=2,tensor=8", "--gpus-per-node", 16, "--host-budget", "84GiB", "--hardware", "v100-32"
    ranking("Llama 70B on a DGX-2", "llama-3.1-70b", *dgx2, "--seq", 1024, "--batch", 2)
    ranking("Llama 70B on 64 H100s", "llama-3.1-70b", "--hardware", "h100", "--gpus", 64, "--accumulate", 8)


def paddle():
    print(f"| tokens/s | {' | '.join(f'`{layout}`' for layout in PADDLE_LAYOUTS)} |\n|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PADDLE))
        Path(folder, "free.toml").write_text('base = "v100-32"\nrecord_us = 0\n')
        flags = [folder, "--seq", 512, *(flag for layout in PADDLE_LAYOUTS for flag in ("--layout", layout))]
        for name, card in (("our plans", "v100-32"), ("if recording took no time", Path(folder, "free.toml"))):
            rows = plan(*flags, "--hardware", card)[0]["layouts"]
            speeds = {Layout(**{axis: row[axis] for axis in AXES}): row["tokens_per_second"] for row in rows}
            print(
                f"| {name} | {' | '.join(f'{speeds[parse_layout(each)]:,.0f}' for each in PADDLE_LAYOUTS)} |",
                flush=True,
            )


if __name__ == "__main__":
    {"llama": llama, "paddle": paddle}[sys.argv[1]]()
