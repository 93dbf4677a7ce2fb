"""Fine-tune a language model with Accelerate: padded batches, accumulation, clipping and a checkpoint."""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=256)
parser.add_argument("--out", default="state")
args = parser.parse_args()

torch.manual_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16" if torch.cuda.is_available() else "no")
tokenizer = AutoTokenizer.from_pretrained(args.model)


def collate(texts):
    batch = tokenizer(texts, padding=True, truncation=True, max_length=args.length, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
texts = args.text.read_text().split("\n\n")[: 8 * args.steps]
loader = torch.utils.data.DataLoader(texts, batch_size=4, shuffle=True, collate_fn=collate)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=2e-5), loader)

for step, batch in enumerate(loader):
    with accelerator.accumulate(model):
        loss = model(**batch, use_cache=False).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print(f"batch {step}: loss {loss.item():.4f}")
accelerator.save_state(args.out)
