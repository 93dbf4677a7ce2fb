"""Find which library a trainer is from, and hand it to that library's module."""

from __future__ import annotations

import importlib
from typing import Any

from partitioner.integrations import huggingface, lightning
from partitioner.options import Options
from partitioner.steps import Runner, disabled


def attach(trainer: Any, options: Options) -> None:
    packages = {
        base.__module__.rpartition(".trainer")[0] for base in type(trainer).__mro__ if base.__name__ == "Trainer"
    }
    package = next((name for name in packages if name.startswith(("lightning", "pytorch_lightning"))), None)
    if "transformers" not in packages and package is None:
        raise TypeError(
            f"attach takes a Hugging Face or Lightning Trainer, not a {type(trainer).__name__}. "
            "For a loop of your own, use partitioner.compile."
        )
    runner = Runner(options)
    runner.show_on(trainer)
    if disabled():
        return
    if package is None:
        huggingface.attach(trainer, runner)
    else:
        lightning.attach(trainer, runner, importlib.import_module(package.removesuffix(".trainer")))
