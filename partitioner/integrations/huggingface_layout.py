"""Fit Hugging Face's `Trainer`, which takes each process for a replica, to a layout."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import deque
from typing import Any

from partitioner.integrations import accelerate_layout
from partitioner.integrations.common import saving, setting
from partitioner.layouts import Layout
from partitioner.nn import TieredEmbeddingBag
from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.steps import Runner
from partitioner.trace.hooks.patches import wrap_method


def fit(trainer: Any, layout: Layout, runner: Runner) -> None:
    accelerator, sharing = trainer.accelerator, layout.tensor * layout.pipeline

    def writes() -> bool:
        return bool(trainer.args.should_save)

    def get_batch_samples(original: Any, *args: Any, **kwargs: Any) -> Any:
        """The trainer divides the tokens by how many processes share a batch, even where it has not added them up."""
        with setting(trainer, get_tp_size=lambda: sharing if trainer.args.average_tokens_across_devices else 1):
            return original(*args, **kwargs)

    def count_tokens(original: Any, *args: Any) -> Any:
        with accelerate_layout.gathering_once(accelerator, layout):
            return original(*args)

    def save_model(original: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for table in (module for module in trainer.model.modules() if isinstance(module, TieredEmbeddingBag)):
                stack.enter_context(table._gathered())
            return saving(runner, lambda: trainer.model.state_dict(keep_vars=True), writes)(original, *args, **kwargs)

    accelerate_layout.fit(accelerator, layout, runner)
    wrap_method(trainer, "save_model", save_model)
    wrap_method(
        trainer, "_save_optimizer_and_scheduler", saving(runner, lambda: trainer.optimizer.state_dict(), writes)
    )
    if sharing > 1:
        use_objects = trainer.args.eval_use_gather_object
        trainer.gather_function = functools.partial(accelerator.gather_for_metrics, use_gather_object=use_objects)
        trainer.get_tp_size = lambda: sharing
        wrap_method(trainer, "get_batch_samples", get_batch_samples)
        if hasattr(trainer, private.TRAINERS_TOKEN_COUNTER):
            wrap_method(trainer, private.TRAINERS_TOKEN_COUNTER, count_tokens)


def overlap_micro_batches(trainer: Any, runner: Runner) -> None:
    """The first `training_step` of an update runs them all as one call, and the others get their losses from it.

    A callback that looks between micro-batches would see that, so with one they run in turn.
    """
    batches: list[Any] = []
    losses: deque[tuple[Any, Any]] = deque()  # each with its batch

    def get_batch_samples(original: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        losses.clear()
        batches[:] = found[0]
        return found

    def run_all(step: Any, model: Any, *args: Any, **kwargs: Any) -> list[Any]:
        accelerator, before, results = trainer.accelerator, trainer.accelerator.sync_gradients, []
        try:
            for left, inputs in zip(range(len(batches), 0, -1), batches, strict=True):
                accelerator.sync_gradients = left == 1
                results.append(step(model, inputs, *args, **kwargs))
        finally:
            accelerator.sync_gradients = before
        return results

    def training_step(original: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if len(batches) > 1 and inputs is batches[0] and not _looks_between_micro_batches(trainer):
            results = runner.run(run_all, (original, model, *args), kwargs, keep_open=True)
            losses.extend(zip(batches, results, strict=True))
            batches.clear()
        if not losses:
            return original(model, inputs, *args, **kwargs)
        expected, loss = losses.popleft()
        if inputs is not expected:
            raise UnsupportedError(
                "the trainer's loop passes training_step another batch than get_batch_samples gave it, and a pipeline "
                "has run that one already. Change the batches in the collator, or in training_step."
            )
        return loss

    wrap_method(trainer, "get_batch_samples", get_batch_samples)
    wrap_method(trainer, "training_step", training_step)


def _looks_between_micro_batches(trainer: Any) -> bool:
    idle = sys.modules["transformers"].TrainerCallback.on_substep_end
    return any(getattr(type(one), "on_substep_end", None) is not idle for one in trainer.callback_handler.callbacks)
