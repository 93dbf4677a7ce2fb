"""Keep a trainer's saving, resuming and tearing down inside the budget for RAM."""

from __future__ import annotations

import functools
import importlib
import os
from pathlib import Path
from typing import Any

import torch

from partitioner import files
from partitioner.driver.savers import loading_within_budget
from partitioner.runtime import private
from partitioner.steps import Runner
from partitioner.trace.patches import wrap_method


def fit_hugging_face(trainer: Any, runner: Runner) -> None:
    def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        folder = next(iter((*args, *kwargs.values())), None) or trainer.state.best_model_checkpoint
        pickles = (path for path in (Path(folder).glob("*") if folder else ()) if path.suffix in (".pt", ".bin"))
        with loading_within_budget(runner.find_device(()).device, sum(path.stat().st_size for path in pickles)):
            return original(*args, **kwargs)

    for name in private.TRAINERS_LOADERS:
        wrap_method(trainer, name, load)


def fit_lightning(strategy: Any, runner: Runner, lightning: Any) -> None:
    """Its own saver builds the whole file in RAM. One that the user has written is left as it is."""
    io = strategy.checkpoint_io
    inner = getattr(io, "checkpoint_io", io)  # `AsyncCheckpointIO` wraps another
    usual = lightning.plugins.io.TorchCheckpointIO

    def save(original: Any, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            return original(checkpoint, path, storage_options)  # type: ignore[no-any-return]
        system, name = _fsspec().url_to_fs(os.fspath(path))
        if "file" in system.protocol:
            with files.replacing(Path(name), durable=True) as draft, files.unmasked(), draft.open("wb") as stream:
                return torch.save(checkpoint, stream)
        system.makedirs(os.path.dirname(name), exist_ok=True)
        with system.transaction, files.unmasked(), system.open(name, "wb") as stream:
            return torch.save(checkpoint, stream)

    def load(original: Any, path: Any, **options: Any) -> Any:
        system, name = _fsspec().url_to_fs(os.fspath(path))
        with loading_within_budget(runner.find_device(()).device, (system.exists(name) and system.size(name)) or 0):
            return original(path, **{"map_location": None} | options)

    if isinstance(inner, usual) and type(inner).save_checkpoint is usual.save_checkpoint:
        wrap_method(inner, "save_checkpoint", save)
    if isinstance(inner, usual) and type(inner).load_checkpoint is usual.load_checkpoint:
        wrap_method(inner, "load_checkpoint", load)
    wrap_method(strategy, "teardown", functools.partial(_tear_down, runner))


def _tear_down(runner: Runner, original: Any) -> None:
    """It moves the model and the optimizers' state to the CPU, as copies of ours that `stats` is to count."""
    owner, account = runner.open()
    device = owner.device
    held = device.pool.held_bytes + device.disk.ram_bytes
    original()
    if device.host_room:
        copied = sum(storage.nbytes() for storage in device.copies)
        account.stats.host_peak_bytes = max(account.stats.host_peak_bytes, held + copied)
    device.drain()
    device.trim()


def _fsspec() -> Any:
    return importlib.import_module("fsspec.core")
