"""The disk queues' speed beside fio's, in the same folder and the same run. fio must be on the path.

python tests/benchmarks/disk.py [--folder DIR] [--gib N] [--rounds N]

Ours moves values of one size between RAM and a spill file. A value that is not whole pages takes the way that a GPU's
does, through the queue's buffer. fio reads and writes a file of the same size in order, with direct I/O.
Its buffers are in small pages, so it is compared with ours without the huge pages that ours normally have.
"""

import argparse
import ctypes
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from partitioner.runtime.backends import streams
from partitioner.runtime.disk.lanes import Disk
from partitioner.runtime.disk.spill import default_directory
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.system import map_pages

RAM_BYTES = 256 << 20  # that the values take turns in
CASES = {"64 MiB": (64 << 20, 0), "64 MiB, through the buffer": (64 << 20, 64), "256 KiB": (256 << 10, 0)}

PR_SET_THP_DISABLE = 41
FIO = (1 << 20, 32), (8 << 20, 8)  # the largest request, and how many are in flight


def ours(folder, total, size, skew, depth, huge):
    """Bytes a second, for writing and for reading. The file has been written once before."""
    assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, int(not huge), 0, 0, 0) == 0
    with mock.patch.object(streams, "DISK_DEPTH", depth):
        disk = Disk(streams.Streams())
    disk.configure(folder, 16 << 30)
    memory = torch.frombuffer(map_pages(RAM_BYTES + size), dtype=torch.uint8).random_()[skew:].split(size)
    extents, rates = [disk.file.allocate(size) for _ in range(total // size)], []
    for queue in (Queue.DISK_OUT, Queue.DISK_OUT, Queue.DISK_IN):
        start = time.perf_counter()
        [disk.submit(queue, extent, memory[i % (RAM_BYTES // size)]) for i, extent in enumerate(extents)][-1].result()
        rates.append(total / (time.perf_counter() - start))
    return rates[1:]


def fio(folder, total, size):
    """The best of some settings, for each way."""
    return [max(rates) for rates in zip(*(fio_with(folder, total, size, *each) for each in FIO), strict=True)]


def fio_with(folder, total, size, largest, depth):
    rates = []
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        for kind in ("write", "write", "read"):
            settings = {"name": "disk", "filename": file.name, "rw": kind, "size": total, "bs": min(size, largest)}
            settings |= {"direct": 1, "ioengine": "libaio", "iodepth": depth, "output-format": "json"}
            command = ["fio", *(f"--{name}={value}" for name, value in settings.items())]
            printed = subprocess.check_output(command)
            rates.append(json.loads(printed)["jobs"][0][kind]["bw_bytes"])
    return rates[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=default_directory())
    parser.add_argument("--gib", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    total, depth = args.gib << 30, streams.DISK_DEPTH
    print(f"| values of | way | ours, 1 request in flight | ours, {depth} | fio | ratio | ours, in huge pages |")
    print("|---" * 7 + "|")
    ways = (1, False), (depth, False), (depth, True)
    for name, (size, skew) in CASES.items():
        rounds = [
            (*(ours(args.folder, total, size, skew, *each) for each in ways), fio(args.folder, total, size))
            for _ in range(args.rounds)
        ]
        for column, way in enumerate(("write", "read")):
            one, many, huge, theirs = (
                statistics.median(each[column] for each in runs) / 1e9 for runs in zip(*rounds, strict=True)
            )
            shown = " | ".join(f"{rate:.2f}" for rate in (one, many, theirs, many / theirs, huge))
            print(f"| {name} | {way} | {shown} |", flush=True)


if __name__ == "__main__":
    main()
