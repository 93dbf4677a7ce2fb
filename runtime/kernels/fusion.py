"""Run a region as kernels that Inductor compiles, once for all the layers that share it.

Inductor plans its own memory. So its code is read before it first runs, and is used only if all that it allocates
fits what the plan set aside. Otherwise the region runs op by op, which always does.
"""

from __future__ import annotations

import ast
import functools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from partitioner.runtime import private
from partitioner.runtime.spec import ops
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.regions import Number, Region, evaluate
from partitioner.runtime.spec.tensor_layout import TensorLayout, rounded

MAX_REGIONS = 1024  # that one process compiles
MAX_VARIANTS = 4  # of one region, for different numbers
THREAD_NAME = "partitioner-compiler"

Kernel = Callable[..., Sequence[torch.Tensor]]
Empty = Callable[[TensorLayout], torch.Tensor]
COUNTS: Counter[str] = Counter()  # regions that were "compiled" or "declined"
_RUNNING = threading.local()
KERNELS: dict[Hashable, _Variants] = {}


def compiling() -> bool:
    """Whether this thread is the compiler's."""
    return threading.current_thread().name.startswith(THREAD_NAME)


@functools.cache
def prepare(device: torch.device) -> None:
    """Check for a compiler, and load it."""
    if device.type == "cpu" and not private.has_cpp_compiler():
        raise UnsupportedError(
            "fuse=True needs a C++ compiler on the CPU, and Inductor found none. Install g++, name one in the CXX "
            "environment variable, or leave fuse off."
        )


def in_use() -> bool:
    return bool(prepare.cache_info().currsize)


@ops.fused.kernel
def fused(region: Region, operands: list[torch.Tensor], numbers: list[Any], empty: Empty | None = None) -> list[Any]:
    """The region's outputs and then its scratch, so that ledgers count it. `empty` gives memory on the CPU."""
    device, layouts = operands[0].device, [region.results[result] for result in region.outputs]
    key = region, device, torch.get_num_threads(), torch.get_default_dtype()
    variants = KERNELS.get(key)
    if variants is None and len(KERNELS) < MAX_REGIONS:
        variants = KERNELS[key] = _Variants(region, device)
    elif variants is None:
        warnings.warn(
            f"fuse=True has compiled {MAX_REGIONS} regions, so new ones run op by op. Each new shape has its own: "
            "pad batches to a few lengths.",
            stacklevel=1,
        )
    kernel, scalars = variants.find(numbers) if variants else (None, [])
    _RUNNING.empty = empty
    try:
        results = evaluate(region, operands, numbers) if kernel is None else kernel(*operands, *scalars)
    finally:
        _RUNNING.empty = None
    outputs = [result.contiguous().as_strided(*layout[1:3]) for result, layout in zip(results, layouts, strict=True)]
    return [*outputs, torch.empty(region.scratch_bytes, dtype=torch.uint8, device=device)]


def _allocate(shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    empty: Empty | None = getattr(_RUNNING, "empty", None)
    return (
        empty(TensorLayout(dtype, shape, stride))
        if empty
        else torch.empty_strided(shape, stride, dtype=dtype, device="cpu")
    )


class _Variants:
    """Numbers are compiled in, since `x ** 2` is no general power. One that is seen to change becomes an input."""

    def __init__(self, region: Region, device: torch.device) -> None:
        self.region, self.device = region, device
        self.kernels: dict[Hashable, Kernel | None] = {}
        self.first: list[str] | None = None
        self.lifted: set[int] = set()
        leaves = (leaf for node in region.nodes for leaf in node.leaves())
        self.liftable = {leaf.position for leaf in leaves if type(leaf) is Number and leaf.liftable}

    def find(self, numbers: list[Any]) -> tuple[Kernel | None, list[torch.Tensor]]:
        texts = ["" if isinstance(number, torch.Tensor) else repr(number) for number in numbers]
        self.first = self.first or texts
        self.lifted.update(i for i in self.liftable if texts[i] != self.first[i])
        given = [
            torch.tensor(number, dtype=torch.float64) if i in self.lifted and type(number) is float else number
            for i, number in enumerate(numbers)
        ]
        key = tuple((TensorLayout.of(n), n.device) if isinstance(n, torch.Tensor) else repr(n) for n in given)
        if key not in self.kernels and len(self.kernels) < MAX_VARIANTS:
            # On a new thread no mode or guard of the step is on, even if a sync has interrupted its backward pass.
            with ThreadPoolExecutor(1, THREAD_NAME) as thread:
                self.kernels[key] = thread.submit(self._compile, given, torch.get_num_threads()).result()
            COUNTS["declined" if self.kernels[key] is None else "compiled"] += 1
        return self.kernels.get(key), [number for number in given if isinstance(number, torch.Tensor)]

    def _compile(self, numbers: list[Any], threads: int) -> Kernel | None:
        region = self.region
        inputs = [(layout, self.device) for layout in region.operands]
        inputs += [(TensorLayout.of(number), number.device) for number in numbers if isinstance(number, torch.Tensor)]

        def function(*tensors: torch.Tensor) -> list[torch.Tensor]:
            scalars = iter(tensors[len(region.operands) :])
            results = evaluate(region, tensors, [next(scalars) if isinstance(n, torch.Tensor) else n for n in numbers])
            return [result.contiguous() for result in results]

        try:
            kernel, source = private.inductor(function, inputs, threads, _allocate)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:200]
            warnings.warn(f"Inductor could not compile {region!r}, which will run op by op: {reason}", stacklevel=1)
            return None
        allowed = region.scratch_bytes + sum(rounded(region.results[result].end_bytes) for result in region.outputs)
        return kernel if allocated_bytes(source) <= allowed else None


def allocated_bytes(source: str) -> float:
    """All that Inductor's code allocates. That is without limit if it calls an op, whose memory it does not show."""
    total = 0
    tree = ast.parse(source)
    bodies = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    entries = [body for body in bodies if body.name == "call" or body.name.startswith("partition_")]
    for call in (node for body in entries for node in ast.walk(body) if isinstance(node, ast.Call)):
        name = ast.unparse(call.func)
        if name.startswith("empty_strided"):
            shape, stride = map(ast.literal_eval, call.args[:2])
            dtype = getattr(torch, ast.unparse(call.args[2]).removeprefix("torch."))
            total += rounded(TensorLayout(dtype, shape, stride).end_bytes)
        elif name.startswith(("torch.ops.", "aten.", "extern_kernels.")):
            return float("inf")
    return total if entries else float("inf")
