"""Train LoRA adapters over a model that is loaded in 4 bits, with TRL and a paged 8-bit optimizer."""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=256)
parser.add_argument("--out", default="adapter")
args = parser.parse_args()

torch.manual_seed(0)
on_gpu = torch.cuda.is_available()
dtype = torch.bfloat16 if on_gpu else torch.float32
four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
model = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=four_bits, dtype=dtype)
config = SFTConfig(
    args.out,
    max_steps=args.steps,
    max_length=args.length,
    per_device_train_batch_size=4,
    learning_rate=2e-4,
    optim="paged_adamw_8bit",
    bf16=on_gpu,
    use_cpu=not on_gpu,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
)
data = Dataset.from_dict({"text": args.text.read_text().split("\n\n")})
trainer = SFTTrainer(model, config, train_dataset=data, peft_config=LoraConfig(r=16, target_modules="all-linear"))
trainer.train()
trainer.save_model()
