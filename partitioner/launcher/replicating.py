"""Take over from `DistributedDataParallel`. The wrapper stays as the script knows it, and a layout does its work."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from partitioner.layouts import Layout
from partitioner.replicated import Replicated
from partitioner.runtime import private
from partitioner.runtime.distributed.joining import place_in_job
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.steps import Runner
from partitioner.trace.hooks.foreign import TAKEN_OVER
from partitioner.trace.hooks.patches import given

# Takes a module, the layout that its wrapper means, and its device. It gives None if the module is not for us.
Replicate = Callable[[torch.nn.Module, Layout, torch.device], Runner | None]
_WHAT = "wrapping a model"


def start_alike(runner: Runner, tensors: Iterable[torch.Tensor], shards: int = 1) -> None:
    """Where the processes' values differ, the first few each give one part of the rows."""
    if (layout := runner.options.job_layout) is None:
        return
    with private.unrecorded():
        network = runner.open()[0].player.network_of(layout)
    for tensor in (tensor.detach() for tensor in tensors):
        own, rank = tensor.to("cpu", copy=True).contiguous(), network.mesh.rank
        if not network.agree("all", zlib.crc32(own.reshape(-1).view(torch.uint8).numpy().data), _WHAT):
            parts = [part.clone() for part in torch.atleast_1d(own).chunk(shards)[rank : rank + 1]]
            whole = torch.cat([part for some in network.everyone("all", parts, _WHAT) for part in some])
            tensor.copy_(whole.view(tensor.shape))


def refuse(wrapper: str, what: str) -> None:
    raise UnsupportedError(f"{wrapper} is used with {what}, which a layout cannot stand in for. Leave that out.")


def initialise(replicate: Replicate, original: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> None:
    named = given(original, (ddp, *args), kwargs)
    module = named.get("module")
    first = next(module.parameters(), None) if isinstance(module, torch.nn.Module) else None
    world = dist.get_world_size() if dist.is_initialized() else 0
    if (
        module is None
        or first is None
        or not world
        or not (runner := replicate(module, Layout(data=world), first.device))
    ):
        return original(ddp, *args, **kwargs)  # type: ignore[no-any-return]
    group = named["device_mesh"].get_group() if named.get("device_mesh") else named.get("process_group")
    if dist.get_world_size(group) != world:
        refuse("DDP", "a group of only some of the processes")
    if named.get("mixed_precision") or private.ignored_by_ddp(module):
        refuse("DDP", "its own mixed precision, or with tensors that it is to ignore")
    broadcasts = named.get("broadcast_buffers") in (None, True)
    shares = broadcasts if named.get("forward_sync_buffers") is None else named["forward_sync_buffers"]
    torch.nn.Module.__init__(ddp)
    ddp.module = module
    ids = [first.device.index] if named.get("device_ids") else None
    facts = {"device": first.device, "device_type": first.device.type, "device_ids": ids, "dim": 0}
    facts |= {"process_group": group or dist.group.WORLD, "output_device": ids and ids[0]}
    facts |= {
        name: bool(named.get(name)) for name in ("find_unused_parameters", "static_graph", "gradient_as_bucket_view")
    }
    facts |= dict.fromkeys(("broadcast_buffers", "forward_sync_buffers"), shares)
    vars(ddp).update(facts, require_backward_grad_sync=True, **{TAKEN_OVER: runner.options.replicated})
    assert runner.options.replicated is not None
    runner.options.replicated.add(module, shares_buffers=shares, always=False)
    if named.get("init_sync", True):
        start_alike(runner, [*module.parameters(), *(module.buffers() if broadcasts or shares else ())])


def _forward(ddp: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled():
        replicated: Replicated = vars(ddp)[TAKEN_OVER]
        replicated.note_pass(ddp.module, averaged=ddp.require_backward_grad_sync)
    if ddp.device_ids:
        args, kwargs = private.tree_map_tensors(lambda tensor: tensor.to(ddp.device), (args, kwargs))
    return ddp.module(*args, **kwargs)


def _state(ddp: Any) -> dict[str, Any]:
    """A copy only passes its calls on."""
    return torch.nn.Module.__getstate__(ddp) | {TAKEN_OVER: None, "process_group": None}  # type: ignore[no-any-return]


def _pass_on(ddp: Any, *args: Any, **kwargs: Any) -> Any:
    return _forward(ddp, *args, **kwargs) if vars(ddp)[TAKEN_OVER] else ddp.module(*args, **kwargs)


def _gate(ours: Callable[..., Any]) -> Callable[..., Any]:
    return lambda original, ddp, /, *args, **kwargs: (ours if TAKEN_OVER in vars(ddp) else original)(
        ddp, *args, **kwargs
    )


def _set_state(original: Any, ddp: Any, state: dict[str, Any]) -> None:
    (torch.nn.Module.__setstate__ if TAKEN_OVER in state else original)(ddp, state)


DDP_GATES = {
    "forward": _gate(_pass_on),
    "__getstate__": _gate(_state),
    "__setstate__": _set_state,
    "register_comm_hook": _gate(lambda *_, **__: refuse("DDP", "a hook for its communication")),
    "join": _gate(lambda *_, **__: refuse("DDP", "join, for processes with different numbers of batches")),
    "join_hook": _gate(lambda *_, **__: refuse("DDP", "Join, for processes with different numbers of batches")),
    private.DDP_STATIC_GRAPH: _gate(lambda ddp: None),
}


def divide_samples(
    layout: Layout | None, original: Any, sampler: DistributedSampler[Any], /, *args: Any, **kwargs: Any
) -> None:
    """One that would give each process a part of its own gives the processes of one model the same."""
    named, (rank, world) = given(original, (sampler, *args), kwargs), place_in_job()
    by_process = named.get("num_replicas", world) == world and named.get("rank", rank) == rank
    if layout is None or layout.data_ranks == world or not by_process or "" in named:
        return original(sampler, *args, **kwargs)  # type: ignore[no-any-return]
    del named["self"]
    original(sampler, **named | {"num_replicas": layout.data_ranks, "rank": layout.data_rank})
