"""`partitioner demo`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from partitioner.cli.common import DeviceName, fail
from partitioner.demo.report import run_demo
from partitioner.demo.training import MEASURED_STEPS
from partitioner.runtime.spec.errors import BudgetError, UnsupportedError


def demo(
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text to train on.", show_default="Shakespeare")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(help='Such as "30MiB".', show_default="at most a fifth of eager's peak")
    ] = None,
    device: DeviceName = None,
    steps: Annotated[
        int | None, typer.Option(min=MEASURED_STEPS + 1, help="Training steps.", show_default="50, or 12 on cpu")
    ] = None,
) -> None:
    """Train a small GPT eagerly and then inside a budget, and compare memory and losses."""
    try:
        run_demo(Console(markup=False, highlight=False, emoji=False, soft_wrap=True), text, budget, device, steps)
    except (ValueError, OSError, BudgetError, UnsupportedError) as error:
        fail(error)
