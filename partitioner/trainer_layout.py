"""Fit Hugging Face's `Trainer`, which takes each process for a replica, to a layout."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from partitioner.driver.owner import Owner
from partitioner.layouts import Layout
from partitioner.runtime import private


def fit(trainer: Any, layout: Layout, owner: Owner) -> None:
    accelerator, mesh = trainer.accelerator, layout._mesh()
    # One process answers for each part of the data.
    speakers = [ranks[0] for ranks in mesh.groups("pipeline", "tensor")]

    def prepare_model(original: Any, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        return original(model, device_placement, evaluation_mode=True)  # which leaves out DDP

    def prepare_data_loader(original: Any, *args: Any, **kwargs: Any) -> Any:
        with _setting(accelerator.state, num_processes=layout.data_ranks, process_index=layout.data_rank):
            return original(*args, **kwargs)

    def gather_once(gather: Any, data: Any) -> Any:
        return private.tree_map_tensors(
            lambda t: t.unflatten(0, (mesh.world, -1))[speakers].flatten(0, 1), gather(data)
        )

    def gather_for_metrics(original: Any, data: Any, **options: Any) -> Any:
        objects = options.get("use_gather_object") or not all(map(torch.is_tensor, private.tree_leaves(data)))
        with _setting(accelerator, gather=functools.partial(gather_once, accelerator.gather)):
            return original(
                [] if objects and mesh.rank not in speakers else data, **options | {"use_gather_object": objects}
            )

    def get_batch_samples(sharing: int, original: Any, *args: Any, **kwargs: Any) -> Any:
        """The trainer divides the tokens by how many processes share a batch, even where it has not added them up."""
        with _setting(trainer, get_tp_size=lambda: sharing if trainer.args.average_tokens_across_devices else 1):
            return original(*args, **kwargs)

    def saving(tensors: Callable[[], Any], original: Any, *args: Any, **kwargs: Any) -> Any:
        with owner.gathered(private.tree_tensors(tensors()), keep=trainer.args.should_save):
            return original(*args, **kwargs)

    _wrap(accelerator, "prepare_model", prepare_model)
    _wrap(trainer, "save_model", functools.partial(saving, lambda: trainer.model.state_dict(keep_vars=True)))
    _wrap(trainer, "_save_optimizer_and_scheduler", functools.partial(saving, lambda: trainer.optimizer.state_dict()))
    if len(speakers) < mesh.world:
        accelerator.dataloader_config.dispatch_batches = False  # that would give each process a batch of its own
        _wrap(accelerator, "prepare_data_loader", prepare_data_loader)
        _wrap(accelerator, "gather_for_metrics", gather_for_metrics)
        use_objects = trainer.args.eval_use_gather_object
        trainer.gather_function = functools.partial(accelerator.gather_for_metrics, use_gather_object=use_objects)
        sharing = mesh.world // len(speakers)
        trainer.get_tp_size = lambda: sharing
        _wrap(trainer, "get_batch_samples", functools.partial(get_batch_samples, sharing))


def _wrap(target: Any, name: str, gate: Callable[..., Any]) -> None:
    original = getattr(target, name)
    setattr(target, name, functools.wraps(original)(functools.partial(gate, original)))


@contextlib.contextmanager
def _setting(target: Any, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        vars(target).update(before)
