"""What a script's own wrappers, such as DDP, have asked of the layout that does their work."""

from __future__ import annotations

import weakref

import torch

from partitioner.runtime.spec.errors import UnsupportedError


class Replicated:
    """The modules that a script has wrapped for several processes. Any other is each process's own.

    As under those wrappers, their batch norms take statistics over one process's part of the batch.
    """

    def __init__(self) -> None:
        self._modules: weakref.WeakKeyDictionary[torch.nn.Module, bool] = weakref.WeakKeyDictionary()
        self._sharing: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._averaged: set[int] = set()  # the parameters whose wrapper has averaged since they were last updated
        self._updated: dict[int, int] = {}  # each after so many backward passes

    def add(self, module: torch.nn.Module, shares_buffers: bool = True, always: bool = True) -> None:
        """Unless its gradients are `always` averaged, each pass says whether they are."""
        self._modules[module] = always
        self._sharing.update(module.modules() if shares_buffers else ())

    def shares_buffers(self, module: torch.nn.Module) -> bool:
        return module in self._sharing

    def parameters(self) -> list[torch.nn.Parameter]:
        return [param for module in self._modules for param in module.parameters()]

    def note_pass(self, module: torch.nn.Module, averaged: bool) -> None:
        (self._averaged.update if averaged else self._averaged.difference_update)(map(id, module.parameters()))

    def check_update(self, optimizer: torch.optim.Optimizer, passes: int) -> None:
        """A layout averages every gradient, so no process may train on its own. One optimizer may wrap another."""
        always = {id(param) for module, always in self._modules.items() if always for param in module.parameters()}
        trained = {id(p): p for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
        for key in (key for key in trained.keys() - always - self._averaged if self._updated.get(key) != passes):
            raise UnsupportedError(
                f"a weight of shape {list(trained[key].shape)} was updated with a gradient that the script does not "
                "average over its processes, and a layout does. Wrap its module, call it through the wrapper, and "
                "leave the last backward pass before an update outside no_sync."
            )
        self._averaged.difference_update(trained)
        self._updated |= dict.fromkeys(trained, passes)
