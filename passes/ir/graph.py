"""The storage-level IR.

A value is one version of one storage. Views have no node: an operand names a value and a layout. An op
that writes in place takes over the old version's memory and makes a new version.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from partitioner.passes.ir.op_info import LOOKUP, RUNNING_STATISTICS, Facts, facts
from partitioner.runtime.spec.arguments import ShapeOf
from partitioner.runtime.spec.coding import Coding
from partitioner.runtime.spec.ops import add_rows
from partitioner.runtime.spec.tensor_layout import TensorLayout, rounded

_FUSIBLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bool, torch.int32, torch.int64)


class Phase(enum.IntEnum):
    """The part of a training step that an op belongs to."""

    FORWARD = 0
    BACKWARD = 1
    UPDATE = 2


class Ref(NamedTuple):
    """An operand or a result: a value's name, and how the op views its bytes."""

    value: int
    layout: TensorLayout


class Input(NamedTuple):
    """A number that is given at run time, such as a learning rate."""

    position: int
    op: int | None = None  # whose number it is, in an op that stands for several


def packed(name: int) -> int:
    """The name of a value's quantized twin, and the reverse."""
    return ~name


TEMPORARY = 1 << 40  # values that a pass adds are named from here on. None outlasts its schedule.


def value_name(name: int) -> str:
    return f"t{name - TEMPORARY}" if name >= TEMPORARY else f"v{name}" if name >= 0 else f"q{~name}"


@dataclass(frozen=True, slots=True)
class Value:
    """One version of one storage."""

    nbytes: int
    dtype: torch.dtype
    label: str = ""
    lent: bool = False  # one of the user's plain tensors: it cannot move, and is counted apart
    weight: bool = False
    coding: Coding | None = None  # its bytes are codes for the values that its tensors show
    trips: int = 1  # of the loop in which it is made anew each time
    box: TensorLayout | None = None  # for a window that is not one run: its bytes in the whole

    def coded(self, coding: Coding) -> Value:
        return replace(self, nbytes=coding.rows.end_bytes, dtype=torch.uint8, coding=coding)

    @property
    def exact(self) -> Value:
        """What it stands for."""
        coding = self.coding
        return self if coding is None else replace(self, nbytes=coding.flat.end_bytes, dtype=coding.dtype, coding=None)

    @property
    def moved_bytes(self) -> int:
        """By one instruction that transfers it."""
        return self.nbytes * self.trips

    @property
    def size(self) -> int:
        """What it adds to device memory."""
        return 0 if self.lent else rounded(self.nbytes)


def refs_in(tree: Any) -> Iterator[Ref]:
    for item in tree:
        if type(item) is Ref:
            yield item
        elif type(item) is list:
            yield from refs_in(item)


def map_refs(function: Callable[[Ref], Any], item: Any) -> Any:
    if type(item) is list:
        return [map_refs(function, inner) for inner in item]
    return function(item) if type(item) is Ref else item


@dataclass(eq=False)
class Op:
    """One call of a kernel, with the values that it reads, makes and overwrites.

    It is never changed. It is not `frozen` only because a frozen one is slower to make.
    """

    index: int  # its place on the tape of its micro-batch; -1 for an op that a pass added
    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: tuple[Ref | None, ...]  # one entry per result; None where that is no new storage
    writes: tuple[tuple[int, int], ...] = ()  # (version before, version after)
    phase: Phase = Phase.FORWARD
    module: str = ""
    source: str = ""
    flags: Any = None
    random: bool = False
    stage: int = 0  # how many syncs ran before it
    done: bool = False  # it ran at an earlier sync, and is here as the recipe of a dropped value
    movable: bool = False  # it may run on the CPU
    covers: tuple[int, ...] | None = None  # for an op that a rewrite made: the recorded ops that end with it
    inner: tuple[Op, ...] = ()  # for an op that stands for several, which run in chunks
    folded: bool = False  # it is one of those, and is here only as a recipe that nothing will call for
    scratch_model: Callable[[Op], int] | None = None  # of the device that it is planned for
    recorded: tuple[Any, ...] = ()  # its target, arguments and results as the tape has them
    compiled: bool = False  # it comes from a function that the user has given to `torch.compile`
    trips: int = 1  # of the loop that it is in

    @cached_property
    def as_recorded(self) -> bool:
        """Whether no pass has changed what it calls, or on what."""
        now = self.target, self.args, self.kwargs, self.outputs
        return bool(self.recorded) and all(map(operator.is_, self.recorded, now))

    @cached_property
    def sources(self) -> frozenset[int]:
        """The recorded ops that have a part in it."""
        return frozenset([self.index, *self.completes]).union(*(op.sources for op in self.inner))

    @property
    def completes(self) -> tuple[int, ...]:
        return (self.index,) if self.covers is None else self.covers

    @cached_property
    def facts(self) -> Facts:
        return facts(self.target)

    @cached_property
    def scratch(self) -> int:
        """The bytes that it takes while it runs on the device, beside its operands and results."""
        return self.scratch_model(self) if self.scratch_model else 0

    def evaluate(self, formula: Callable[..., float], **more: Any) -> float:
        """Call a function with the op's arguments. Its tensors are on `meta`, and a run-time input is None."""

        def shown(arg: Any) -> Any:
            if type(arg) in (Ref, ShapeOf):
                return torch.empty_strided(arg.layout.shape, arg.layout.stride, dtype=arg.layout.dtype, device="meta")
            return list(map(shown, arg)) if type(arg) is list else None if type(arg) is Input else arg

        return formula(*map(shown, self.args), **{k: shown(v) for k, v in {**self.kwargs, **more}.items()})

    def argument(self, name: str, default: Any = None) -> Any:
        position = self.facts.arguments.index(name) if name in self.facts.arguments else len(self.args)
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @cached_property
    def refs(self) -> tuple[Ref, ...]:
        return tuple(refs_in([*self.args, *self.kwargs.values()]))

    @cached_property
    def operands(self) -> tuple[Ref, ...]:
        """Its `refs` but the last, that are `out=` tensors."""
        return self.refs[: len(self.refs) - len([*refs_in(map(self.argument, self.facts.outs))])]

    @cached_property
    def reads(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(ref.value for ref in self.refs))

    @cached_property
    def fresh(self) -> tuple[int, ...]:
        """The values that need new memory."""
        return tuple(ref.value for ref in self.outputs if ref is not None)

    @cached_property
    def makes(self) -> tuple[int, ...]:
        return self.fresh + tuple(new for _, new in self.writes)

    @cached_property
    def replay(self) -> Op | None:
        """The op to run for a recomputation, if there is one."""
        if not self.facts.replayable:
            return None
        if self.facts.batch_norm and self.writes:
            args = tuple(None if i in RUNNING_STATISTICS else arg for i, arg in enumerate(self.args))
            return replace(self, args=args, writes=())
        return self

    @cached_property
    def fusible(self) -> bool:
        """Whether a compiler may merge it with its neighbours. Integer arithmetic may raise, so it is left alone."""
        if not self.facts.fusible or self.random or self.movable:
            return False
        results = [ref.layout for ref in self.outputs if ref is not None]
        layouts = [*(ref.layout for ref in self.refs), *results]
        return (
            any(layout.dtype.is_floating_point for layout in layouts)
            and all(layout.dtype in _FUSIBLE_DTYPES and layout.numel and not layout.neg for layout in layouts)
            and all(layout.dense and not layout.offset for layout in results)
        )

    @property
    def on_few_rows(self) -> bool:
        """Whether it reads or updates some rows of a table whose gradient is sparse, its first operand."""
        sparse = self.target is add_rows or (self.target is LOOKUP and self.args[4:] == (True,))
        return sparse and type(self.args[0]) is Ref

    def describe(self) -> str:
        where = ", ".join(filter(None, (self.module, self.source)))
        return f"{self.facts.name} ({where})" if where else self.facts.name

    def __str__(self) -> str:
        made = [f"{value_name(ref.value)}: {ref.layout}" for ref in self.outputs if ref is not None]
        made += [f"{value_name(new)} over {value_name(old)}" for old, new in self.writes]
        operands = ", ".join(value_name(ref.value) for ref in self.refs)
        return f"{', '.join(made) or '_'} = {self.facts.name}({operands})"


@dataclass(frozen=True, eq=False)
class Graph:
    """Ops in an order in which they can run, their values by name, and which of those outlast them."""

    values: Mapping[int, Value]
    ops: tuple[Op, ...]
    live: frozenset[int]  # someone can still reach these afterwards
    needed: frozenset[int]  # of those, the ones that must then exist: a recipe is not enough
    deliver: frozenset[int] = frozenset()  # of those, the ones that must be on the device

    @cached_property
    def producer(self) -> dict[int, Op]:
        return {name: op for op in self.ops for name in op.makes}

    @cached_property
    def readers(self) -> dict[int, list[Op]]:
        readers: dict[int, list[Op]] = {name: [] for name in self.values}
        for op in self.ops:
            for name in op.reads:
                readers[name].append(op)
        return readers

    @cached_property
    def storage(self) -> dict[int, int]:
        """Each value's first version."""
        first = {name: name for name in self.values}
        for op in self.ops:
            for old, new in op.writes:
                first[new] = first[old]
        return first

    @cached_property
    def sizes(self) -> dict[int, int]:
        return {name: value.size for name, value in self.values.items()}

    def working_set(self, op: Op) -> int:
        sizes = self.sizes
        return sum(sizes[name] for name in op.reads) + sum(sizes[name] for name in op.fresh) + op.scratch

    @cached_property
    def position(self) -> dict[Op, int]:
        return {op: i for i, op in enumerate(self.ops)}

    @cached_property
    def overwriter(self) -> dict[int, Op]:
        return {old: op for op in self.ops for old, _ in op.writes}

    def __str__(self) -> str:
        given = (name for name in self.values if name not in self.producer)
        lines = [f"{value_name(n)} = input({self.values[n].nbytes} bytes)" for n in given]
        lines += [f"{op}  # {op.phase.name.lower()}{', done' * op.done}" for op in self.ops]
        return "\n".join([*lines, f"return {', '.join(map(value_name, sorted(self.live)))}"])
