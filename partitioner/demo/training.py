"""The demo's training run, and the measure of what eager needs."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch.nn import functional

from partitioner import api
from partitioner.demo.gpt import GPT, Shape
from partitioner.demo.text import tokenize
from partitioner.runtime import private, system
from partitioner.runtime.backends.ledger import Ledger

# On a GPU the model is larger, so that the libraries' workspaces are a small part of the budget. On the
# CPU it is larger so that the code that PyTorch loads is.
SHAPES = {"virtual": Shape(6, 256, 4, 8, 96), "cpu": Shape(8, 512, 8, 8, 160), "cuda": Shape(12, 768, 12, 16, 256)}
LEARNING_RATE = {"virtual": 1e-3, "cpu": 5e-4, "cuda": 3e-4}
MEASURED_STEPS = 2  # eager reaches its peak on the second, when the optimizer's state exists
STATE_COPIES = 4  # weights, gradients and Adam's two moments


def quick_at_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return private.cpu_has_bfloat16()


class Training:
    """Two of these with the same arguments see the same weights, batches and dropout masks."""

    def __init__(self, tokens: torch.Tensor, vocabulary: int, device: str, steps: int, budget: int | str | None):
        """Without a budget it trains eagerly."""
        kind = device.partition(":")[0]
        self.shape, self.tokens = SHAPES[kind], tokens
        self.device = torch.device("cpu" if kind == "virtual" else device)
        self.autocast = quick_at_bfloat16(self.device)
        self._batches = torch.Generator().manual_seed(0)
        torch.manual_seed(0)
        model = GPT(self.shape, vocabulary)
        self.model = model.to(self.device) if budget is None else api.place(model, device)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE[kind], weight_decay=0.1)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda i: min((i + 1) / 5, 0.55 + 0.45 * math.cos(math.pi * i / steps))
        )
        self.step: Any = self._step if budget is None else api.compile(self._step, budget=budget, device=device)

    @property
    def state_bytes(self) -> int:
        return STATE_COPIES * sum(p.numel() * p.element_size() for p in self.model.parameters())

    def _step(self, batch: torch.Tensor) -> torch.Tensor:
        batch = batch.to(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            loss = functional.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def advance(self) -> float:
        size = self.shape.length + 1
        starts = torch.randint(len(self.tokens) - size + 1, (self.shape.batch, 1), generator=self._batches)
        return float(self.step(self.tokens[starts + torch.arange(size)]))


def process_peak(text: str, budget: int | str | None) -> int:
    """What training on `cpu` adds to a fresh process's RAM, by the kernel's high-water mark from the second step on."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_process_peak, text, budget).result()


def _process_peak(text: str, budget: int | str | None) -> int:
    tokens, vocabulary = tokenize(text, at_least=1)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of PyTorch
    system.trim_heap()
    before = system.resident_bytes()
    training = Training(tokens, vocabulary, "cpu", MEASURED_STEPS, budget)
    training.advance()
    system.reset_peak_resident()
    training.advance()
    return system.peak_resident_bytes() - before


class _LiveStorages(private.DispatchMode):
    """Eager's peak on the CPU, by the ledger that measures the virtual device."""

    def __init__(self) -> None:
        super().__init__()
        self.ledger = Ledger()
        self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in private.tree_tensors(result):
            self.ledger.add(tensor.untyped_storage())
        self.peak = max(self.peak, self.ledger.nbytes)
        return result


@contextlib.contextmanager
def eager_peak(model: torch.nn.Module, device: torch.device) -> Iterator[Callable[[], int]]:
    """Measures the steps that run inside it, which must include the optimizer's first."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_reserved(device)
        return
    with _LiveStorages() as live:
        for param in model.parameters():
            live.ledger.add(param.untyped_storage())
        yield lambda: live.peak
