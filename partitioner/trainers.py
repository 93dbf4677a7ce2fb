"""Hugging Face's and Lightning's trainers. Neither library is imported unless the user has done so."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from partitioner import trainer_files, trainer_layout
from partitioner.options import Options
from partitioner.runtime.errors import UnsupportedError
from partitioner.steps import Runner, compile_model, disabled


def attach(trainer: Any, options: Options) -> None:
    packages = {
        base.__module__.rpartition(".trainer")[0] for base in type(trainer).__mro__ if base.__name__ == "Trainer"
    }
    lightning = next((name for name in packages if name.startswith(("lightning", "pytorch_lightning"))), None)
    if "transformers" not in packages and lightning is None:
        raise TypeError(
            f"attach takes a Hugging Face or Lightning Trainer, not a {type(trainer).__name__}. "
            "For a loop of your own, use partitioner.compile."
        )
    runner = Runner(options)
    runner.show_on(trainer)
    if disabled():
        return
    if lightning is None:
        _attach_hugging_face(trainer, runner)
    else:
        _attach_lightning(trainer, runner, importlib.import_module(lightning.removesuffix(".trainer")))


def _compile_method(target: Any, name: str, runner: Runner, keep_open: bool = False) -> None:
    method = getattr(target, name)

    @functools.wraps(method)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return runner.run(method, args, kwargs, keep_open)

    setattr(target, name, compiled)


def _check_device(runner: Runner, device: torch.device, processes: int, fix: str) -> None:
    if processes > 1:
        raise UnsupportedError(f"the trainer is set up for {processes} devices, and the step for one. {fix}")
    if runner.options.device is None and device.type != "cuda":
        raise UnsupportedError(f'the trainer runs on {device}. Use a GPU, or pass device="virtual" to try a budget.')
    reported = runner.find_device(torch.empty(0, device=device)).device.reported
    if reported.type != device.type or (reported.index or 0) != (device.index or 0):
        raise UnsupportedError(f"the trainer runs on {device}, and device={runner.options.device!r} means {reported}.")


def _attach_hugging_face(trainer: Any, runner: Runner) -> None:
    for name, enabled in (("DeepSpeed", trainer.is_deepspeed_enabled), ("FSDP", trainer.is_fsdp_enabled)):
        if enabled:
            raise UnsupportedError(
                f"the trainer uses {name}, which decides for itself where tensors live. Turn it off."
            )
    args, layout = trainer.args, runner.options.layout
    fix = "Set CUDA_VISIBLE_DEVICES to one GPU, or start the script with torchrun and pass layout=."
    _check_device(runner, args.device, max(1 if layout else args.world_size, args.n_gpu), fix)
    if layout is not None and layout._mesh().world > 1:
        if args.world_size == 1:
            raise UnsupportedError('the trainer has not joined the job. On CPUs, pass it ddp_backend="gloo".')
        trainer_layout.fit(trainer, layout, runner.find_device(()))
    # Besides the model, a trainer may hold a reference, reward or teacher model.
    for model in {id(item): item for item in vars(trainer).values() if isinstance(item, torch.nn.Module)}.values():
        if next(model.parameters(), None) is not None:
            compile_model(model, runner)
    _compile_method(trainer, "training_step", runner, keep_open=True)  # clipping and the update follow it
    _compile_method(trainer, "prediction_step", runner)
    trainer_files.fit_hugging_face(trainer, runner)
    make_model = trainer.call_model_init

    def call_model_init(*args: Any, **kwargs: Any) -> Any:
        model = make_model(*args, **kwargs)
        compile_model(model, runner)
        return model

    trainer.call_model_init = call_model_init


def _attach_lightning(trainer: Any, runner: Runner, lightning: Any) -> None:
    strategy = trainer.strategy
    if runner.options.spreads:
        raise UnsupportedError("a layout does not work with Lightning's Trainer. Use Hugging Face's, or your own loop.")
    if not isinstance(strategy, lightning.strategies.SingleDeviceStrategy):
        raise UnsupportedError(
            f"the trainer uses {type(strategy).__name__}, and partitioner plans for one device. Pass devices=1."
        )
    _check_device(runner, strategy.root_device, 1, "")
    move = strategy.model_to_device

    def model_to_device() -> None:
        compile_model(strategy.lightning_module, runner)
        move()  # nothing is left to move, but the module learns its device

    strategy.model_to_device = model_to_device
    trainer_files.fit_lightning(strategy, runner, lightning)
    # With automatic optimization the optimizer's step holds the rest, as its closure.
    _compile_method(strategy, "training_step", runner, keep_open=True)
    for name in ("validation_step", "test_step", "predict_step"):
        _compile_method(strategy, name, runner)
