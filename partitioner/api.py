"""`compile`, `attach`, `install`, `place` and `release`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

import torch

from partitioner.driver.weights import hugging_face, placing
from partitioner.driver.weights.loading import Weights
from partitioner.integrations.attach import attach as attach_trainer
from partitioner.launcher import installation
from partitioner.launcher.installation import Installation
from partitioner.layouts import Layout
from partitioner.options import options_of, parse_device, parse_directory
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.steps import CompiledStep, compile_class, compile_model, disabled, open_device

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound=torch.nn.Module)


class CompileOptions(TypedDict, total=False):
    """The keyword arguments of `compile`, `attach` and `install`, for type checkers."""

    budget: int | str | None
    device: str | torch.device | None
    hardware: str | os.PathLike[str] | None
    allow: Collection[str] | Mapping[str, Collection[str]]
    keep: Collection[str] | Mapping[str, Collection[str]]
    delay_after: int
    verify: bool
    measure: bool
    fuse: bool
    replay: bool
    layout: Layout | Literal["auto"] | None
    host_budget: int | str | None
    spill_dir: str | os.PathLike[str] | None


class _Decorator(Protocol):
    """What `compile` returns when it is given options alone."""

    @overload
    def __call__(self, target: type[M], /) -> type[M]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, target: M, /) -> M: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, target: Callable[P, R], /) -> CompiledStep[P, R]: ...


@overload
def compile(target: type[M], /, **options: Unpack[CompileOptions]) -> type[M]: ...  # type: ignore[overload-overlap]
@overload
def compile(target: M, /, **options: Unpack[CompileOptions]) -> M: ...  # type: ignore[overload-overlap]
@overload
def compile(target: Callable[P, R], /, **options: Unpack[CompileOptions]) -> CompiledStep[P, R]: ...
@overload
def compile(**options: Unpack[CompileOptions]) -> _Decorator: ...


def compile(target: Any = None, /, **options: Any) -> Any:
    """Run a training step, or a model, inside a memory budget, with the results of eager PyTorch.

    Called with options alone, it is a decorator.

    Args:
        target: A function that does one step, an `nn.Module`, or a subclass of `nn.Module`.
        budget: The most memory to take on the device. It is bytes, or text such as "8GiB", "7.5 GB" or "80%". The
            default is the free memory less a reserve.
        device: "cuda", "cuda:1", "cpu" or "virtual". The default is where the step's tensors are.
        host_budget: The same for the RAM that values off the device take. The default is this process's share of 80%
            of what is available.
        spill_dir: The folder for what exceeds the budgets. The default is a cache folder on a local disk.
        hardware: The profile that prices the plan. It is a name such as "rtx4090", or a TOML file.
        allow: The lossy options that the solver may use where they pay, or a dict from each to patterns for names. They
            are "state8", "master8", "activations8", "weights8", "weights4" and "delayed_update".
        keep: The same, for options to use whatever they gain, such as an earlier run's `plan.lossy`.
        delay_after: The number of exact updates before "delayed_update" starts. The default is 40.
        fuse: Compile the ops between matmuls and transfers with Inductor, and update each weight in one pass.
        layout: How the processes that torchrun started share the step, such as `Layout(shard=4, tensor=2)`.
            With "auto" the first step takes the best-ranked one.
        replay: Answer a call of PyTorch's that has been seen before from a cache, without its dispatcher or autograd.
            It also lets ops that need no gradient run with no plan while there is room to spare. It is on by default,
            and changes no result.
        verify: Run each new schedule a second time, op by op, and raise if the results differ. Also record each
            call that could have been replayed, and raise if its ops differ.
        measure: Time each op and transfer, so that a saved trace shows the real step beside the predicted one.

    Returns:
        A `CompiledStep` for a function. A model or a class is changed in place and returned.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> @partitioner.compile(budget="1MiB", device="virtual")
        ... def step(x):
        ...     model(x).square().mean().backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
        >>> step(torch.randn(32, 64))
        >>> step.stats.peak_bytes <= 2**20
        True
    """
    parsed = options_of("compile", options)

    def decorate(function: Any) -> Any:
        if isinstance(function, torch.nn.Module):
            compile_model(function, parsed)
            return function
        if isinstance(function, type):
            if not issubclass(function, torch.nn.Module):
                raise TypeError(f"compile takes a function or a model, and {function.__name__} is not an nn.Module.")
            return compile_class(function, parsed)
        if not callable(function):
            hint = f"budget={function!r}" if isinstance(function, str | int | float) else "options by name"
            raise TypeError(f"compile takes a function or a model, not a {type(function).__name__}. Pass {hint}.")
        lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(check(function) for check in lazy):
            raise UnsupportedError(
                "the body of a generator or coroutine runs after the call returns, outside any budget. "
                "Compile the plain function that does one step."
            )
        return CompiledStep(function, parsed)

    return decorate if target is None else decorate(target)


def attach(trainer: R, /, **options: Unpack[CompileOptions]) -> R:
    """Run a trainer's training, evaluation, saving and resuming inside a budget.

    Args:
        trainer: A Hugging Face `Trainer` or a subclass such as TRL's, a Lightning `Trainer`, or an `Accelerator`.
        options: The options of `compile`.

    Returns:
        The same trainer, which now has `plan` and `stats` and, unless it is an `Accelerator`, `dry_run`. Attaching
        again replaces the options.

    Example:
        >>> import lightning
        >>> trainer = lightning.Trainer(accelerator="cpu", max_steps=100, logger=False)
        >>> trainer = partitioner.attach(trainer, budget="1GiB", device="cpu")
    """
    attach_trainer(trainer, options_of("attach", options))
    return trainer


def install(**options: Unpack[CompileOptions]) -> Installation:
    """Put whatever the program goes on to train under one budget, as `partitioner run` does for a script.

    Calling it again replaces the options.

    Args:
        options: The options of `compile`.

    Returns:
        An object with `plan`, `stats` and `uninstall()`. It is also a context manager that uninstalls at its end.

    Example:
        >>> with partitioner.install(budget="1MiB", device="virtual") as installed:
        ...     torch.nn.Linear(64, 64)(torch.randn(32, 64)).sum().backward()
        >>> 0 < installed.stats.peak_bytes <= 2**20
        True
    """
    return installation.install(options_of("install", options))


@overload
def place(
    model: M,
    device: str | torch.device,
    *,
    dtype: torch.dtype | None = None,
    weights: Weights | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
) -> M: ...
@overload
def place(
    model: Callable[[], M],
    device: str | torch.device,
    *,
    dtype: torch.dtype | None = None,
    weights: Weights | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
) -> M: ...


def place(
    model: Any,
    device: str | torch.device,
    *,
    dtype: torch.dtype | None = None,
    weights: Weights | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
) -> Any:
    """Make a model report `device` while its bytes stay in RAM or on disk, so that it may be larger than the device.

    Args:
        model: A model, or a function or a class that builds one. A constructor runs with its values going to disk as
            they are made. A model on `meta` gets its values from `weights`, or else from its own initialisers.
        device: "cuda", "cuda:1", "cpu" or "virtual".
        dtype: A floating-point dtype to cast the model to, as `model.to(dtype)` does.
        weights: A Hugging Face name, a folder or safetensors files to take the values from.
        spill_dir: The folder for values on disk. Give `compile` the same one.

    Returns:
        The model.

    Example:
        >>> model = partitioner.place(lambda: torch.nn.Linear(1024, 1024), "cpu", dtype=torch.bfloat16)
        >>> model.weight.dtype
        torch.bfloat16
    """
    if not callable(model):
        raise TypeError(f"place takes a torch.nn.Module or a function that builds one, not a {type(model).__name__}.")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}.")
    name, directory = parse_device(device), parse_directory(spill_dir)
    if not isinstance(model, torch.nn.Module) and (weights is not None or disabled()):
        with contextlib.nullcontext() if weights is None else torch.device("meta"):
            model = _built(model)
    if disabled() and weights is None and not any(t.is_meta for t in (*model.parameters(), *model.buffers())):
        if dtype is not None:
            hugging_face.cast(model, dtype)
        return model.to("cpu" if name == "virtual" else name)
    owner = open_device(name)
    limits = owner.device.limits._replace(spill_dir=directory) if directory else None
    if not isinstance(model, torch.nn.Module):
        return placing.build(functools.partial(_built, model), owner, dtype, limits)
    placing.place(model, owner, dtype, weights, limits)
    if disabled():
        release(model).to(owner.device.reported)
    return model


def _built(constructor: Callable[[], Any]) -> torch.nn.Module:
    model = constructor()
    if not isinstance(model, torch.nn.Module):
        kind = "Tensor" if isinstance(model, torch.Tensor) else type(model).__name__
        raise TypeError(f"the function given to place must return a torch.nn.Module, not a {kind}.")
    return model


def release(model: M) -> M:
    """Give back a model, its gradients and its optimizer state as plain tensors, on the device that they came from.

    Args:
        model: A model that was placed, compiled or trained by a compiled step. All of it must fit on that device.

    Returns:
        The same model.

    Example:
        >>> model = partitioner.place(torch.nn.Linear(4, 4), "cpu")
        >>> type(partitioner.release(model).weight)
        <class 'torch.nn.parameter.Parameter'>
    """
    _check_model("release", model)
    placing.release(model)
    return model


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not a {type(model).__name__}.")
