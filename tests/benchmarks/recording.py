"""What recording costs per op, and the length of step below which it shows."""

import contextlib
import statistics
import tempfile
import time

import peft
import torch
import transformers as hf

import partitioner
from partitioner.demo.gpt import GPT, Shape
from partitioner.driver.execute.executor import Executor
from partitioner.runtime import private

ROUNDS, WARM_UP = 40, 5


class Counter(private.DispatchMode):
    ops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops += 1
        return op(*args, **(kwargs or {}))


class Clock:
    """Time in a step's own Python, which leaves out the schedules that its syncs run."""

    running = 0.0

    def __init__(self):
        self.times = []

    @contextlib.contextmanager
    def timing(self):
        start = time.perf_counter() - Clock.running
        yield
        self.times.append(time.perf_counter() - Clock.running - start)


def _run(*args, run=Executor.run, **kwargs):
    start = time.perf_counter()
    run(*args, **kwargs)
    Clock.running += time.perf_counter() - start


def gpt(compiled):
    """Forward and backward alone: an update is recorded as one op, and would flatter us."""
    model, tokens, clock = GPT(Shape(12, 16, 2, 1, 4), 64), torch.randint(64, (1, 4)), Clock()

    def step():
        with clock.timing():
            torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        model.zero_grad()

    return partitioner.compile(step, device="cpu") if compiled else step, clock


def trainer_with_lora(compiled):
    """`Trainer.training_step`, as its loop calls it."""
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 12, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**shape, vocab_size=64, use_cache=False))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    tokens, clock = torch.randint(64, (1, 4)), Clock()

    class Timed(hf.Trainer):
        def training_step(self, *args, **kwargs):
            with clock.timing():
                return super().training_step(*args, **kwargs)

    arguments = hf.TrainingArguments(tempfile.mkdtemp(), use_cpu=True, report_to=[])
    trainer = Timed(model, arguments)
    trainer.current_gradient_accumulation_steps = 1
    trainer = partitioner.attach(trainer, device="cpu") if compiled else trainer

    def step():
        trainer.training_step(model, {"input_ids": tokens, "labels": tokens})
        model.zero_grad()

    return step, clock


def timed(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def per_op(make):
    (eager, plain), (watched, empty), (ours, recorded), counter = make(False), make(False), make(True), Counter()
    whole = []
    for _ in range(ROUNDS):
        eager()
        counter.ops = 0
        with counter:
            watched()
        whole.append(timed(ours))
    found = [
        statistics.median(times[WARM_UP:]) / counter.ops * 1e6
        for times in (plain.times, empty.times, recorded.times, whole)
    ]
    cells = [make.__name__, str(counter.ops), *(f"{micros:.1f}" for micros in found), f"{found[2] / found[1]:.2f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def by_length():
    """One model at growing batches, whole steps with an ample budget."""
    print("\n| eager, ms a step | ours, ms | of eager's time | with `replay=False` |\n|---|---|---|---|")
    for batch in (1, 4, 32):
        steps = []
        for wrap in (
            lambda step: step,
            partitioner.compile(device="cpu"),
            partitioner.compile(device="cpu", replay=False),
        ):
            model, tokens = GPT(Shape(12, 128, 4, batch, 128), 256).eval(), torch.randint(256, (batch, 128))
            optimizer = torch.optim.AdamW(model.parameters())

            def step(model=model, tokens=tokens, optimizer=optimizer):
                torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
                optimizer.step()
                optimizer.zero_grad()

            steps.append(wrap(step))
        rounds = [[*map(timed, steps)] for _ in range(WARM_UP + 21)][WARM_UP:]
        eager, ours, _ = map(statistics.median, zip(*rounds, strict=True))
        ratios = (f"{statistics.median(times[i] / times[0] for times in rounds):.2f}" for i in (1, 2))
        print(f"| {eager * 1e3:.0f} | {ours * 1e3:.0f} | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    Executor.run = _run
    print("| step | ops | eager | empty mode | recording | recorded and run | recording over the empty mode |")
    print("|---" * 7 + "|")
    per_op(gpt)
    per_op(trainer_with_lora)
    by_length()
