"""Tell the passes of a layout which values are gradients, to be averaged over the processes that see other data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from partitioner.passes.ir.op_info import aten
from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.ops import mark
from partitioner.trace.origins import user_line
from partitioner.trace.tensors.storage import Keeper
from partitioner.trace.tensors.tensor import Managed, is_whole


def nodes_behind(roots: Iterable[Any]) -> Iterator[Any]:
    """Of an autograd graph."""
    todo = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    seen = set()
    while todo:
        node = todo.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            todo += [following for following, _ in node.next_functions]


class Replicas:
    """Marks gradients on the tape, and says when each is due to be averaged."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self.passes = self.expected = 0  # backward passes since the last update, and before it
        self.total = 0  # backward passes in all
        self._reached: dict[int, torch.Tensor] = {}
        self.trained = False  # a backward pass has ended since the buffers were last made alike

    def backward(self, run: Callable[[], Any], roots: Any, create_graph: bool) -> Any:
        if create_graph:
            raise UnsupportedError(
                f"{user_line()} calls backward(create_graph=True), whose gradients cannot be averaged over processes. "
                "Use torch.autograd.grad for the gradients that are part of the loss."
            )
        if not private.in_backward():  # a reentrant checkpoint has a pass inside the pass
            self._reached = {}
        self.reach(getattr(node, "variable", None) for node in nodes_behind(roots))
        result = run()
        if not private.in_backward():
            self._keeper.record(lambda recorder: recorder.journal.save_attribute(self, "passes"))
            self.passes, self.total, self.trained = self.passes + 1, self.total + 1, True
            reached, self._reached = self._reached, {}
            self.mark_gradients(reached.values(), due=self.passes == self.expected)
        return result

    def reach(self, leaves: Iterable[Any]) -> None:
        """Those that the backward pass in progress leads to."""
        self._reached.update((id(leaf), leaf) for leaf in leaves if isinstance(leaf, torch.nn.Parameter))

    def gradients_of(self, inputs: Sequence[Any], grads: Sequence[Any]) -> tuple[Any, ...]:
        """What `torch.autograd.grad` is to return."""
        pairs = dict(enumerate(zip(inputs, grads, strict=True)))
        ours = {i: pair for i, pair in pairs.items() if isinstance(pair[0], torch.nn.Parameter) and pair[1] is not None}
        self.trained |= bool(ours)
        marked = dict(zip(ours, self._marked(list(ours.values()), due=True, own=False), strict=True))
        return tuple(marked.get(i, grad) for i, grad in enumerate(grads))

    def mark_gradients(self, params: Iterable[torch.Tensor], due: bool) -> None:
        with private.no_function_modes():
            pairs = [(param, grad) for param in params if (grad := param.grad) is not None]
            for (param, grad), marked in zip(pairs, self._marked(pairs, due, own=True), strict=True):
                if marked is not grad:
                    param.grad = marked

    def _marked(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], due: bool, own: bool) -> list[torch.Tensor]:
        """The gradient of each pair, or a copy of it if others may read that memory."""
        for param, grad in pairs:
            if not isinstance(param, Managed) or grad.layout is not torch.strided:
                raise UnsupportedError(
                    f"{user_line()} trains a parameter of shape {list(param.shape)} that is sparse, or that another "
                    "tensor shares memory with, so its gradient cannot be averaged over processes. "
                    "Make it dense, and give whatever shares its memory a copy."
                )
        marked: list[torch.Tensor] = []

        def record(recorder: Any) -> None:
            unit = recorder.tape.units[-1]
            phase = unit.phase
            for param, grad in pairs:
                alone = own and isinstance(grad, Managed) and is_whole(grad)
                marked.append(grad if alone else recorder.record_own(aten.clone.default, grad))
                recorder.record_own(mark, marked[-1], param, due)
            unit.phase = phase

        if pairs:
            with torch.no_grad():
                self._keeper.record(record)
        return marked

    def expect_nothing(self) -> None:
        """With no sync to come, each gradient is still averaged where backward last adds to it."""
        self._keeper.record(lambda recorder: recorder.journal.save_attribute(self, "expected"))
        self.expected = 0

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if private.in_backward():
            raise UnsupportedError(
                f"{user_line()} steps an optimizer inside backward, before its gradients are averaged over processes. "
                "Step it after backward: the plan updates each weight as early as it can."
            )
        if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
            raise UnsupportedError(
                f"{user_line()} steps a ZeroRedundancyOptimizer, which divides the update by itself. Use the optimizer "
                "that it wraps: a layout's shard axis divides that one's state in the same way."
            )
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if not isinstance(param, torch.nn.Parameter) and param.grad is not None:
                raise UnsupportedError(
                    f"{user_line()} trains a plain tensor, whose gradient is not averaged over processes. "
                    "Make it a torch.nn.Parameter."
                )
        if self.passes:
            for name in ("passes", "expected"):
                self._keeper.record(lambda recorder, name=name: recorder.journal.save_attribute(self, name))  # type: ignore[misc]
            self.passes, self.expected = 0, self.passes
