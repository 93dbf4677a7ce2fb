"""What the dry runs of all trainers need: the batch that takes the most memory, and no trace of having run."""

from __future__ import annotations

import contextlib
import copy
import errno
import heapq
import itertools
import math
import random
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from partitioner.runtime.spec.errors import format_bytes

MAX_SAMPLES = 100_000  # that are looked at


def longest_batch(loader: Any, batch_size: int | None = None) -> tuple[Any, list[str]]:
    """What shuffling could put together at worst, with any note for the plan.

    That is the sample that is longest in each field, since each is padded apart, and then the longest in all.
    """
    size = batch_size or loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    if size is None:  # its batches come ready made
        batches = list(itertools.islice(((_elements(batch), i) for i, batch in enumerate(loader)), MAX_SAMPLES))
        return next(itertools.islice(loader, max(batches)[1], None)), []
    data = loader.dataset
    every = (
        iter(data) if isinstance(data, torch.utils.data.IterableDataset) else map(data.__getitem__, range(len(data)))
    )
    longest: list[tuple[int, int, Any]] = []
    by_field: dict[Any, tuple[int, int, Any]] = {}
    for i, sample in enumerate(itertools.islice(every, MAX_SAMPLES)):
        fields = {key: _elements(item) for key, item in _fields(sample)}
        by_field |= {key: (n, i, sample) for key, n in fields.items() if n > by_field.get(key, (-1,))[0]}
        (heapq.heappush if len(longest) < size else heapq.heappushpop)(longest, (sum(fields.values()), i, sample))
    if not longest:
        raise ValueError("the dataset is empty, so there is no batch to plan.")
    chosen = {i: sample for _, i, sample in (*sorted(by_field.values(), key=_length), *sorted(longest, key=_length))}
    notes = [f"only the first {MAX_SAMPLES:,} samples were looked at for the longest"] * (i + 1 == MAX_SAMPLES)
    return loader.collate_fn(list(chosen.values())[:size]), notes


def _length(entry: tuple[int, int, Any]) -> int:
    return -entry[0]


def _fields(sample: Any) -> Any:
    return sample.items() if isinstance(sample, Mapping) else enumerate(sample if type(sample) is tuple else [sample])


def _elements(item: Any) -> int:
    if isinstance(item, torch.Tensor | np.ndarray):
        return math.prod(item.shape)
    if isinstance(item, Mapping):
        return sum(map(_elements, item.values()))
    if isinstance(item, list | tuple):
        return len(item) if item and type(item[0]) in (int, float) else sum(map(_elements, item))
    return len(item) if isinstance(item, str) else 1


@contextlib.contextmanager
def left_as_it_was(*objects: Any) -> Iterator[None]:
    """Puts back their attributes, with the lists and dicts among those, and the generators that data is drawn from."""
    before = [(vars(item), {name: _copy(value) for name, value in vars(item).items()}) for item in objects]
    python, numpy, device = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(device)
        for attributes, saved in before:
            for name in attributes.keys() - saved.keys():
                del attributes[name]
            attributes.update({name: _restored(*pair) for name, pair in saved.items()})


def _copy(value: Any) -> tuple[Any, Any]:
    """The object itself, since others may hold it too, with what it holds now."""
    if isinstance(value, dict):
        return value, {key: _copy(item) for key, item in value.items()}
    return value, copy.copy(value) if type(value) is list else None


def _restored(value: Any, contents: Any) -> Any:
    if type(contents) is list:
        value[:] = contents
    elif contents is not None:
        for key in value.keys() - contents.keys():
            del value[key]
        value.update({key: _restored(*pair) for key, pair in contents.items()})
    return value


def check_room_to_save(folder: Path, nbytes: int) -> None:
    """Saving fits any budget, so what can fail is the disk."""
    folder = folder.absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if free < nbytes:
        raise OSError(
            errno.ENOSPC,
            f"a checkpoint takes {format_bytes(nbytes)}, and {folder} has {format_bytes(free)} free. Save elsewhere.",
        )
