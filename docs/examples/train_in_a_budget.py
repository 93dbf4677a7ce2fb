"""Train a model whose weights alone exceed the budget. Uses the GPU if there is one."""

import torch
from torch import nn

import partitioner

on_gpu = torch.cuda.is_available()
device, width, budget = ("cuda", 4096, "256MiB") if on_gpu else ("virtual", 256, "1MiB")

model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(8)))
partitioner.place(model, device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)


@partitioner.compile(budget=budget, device=device)
def step(x):
    loss = nn.functional.mse_loss(model(x), x.relu())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


for i in range(5):
    loss = step(torch.randn(64, width, device="cuda" if on_gpu else "cpu"))
    print(f"step {i}: loss {loss:.4f}")
print(step.plan)
print(step.stats)
