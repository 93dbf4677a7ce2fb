"""Fit Hugging Face's `Trainer`, which takes each process for a replica, to a layout."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from partitioner.integrations import accelerate_layout
from partitioner.integrations.common import saving, setting
from partitioner.layouts import Layout
from partitioner.nn import TieredEmbeddingBag
from partitioner.runtime import private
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
