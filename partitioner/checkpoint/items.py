"""Save and load named items. Their tensors go to `tensors.py`, and `folder.py` keeps the last whole checkpoint."""

from __future__ import annotations

import contextlib
import errno
import importlib
import io
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from partitioner import files, saved_tables
from partitioner.checkpoint import folder as folders
from partitioner.driver.devices import OWNERS, any_in_call
from partitioner.runtime import private
from partitioner.runtime.distributed.joining import join_job, place_in_job, talking
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.trace.tensors.tensor import Managed, read

_TENSOR = "partitioner.tensor"
Where = str | os.PathLike[str]


def save(path: Where, /, **items: Any) -> None:
    """Save a training run. Every process of a job calls it, with the same shared folder.

    The checkpoint that was there stays until this one is whole, whenever a process dies.

    Args:
        path: The checkpoint's folder.
        items: Models, optimizers, schedulers and plain values, by name. The default generators are saved too.

    Example:
        >>> model = torch.nn.Linear(4, 4)
        >>> partitioner.checkpoint.save("run", model=model, step=100)
    """
    root = _folder(path)
    for owner in list(OWNERS.values()):
        owner.drain()
        owner.finish_all()
    rank, world = place_in_job()
    first, alone = rank == 0, world == 1
    if not alone:
        join_job()

    def together(action: Callable[[], Any]) -> list[Any]:
        """Each process's result. If one raises, all do."""
        try:
            results = [action()]
        except Exception as error:
            results = [error]
        if not alone:
            own, results = results[0], [None] * world
            with talking("saving a checkpoint"):
                dist.all_gather_object(results, own)
        for error_ in (result for result in results if isinstance(result, Exception)):
            raise error_
        return results

    named: dict[str, torch.Tensor] = {}
    tables: dict[Any, str] = {}
    outline = {name: _outline(_state_of(item), name, named, {}, tables) for name, item in items.items()}
    generators, keys = zip(*together(lambda: (_generators(), [*named, *tables.values()])), strict=True)
    if any(other != keys[0] for other in keys):
        raise ValueError("the processes are saving different things. Each must pass the same items to save.")
    rest = _serialized({"items": outline, "generators": list(generators)})
    with contextlib.ExitStack() as stack, _explained(f"save a checkpoint in {root}", " The last whole one stays."):
        folder = root / together(lambda: first and stack.enter_context(folders.new(root)).name)[0]
        together(lambda: _check_shared(folder))
        with talking("saving a checkpoint"):
            _tensors().write(folder, named, first, alone)
        together(lambda: [table.save(folder / stem) for table, stem in tables.items() if table.shared or first])
        together(lambda: files.write(folder / folders.ITEMS, rest, durable=True) if first else None)
        names = together(lambda: first and folders.contents(folder))[0]
        found = together(lambda: {name: folders.checksum(folder / name) for name in names[rank::world]})
        together(lambda: folders.publish(folder, {k: v for part in found for k, v in part.items()}) if first else None)


def load(path: Where, /, **items: Any) -> dict[str, Any] | None:
    """Resume a training run, under any layout.

    Args:
        path: The checkpoint's folder.
        items: The models, optimizers and schedulers to load into, by the names that they were saved under.

    Returns:
        The other items, by name. It is None if nothing has been saved there yet.

    Example:
        >>> model = torch.nn.Linear(4, 4)
        >>> partitioner.checkpoint.save("run", model=model, step=100)
        >>> partitioner.checkpoint.load("run", model=model)
        {'step': 100}
    """
    root = _folder(path)
    for name, item in items.items():
        if not hasattr(item, "load_state_dict"):
            raise TypeError(f"{name} has no load_state_dict. Leave it out: load returns what it is not given.")
    with folders.locked(root, saving=False), _explained(f"load the checkpoint in {root}"):
        if (folder := folders.latest(root)) is None:
            return None
        state, generators = _read(folder)
        for name, item in items.items():
            if name not in state:
                raise ValueError(f"{root} has no item {name!r}. {files.choices(name, state)}")
            if isinstance(item, torch.nn.Module):
                _check_fit(name, item, state[name])
        for name, item in items.items():
            item.load_state_dict(state.pop(name))
    _restore_generators(generators)
    return state


def export(path: Where, file: Where, item: str | None = None) -> None:
    """Write a checkpoint as one file for `torch.load`. It needs no job.

    Args:
        path: The checkpoint's folder.
        file: The file to write.
        item: The name of one item, to write only its state dict.

    Example:
        >>> partitioner.checkpoint.save("run", model=torch.nn.Linear(4, 4))
        >>> partitioner.checkpoint.export("run", "model.pt", "model")
        >>> sorted(torch.load("model.pt"))
        ['bias', 'weight']
    """
    root, target = _folder(path), Path(file).expanduser()
    with folders.locked(root, saving=False), _explained(f"read the checkpoint in {root}"):
        if (folder := folders.latest(root)) is None:
            raise ValueError(f"{root} has no checkpoint.")
        state = _with_rows(_read(folder, item)[0])
    with files.replacing(target) as draft, files.unmasked(), draft.open("wb") as stream:
        torch.save(state if item is None else state[item], stream)


def _tensors() -> Any:
    return importlib.import_module("partitioner.checkpoint.tensors")  # PyTorch's library takes a second to import


def _folder(path: Where) -> Path:
    if any_in_call() and private.recording():  # a signal's handler may
        raise UnsupportedError("a checkpoint cannot be saved or loaded inside a compiled step. Do it between steps.")
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TypeError(f"a checkpoint's path must name a folder, not be {path!r}.")
    root = Path(path).expanduser()
    if root.exists() and not root.is_dir():
        raise ValueError(f"{root} is a file, and a checkpoint is a folder.")
    return root


# Saving


def _state_of(item: Any) -> Any:
    if isinstance(item, torch.nn.Module):
        return item.state_dict(keep_vars=True)  # which gathers nothing
    return item.state_dict() if hasattr(item, "state_dict") else item


def _outline(tree: Any, key: str, named: dict[str, torch.Tensor], known: dict[int, str], tables: dict[Any, str]) -> Any:
    """With each tensor moved to `named`. Tied weights are one entry."""
    if saved_tables.is_table(tree):
        return saved_tables.in_files(tree, tables.setdefault(tree, f"rows-{len(tables)}"))
    if isinstance(tree, torch.Tensor):
        if not tree.dim() or not tree.numel() or tree.layout is not torch.strided:
            return read(tree) if isinstance(tree, Managed) else tree.detach().cpu().clone()
        if id(tree) not in known:
            known[id(tree)] = key if key not in named else f"{key}#{len(named)}"
            named[known[id(tree)]] = tree
        return {_TENSOR: known[id(tree)]}
    return _mapped(tree, lambda name, item: _outline(item, f"{key}.{name}", named, known, tables))


def _mapped(tree: Any, function: Callable[[Any, Any], Any]) -> Any:
    if isinstance(tree, dict):
        result = tree.copy()
        for name, item in tree.items():
            result[name] = function(name, item)
        if hasattr(tree, "__dict__"):
            vars(result).update(vars(tree))  # a module's state dict carries its layers' versions
        return result
    return type(tree)(map(function, range(len(tree)), tree)) if type(tree) in (list, tuple) else tree


def _serialized(rest: Any) -> bytes:
    data = io.BytesIO()
    try:
        torch.save(rest, data)
        torch.load(io.BytesIO(data.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        cause = next((line for line in str(error).splitlines() if "Unsupported" in line), str(error))
        raise TypeError(
            "a checkpoint holds tensors, numbers, text, lists and dicts, or objects whose state_dict gives those. "
            f"{cause.strip()[:200]}"
        ) from None
    return data.getvalue()


def _generators() -> list[torch.Tensor]:
    """The CPU's, and that of the GPU on which the step runs."""
    cards = _steps_cards() or ([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, cards[:1])]


def _steps_cards() -> list[int]:
    return [owner.device.native.index for owner in OWNERS.values() if owner.device.native.type == "cuda"]


@contextlib.contextmanager
def _explained(doing: str, outcome: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror or error
        raise OSError(error.errno, f"cannot {doing}: {str(cause).rstrip('.')}.{outcome}") from error


def _check_shared(folder: Path) -> None:
    if not folder.is_dir():
        raise ValueError(f"not every process sees {folder.parent}. Save to a file system that all machines share.")


# Loading


def _read(folder: Path, item: str | None = None) -> tuple[dict[str, Any], list[list[torch.Tensor]]]:
    scanned = folders.verify(folder)
    try:
        with scanned[folders.ITEMS].open() as file:
            rest = torch.load(file, map_location="cpu", weights_only=True)
        outline, generators = rest["items"], rest["generators"]
    except Exception as error:
        raise ValueError(f"{folder / folders.ITEMS} is damaged: {str(error).partition(chr(10))[0][:200]}") from error
    if item is not None and item not in outline:
        raise ValueError(f"{folder.parent} has no item {item!r}. {files.choices(item, outline)}")
    outline = outline if item is None else {item: outline[item]}

    def filled(tree: Any, find: Callable[[str], Any]) -> Any:
        if type(tree) is dict and tree.keys() == {_TENSOR}:
            return find(tree[_TENSOR])
        if saved_tables.is_in_files(tree):
            return saved_tables.located(tree, folder)
        return _mapped(tree, lambda _, inner: filled(inner, find))

    keys: dict[str, None] = {}
    filled(outline, keys.setdefault)
    with private.unrecorded():
        return filled(outline, _tensors().read(folder, scanned, list(keys)).__getitem__), generators


def _with_rows(tree: Any) -> Any:
    if saved_tables.is_in_files(tree):
        return saved_tables.read_whole(tree)
    return _mapped(tree, lambda _, inner: _with_rows(inner))


def _check_fit(name: str, model: torch.nn.Module, saved: Mapping[str, Any]) -> None:
    """Before anything is loaded, so that a wrong model is left as it was."""
    own = model.state_dict(keep_vars=True)
    ours, theirs = (
        {key: list(item.shape) for key, item in state.items() if isinstance(item, torch.Tensor)}
        | {key: "a table" for key, item in state.items() if saved_tables.is_table(item) or saved_tables.is_entry(item)}
        for state in (own, saved)
    )
    for key in (key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)):
        raise ValueError(
            f"the checkpoint is of another model: {name}.{key} is {theirs.get(key, 'absent')} there, "
            f"and {ours.get(key, 'absent')} here."
        )
    for key in (key for key, kind in ours.items() if kind == "a table"):
        saved_tables.check_fit(own[key], saved[key])
        saved_tables.check_files(saved[key])


def _restore_generators(saved: list[list[torch.Tensor]]) -> None:
    """A job of another size gets them only if every process had the same."""
    rank, world = place_in_job()
    if world != len(saved):
        if not all(all(map(torch.equal, states, saved[0])) for states in saved):
            return
        rank = 0
    torch.set_rng_state(saved[rank][0])
    if len(saved[rank]) > 1 and torch.cuda.is_available():
        for card in _steps_cards()[:1] or range(torch.cuda.device_count()):  # before its first call, it could be any
            torch.cuda.set_rng_state(saved[rank][1], card)
