"""Named tensors to and from a folder, by `torch.distributed.checkpoint`."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from partitioner.checkpoint.boxes import own_boxes
from partitioner.runtime import mapped, memory
from partitioner.runtime.errors import PeerError
from partitioner.runtime.spill import default_directory

ONE_FILE_BYTES = 1 << 30  # the writer holds a file's tensors in RAM, so beyond this each box gets a file
READ_BYTES = 256 << 20  # at a time


class _Planner(DefaultSavePlanner):
    def __init__(self, tensors: Mapping[str, torch.Tensor], first: bool) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.nbytes = 0
        self._items, self._boxes = [], {}
        for key, tensor in tensors.items():
            for box in own_boxes(tensor, first):
                chunk = ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
                data = TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
                self._items.append(WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
                self._boxes[key, box.offsets] = box
                self.nbytes += math.prod(box.sizes) * tensor.dtype.itemsize

    def create_local_plan(self) -> SavePlan:
        self.plan = SavePlan(self._items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._boxes[write_item.index.fqn, tuple(write_item.index.offset or ())].values().contiguous()


@contextlib.contextmanager
def _plain_errors(doing: str, kind: type[Exception]) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise (PeerError if isinstance(cause, PeerError) else kind)(f"{doing}: {cause} (process {rank})") from cause


def write(folder: Path, tensors: Mapping[str, torch.Tensor], first: bool, alone: bool) -> None:
    planner = _Planner(tensors, first)
    writer = FileSystemWriter(folder, single_file_per_rank=planner.nbytes <= ONE_FILE_BYTES)
    with _plain_errors(f"cannot write {folder}", OSError):
        state_dict_saver.save({}, storage_writer=writer, planner=planner, no_dist=alone)


def read(folder: Path, keys: list[str]) -> dict[str, torch.Tensor]:
    """Whole. If they would crowd this process's RAM, their memory is files'."""
    if not keys:
        return {}
    reader: Any = FileSystemReader(folder)
    try:
        metadata = reader.read_metadata()
        entries = {key: metadata.state_dict_metadata[key] for key in keys}
    except Exception as error:
        raise ValueError(f"{folder} is damaged: its index cannot be read ({error!r}).") from error
    reader.read_metadata = lambda *args, **kwargs: metadata
    sizes = {key: entry.size.numel() * entry.properties.dtype.itemsize for key, entry in entries.items()}
    crowded = sum(sizes.values()) > memory.share_bytes() // 2
    tensors: dict[str, torch.Tensor] = {}
    batch: dict[str, torch.Tensor] = {}
    for key, entry in entries.items():
        batch[key] = torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
        if key == keys[-1] or sum(sizes[name] for name in batch) >= READ_BYTES:
            with _plain_errors(f"{folder} is damaged", ValueError):
                planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
                state_dict_loader.load(batch, storage_reader=reader, planner=planner, no_dist=True)
            tensors |= {name: _in_a_file(t) if crowded and mapped.suits(t.nbytes) else t for name, t in batch.items()}
            batch = {}
    return tensors


def _in_a_file(tensor: torch.Tensor) -> torch.Tensor:
    data = mapped.copy_of([tensor.view(-1).view(torch.uint8)], tensor.nbytes, default_directory())
    return data.view(tensor.dtype).view(tensor.shape)
