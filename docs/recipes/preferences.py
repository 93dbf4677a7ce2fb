"""Teach a language model with TRL's DPO to prefer the passage that really comes next in a text."""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=256)
parser.add_argument("--out", default="preferred")
args = parser.parse_args()

passages = [f"{passage[: args.length // 2]}\n" for passage in args.text.read_text().split("\n\n")]
data = Dataset.from_dict({"prompt": passages[:-1], "chosen": passages[1:], "rejected": passages[:0:-1]})
config = DPOConfig(
    args.out,
    max_steps=args.steps,
    per_device_train_batch_size=2,
    learning_rate=1e-5,
    bf16=torch.cuda.is_available(),
    use_cpu=not torch.cuda.is_available(),
    logging_steps=1,
    save_strategy="no",
    report_to=[],
)
DPOTrainer(args.model, args=config, train_dataset=data).train()  # it makes a frozen reference model too
