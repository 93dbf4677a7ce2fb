"""Someone else's kernel, launched with real tensors when its turn comes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from partitioner.runtime.spec import ops


@dataclass(frozen=True)
class Launch:
    """A kernel's launch that is only waiting for its tensors."""

    run: Callable[..., object]


@ops.raw_kernel.kernel
def raw_kernel(launch: Launch, tensors: list[torch.Tensor]) -> None:
    launch.run(tensors)


@ops.pure_kernel.kernel
def pure_kernel(launch: Launch, written: list[torch.Tensor], read: list[torch.Tensor]) -> None:
    launch.run([*written, *read])
