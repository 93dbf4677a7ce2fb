"""Run Hugging Face's `Trainer`, and those built on it, inside a budget."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from partitioner.driver.job.choosing import best_mesh, costs_in_this_job
from partitioner.integrations import huggingface_layout, rehearsing
from partitioner.integrations.common import Figures, check_device, compile_method, loading
from partitioner.layouts import Automatic, layout_of
from partitioner.passes.parallel.estimate import Surveys
from partitioner.plan import Plan
from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.steps import Runner, compile_model
from partitioner.trace.hooks.patches import wrap_method


def device_of(trainer: Any) -> Any:
    return trainer.args.device


def processes_of(trainer: Any) -> Any:
    return trainer.args.world_size


def check(trainer: Any, runner: Runner) -> None:
    for name, enabled in (("DeepSpeed", trainer.is_deepspeed_enabled), ("FSDP", trainer.is_fsdp_enabled)):
        if enabled:
            raise UnsupportedError(
                f"the trainer uses {name}, which decides for itself where tensors live. Turn it off."
            )
    args, layout = trainer.args, runner.options.layout
    fix = "Set CUDA_VISIBLE_DEVICES to one GPU, or start the script with torchrun and pass layout=."
    check_device(runner, args.device, max(1 if layout else args.world_size, args.n_gpu), fix)
    if layout is not None and layout._mesh().world > 1 and args.world_size == 1:
        raise UnsupportedError('the trainer has not joined the job. On CPUs, pass it ddp_backend="gloo".')


def place(trainer: Any, runner: Runner) -> None:
    """Besides the model, a trainer may hold a reference, reward or teacher model."""
    for model in {id(item): item for item in vars(trainer).values() if isinstance(item, torch.nn.Module)}.values():
        if next(model.parameters(), None) is not None:
            compile_model(model, runner)


def wrap(trainer: Any, runner: Runner) -> None:
    if isinstance(runner.options.job_layout, Automatic) and _has_the_usual_loader(trainer):
        _choose_layout(trainer, runner)
    if (layout := runner.options.job_layout) is not None:
        huggingface_layout.fit(trainer, layout, runner)
    wrap_method(trainer, "log", functools.partial(_log, Figures(runner)))
    compile_method(trainer, "training_step", runner, keep_open=True)  # clipping and the update follow it
    compile_method(trainer, "prediction_step", runner)
    if layout is not None and layout.pipeline > 1:
        huggingface_layout.overlap_micro_batches(trainer, runner)
    _stream_loading(trainer, runner)
    make_model = trainer.call_model_init

    def call_model_init(*args: Any, **kwargs: Any) -> Any:
        model = make_model(*args, **kwargs)
        compile_model(model, runner)
        return model

    trainer.call_model_init = call_model_init


def _has_the_usual_loader(trainer: Any) -> bool:
    """Another may count on the number of processes, as GRPO's does."""
    usual = sys.modules["transformers"].Trainer
    own = any(
        getattr(type(trainer), name, None) is not getattr(usual, name, None) for name in private.TRAINERS_SAMPLERS
    )
    return hasattr(trainer.train_dataset, "__len__") and not own


def _choose_layout(trainer: Any, runner: Runner) -> None:
    """Processes that share a model accumulate as many times more, so each update has the same samples."""
    layout, args = runner.options.layout, trainer.args
    assert layout is not None
    world, owner = layout.data_ranks, runner.open()[0]
    with (
        rehearsing.left_as_it_was(trainer, *trainer.model.modules()),
        runner.recorded(_longest_step(trainer, 1)[0], (), {}) as (dry, _),
    ):
        graph, hardware, room = dry.outline()
    own = best_mesh(Surveys(graph, costs_in_this_job(hardware), room), world, world * args.gradient_accumulation_steps)
    chosen = layout_of(owner.player.network_of(layout).everyone("all", own, "choosing the layout")[0])
    args.gradient_accumulation_steps *= world // chosen.data_ranks
    runner.start_again(replace(runner.options, layout=chosen))


def _longest_step(trainer: Any, most: int) -> tuple[Callable[[], None], list[str], list[int]]:
    """An update with at `most` so many micro-batches, notes for its plan, and a place for a checkpoint's bytes."""
    args, model, accelerator = trainer.args, trainer.model, trainer.accelerator
    batch, notes = rehearsing.longest_batch(trainer.get_train_dataloader(), args.train_batch_size)
    trainer.create_optimizer()
    optimizer, saved_bytes = trainer.optimizer, [0]
    batches = [batch] * min(args.gradient_accumulation_steps, most)
    trainer.current_gradient_accumulation_steps = args.gradient_accumulation_steps
    count = trainer.get_batch_samples(iter(batches), len(batches), args.device)[1]

    def train() -> None:
        for inputs in batches:
            with accelerator.autocast():
                trainer.training_step(model, dict(inputs), count)
        if args.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
        optimizer.step()
        model.zero_grad()
        trained = [param for param in model.parameters() if param.requires_grad]
        state = [] if args.save_only_model else private.tree_tensors(list(optimizer.state.values()))
        saved = trained if hasattr(model, "peft_config") else model.parameters()
        saved_bytes[0] = sum(tensor.nbytes for tensor in (*saved, *state))

    return train, notes, saved_bytes


def _log(figures: Figures, original: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    return original(logs | figures.since_the_last() if "loss" in logs else logs, *args, **kwargs)


def dry_run(trainer: Any, runner: Runner) -> Plan:
    """Plan the longest batch of training and of evaluation, and look for room to save. Returns the first plan."""
    args, model, accelerator = trainer.args, trainer.model, trainer.accelerator
    with rehearsing.left_as_it_was(trainer, *model.modules()):
        # The second micro-batch finds gradients there already, and so stands for all later ones.
        train, notes, saved_bytes = _longest_step(trainer, 2)
        plan = runner.dry_run(train)
        for name in _evaluations(trainer):
            inputs, _ = rehearsing.longest_batch(trainer.get_eval_dataloader(name), args.eval_batch_size)
            model.eval()
            with accelerator.autocast():
                runner.dry_run(trainer.prediction_step, model, inputs, trainer.compute_metrics is None)
    if args.save_strategy != "no":
        rehearsing.check_room_to_save(Path(args.output_dir), saved_bytes[0])
    return Plan(plan.parts, plan.setting._replace(notes=(*plan.setting.notes, *notes)))


def _evaluations(trainer: Any) -> list[str | None]:
    data = trainer.eval_dataset
    return [] if data is None else list(data) if isinstance(data, dict) else [None]


def _stream_loading(trainer: Any, runner: Runner) -> None:
    def load(original: Any, *args: Any, **kwargs: Any) -> Any:
        folder = next(iter((*args, *kwargs.values())), None) or trainer.state.best_model_checkpoint
        with loading(runner, folder):
            return original(*args, **kwargs)

    for name in private.TRAINERS_LOADERS:
        wrap_method(trainer, name, load)
