"""What the commands share: their flags, their progress line, and how they fail."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, NoReturn

import torch
import typer
from rich.console import Console
from rich.text import Text

from partitioner import files, profiles
from partitioner.options import LOSSY, parse_options
from partitioner.passes.cost.cards import HOSTS
from partitioner.passes.cost.hardware import Hardware
from partitioner.passes.schedule.residency import NEVER
from partitioner.runtime.constants import CONTEXT_BYTES
from partitioner.runtime.spec.errors import BudgetError, UnsupportedError
from partitioner.workloads.configs import MAX_SIZE, SHAPES
from partitioner.workloads.training import OPTIMIZERS

DOES_NOT_FIT, BAD_INPUT = 1, 2  # exit statuses

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help=f"A Hugging Face name, folder or config.json; file.py:function; or one of {', '.join(SHAPES)}.",
    ),
]
Card = Annotated[
    str | None,
    typer.Option(
        "--hardware", help='A name from `partitioner hardware`, "cpu", or a TOML file.', show_default="this machine"
    ),
]
Cards = Annotated[
    list[str] | None,
    typer.Option(
        "--hardware",
        help='Names from `partitioner hardware`, "cpu" or TOML files, with commas or repeated.',
        show_default="this machine",
    ),
]
HostKind = Annotated[
    str | None,
    typer.Option("--host", help=f"The CPU, RAM and disk of a {', '.join(HOSTS)}.", show_default="the profile's"),
]
Images = Annotated[
    int | None,
    typer.Option(min=0, max=MAX_SIZE, help="Images in a sample of a vision-language model.", show_default="1"),
]
Tf32 = Annotated[bool, typer.Option("--tf32", help="Let fp32 matmuls use TF32.")]
Seq = Annotated[
    int | None, typer.Option(min=1, max=MAX_SIZE, help="Tokens in a sample.", show_default="2048, or the model's limit")
]
Budget = Annotated[
    str | None, typer.Option(help='Such as "20GiB" or "80%".', show_default="the device, less a reserve")
]
DeviceName = Annotated[
    str | None, typer.Option(help='"cuda", "cuda:1", "cpu" or "virtual".', show_default="the GPU if there is one")
]
HostBudget = Annotated[
    str | None, typer.Option(help="The same for host RAM.", show_default="80% of what --host has, or no limit")
]
Clip = Annotated[
    float | None, typer.Option(min=0, help="The largest gradient norm; 0 for no clipping.", show_default="1")
]
Dtype = Annotated[
    str | None,
    typer.Option("--dtype", "--weight-dtype", help="Of the weights: fp32, bf16 or fp16.", show_default="fp32"),
]
Autocast = Annotated[
    str | None, typer.Option(help="bf16, fp16 or none.", show_default="16-bit on a GPU, over fp32 weights")
]
Optimizer = Annotated[str | None, typer.Option(help=f"{', '.join(OPTIMIZERS)}.", show_default="adamw")]
LoraRank = Annotated[
    int | None,
    typer.Option("--lora-rank", "--lora", min=0, max=MAX_SIZE, help="Train only LoRA adapters, of this rank."),
]
LoraTargets = Annotated[
    str | None, typer.Option(help="The layers that get them, such as q_proj,v_proj.", show_default="every linear layer")
]
Allow = Annotated[list[str] | None, typer.Option(help=f"Lossy options, with commas or repeated: {', '.join(LOSSY)}.")]
Fuse = Annotated[bool, typer.Option("--fuse", help="As with fuse=True.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]


def fail(message: object, status: int = BAD_INPUT) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(status)


@contextlib.contextmanager
def working(logged: bool = False) -> Iterator[Callable[[str], None]]:
    """Gives a way to show progress: on a terminal, and if it is `logged` also as lines where there is none.

    Standard output is left to the result, whatever a model's code prints.
    """
    console = Console(stderr=True)
    with (
        contextlib.redirect_stdout(sys.stderr),
        warnings.catch_warnings(record=True) as caught,
        console.status("") if console.is_terminal else contextlib.nullcontext() as status,
    ):
        try:
            yield lambda text: status.update(Text(text)) if status else typer.echo(text, err=True) if logged else None
        except BudgetError as error:
            fail(error, DOES_NOT_FIT)
        except (ValueError, OSError, UnsupportedError) as error:
            fail(error)
        except Exception as error:  # from the model's own code, so its traceback is what helps
            traceback.print_exc()
            hint = " Leave the model and its inputs where they are made: the command places them." * (
                "CUDA" in str(error)
            )
            fail(f"{type(error).__name__}: {error}.{hint}")
        finally:
            for message in dict.fromkeys(str(warning.message) for warning in caught):
                typer.echo(f"warning: {message}", err=True)


def local_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def card_names(given: Iterable[str], most: int) -> list[str | None]:
    """None stands for this machine. A file's name may have a comma in it."""
    split = (name.strip() for text in given for name in ([text] if os.path.isfile(text) else text.split(",")))
    names: list[str | None] = list(dict.fromkeys(filter(None, split)))
    if len(names) > most:
        raise ValueError(f"--hardware names {len(names)} cards, and takes at most {most}.")
    return names or [None]


def profile_of(name: str | None, host: str | None = None) -> Hardware:
    profile = profiles.of_device(local_device()) if name is None else profiles.find(name)
    if host is None:
        return profile
    if (kind := host.strip().lower()) not in HOSTS:
        raise ValueError(f"--host {host[:60]!r} is unknown. {files.choices(kind, HOSTS)}")
    if profile.kind != "gpu":
        raise ValueError("--host describes the machine around a GPU. Name the card, as in --hardware rtx4090.")
    return HOSTS[kind].holding(profile)


def lossy_options(given: list[str] | None) -> list[str]:
    return [option for text in given or () for option in text.replace(",", " ").split()]


def within(card: Hardware, options: dict[str, Any]) -> dict[str, Any]:
    """Without a budget that is more than the card has."""
    budget = parse_options(**options).budget.resolve(card.memory_bytes) or 0
    if budget <= usable_bytes(card):
        return options
    warnings.warn(f"--budget is more than the {card.name} has, so it gets its usual budget.", stacklevel=1)
    return {name: value for name, value in options.items() if name != "budget"}


def usable_bytes(card: Hardware) -> int:
    return card.memory_bytes - CONTEXT_BYTES if card.kind == "gpu" else NEVER


def compile_options(budget: str | None, host_budget: str | None, allow: list[str] | None, fuse: bool) -> dict[str, Any]:
    given = {"budget": budget, "host_budget": host_budget, "allow": lossy_options(allow), "fuse": fuse}
    options = {name: value for name, value in given.items() if value}
    parse_options(**options)
    return options
