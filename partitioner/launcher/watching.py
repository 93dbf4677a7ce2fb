"""Hear of the models and trainers that a program uses, by replacing the methods that they all go through."""

from __future__ import annotations

import abc
import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import wrapt

from partitioner.integrations import lightning
from partitioner.launcher import replicating, sharding
from partitioner.layouts import Layout
from partitioner.runtime import private
from partitioner.steps import Runner
from partitioner.trace.hooks.patches import around, wrap_method

# Where each kind of trainer begins its work.
_TRAINERS = {
    "transformers.trainer": ("Trainer", "train evaluate predict"),
    "accelerate.accelerator": ("Accelerator", "prepare prepare_model"),
    **{package: ("Trainer", "fit validate test predict") for package in lightning.PACKAGES},
}


class Lookout(abc.ABC):
    """Is told what the program does. One at a time is `active`, and only in the process that started it."""

    active: ClassVar[Lookout | None] = None

    def start(self) -> None:
        _patch_libraries()
        Lookout.active, self._undo = self, contextlib.ExitStack()
        for name, gate in (("__call__", _call), ("to", _to), ("cuda", _cuda)):
            self._undo.callback(setattr, torch.nn.Module, name, original := getattr(torch.nn.Module, name))
            setattr(torch.nn.Module, name, around(original, gate))

    def replicate(self, module: torch.nn.Module, meant: Layout, device: torch.device) -> Runner | None:
        """The script wraps a module for several processes. With a runner, that runner's layout does the work."""
        return None

    @property
    def layout(self) -> Layout | None:
        return None

    def stop(self) -> None:
        if Lookout.active is self:
            Lookout.active = None
            self._undo.close()

    @abc.abstractmethod
    def before_call(self, module: torch.nn.Module) -> None: ...

    @abc.abstractmethod
    def before_move(self, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        """With the arguments of `Module.to`."""

    @abc.abstractmethod
    def before_trainer(self, trainer: Any, method: str) -> None: ...

    @abc.abstractmethod
    def load_pretrained(self, load: Callable[..., Any], options: dict[str, Any]) -> Any:
        """The result of Transformers' `from_pretrained`, which `load` calls with the options that it is given."""


def _call(original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if Lookout.active is not None:
        Lookout.active.before_call(module)
    return original(module, *args, **kwargs)


def _to(original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if Lookout.active is not None:
        Lookout.active.before_move(module, *args, **kwargs)
    return original(module, *args, **kwargs)


def _cuda(original: Any, module: torch.nn.Module, /, device: Any = None) -> Any:
    if Lookout.active is not None:
        Lookout.active.before_move(module, "cuda" if device is None else device)
    return original(module, device)


def _trainer_method(name: str, original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if Lookout.active is not None:
        Lookout.active.before_trainer(trainer, name)
    return original(trainer, *args, **kwargs)


def _from_pretrained(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    load = functools.partial(original, *args)
    return load(**kwargs) if Lookout.active is None else Lookout.active.load_pretrained(load, kwargs)


def _patch_trainer(name: str, methods: str, module: Any) -> None:
    kind = getattr(module, name)
    for method in methods.split():
        setattr(kind, method, around(getattr(kind, method), functools.partial(_trainer_method, method)))


def _replicate(module: torch.nn.Module, meant: Layout, device: torch.device) -> Runner | None:
    return Lookout.active.replicate(module, meant, device) if Lookout.active else None


def _sampler(original: Any, /, *args: Any, **kwargs: Any) -> None:
    replicating.divide_samples(Lookout.active.layout if Lookout.active else None, original, *args, **kwargs)


def _patch_wrappers() -> None:
    gates = replicating.DDP_GATES | {"__init__": functools.partial(replicating.initialise, _replicate)}
    for name, gate in gates.items():
        wrap_method(torch.nn.parallel.DistributedDataParallel, name, gate)
    wrap_method(torch.utils.data.DistributedSampler, "__init__", _sampler)


def _patch_sharding(package: Any) -> None:
    wrap_method(package, "fully_shard", functools.partial(sharding.fully_shard, _replicate, package))
    wrap_method(package, "register_fsdp_forward_method", sharding.register_method)


def _patch_loader(module: Any) -> None:
    kind = module.PreTrainedModel
    kind.from_pretrained = classmethod(around(kind.from_pretrained.__func__, _from_pretrained))


def _leave_child_alone() -> None:
    """A `DataLoader`'s worker may call a model too."""
    Lookout.active = None


@functools.cache
def _patch_libraries() -> None:
    """Each when the program imports it, and for good: with no watcher they behave as before."""
    private.hidden_from_dynamo(_call)
    for module, (name, methods) in _TRAINERS.items():
        wrapt.register_post_import_hook(functools.partial(_patch_trainer, name, methods), module)
    wrapt.register_post_import_hook(_patch_loader, "transformers.modeling_utils")
    _patch_wrappers()
    wrapt.register_post_import_hook(_patch_sharding, "torch.distributed.fsdp")
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_leave_child_alone)
