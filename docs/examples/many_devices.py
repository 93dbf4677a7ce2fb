"""torchrun --nproc-per-node 2 docs/examples/many_devices.py [FOLDER]. Given a folder, it saves there and resumes."""

import os
import sys

import torch
from torch import nn

import partitioner

layout = partitioner.Layout(shard=int(os.environ.get("WORLD_SIZE", 1)))
home = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
device, budget = ("virtual", "4MiB") if home == "cpu" else (home, "256MiB")

torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(8)))
partitioner.place(model, device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
batches = torch.randn(5, 16 * layout.data_ranks, 256)


@partitioner.compile(budget=budget, device=device, layout=layout)
def step(x):
    loss = nn.functional.mse_loss(model(x), x.relu())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


folder = sys.argv[1] if len(sys.argv) > 1 else None
saved = folder and partitioner.checkpoint.load(folder, model=model, optimizer=optimizer)
for i in range(saved["done"] if saved else 0, len(batches)):
    loss = step(batches[i].chunk(layout.data_ranks)[layout.data_rank].to(home))
    print(f"part {layout.data_rank}, step {i}: loss {loss:.4f}")
    if folder:
        partitioner.checkpoint.save(folder, model=model, optimizer=optimizer, done=i + 1)
if step.plan and not layout.data_rank:
    print(step.plan)
