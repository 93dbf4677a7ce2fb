"""`compile`, `place` and `release`."""

from __future__ import annotations

import functools
import inspect
import os
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, ParamSpec, TypeVar, overload

import torch

from partitioner.driver import placing
from partitioner.driver.executor import Account
from partitioner.driver.owner import OWNERS, Owner, owner_of
from partitioner.options import Options, choices, parse_device, parse_options
from partitioner.plan import Plan, Stats
from partitioner.runtime import private
from partitioner.runtime.errors import UnsupportedError
from partitioner.trace.tensor import Managed

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound=torch.nn.Module)
Allow = Collection[str] | Mapping[str, Collection[str]]


def _disabled() -> bool:
    return os.environ.get("PARTITIONER_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


class CompiledStep(Generic[P, R]):
    """A step that runs inside a budget. `plan` is the latest call's, or None before the first."""

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._opened: tuple[Owner, Account] | None = None
        self.stats = Stats()
        self.plan: Plan | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if _disabled() or (self._opened is None and private.recording() and _inside_a_step()):
            return self._function(*args, **kwargs)
        if self._opened is None:
            owner = owner_of(self._options.device or _infer_device((args, kwargs)))
            self._opened = owner, owner.open_account(self._options, self.stats)
        owner, account = self._opened
        step = functools.partial(self._function, *args, **kwargs)
        result: R = owner.call(account, step, functools.partial(setattr, self, "plan"))
        return result

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def _inside_a_step() -> bool:
    return any(owner.in_call for owner in OWNERS.values())


def _infer_device(arguments: Any) -> str:
    tensors = private.tree_tensors(arguments)
    for tensor in tensors:
        if type(tensor) is Managed:
            return tensor._cell.keeper.device.name
        if tensor.is_cuda:
            return str(tensor.device)
    placed = [name for name, owner in OWNERS.items() if owner.device.own.nbytes or owner.device.pool.in_use()]
    if len(placed) == 1:
        return placed[0]
    if torch.cuda.is_available() and torch.cuda.is_initialized():
        return "cuda"  # the step moves its batch there itself
    raise UnsupportedError(
        "the step's tensors are on the CPU, and there is no device to keep within a budget. Move the model "
        'to a GPU, or pass device="virtual" to try a budget without one.'
    )


@overload
def compile(
    step: Callable[P, R],
    /,
    *,
    budget: int | str | None = None,
    device: str | torch.device | None = None,
    hardware: str | None = None,
    allow: Allow = (),
) -> CompiledStep[P, R]: ...


@overload
def compile(
    *,
    budget: int | str | None = None,
    device: str | torch.device | None = None,
    hardware: str | None = None,
    allow: Allow = (),
) -> Callable[[Callable[P, R]], CompiledStep[P, R]]: ...


def compile(step: Any = None, /, **options: Any) -> Any:
    """Run a training step inside a device memory budget, with eager PyTorch's results.

    budget: bytes, or text such as "8GiB", "7.5 GB" or "80%". The default is free memory less a reserve.
    device: "cuda", "cuda:n" or "virtual". The default is where the step's tensors are.
    hardware: the profile that prices the plan, such as "rtx4090".
    allow: lossy options that the solver may use: {"activations8"}, or a dict to module name patterns.
    """
    known = inspect.signature(parse_options).parameters
    for name in options.keys() - known:
        raise TypeError(f"compile has no option {name!r}. {choices(name, known)}")
    parsed = parse_options(**options)

    def decorate(function: Any) -> CompiledStep[..., Any]:
        if isinstance(function, torch.nn.Module | type):
            raise UnsupportedError(
                "compile takes a training step, not a model. Put forward, backward and the optimizer's step "
                "in one function, and compile that."
            )
        if not callable(function):
            hint = f"budget={function!r}" if isinstance(function, str | int | float) else "options by name"
            raise TypeError(f"compile takes a function, not a {type(function).__name__}. Pass {hint}.")
        lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(check(function) for check in lazy):
            raise UnsupportedError(
                "the body of a generator or coroutine runs after the call returns, outside any budget. "
                "Compile the plain function that does one step."
            )
        return CompiledStep(function, parsed)

    return decorate if step is None else decorate(step)


def place(model: M, device: str | torch.device, *, dtype: torch.dtype | None = None) -> M:
    """Make a model report `device` while its bytes stay in host memory. Returns the same model."""
    _check_model("place", model)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}.")
    name = parse_device(device)
    if _disabled():
        return model.to("cpu" if name == "virtual" else name, dtype)
    placing.place(model, owner_of(name), dtype)
    return model


def release(model: M) -> M:
    """Give back a model, its gradients and its optimizer state as plain tensors, on the device they came from."""
    _check_model("release", model)
    placing.release(model)
    return model


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not a {type(model).__name__}.")
