"""Read the files that people write by hand, and write ours without ever leaving half of one."""

from __future__ import annotations

import contextlib
import difflib
import errno
import json
import os
import stat
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path


def choices(given: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(given[:60], list(known), n=1)
    return f"{f'Did you mean {close[0]!r}? ' if close else ''}The choices are: {', '.join(known)}."


def read_text(path: Path, what: str, max_bytes: int) -> str:
    """UTF-8, 16 or 32, with or without a byte order mark, and with any line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise ValueError(f"{path} is over {max_bytes >> 20} MiB, which is too large for {what}.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write(path: Path, data: bytes, durable: bool = False) -> None:
    if path.exists() and not path.is_file() and not path.is_dir():  # a pipe, or /dev/stdout
        path.write_bytes(data)
        return
    with replacing(path, durable) as draft:
        draft.write_bytes(data)
        if durable and draft.read_bytes() != data:
            raise OSError(errno.EIO, "it does not hold what was written to it")


@contextlib.contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. A `durable` one is on the disk by then."""
    target = path.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # From the start, so that nobody can open what is to replace a private file.
        mode = stat.S_IMODE(target.stat().st_mode) if target.is_file() else None
        draft.touch(0o666 if mode is None else mode | stat.S_IWUSR, exist_ok=False)
        yield draft
        if durable:
            _flush(draft)
        if mode is not None and mode != stat.S_IMODE(draft.stat().st_mode):
            draft.chmod(mode)
        draft.replace(target)
        if durable and os.name == "posix":
            _flush(target.parent)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}.") from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()


@contextlib.contextmanager
def unmasked() -> Iterator[None]:
    """`torch.save` hides a full disk, or Ctrl-C, behind the error that it gets from closing its archive."""
    handled = sys.exception()
    try:
        yield
    except RuntimeError as error:
        cause: BaseException | None = error
        while isinstance(cause, RuntimeError) and cause is not handled:
            cause = cause.__context__
        if cause is not handled and isinstance(cause, OSError | KeyboardInterrupt | SystemExit):
            raise cause from None
        raise


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def user_folder(variable: str, default: str) -> Path:
    """Ours, in one of the XDG base folders."""
    return Path(os.environ.get(variable) or os.path.expanduser(default)) / "partitioner"
