"""Find a loaded tensor's bytes in the safetensors files that it came from, so that they need not be copied.

It goes by the bytes themselves. So it also finds a stack that a loader has made of experts which are stored apart, and
it never mistakes a tensor that a loader has cast or changed.
"""

from __future__ import annotations

import json
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from partitioner.runtime.disk.borrowed import CheckpointFile, Source

MIN_BYTES = 16 << 10  # a smaller tensor is not worth a request of its own
KEY_BYTES, MAX_ALIKE = 64, 4  # that a stored tensor is looked up by, and how many with the same are tried
_LENGTH_BYTES = 8  # of a file's header, which follows them


class Stored:
    """The tensors of a checkpoint's files, of those files that are on the same file system as the spill folder."""

    def __init__(self, files: Callable[[], Iterable[Path]], spill_dir: Path, passed: Callable[[int], None]) -> None:
        """`files` is called once the first tensor has been loaded. `passed` hears of the bytes that are compared."""
        self._files, self._spill_dir, self._passed = files, spill_dir, passed

    @cached_property
    def _by_first_bytes(self) -> dict[bytes, list[Source]]:
        found: defaultdict[bytes, list[Source]] = defaultdict(list)
        for path in (path for path in self._files() if os.stat(path).st_dev == os.stat(self._spill_dir).st_dev):
            file = CheckpointFile(path)
            for offset, nbytes in _runs(file):
                found[next(file.parts(offset, KEY_BYTES), b"")].append((file, offset, nbytes))
        return found

    def find(self, data: torch.Tensor) -> list[Source] | None:
        """The stored tensors that make up a row of bytes, if some do."""
        sources, start = [], 0
        while start < len(data) >= MIN_BYTES:
            alike = self._by_first_bytes.get(bytes(data[start : start + KEY_BYTES].tolist()), ())
            fitting = [source for source in alike if source[2] <= len(data) - start][:MAX_ALIKE]
            if (source := next((one for one in fitting if self._matches(one, data[start:])), None)) is None:
                return None
            sources.append(source)
            start += source[2]
        return sources or None

    def _matches(self, source: Source, data: torch.Tensor) -> bool:
        (file, offset, nbytes), done, checksum = source, 0, 0
        for part in file.parts(offset, nbytes):
            if not np.array_equal(np.frombuffer(part, np.uint8), np.from_dlpack(data[done : done + len(part)])):
                return False
            done, checksum = done + len(part), zlib.crc32(part, checksum)
            self._passed(len(part))
        file.checksums[offset, nbytes] = checksum
        return done == nbytes


def _runs(file: CheckpointFile) -> list[tuple[int, int]]:
    """A folder may have other files beside those that were loaded, and they may be broken."""
    length = int.from_bytes(b"".join(file.parts(0, _LENGTH_BYTES)), "little")
    try:
        header = json.loads(b"".join(file.parts(_LENGTH_BYTES, min(length, file.path.stat().st_size))))
        edges = [entry["data_offsets"] for key, entry in header.items() if key != "__metadata__"]
        return [(_LENGTH_BYTES + length + start, stop - start) for start, stop in edges if stop - start >= MIN_BYTES]
    except (ValueError, KeyError, TypeError, AttributeError):
        return []
