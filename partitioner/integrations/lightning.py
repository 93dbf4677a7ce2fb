"""Run Lightning's `Trainer` inside a budget."""

from __future__ import annotations

import functools
import importlib
import os
from pathlib import Path
from typing import Any

import torch

from partitioner import files
from partitioner.driver.weights.savers import loading_within_budget
from partitioner.integrations.common import check_device, compile_method
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.steps import Runner, compile_model
from partitioner.trace.hooks.patches import wrap_method


def attach(trainer: Any, runner: Runner, lightning: Any) -> None:
    strategy = trainer.strategy
    if runner.options.spreads:
        raise UnsupportedError("a layout does not work with Lightning's Trainer. Use Hugging Face's, or your own loop.")
    if not isinstance(strategy, lightning.strategies.SingleDeviceStrategy):
        raise UnsupportedError(
            f"the trainer uses {type(strategy).__name__}, and partitioner plans for one device. Pass devices=1."
        )
    check_device(runner, strategy.root_device, 1, "")
    move = strategy.model_to_device

    def model_to_device() -> None:
        compile_model(strategy.lightning_module, runner)
        move()  # nothing is left to move, but the module learns its device

    strategy.model_to_device = model_to_device
    _stream_checkpoints(strategy, runner, lightning)
    # With automatic optimization the optimizer's step holds the rest, as its closure.
    compile_method(strategy, "training_step", runner, keep_open=True)
    for name in ("validation_step", "test_step", "predict_step"):
        compile_method(strategy, name, runner)


def _stream_checkpoints(strategy: Any, runner: Runner, lightning: Any) -> None:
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
    device.streams.drain()
    device.trim()


def _fsspec() -> Any:
    return importlib.import_module("fsspec.core")
