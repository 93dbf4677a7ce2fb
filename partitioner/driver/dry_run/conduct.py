"""How the tracer behaves in a dry run: nothing runs, nothing is watched, and no other process is asked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from partitioner.passes.ir.graph import Value
from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.conduct import Conduct
from partitioner.trace.recorder import Recorder
from partitioner.trace.shapes import meta_tensor
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import wrap
from partitioner.trace.tensors.turning import exchange


class DryConduct(Conduct):
    """It also takes tensors off `meta` as the step reaches them, and puts them back."""

    undone = True

    def __init__(self, recorder: Recorder, kernels_of: str) -> None:
        super().__init__(recorder.ownership, kernels_of)
        self._keeper = recorder.keeper
        self.from_meta: list[tuple[torch.Tensor, TensorLayout]] = []

    def before_module(self, module: torch.nn.Module) -> None:
        if any(map(is_lazy, module.parameters(recurse=False))):
            raise UnsupportedError(
                f"a {type(module).__name__} gets its shapes and values at its first call, and dry_run must change "
                "nothing. Call the model once before it."
            )

    def on_sight(self, item: torch.nn.Module | torch.Tensor) -> None:
        with private.unrecorded():
            for tensor in [item] if isinstance(item, torch.Tensor) else [*item.parameters(), *item.buffers()]:
                if tensor.is_meta:
                    layout = TensorLayout.of(tensor)
                    value = Value(layout.end_bytes, layout.dtype, weight=isinstance(tensor, torch.nn.Parameter))
                    exchange(tensor, wrap(Cell(self._keeper, value), layout))
                    self.from_meta.append((tensor, layout))

    def back_to_meta(self) -> None:
        with private.unrecorded():
            for tensor, layout in self.from_meta:
                exchange(tensor, meta_tensor(layout))

    def on_plain_read(self, cell: Cell, tensor: torch.Tensor, line: str) -> None:
        pass

    def on_plain_write(self, cell: Cell, tensor: torch.Tensor) -> None:
        pass

    def at_once(self, work: Callable[..., Any], *args: Any) -> Any:
        return NotImplemented

    def ask_others(self, ask: Callable[[object], list[object]], item: object, count: int) -> list[object]:
        return [item] * count
