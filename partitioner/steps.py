"""Compiled functions and compiled models."""

from __future__ import annotations

import functools
import os
import types
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from partitioner import module_calls
from partitioner.driver import patch_table
from partitioner.driver.devices import OWNERS, any_in_call, owner_of
from partitioner.driver.dry_run.recording import DryRun
from partitioner.driver.owner import Owner
from partitioner.driver.plans.account import Account
from partitioner.driver.weights import placing
from partitioner.layouts import Automatic
from partitioner.options import Options
from partitioner.plan import Plan, Stats
from partitioner.runtime import private
from partitioner.runtime.distributed import locality
from partitioner.runtime.distributed.joining import place_in_job
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.trace.hooks import foreign
from partitioner.trace.reach import OfNoEffect
from partitioner.trace.tensors.tensor import Managed

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound=torch.nn.Module)


def disabled() -> bool:
    return os.environ.get("PARTITIONER_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


def open_device(name: str) -> Owner:
    patch_table.install()
    return owner_of(name)


def _infer_device(tensors: list[torch.Tensor], any_gpu: bool) -> str:
    for tensor in tensors:
        if isinstance(tensor, Managed):
            return tensor._cell.keeper.device.name
        if tensor.is_cuda:
            return str(tensor.device)
    placed = [
        name
        for name, owner in OWNERS.items()
        if any(s.present for s in owner.device.held) or owner.device.disk.in_use()
    ]
    if len(placed) == 1 and not any_gpu:
        return placed[0]
    if torch.cuda.is_available() and (any_gpu or torch.cuda.is_initialized()):
        return "cuda"
    return "cpu"


def _take_own_card(options: Options) -> None:
    if options.spreads and options.rank is None and options.device in (None, "cuda"):
        locality.take_own_card()


class Runner:
    """One set of options, and the device and budget that they come to at the first call."""

    def __init__(self, options: Options) -> None:
        self.options, self.stats = options, Stats()
        self.owner: Owner | None = None
        self.account: Account | None = None
        self._watchers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._trainers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._updated = False
        _take_own_card(options)

    def show_on(self, target: Any, trainer: bool = False, **more: Any) -> list[str]:
        """Give `target` a `plan`, `stats` and `more`, except where it has its own. Returns the names that we set.

        The plan of a `trainer` is that of the latest step with an update, once there has been one.
        """
        shown = {"plan": None, "stats": self.stats, **more}
        names = [name for name in shown if not hasattr(target, name)]
        for name in {"plan", "stats"}.difference(names):
            warnings.warn(f"{type(target).__name__} has its own `{name}`, so partitioner's is not shown.", stacklevel=2)
        vars(target).update({name: shown[name] for name in names})
        if "plan" in names:
            (self._trainers if trainer else self._watchers)[id(target)] = target
        return names

    def _publish(self, plan: Plan) -> None:
        self._updated |= plan.setting.updated
        trainers = self._trainers.values() if plan.setting.updated or not self._updated else ()
        for target in (*self._watchers.values(), *trainers):
            vars(target)["plan"] = plan

    def start_again(self, options: Options) -> None:
        """With other options. What has been planned and measured is forgotten."""
        if self.owner is not None:
            self.owner.finish_all()
        self.options, self.account, self._updated = options, None, False
        _take_own_card(options)
        self.owner = None if options.device else self.owner
        vars(self.stats).update(vars(Stats()))
        for target in (*self._watchers.values(), *self._trainers.values()):
            vars(target)["plan"] = None

    def find_device(self, tensors: Any, any_gpu: bool = False) -> Owner:
        if self.owner is None:
            self.owner = open_device(self.options.device or _infer_device(private.tree_tensors(tensors), any_gpu))
        return self.owner

    def use_device(self, device: torch.device) -> Owner:
        """The one that a trainer or a script has chosen, unless the options name another."""
        if self.owner is None:
            self.owner = open_device(self.options.device or str(device if device.type == "cuda" else device.type))
        return self.owner

    def place(self, model: torch.nn.Module) -> None:
        self.find_device(list(model.parameters()), any_gpu=True)
        owner, account = self.open()
        placing.place(model, owner, limits=account.limits)
        owner.accounts.use(account)  # a checkpoint may be loaded, or an optimizer's closure run, before the first call

    def place_wrapped(self, module: torch.nn.Module) -> None:
        """For a layer of a model that is still being loaded."""
        owner, account = self.open()
        with private.unrecorded():
            owner.device.impose(account.limits)
        placing.place_wrapped(module, type(module).__name__, owner)

    def open(self, tensors: Any = ()) -> tuple[Owner, Account]:
        owner = self.find_device(tensors)
        if self.account is None:
            if self.options.layout and place_in_job()[1] > 1 and owner.device.native.type == "cuda":
                with private.unrecorded():  # NCCL's buffers are taken before the free memory is read
                    owner.player.network_of(self.options.layout)
            self.account = owner.accounts.open(self.options, self.stats, self._publish)
        return owner, self.account

    def recorded(
        self, function: Callable[..., Any], args: Any, kwargs: Any, absent: bool = False,
        first: Callable[..., Any] | None = None,
    ) -> AbstractContextManager[tuple[DryRun, Any]]:  # fmt: skip
        """A shorter function may come `first`, to make the optimizer's state."""
        owner, account = self.open_dry((args, kwargs), absent)
        shorter = functools.partial(first, *args, **kwargs) if first else None
        return owner.recorded(account, functools.partial(function, *args, **kwargs), (args, kwargs), shorter)

    def dry_run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
        with self.recorded(function, args, kwargs) as (dry, result):
            return dry.rehearsal(result).plan()

    def open_dry(self, tensors: Any, absent: bool = False) -> tuple[Owner, Account]:
        """With a GPU's profile and no device, a dry run is for that GPU, which need not be here."""
        if any_in_call():
            raise UnsupportedError("dry_run cannot be called inside a compiled step. Call it between steps.")
        options = self.options
        gpu = self.owner is None and options.device is None and options.hardware and options.hardware.kind == "gpu"
        if absent or (gpu and self.find_device(tensors).device.native.type == "cpu"):
            self.owner = open_device("virtual")
            self.account = self.owner.accounts.open(options, self.stats, self._publish, absent=True)
        owner, account = self.open(tensors)
        owner.player.take_layout(options, dry=True)
        return owner, account

    @private.hidden_from_dynamo
    def run(
        self, function: Callable[..., R], args: Any, kwargs: Any, keep_open: bool = False, model: bool = False
    ) -> R:
        if disabled() and self.options.spreads:
            raise UnsupportedError(
                "PARTITIONER_DISABLE would have each process of the layout train alone. Unset it, or run one process."
            )
        if disabled() or any_in_call() or private.being_traced():  # a trace is of the user's ops, and not of ours
            return function(*args, **kwargs)
        owner, account = self.open((args, kwargs) if self.owner is None else ())
        owner.player.take_layout(self.options)
        step = functools.partial(function, *args, **kwargs)
        result: R = owner.calls.run(account, step, keep_open, model=model, arguments=(args, kwargs))
        return result

    def run_model(self, model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        return self.run(private.call_module, (model, *args), kwargs, model=True)

    def run_part(self, part: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        """A part of a compiled model may be called by itself, as in `model.encoder(x)`."""
        # A step may be waiting for this thread, and a part that has been released is the user's again.
        if self.owner is None or self.owner.caller or not any(isinstance(p, Managed) for p in part.parameters()):
            return private.call_module(part, *args, **kwargs)
        return self.run_model(part, args, kwargs)


class CompiledStep(Generic[P, R]):
    """What `compile` makes of a function. It is called as that function is.

    Attributes:
        plan: The `Plan` of the latest call, or None before the first.
        stats: The `Stats` that have been measured so far.
    """

    plan: Plan | None  # the latest call's
    stats: Stats

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._runner = function, Runner(options)
        self._runner.show_on(self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._runner.run(self._function, args, kwargs)

    def dry_run(self, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """Plan a steady call without running any op. The step's Python runs, twice if it steps an optimizer.

        Args:
            args: The step's arguments. They and the model may be on `meta`.
            kwargs: The step's keyword arguments.

        Returns:
            A `Plan`.

        Example:
            >>> step = partitioner.compile(lambda x: (x @ x).sum(), hardware="rtx4090")
            >>> step.dry_run(torch.empty(8192, 8192, device="meta")).peak_bytes > 2**28
            True
        """
        runner = self._runner if self._runner.owner else Runner(self._runner.options)
        return runner.dry_run(self._function, *args, **kwargs)

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        return self if instance is None else _BoundStep(self, instance)


class _BoundStep:
    """A compiled method of one instance."""

    def __init__(self, step: CompiledStep[..., Any], instance: Any) -> None:
        self.__wrapped__ = types.MethodType(step, instance)
        self.dry_run = functools.partial(step.dry_run, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


class _ModelDryRun(OfNoEffect):
    """A compiled model's `dry_run`, which does not keep the model alive."""

    def __init__(self, model: torch.nn.Module, runner: Runner) -> None:
        self._model, self._runner = weakref.ref(model), runner

    def __reduce__(self) -> tuple[Any, ...]:
        """Some modules copy every attribute, and a copy is not compiled."""
        return types.SimpleNamespace, ()

    def __call__(
        self,
        *args: Any,
        loss: Callable[[Any], torch.Tensor] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        **kwargs: Any,
    ) -> Plan:
        model = self._model()
        assert model is not None

        def step(*args: Any, **kwargs: Any) -> None:
            total = (loss or _loss_of)(model(*args, **kwargs))
            if total is not None and total.requires_grad:
                total.backward()
                if optimizer is not None:
                    optimizer.step()
                    optimizer.zero_grad()

        return self._runner.dry_run(step, *args, **kwargs)


def _loss_of(output: Any) -> torch.Tensor | None:
    """The loss that a model has computed itself, or else one that gives each of its results a gradient."""
    tracked = [tensor for tensor in private.tree_tensors(output) if tensor.requires_grad]
    own = [tensor for tensor in tracked if not tensor.dim()] or [tensor.sum() for tensor in tracked]
    return functools.reduce(torch.add, own) if own else None


def compile_model(model: torch.nn.Module, options: Options | Runner) -> None:
    """Place a model and compile its calls. Its class stays, and a copy or a pickle of it is a plain model."""
    foreign.refuse_wrappers(model.modules())
    runner = options if isinstance(options, Runner) else Runner(options)
    if runner.options.layout == Automatic():  # equal inputs do not show that its labels are equal
        runner.start_again(replace(runner.options, layout=Automatic(by_inputs=False)))
    for name in vars(model).pop("_partitioner_names", ()):
        vars(model).pop(name, None)
    if disabled():
        if runner.options.device not in (None, "virtual") or (
            runner.options.device is None and torch.cuda.is_available()
        ):
            model.to(runner.options.device or "cuda")
        runner.show_on(model)
        return
    for name in (name for name, param in model.named_parameters() if param.is_meta):
        raise UnsupportedError(
            f"{name} has no values yet. Give the model some with partitioner.place, then compile it."
        )
    runner.place(model)
    reference = weakref.ref(model)

    def get_state() -> Any:
        owner = reference()
        assert owner is not None
        return {name: item for name, item in type(owner).__getstate__(owner).items() if name not in ours}

    shown = runner.show_on(model, dry_run=_ModelDryRun(model, runner))
    ours = [*shown, "__getstate__", "_partitioner_names", private.CALL_OVERRIDE]
    vars(model).update({"__getstate__": get_state, "_partitioner_names": ours})
    module_calls.route(model, runner.run_model)
    for part in list(model.modules())[1:]:
        module_calls.route(part, runner.run_part, yields=True)


def compile_class(kind: type[M], options: Options) -> type[M]:
    """Compile each instance: when it is made or, for a subclass or a copy, when it is first called."""
    initialise = kind.__init__

    @functools.wraps(initialise)
    def __init__(self: M, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if type(self) is kind and not any(p.is_meta for p in self.parameters()):
            compile_model(self, options)

    def first_call(self: M, *args: Any, **kwargs: Any) -> Any:
        if disabled() or any_in_call():
            return private.call_module(self, *args, **kwargs)
        compile_model(self, options)
        return self(*args, **kwargs)

    kind.__init__ = __init__  # type: ignore[assignment, method-assign]
    setattr(kind, private.CALL_OVERRIDE, first_call)
    return kind
