"""Read a Triton kernel's source, to learn which of its arguments it may write.

Each variable stands for the arguments that it was worked out from, and a loaded value for none. An argument may be
written if something that stands for it is stored through, or is given to a function that cannot be read. A kernel
that makes pointers of numbers, or uses atomics or assembly, is not vouched for at all.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import textwrap
from collections import defaultdict
from typing import Any

MAX_DEPTH = 8  # of helpers that call helpers
_OPAQUE = ("atomic_", "inline_asm", "extern_", "pointer_type", "globaltimer", "smid")
_DESCRIPTIONS = frozenset(["dtype", "type", "shape"])
_WRITES = frozenset(["store", "scatter", "store_tensor_descriptor"])
_LOADS = frozenset(["load", "load_tensor_descriptor"])


class _Opaque(Exception):
    """The source does not show what the kernel does."""


def function_of(kernel: Any) -> Any:
    """The Python function inside a kernel, its autotuner and its heuristics."""
    while not inspect.isfunction(kernel) and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


def written_by(kernel: Any) -> frozenset[str] | None:
    """The names of those arguments. None unless the kernel is known to do nothing else, and the same each time."""
    wrapper = kernel
    while not inspect.isfunction(wrapper) and hasattr(wrapper, "fn"):
        hooked = any(getattr(config, "pre_hook", None) for config in getattr(wrapper, "configs", ()))
        hooked |= any(getattr(wrapper, name, None) for name in ("user_defined_pre_hook", "user_defined_post_hook"))
        if hooked or getattr(wrapper, "reset_to_zero", None) or getattr(wrapper, "pre_run_hooks", None):
            return None
        wrapper = wrapper.fn
    return _known(wrapper) if inspect.isfunction(wrapper) else None


@functools.lru_cache(maxsize=1024)
def _known(function: Any) -> frozenset[str] | None:
    try:
        return _Reader(function, 0).written()
    except (_Opaque, OSError, SyntaxError):
        return None


class _Reader:
    """Follows the arguments through one function, in no order, until nothing more is found."""

    def __init__(self, function: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _Opaque
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        assert isinstance(definition, ast.FunctionDef)
        self._nodes = [node for statement in definition.body for node in ast.walk(statement)]
        self._scope = {**vars(builtins), **function.__globals__, **inspect.getclosurevars(function).nonlocals}
        self._depth = depth
        self._sources = defaultdict(set, {name: {name} for name in inspect.signature(function).parameters})

    def written(self) -> frozenset[str]:
        count = -1
        while count != (count := sum(map(len, self._sources.values()))):
            for node in self._nodes:
                self._follow(node)
        return frozenset(name for node in self._nodes if isinstance(node, ast.Call) for name in self._writes(node))

    def _follow(self, node: ast.AST) -> None:
        if isinstance(node, ast.Attribute | ast.Name) and _last_name(node).startswith(_OPAQUE):
            raise _Opaque
        value = getattr(node, "iter", None) or getattr(node, "value", None)
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        for target in filter(None, targets) if value else ():
            for name in (part for part in ast.walk(target) if isinstance(part, ast.Name)):
                self._sources[name.id] |= self._of(value)

    def _of(self, *nodes: Any) -> set[str]:
        found: set[str] = set()
        for node in nodes:
            if isinstance(node, ast.Name):
                found |= self._sources.get(node.id, set())
            elif isinstance(node, ast.Call) and _last_name(node.func) in _LOADS and self._is_tritons(node):
                pass
            elif not (isinstance(node, ast.Attribute) and node.attr in _DESCRIPTIONS):
                found |= self._of(*ast.iter_child_nodes(node))
        return found

    def _callee(self, node: ast.AST) -> Any:
        """None for a method of one of the kernel's values, or a function that it is given."""
        if isinstance(node, ast.Name):
            return None if node.id in self._sources else self._scope.get(node.id)
        owner = self._callee(node.value) if isinstance(node, ast.Attribute) else None
        return getattr(owner, _last_name(node), None) if inspect.ismodule(owner) else None

    def _is_tritons(self, call: ast.Call) -> bool:
        callee = function_of(self._callee(call.func))
        if callee is None:
            return isinstance(call.func, ast.Attribute)
        return str(getattr(callee, "__module__", "")).startswith(("triton.", "builtins"))

    def _writes(self, call: ast.Call) -> set[str]:
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        callee = function_of(self._callee(call.func))
        if self._is_tritons(call):
            if _last_name(call.func) not in _WRITES:
                return set()
            # What is stored, and where it is masked, may be worked out from any pointer's offsets.
            first = call.args[:1] or [value for name, value in keywords.items() if name not in ("value", "mask")]
            return self._of(call.func) if callee is None else self._of(*first)
        if not inspect.isfunction(callee) or None in keywords or any(type(a) is ast.Starred for a in call.args):
            raise _Opaque
        given = dict(zip(inspect.signature(callee).parameters, call.args, strict=False)) | keywords
        return self._of(*(given[name] for name in _Reader(callee, self._depth + 1).written() if name in given))


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
