"""Memory and launches on `cuda`, as the allocator and the driver count them. Each job is a process of its own.

They run under the stand-in driver (`make bench-cuda`). Only `launches` needs it; the others run on a card too.
"""

import argparse
import functools
import gc
import random
import statistics
import tempfile
from pathlib import Path

import torch
import transformers

import partitioner
from partitioner.driver.devices import owner_of
from partitioner.workloads.configs import SHAPES

MIB = 2**20
TEXT = Path(partitioner.__file__).with_name("demo") / "shakespeare.txt"


def model_of(name, dtype, lora=False, **changes):
    shape = {"model_type": "gpt2"} if name == "gpt2" else SHAPES[name]
    config = transformers.AutoConfig.for_model(**shape | changes, use_cache=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.to_empty(device="cuda").tie_weights()
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    return model.train()


def step_of(model, **options):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], **options)

    def step(batch, length):
        x = torch.zeros(batch, length, dtype=torch.long, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=x, labels=x).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def full_card(given):
    """Llama-3.2-3B at the default budget, with a new length in each batch."""
    step = partitioner.compile(step_of(model_of("llama-3.2-3b", getattr(torch, given.dtype))), host_budget="256GiB")
    total, counts = torch.cuda.mem_get_info()[1], {"num_ooms": 0, "num_alloc_retries": 0}
    rows = []
    for length in (2048, *random.Random(0).sample(range(1024, 2048), 18), 2048):
        torch.cuda.reset_peak_memory_stats()
        step(2, length)
        stats = torch.cuda.memory_stats()
        shares = (100 * stats[f"{kind}_bytes.all.peak"] / total for kind in ("allocated", "reserved"))
        new, counts = [stats[name] - count for name, count in counts.items()], {name: stats[name] for name in counts}
        host = owner_of("cuda").device.pool.held_bytes / 2**30, step.plan.host_peak_bytes / 2**30
        rows.append((length, *shares, *new, *host))
    names = ["length", "allocated at the peak, % of the card", "reserved at the peak, % of the card"]
    names += ["out-of-memory errors", "times that the allocator gave back its cache", "pinned, GiB", "planned, GiB"]
    print("| in a step | least | median | most |\n|---|---|---|---|")
    for name, column in zip(names, zip(*rows, strict=True), strict=True):
        print(f"| {name} | {' | '.join(f'{round(of(column), 1):g}' for of in (min, statistics.median, max))} |")


def launches(given):
    import standin

    models = {
        "GPT-2, 8 x 1024": (functools.partial(model_of, "gpt2", torch.float32), 8, 1024),
        "Llama-3.2-3B, 2 x 2048": (functools.partial(model_of, "llama-3.2-3b", torch.float32), 2, 2048),
        "8 of its layers, LoRA": (
            functools.partial(model_of, "llama-3.2-3b", torch.bfloat16, lora=True, num_hidden_layers=8), 2, 1024,
        ),
    }  # fmt: skip
    print("| model | AdamW | eager | ours | ratio |\n|---|---|---|---|---|")
    for name, (make, *size) in models.items():
        for options in ({}, {"fused": True}):
            counts = []
            for wrap in (lambda step: step, partitioner.compile(budget="400GiB", hardware="rtx4090")):
                step = wrap(step_of(make(), **options))
                for _ in range(6):
                    with standin.counting() as moved:
                        step(*size)
                counts.append(moved["launches"] + moved["blas_calls"])
                del step
                gc.collect()
            kind = "fused" if options else "default"
            print(f"| {name} | {kind} | {counts[0]} | {counts[1]} | {counts[1] / counts[0]:.2f} |", flush=True)


def trainer(given):
    """Pretrained GPT-2 on Shakespeare through Hugging Face's Trainer, eagerly and then in a quarter of that memory."""
    ids = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")(
        given.text.read_text()[:200_000]
    ).input_ids
    rows = torch.tensor(ids[: len(ids) // given.length * given.length]).view(-1, given.length)

    def train(budget):
        gc.collect()
        torch.cuda.empty_cache()
        model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
        torch.cuda.reset_peak_memory_stats()
        with tempfile.TemporaryDirectory() as folder:
            sizes = {"per_device_train_batch_size": given.batch, "max_steps": given.steps, "logging_steps": 1}
            args = transformers.TrainingArguments(folder, **sizes, save_strategy="no", report_to=[], disable_tqdm=True)
            run = transformers.Trainer(model, args, train_dataset=[{"input_ids": r, "labels": r} for r in rows])
            if budget:
                partitioner.attach(run, budget=budget)
            run.remove_callback(transformers.PrinterCallback)
            run.train()
        assert run.optimizer.defaults["fused"]
        if budget:
            print(run.plan)
        return [entry["loss"] for entry in run.state.log_history if "loss" in entry], torch.cuda.max_memory_reserved()

    want, eager = train(None)
    got, ours = train(eager // 4)
    gap = max(abs(a - b) for a, b in zip(want, got, strict=True))
    print("| eager reserves, MiB | we reserve | largest gap in loss |\n|---|---|---|")
    print(f"| {eager / MIB:.0f} | {ours / MIB:.0f} | {gap:.1e} |")


if __name__ == "__main__":
    jobs = {"full-card": full_card, "launches": launches, "trainer": trainer}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=list(jobs))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of full-card's weights")
    parser.add_argument("--text", type=Path, default=TEXT)
    for flag, default in (("--batch", 2), ("--length", 256), ("--steps", 5)):
        parser.add_argument(flag, type=int, default=default, help="for trainer")
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)
