"""An embedding table with any 64-bit keys, which may be larger than RAM."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import numbers
import os
import warnings
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook

from partitioner import files, saved_tables
from partitioner.driver.owner import calling_owner
from partitioner.layouts import Layout
from partitioner.nn.checks import number, whole_number
from partitioner.options import parse_budget, parse_directory
from partitioner.runtime import memory, private
from partitioner.runtime.errors import UnsupportedError
from partitioner.runtime.tables.rows import OPTIMIZERS, Array, Rates, Spec, distinct
from partitioner.trace.tensor import Managed, read

if TYPE_CHECKING:
    from partitioner.runtime.tables.table import Table

MAX_WIDTH = 1 << 16
MAX_UNAPPLIED = 4096  # backward passes
_MODES = ("sum", "mean", "max")
_KEYS = (torch.int64, torch.uint64, torch.int32, torch.uint32)
_STATE = "_extra_state"


def _tables() -> Any:
    return importlib.import_module("partitioner.runtime.tables.table")  # it loads RocksDB


class TieredEmbeddingBag(torch.nn.Module):
    """`torch.nn.EmbeddingBag` by key. It is its own optimizer: call `step` after backward.

    A batch's rows go to the device that its keys are on, frequent rows stay in RAM, and the rest are on disk.
    """

    embedding_dim: int
    mode: str
    lr: float
    betas: tuple[float, float]
    eps: float
    _lookups: int
    _distinct: int
    _waiting: _Waiting

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: str = "mean",
        optimizer: str = "adagrad",
        lr: float = 0.05,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        init_scale: float | None = None,
        seed: int = 0,
        ram_budget: int | str = "1GiB",
        spill_dir: str | os.PathLike[str] | None = None,
        layout: Layout | None = None,
    ) -> None:
        super().__init__()
        for name, given, known in (("mode", mode, _MODES), ("optimizer", optimizer, OPTIMIZERS)):
            if given not in known:
                raise ValueError(f"there is no {name} {str(given)[:60]!r}. {files.choices(str(given), known)}")
        if not isinstance(seed, numbers.Integral) or not 0 <= seed < 1 << 63:
            raise ValueError(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}.")
        if not isinstance(layout, Layout | None):
            raise TypeError(f"layout must be a partitioner.Layout, not a {type(layout).__name__}.")
        self.embedding_dim, self.mode = whole_number("embedding_dim", embedding_dim, MAX_WIDTH), mode
        self.lr, self.betas, self.eps = lr, betas, eps
        self._rates()
        scale = embedding_dim**-0.5 if init_scale is None else number("init_scale", init_scale)
        ram = parse_budget(ram_budget, "ram_budget").resolve(memory.system_bytes()[0]) or memory.share_bytes()
        spec, tables = Spec(self.embedding_dim, optimizer, int(seed), scale), _tables()
        spreads = layout is not None and layout._mesh().world + layout.servers > 1
        line = tables.jobs_line(layout.servers) if layout and spreads else tables.own_line()
        self._table: Table = tables.Table(tables.Setup(spec, ram, parse_directory(spill_dir)), line)
        self._waiting = _Waiting()
        _never_stepped()[self._waiting] = 0
        self._lookups = self._distinct = 0

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, mode={self.mode!r}, optimizer={self._table.spec.optimizer!r}, lr={self.lr}"

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        owner = calling_owner()
        if (
            owner is not None
            and owner.recorder.replicas is not None
            and not self._table.shared
            and not owner.recorder.dry
        ):
            raise UnsupportedError("each process would train a table of its own. Give the table the step's layout=.")
        keys, places = distinct(_keys(input))
        weights = np.zeros((_padded(len(keys)), self.embedding_dim), np.float32)
        weights[: len(keys)] = self._table.look_up(keys)
        self._lookups, self._distinct = self._lookups + len(places), self._distinct + len(keys)
        rows = _on_device(weights, input.device)
        if torch.is_grad_enabled():
            anchor = torch.empty(0, device=input.device, requires_grad=True)
            rows = _Rows.apply(self._waiting, keys, [rows], anchor)  # type: ignore[no-untyped-call]
        positions = torch.from_numpy(places).view(input.shape).to(input.device)
        offsets = None if offsets is None else offsets.long()
        return functional.embedding_bag(positions, rows, offsets, mode=self.mode, per_sample_weights=per_sample_weights)

    def prefetch(self, input: torch.Tensor) -> None:
        """Start bringing a later batch's rows into RAM. Call it after this batch's forward."""
        self._table.warm(distinct(_keys(input))[0])

    def step(self, grad_scale: float = 1.0) -> None:
        """Apply and forget the gradients since the last step, times `grad_scale`. It returns while that goes on."""
        rates, scale, owner = self._rates(), number("grad_scale", float(grad_scale)), calling_owner()
        if owner is None or not owner.recorder.on_trial:
            keys = np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in self._waiting.gradients)])
            parts = [_values(grad)[: len(own)] for own, grad in self._waiting.gradients]
            self._table.update(
                keys, np.concatenate([np.empty((0, self.embedding_dim), np.float32), *parts]), scale, rates
            )
            self._waiting.gradients = ()  # for good, whatever becomes of the step
        self.zero_grad()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget them without applying them. A parent module's `zero_grad` does not call this."""
        _never_stepped().pop(self._waiting, None)
        self._waiting.become(())

    def hit_rates(self, reset: bool = False) -> dict[str, float]:
        """Where lookups found their rows: in the same batch already, in RAM, on disk, or nowhere yet."""
        served = self._table.served(reset)
        again = 1 - self._distinct / self._lookups if self._lookups else 0.0
        if reset:
            self._lookups = self._distinct = 0
        return {"device": again} | {t: (1 - again) * served[t] / max(served.total(), 1) for t in ("ram", "disk", "new")}

    def _rates(self) -> Rates:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError("betas must be a pair of numbers.")
        if not number("eps", self.eps):
            raise ValueError("eps must be more than 0, or a row with no gradient would become NaN.")
        first, second = (number("betas", beta, below=1) for beta in self.betas)
        return Rates(number("lr", self.lr), first, second, float(self.eps))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """With `keep_vars` the entry is the table itself, and otherwise a copy of its rows."""
        state = super().state_dict(*args, **kwargs)
        entry = self._table if kwargs.get("keep_vars") else saved_tables.copy_of(self._table)
        state[kwargs.get("prefix", "") + _STATE] = entry
        return state

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        saved_tables.load(self._table, state)
        self._waiting.become(())

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UnsupportedError(
            "a TieredEmbeddingBag cannot be copied or pickled. Save it with partitioner.checkpoint.save."
        )


def serve(layout: Layout) -> None:
    """In a server: hold rows for the job's tables, and return when the processes that train have ended."""
    if not layout.is_server:
        raise ValueError("only the last layout.servers processes of a job serve. Call this where layout.is_server.")
    _tables().jobs_line(layout.servers).rounds.serve()


class _Waiting:
    gradients: tuple[tuple[Array, torch.Tensor], ...] = ()

    def become(self, gradients: tuple[tuple[Array, torch.Tensor], ...]) -> None:
        """A compiled step that is undone undoes this too."""
        if (owner := calling_owner()) is not None:
            owner.record(lambda recorder: recorder.journal.save_attribute(self, "gradients"))
        self.gradients = gradients


@functools.cache
def _never_stepped() -> weakref.WeakKeyDictionary[_Waiting, int]:
    """For each such table, how many gradients it had when an optimizer first stepped beside some."""
    tables: weakref.WeakKeyDictionary[_Waiting, int] = weakref.WeakKeyDictionary()

    def check(*_: Any) -> None:
        for waiting, before in list(tables.items()):
            if not before:
                tables[waiting] = len(waiting.gradients)
            elif len(waiting.gradients) > before:
                del tables[waiting]
                warnings.warn(
                    "a TieredEmbeddingBag is not being trained: no optimizer or trainer sees its rows. Call its step() "
                    "beside the optimizer's, or call it under no_grad to freeze it.",
                    stacklevel=3,
                )

    register_optimizer_step_pre_hook(check)
    return tables


class _Rows(torch.autograd.Function):
    """Keeps their gradient for `step`. Under `compile` it has no values yet."""

    @staticmethod
    def forward(ctx: Any, waiting: _Waiting, keys: Array, rows: list[torch.Tensor], anchor: torch.Tensor) -> Any:
        ctx.waiting, ctx.keys = waiting, keys
        return rows.pop()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if len(ctx.waiting.gradients) >= MAX_UNAPPLIED:
            raise RuntimeError(
                f"a table has {MAX_UNAPPLIED} gradients waiting. Call its step() beside the optimizer's."
            )
        ctx.waiting.become((*ctx.waiting.gradients, (ctx.keys, grad.detach())))
        return None, None, None, None


def _on_device(weights: Array, device: torch.device) -> torch.Tensor:
    """Under `compile` they wait on the host until the plan fetches them, and have the module's name there."""
    rows, owner = torch.from_numpy(weights), calling_owner()
    if owner is None or owner.device.reported != device:
        return rows.to(device)
    copy: Managed = owner.record(lambda recorder: recorder.copy_in(rows))
    label = ".".join([*owner.recorder.origins.stack[-1:], "rows"])
    copy._cell.version.value = dataclasses.replace(copy._cell.version.value, label=label)
    return copy


def _padded(count: int) -> int:
    """One of four sizes in each doubling, so that steps share plans."""
    unit = 1 << max(count.bit_length() - 3, 4)
    return max(-(-count // unit), 1) * unit


def _values(tensor: torch.Tensor) -> Array:
    owner = calling_owner()
    if isinstance(tensor, Managed):
        tensor = read(tensor)
    elif owner is not None and owner.recorder.ownership.lent_cell(tensor):
        tensor = read(tensor.clone())  # type: ignore[arg-type]
    with private.unrecorded():
        return tensor.detach().cpu().numpy()


def _keys(input: torch.Tensor) -> Array:
    if not isinstance(input, torch.Tensor) or input.dtype not in _KEYS:
        kind = input.dtype if isinstance(input, torch.Tensor) else type(input).__name__
        raise TypeError(f"a table's keys must be a tensor of 32- or 64-bit integers, not {kind}.")
    return _values(input).astype(np.int64).ravel()
