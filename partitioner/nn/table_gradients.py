"""A table's gradients, from backward until they are applied.

Its rows are no parameters, so it has a probe: a parameter of one element, whose gradient grows by a tiny amount with
each of the table's. Whatever is then done to the model's gradients shows in the probe's, be it unscaling, clipping or
zeroing, and is done to the table's too. An optimizer that holds the probe applies them.
"""

from __future__ import annotations

import functools
import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from partitioner.driver import probes
from partitioner.driver.owner import calling_owner
from partitioner.runtime.tables.rows import Array

UNIT = 2.0**-40  # too small to count in a norm
MAX_UNAPPLIED = 4096  # lookups
_TABLES: weakref.WeakValueDictionary[int, Waiting] = weakref.WeakValueDictionary()  # in the order of their making


class Gradient(NamedTuple):
    keys: Array
    values: torch.Tensor
    before: torch.Tensor | None  # the probe's gradient
    passed: bool = False  # some optimizer has stepped since, so the `zero_grad` after that step spares it
    skipped: bool = False  # a loss scaler has skipped a step since


class Update(NamedTuple):
    """The gradients of one step."""

    gradients: tuple[Gradient, ...]
    probed: torch.Tensor | None  # the probe's gradient after them
    scale: float = 1.0  # that the optimizer was to unscale by itself
    schedule: float = 1.0  # the share of its learning rate that a scheduler had left

    def factors(self, value: Callable[[torch.Tensor], float]) -> list[float]:
        """What each gradient has been multiplied by."""
        factors, factor, after = [], self.scale, self.probed
        for gradient in reversed(self.gradients):
            before = 0.0 if gradient.before is None else value(gradient.before)
            if factor:  # what overflowed and was then zeroed is history
                factor *= 0.0 if after is None or not (now := value(after)) else now / (before + UNIT)
            factors.append(factor)
            after = gradient.before
        return factors[::-1]


class Waiting:
    open: tuple[Gradient, ...] = ()
    due: tuple[Update, ...] = ()  # an optimizer that holds the probe has stepped
    by_hand = False  # the user calls the table's `step`, so an optimizer only notes what is due
    follows = False  # optimizers' steps are known to be the table's

    def __init__(self, table: Any) -> None:
        self._table = weakref.ref(table)
        self._unstepped: float = 0  # the gradients that it had when some other optimizer first stepped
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

    def add(self, keys: Array, values: torch.Tensor) -> None:
        probe = self.probe
        before = probe.grad
        earlier = self.open if before is not None else tuple(g for g in self.open if g.passed and not self.follows)
        if len(earlier) + sum(len(update.gradients) for update in self.due) >= MAX_UNAPPLIED:
            raise RuntimeError(
                f"a table has {MAX_UNAPPLIED} gradients waiting. Have an optimizer step it, or call its step()."
            )
        self.become(open=(*earlier, Gradient(keys, values, before)))
        unit = torch.full_like(probe, UNIT)
        if values.device == probe.device:
            unit = unit + values.sum() * 0  # so that a loss scaler sees an overflow
        self._set_probed(unit if before is None else before + unit)

    def _set_probed(self, grad: torch.Tensor | None) -> None:
        if (owner := calling_owner()) is not None:
            undo = functools.partial(setattr, self.probe, "grad", self.probe.grad)
            owner.record(lambda recorder: recorder.journal.add(undo))
        self.probe.grad = grad

    def take(self) -> Update:
        """The gradients that no optimizer has stepped for."""
        update = Update(self.open, self.probe.grad)
        self.become(open=())
        self._set_probed(None)
        return update

    def on_step(self, optimizer: torch.optim.Optimizer, group: dict[str, Any] | None, skipped: bool) -> None:
        """`group` is the one that holds the probe."""
        if group is None:
            self.become(open=tuple(g._replace(passed=True, skipped=g.skipped or skipped) for g in self.open))
            self._warn_if_forgotten()
            return
        update, first = self.take(), group.get("max_lr", group.get("initial_lr"))
        scale = 1 / float(getattr(optimizer, "grad_scale", None) or 1)
        if not skipped:
            schedule = float(group["lr"]) / float(first) if first else 1.0
            self.become(due=(*self.due, update._replace(scale=scale, schedule=schedule)))

    def _warn_if_forgotten(self) -> None:
        if self.by_hand or self.follows or self.due:
            return
        if 0 < self._unstepped < len(self.open):
            self._unstepped = math.inf
            warnings.warn(
                "a TieredEmbeddingBag is not being trained. Give its parameters to the optimizer, call its step() "
                "beside the optimizer's, or freeze it with requires_grad_(False).",
                stacklevel=5,
            )
        self._unstepped = self._unstepped or len(self.open)

    def after_step(self) -> None:
        if self.follows and (table := self._table()) is not None:
            table._catch_up()

    def on_skip(self) -> None:
        self.become(open=tuple(gradient._replace(skipped=True) for gradient in self.open))


def _save_attribute(target: Waiting, name: str, recorder: Any) -> None:
    recorder.journal.save_attribute(target, name)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    probes.ON_SKIP.append(_on_skip)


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
    if tables := [waiting for waiting in tables if waiting.open]:
        groups = {id(param): group for group in optimizer.param_groups for param in group["params"]}
        skipped = bool(getattr(optimizer, "found_inf", False))  # a fused optimizer is left to skip by itself
        for waiting in tables:
            waiting.on_step(optimizer, groups.get(id(waiting.probe)), skipped)


class Rows(torch.autograd.Function):
    """Keeps their gradient. Under `compile` it has no values yet."""

    @staticmethod
    def forward(ctx: Any, table: Any, keys: Array, rows: list[torch.Tensor], probe: torch.Tensor) -> Any:
        ctx.table, ctx.keys = table, keys
        return rows.pop()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        with torch.no_grad():
            ctx.table._waiting.add(ctx.keys, grad.detach())
            return None, None, None, torch.zeros_like(ctx.table.probe)
