"""Take each model that a program moves to the device or calls there, and each trainer, under one budget."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from partitioner import module_calls
from partitioner.driver import compiled_functions, patch_table
from partitioner.driver.devices import OWNERS
from partitioner.integrations.attach import attach, device_of, is_attached, processes_of
from partitioner.launcher.watching import Lookout
from partitioner.layouts import Layout
from partitioner.options import Options
from partitioner.plan import Plan, Stats
from partitioner.runtime import private, private_autograd
from partitioner.runtime.spec.errors import format_bytes
from partitioner.steps import Runner, compile_model, disabled
from partitioner.trace.hooks.foreign import TAKEN_OVER
from partitioner.trace.hooks.patches import around
from partitioner.trace.tensors.entries import StateEntry
from partitioner.trace.tensors.wrappers import is_wrapper


class Installation(Lookout):
    """What `install` returns.

    Attributes:
        plan: The `Plan` of the latest step that had an update, or else of the latest call. It is None before the first.
        stats: The `Stats` that have been measured so far.
    """

    plan: Plan | None
    stats: Stats

    def __init__(self, options: Options) -> None:
        self.runner = Runner(options)
        self.runner.show_on(self, trainer=True)
        self._models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._busy = False  # placing a model, which may move its parts
        self._elsewhere: torch.device | None = None  # where a model ran that the budget is not for

    def start(self) -> None:
        super().start()
        patch_table.install()
        compiled_functions.leave_every_model_to_us(True)
        StateEntry.COMPUTES_ON_DEVICE = True

    def uninstall(self) -> None:
        """Take no more models. Those that have been taken keep their budget until they are released."""
        if Lookout.active is self:
            compiled_functions.leave_every_model_to_us(False)
            StateEntry.COMPUTES_ON_DEVICE = False
        self.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.uninstall()

    def __str__(self) -> str:
        stats, account, owner = self.stats, self.runner.account, self.runner.owner
        if self.plan is None or account is None or owner is None:
            return f"nothing ran under the budget: {self._why_not()}"
        moved = f"{format_bytes(stats.bytes_to_device)} in and {format_bytes(stats.bytes_to_host)} out"
        rest = f"{format_bytes(stats.host_peak_bytes)} on the host"
        if owner.device.shares_host:
            rest = f"{format_bytes(stats.resident_peak_bytes)} for the whole process with its libraries"
        return (
            f"peak {format_bytes(stats.reserved_peak_bytes)} of {format_bytes(account.budget)} on {owner.device.name}, "
            f"and {rest}; {stats.plans_built} plans built; "
            f"the last step moved {moved}."
        )

    def _why_not(self) -> str:
        if disabled():
            return "PARTITIONER_DISABLE is set."
        if self._elsewhere is not None:
            return f"the models ran on {self._elsewhere}. Name that as the device."
        if self.runner.account is not None:
            return "no call of a model has finished."
        return "no torch.nn.Module with parameters was called in this process."

    def before_call(self, module: torch.nn.Module) -> None:
        if "_partitioner_names" in vars(module) or self._stands_back() or module_calls.is_routed(module):
            return
        params = list(module.parameters())
        # Under `functional_call` or a tracer, what a module holds is not its own.
        usual = all(isinstance(param, torch.nn.Parameter) and not param.is_meta for param in params)
        if params and usual and not private_autograd.is_transformed() and not _only_passes_on(module):
            if self._is_ours(device := params[0].device):
                self._take(module, device)
            else:
                self._elsewhere = device

    def before_move(self, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        device, dtype, memory_format = private.parse_to(*args, **kwargs)
        if device is None or device.type != "cuda" or self._stands_back() or not self._is_ours(device):
            return
        if _only_passes_on(module):
            return self.before_move(module.module, *args, **kwargs)  # type: ignore[arg-type]
        params = list(module.parameters())
        if params and not any(param.is_meta for param in params):
            if dtype or memory_format:
                rest: dict[str, Any] = {"memory_format": memory_format} if memory_format else {}
                torch.nn.Module.to(module, dtype=dtype, **rest)
            self._take(module, device)

    def before_trainer(self, trainer: Any, method: str) -> None:
        if is_attached(trainer) or self._stands_back():
            return
        if self._is_ours(device := device_of(trainer)):
            if (processes := processes_of(trainer)) > 1 and self.layout is None:
                self._take_over(Layout(data=processes))
            attach(trainer, self.runner)
        else:
            self._elsewhere = device

    @property
    def layout(self) -> Layout | None:
        return self.runner.options.layout

    def replicate(self, module: torch.nn.Module, meant: Layout, device: torch.device) -> Runner | None:
        if self._stands_back() or not self._is_ours(device):
            return None
        self._take_over(meant)
        self._take(module, device)
        return self.runner

    def _take_over(self, meant: Layout) -> None:
        if self.runner.options.replicated is None:
            self.runner.start_again(self.runner.options.taking_over(meant))
            self._undo.enter_context(register_optimizer_step_post_hook(self._after_update))

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        owner, replicated = self.runner.owner, self.runner.options.replicated
        if owner is not None and owner.recorder.replicas is not None and replicated is not None:
            replicated.check_update(optimizer, owner.recorder.replicas.total)

    def load_pretrained(self, load: Callable[..., Any], options: dict[str, Any]) -> Any:
        device = _destination(options)
        if self._stands_back():
            return load(**options)
        if device is None or not self._is_ours(device):
            with self._clearing_the_card():
                return load(**options)
        with torch.device("cpu"), self._clearing_the_card():
            result = load(**options | {"device_map": {"": "cpu"}})
        model: torch.nn.Module = result[0] if isinstance(result, tuple) else result
        vars(model).pop("hf_device_map", None)
        self._take(model, device)
        return result

    @contextlib.contextmanager
    def _clearing_the_card(self) -> Iterator[None]:
        """Transformers lays out MXFP4 codes on the GPU whatever it is asked. They leave as the next ones come."""
        last: list[torch.nn.Module] = []

        def set_attribute(original: Any, module: torch.nn.Module, name: str, value: Any) -> None:
            card = getattr(value, "device", None) if is_wrapper(value) else None
            if isinstance(card, torch.device) and card.type == "cuda" and self._is_ours(card):
                self.runner.use_device(card)
                while last:  # by now the loader holds none of its tensors
                    self.runner.place_wrapped(last.pop())
                last.append(module)
            original(module, name, value)

        original = torch.nn.Module.__setattr__
        torch.nn.Module.__setattr__ = around(original, set_attribute)  # type: ignore[method-assign]
        try:
            yield
        finally:
            torch.nn.Module.__setattr__ = original  # type: ignore[method-assign]

    def _stands_back(self) -> bool:
        return self._busy or any(owner.caller for owner in OWNERS.values()) or disabled()

    def _is_ours(self, device: torch.device) -> bool:
        """Without a device in the options, the budget is for the first GPU that is used, if there is any GPU."""
        runner = self.runner
        name = runner.owner.device.name if runner.owner else runner.options.device
        if name is None:
            return device.type == ("cuda" if torch.cuda.is_available() else "cpu")
        ours = torch.device("cpu" if name == "virtual" else name)
        return ours.type == device.type and (ours.type == "cpu" or _index(ours) == _index(device))

    def _take(self, model: torch.nn.Module, device: torch.device) -> None:
        if module_calls.is_routed(model) and model not in self._models and "_partitioner_names" in vars(model):
            return  # the program has compiled it itself
        self._busy = True
        try:
            self.runner.use_device(device)
            compile_model(model, self.runner)
            self._models.add(model)
        finally:
            self._busy = False


def install(options: Options) -> Installation:
    if isinstance(Lookout.active, Installation):
        Lookout.active.runner.start_again(options)
        return Lookout.active
    installation = Installation(options)
    installation.start()
    return installation


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def _only_passes_on(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        return TAKEN_OVER in vars(module)
    return isinstance(module, torch.nn.DataParallel) and len(module.device_ids) <= 1


def _destination(options: dict[str, Any]) -> torch.device | None:
    """The one GPU that `from_pretrained` would load all of a model onto, or as much of it as fits."""
    wanted = options.get("device_map")
    if wanted is None:
        wanted = "auto" if options.get("quantization_config") else torch.get_default_device()
    if wanted in ("auto", "balanced", "balanced_low_0", "sequential"):
        return torch.device("cuda") if torch.cuda.is_available() else None
    places = set(wanted.values()) if isinstance(wanted, dict) else {wanted}
    gpus = {torch.device(place) for place in places - {"disk"} if torch.device(place).type == "cuda"}
    return gpus.pop() if len(gpus) == 1 else None
