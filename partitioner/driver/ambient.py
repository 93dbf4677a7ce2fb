"""What happens to our tensors outside any compiled call: backward, optimizer steps, saving and loading.

These hooks are installed once, when the first device is opened. Each leaves other tensors alone.
"""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from partitioner.driver.owner import OWNERS, Owner, any_in_call
from partitioner.runtime import private
from partitioner.trace import patches, recurrent
from partitioner.trace.replicas import nodes_behind
from partitioner.trace.tensor import Managed, is_delayed


@functools.cache
def install() -> None:
    _patch(*private.backward_entry(), _backward)
    _patch(*private.state_dict_entry(), _save_to_state_dict)
    _patch(torch.optim.Optimizer, "load_state_dict", _load_optimizer)
    _patch(torch.nn.RNNBase, "flatten_parameters", recurrent.flatten_parameters)
    register_optimizer_step_pre_hook(_before_step)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork)


def _around(original: Any, gate: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def gated(*args: Any, **kwargs: Any) -> Any:
        return gate(original, *args, **kwargs)

    return gated


def _patch(owner: Any, name: str, gate: Callable[..., Any]) -> None:
    setattr(owner, name, _around(patches.original(owner, name), gate))


def _backward(original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
    """A backward pass that leads into a compiled forward pass is compiled too."""
    run = functools.partial(_marking_gradients, original, roots, *args, **kwargs)
    if not any_in_call():
        for owner in list(OWNERS.values()):
            attached = {id(node) for node in owner.recorder.ownership.attached}
            if attached and any(id(node) in attached for node in nodes_behind(roots)):
                return owner.resume(run, keep_open=True)
    return run()


def _marking_gradients(original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(original, roots, *args, **kwargs)
    for owner in list(OWNERS.values()):
        if owner.recorder.replicas is not None and owner.caller == threading.get_ident():
            _, _, create_graph, inputs, *_ = args
            if kwargs["accumulate_grad"]:
                return owner.recorder.replicas.backward(run, roots, create_graph)
            return run() if create_graph else owner.recorder.replicas.gradients_of(inputs, run())
    return run()


def _owners(optimizer: torch.optim.Optimizer) -> Iterator[Owner]:
    for group in optimizer.param_groups:
        for param in group["params"]:
            if type(param) is Managed:
                keeper = param._cell.keeper
                assert isinstance(keeper, Owner)
                yield keeper


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not any_in_call() and next(_owners(optimizer), None):
        private.wrap_optimizer_steps(type(optimizer), _compiled_step)


def _compiled_step(body: Any) -> Any:
    if getattr(body, "compiled_by_partitioner", False):
        return body
    gated = _around(body, _step)
    gated.compiled_by_partitioner = True
    return gated


def _step(original: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
    owner = None if any_in_call() else next(_owners(optimizer), None)
    if owner is None:
        return original(optimizer, *args, **kwargs)
    recorder = owner.recorder

    def step() -> Any:
        with private.no_function_modes():
            recorder.enter_optimizer(optimizer)
        result = original(optimizer, *args, **kwargs)
        recorder.leave_optimizer(optimizer)
        return result

    return owner.resume(step, keep_open=False)


def _load_optimizer(original: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
    """Loading moves all state to the parameters' device. Recorded, that leaves it in host memory."""
    owner = next(_owners(optimizer), None)
    if owner is None or owner.device.reported.type == "cpu":
        return original(optimizer, *args, **kwargs)

    def load() -> Any:
        owner.recorder.optimizers[id(optimizer)] = optimizer
        return original(optimizer, *args, **kwargs)

    return owner.resume(load, keep_open=False)


def _save_to_state_dict(original: Any, module: torch.nn.Module, destination: Any, prefix: str, keep_vars: bool) -> None:
    before = len(destination)
    original(module, destination, prefix, keep_vars)
    if any(map(is_delayed, module.parameters(recurse=False))):
        for owner in list(OWNERS.values()):
            owner.drain()
    if keep_vars or not OWNERS or (any_in_call() and private.recording()):
        return
    for name in list(itertools.islice(reversed(destination), len(destination) - before)):
        tensor = destination[name]
        if type(tensor) is Managed:
            destination[name] = tensor._cell.keeper.mirror(tensor)


def _before_fork() -> None:
    """A child has no worker threads, so an update that is still running would never end there."""
    for owner in OWNERS.values():
        concurrent.futures.wait([owner.device.workers.last])
