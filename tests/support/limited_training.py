"""Train and save a model under a hard limit on memory that its weights alone exceed. Prints what happened."""

import json
import resource
import sys
import threading

import torch
from safetensors.torch import save_file
from torch import nn

import partitioner
from partitioner.runtime import system

LAYERS, WIDTH = 56, 1024  # 224 MiB of weights
BUDGET, LIMIT = 96 << 20, 200 << 20


def build():
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))


def train(model, wrap):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-4)

    @wrap
    def step(x):
        for layer in model:
            x = x + layer(x).tanh() / 8
        loss = x.square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return [step(torch.ones(8, WIDTH)).item() for _ in range(2)]


def main(path):
    torch.set_num_threads(1)
    threading.stack_size(1 << 20)  # this limit counts all of each disk thread's stack, though little of it is touched
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of PyTorch
    with open("/proc/self/status") as status:
        data = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmData"))
    resource.setrlimit(resource.RLIMIT_DATA, (data + LIMIT, data + LIMIT))
    try:
        build()
        sys.exit("the limit does not stop a plain model")
    except RuntimeError:
        pass
    system.reset_peak_resident()
    before = system.resident_bytes()
    with torch.device("meta"):
        model = build()
    losses = train(partitioner.place(model, "cpu"), partitioner.compile(budget=BUDGET))
    growth = system.peak_resident_bytes() - before
    save_file(model.state_dict(), path)
    print(json.dumps({"losses": losses, "growth": growth}))


if __name__ == "__main__":
    main(sys.argv[1])
