"""The standard `logging` module says why a plan was built, what was evicted and what was refused."""

import logging

import pytest
import torch

import partitioner
from support import mlp, plain_step


def test_plans_evictions_and_refusals_are_logged(cpu, caplog):
    caplog.set_level(logging.DEBUG, "partitioner")
    models = mlp(), mlp()
    steps = [cpu.compile(plain_step(model, torch.optim.AdamW(model.parameters())), 300_000) for model in models]
    for step in steps:
        step(*cpu.batch())
    assert sum("planning" in message for message in caplog.messages) == sum(step.stats.plans_built for step in steps)
    assert "because its ops are new" in caplog.text and "from the device" in caplog.text
    with pytest.raises(partitioner.BudgetError):
        cpu.compile(plain_step(models[0], torch.optim.SGD(models[0].parameters())), 1000)(*cpu.batch())
    assert caplog.messages[-1].startswith("refused a call: no plan fits")
