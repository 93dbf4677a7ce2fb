"""Read the files that people write by hand, and write ours without ever leaving half of one."""

from __future__ import annotations

import contextlib
import difflib
import errno
import io
import os
import stat
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import chardet

# cp1252 is what Windows calls ANSI.
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"


def choices(given: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(given[:60], list(known), n=1)
    return f"{f'Did you mean {close[0]!r}? ' if close else ''}The choices are: {', '.join(known)}."


def read_text(path: Path, what: str, max_bytes: int, may_cut: bool = False) -> str:
    """The text of a file in any of the usual encodings, with any line ends. One that is too long is refused, or cut."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > max_bytes and not may_cut:
        raise ValueError(f"{path} is over {max_bytes >> 20} MiB, which is too large for {what}.")
    encoding = chardet.detect(data, max_bytes=max_bytes + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError(f"{path} is not plain text, as {what} must be. Save it as UTF-8.")
    text = io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace").read()
    return text[:-1] if len(data) > max_bytes else text  # the cut may have split the last character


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
