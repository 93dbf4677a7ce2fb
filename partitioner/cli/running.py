"""`partitioner run`."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from partitioner import files
from partitioner.cli import common, jobs
from partitioner.launcher import installation
from partitioner.launcher import script as scripts
from partitioner.launcher.rehearsal import ScriptRehearsal, StopScript
from partitioner.options import Options, parse_options
from partitioner.plan import Plan, writer_for
from partitioner.runtime.distributed.joining import place_in_job
from partitioner.runtime.spec.errors import BudgetError, UnsupportedError

STATS_FORMAT = 1


class Handover(BaseException):
    """Carries the script out of the command, whose library would take some of the script's exceptions for its own."""

    def __init__(self, start: Callable[[], None]) -> None:
        self.start = start


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file or, with -m, a module.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own.")] = None,
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as with python -m.")] = False,
    budget: common.Budget = None,
    host_budget: Annotated[
        str | None, typer.Option(help="The same for host RAM.", show_default="80% of what is available")
    ] = None,
    device: common.DeviceName = None,
    hardware: common.Card = None,
    spill_dir: Annotated[Path | None, typer.Option(metavar="FOLDER", help="For what exceeds both budgets.")] = None,
    allow: common.Allow = None,
    keep: Annotated[list[str] | None, typer.Option(help="Lossy options to use whatever they gain.")] = None,
    delay_after: Annotated[int | None, typer.Option(min=0, help="Exact updates before delayed_update starts.")] = None,
    fuse: common.Fuse = False,
    replay: Annotated[bool, typer.Option(help="As with replay=.")] = True,
    verify: Annotated[bool, typer.Option("--verify", help="As with verify=True.")] = False,
    measure: Annotated[bool, typer.Option("--measure", help="As with measure=True.")] = False,
    layout: Annotated[
        str | None,
        typer.Option(
            help='Under torchrun, such as "shard=4", or "auto".', show_default="what the script's own wrappers mean"
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Plan the script's first step, and stop.")] = False,
    stats: Annotated[Path | None, typer.Option(metavar="FILE", help="Write what was measured, as JSON.")] = None,
    out: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Save the plan as .html, .json, .dot, .svg or .trace.json."),
    ] = None,
) -> None:
    """Run a training script, unedited, inside a budget. Our flags go before the script, and its own after it."""
    target = scripts.UsersScript(script, args or (), module)
    try:
        lossy = map(common.lossy_options, (allow, keep))
        flags = {"delay_after": delay_after, "fuse": fuse, "replay": replay, "verify": verify, "measure": measure}
        given = {"budget": budget, "host_budget": host_budget, "device": device, "hardware": hardware}
        given["layout"] = layout and (layout if layout.strip().lower() == "auto" else jobs.parse_layout(layout))  # type: ignore[assignment]
        options = parse_options(
            **given, **flags, **dict(zip(("allow", "keep"), lossy, strict=True)), spill_dir=spill_dir
        )
        target.check()
        if options.layout is not None:
            options.layout._mesh(dry_run)
        if dry_run and stats is not None:
            raise ValueError("--stats writes what was measured, and --dry-run runs nothing. Use --out plan.json.")
        # The script may change its folder.
        plans, stats = [path.absolute() for path in out or ()], stats and stats.absolute()
        for path in plans:
            writer_for(path)
        for path in filter(None, (*plans, stats)):
            _check_writable(path, target)
    except (ValueError, OSError, UnsupportedError) as error:
        common.fail(error)
    if dry_run:
        raise Handover(functools.partial(_rehearse, target, options, plans))
    raise Handover(functools.partial(_train, target, options, plans, stats))


def _check_writable(path: Path, script: scripts.UsersScript) -> None:
    """Now, and not after hours of training."""
    nearest = next(one for one in (path, *path.parents) if one.exists())
    if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
        raise ValueError(f"cannot write {path}: name a file in a folder that you can write to.")
    if path.suffix == ".py" or path.resolve() == Path(script.name).resolve():
        raise ValueError(
            f"{path} is a script, and would be overwritten. Name a file for the results, such as stats.json."
        )


def _say(text: object) -> None:
    print(f"partitioner: {text}", file=sys.stderr, flush=True)


def _train(script: scripts.UsersScript, options: Options, plans: Sequence[Path], stats: Path | None) -> None:
    installed, process = installation.install(options), os.getpid()
    try:
        script.run()
    except SystemExit:
        raise
    except BaseException as error:
        scripts.report(error)
        raise
    finally:
        if os.getpid() == process:  # and not a child that the script has forked
            _say(installed)
            if place_in_job()[0]:  # the first process of a job writes the files
                plans, stats = (), None
            try:
                if stats is not None:
                    figures = {"format": STATS_FORMAT} | dataclasses.asdict(installed.stats)
                    files.write(stats, f"{json.dumps(figures, indent=2)}\n".encode())
                for path in plans if installed.plan else ():
                    installed.plan.save(path)  # type: ignore[union-attr]
            except OSError as error:  # the script's own exit status stands
                _say(error.strerror)


def _rehearse(script: scripts.UsersScript, options: Options, plans: Sequence[Path]) -> None:
    if options.device is None and options.hardware is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the plan is for that card, and not for one that is here
    rehearsal = ScriptRehearsal(options)
    rehearsal.start()
    try:
        script.run()
    except StopScript:
        pass
    except SystemExit as end:
        if end.code:
            raise
    except BaseException as error:
        scripts.report(error)
        raise
    rehearsal.finish()
    if rehearsal.remark:
        _say(rehearsal.remark)
    if not isinstance(plan := rehearsal.outcome, Plan):
        _say(plan or "there is nothing to plan: no torch.nn.Module with parameters was called.")
        sys.exit(common.DOES_NOT_FIT if isinstance(plan, BudgetError) else common.BAD_INPUT)
    for path in plans:
        plan.save(path)
    print(plan)
