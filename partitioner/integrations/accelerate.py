"""Run a loop that is written with Accelerate inside a budget."""

from __future__ import annotations

from typing import Any

import torch

from partitioner.driver.devices import any_in_call
from partitioner.integrations import accelerate_layout
from partitioner.integrations.common import Figures, check_device, loading, saving
from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.steps import Runner, compile_model
from partitioner.trace.hooks.patches import wrap_method


def device_of(accelerator: Any) -> Any:
    return accelerator.device


def processes_of(accelerator: Any) -> Any:
    return accelerator.num_processes


def check(accelerator: Any, runner: Runner) -> None:
    if (kind := accelerator.distributed_type) in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
        raise UnsupportedError(f"the accelerator uses {kind.value}, which decides where tensors live. Turn it off.")
    layout, processes = runner.options.layout, accelerator.num_processes
    check_device(runner, accelerator.device, 1 if layout else processes, "Pass layout=, or launch one process.")
    if layout is not None and layout._mesh().world > processes:
        raise UnsupportedError("the accelerator has not joined the job. On CPUs, pass it cpu=True.")


def place(accelerator: Any, runner: Runner) -> None:
    for model in private.prepared_models(accelerator):
        _take(model, runner)


def _take(model: torch.nn.Module, runner: Runner) -> None:
    if next(model.parameters(), None) is not None:
        compile_model(model, runner)


def wrap(accelerator: Any, runner: Runner) -> None:
    figures = Figures(runner)

    def prepare_model(original: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        _take(model, runner)  # before it is moved, since it may not fit
        return original(model, *args, **kwargs)

    def clip(original: Any, *args: Any, **kwargs: Any) -> Any:
        """As one part of the step that is open, rather than an op at a time."""
        if any_in_call():
            return original(*args, **kwargs)
        return runner.open()[0].calls.resume(lambda: original(*args, **kwargs), keep_open=True)

    def load_state(original: Any, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        with loading(runner, input_dir):
            return original(input_dir, *args, **kwargs)

    def log(original: Any, values: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return original({**values, **figures.since_the_last()}, *args, **kwargs)

    gates = {"prepare_model": prepare_model, "load_state": load_state, "log": log}
    for name, gate in (gates | {"clip_grad_norm_": clip, "clip_grad_value_": clip}).items():
        wrap_method(accelerator, name, gate)
    if (layout := runner.options.job_layout) is not None:

        def states() -> Any:
            return [optimizer.state_dict() for optimizer in private.prepared_optimizers(accelerator)]

        accelerate_layout.fit(accelerator, layout, runner)
        wrap_method(accelerator, "save_state", saving(runner, states, lambda: accelerator.is_local_main_process))
