"""Named tensors to and from a folder, by `torch.distributed.checkpoint`."""

from __future__ import annotations

import contextlib
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from partitioner import files
from partitioner.checkpoint.boxes import own_boxes
from partitioner.checkpoint.streams import Scanned, written
from partitioner.driver.devices import OWNERS
from partitioner.runtime import system
from partitioner.runtime.disk import mapped
from partitioner.runtime.disk.spill import default_directory
from partitioner.runtime.spec.errors import PeerError

# All that PyTorch's index is made of, by module.
_IN_AN_INDEX = {
    "torch.distributed.checkpoint.metadata": r"Metadata|MetadataIndex|\w*StorageMeta(data)?|TensorProperties|_MEM_\w+",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
}


class SavePlanner(DefaultSavePlanner):
    """Writes this process's boxes of each tensor, fetching one at a time."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], first: bool) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._written: torch.Tensor | None = None
        self._items, self._boxes = [], {}
        for key, tensor in tensors.items():
            for box in own_boxes(tensor, first):
                chunk = ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
                data = TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
                self._items.append(WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
                self._boxes[key, box.offsets] = box

    def create_local_plan(self) -> SavePlan:
        self.plan = SavePlan(self._items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        if self._written is not None:  # the writer keeps every tensor until its file is closed
            nbytes = self._written.nbytes
            self._written.untyped_storage().resize_(0)
            _after_freeing(nbytes)
        values = self._boxes[write_item.index.fqn, tuple(write_item.index.offset or ())].values()
        whole = values.is_contiguous() and values.untyped_storage().nbytes() == values.nbytes
        self._written = values if whole else values.clone(memory_format=torch.contiguous_format)
        return self._written


class _LoadPlanner(DefaultLoadPlanner):
    """Gives memory back to the system as the tensors are read."""

    def commit_tensor(self, read_item: Any, tensor: torch.Tensor) -> None:
        _after_freeing(tensor.nbytes)


def _after_freeing(nbytes: int) -> None:
    """Small allocations settle in the hole that a box leaves, so `malloc` would grow by every box."""
    if nbytes >= mapped.MIN_BYTES:
        system.trim_heap()


class _Files(FileSystem):
    """Opens a checkpoint's files so that each write is read back, and each read is checked."""

    def __init__(self, scanned: Mapping[str, Scanned]) -> None:
        self._scanned = scanned

    def create_stream(self, path: Any, mode: str) -> Any:
        return written(Path(path)) if mode == "wb" else self._scanned[Path(path).name].open()


class _FolderWriter(FileSystemWriter):
    """PyTorch's writer, except that a full disk or Ctrl-C keeps its own error."""

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        with files.unmasked():
            return super().write_data(*args, **kwargs)


class _IndexUnpickler(pickle.Unpickler):
    """A checkpoint must not run code."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or (module in _IN_AN_INDEX and re.fullmatch(_IN_AN_INDEX[module], name))):
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return super().find_class(module, name)


@contextlib.contextmanager
def _plain_errors(other: Callable[[str], Exception]) -> Iterator[None]:
    """PyTorch wraps whatever any process has raised, even Ctrl-C."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        if not isinstance(cause, Exception) or isinstance(cause, PeerError | OSError):
            raise cause from None
        raise other(f"{cause} (process {rank})") from cause


def write(folder: Path, tensors: Mapping[str, torch.Tensor], first: bool, alone: bool) -> None:
    with _plain_errors(OSError):
        writer = _FolderWriter(
            folder, per_thread_copy_ahead=0
        )  # so that it asks for a box only when the last is written
        writer.fs = _Files({})
        state_dict_saver.save({}, storage_writer=writer, planner=SavePlanner(tensors, first), no_dist=alone)


def read(folder: Path, scanned: Mapping[str, Scanned], keys: list[str]) -> dict[str, torch.Tensor]:
    """Whole. If they would crowd this process's RAM or a budget, their memory is files'."""
    if not keys:
        return {}
    try:
        with scanned[".metadata"].open() as file:
            metadata = _IndexUnpickler(file).load()
        forms = {key: (e.size, e.properties.dtype) for key in keys for e in [metadata.state_dict_metadata[key]]}
        for name in {place.relative_path for place in metadata.storage_data.values()}.difference(scanned):
            raise FileNotFoundError(name)
    except Exception as error:
        raise ValueError(f"{folder} is damaged: its index cannot be read ({error!r}).") from error
    reader: Any = FileSystemReader(folder)
    reader.fs, reader.read_metadata = _Files(scanned), lambda *args, **kwargs: metadata
    directory = _overflow(sum(size.numel() * dtype.itemsize for size, dtype in forms.values()))
    tensors = {key: _empty(*form, directory) for key, form in forms.items()}
    with _plain_errors(lambda cause: ValueError(f"{folder} is damaged: {cause}")):
        planner = _LoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        state_dict_loader.load(tensors, storage_reader=reader, planner=planner, no_dist=True)
    return tensors


def _overflow(nbytes: int) -> Path | None:
    """Where so many bytes go, if not to RAM."""
    for device in (owner.device for owner in OWNERS.values()):
        if not device.has_ram_for(2 * nbytes):  # loading copies them once more
            return device.disk.directory or default_directory()
    return default_directory() if nbytes > system.share_bytes() // 2 else None


def _empty(size: torch.Size, dtype: torch.dtype, directory: Path | None) -> torch.Tensor:
    nbytes = size.numel() * dtype.itemsize
    if directory is None or not mapped.suits(nbytes):
        return torch.empty(size, dtype=dtype, device="cpu")
    return mapped.copy_of((), nbytes, directory).view(dtype).view(size).detach()
