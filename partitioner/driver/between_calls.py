"""What happens to our tensors outside any compiled call: backward, optimizer steps, saving and loading.

These are the gates of the lasting rows in `patch_table.py`. Each leaves other tensors alone.
"""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from partitioner.driver.devices import OWNERS, any_in_call
from partitioner.driver.owner import Owner
from partitioner.driver.probes import with_probes
from partitioner.driver.weights.savers import loading_into
from partitioner.runtime import private
from partitioner.trace.hooks.modes import Gates
from partitioner.trace.hooks.patches import around
from partitioner.trace.replay import crossing, joins
from partitioner.trace.replay.redo import check_not_spent
from partitioner.trace.replicas import nodes_behind
from partitioner.trace.tensors.attachments import Attachments
from partitioner.trace.tensors.entries import source_of
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import Managed, Wrapper, dress, is_delayed, managed_class

# Mirrors that another process may hold. Nothing says when it lets go.
_SENT: weakref.WeakKeyDictionary[Cell, torch.Tensor] = weakref.WeakKeyDictionary()


def backward(original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
    """A backward pass that leads into a compiled forward pass is compiled too."""
    owners = [owner for owner in list(OWNERS.values()) if owner.recorder.ownership.attached]
    engine = functools.partial(_marking_gradients, functools.partial(_across_joins, original))
    for owner in owners:
        engine = functools.partial(_through_results, owner.recorder.ownership.attached, engine)
    run = functools.partial(engine, roots, *args, **kwargs)
    for owner in () if any_in_call() else owners:
        if any(map(owner.recorder.ownership.attached.is_marked, nodes_behind(roots))):
            return owner.calls.resume(run, keep_open=True)
    return run()


def _through_results(
    attached: Attachments, original: Any, roots: Any, grads: Any, retain: bool, create_graph: bool, inputs: Any = (),
    *flags: bool, **options: bool,
) -> Any:  # fmt: skip
    def run(wanted: Any) -> Any:
        return original(roots, grads, retain, create_graph, wanted, *flags, **options)

    return attached.backward(run, inputs, options["accumulate_grad"])


def _across_joins(original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
    if not joins.ALIVE:
        check_not_spent(roots, args[3] if len(args) > 3 else kwargs.get("inputs", ()))
        return original(roots, *args, **kwargs)
    gates = Gates.table.gates
    replay = gates.replay if gates is not None and gates.on_this_thread() else None
    return crossing.backward(original, replay, roots, *args, **kwargs)


def clear_casts(original: Any) -> None:
    """At the end of the outermost `autocast` block."""
    for owner in list(OWNERS.values()):
        if owner.deferred.casts.thread == threading.get_ident():
            owner.deferred.casts.clear()
    original()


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
            yield from (_owner_of(part) for part in private.flattened(param) if isinstance(part, Managed))


def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not any_in_call() and next(_owners(optimizer), None):
        private.wrap_optimizer_steps(type(optimizer), _compiled_step)


def _compiled_step(body: Any) -> Any:
    if getattr(body, "compiled_by_partitioner", False):
        return body
    gated = around(body, _step)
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

    return owner.calls.resume(step, keep_open=False)


def save_optimizer(original: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
    Gates.table.install_lasting()  # a saver is about to be called
    return original(optimizer, *args, **kwargs)


def load_optimizer(original: Any, optimizer: torch.optim.Optimizer, state_dict: Any, **kwargs: Any) -> Any:
    """Loading moves all state to the parameters' device. Recorded, that leaves it in host memory."""
    args = (with_probes(optimizer, state_dict),)
    owner = next(_owners(optimizer), None)
    if owner is None:
        return original(optimizer, *args, **kwargs)
    if owner.device.reported.type == "cpu":
        result = original(optimizer, *args, **kwargs)
        with loading_into(owner):
            owner.take_over_state(optimizer)
        return result

    def load() -> Any:
        owner.recorder.call.optimizers[id(optimizer)] = optimizer
        return original(optimizer, *args, **kwargs)

    with loading_into(owner):
        return load() if any_in_call() else owner.calls.resume(load, keep_open=False)


def save_to_state_dict(original: Any, module: torch.nn.Module, destination: Any, prefix: str, keep_vars: bool) -> None:
    Gates.table.install_lasting()  # a saver is about to be called
    before = len(destination)
    original(module, destination, prefix, keep_vars)
    if any(map(is_delayed, module.parameters(recurse=False))):
        for owner in list(OWNERS.values()):
            owner.drain()
    if not keep_vars:
        _as_entries(destination, len(destination) - before)


def state_dict(original: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A quantized layer adds tensors of its own."""
    result = original(module, *args, **kwargs)
    if not args and kwargs.get("destination") is None and not kwargs.get("keep_vars"):
        _as_entries(result, len(result))
    return result


def _as_entries(destination: Any, last: int) -> None:
    if not OWNERS or (any_in_call() and private.recording()):
        return
    for name in list(itertools.islice(reversed(destination), last)):
        tensor = destination[name]
        if isinstance(tensor, Managed) and tensor._cell.lasting:
            destination[name] = _owner_of(tensor).state_entry(tensor)


def _owner_of(tensor: Wrapper) -> Owner:
    keeper = source_of(tensor)._cell.keeper
    assert isinstance(keeper, Owner)
    return keeper


def set_data(original: Any, tensor: torch.Tensor, source: Any) -> None:
    ours = [one for one in (tensor, source) if isinstance(one, Wrapper)]
    if not ours or not isinstance(source, torch.Tensor) or tensor.is_meta or source.is_meta:
        original(tensor, source)
    else:
        _owner_of(ours[0]).rebind(tensor, source)


def set_view(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """`set_` with an offset and strides would take the source's storage, past the dispatcher."""
    given = dict(zip(("source", "storage_offset", "size", "stride"), args, strict=False)) | kwargs
    source = given.get("source")
    if not isinstance(source, Wrapper) or "size" not in given:
        return original(tensor, *args, **kwargs)
    if not source.is_contiguous():
        raise RuntimeError("passed in tensor to be used as storage must be contiguous")
    stride = given.get("stride") or torch.empty(given["size"], device="meta").stride()
    return original(tensor, source.as_strided(given["size"], stride, source.storage_offset() + given["storage_offset"]))


def new_parameter(original: Any, kind: type, data: Any = None, requires_grad: bool = True) -> Any:
    """PyTorch would give a subclass of `nn.Parameter` the class of its data."""
    parameter = original(kind, data, requires_grad)
    if isinstance(parameter, Managed) and kind is not torch.nn.Parameter:
        parameter.__class__ = managed_class(kind)
    return parameter


def make_subclass(original: Any, kind: type, data: torch.Tensor, require_grad: bool = False, **options: Any) -> Any:
    """How a quantized weight's class makes a new one of its kind, as it does whenever its model is moved."""
    if not isinstance(data, Managed):
        return original(kind, data, require_grad, **options)
    tensor = data.detach().requires_grad_(require_grad)
    tensor.__class__ = managed_class(kind)
    if issubclass(kind, torch.nn.Parameter) and not issubclass(type(tensor), torch.nn.Parameter):
        private.mark_parameter(tensor)
    return tensor


def convert_module(original: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """What `half` or `to` makes of our tensors is ours again at once, so a whole model is never outside the budget."""
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)] if OWNERS else []
    ours = [
        (name, _owner_of(t), t._cell.version.value.label, t._cell.home) for name, t in own if isinstance(t, Managed)
    ]
    del own
    result = original(module, *args, **kwargs)
    for name, owner, label, home in () if any_in_call() else ours:
        tensor = getattr(module, name)
        if owner.take_over(tensor, label):
            tensor._cell.home = home
    return result


def reduce_for_process(tensor: Wrapper) -> Any:
    """`torch.multiprocessing` shares what it sends. The other process gets a CPU tensor that follows this one."""
    with private.unrecorded():
        mirror = tensor._mirror()
        _SENT[source_of(tensor)._cell] = mirror
        tensor._viewed_by(mirror)
        return reduce_tensor(dress(mirror, tensor, dict))


def before_fork() -> None:
    """A child has no worker threads, so an update that is still running would never end there."""
    for owner in OWNERS.values():
        concurrent.futures.wait([owner.device.streams.workers.last])
