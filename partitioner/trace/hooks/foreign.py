"""Other people's kernels, compilers and wrappers: each is recorded as an opaque op, or refused by name."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from partitioner.runtime import private
from partitioner.runtime.kernels.raw import Launch
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.ops import pure_kernel, raw_kernel
from partitioner.trace.hooks import triton_effects
from partitioner.trace.origins import user_line
from partitioner.trace.shapes import meta_tensor
from partitioner.trace.tensors.tensor import Managed
from partitioner.trace.tensors.wrappers import map_inside

_WRAPPERS = frozenset(
    ["DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine"]
)
TAKEN_OVER = "_partitioner_took_over"  # marks a wrapper whose work a layout does


def refuse_wrappers(modules: Iterable[torch.nn.Module]) -> None:
    modules = list(modules)
    for kind in set(map(type, modules)):
        for name in _WRAPPERS.intersection(base.__name__ for base in kind.__mro__):
            if not all(TAKEN_OVER in vars(module) for module in modules if type(module) is kind):
                raise UnsupportedError(
                    f"{user_line()} uses a {name}, which decides for itself where tensors live. Use the plain model, "
                    "with layout= if there are several processes. `partitioner run` takes over from DDP and FSDP2."
                )


def refuse_higher_order(name: str) -> NoReturn:
    raise UnsupportedError(
        f"{user_line()} calls {name}, which runs a compiled graph of its own and cannot be recorded. Use plain "
        "ops and Python's own control flow instead."
    )


def refuse_tracing(way_out: str = "Trace between steps; for a model, before it is placed or compiled.") -> NoReturn:
    raise UnsupportedError(
        f"{user_line()} traces ops that partitioner records, which the tracer would not see. torch.func.linearize, "
        f"make_fx, torch.export and fake tensors all trace, where torch.func.jvp does not. {way_out}"
    )


def triton_launcher(gates: Any, original: Any, kernel: Any, grid: Any) -> Any:
    def record(*args: Any, **kwargs: Any) -> None:
        launcher = original(kernel, _frozen(grid))
        # The launch must not hold the tensors, or their memory would never be freed.
        tensors: list[torch.Tensor] = []
        written = triton_effects.written_by(kernel)
        names = inspect.signature(triton_effects.function_of(kernel)).parameters if written else ()
        named = dict(zip(names, args, strict=False)) | kwargs
        # Those that it writes come first.
        hollow = functools.partial(map_inside, torch.Tensor, functools.partial(_Hole.at, tensors))
        hollow([named.get(name) for name in sorted(written or ())])
        count, holes = len(tensors), hollow((args, kwargs))
        launch = Launch(lambda real: _Hole.fill(launcher, holes, real))
        with gates.lock, private.no_function_modes():
            if count:
                gates.recorder.record_own(pure_kernel, launch, tensors[:count], tensors[count:])
            else:
                gates.recorder.record_own(raw_kernel, launch, tensors)
        tensors.clear()
        named.clear()

    return record


def check_descriptor(_: Any, original: Any, descriptor: Any) -> None:
    """A tensor descriptor asks for an address only to see that it is aligned, which the offset decides."""
    base = descriptor.base
    if not isinstance(base, Managed):
        return original(descriptor)  # type: ignore[no-any-return]
    try:
        with private.unrecorded():
            descriptor.base = meta_tensor(base._layout)
            original(descriptor)
    finally:
        descriptor.base = base


def unpaged_state(_: Any, __: Any, optimizer: Any, param: torch.Tensor, dtype: torch.dtype = torch.float32) -> Any:
    """A paged optimizer of bitsandbytes would keep its state in unified memory. The plan does that paging instead."""
    return torch.zeros_like(param, dtype=dtype)


class _Hole:
    """Stands for a tensor among a raw kernel's arguments, until the kernel is launched."""

    def __init__(self, position: int) -> None:
        self.position = position

    @classmethod
    def at(cls, tensors: list[torch.Tensor], tensor: torch.Tensor) -> _Hole:
        if not any(tensor is known for known in tensors):
            tensors.append(tensor)
        return cls(next(i for i, known in enumerate(tensors) if tensor is known))

    @classmethod
    def fill(cls, launcher: Any, holes: Any, tensors: list[torch.Tensor]) -> None:
        args, kwargs = map_inside(cls, lambda hole: tensors[hole.position], holes)
        launcher(*args, **kwargs)


def _frozen(grid: Any) -> Any:
    """A grid function that sees its variables as they are now, though it is called later."""
    if not isinstance(grid, types.FunctionType):
        return tuple(grid) if isinstance(grid, list) else grid
    cells = tuple(types.CellType(_sizes_only(cell.cell_contents)) for cell in grid.__closure__ or ())
    scope = {
        **grid.__globals__,
        **{n: _sizes_only(grid.__globals__[n]) for n in grid.__code__.co_names if n in grid.__globals__},
    }
    frozen = types.FunctionType(grid.__code__, scope, grid.__name__, grid.__defaults__, cells)
    frozen.__kwdefaults__ = grid.__kwdefaults__
    return frozen


def _sizes_only(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    with private.unrecorded():
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
