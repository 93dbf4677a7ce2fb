"""Fit Hugging Face's `Trainer`, which takes each process for a replica, to a layout."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from partitioner.driver.owner import Owner
from partitioner.layouts import Layout
from partitioner.nn import TieredEmbeddingBag
from partitioner.runtime import private
from partitioner.trace.hooks.patches import wrap_method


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
        with owner.real_values.gathered(private.tree_tensors(tensors()), keep=trainer.args.should_save):
            return original(*args, **kwargs)

    def save_model(original: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for table in (module for module in trainer.model.modules() if isinstance(module, TieredEmbeddingBag)):
                stack.enter_context(table._gathered())
            return saving(lambda: trainer.model.state_dict(keep_vars=True), original, *args, **kwargs)

    wrap_method(accelerator, "prepare_model", prepare_model)
    wrap_method(trainer, "save_model", save_model)
    wrap_method(
        trainer, "_save_optimizer_and_scheduler", functools.partial(saving, lambda: trainer.optimizer.state_dict())
    )
    if len(speakers) < mesh.world:
        accelerator.dataloader_config.dispatch_batches = False  # that would give each process a batch of its own
        wrap_method(accelerator, "prepare_data_loader", prepare_data_loader)
        wrap_method(accelerator, "gather_for_metrics", gather_for_metrics)
        use_objects = trainer.args.eval_use_gather_object
        trainer.gather_function = functools.partial(accelerator.gather_for_metrics, use_gather_object=use_objects)
        sharing = mesh.world // len(speakers)
        trainer.get_tp_size = lambda: sharing
        wrap_method(trainer, "get_batch_samples", functools.partial(get_batch_samples, sharing))


@contextlib.contextmanager
def _setting(target: Any, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        vars(target).update(before)
