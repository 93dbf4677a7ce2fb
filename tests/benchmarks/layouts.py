"""Real processes on gloo: PYTHONPATH=tests python tests/benchmarks/layouts.py [sixteen | namespaces | zero | peers]."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import outside
import torch
import torch.distributed as dist

import jobs
import partitioner
from partitioner import Layout
from partitioner.passes.parallel import decide

MIB = 2**20
ROUNDS, WARM_UP, TIMED = 3, 3, 4


def against_one_process(layout, make):
    """`train_both` raises if a loss, a norm or a weight differs."""
    step = jobs.train_both(layout, make(layers=4), jobs.language_step, torch.randint(128, (4, 16, 16)))
    return dict(step.plan._summary.rows)["network"]


def sixteen():
    for make in (jobs.gpt2, jobs.llama):
        sent = jobs.run(Layout(data=2, shard=2, tensor=2, pipeline=2), against_one_process, make, patience=1200)
        print(f"{make.__name__} on {len(sent)} processes equals one process. Process 0: {sent[0]}")


def namespaces():
    """Two torchrun nodes joined by a virtual cable. It needs root."""
    names = [f"pt{os.getpid()}{side}" for side in "ab"]

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip("link add {0} netns {0} type veth peer name {1} netns {1}".format(*names))
        for node, name in enumerate(names):
            for line in (f"address add 192.0.2.{node + 1}/24 dev {name}", f"link set {name} up", "link set lo up"):
                ip(f"-n {name} {line}")
        nodes = []
        for node, name in enumerate(names):
            command = ["ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += [f"--node-rank={node}", "--nproc-per-node=2", "--master-addr=192.0.2.1", __file__, "in_a_node"]
            nodes.append(subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": name}))
            stack.callback(nodes[-1].terminate)
        assert not any(node.wait(600) for node in nodes)


def in_a_node():
    torch.manual_seed(0)
    against_one_process(Layout(shard=2, pipeline=2), jobs.llama)
    if not jobs.rank() % 2:
        cable = os.environ["GLOO_SOCKET_IFNAME"]
        print(f"Node {jobs.rank() // 2} equals one process, and sent {sent_on(cable) / MIB:.2f} MiB over the cable.")
    dist.destroy_process_group()


def sent_on(interface):
    """By the kernel's count, headers included."""
    rows = dict(line.strip().split(":") for line in Path("/proc/self/net/dev").read_text().splitlines()[2:])
    return int(rows[interface].split()[8])


def measure(make_step, tokens):
    """Seconds for a step, the growth of this process's peak resident size, and the job's bytes sent in a step."""
    dist.init_process_group("gloo")
    small, _ = make_step(1, 64)
    for _ in range(WARM_UP):  # so that the libraries' own memory is not counted
        small(tokens[:, :8])
    del small, _
    before = outside.size_now()
    step, parameters = make_step(None, None)
    for _ in range(WARM_UP):
        step(tokens)
    outside.reset_peak()
    if hasattr(step, "stats"):
        step.stats.peak_bytes = 0
        step._runner.owner.executor._measuring = None
    dist.barrier()
    sent, times = sent_on("lo"), []
    for _ in range(TIMED):
        start = time.perf_counter()
        step(tokens)
        dist.barrier()
        times.append(time.perf_counter() - start)
    figures = {"seconds": statistics.median(times), "peak": outside.status("VmHWM") - before, "parameters": parameters}
    figures["sent"] = (sent_on("lo") - sent) / TIMED
    if hasattr(step, "plan"):
        held = step.stats.peak_bytes + step._runner.owner.device.pool.in_use()
        figures |= {"planned": step.plan.bytes_sent, "ledger": held}
    return figures


def training(layout, kind, layers, width, rows, length, budget=None, device="cpu"):
    def make_step(few, narrow):
        model = jobs.llama(layers=few or layers, width=narrow or width, vocabulary=2048)
        parameters, wrapped = sum(param.numel() for param in model.parameters()), model
        quietly = contextlib.nullcontext
        if kind == "DDP":
            wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
            quietly = wrapped.no_sync
        elif kind == "FSDP2":
            from torch.distributed.fsdp import fully_shard

            for module in (*model.model.layers, model):
                fully_shard(module)
        optimizer = torch.optim.AdamW(model.parameters())

        def step(tokens):
            for last, part in enumerate(tokens.chunk(2)):
                with contextlib.nullcontext() if last else quietly():
                    wrapped(input_ids=part, labels=part).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        ours = kind == "ours"
        return partitioner.compile(step, device=device, layout=layout, budget=budget) if ours else step, parameters

    return measure(make_step, torch.randint(2048, (rows, length)))


def at_stage(layout, stage):
    """With an ample budget, so that the memory is the stage's own."""

    def levels(values, placements, count, wishes, original=decide._with_levels):
        chosen = original(values, placements, count, wishes)
        return {name: placement._replace(level=placement.level and stage) for name, placement in chosen.items()}

    with mock.patch.object(decide, "_with_levels", levels):
        return training(layout, "ours", 12, 768, 2, 8, "4GiB", "virtual")


def zero(count=4):
    print("| stage | formula | device's ledger | ratio | process | planned traffic | measured |\n" + "|---:" * 7 + "|")
    for stage, (whole, shared) in enumerate([(16, 0), (8, 8), (4, 12), (0, 16)]):
        results = jobs.run(Layout(shard=count) if stage else Layout(data=count), at_stage, stage, patience=1200)
        formula, planned = results[0]["parameters"] * (whole + shared / count), sum(r["planned"] for r in results)
        held, peak = max(r["ledger"] for r in results), max(r["peak"] for r in results)
        sizes = (f"{nbytes / MIB:,.0f} MiB" for nbytes in (formula, held, peak, planned, results[0]["sent"]))
        print("| {} | {} | {} | {ratio:.2f} | {} | {} | {} |".format(stage, *sizes, ratio=held / formula), flush=True)


def peers():
    print("| tokens a process | | step | peak | time against the peer |\n|---:|---|---:|---:|---:|")
    for rows, length in ((4, 64), (8, 256)):
        shape, found = (8, 512, rows, length), {}
        for _ in range(ROUNDS):
            for peer, layout in (("DDP", Layout(data=2)), ("FSDP2", Layout(shard=2))):
                theirs = jobs.run(layout, training, peer, *shape, patience=1200)
                budget = None if peer == "DDP" else int(0.95 * min(each["peak"] for each in theirs))
                ours = jobs.run(layout, training, "ours", *shape, budget, patience=1200)
                for name, results in ((peer, theirs), (f"ours, {layout._mesh(rank=0)}", ours)):
                    found.setdefault(name, []).append((results[0]["seconds"], max(each["peak"] for each in results)))
        medians = [(name, *map(statistics.median, zip(*runs, strict=True))) for name, runs in found.items()]
        for position, (name, seconds, peak) in enumerate(medians):
            ratio = f"{seconds / medians[position - 1][1]:.2f}" if position % 2 else ""
            print(f"| {rows * length} | {name} | {seconds:.2f} s | {peak / MIB:,.0f} MiB | {ratio} |", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("sixteen", "zero", "peers", *["namespaces"] * (os.getuid() == 0)):
        {function.__name__: function for function in (sixteen, namespaces, in_a_node, zero, peers)}[name]()
