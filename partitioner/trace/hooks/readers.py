"""Gates for calls that use a tensor's memory without an op."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.flags import Flags
from partitioner.trace.hooks import patches
from partitioner.trace.hooks.modes import Gates
from partitioner.trace.immediate import settled
from partitioner.trace.origins import user_line
from partitioner.trace.tensors.tensor import Managed, Wrapper


def plain_reader(gates: Gates, original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """A method of plain tensors. Ours have their own, so they get here only as `torch.Tensor.data_ptr(ours)`."""
    if isinstance(tensor, Wrapper):
        return getattr(tensor, original.__name__)(*args, **kwargs)
    with gates.lock:
        settled(gates.recorder, tensor)
    with private.no_modes():
        return original(tensor, *args, **kwargs)


def unrecorded_call(gates: Gates, original: Any, *args: Any, **kwargs: Any) -> Any:
    """For PyTorch's own code that works on CPU tensors through their pointers."""
    with gates.lock:
        gates.recorder.keeper.finish_all()
        gates.recorder.ownership.forget_all()
    with private.no_modes():
        return original(*args, **kwargs)


def from_data(gates: Gates, original: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch reads the tensors in a list with every mode off."""
    args = tuple(with_values(gates, arg) if isinstance(arg, list | tuple) else arg for arg in args)
    return original(
        *args, **{name: with_values(gates, a) if isinstance(a, list | tuple) else a for name, a in kwargs.items()}
    )


def real_sizes(gates: Gates, original: Any, *args: Any, **kwargs: Any) -> Any:
    """For a function that reads, or writes, sizes straight in the memory of an index tensor."""

    def sizes(arg: Any) -> Any:
        is_index = isinstance(arg, torch.Tensor) and arg.is_cpu and not arg.is_floating_point()
        return with_values(gates, arg) if is_index else arg

    args, kwargs = (*args[:1], *map(sizes, args[1:])), {name: sizes(arg) for name, arg in kwargs.items()}
    gates.real_indices = True
    try:
        return original(*args, **kwargs)
    finally:
        gates.real_indices = False


def recurrent(gates: Gates, original: Any, *args: Any, **kwargs: Any) -> Any:
    """The fused kernels take pointers above the dispatcher, or return a workspace of unknown size."""
    flags = Flags(*private.current_flags())
    if flags.cudnn and args[0].is_cuda:
        _, layers, dropout, training, *_ = (arg for arg in args if isinstance(arg, int | float))
        if training and dropout and layers > 1:
            raise UnsupportedError(
                f"{user_line()} has dropout inside a recurrent layer. In eager, cuDNN draws those masks in a way that "
                "we cannot repeat. Call the layer under torch.backends.cudnn.flags(enabled=False), which gives eager "
                "the same masks as us, or put nn.Dropout between single layers."
            )
    private.set_flags(flags._replace(mkldnn=False, cudnn=False))
    try:
        return real_sizes(gates, original, *args, **kwargs)
    finally:
        private.set_flags(flags)


def with_values(gates: Gates, data: Any) -> Any:
    if isinstance(data, list | tuple):
        return [with_values(gates, item) for item in data]
    if isinstance(data, torch.Tensor):
        return data._values() if isinstance(data, Wrapper) else settled(gates.recorder, data)
    return data


def one_hot(gates: Gates, original: Any, tensor: torch.Tensor, num_classes: int = -1) -> Any:
    """For a subclass PyTorch skips its check of the classes. Ours is recorded, so it costs no sync."""
    result = original(tensor, num_classes)
    if isinstance(tensor, Managed) and tensor.numel():
        private.assert_later(result.any(-1).all(), f"{user_line()}: class values must be from 0 to num_classes - 1")
    return result


def encoder(gates: Gates, original: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """In evaluation `nn.TransformerEncoder` zeroes the padding, unless it sees a function mode."""
    padded = patches.given(original, (module, *args), kwargs).get("src_key_padding_mask") is not None
    with private.no_function_modes() if padded and not module.training else contextlib.nullcontext():
        return original(module, *args, **kwargs)
