"""Give a Transformers model on `meta` the values of a twin, which Transformers itself has built or loaded."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch

from partitioner.driver.weights.constructing import construct
from partitioner.driver.weights.filling import Filler, by_key
from partitioner.driver.weights.lost_values import on_meta, refuse
from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.trace.tensors.tensor import Managed, wrap


def is_one(model: object) -> bool:
    return "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel)


def outermost(model: torch.nn.Module) -> Iterator[Any]:
    if is_one(model):
        yield model
    else:
        for child in model.children():
            yield from outermost(child)


def _twin(model: Any, dtype: torch.dtype | None, device: torch.device) -> Any:
    with device:
        return private.model_from_config(type(model), copy.deepcopy(model.config), dtype or model.dtype)


def cast(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """`model.to(dtype)`, but for what Transformers keeps in a dtype of its own, such as rotary frequencies."""
    kept: list[tuple[torch.nn.Module, str, torch.Tensor]] = []
    for part in outermost(model):
        buffers = part.named_buffers(remove_duplicate=False)
        others = {key: buffer for key, buffer in buffers if buffer.is_floating_point() and buffer.dtype != dtype}
        try:
            twin = by_key(_twin(part, dtype, torch.device("meta"))) if others else {}
        except TypeError:  # its constructor wants more than a config
            continue
        for key, buffer in others.items():
            if key in twin and twin[key].dtype == buffer.dtype:
                path, _, name = key.rpartition(".")
                kept.append((part.get_submodule(path), name, buffer))
    model.to(dtype)
    for module, name, buffer in kept:
        setattr(module, name, buffer)


def initialise(model: Any, filler: Filler, dtype: torch.dtype | None) -> None:
    """With what `from_config` gives. A part that the user has replaced stays on `meta`."""
    try:
        _check_unedited(model, _twin(model, None, torch.device("meta")))
        twin = construct(lambda: _twin(model, dtype, filler.owner.device.reported), filler.owner)
    except TypeError as error:
        raise UnsupportedError(
            f"a {type(model).__name__} cannot be built again from its config ({error}). Let place run the constructor, "
            "as in partitioner.place(lambda: Model(...), device)."
        ) from error
    changed = {key.rpartition(".")[0] for key in differences(model, twin)}
    take_values(model, twin, filler, frozenset(key for key in by_key(model) if key.rpartition(".")[0] in changed))


def _check_unedited(model: Any, fresh: Any) -> None:
    theirs = by_key(fresh)
    for key, param in model.named_parameters():
        if param.is_meta and key in theirs and private.version(param) > private.version(theirs[key]):
            refuse(f"{key} was changed after the model was built")


def differences(model: Any, twin: Any) -> list[str]:
    """The keys that the twin has no values for."""
    theirs, first = by_key(twin), dict[torch.Tensor, torch.Tensor]()
    found = []
    for key, tensor in by_key(model).items():
        values = theirs.get(key)
        if values is None:
            found += [key] * tensor.is_meta
        elif values.shape != tensor.shape or (first.setdefault(tensor, values) is not values and not _tied(model, key)):
            found.append(key)
    return found


def _tied(model: Any, key: str) -> bool:
    """By Transformers, which unties what a checkpoint stores apart."""
    ties = model.all_tied_weights_keys
    return key in ties or key in ties.values()


def take_values(model: Any, twin: Any, filler: Filler, left_out: frozenset[str] | None = None) -> None:
    """With `left_out`, the other tensors that have values keep them too."""
    ours, theirs = by_key(model), by_key(twin)
    spared = set() if left_out is None else {id(t) for key, t in ours.items() if key in left_out or not t.is_meta}
    given: dict[tuple[int, int], torch.Tensor] = {}  # by the ids of our tensor and the twin's
    filled_ones, taken = set[int](), set[int]()
    for key, tensor in ours.items():
        values, (path, _, name) = theirs.get(key), key.rpartition(".")
        if values is None or id(tensor) in spared:
            continue
        if (id(tensor), id(values)) not in given:
            if isinstance(values, Managed) and id(values) not in taken and values._cell.loan is None:
                filled = wrap(values._cell, values._layout)
            else:
                filled = filler.copy(values, values._values() if isinstance(values, Managed) else values)
            untied = id(tensor) in filled_ones
            own = (
                torch.nn.Parameter(torch.empty(values.shape, device="meta"), tensor.requires_grad) if untied else tensor
            )
            filler.put(own, filled, f"{type(model).__name__}.{key}")
            given[id(tensor), id(values)] = own
            filled_ones.add(id(tensor))
            taken.add(id(values))
        if given[id(tensor), id(values)] is not tensor:
            setattr(model.get_submodule(path), name, given[id(tensor), id(values)])
    others = dict(twin.named_modules())
    for path, part in model.named_modules():
        for name in on_meta(part) if path in others else ():
            values = getattr(others[path], name, None)
            if not any(tensor.is_meta for tensor in private.tree_tensors(values)) and values is not None:
                setattr(part, name, values)
        if left_out is None and path in others and type(part).set_extra_state is not torch.nn.Module.set_extra_state:
            part.set_extra_state(others[path].get_extra_state())
        if is_one(part) and is_one(others.get(path)):
            part.config.dtype = others[path].config.dtype
            ties = others[path].all_tied_weights_keys
            part.all_tied_weights_keys = {key: to for key, to in part.all_tied_weights_keys.items() if key in ties}
