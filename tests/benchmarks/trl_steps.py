"""SmolLM2-135M on `cpu` with an ample budget, beside eager: TRL's trainers, and `generate`.

Each side is a process of its own, and they take steps in turn. Batches are padded, so most have a new length.
"""

import argparse
import json
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path

import outside
import torch
import transformers

import partitioner

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (Path(partitioner.__file__).with_name("demo") / "shakespeare.txt").read_text()
SETTLING = 10  # steps
TOKENS = 8  # that a step of `generate` makes


def passages(seed, shortest, longest):
    rng = random.Random(seed)
    starts = (rng.randrange(len(TEXT) - longest) for _ in range(256))
    return [TEXT[start : start + rng.randint(shortest, longest)] for start in starts]


def trainer_of(job, steps):
    import datasets
    import trl

    common = {"max_steps": steps, "per_device_train_batch_size": 2, "use_cpu": True, "bf16": False, "report_to": []}
    common |= {"save_strategy": "no", "disable_tqdm": True, "logging_steps": 1, "output_dir": tempfile.mkdtemp()}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if job == "SFT":
        data = datasets.Dataset.from_dict({"text": passages(0, 200, 500)})
        return trl.SFTTrainer(model, trl.SFTConfig(**common), train_dataset=data)
    columns = {"prompt": passages(0, 40, 80), "chosen": passages(1, 40, 100), "rejected": passages(2, 40, 100)}
    if job == "DPO":
        return trl.DPOTrainer(model, args=trl.DPOConfig(**common), train_dataset=datasets.Dataset.from_dict(columns))
    config, data = (
        trl.GRPOConfig(**common, num_generations=2, max_completion_length=TOKENS),
        {"prompt": columns["prompt"]},
    )
    return trl.GRPOTrainer(model, shortness, config, train_dataset=datasets.Dataset.from_dict(data))


def shortness(completions, **_):
    return [-float(len(text)) for text in completions]


class Turns(transformers.TrainerCallback):
    """Takes a step each time that it is asked to, and answers with its time and the plans that have been built."""

    def __init__(self, compiled):
        self.compiled = compiled

    def on_step_begin(self, *_, **__):
        sys.stdin.readline()
        self.start = time.perf_counter()

    def on_step_end(self, *_, **__):
        seconds, plans = time.perf_counter() - self.start, self.compiled and self.compiled.stats.plans_built
        print(f"\n{outside.ANSWER}{json.dumps([seconds, plans])}", flush=True)


def child(job, side, steps):
    warnings.simplefilter("ignore")
    if job != "generate":
        trainer = trainer_of(job, int(steps))
        trainer.add_callback(Turns(partitioner.attach(trainer, device="cpu") if side == "ours" else None))
        return trainer.train()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    turns = Turns(partitioner.compile(model, device="cpu") if side == "ours" else None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    for prompt in passages(0, 40, 200)[: int(steps)]:
        turns.on_step_begin()
        model.generate(**tokenizer(prompt, return_tensors="pt"), min_new_tokens=TOKENS, max_new_tokens=TOKENS)
        turns.on_step_end()


def main():
    jobs = ["SFT", "DPO", "GRPO", "generate"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="*", default=jobs, choices=jobs)
    parser.add_argument("--steps", type=int, default=21, help=f"that count, after {SETTLING} that do not")
    given = parser.parse_args()
    print(
        "| job | eager, s a step | ours | of eager's time | plans built by step 10 | and after it |\n"
        + "|---" * 6
        + "|"
    )
    steps = SETTLING + given.steps
    for job in given.jobs:
        with outside.Child(__file__, job, "eager", steps) as eager, outside.Child(__file__, job, "ours", steps) as ours:
            rounds = [(eager.ask()[0], *ours.ask()) for _ in range(steps)]
        theirs, own, plans = zip(*rounds, strict=True)
        theirs, own, early = (
            sum(theirs[SETTLING:]) / given.steps,
            sum(own[SETTLING:]) / given.steps,
            plans[SETTLING - 1],
        )
        print(f"| {job} | {theirs:.2f} | {own:.2f} | {own / theirs:.2f} | {early} | {plans[-1] - early} |", flush=True)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
