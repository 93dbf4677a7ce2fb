"""Gates for state that lives outside tensors: generators, schedulers, loss scalers, `.grad` slots and CUDA events."""

from __future__ import annotations

import functools
from typing import Any

import torch

from partitioner.runtime import private
from partitioner.runtime.backends.cuda_streams import CudaStreams
from partitioner.trace.hooks.modes import Gates, is_parameter
from partitioner.trace.hooks.readers import with_values
from partitioner.trace.tensors.tensor import Managed


def generator_reader(gates: Gates, original: Any, generator: torch.Generator, *args: Any) -> Any:
    stream = gates.recorder.stream
    with private.no_modes():
        if stream.owns(generator) and stream.pending:
            if original.__name__ == "get_state" and (promised := stream.promise()) is not None:
                return promised
            gates.recorder.keeper.finish_draws()
        return original(generator, *args)


def generator_writer(gates: Gates, original: Any, generator: torch.Generator, *args: Any) -> Any:
    recorder, args = gates.recorder, tuple(with_values(gates, arg) if torch.is_tensor(arg) else arg for arg in args)
    with gates.lock, private.no_modes():
        if original.__name__ == "set_offset" and recorder.stream.owns(generator):  # it keeps the seed
            recorder.keeper.finish_draws()
        recorder.journal.add(recorder.before_draw(generator))
        return original(generator, *args)


def scheduler_step(gates: Gates, original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    gates.recorder.journal.save_scheduler(scheduler)
    return original(scheduler, *args, **kwargs)


def scaler_method(gates: Gates, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    gates.recorder.journal.add(private.scaler_state(scaler))
    return original(scaler, *args, **kwargs)


def set_gradient(gates: Gates, original: Any, tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
    recorder = gates.recorder
    recorder.journal.save_gradient(tensor)
    original(tensor, grad)
    if recorder.replicas is not None and grad is not None and is_parameter(tensor):
        recorder.replicas.mark_gradients([tensor], due=False)


def set_module_attribute(gates: Gates, original: Any, module: torch.nn.Module, name: str, value: Any) -> None:
    """After `self.mean = ...`, an error must not leave the module with a tensor that was never computed."""
    old = getattr(module, name, None) if isinstance(value, Managed) else None
    if isinstance(old, torch.Tensor) and (
        not isinstance(old, Managed) or old._cell.version.present or old._cell.writes
    ):
        # One that waits for a write in place gets its earlier values back.
        gates.recorder.journal.add(functools.partial(original, module, name, old))
    original(module, name, value)


def cuda_event(gates: Gates, original: Any, event: Any, stream: Any = None) -> None:
    """An event's `record` or `wait`."""
    streams = gates.recorder.device.streams
    if isinstance(streams, CudaStreams):
        streams.note_users_event(event, stream or torch.cuda.current_stream(), original.__name__ == "record")
    original(event, stream)
