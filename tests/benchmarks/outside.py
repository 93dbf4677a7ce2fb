"""Measure a training run from outside: in a process of its own, by the kernel's high-water mark."""

import ctypes
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

ANSWER = "answer: "


def status(field):
    rows = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(rows[field].split()[0]) << 10


def size_now():
    ctypes.CDLL(None).malloc_trim(0)
    return status("VmRSS")


def reset_peak():
    size_now()
    Path("/proc/self/clear_refs").write_text("5")


def train_language_model(model, batches, wrap):
    """With AdamW and clipping. Gives the step, and each call's loss and time. The peak counts from the second call."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    @wrap
    def step(batch):
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    losses, seconds = [], []
    for call, batch in enumerate(batches):
        if call == 1:
            reset_peak()
        began = time.perf_counter()
        losses.append(step(batch).item())
        seconds.append(time.perf_counter() - began)
    return step, losses, seconds


def page_cache():
    rows = dict(line.split(":", 1) for line in Path("/proc/meminfo").read_text().splitlines())
    return int(rows["Cached"].split()[0]) << 10


class Child:
    """`script --child ARGS`, kept alive, so that its steps can take turns with another's."""

    def __init__(self, script, *args, environment=None):
        command = [sys.executable, script, "--child", *map(str, args)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, **pipes, text=True, env=os.environ | (environment or {}))

    def ask(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith(ANSWER):
                return json.loads(line.removeprefix(ANSWER))
        raise ChildProcessError(f"{self.process.args[1:]} ended with status {self.process.wait()}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def serve(**actions):
    """The other end of `Child`."""
    for name, *args in map(json.loads, sys.stdin):
        print(f"\n{ANSWER}{json.dumps(actions[name](*args))}", flush=True)


def in_child(script, *args):
    """Run `script --child ARGS`, and return the JSON that it prints last."""
    done = subprocess.run([sys.executable, script, "--child", *map(str, args)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])
