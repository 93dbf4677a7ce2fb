"""Take over from FSDP2's `fully_shard`. The weights stay whole to the script's eye, and a layout divides them."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from partitioner.launcher.replicating import Replicate, refuse, start_alike
from partitioner.layouts import Layout
from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.trace.hooks.foreign import TAKEN_OVER

# These would change the gradients. The other settings say only when things are sent, which is for the plan to choose.
_REFUSED = ("set_gradient_divide_factor", "set_reduce_scatter_divide_factor", "set_all_reduce_hook")


def fully_shard(replicate: Replicate, fsdp: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`fsdp` is the package that it comes from."""
    first, mesh = args[0] if args else kwargs.get("module"), kwargs.get("mesh")
    modules: list[Any] = first if isinstance(first, list) else [first]
    if not all(isinstance(module, torch.nn.Module) for module in modules) or not dist.is_initialized():
        return original(*args, **kwargs)
    sizes = (1, *(mesh.shape if mesh else [dist.get_world_size()]))[-2:]
    device = torch.device(mesh.device_type if mesh else "cuda" if torch.cuda.is_available() else "cpu")
    for module in modules:
        if any(param.is_meta for param in module.parameters()):
            raise UnsupportedError(
                "fully_shard is given a model on meta, whose random values a layout would not draw as FSDP does. "
                "Build the model with its values, which need not fit the device."
            )
        if (runner := replicate(module, Layout(data=sizes[0], shard=sizes[1]), device)) is None:
            return original(*args, **kwargs)
        if sizes[0] * sizes[1] != dist.get_world_size():
            refuse("FSDP", "a mesh of only some of the processes")
        for name in ("ignored_params", "dp_mesh_dims", "shard_placement_fn"):
            if kwargs.get(name):
                refuse("FSDP", name)
        assert runner.options.replicated is not None
        parts = list(_not_yet_taken(module))
        start_alike(runner, dict.fromkeys(p for part in parts for p in part.parameters(recurse=False)), sizes[1])
        runner.options.replicated.add(module, shares_buffers=False)
        if (policy := kwargs.get("mp_policy")) and (policy.param_dtype or policy.output_dtype):
            _Precision(module, parts, policy)
        module.__class__ = _class_for(module.__class__, fsdp.FSDPModule)
        vars(module)[TAKEN_OVER] = True
    torch.Tensor.full_tensor = _full_tensor  # type: ignore[attr-defined]
    return first


def register_method(original: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """Any method finds its weights, so there is nothing to register."""
    if TAKEN_OVER not in vars(module):
        original(module, *args, **kwargs)


def _full_tensor(tensor: torch.Tensor, **_: Any) -> torch.Tensor:
    """For what would have been a `DTensor`, such as a gradient's norm."""
    return tensor


def _not_yet_taken(module: torch.nn.Module) -> Iterable[torch.nn.Module]:
    if TAKEN_OVER not in vars(module):
        yield module
        for child in module.children():
            yield from _not_yet_taken(child)


@functools.cache
def _class_for(kind: Any, base: Any) -> Any:
    settings = [name for name in vars(base) if name.startswith(("set_", "reset_")) or name == "reshard"]
    methods: dict[str, Any] = dict.fromkeys(settings, lambda *_, **__: None)
    methods |= {
        name: functools.partialmethod(lambda _, name, *args, **kwargs: refuse("FSDP", name), name) for name in _REFUSED
    }
    methods["unshard"] = lambda _, async_op=False: types.SimpleNamespace(wait=lambda: None) if async_op else None
    methods[private.MODULE_APPLY] = getattr(kind, private.MODULE_APPLY)
    return type(f"FSDP{kind.__name__}", (base, kind), methods)


class _Precision:
    """While a module runs, its weights are casts of themselves. So are those of a part that is run again by itself."""

    def __init__(self, module: torch.nn.Module, parts: list[torch.nn.Module], policy: Any) -> None:
        self._policy, self._swapped = policy, list[list[tuple[dict[str, Any], str, torch.nn.Parameter]]]()
        for part in parts:
            if part is module or next(part.parameters(recurse=False), None) is not None:
                part.register_forward_pre_hook(
                    functools.partial(self._swap, parts if part is module else [part]), prepend=True
                )
                part.register_forward_hook(self._restore, always_call=True)
        module.register_forward_pre_hook(self._cast_inputs, prepend=True, with_kwargs=True)
        module.register_forward_hook(lambda _, __, output: _cast(output, policy.output_dtype))

    def _swap(self, parts: list[torch.nn.Module], *_: Any) -> None:
        tables = map(private.parameters_of, parts)
        own = [(table, name, p) for table in tables for name, p in table.items() if isinstance(p, torch.nn.Parameter)]
        casts = {id(param): _cast(param, self._policy.param_dtype) for _, _, param in own}
        self._swapped.append(own)
        for table, name, param in own:
            table[name] = casts[id(param)]

    def _restore(self, *_: Any) -> None:
        for table, name, param in self._swapped.pop():
            table[name] = param

    def _cast_inputs(self, _: Any, *inputs: Any) -> Any:
        return _cast(inputs, self._policy.param_dtype if self._policy.cast_forward_inputs else None)


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return tree
    return private.tree_map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)
