"""Show that a model on `meta` has lost nothing, which means that its initialisers give what its constructor gave.

Nothing records what was done to a tensor on `meta`. But its version counts most writes, and code that writes a tensor
must first name it, or name a method that lists it.
"""

from __future__ import annotations

import copy
import dis
import functools
import gc
import inspect
import itertools
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NoReturn

import torch

from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError

INITIALISERS = frozenset(["reset_parameters", "_reset_parameters", "init_weights", "_init_weights"])
_REACH_TENSORS = frozenset(
    [
        "parameters", "named_parameters", "get_parameter", "_parameters", "buffers", "named_buffers", "get_buffer",
        "_buffers", "state_dict", "load_state_dict", "__dict__", "vars",
    ]
)  # fmt: skip
_LIBRARIES = frozenset([*sys.stdlib_module_names, "torch", "partitioner", "transformers"])
_NO_VALUES = frozenset(["shape", "size", "dim", "ndim", "numel", "dtype", "device", "requires_grad"])


def check_nothing_is_lost(model: torch.nn.Module, blank: Collection[torch.nn.Module]) -> None:
    """`blank` are the modules whose initialisers are to run."""
    check_constructors(blank)
    for name, module in _plain_parts(type(model).__name__, model, set(blank)):
        _check_writes(name, module)


def check_constructors(modules: Iterable[torch.nn.Module]) -> None:
    for kind, module in {type(module): module for module in modules}.items():
        tensors = {name.rpartition(".")[2] for name, _ in (*module.named_parameters(), *module.named_buffers())}
        for base in (base for base in kind.__mro__ if not _is_known(base) and "__init__" in vars(base)):
            if used := sorted((tensors | _REACH_TENSORS) & _names_used(vars(base)["__init__"], kind, set())):
                refuse(f"{base.__name__}.__init__ uses `{used[0]}`")
            for name in INITIALISERS.intersection(vars(base)["__init__"].__code__.co_names):
                arguments = inspect.signature(getattr(module, name, lambda: None)).parameters
                if len(arguments) > (name == "_init_weights"):
                    refuse(f"{base.__name__}.__init__ may have given `{name}` arguments")


def on_meta(module: torch.nn.Module) -> list[str]:
    """Its attributes that hold tensors on `meta` which are none of its parameters or buffers."""
    known = set(map(id, (*module.parameters(), *module.buffers())))
    held = ((name, private.tree_tensors(item)) for name, item in vars(module).items() if name not in _REACH_TENSORS)
    return [name for name, tensors in held if any(tensor.is_meta and id(tensor) not in known for tensor in tensors)]


def check_attributes(model: torch.nn.Module, spared: Collection[torch.nn.Module] = ()) -> None:
    for path, module in model.named_modules(prefix=type(model).__name__):
        for name in on_meta(module) if module not in spared else ():
            raise UnsupportedError(
                f"{path}.{name} is on meta, and is no parameter or buffer, so nothing gives it values. Register it as "
                "a buffer, or let place run the constructor, as in partitioner.place(lambda: Model(...), device)."
            )


def refuse(cause: str) -> NoReturn:
    raise UnsupportedError(
        f"{cause}, and what was done to values on meta is lost. Let place run the constructor, as in "
        "partitioner.place(lambda: Model(...), device), or pass weights=."
    )


def _is_known(code: Any) -> bool:
    """Of a class or a function: whether it is a library's, which leaves values to initialisers."""
    return str(code.__module__).partition(".")[0] in _LIBRARIES


def _names_used(function: Any, kind: type, seen: set[Any]) -> set[str]:
    """What a function reads by name, itself or through the functions that it names. Initialisers are left out."""
    if isinstance(function, dict | list | tuple | functools.partial) and id(function) not in seen:
        seen.add(id(function))
        return set().union(*(_names_used(item, kind, seen) for item in gc.get_referents(function)))
    function = getattr(function, "__func__", function)
    if not isinstance(function, types.FunctionType) or function in seen:
        return set()
    seen.add(function)
    if _is_known(function):  # `nn.init` is given tensors, but `nn.utils` is given modules
        return {"parameters"} if function.__module__.startswith("torch.nn.utils") else set()
    names = set(_names_in(function.__code__)) - INITIALISERS
    reached = [cell.cell_contents for cell in function.__closure__ or ()]
    reached += [function.__globals__.get(name) for name in names]
    scopes = [*kind.__mro__, *(item for item in reached if isinstance(item, types.ModuleType | type))]
    reached += [vars(scope).get(name) for scope in scopes for name in names if name != "__init__"]
    reached += [vars(function).get("__wrapped__"), function.__defaults__, function.__kwdefaults__]
    return names.union(*(_names_used(item, kind, seen) for item in reached))


def _names_in(code: types.CodeType) -> Iterator[str]:
    named_by_text = "getattr" in code.co_names
    for instruction, following in itertools.pairwise(dis.get_instructions(code)):
        if following.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR") and following.argval in _NO_VALUES:
            continue
        if isinstance(instruction.argval, types.CodeType):
            yield from _names_in(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL") or (
            named_by_text and instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str)
        ):
            yield instruction.argval


def _plain_parts(
    name: str, module: torch.nn.Module, blank: Collection[torch.nn.Module]
) -> Iterator[tuple[str, torch.nn.Module]]:
    """The largest parts that are made of PyTorch's layers alone, and that no initialiser of the user's covers."""
    if module in blank and all(type(part).__module__.startswith("torch.nn.") for part in module.modules()):
        yield name, module
    elif module not in blank or not any(hasattr(module, method) for method in INITIALISERS):
        for inner, child in module.named_children():
            yield from _plain_parts(f"{name}.{inner}", child, blank)


def _check_writes(prefix: str, part: torch.nn.Module) -> None:
    """Each weight was written as often as its initialiser writes it, or is one of a copy's, all written less."""
    twin = copy.deepcopy(part)
    expected = {param: -private.version(param) for param in twin.parameters()}
    reset(twin, set(twin.modules()), set())
    users: dict[torch.Tensor, list[tuple[str, type]]] = {}
    for name, module in part.named_modules(prefix=prefix):
        for inner, param in module.named_parameters(name, recurse=False):
            users.setdefault(param, []).append((inner, type(module)))
    for (first, kind), *others in users.values():
        for other in (other for other, theirs in others if theirs is not kind):
            refuse(f"{first} is tied to {other}, whose initialiser is another")
    pairs = zip(part.parameters(), twin.parameters(), strict=True)
    extra = {p: private.version(p) - private.version(q) - expected[q] for p, q in pairs if len(users[p]) == 1}
    for module in part.modules():
        own = [param for param in module.parameters() if param in extra]
        if len(own) > 1 and all(extra[param] < 0 for param in own):
            extra.update(dict.fromkeys(own, 0))
    for param in (param for param, count in extra.items() if count):
        refuse(f"{users[param][0][0].rpartition('.')[0]} was changed after its constructor had run")


def reset(module: torch.nn.Module, blank: Collection[torch.nn.Module], seen: set[torch.nn.Module]) -> None:
    """Children first, which is the order in which constructors draw their random numbers."""
    seen.add(module)
    for child in module.children():
        if child not in seen:
            reset(child, blank, seen)
    initialiser = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if module in blank and initialiser is not None:
        initialiser()
