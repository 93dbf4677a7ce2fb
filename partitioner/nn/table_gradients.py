"""A table's gradients, from backward until they are applied.

Its rows are no parameters, so it has a probe: a parameter of two elements. The first one's gradient grows by a tiny
amount with each of the table's, and the second one's stays zero. Unscaling, clipping or zeroing the model's gradients
then shows in the first, and is done to the table's too. Anything else shows in the second. An optimizer that holds the
probe applies them.
"""

from __future__ import annotations

import functools
import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from partitioner.driver import probes
from partitioner.driver.devices import calling_owner
from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.tables import rows
from partitioner.runtime.tables.rows import Array
from partitioner.trace.tensors.tensor import Managed, read

UNIT = 2.0**-40  # too small to count in a norm
COPY_MARK = 2.0**-80
MAX_UNAPPLIED = 4096  # lookups
_TABLES: weakref.WeakValueDictionary[int, Waiting] = weakref.WeakValueDictionary()  # in the order of their making


class Gradient(NamedTuple):
    """The gradient of one lookup's rows."""

    keys: Array
    values: torch.Tensor
    before: torch.Tensor | None  # the probe's gradient
    passed: bool = False  # some optimizer has stepped since, so the `zero_grad` after that step spares it
    skipped: bool = False  # a loss scaler has skipped a step since


class TableUpdate(NamedTuple):
    """The gradients of one step."""

    gradients: tuple[Gradient, ...]
    probed: torch.Tensor | None  # the probe's gradient after them
    scale: float = 1.0  # that the optimizer was to unscale by itself
    schedule: float = 1.0  # the share of its learning rate that a scheduler had left

    def factors(self, strict: bool = True) -> list[float]:
        """What each gradient has been multiplied by."""
        if (owner := calling_owner()) is not None and not on_trial():  # one sync for all that is about to be read
            tensors = private.tree_tensors((self.gradients, self.probed))
            owner.sync([tensor._cell.version for tensor in tensors if isinstance(tensor, Managed)])
        factors, factor, after = [], self.scale, _shown(self.probed, strict)
        for gradient in reversed(self.gradients):
            before = _shown(gradient.before, strict)
            if factor:  # what overflowed and was then zeroed is history
                factor *= after and after / (before + UNIT)
            factors.append(factor)
            after = before
        return factors[::-1]


def _shown(grad: torch.Tensor | None, strict: bool) -> float:
    first, second = (0.0, 0.0) if grad is None or on_trial() else values_of(grad).tolist()
    if strict and second and math.isfinite(second):
        raise UnsupportedError(
            "a TieredEmbeddingBag's gradients can be scaled, clipped or zeroed with the model's, but something has set "
            "or added to the gradient of its `probe`. Leave that parameter out there, and get its gradient by backward."
        )
    return float(first)


def on_trial() -> bool:
    """A dry run and `tune` leave the rows as they are."""
    return (owner := calling_owner()) is not None and owner.recorder.on_trial


def values_of(tensor: torch.Tensor) -> Array:
    owner = calling_owner()
    if isinstance(tensor, Managed):
        tensor = read(tensor)
    elif owner is not None and owner.recorder.ownership.lent_cell(tensor):
        tensor = read(tensor.clone())  # type: ignore[arg-type]
    with private.unrecorded():
        # Once numpy has seen its memory, a step copies a tensor to read it, which spares the keys a sync. But it
        # would write the probe's gradient at once, which is one.
        return tensor.detach().to("cpu", copy=tensor.is_floating_point()).numpy()


class Waiting:
    """The gradients and the updates that a table has not applied yet."""

    open: tuple[Gradient, ...] = ()
    due: tuple[TableUpdate, ...] = ()  # an optimizer that holds the probe has stepped
    by_hand = False  # the user calls the table's `step`, so an optimizer only notes what is due
    asked = False  # `autograd.grad` has given the user something for the probe's gradient
    follows = False  # optimizers' steps are known to be the table's

    def __init__(self, table: Any) -> None:
        self._table = weakref.ref(table)
        self._unstepped: float = 0  # the gradients that it had when some other optimizer first stepped
        self._value: list[float] | None = None  # the probe's, until the table is first stepped
        self._is_copy = False
        _watch_optimizers()
        _TABLES[max(_TABLES, default=0) + 1] = self

    @property
    def probe(self) -> torch.nn.Parameter:
        return self._table().probe  # type: ignore[no-any-return, union-attr]

    def become(self, **attributes: Any) -> None:
        """A compiled step that is undone undoes this too."""
        for name, value in attributes.items():
            if (owner := calling_owner()) is not None:
                owner.record(functools.partial(_save_attribute, self, name))
            setattr(self, name, value)

    def mark_as_copy(self) -> None:
        """An average of weights starts as a copy. With a value of its own, its probe shows that it is averaged."""
        with torch.no_grad():
            self.probe[0] += COPY_MARK
        self._value, self._is_copy = values_of(self.probe).tolist(), True

    def check_probe(self) -> None:
        """Code that updates `model.parameters()` by hand would reach the probe, and leave the rows as they are."""
        if self.by_hand or self.follows or self.due or on_trial():
            return
        before, now = self._value, values_of(self.probe).tolist()
        if before is None or before == now:
            self._value = now
        elif self._is_copy:
            raise UnsupportedError(
                "the parameters of a copy of a TieredEmbeddingBag were written, as in an average of weights, and its "
                "rows cannot follow. Average the other modules, and let the averaged model use the table itself."
            )
        elif self.open:
            self._warn()

    def clip(self, most: float) -> None:
        """By value, which is not a factor. So they are summed and clipped now."""
        if (table := self._table()) is None or not self.open or on_trial():
            return
        if table._table.shared:
            raise UnsupportedError("a table that processes share cannot be clipped by value. Use clip_grad_norm_.")
        update = TableUpdate(self.open, self.probe.grad)
        weighed = [pair for pair in zip(update.gradients, update.factors(), strict=True) if pair[1]]
        keys, values = joined(weighed, table.embedding_dim)
        keys, places = rows.distinct(keys)
        self.take()
        self.add(keys, torch.from_numpy(rows.summed(values, places, len(keys), 1.0).clip(-most, most)))

    def add(self, keys: Array, values: torch.Tensor) -> None:
        probe = self.probe
        before = probe.grad
        earlier = self.open if before is not None else tuple(g for g in self.open if g.passed and not self.follows)
        if len(earlier) + sum(len(update.gradients) for update in self.due) >= MAX_UNAPPLIED:
            raise RuntimeError(
                f"a table has {MAX_UNAPPLIED} gradients waiting. Have an optimizer step it, or call its step()."
            )
        self.become(open=(*earlier, Gradient(keys, values, before)))
        unit = _tiny(probe, 0)
        if values.device == probe.device:
            unit = unit + values.sum() * 0  # so that a loss scaler sees an overflow
        self._set_probed(unit if before is None else before + unit)

    def _set_probed(self, grad: torch.Tensor | None) -> None:
        if (owner := calling_owner()) is not None:
            undo = functools.partial(setattr, self.probe, "grad", self.probe.grad)
            owner.record(lambda recorder: recorder.journal.add(undo))
        self.probe.grad = grad

    def take(self) -> TableUpdate:
        """The gradients that no optimizer has stepped for."""
        update = TableUpdate(self.open, self.probe.grad)
        self.become(open=(), asked=False)
        self._set_probed(None)
        return update

    def on_step(self, optimizer: torch.optim.Optimizer, group: dict[str, Any] | None, skipped: bool) -> None:
        """`group` is the one that holds the probe."""
        if group is None:
            self.become(open=tuple(g._replace(passed=True, skipped=g.skipped or skipped) for g in self.open))
            self._warn_if_forgotten()
            return
        update, first = self.take(), group.get("max_lr", group.get(probes.FIRST_RATE))
        scale = 1 / float(getattr(optimizer, "grad_scale", None) or 1)
        if not skipped:
            schedule = float(group["lr"]) / float(first) if first else 1.0
            self.become(due=(*self.due, update._replace(scale=scale, schedule=schedule)))

    def _warn_if_forgotten(self) -> None:
        if self.by_hand or self.follows or self.due:
            return
        if 0 < self._unstepped < len(self.open):
            self._warn()
        self._unstepped = self._unstepped or len(self.open)

    def _warn(self) -> None:
        if self._unstepped != math.inf:
            self._unstepped = math.inf
            warnings.warn(
                "a TieredEmbeddingBag is not being trained. Give its parameters to a torch.optim.Optimizer, call its "
                "step() after backward, or freeze it with requires_grad_(False).",
                stacklevel=1,
            )

    def after_step(self) -> None:
        if self.follows and (table := self._table()) is not None:
            table._catch_up()

    def on_skip(self) -> None:
        self.become(open=tuple(gradient._replace(skipped=True) for gradient in self.open))


def joined(weighed: Sequence[tuple[Gradient, float]], width: int) -> tuple[Array, Array]:
    """The keys and the values of gradients, each times its factor."""
    keys = np.concatenate([np.empty(0, np.int64), *(gradient.keys for gradient, _ in weighed)])
    with np.errstate(invalid="ignore", over="ignore"):
        parts = [values_of(gradient.values)[: len(gradient.keys)] * np.float32(factor) for gradient, factor in weighed]
    return keys, np.concatenate([np.empty((0, width), np.float32), *parts])


def _tiny(probe: torch.Tensor, position: int) -> torch.Tensor:
    return torch.eye(2, dtype=probe.dtype, device=probe.device)[position] * UNIT


def _save_attribute(target: Waiting, name: str, recorder: Any) -> None:
    recorder.journal.save_attribute(target, name)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    probes.ON_SKIP.append(_on_skip)
    private.wrap_value_clipping(_clip_by_value)


def _clip_by_value(original: Any, parameters: Any, clip_value: float, *args: Any, **kwargs: Any) -> Any:
    """Our tables' gradients come first, since the probe's must be as it was."""
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    for waiting in _live():
        if any(param is waiting.probe for param in parameters):
            waiting.clip(float(clip_value))
    return original(parameters, clip_value, *args, **kwargs)


def _after_step(*_: Any) -> None:
    for waiting in _live():
        waiting.after_step()


def _on_skip() -> None:
    for waiting in _live():
        waiting.on_skip()


def _live() -> list[Waiting]:
    return [waiting for waiting in list(_TABLES.values()) if waiting._table() is not None]


def _before_step(optimizer: torch.optim.Optimizer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """With a closure, the gradients are there only once that has run."""
    probes.note_step()
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not (tables := _live()) or not callable(closure):
        _on_step(optimizer, tables)
        return None
    earlier = [waiting.due for waiting in tables]

    def run() -> Any:
        loss = closure()
        for waiting, due in zip(tables, earlier, strict=True):
            if waiting.open and len(waiting.due) > len(due):  # of a closure's calls, the last counts
                waiting.become(due=due)
        _on_step(optimizer, tables)
        return loss

    return ((args[0], run, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": run})


def _on_step(optimizer: torch.optim.Optimizer, tables: list[Waiting]) -> None:
    if tables := [waiting for waiting in tables if waiting.open or waiting.asked]:
        groups = {id(param): group for group in optimizer.param_groups for param in group["params"]}
        skipped = bool(getattr(optimizer, "found_inf", False))  # a fused optimizer is left to skip by itself
        for waiting in tables:
            waiting.on_step(optimizer, groups.get(id(waiting.probe)), skipped)


class Rows(torch.autograd.Function):
    """Keeps their gradient. Under `compile` it has no values yet."""

    @staticmethod
    def forward(ctx: Any, table: Any, keys: Array, found: list[torch.Tensor], probe: torch.Tensor) -> Any:
        ctx.table, ctx.keys = table, keys
        return found.pop()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        waiting = ctx.table._waiting
        with torch.no_grad():
            if not private.will_accumulate(ctx.next_functions[0][0]):
                waiting.become(asked=True)
                return None, None, None, _tiny(waiting.probe, 1)  # which is refused if it becomes the `.grad`
            waiting.add(ctx.keys, grad.detach())
            return None, None, None, torch.zeros_like(waiting.probe)
