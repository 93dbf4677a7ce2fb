"""What the commands share: their flags, their progress line, and how they fail."""

from __future__ import annotations

import contextlib
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NoReturn

import torch
import typer
from rich.console import Console
from rich.text import Text

from partitioner import profiles
from partitioner.options import LOSSY, parse_options
from partitioner.passes.cost.hardware import Hardware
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
    str | None, typer.Option(help="The same for host RAM.", show_default="no limit for a built-in profile")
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
    typer.Option("--lora-rank", "--lora", min=0, max=MAX_SIZE, help="Train only LoRA adapters, on every linear layer."),
]
Allow = Annotated[list[str] | None, typer.Option(help=f"Lossy options, with commas or repeated: {', '.join(LOSSY)}.")]
Fuse = Annotated[bool, typer.Option("--fuse", help="As with fuse=True.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]


def fail(message: object, status: int = BAD_INPUT) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(status)


@contextlib.contextmanager
def working() -> Iterator[Callable[[str], None]]:
    """Gives a way to show progress. Standard output is left to the result, whatever a model's code prints."""
    console = Console(stderr=True)
    with (
        contextlib.redirect_stdout(sys.stderr),
        warnings.catch_warnings(record=True) as caught,
        console.status("") if console.is_terminal else contextlib.nullcontext() as status,
    ):
        try:
            yield lambda text: status.update(Text(text)) if status else None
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


def profile_of(name: str | None) -> Hardware:
    return profiles.of_device(local_device()) if name is None else profiles.find(name)


def lossy_options(given: list[str] | None) -> list[str]:
    return [option for text in given or () for option in text.replace(",", " ").split()]


def compile_options(budget: str | None, host_budget: str | None, allow: list[str] | None, fuse: bool) -> dict[str, Any]:
    given = {"budget": budget, "host_budget": host_budget, "allow": lossy_options(allow), "fuse": fuse}
    options = {name: value for name, value in given.items() if value}
    parse_options(**options)
    return options
