"""Run the demo, and show what happened."""

from __future__ import annotations

import gc
import sys
import time
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from partitioner.demo.text import read_text, tokenize
from partitioner.demo.training import MEASURED_STEPS, SHAPES, Training, eager_peak, process_peak
from partitioner.options import parse_budget, parse_device
from partitioner.runtime.spec.errors import format_bytes

# The default budget: the smaller of these shares of eager's peak, and of weights, gradients and state.
EAGER_SHARE, STATE_SHARE = 0.2, 0.5
LOSS_ROWS = 6
STEPS, STEPS_ON_CPU = 50, 12


def run_demo(console: Console, text: Path | None, budget: str | None, device: str | None, steps: int | None) -> None:
    parse_budget(budget)
    device = parse_device(device or ("cuda" if torch.cuda.is_available() else "virtual"))
    shape = SHAPES[device.partition(":")[0]]
    steps = steps or (STEPS_ON_CPU if device == "cpu" else STEPS)
    if device == "cpu" and sys.platform != "linux":
        raise ValueError("the demo measures RAM through /proc, which only Linux has. Use --device virtual.")
    contents = read_text(text)
    tokens, vocabulary = tokenize(contents, at_least=shape.length + 1)
    eager = Training(tokens, vocabulary, device, steps, budget=None)
    state_bytes, parameters = eager.state_bytes, sum(p.numel() for p in eager.model.parameters())
    if device == "virtual":
        console.print("Device: virtual, a stand-in GPU. It computes on the CPU, keeps a GPU's rules, and saves no RAM.")
    elif device == "cpu":
        console.print("Device: cpu. What does not fit the budget in RAM goes to disk.")
    else:
        console.print(f"Device: {device}, {torch.cuda.get_device_name(device)}.")
    console.print(
        f"Model: a GPT of {parameters / 1e6:.1f}M parameters, batch {shape.batch} x {shape.length}, with dropout, "
        f"clipping and a schedule, in {'bfloat16 autocast' if eager.autocast else 'float32'}."
    )
    console.print(f"Text: {text or 'Shakespeare'}, {len(tokens):,} bytes.\n")

    with eager_peak(eager.model, eager.device) as peak:
        eager_losses = [eager.advance() for _ in range(MEASURED_STEPS)]
        eager_bytes = peak()
    del peak
    eager_seconds = _train(console, "eager", eager, eager_losses, steps)
    del eager
    gc.collect()
    if device == "cpu":
        eager_bytes = process_peak(contents, None)

    default_budget = int(min(EAGER_SHARE * eager_bytes, STATE_SHARE * state_bytes))
    ours = Training(tokens, vocabulary, device, steps, budget or default_budget)
    losses = [ours.advance() for _ in range(MEASURED_STEPS)]  # these two are planned
    seconds = _train(console, "partitioner", ours, losses, steps)
    console.print(f"\n{ours.step.plan}\n")

    measured = (
        process_peak(contents, budget or default_budget) if device == "cpu" else ours.step.stats.reserved_peak_bytes
    )
    memory = Table(
        "Growth of the process (VmHWM)" if device == "cpu" else "Device memory",
        "",
        "",
        box=None,
        header_style="bold",
    )
    memory.add_row("eager's peak, measured", format_bytes(eager_bytes), "")
    memory.add_row("weights, gradients and optimizer state", format_bytes(state_bytes), "")
    memory.add_row("budget", format_bytes(ours.step.plan.setting.budget), "")
    memory.add_row("our peak, measured", format_bytes(measured), f"{eager_bytes / measured:.1f}x less than eager")
    console.print(memory, "")

    table = Table("Step", "eager's loss", "our loss", box=None, header_style="bold")
    for i in sorted({round(row * (steps - 1) / (LOSS_ROWS - 1)) for row in range(LOSS_ROWS)}):
        table.add_row(str(i + 1), f"{eager_losses[i]:.5f}", f"{losses[i]:.5f}")
    gap = max(abs(a - b) for a, b in zip(eager_losses, losses, strict=True))
    console.print(table, f"\nLargest difference in loss over {steps} steps: {gap:.1e}.")
    console.print(f"Seconds per step on this machine: eager {eager_seconds:.2f}, ours {seconds:.2f}.")


def _train(console: Console, name: str, training: Training, losses: list[float], steps: int) -> float:
    """Finish a run. Returns its seconds per step."""
    columns = TextColumn("{task.description:12}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    first, start = len(losses), time.perf_counter()
    with Progress(*columns, TextColumn("loss {task.fields[loss]:.3f}"), console=console) as progress:
        task = progress.add_task(name, total=steps, completed=first, loss=losses[-1])
        while len(losses) < steps:
            losses.append(training.advance())
            progress.update(task, advance=1, loss=losses[-1])
    return (time.perf_counter() - start) / (steps - first)
