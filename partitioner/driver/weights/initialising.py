"""Run a model's own initialisers on tensors that stay on disk."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from partitioner.driver import probes
from partitioner.driver.weights.constructing import little_room
from partitioner.driver.weights.filling import Filler
from partitioner.driver.weights.lost_values import check_nothing_is_lost, reset
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.trace.tensors.tensor import Managed


def _takes(function: Any, *args: Any) -> bool:
    try:
        inspect.signature(function).bind(*args)
    except (TypeError, ValueError):
        return False
    return True


def initialise(model: torch.nn.Module, filler: Filler, wanted: Mapping[str, torch.Tensor], check: bool = False) -> None:
    """Give values to the `wanted` tensors. Modules that have a parameter with values already are left alone.

    With `check`, a model is refused unless those are sure to be the values that its constructor would have given.
    """
    ids = {id(tensor) for tensor in wanted.values()}

    def tensors(module: torch.nn.Module) -> list[torch.Tensor]:
        return [*module.parameters(), *module.buffers()]

    def is_blank(module: torch.nn.Module) -> bool:
        return all(param.is_meta or hasattr(param, probes.MARK) for param in module.parameters())

    blank = {m for m in model.modules() if is_blank(m) and ids & set(map(id, tensors(m)))}
    if check:
        check_nothing_is_lost(model, [module for module in model.modules() if module in blank])
    touched = {id(tensor): tensor for module in blank for tensor in tensors(module) if tensor.is_meta}
    names = {id(tensor): name for name, tensor in wanted.items()}
    for key, tensor in touched.items():
        filler.put(tensor, filler.blank(tensor), names.get(key, ""))
    before = {key: tensor._cell.version for key, tensor in touched.items() if isinstance(tensor, Managed)}

    def run() -> None:
        with torch.no_grad():
            reset(model, blank, set())
            _refine(model, blank, None)

    filler.owner.calls.run_aside(little_room(filler.owner), run)
    for tensor in tensors(model):
        unwritten = isinstance(tensor, Managed) and tensor._cell.version is before.get(id(tensor)) and tensor.numel()
        if id(tensor) in ids and (unwritten or tensor.is_meta):
            raise UnsupportedError(
                f"{names[id(tensor)]} has no values, and no initialiser gave it any. Set it in a reset_parameters "
                "method of its module, pass weights=, or give place the model's constructor."
            )


def _refine(module: Any, blank: set[torch.nn.Module], each: Callable[[torch.nn.Module], object] | None) -> None:
    """A model's scheme for all its modules: `init_weights()`, or `_init_weights(module)` as Hugging Face has."""
    per_module = getattr(module, "_init_weights", None)
    whole = per_module if hasattr(module, "from_pretrained") else getattr(module, "init_weights", per_module)
    if module in blank and whole is not None and _takes(whole):
        whole()
        return
    each = per_module if per_module is not None and _takes(per_module, module) else each
    for child in module.children():
        _refine(child, blank, each)
    if module in blank and each is not None:
        each(module)
