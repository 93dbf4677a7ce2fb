"""The standard `logging` module says why a plan was built, what was evicted and what was refused."""

import logging
import threading

import pytest
import torch

import partitioner
from partitioner.driver import constants
from partitioner.driver.plans.disk_cache import Solver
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


def test_a_new_shape_is_named_with_its_line(virtual, caplog):
    caplog.set_level(logging.INFO, "partitioner")
    step = partitioner.compile(lambda x: x.sin().sum(), device="virtual")
    for rows in (32, 24):
        step(torch.ones(rows, 5))
    assert "test_logging.py:" in caplog.messages[-1]
    assert caplog.messages[-1].endswith("its shapes are new: [24, 5], where an earlier plan has [32, 5]")


def test_a_refusal_between_calls_is_logged(virtual, caplog):
    caplog.set_level(logging.INFO, "partitioner")
    model = partitioner.place(mlp(), "virtual")
    with pytest.raises(partitioner.UnsupportedError) as raised:
        next(model.parameters()).untyped_storage()
    assert caplog.messages[-1] == f"refused: {raised.value}"


def test_slow_planning_says_so_while_it_lasts(cpu, caplog, monkeypatch):
    heard, solve = threading.Event(), Solver.policy
    monkeypatch.setattr(constants, "PROGRESS_SECONDS", 0.01)
    monkeypatch.setattr(constants, "PROGRESS_OPS", 1)
    monkeypatch.setattr(caplog.handler, "filter", lambda record: "choosing" in record.getMessage())
    monkeypatch.setattr(caplog.handler, "emit", lambda record: heard.set())
    monkeypatch.setattr(Solver, "policy", lambda *args: heard.wait(60) and solve(*args))
    model = mlp(12)
    step = cpu.compile(plain_step(model, torch.optim.SGD(model.parameters())), 400_000)
    for _ in range(2):
        step(*cpu.batch())
    assert heard.is_set()
