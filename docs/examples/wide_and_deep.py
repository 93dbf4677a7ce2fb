"""Predict a text's next byte from its hashed n-grams: python docs/examples/wide_and_deep.py [STEPS [FILE]].

The wide part has a row of logits for each n-gram. The deep part feeds their embeddings to a small transformer. Without
a file it learns Python's own help pages. Under torchrun the last process is a server, and holds the tables.
"""

import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

import partitioner

WIDTH, LENGTH, BATCH, LONGEST = 32, 32, 16, 6

processes = int(os.environ.get("WORLD_SIZE", 1))
layout = partitioner.Layout(data=max(1, processes - 1), servers=int(processes > 1))
if layout.is_server:
    partitioner.nn.serve(layout)
    sys.exit()
home = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 30
data = Path(sys.argv[2]).read_bytes() if len(sys.argv) > 2 else "\n".join(topics.values()).encode()
text = torch.frombuffer(bytearray(data), dtype=torch.uint8).long()
training, held_out = text.tensor_split([len(text) * 9 // 10])


def sample(text, seed, rows=BATCH):
    """For each position, a key for each n-gram that ends there, and the byte that follows."""
    starts = torch.randint(len(text) - LENGTH - LONGEST, (rows, 1), generator=torch.Generator().manual_seed(seed))
    windows = text[starts + torch.arange(LENGTH + LONGEST)].unfold(1, LONGEST + 1, 1)
    keys = [torch.ones(rows, LENGTH, dtype=torch.long)]
    for byte in windows[..., :-1].flip(-1).unbind(-1):
        keys.append((keys[-1] ^ byte) * 0x100000001B3)  # FNV-1a's step, which wraps at 64 bits
    return torch.stack(keys[1:], -1).flatten(0, 1).to(home), windows[..., -1].flatten().to(home)


class WideAndDeep(nn.Module):
    def __init__(self):
        super().__init__()
        options = {"mode": "sum", "ram_budget": "16MiB", "layout": layout}
        self.wide = partitioner.nn.TieredEmbeddingBag(256, lr=0.03, init_scale=0, **options)
        self.deep = partitioner.nn.TieredEmbeddingBag(WIDTH, lr=0.1, init_scale=0.05, **options)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, 256)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, keys, targets):
        x = self.block(self.deep(keys).view(-1, LENGTH, WIDTH), self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.wide(keys) + self.head(x.flatten(0, 1)), targets)


torch.manual_seed(0)
model = WideAndDeep().to(home)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
options = {"device": "virtual" if home == "cpu" else home, "budget": "256MiB", "layout": layout}


@partitioner.compile(**options)
def step(batch, coming):
    loss = model(*batch)
    for table in (model.wide, model.deep):
        table.prefetch(coming[0])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    for table in (model.wide, model.deep):
        table.step()
    return loss.detach()


evaluate = partitioner.compile(torch.no_grad()(lambda: model(*unseen)), **options)
unseen, batch = sample(held_out, 0, 8 * BATCH), sample(training, layout.data_rank)
before = evaluate().item()
for number in range(1, steps + 1):
    coming = sample(training, number * layout.data_ranks + layout.data_rank)
    step(batch, coming)
    batch = coming
after, rates = evaluate().item(), model.wide.hit_rates()
if not layout.data_rank:
    print(step.plan)
    print(f"Held-out loss went from {before:.2f} to {after:.2f}.")
    print("The wide table's rows came from", ", ".join(f"{tier} {rate:.0%}" for tier, rate in rates.items()))
