"""`partitioner plan --gpus` on two published jobs. Nothing runs: it is all modelled."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The source gives only the depth and the number of parameters. The width follows from those, for a GPT's shape.
PADDLE = {"model_type": "gpt2", "n_layer": 100, "n_embd": 13824, "n_head": 128, "vocab_size": 50304}
PADDLE |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
PADDLE_LAYOUTS = "data=2,pipeline=32,shard=2,tensor=4", "pipeline=64,shard=2,tensor=4", "data=2,pipeline=32,tensor=8"


def plan(title, *flags):
    start = time.perf_counter()
    command = [sys.executable, "-m", "partitioner", "plan", *map(str, flags), "--hardware", "v100-32", "--json"]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    peaks = ", ".join(f"{tier} {found[key] / 2**30:.1f} GiB" for tier, key in PEAKS.items())
    print(f"\n- {title}. The best layout's peaks are: {peaks}. Planning took {time.perf_counter() - start:.0f} s.\n")
    print("| data | shard | tensor | pipeline | estimated tokens/s | simulated tokens/s |\n" + "|---:" * 6 + "|")
    for row in (row for row in found["layouts"] if row["simulated"]):
        estimate = row["tokens_per_second"] * row["seconds"] / row["estimated_seconds"]
        sizes = " | ".join(str(row[axis]) for axis in ("data", "shard", "tensor", "pipeline"))
        print(f"| {sizes} | {estimate:,.0f} | {row['tokens_per_second']:,.0f} |", flush=True)


PEAKS = {"device": "peak_bytes", "host": "host_peak_bytes", "disk": "disk_peak_bytes"}

if __name__ == "__main__":
    dgx2 = "--layout", "shard=2,tensor=8", "--gpus-per-node", 16, "--host-budget", "84GiB"
    plan("Llama 70B on a DGX-2", "llama-3.1-70b", *dgx2, "--seq", 1024, "--batch", 2)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PADDLE))
        layouts = [flag for layout in PADDLE_LAYOUTS for flag in ("--layout", layout)]
        plan("Paddle's 230B, 512 x 512 tokens", folder, *layouts, "--seq", 512)
