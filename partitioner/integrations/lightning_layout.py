"""Fit Lightning's `Trainer`, whose strategy takes each process for a replica, to a layout."""

from __future__ import annotations

import sys
from typing import Any

from partitioner.integrations.common import saving, setting
from partitioner.layouts import Layout
from partitioner.runtime import private
from partitioner.steps import Runner
from partitioner.trace.hooks.foreign import TAKEN_OVER
from partitioner.trace.hooks.patches import wrap_method


def fit(trainer: Any, layout: Layout, runner: Runner) -> None:
    strategy, kind = trainer.strategy, type(trainer.strategy)

    def setup(original: Any, *args: Any) -> None:
        """The layout gives every process the first one's weights, when they are first used."""
        if runner.options.replicated is not None:
            runner.options.replicated.add(strategy.lightning_module)
        with setting(sys.modules[kind.__module__], **{private.LIGHTNINGS_BROADCAST: lambda model: None}):
            original(*args)

    def states() -> Any:
        return [optimizer.state_dict() for optimizer in strategy.optimizers]

    parts = {"num_replicas": layout.data_ranks, "rank": layout.data_rank}
    methods = {"distributed_sampler_kwargs": property(lambda _: dict(parts)), "configure_ddp": lambda _: None}
    strategy.__class__ = type(kind.__name__, (kind,), methods)
    vars(strategy)[TAKEN_OVER] = True
    wrap_method(strategy, "setup", setup)
    wrap_method(trainer, "save_checkpoint", saving(runner, states, lambda: trainer.is_global_zero))
