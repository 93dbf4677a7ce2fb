"""Run Hugging Face's `Trainer`, and those built on it, inside a budget."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from partitioner.driver.weights.savers import loading_within_budget
from partitioner.integrations import huggingface_layout
from partitioner.integrations.common import check_device, compile_method
from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.steps import Runner, compile_model
from partitioner.trace.hooks.patches import wrap_method


def attach(trainer: Any, runner: Runner) -> None:
    for name, enabled in (("DeepSpeed", trainer.is_deepspeed_enabled), ("FSDP", trainer.is_fsdp_enabled)):
        if enabled:
            raise UnsupportedError(
                f"the trainer uses {name}, which decides for itself where tensors live. Turn it off."
            )
    args, layout = trainer.args, runner.options.layout
    fix = "Set CUDA_VISIBLE_DEVICES to one GPU, or start the script with torchrun and pass layout=."
    check_device(runner, args.device, max(1 if layout else args.world_size, args.n_gpu), fix)
    if layout is not None and layout._mesh().world > 1:
        if args.world_size == 1:
            raise UnsupportedError('the trainer has not joined the job. On CPUs, pass it ddp_backend="gloo".')
        huggingface_layout.fit(trainer, layout, runner.find_device(()))
    # Besides the model, a trainer may hold a reference, reward or teacher model.
    for model in {id(item): item for item in vars(trainer).values() if isinstance(item, torch.nn.Module)}.values():
        if next(model.parameters(), None) is not None:
            compile_model(model, runner)
    compile_method(trainer, "training_step", runner, keep_open=True)  # clipping and the update follow it
    compile_method(trainer, "prediction_step", runner)
    _stream_loading(trainer, runner)
    make_model = trainer.call_model_init

    def call_model_init(*args: Any, **kwargs: Any) -> Any:
        model = make_model(*args, **kwargs)
        compile_model(model, runner)
        return model

    trainer.call_model_init = call_model_init


def _stream_loading(trainer: Any, runner: Runner) -> None:
    def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        folder = next(iter((*args, *kwargs.values())), None) or trainer.state.best_model_checkpoint
        pickles = (path for path in (Path(folder).glob("*") if folder else ()) if path.suffix in (".pt", ".bin"))
        with loading_within_budget(runner.find_device(()).device, sum(path.stat().st_size for path in pickles)):
            return original(*args, **kwargs)

    for name in private.TRAINERS_LOADERS:
        wrap_method(trainer, name, load)
