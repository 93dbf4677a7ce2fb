"""The `partitioner` command."""

from __future__ import annotations

import typer

from partitioner.cli import demo, machines, planning, running, tuning

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _commands() -> None:
    """Train PyTorch models inside a memory budget."""


# Whatever follows the script's name is the script's own.
app.command(context_settings={"allow_interspersed_args": False})(running.run)
for command in (demo.demo, planning.plan, tuning.tune, machines.calibrate, machines.hardware):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="partitioner")
    except running.Handover as launch:
        start = launch.start
    start()
