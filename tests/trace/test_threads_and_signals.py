"""A thread that works in turn with the step sees eager's order, and a signal's handler sees whole state."""

import os
import queue
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import partitioner
from forms import Use, check, every_form, layers
from support import assert_same, run_python


def in_a_pool(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda: pool.submit(work).result()


def in_a_new_thread(work):
    def run():
        (thread := threading.Thread(target=work)).start()
        thread.join()

    yield run


def through_queues(work):
    asked, done = queue.Queue(), queue.SimpleQueue()
    threading.Thread(target=lambda: [done.put(work()) for _ in iter(asked.get, None)], daemon=True).start()
    try:
        yield lambda: (asked.put(1), done.get())
    finally:
        asked.put(None)


@pytest.mark.parametrize("hand_over", [in_a_pool, in_a_new_thread, through_queues])
def test_a_thread_reads_writes_and_draws_in_turn(cpu, hand_over):
    def script(use):
        model, staging, seen = use.model(layers()), torch.zeros(8, 16), []

        def work():
            seen.append(staging.sum().item())
            staging.normal_()

        for wait_for_it in hand_over(work):

            @use.step
            def step(wait_for_it=wait_for_it):
                for _ in range(3):
                    wait_for_it()
                    torch.dropout(model(staging * 1), 0.5, True).square().mean().backward()
                    staging.add_(model[0].bias.grad)

            step()
        return seen, model[0].weight.grad, torch.rand(2)

    check(cpu, "step", script)


def test_a_pools_first_thread_starts_while_the_tape_needs_workers_of_its_own():
    """In a process with no other thread. Python holds one lock for all pools while it starts a pool's thread."""
    run_python("""
        import faulthandler
        from concurrent.futures import ThreadPoolExecutor

        faulthandler.dump_traceback_later(200, exit=True)
        model, total = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(8))), torch.zeros(128)
        expected = model(torch.ones(128)).sum().item()

        @partitioner.compile(device="virtual", budget=200_000, host_budget=200_000)
        def step():
            total.add_(model(torch.ones(128)).detach())
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(lambda: total.sum().item()).result()

        assert abs(step() - expected) < 1e-5
    """)


@pytest.mark.parametrize(("act", "written"), [("writes", True), ("writes", False), ("reads", True), ("draws", False)])
def test_a_thread_that_polls_gets_eagers_result_or_a_refusal(cpu, act, written):
    def script(wrap):
        torch.manual_seed(0)
        shared, flag, seen = torch.ones(4), [], []
        acts = {"writes": lambda: shared.mul_(3), "reads": lambda: shared.sum(), "draws": lambda: torch.rand(())}

        def poll():
            while not flag:
                time.sleep(0.001)
            seen.append(acts[act]().sum().item())
            flag.clear()

        def step():
            result = (shared.add_(1) if written else shared) * torch.rand(4)
            flag.append(True)
            while flag:
                time.sleep(0.001)
            return result + shared

        threading.Thread(target=poll, daemon=True).start()
        return wrap(step)(), seen, type(shared) is torch.Tensor

    if act == "draws" or not written:
        with pytest.raises(partitioner.UnsupportedError, match="another thread"):
            script(cpu.compile)
    else:
        assert_same(script(cpu.compile), script(lambda step: step))


class ByHand(torch.optim.Optimizer):
    """It sends a signal between two weights' updates."""

    def __init__(self, params, number):
        super().__init__(params, {})
        self.number = number

    @torch.no_grad()
    def step(self):
        for position, p in enumerate(self.param_groups[0]["params"]):
            p.sub_(p.grad, alpha=0.1)
            if position == 1 and self.number:
                os.kill(os.getpid(), self.number)
                p.sum().item()


@every_form
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGALRM])
def test_a_handler_sees_a_whole_update_and_may_save_it(cpu, form, number, tmp_path):
    use = Use(cpu, form)
    model = use.model(layers())
    train = use.trainer(model, ByHand(model.parameters(), number))
    before = signal.signal(number, lambda *_: partitioner.checkpoint.save(tmp_path / "run", model=model))
    try:
        train()
    finally:
        signal.signal(number, before)
    partitioner.checkpoint.load(tmp_path / "run", model=(saved := layers()))
    assert_same(saved.state_dict(), model.state_dict())


def test_a_handler_in_the_middle_of_a_step_sees_its_writes_to_plain_tensors(cpu):
    norm, seen = torch.nn.BatchNorm1d(2), []
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(norm.running_mean.tolist()))
    try:
        cpu.compile(lambda x: (norm(x), signal.raise_signal(signal.SIGUSR1), norm(x)))(torch.full((4, 2), 10.0))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen == [[1, 1]]


def test_a_handler_that_is_set_inside_a_step_waits_too(cpu):
    model, seen = layers(), []
    optimizer = ByHand(model.parameters(), signal.SIGUSR1)

    def handler(*_):
        seen.append(model[2].bias.tolist())

    def step():
        signal.signal(signal.SIGUSR1, handler)
        assert signal.getsignal(signal.SIGUSR1) is handler
        model(torch.ones(16)).sum().backward()
        optimizer.step()

    try:
        cpu.compile(step)()
    finally:
        assert signal.signal(signal.SIGUSR1, signal.SIG_DFL) is handler
    assert seen == [model[2].bias.tolist()]
