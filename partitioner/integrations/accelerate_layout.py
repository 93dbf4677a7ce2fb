"""Fit an `Accelerator`, which takes each process for a replica, to a layout. Hugging Face's `Trainer` has one too."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from partitioner.integrations.common import setting
from partitioner.layouts import Layout
from partitioner.runtime import private
from partitioner.steps import Runner
from partitioner.trace.hooks.patches import wrap_method

_FITTED: weakref.WeakSet[Any] = weakref.WeakSet()


def speakers(layout: Layout) -> list[int]:
    """One process answers for each part of the data."""
    return [ranks[0] for ranks in layout._mesh().groups("pipeline", "tensor")]


@contextlib.contextmanager
def gathering_once(accelerator: Any, layout: Layout) -> Iterator[None]:
    gather, world, ranks = accelerator.gather, layout._mesh().world, speakers(layout)

    def of_speakers(tensor: torch.Tensor) -> Any:
        return tensor.unflatten(0, (world, -1))[ranks].flatten(0, 1)

    with setting(accelerator, gather=lambda data: private.tree_map_tensors(of_speakers, gather(data))):
        yield


def fit(accelerator: Any, layout: Layout, runner: Runner) -> None:
    """Once, though the launcher meets a trainer's both with that trainer and by itself."""
    if accelerator in _FITTED:
        return
    _FITTED.add(accelerator)
    mesh = layout._mesh()

    def prepare_model(original: Any, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if runner.options.replicated is not None and not evaluation_mode:
            runner.options.replicated.add(model)
        return original(model, device_placement, evaluation_mode=True)  # which leaves out DDP

    def by_parts(original: Any, *args: Any, **kwargs: Any) -> Any:
        place = {"num_processes": layout.data_ranks, "process_index": layout.data_rank}
        with setting(accelerator.state, **place), setting(sys.modules["accelerate"].PartialState(), **place):
            return original(*args, **kwargs)

    def prepare_data_loader(original: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        seeding = getattr(loader, "worker_init_fn", None)
        if isinstance(seeding, functools.partial) and "rank" in seeding.keywords:  # the trainer's, by process
            loader.worker_init_fn = functools.partial(seeding, rank=layout.data_rank)
        return by_parts(original, loader, *args, **kwargs)

    def prepare_scheduler(original: Any, scheduler: Any) -> Any:
        """It takes as many steps at a time as there are parts of the data."""
        prepared = original(scheduler)
        if prepared is not scheduler:
            wrap_method(prepared, "step", by_parts)
        return prepared

    def gather_for_metrics(original: Any, data: Any, **options: Any) -> Any:
        objects = options.get("use_gather_object") or not all(map(torch.is_tensor, private.tree_leaves(data)))
        silent = objects and mesh.rank not in speakers(layout)
        with gathering_once(accelerator, layout):
            return original([] if silent else data, **options | {"use_gather_object": objects})

    wrap_method(accelerator, "prepare_model", prepare_model)
    if layout.data_ranks < mesh.world:
        accelerator.dataloader_config.dispatch_batches = False  # that would give each process a batch of its own
        for gate in (prepare_data_loader, prepare_scheduler, gather_for_metrics):
            wrap_method(accelerator, gate.__name__, gate)
