"""A script for DDP that knows nothing of us: a sampler, batch norm, no_sync, logging, and work on the first process."""

import contextlib
import copy
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

width, layers, batch = map(int, sys.argv[1:4])
if not dist.is_initialized():
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
rank, card = dist.get_rank(), int(os.environ["LOCAL_RANK"]) if torch.cuda.is_available() else None
device = torch.device("cpu" if card is None else card)
if card is not None:
    torch.cuda.set_device(card)

torch.manual_seed(0)
data = TensorDataset(torch.randn(8 * batch, 32), torch.randint(10, (8 * batch,)))
sampler = DistributedSampler(data)
torch.manual_seed(1 + rank)
blocks = (
    nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.GELU(), nn.Dropout(0.1)) for _ in range(layers)
)
model = nn.Sequential(nn.Linear(32, width), *blocks, nn.Linear(width, 10)).to(device)
model = DistributedDataParallel(model, device_ids=None if card is None else [card])
first = copy.deepcopy(model.module[0])
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4)

losses = []
for epoch in range(2):
    sampler.set_epoch(epoch)
    model.train()
    for number, (x, y) in enumerate(DataLoader(data, batch, sampler=sampler)):
        with contextlib.nullcontext() if number % 2 else model.no_sync():
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
        if number % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item())
    if rank == 0:
        with torch.no_grad():
            x = data.tensors[0][:batch].to(device)
            losses += [model.module.eval()(x).square().mean().item(), first(x).mean().item()]
    dist.barrier()
if rank == 0:
    assert all(name.startswith("module.") for name in model.state_dict())
    print(json.dumps(losses))
