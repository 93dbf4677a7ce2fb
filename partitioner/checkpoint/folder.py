"""A checkpoint's folder, format 2. `latest.json` names the whole checkpoint in it, and is replaced last.

latest.json         {"format": 2, "number": 7}
lock                a saver holds it alone, and readers share it
7/begun             says that we made this folder
7/*.distcp          the tensors, as `torch.distributed.checkpoint` writes them, with their index in `.metadata`
7/rows-0.1          the rows of the first `TieredEmbeddingBag` that its second holder had
7/items.pt          everything else, with each tensor's key in its place, and each process's generators
7/checksums.json    the SHA-256 of each of those. It is written after them, so it also says that the folder is whole.

Format 1 has no `lock`, `begun` or `checksums.json`.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import itertools
import json
import os
import re
import shutil
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from partitioner import files
from partitioner.checkpoint.streams import Scanned

FORMAT = 2
LATEST, LOCK, BEGUN, ITEMS, CHECKSUMS = "latest.json", "lock", "begun", "items.pt", "checksums.json"
_CONTENTS = re.compile(r"__\d+_\d+\.distcp|\.metadata|rows-\d+\.\d+|items\.pt")
_DRAFTS = re.compile(r"\.([0-9a-f]{32}|metadata)\.tmp")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # some clusters' file systems
# A signal's handler may save while its thread is saving already.
_LOCKED: set[tuple[Path, int]] = set()
_IN_PROGRESS: set[Path] = set()


@contextlib.contextmanager
def locked(root: Path, saving: bool) -> Iterator[None]:
    """Wait until nobody else saves there, and for `saving` until nobody reads either."""
    key = root.resolve(), threading.get_ident()
    if key in _LOCKED or not (saving or (root / LOCK).exists()):
        yield
        return
    import fcntl  # here, so that the package imports on a system without it

    with (root / LOCK).open("ab" if saving else "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX if saving else fcntl.LOCK_SH)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        try:
            _LOCKED.add(key)
            yield
        finally:
            _LOCKED.discard(key)
            with contextlib.suppress(OSError):  # closing would leave it with a process that was forked meanwhile
                fcntl.flock(file, fcntl.LOCK_UN)


def latest(root: Path) -> Path | None:
    if not (root / LATEST).exists():  # it was lost, or a first save died just before writing it
        whole = (f for f in _numbered(root) if (f / (CHECKSUMS if (f / BEGUN).exists() else ITEMS)).is_file())
        return max(whole, key=lambda folder: int(folder.name), default=None)
    found = _json(root / LATEST, "the index of a checkpoint")
    version, number = found.get("format"), found.get("number")
    if version is None:
        raise ValueError(f"{root / LATEST} is not the index of a checkpoint.")
    if version not in range(1, FORMAT + 1):
        raise ValueError(f"{root} has format {version!r}, and this release reads up to {FORMAT}. Upgrade partitioner.")
    if type(number) is not int or not (root / str(number)).is_dir():
        raise ValueError(f"{root} is damaged: {LATEST} names {number!r}, which is not there.")
    return root / str(number)


def verify(folder: Path) -> dict[str, Scanned]:
    """Its files, by name. One of format 1 has no checksums."""
    has_checksums = (folder / BEGUN).exists() or (folder / CHECKSUMS).exists()
    listed = _json(folder / CHECKSUMS, "a checkpoint's list of checksums") if has_checksums else {}
    for name in (ITEMS, *listed):
        if not (_CONTENTS.fullmatch(name) and (folder / name).is_file()):
            raise ValueError(f"{folder} is damaged: {name} is not there.")
    scanned = {name: Scanned(folder / name) for name in contents(folder)}
    for name, file in scanned.items() if has_checksums else ():
        if file.checksum != listed.get(name):
            raise ValueError(f"{folder / name} is damaged: it does not match its checksum.")
    return scanned


def contents(folder: Path) -> list[str]:
    return sorted(filter(_CONTENTS.fullmatch, os.listdir(folder)))


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def new(root: Path) -> Iterator[Path]:
    """A numbered folder to fill and then `publish`. At the end only the latest checkpoint is left, whichever it is."""
    if root.exists() and latest(root) is None and not all(map(_is_leftover, root.iterdir())):
        raise ValueError(f"{root} holds other files than a checkpoint. Give the checkpoint a folder of its own.")
    root.mkdir(parents=True, exist_ok=True)
    with locked(root, saving=True):
        previous = latest(root)
        named = previous if (root / LATEST).exists() else None  # an `items.pt` alone does not prove a folder ours
        _sweep(root, None)
        folder = _claim(root, previous)
        try:
            _IN_PROGRESS.add(folder)
            (folder / BEGUN).touch()
            yield folder
        finally:
            _IN_PROGRESS.discard(folder)
            with contextlib.suppress(OSError, ValueError):  # the next save tries again
                _sweep(root, named)


def publish(folder: Path, checksums: Mapping[str, str]) -> None:
    files.write(folder / CHECKSUMS, json.dumps(checksums, indent=1).encode(), durable=True)
    index = {"format": FORMAT, "number": int(folder.name)}
    files.write(folder.parent / LATEST, json.dumps(index).encode(), durable=True)


def _claim(root: Path, previous: Path | None) -> Path:
    for number in itertools.count(int(previous.name) + 1 if previous else 1):
        with contextlib.suppress(FileExistsError):
            (folder := root / str(number)).mkdir()
            break
    if previous is not None:
        with contextlib.suppress(PermissionError):  # a file system without modes
            shutil.copymode(previous, folder)
    return folder


def _sweep(root: Path, previous: Path | None) -> None:
    """Delete what we can prove that we wrote: known names, in a folder that we began or that was the latest."""
    kept = {latest(root), *_IN_PROGRESS}
    for folder in _numbered(root):
        if folder not in kept and (folder == previous or (folder / BEGUN).exists()):
            for name in (CHECKSUMS, *contents(folder), *filter(_DRAFTS.fullmatch, os.listdir(folder)), BEGUN):
                (folder / name).unlink(missing_ok=True)
            if not os.listdir(folder):
                folder.rmdir()


def _numbered(root: Path) -> list[Path]:
    entries = root.iterdir() if root.is_dir() else ()
    return [e for e in entries if re.fullmatch("[1-9][0-9]*", e.name) and e.is_dir() and not e.is_symlink()]


def _is_leftover(entry: Path) -> bool:
    """Of a first save that died, or that is still under way."""
    if entry.name.isdigit() and entry.is_dir():
        return (entry / BEGUN).exists() or not os.listdir(entry)
    return entry.name in (LOCK, LATEST) or bool(_DRAFTS.fullmatch(entry.name))


def _json(path: Path, what: str) -> dict[str, Any]:
    try:
        found = json.loads(files.read_text(path, what, 16 << 20))
    except (json.JSONDecodeError, RecursionError):
        found = None
    except ValueError as error:
        raise ValueError(f"{path.parent} is damaged: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} is damaged: it is not {what}.")
    return found
