"""Run a script or a module as `python` would, with its own arguments, exit status and traceback."""

from __future__ import annotations

import importlib.util
import os
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

from partitioner.runtime.spec.errors import BudgetError, PeerError, UnsupportedError

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_PLUMBING = (_PACKAGE, "<frozen runpy>", "<partitioner schedule")


@dataclass(frozen=True)
class UsersScript:
    """A file or a module to run, with its arguments."""

    name: str
    args: Sequence[str]
    is_module: bool

    def check(self) -> None:
        """Without running any of it: a package's own code may set up what we are about to watch."""
        if self.is_module:
            top, path = self.name.partition(".")[0], sys.path[:]
            sys.path.insert(0, os.getcwd())
            try:
                found = top.isidentifier() and importlib.util.find_spec(top)
            finally:
                sys.path[:] = path
            if not found:
                raise ValueError(f"there is no module named {self.name!r}. To run a file, leave out -m.")
        elif not (path_ := Path(self.name)).exists():
            hint = " Leave out the interpreter: name the script itself." * self.name.startswith("python")
            raise ValueError(f"there is no script at {self.name}.{hint}")
        elif path_.is_dir() and not (path_ / "__main__.py").exists():
            raise ValueError(f"{self.name} is a folder, and has no __main__.py. Name the script itself.")

    def run(self) -> None:
        sys.argv = [self.name, *self.args]
        if self.is_module:
            sys.path[0] = os.getcwd()
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = str(Path(self.name).resolve().parent)
            runpy.run_path(os.path.abspath(self.name), run_name="__main__")


def report(error: BaseException) -> None:
    """Show it as Python would without us, and keep Python from showing it again as it ends the process."""
    sys.excepthook(type(error), _own(error, set()), error.__traceback__)
    sys.excepthook = lambda *_: None


def _own(error: BaseException, seen: set[int]) -> BaseException:
    """Our frames stay only if they may show a bug of ours: the error began there, and is none that we raise."""
    seen.add(id(error))
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    ours = [one.tb_frame.f_code.co_filename.startswith(_PLUMBING) for one in entries]
    meant = isinstance(error, BudgetError | UnsupportedError | PeerError | SyntaxError | OSError | KeyboardInterrupt)
    blamed = any(note.startswith("partitioner: raised by") for note in getattr(error, "__notes__", ()))
    if meant or blamed or not ours or not ours[-1] or all(ours):
        kept: TracebackType | None = None
        for one, is_ours in reversed(list(zip(entries, ours, strict=True))):
            kept = kept if is_ours else TracebackType(kept, one.tb_frame, one.tb_lasti, one.tb_lineno)
        error.__traceback__ = kept
    for other in (error.__cause__, error.__context__):
        if other is not None and id(other) not in seen:
            _own(other, seen)
    return error
