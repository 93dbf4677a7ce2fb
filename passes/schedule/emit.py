"""Print a schedule as Python that a person can read and step through."""

from __future__ import annotations

import keyword
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from partitioner.passes.ir.graph import Input, Op, Ref, value_name
from partitioner.passes.ir.op_info import LOOKUP
from partitioner.passes.ir.program import Step
from partitioner.passes.schedule.build import Schedule
from partitioner.passes.schedule.instructions import ROUTES, Finish, Instruction, Move, RecordEvent
from partitioner.passes.tiling.frames import close_windows, open_windows, terms_of
from partitioner.runtime.spec import schemas
from partitioner.runtime.spec.arguments import HERE, Framed, ShapeOf
from partitioner.runtime.spec.errors import format_bytes
from partitioner.runtime.spec.flags import Flags
from partitioner.runtime.spec.ops import arrive
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.spec.tensor_layout import TensorLayout

_HEADER = '''def run(rt, slots, k, draws):
    """rt: the machine. k[op]: an op's run-time numbers. draws[op]: its generator state."""'''


@dataclass(frozen=True)
class Code:
    """A schedule as Python, the objects that this names, and the values whose slots it is given."""

    source: str
    constants: Mapping[str, Any]  # the globals that `source` needs
    slots: tuple[int, ...]  # the values that `run` takes, in order


def emit(schedule: Schedule) -> Code:
    writer = Writer(schedule)
    for instruction in schedule.instructions:
        writer.write(instruction)
    return writer.code(_HEADER)


def heading_of(step: Step) -> str:
    kind = "recompute" if step.again else step.op.phase.name.lower()
    return _comment("  ".join(filter(None, (kind, step.op.module, step.op.source))))


def _comment(text: object) -> str:
    """Names and paths are the user's. Escaping keeps each of them on its line, as a comment."""
    return str(text).encode("unicode_escape").decode()


class Writer:
    """Writes the lines of one schedule."""

    def __init__(self, schedule: Schedule) -> None:
        self.values = schedule.program.values
        self.lines: list[str] = []
        self.names: dict[int, None] = {}
        self.constants: dict[str, Any] = {"aten": torch.ops.aten, "torch": torch, "HERE": HERE, "ShapeOf": ShapeOf}
        self.constants |= Queue.__members__
        self.legend: dict[str, str] = {}
        self._layouts: dict[TensorLayout, str] = {}
        self._heading = ""
        self._flags: Any = None
        self._joining = False
        self._loop = 0  # the first line inside the latest one

    def code(self, header: str) -> Code:
        slots = tuple(self.names)
        unpack = [f"[{', '.join(map(value_name, slots))}] = slots"]
        legend = [f"# {name} = {_comment(value)}" for name, value in self.legend.items()]
        body = (f"    {line}" if line else "" for line in unpack + self.lines)
        return Code("\n".join([*legend, header, *body, ""]), self.constants, slots)

    def write(self, instruction: Instruction) -> None:
        if isinstance(instruction, Step):
            self._step(instruction)
        elif isinstance(instruction, Move):
            value = self.values[instruction.value]
            line = f"rt.{instruction.action.value}({self.slot(instruction.value)})"
            if instruction.action in ROUTES:
                line += f"  # {format_bytes(value.nbytes)} {_comment(value.label)}".rstrip()
            self.lines.append(line)
        elif isinstance(instruction, Finish):
            self.lines.append(f"rt.finish({', '.join(map(self.slot, instruction.kept))})")
        elif isinstance(instruction, RecordEvent):
            self.lines.append(f"e{instruction.event} = rt.record({instruction.queue.name})")
        else:
            self.lines.append(f"rt.wait({instruction.queue.name}, e{instruction.event})")

    def set_flags(self, op: Op) -> None:
        if op.flags is not None and op.flags != self._flags:
            self._flags = op.flags
            self.lines.append(f"rt.flags({self._constant('flags', Flags(*op.flags))})")

    def root(self, op: Op) -> str:
        """An expression for the op, if the code is to read its numbers from there. This writer prints them."""
        return ""

    def scratch(self, step: Step) -> str:
        return f"{step.scratch:_}" if step.scratch else ""

    def _step(self, step: Step) -> None:
        op, root = step.op, self.root(step.op)
        if (heading := heading_of(step)) != self._heading:
            self._heading = heading
            self.lines += ["", f"# {heading}"]
        if not step.host:
            self.set_flags(op)
        if step.reuse:
            self.lines.append(f"rt.reuse({op.index}, {self.slot(op.reads[0])}, {self.slot(op.fresh[0])})")
            return
        if op.target is open_windows:
            return self._open(op, root)
        writes = f"writes={self._pairs(op.writes)}"
        if op.target is close_windows:
            if op.trips > 1:
                self.lines[self._loop :] = [line and f"    {line}" for line in self.lines[self._loop :]]
            wholes = ", ".join(self.slot(ref.value) for ref in op.args[0])
            self.lines.append(f"rt.close({op.index}, [{wholes}], {writes})")
            return
        if op.target is arrive:
            self.lines.append(f"rt.arrive({op.index}, [{', '.join(map(self.slot, op.reads))}], {writes})")
            return
        each = (self.argument(arg, op, root and f"{root}.args[{i}]") for i, arg in enumerate(op.args))
        args = f"({''.join(arg + ', ' for arg in each).removesuffix(' ')})"
        if step.host and op.facts.update:
            self.lines.append(f"rt.host_update({op.index}, {args}, {writes}, copy={step.copy})")
            return
        parts = [str(op.index), self._target(op.target), args]
        if op.kwargs:
            named = (f"{k!r}: {self.argument(v, op, root and f'{root}.kwargs[{k!r}]')}" for k, v in op.kwargs.items())
            parts.append(f"{{{', '.join(named)}}}")
        if op.fresh:
            parts.append(f"out={self.argument(list(op.outputs), op, root and f'{root}.outputs')}")
        if op.writes:
            parts.append(writes)
        if op.random:
            parts.append(f"draw=draws[{op.index}]")
        if not (step.host or op.facts.collective) and (scratch := self.scratch(step)):
            parts.append(f"scratch={scratch}")
        if step.host and op.target is LOOKUP:
            parts.append("block=True")
        if step.copy:
            parts.append("keep=True")
        method = "host" if step.host else "start" if op.facts.collective else "launch"
        if step.joined or self._joining:
            method, self._joining = "join", step.joined
            parts += [] if step.joined else ["last=True"]
        self.lines.append(f"rt.{method}({', '.join(parts)})")

    def _open(self, op: Op, root: str) -> None:
        terms, windows = terms_of(op), []
        if op.trips > 1:
            self.lines.append(f"for trip in rt.trips({op.trips}, {self._pairs(terms.carried)}):")
            self._loop, self._flags = len(self.lines), None
        for i, (piece, whole, start) in enumerate(op.args[1]):
            box = f", {self.layout(own)}" if (own := self.values[piece].box) else ""
            first = f"{root}.args[1][{i}].start" if root else self.argument(start, op, "")
            windows.append(f"({self.slot(piece)}, {self.slot(whole)}, {first}{box})")
        written, more = ", ".join(map(self.slot, op.args[2])), ", tears=True" * terms.tears
        self.lines.append(f"rt.open({op.index}, [{', '.join(windows)}], [{written}]{more})")

    def _pairs(self, pairs: Iterable[tuple[int, int]]) -> str:
        return f"[{', '.join(f'({self.slot(old)}, {self.slot(new)})' for old, new in pairs)}]"

    def slot(self, name: int) -> str:
        self.names[name] = None
        return value_name(name)

    def _target(self, target: Any) -> str:
        if isinstance(target, schemas.OpOverload):
            return (
                str(target) if target.namespace == "aten" and _is_dotted(str(target)) else self._constant("op", target)
            )
        self.constants[target.__name__] = target
        return str(target.__name__)

    def argument(self, arg: Any, op: Op, path: str) -> str:
        """`path` leads to it from the op's `root`, if that has one."""
        kind = type(arg)
        if kind is Ref:
            return f"{self.slot(arg.value)}[{self.layout(arg.layout)}]"
        if kind is Framed:
            return f"rt.framed({self.slot(arg.value)}[{self.layout(arg.layout)}], {arg.lasting})"
        if kind is Input:
            return f"k[{op.index if arg.op is None else arg.op}][{arg.position}]"
        if kind is np.ndarray:
            return f"{self._constant('at', arg)}[trip]"
        if kind is ShapeOf:
            return f"ShapeOf({self.layout(arg.layout)})"
        if kind is list:
            return f"[{', '.join(self.argument(item, op, path and f'{path}[{i}]') for i, item in enumerate(arg))}]"
        plain = kind in (int, bool, torch.dtype, torch.layout, torch.memory_format)
        if plain or arg is None or arg is HERE or (kind is float and math.isfinite(arg)):
            return repr(arg)
        return self._constant("c", arg)

    def layout(self, layout: TensorLayout) -> str:
        if layout not in self._layouts:
            name = self._layouts[layout] = f"L{len(self._layouts)}"
            self.constants[name] = layout
            self.legend[name] = f"{layout}, strides {layout.stride}, offset {layout.offset}"
        return self._layouts[layout]

    def _constant(self, prefix: str, value: Any) -> str:
        name = f"{prefix}{len(self.constants)}"
        self.constants[name] = value
        self.legend[name] = f"{value[0]}, {value[1]} and so on" if type(value) is np.ndarray else repr(value)
        return name


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() and not keyword.iskeyword(part) for part in text.split("."))
