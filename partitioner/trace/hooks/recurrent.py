"""cuDNN keeps an RNN's weights in one flat buffer. We run RNNs without it, so each weight can move on its own."""

from __future__ import annotations

from collections.abc import Callable

import torch

from partitioner.runtime import private
from partitioner.trace.tensors.tensor import Managed


def flatten_parameters(original: Callable[[torch.nn.RNNBase], None], module: torch.nn.RNNBase) -> None:
    """Stands in for the method, which only rearranges memory. `Module.to` and many a `forward` call it."""
    if not (private.recording() or any(isinstance(param, Managed) for param in module.parameters())):
        original(module)


def unflatten(module: torch.nn.Module) -> None:
    """Give each weight memory of its own, if nothing else views their buffer."""
    if not isinstance(module, torch.nn.RNNBase):
        return
    with private.unrecorded():
        weights = list(module.parameters(recurse=False))
        if len(weights) < 2 or any(private.dispatches(type(w)) or private.holders(w) for w in weights):
            return
        flat = len({id(storage) for storage in list(map(private.storage, weights))}) == 1
        for weight in weights if flat and private.aliases(weights[0]) == len(weights) - 1 else ():
            private.set_data(weight, weight.clone())
