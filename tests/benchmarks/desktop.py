"""The largest models on a desktop: mixtures whose experts stream, and full fine-tuning in little RAM.

python tests/benchmarks/desktop.py stream [--tokens N ...] [--rounds N]    measured, on `cpu`
python tests/benchmarks/desktop.py ram | mixtures                          modelled
python tests/benchmarks/desktop.py pinned                                  under the stand-in driver
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers as hf
from outside import Child, reset_peak, serve, size_now, status

import partitioner
from partitioner.passes.cost.cards import PROFILES
from partitioner.passes.cost.hardware import without_disk
from partitioner.runtime.disk.spill import default_directory
from partitioner.tuning.trials import Trials
from partitioner.workloads import configs, training

MIB, GIB = 1 << 20, 1 << 30
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SMALL = configs.decoder_config("qwen3_moe", 8, 1024, 8, 2, 1024, 4096, False) | {"use_cache": False, "head_dim": 64}
SMALL |= {"num_experts": 80, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
BUDGET = 8 * 80 * 3 * 1024 * 512 * 4 // 10  # a tenth of its experts
WARM_UP = 3  # steps, in which the solver runs


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*names):
    row(*names)
    print("|---" * len(names) + "|")


class Streaming:
    """In a process of its own: LoRA on a saved mixture, in eager with all of it in RAM or else inside the budget."""

    def __init__(self, folder, budgeted):
        config, adapters = hf.AutoConfig.from_pretrained(folder), peft.LoraConfig(r=16, target_modules=ATTENTION)
        with torch.device("meta"):  # both libraries import much only when they first build a model
            peft.get_peft_model(hf.AutoModelForCausalLM.from_config(config), adapters)
        self.before = size_now()
        if budgeted:
            model = partitioner.place(lambda: hf.AutoModelForCausalLM.from_config(config), "cpu", weights=folder)
        else:
            model = hf.AutoModelForCausalLM.from_pretrained(folder).train()
            for param in model.parameters():
                param.data = param.data.clone()  # and not a view of the file
        torch.manual_seed(0)
        model = peft.get_peft_model(model, adapters)
        optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], 1e-4)
        self.step = training.step_of(model, optimizer, None, 1.0)
        self.step = partitioner.compile(self.step, budget=BUDGET, device="cpu") if budgeted else self.step

    def run(self, tokens, seed):
        """The loss, the seconds, the process's growth at its peak, and the bytes that were read."""
        batch = torch.randint(4096, (1, tokens), generator=torch.Generator().manual_seed(seed))
        reset_peak()
        start = time.perf_counter()
        loss = self.step((), {"input_ids": batch, "labels": batch}).item()
        read = self.step.stats.bytes_to_device if hasattr(self.step, "stats") else 0
        return loss, time.perf_counter() - start, status("VmHWM") - self.before, read


def stream(args):
    heading("tokens", "all in RAM, s", "ours, s", "ratio", "its peak, MiB", "our peak, MiB", "read, GiB", "gap in loss")
    with tempfile.TemporaryDirectory(dir=default_directory()) as folder:
        torch.manual_seed(0)
        hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**SMALL)).save_pretrained(folder)
        with Child(__file__, folder, 0) as eager, Child(__file__, folder, 1) as ours:
            for tokens in args.tokens:
                seeds = range(WARM_UP + args.rounds)
                turns = [[each.ask("run", tokens, seed) for each in (eager, ours)] for seed in seeds]
                (losses, seconds, peaks, _), (own_losses, own_seconds, own_peaks, read) = (
                    zip(*runs, strict=True) for runs in zip(*turns[WARM_UP:], strict=True)
                )
                ratio = statistics.median(own / theirs for own, theirs in zip(own_seconds, seconds, strict=True))
                gap = max(abs(own - theirs) for own, theirs in zip(own_losses, losses, strict=True))
                times = (f"{statistics.median(each):.2f}" for each in (seconds, own_seconds))
                sizes = max(peaks) // MIB, max(own_peaks) // MIB, f"{statistics.median(read) / GIB:.2f}"
                row(tokens, *times, f"{ratio:.2f}", *sizes, f"{gap:.0e}")


def modelled(model, card, batch, recipe, ram, **options):
    profile = without_disk(PROFILES[card])
    work = training.build(model, batch, 2048, recipe, profile)
    options |= {"hardware": profile, "host_budget": ram * GIB or None}
    plan = Trials(work.step, work.make_args, absent=True).plan(batch, 1, options)
    print(plan, file=sys.stderr)
    return plan, [ram or "no limit", *(f"{n / GIB:.1f}" for n in plan.totals[1:3]), f"{plan.seconds:.2f}"]


def ram(_):
    heading("lossy options", "RAM, GiB", "RAM used", "disk used", "s/step", "against no limit")
    for allowed, limit in (([], 96), (["state8"], 50), (["state8", "master8"], 42)):
        runs = [modelled("llama-3.1-8b", "rtx4090", 4, training.Recipe(), each, allow=allowed) for each in (0, limit)]
        for plan, cells in runs:
            row(", ".join(allowed) or "none", *cells, f"{plan.seconds / runs[0][0].seconds:.2f}")


def mixtures(_):
    heading("model", "card", "weights", "batch", "RAM, GiB", "RAM used", "disk used", "s/step", "tokens/s", "published")
    recipe = training.Recipe("bf16", lora_rank=16, lora_targets=",".join(ATTENTION))
    for model, card, kept, batch, limit, published in (
        ("qwen3-235b-a22b", "rtx4090", ["weights4"], 1, 128, "RoundPipe: 480"),
        ("qwen3-235b-a22b", "rtx4090", ["weights4"], 4, 128, "RoundPipe: 480"),
        ("qwen3-30b-a3b", "rtx5090", [], 1, 192, "FlexTrain: 7,767"),
        ("qwen3-30b-a3b", "rtx5090", [], 16, 192, "FlexTrain: 7,767"),
    ):
        plan, cells = modelled(model, card, batch, recipe, limit, keep=kept)
        row(
            model,
            card,
            "4 bits" if kept else "bf16",
            f"{batch} x 2048",
            *cells,
            f"{batch * 2048 / plan.seconds:,.0f}",
            published,
        )


def pinned(_):
    """A model of a sixteenth of the size, on a sixteenth of the card and of the RAM."""
    import standin

    heading("lossy options", "RAM, MiB", "planned", "pinned, by the driver", "disk used", "bytes a parameter")
    sizes = configs.decoder_config("llama", 8, 2048, 16, 4, 7168, 8016, False) | {"use_cache": False}
    for kept, limit in (([], 96), (["state8"], 50)):
        model = partitioner.place(lambda: hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**sizes)), "cuda")
        step = training.step_of(model, torch.optim.AdamW(model.parameters()), torch.bfloat16, 1.0)
        hardware, limit = without_disk(PROFILES["rtx4090"]), limit * GIB // 16
        step = partitioner.compile(step, budget=1536 * MIB, host_budget=limit, keep=kept, hardware=hardware)
        most = 0
        for _ in range(6):
            tokens = torch.ones(2, 1024, dtype=torch.long, device="cuda")
            step((), {"input_ids": tokens, "labels": tokens})
            most = max(most, standin.pinned.value)
        figures = limit, step.plan.totals.host_peak_bytes, most, step.plan.totals.disk_peak_bytes
        row(", ".join(kept) or "none", *(n // MIB for n in figures), f"{most / model.num_parameters():.1f}")
        del model, step


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        sys.exit(serve(run=Streaming(Path(sys.argv[2]), int(sys.argv[3])).run))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = {part.__name__: part for part in (stream, ram, mixtures, pinned)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 512, 4])
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    parts[given.part](given)
