"""Plain CPU tensors whose memory is a nameless file, for the state dict of a model that RAM cannot hold."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import mmap
import os
import sys
import threading
import time
import weakref
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import torch

from partitioner.runtime import private, system
from partitioner.runtime.disk.spill import claim, explained, nameless_file

MIN_BYTES = 1 << 20  # a process may only have some 65,000 mappings
SWEEP_SECONDS = 0.02
SWEEP_BYTES = 16 << 20  # growth of the process that starts a sweep
_MAPPINGS: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()  # by address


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


def is_a_file(storage: torch.UntypedStorage) -> bool:
    """One of ours."""
    return storage.data_ptr() in _MAPPINGS


def unmap(storage: torch.UntypedStorage | None) -> None:
    """If its memory is a file's, its pages leave the process."""
    if storage is not None and is_a_file(storage):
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
    ours = data.is_cpu and is_a_file(private.storage(data))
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
    """A row of bytes that outlives the file's closing.

    PyTorch would take its own mapping for shared memory, and send other processes a descriptor that is closed. So the
    tensor has an ordinary storage, which holds that mapping.
    """
    mapping: Any = torch.UntypedStorage.from_file(f"/proc/self/fd/{file.fileno()}", shared=True, nbytes=nbytes)
    memory: Any = (ctypes.c_ubyte * nbytes).from_address(mapping.data_ptr())
    memory.mapping = _MAPPINGS[mapping.data_ptr()] = mapping
    _SWEEPER.watch(mapping)
    return torch.frombuffer(memory, dtype=torch.uint8)
