"""Run one script eagerly, and in each of the ways that partitioner can be used on it."""

import gc

import pytest
import torch
from torch import nn

import partitioner
from support import AMPLE, assert_same, on_cpu, smallest_budget

every_form = pytest.mark.parametrize("form", ["step", "placed", "model"])


class Use:
    """A script passes its model through `model`, and its steps through `step`."""

    def __init__(self, target, form=None, budget=AMPLE):
        self.target, self.form, self.budget = target, form, budget
        self.device, self.compiled = target.device, []

    def model(self, model):
        if self.form == "placed":
            return partitioner.place(model, self.target.name)
        model = self.target.model(model)
        return self._compile(model) if self.form == "model" else model

    def step(self, step):
        return self._compile(step) if self.form in ("step", "placed") else step

    def _compile(self, item):
        self.compiled.append(self.target.compile(item, self.budget))
        return self.compiled[-1]

    def batch(self, rows=8):
        return torch.randn(rows, 16).to(self.device)

    def trainer(self, model, optimizer=None, after=lambda: None):
        """A function that trains on a new batch, and returns the loss."""
        optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)

        @self.step
        def step(x):
            optimizer.zero_grad()
            loss = (model(x) - x).float().square().mean()
            loss.backward()
            optimizer.step()
            after()
            return loss.detach()

        return lambda: step(self.batch().to(next(model.parameters()).dtype)).item()


def layers():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))


def check(target, form, script):
    """`script(use)` gives eager's results. With a step compiled, it does so under the smallest budget too."""
    if target.device.type == "other":
        pytest.skip("that device's tensors only wrap the CPU's, so eager cannot rebind or copy them")

    def attempt(budget):
        gc.collect()
        torch.manual_seed(0)
        use = Use(target, form, budget)
        assert_same(script(use), want, exact=False)
        assert all(item.stats.reserved_peak_bytes <= budget for item in use.compiled)

    torch.manual_seed(0)
    want = on_cpu(script(Use(target)))
    attempt(AMPLE)
    if form == "step":
        smallest_budget(attempt)
