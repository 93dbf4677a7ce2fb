"""Train, save and reload a Llama shape whose training state exceeds RAM, and report the whole process's peak.

Float32, AdamW and clipping, on `cpu`. The default has 2.07B parameters, and needs 45 GB of free disk.
"""

import argparse
import gc
import sys
import tempfile
import time

import outside
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import partitioner
from partitioner.demo.text import read_text
from partitioner.runtime.disk.spill import default_directory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--budget", default="2GiB")
    parser.add_argument("--steps", type=int, default=2)
    args = parser.parse_args()
    sizes = {"hidden_size": 2560, "intermediate_size": 6912, "num_attention_heads": 20, "vocab_size": 32000}
    config = LlamaConfig(num_hidden_layers=args.layers, use_cache=False, **sizes)
    tokens = torch.tensor([list(read_text(None)[:128].encode())])
    clock = [time.perf_counter()]

    def report(what):
        clock.append(time.perf_counter())
        peak = outside.status("VmHWM") / (1 << 30)
        print(f"| {what} | {clock[-1] - clock[-2]:.0f} | {peak:.2f} |", flush=True)

    def placed(weights=None):
        with torch.device("meta"):
            model = LlamaForCausalLM(config)
        return partitioner.place(model, "cpu", weights=weights)

    @partitioner.compile(budget=args.budget, device="cpu")
    def evaluate(model):
        with torch.no_grad():
            return model(tokens, labels=tokens).loss

    @partitioner.compile(budget=args.budget, device="cpu")
    def step(model, optimizer):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    print("| phase | seconds | the process's peak so far, GiB |\n|---|---|---|")
    torch.manual_seed(0)
    model = placed()
    count = sum(p.numel() for p in model.parameters())
    report(f"initialised {count / 1e9:.2f}B parameters, whose training state is {16 * count / 1e9:.1f} GB")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for number in range(1, args.steps + 1):
        report(f"step {number}, loss {step(model, optimizer):.4f}")
    print(step.plan, file=sys.stderr)
    del optimizer
    report(f"evaluated, loss {evaluate(model):.6f}")
    with tempfile.TemporaryDirectory(dir=default_directory()) as folder:
        model.save_pretrained(folder)
        report("saved")
        del model
        gc.collect()
        model = placed(folder)
        report("loaded")
    report(f"evaluated again, loss {evaluate(model):.6f}")


if __name__ == "__main__":
    main()
