"""Plan a script's own step and stop it there, for `partitioner run --dry-run`.

Nothing says where a script's step begins or ends. So everything is recorded from its first call of a model, and a step
is what lies between one update of its first optimizer and the next, with what leads up to the following call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

from partitioner.driver import compiled_functions, patch_table
from partitioner.driver.dry_run.recording import DryRun
from partitioner.integrations import attach
from partitioner.launcher.saves import stopping_at_saves
from partitioner.launcher.watching import Lookout
from partitioner.options import Options
from partitioner.plan import Plan
from partitioner.runtime import private
from partitioner.steps import Runner
from partitioner.trace.hooks.as_cuda import autocast_on_cpu
from partitioner.trace.hooks.patches import around

_CPU = torch.device("cpu")


class StopScript(BaseException):
    """Ends the script. It is no `Exception`, so that the script's own handlers let it pass."""


class _CudaAsCpu(TorchFunctionMode):
    """For a script that names "cuda" on a machine that has none."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: _here(arg) if name == "device" else arg for name, arg in (kwargs or {}).items()}
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.to and len(args) > 1:
            args = args[0], _here(args[1]), *args[2:]
        return func(*args, **kwargs)


def _here(device: Any) -> Any:
    named = isinstance(device, str | torch.device) and torch.device(device).type == "cuda"
    return _CPU if named or type(device) is int else device


class ScriptRehearsal(Lookout):
    """Records a script without running its ops, until it has seen a steady step."""

    def __init__(self, options: Options) -> None:
        self.runner = Runner(options)
        self.outcome: Plan | Exception | None = None
        self.remark = ""
        self._dry: DryRun | None = None
        self._patches, self._lasting, self._recording = (contextlib.ExitStack() for _ in range(3))
        self._optimizer: torch.optim.Optimizer | None = None
        self._updates = self._steps = 0
        self._trains = self._in_trainer = False

    def start(self) -> None:
        super().start()
        patch_table.install()
        compiled_functions.leave_every_model_to_us(True)
        if self.runner.options.device is None and (card := self.runner.options.hardware) is not None:
            answers = dict.fromkeys(["synchronize", "set_device", "reset_peak_memory_stats"])
            for name, answer in (answers | {"current_device": 0, "get_device_name": card.name}).items():
                self._patches.enter_context(mock.patch.object(torch.cuda, name, mock.Mock(return_value=answer)))
            self._patches.enter_context(mock.patch.object(torch, "load", around(torch.load, _load_here)))
            self._patches.enter_context(autocast_on_cpu())
            _CudaAsCpu().__enter__()  # type: ignore[no-untyped-call]

    def finish(self) -> None:
        """Plan what has been recorded, if that has not been done yet."""
        self.stop()
        compiled_functions.leave_every_model_to_us(False)
        if self._dry is not None and self.outcome is None:
            self._recording.close()
            self._conclude(self._dry.rehearsal(None).plan)
        self._lasting.close()
        self._patches.close()

    def _conclude(self, plan: Callable[[], Plan]) -> None:
        try:
            with private.no_function_modes():
                self.outcome = plan()
        except Exception as error:
            self.outcome = error

    def before_call(self, module: torch.nn.Module) -> None:
        if self._in_trainer or (self._dry is not None and self._in_step()):
            return
        if (first := next(module.parameters(), None)) is None:
            return
        if self._dry is None:
            owner, account = self.runner.open_dry(first)
            self._dry = self._lasting.enter_context(owner.dry_run(account))
            self._recording.enter_context(self._dry.on_the_card())
            self._recording.enter_context(owner.recording())
            self._recording.enter_context(register_optimizer_step_post_hook(self._after_update))
            self._recording.enter_context(stopping_at_saves(self._stop_early, self._in_step))
        elif self._updates > 1:
            raise StopScript
        elif torch.is_grad_enabled() and (self._updates > self._steps or not self._trains):
            self._steps = self._updates
            with private.no_function_modes():
                self._dry.next_step()
        self._trains |= torch.is_grad_enabled()

    def _in_step(self) -> bool:
        assert self._dry is not None
        return bool(self._dry.recorder.origins.stack or self._dry.recorder.call.updating or private.in_backward())

    def _stop_early(self, action: str) -> None:
        if self._updates < 2:
            seen = (
                "its first step, which also makes the optimizer's state" if self._updates else "what came before that"
            )
            self.remark = f"the dry run stopped where the script would {action}, so this is the plan of {seen}."
        raise StopScript

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._optimizer = self._optimizer or optimizer
        self._updates += optimizer is self._optimizer

    def before_move(self, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        pass

    def before_trainer(self, trainer: Any, method: str) -> None:
        """Hugging Face's can be asked for its longest batch, which says more than its first."""
        if method == "train" and self._dry is None:
            self._in_trainer = True
            try:
                self.outcome = attach.dry_run(trainer, self.runner)
            except (torch.OutOfMemoryError, OSError) as error:
                self.outcome = error
            raise StopScript

    def load_pretrained(self, load: Callable[..., Any], options: dict[str, Any]) -> Any:
        moved = options.get("device_map") is not None and not torch.cuda.is_available()
        return load(**options | ({"device_map": {"": "cpu"}} if moved else {}))


def _load_here(original: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original(file, _CPU, *args, **kwargs)
