"""The thread that asks for an update takes part in it, and is left as it was."""

import signal
import sys

import pytest
import torch

import partitioner
from partitioner.optim import running
from partitioner.runtime.workers import Workers


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell ignores it for a job in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def flushes():
    return sys.float_info.min / 2 == 0


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_waits_for_every_tile(threads):
    done, handler = [], signal.getsignal(signal.SIGINT)
    jobs = [lambda: signal.raise_signal(signal.SIGINT), *[lambda: done.append(flushes())] * 20]
    with pytest.raises(KeyboardInterrupt):
        Workers(threads).run_tiles(jobs)
    assert done == [True] * 20
    assert signal.getsignal(signal.SIGINT) is handler and not flushes()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_tiles_error_reaches_the_caller_once(threads):
    workers, done = Workers(threads), []
    with pytest.raises(ZeroDivisionError):
        workers.run_tiles([int, lambda: 1 / 0, int])
    workers.run_tiles([lambda: done.append(1)] * 5)
    assert done == [1] * 5


def test_ctrl_c_waits_for_an_uncompiled_optimizers_step(monkeypatch):
    run = running.run  # which comes after the steps have been counted
    monkeypatch.setattr(running, "run", lambda updates: (signal.raise_signal(signal.SIGINT), run(updates)))
    params = [torch.nn.Parameter(torch.ones(3)) for _ in range(2)]
    sum(params).sum().backward()
    with pytest.raises(KeyboardInterrupt):
        partitioner.optim.AdamW(params, lr=0.5, weight_decay=0).step()
    assert torch.cat(params).tolist() == pytest.approx([0.5] * 6)
