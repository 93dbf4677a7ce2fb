"""A table of over ten times its RAM, with skewed keys, beside tables that are all in RAM. They take turns.

python tests/benchmarks/tiered.py
"""

import contextlib
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import outside
import torch
from torch import nn

import partitioner
from partitioner.runtime.disk.spill import default_directory

MIB = 2**20
ROWS, WIDTH, RAM_BYTES, SKEW = 4_200_000, 64, 100 * MIB, 1.1
BATCH, FIELDS, BAG = 1024, 13, 2
WARM_UP, STEPS, ROUNDS = 300, 20, 7
KINDS = ["ours, all in RAM", "ours", "nn.EmbeddingBag", "TorchRec"]
WAYS = {"ours": ["", ", no prefetch", ", page cache dropped"]}


def batches():
    """Zipf's law over the ids, with the popular ones scattered."""
    generator, shares = np.random.default_rng(0), np.cumsum(np.arange(1, ROWS + 1) ** -SKEW)
    while True:
        ranks = shares.searchsorted(generator.random(BATCH * FIELDS * BAG) * shares[-1])
        yield torch.from_numpy(ranks * 2_654_435_761 % ROWS).view(-1, BAG)


def ours(kind, folder):
    budget = 3 * 4 * ROWS * (WIDTH + 9) if "all in RAM" in kind else RAM_BYTES
    table = partitioner.nn.TieredEmbeddingBag(WIDTH, mode="sum", ram_budget=budget, spill_dir=folder)
    for first in range(0, ROWS, 1 << 13):  # so that every row exists
        table(torch.arange(first, min(ROWS, first + (1 << 13)))[:, None]).sum().backward()
        table.step()
    return table, table.step, table.prefetch if kind == "ours" else lambda _: None


def plain():
    table = nn.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=True)
    optimizer = torch.optim.Adagrad(table.parameters(), 0.05)
    return table, lambda: (optimizer.step(), optimizer.zero_grad()), lambda _: None


def torchrec():
    import torchrec
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    config = torchrec.EmbeddingBagConfig(ROWS, WIDTH, name="table", feature_names=["ids"])
    bags = FusedEmbeddingBagCollection(
        [config], torchrec.optim.RowWiseAdagrad, {"lr": 0.05}, device=torch.device("cpu")
    )
    offsets = torch.arange(BATCH * FIELDS + 1) * BAG

    def table(ids):
        return bags(torchrec.KeyedJaggedTensor(["ids"], ids.flatten(), offsets=offsets)).values()

    return table, lambda: None, lambda _: None  # its update is part of backward


def child(kind, folder):
    torch.set_num_threads(1)  # the other core is a table's own, if it uses one
    source = batches()
    tower = nn.Sequential(
        nn.Linear(FIELDS * WIDTH, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 1)
    )
    optimizer = torch.optim.SGD(tower.parameters(), 1e-3)
    tower(torch.ones(BATCH, FIELDS * WIDTH)).sum().backward()
    if kind == "TorchRec":
        importlib.import_module("torchrec")
    elif kind.startswith("ours"):  # so that the libraries' own memory is not counted
        small = partitioner.nn.TieredEmbeddingBag(WIDTH, ram_budget=1)
        small(next(source)[:9]).sum().backward()
        small.step()
        small.hit_rates()
    before = outside.size_now()
    table, update, prefetch = (
        ours(kind, folder) if kind.startswith("ours") else torchrec() if kind == "TorchRec" else plain()
    )

    def run(steps, dense, way=""):
        data = [next(source) for _ in range(steps)]
        for path in Path(folder).rglob("*.sst") if "dropped" in way else ():
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = time.perf_counter()
        for number, ids in enumerate(data, 1):
            x = table(ids).view(BATCH, -1)
            if number < steps and "no prefetch" not in way:
                prefetch(data[number])
            (tower(x) if dense else x).sub(1).square().mean().backward()
            if dense:
                optimizer.step()
                optimizer.zero_grad()
            update()
        if kind.startswith("ours"):
            table.hit_rates()  # it waits for the last update
        return steps * BATCH / (time.perf_counter() - start)

    def warm_up():
        for _ in range(WARM_UP // STEPS if kind.startswith("ours") else 1):
            run(STEPS, False)
        outside.reset_peak()
        if kind.startswith("ours"):
            table.hit_rates(reset=True)

    def report():
        return outside.status("VmHWM") - before, table.hit_rates() if kind.startswith("ours") else {}

    outside.serve(run=run, warm_up=warm_up, report=report)


def main():
    kinds = [kind for kind in KINDS if kind != "TorchRec" or importlib.util.find_spec("torchrec")]
    print(f"{ROWS:,} rows are {4 * ROWS * (WIDTH + 1) / MIB:,.0f} MiB with state, for {RAM_BYTES // MIB} MiB of RAM.")
    with contextlib.ExitStack() as stack:
        folders = (stack.enter_context(tempfile.TemporaryDirectory(dir=default_directory())) for _ in kinds)
        children = {k: stack.enter_context(outside.Child(__file__, k, f)) for k, f in zip(kinds, folders, strict=True)}
        rows = [(kind, way) for kind in kinds for way in WAYS.get(kind, [""])]
        speeds = {(*row, dense): [] for dense in (True, False) for row in rows}
        for each in children.values():
            each.ask("warm_up")
        for kind, way, dense in [*speeds] * ROUNDS:
            speeds[kind, way, dense].append(children[kind].ask("run", STEPS, dense, way))
        print("| table | samples/s | of all in RAM | table alone | of all in RAM | peak, MiB | hit rates |")
        print("|---|" + "---:|" * 5 + "---|")
        for kind, way in rows:
            cells, (peak, rates) = [], children[kind].ask("report")
            for dense in (True, False):
                own = speeds[kind, way, dense]
                ratios = (a / b for a, b in zip(own, speeds[KINDS[0], "", dense], strict=True))
                cells += f"{statistics.median(own):,.0f}", f"{statistics.median(ratios):.2f}"
            shown = ", ".join(f"{tier} {rate:.1%}" for tier, rate in rates.items())
            print(f"| {kind}{way} | {' | '.join(cells)} | {peak / MIB:,.0f} | {shown} |")


if __name__ == "__main__":
    child(*sys.argv[2:]) if "--child" in sys.argv else main()
