"""Find which library a trainer is from, and hand it to that library's module.

Each of those has `device_of`, `processes_of`, `check`, `place` and `wrap`, and perhaps `dry_run`.
"""

from __future__ import annotations

import functools
import sys
import weakref
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch

from partitioner.integrations import accelerate, huggingface, lightning
from partitioner.layouts import Automatic
from partitioner.options import Options
from partitioner.plan import Plan
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.steps import Runner, disabled

_LIBRARIES = {
    ("transformers.trainer", "Trainer"): huggingface,
    ("accelerate.accelerator", "Accelerator"): accelerate,
    **{(package, "Trainer"): lightning for package in lightning.PACKAGES},
}
_RUNNERS: weakref.WeakKeyDictionary[Any, Runner] = weakref.WeakKeyDictionary()


def is_attached(trainer: Any) -> bool:
    return trainer in _RUNNERS


def attach(trainer: Any, options: Options | Runner) -> None:
    """A trainer that is attached already keeps its wrappers, and they take the new options."""
    library = _library(trainer)
    new = options if isinstance(options, Runner) else Runner(options)
    if isinstance(new.options.layout, Automatic):  # a trainer gives each process data of its own
        kept = _RUNNERS[trainer].options.layout if is_attached(trainer) else None
        new.start_again(replace(new.options, layout=kept or Automatic(by_inputs=False)))
    if disabled():
        if not is_attached(trainer):
            _RUNNERS.setdefault(trainer, new).show_on(trainer)
        return
    library.check(trainer, new)
    if (runner := _RUNNERS.get(trainer)) is None:
        library.place(trainer, new)
        library.wrap(trainer, new)
        shown = {"dry_run": functools.partial(library.dry_run, trainer, new)} if hasattr(library, "dry_run") else {}
        _RUNNERS.setdefault(trainer, new).show_on(trainer, trainer=True, **shown)
        return
    if new.options.layout != runner.options.layout:
        raise UnsupportedError("this trainer was attached with another layout. Make a new trainer for the new one.")
    runner.start_again(new.options)
    library.check(trainer, runner)
    library.place(trainer, runner)


def device_of(trainer: Any) -> torch.device:
    device: torch.device = _library(trainer).device_of(trainer)
    return device


def processes_of(trainer: Any) -> int:
    return int(_library(trainer).processes_of(trainer))


def dry_run(trainer: Any, runner: Runner) -> Plan:
    plan: Plan = _library(trainer).dry_run(trainer, runner)
    return plan


def _library(trainer: Any) -> ModuleType:
    for (module, name), library in _LIBRARIES.items():
        if isinstance(trainer, getattr(sys.modules.get(module), name, ())):
            return library
    raise TypeError(
        f"attach takes a Hugging Face or Lightning Trainer, or an Accelerator, not a {type(trainer).__name__}. "
        "For a loop of your own, use partitioner.compile."
    )
