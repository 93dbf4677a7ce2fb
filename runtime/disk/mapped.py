"""Plain CPU tensors whose memory is a nameless file, for the state dict of a model that RAM cannot hold."""

from __future__ import annotations

import contextlib
import contextvars
import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO

import torch

from partitioner.runtime import private, system
from partitioner.runtime.disk.spill import claim, explained, nameless_file

MIN_BYTES = 1 << 20  # a process may only have some 65,000 mappings
_NAMELESS = "/proc/self/fd/"
SWEEP_SECONDS = 0.02
SWEEP_BYTES = 16 << 20  # growth of the process that starts a sweep


class _Sweeper:
    """Pages that someone has read count as the process's until they are unmapped, which loses nothing."""

    def __init__(self) -> None:
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def watch(self, storage: torch.UntypedStorage) -> None:
        with self._lock:
            self._storages.append(weakref.ref(storage))
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name="partitioner-sweep", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        least = system.resident_bytes()
        while True:
            time.sleep(SWEEP_SECONDS)
            with self._lock:
                references = self._storages = [ref for ref in self._storages if ref() is not None]
                if not references:
                    self._thread = None
                    return
            if (resident := system.resident_bytes()) > least + SWEEP_BYTES:
                for reference in list(references):
                    unmap(reference())
                least = system.resident_bytes()
            least = min(least, resident)


def unmap(storage: torch.UntypedStorage | None) -> None:
    """If its memory is a file's, its pages leave the process."""
    if storage is not None and storage.filename is not None:  # `share_memory_` may have moved it
        system.advise(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)


_SWEEPER = _Sweeper()
_LOADING: contextvars.ContextVar[Collection[tuple[int, int]]] = contextvars.ContextVar("loading", default=())


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Inside this, a tensor whose memory is a checkpoint's file is taken to be read only once."""
    token = _LOADING.set(system.file_mappings())
    try:
        yield
    finally:
        _LOADING.reset(token)


def passing(data: torch.Tensor, part_bytes: int) -> Iterator[torch.Tensor]:
    """A row of bytes. If its memory is a file's it comes in parts, and each leaves RAM when the next is asked for."""
    address = data.data_ptr() if data.is_cpu else 0
    ours = (private.storage(data).filename or "").startswith(_NAMELESS)
    if ours or any(0 <= address - start < nbytes for start, nbytes in _LOADING.get()):
        return _leaving(data.split(part_bytes), mmap.MADV_DONTNEED if ours else system.MADV_PAGEOUT)
    return iter([data])


def _leaving(parts: Iterable[torch.Tensor], advice: int) -> Iterator[torch.Tensor]:
    for part in parts:
        yield part
        system.advise(part.data_ptr(), len(part), advice)


def suits(nbytes: int) -> bool:
    return nbytes >= MIN_BYTES and sys.platform == "linux"


def copy_of(parts: Iterable[torch.Tensor], nbytes: int, directory: Path) -> torch.Tensor:
    with nameless_file(directory) as file:
        claim(file.fileno(), 0, nbytes, directory)
        for part in parts:
            append(file, part.numpy().data, directory)
        return of_file(file, nbytes)


def append(file: IO[bytes], data: memoryview, directory: Path) -> None:
    with explained("write a copy of a tensor", directory):
        while data:
            data = data[os.write(file.fileno(), data) :]


def of_file(file: IO[bytes], nbytes: int) -> torch.Tensor:
    """A row of bytes that outlives the file's closing."""
    data = torch.from_file(f"{_NAMELESS}{file.fileno()}", shared=True, size=nbytes, dtype=torch.uint8)
    _SWEEPER.watch(data.untyped_storage())
    return data
