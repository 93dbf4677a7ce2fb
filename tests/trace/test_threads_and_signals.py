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
from support import assert_same, run_python
from support.forms import Use, check, every_form, layers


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
    thread = threading.Thread(target=lambda: [done.put(work()) for _ in iter(asked.get, None)], daemon=True)
    thread.start()
    try:
        yield lambda: (asked.put(1), done.get())
    finally:
        asked.put(None)
        thread.join()  # after a step that was refused, it may still have a draw to make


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


def test_a_lock_is_released_even_if_the_ops_before_that_are_refused(cpu):
    lock, done, x = threading.Lock(), threading.Event(), torch.ones(1000)
    threading.Thread(target=done.wait, daemon=True).start()
    with pytest.raises(partitioner.BudgetError):
        cpu.compile(lambda: (lock.acquire(), x.add_(x * 2), lock.release()), 1000)()
    done.set()
    assert not lock.locked()


def test_a_pools_first_thread_starts_while_the_tape_needs_workers_of_its_own():
    """In a process with no other thread. Python holds one lock for all pools while it starts a pool's thread."""
    run_python("""
        import faulthandler
        from concurrent.futures import ThreadPoolExecutor

        faulthandler.dump_traceback_later(200, exit=True)
        x, total = torch.ones(10_000), torch.zeros(())

        @partitioner.compile(device="virtual", budget=200_000, host_budget=100_000)
        def step():
            parts = [x * number for number in range(12)]  # most of them go to the disk
            total.add_(sum(part.mean() for part in parts))
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(total.item).result(), len(parts)

        assert step() == (66, 12)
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
