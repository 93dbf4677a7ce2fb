"""Run Lightning's `Trainer` inside a budget."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from partitioner import files
from partitioner.driver.weights.savers import loading_within_budget
from partitioner.integrations import lightning_layout, rehearsing
from partitioner.integrations.common import Figures, check_device, compile_method
from partitioner.plan import Plan
from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.steps import Runner, compile_model
from partitioner.trace.hooks.foreign import TAKEN_OVER
from partitioner.trace.hooks.patches import wrap_method

PACKAGES = "lightning.pytorch", "pytorch_lightning"


def _package(trainer: Any) -> Any:
    return next(
        sys.modules[name] for name in PACKAGES if isinstance(trainer, getattr(sys.modules.get(name), "Trainer", ()))
    )


def device_of(trainer: Any) -> Any:
    return trainer.strategy.root_device


def processes_of(trainer: Any) -> Any:
    return trainer.num_devices * trainer.num_nodes


def check(trainer: Any, runner: Runner) -> None:
    strategy, lightning = trainer.strategy, _package(trainer)
    if (layout := runner.options.job_layout) is not None:
        plain = type(strategy) is lightning.strategies.DDPStrategy and not getattr(strategy, private.LIGHTNINGS_HOOK)
        if layout._mesh().world != processes_of(trainer) or not (plain or TAKEN_OVER in vars(strategy)):
            raise UnsupportedError(
                f'{layout} needs a trainer with strategy="ddp", no hook for its communication, and a device for each '
                "of the job's processes."
            )
    elif not isinstance(strategy, lightning.strategies.SingleDeviceStrategy):
        raise UnsupportedError(
            f"the trainer uses {type(strategy).__name__}, and the step is for one device. Pass devices=1, or start "
            "the script with torchrun and pass layout=."
        )
    check_device(runner, strategy.root_device, 1, "")


def place(trainer: Any, runner: Runner) -> None:
    """It is given its model later."""


def wrap(trainer: Any, runner: Runner) -> None:
    strategy, lightning = trainer.strategy, _package(trainer)
    move = strategy.model_to_device

    def model_to_device() -> None:
        compile_model(strategy.lightning_module, runner)
        move()  # nothing is left to move, but the module learns its device

    strategy.model_to_device = model_to_device
    _stream_checkpoints(strategy, runner, lightning)
    if (layout := runner.options.job_layout) is not None:
        lightning_layout.fit(trainer, layout, runner)
    # With automatic optimization the optimizer's step holds the rest, as its closure.
    compile_method(strategy, "training_step", runner, keep_open=True)
    for name in ("validation_step", "test_step", "predict_step"):
        compile_method(strategy, name, runner)
    trainer.callbacks.append(lightning.callbacks.LambdaCallback(on_train_batch_end=_Logger(Figures(runner))))


class _Logger:
    """Gives the trainer's loggers our figures, as often as it gives them its own."""

    def __init__(self, figures: Figures) -> None:
        self._figures, self._logged = figures, 0

    def __call__(self, trainer: Any, *_: Any) -> None:
        step, every = trainer.global_step, trainer.log_every_n_steps
        if every and step != self._logged and step % every == 0:
            self._logged, figures = step, self._figures.since_the_last()
            for logger in trainer.loggers:
                logger.log_metrics(figures, step=step - 1)


def dry_run(trainer: Any, runner: Runner, model: Any, train_dataloader: Any, val_dataloader: Any = None) -> Plan:
    """Plan the longest batch of training and of validation, and look for room to save. Returns the first plan."""
    if not model.automatic_optimization:
        raise UnsupportedError(
            "a module that steps its own optimizers needs a running trainer. Use `partitioner run --dry-run` instead."
        )
    compile_model(model, runner)
    precision, device, saved_bytes = trainer.precision_plugin, trainer.strategy.root_device, [0]
    with rehearsing.left_as_it_was(*model.modules()):
        model.trainer, model.log, model.log_dict = trainer, _ignore, _ignore
        configured = private.tree_leaves(model.configure_optimizers())
        optimizers = [item for item in configured if isinstance(item, torch.optim.Optimizer)]

        def forward(method: Any, batch: Any) -> Any:
            takes_index = len(inspect.signature(method).parameters) > 1
            with precision.forward_context():
                return method(model.transfer_batch_to_device(batch, device, 0), *[0] * takes_index)

        def train() -> None:
            for _ in range(min(trainer.accumulate_grad_batches, 2)):
                output = forward(model.training_step, batch)
                (output["loss"] if isinstance(output, Mapping) else output).backward()
            if trainer.gradient_clip_val:
                torch.nn.utils.clip_grad_norm_(model.parameters(), trainer.gradient_clip_val)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            state = private.tree_tensors([list(optimizer.state.values()) for optimizer in optimizers])
            saved_bytes[0] = sum(tensor.nbytes for tensor in (*model.parameters(), *state))

        batch, notes = rehearsing.longest_batch(train_dataloader)
        plan = runner.dry_run(train)
        if val_dataloader is not None:
            model.eval()
            with torch.no_grad():
                runner.dry_run(forward, model.validation_step, rehearsing.longest_batch(val_dataloader)[0])
    if (saver := trainer.checkpoint_callback) is not None:
        rehearsing.check_room_to_save(Path(saver.dirpath or trainer.default_root_dir), saved_bytes[0])
    return Plan(plan.parts, plan.setting._replace(notes=(*plan.setting.notes, *notes)))


def _ignore(*_: Any, **__: Any) -> None:
    pass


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
