"""Real processes on gloo: layouts.py sixteen | namespaces | zero cpu | zero virtual | peers | pipeline | scripts."""

import contextlib
import io
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import outside
import torch
import torch.distributed as dist

import partitioner
from partitioner import Layout
from partitioner.driver.devices import owner_of
from partitioner.passes.parallel import decide
from support import TESTS, jobs

MIB = 2**20
WARM_UP, PATIENCE = 3, 2400


def against_one_process(layout, make):
    """`train_both` raises if a loss, a norm or a weight differs."""
    step = jobs.train_both(layout, make(layers=4), jobs.language_step, torch.randint(128, (4, 16, 16)))
    return dict(step.plan.summary.rows)["network"]


def sixteen():
    for make in (jobs.gpt2, jobs.llama):
        sent = jobs.run(Layout(data=2, shard=2, tensor=2, pipeline=2), against_one_process, make, patience=PATIENCE)
        print(f"- `{make.__name__}` on {len(sent)} processes equals one process. The first one's traffic is: {sent[0]}")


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
        print(f"- Node {jobs.rank() // 2} equals one process, and sent {sent_on(cable) / MIB:.2f} MiB over the cable.")
    dist.destroy_process_group()


def sent_on(interface):
    """By the kernel's count, headers included."""
    rows = dict(line.strip().split(":") for line in Path("/proc/self/net/dev").read_text().splitlines()[2:])
    return int(rows[interface].split()[8])


def measure(make_step, tokens, turns):
    """Seconds for each step, the growth of this process's peak resident size, and the job's bytes sent in a step.

    Each of `turns` is whether this job takes a step, and what to wait for before it.
    """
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
        owner_of(step.plan.summary.device).device.reset_peak()
    times, sent = [], []
    for own, barrier in turns:
        (barrier.wait if barrier else dist.barrier)()
        if own:
            start, already = time.perf_counter(), sent_on("lo")
            step(tokens)
            dist.barrier()
            times.append(time.perf_counter() - start)
            sent.append(sent_on("lo") - already)
    figures = {"times": times, "peak": outside.status("VmHWM") - before, "parameters": parameters, "sent": max(sent)}
    if hasattr(step, "plan"):
        held = step.stats.peak_bytes + owner_of(step.plan.summary.device).device.pool.in_use()
        figures |= {"planned": step.plan.bytes_sent, "ledger": held}
    return figures


def training(layout, kind, shape, turns, device="cpu"):
    """`kind` is a peer's name, or the ZeRO stage that we are held to. The budget is ample."""
    layers, width, rows, length = shape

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

        options = {"device": device, "layout": layout, "budget": "8GiB"}
        return step if isinstance(kind, str) else partitioner.compile(step, **options), parameters

    def levels(values, placements, count, wishes, original=decide.with_levels):
        chosen = original(values, placements, count, wishes)
        return {name: placement._replace(level=placement.level and kind) for name, placement in chosen.items()}

    with mock.patch.object(decide, "with_levels", levels):
        return measure(make_step, torch.randint(2048, (rows, length)), turns)


def show(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def zero(device):
    count, width, by = {"cpu": (2, 1280, "peak"), "virtual": (4, 768, "ledger")}[device]
    print("\n| stage | ZeRO's formula, MiB | measured | ratio | planned traffic | measured |\n" + "|---:" * 6 + "|")
    for stage, (whole, shared) in enumerate([(16, 0), (8, 8), (4, 12), (0, 16)]):
        layout, turns = Layout(shard=count) if stage else Layout(data=count), [(True, None)] * 2
        results = jobs.run(layout, training, stage, (12, width, 2, 8), turns, device, patience=PATIENCE)
        formula, held = results[0]["parameters"] * (whole + shared / count), max(r[by] for r in results)
        planned, sent = sum(r["planned"] for r in results), max(r["sent"] for r in results)
        sizes = [f"{nbytes / MIB:,.0f}" for nbytes in (formula, held, planned, sent)]
        show(stage, *sizes[:2], f"{held / formula:.2f}", *sizes[2:])


def peers():
    """The jobs are all alive at once, and take their steps in turn."""
    kinds = {"DDP": "data", 0: "data", "FSDP2": "shard", 1: "shard", 3: "shard"}
    print("| parameters | tokens | | s/step | peak, MiB | sent, MiB | of the peer's time |")
    print("|---:|---:|---|---:|---:|---:|---:|")
    for layers, width, rows, length, rounds in ((4, 384, 4, 64, 21), (8, 512, 4, 64, 7), (8, 512, 4, 256, 5)):
        barrier, running = jobs.CONTEXT.Barrier(2 * len(kinds), timeout=PATIENCE), {}
        with ThreadPoolExecutor(len(kinds)) as pool:
            for kind, axis in kinds.items():
                turns = [(kind == other, barrier) for other in [*kinds] * rounds] + [(False, barrier)]
                job = Layout(**{axis: 2}), training, kind, (layers, width, rows, length), turns
                running[kind] = pool.submit(jobs.run, *job, patience=PATIENCE)
        peer = []
        for kind, axis in kinds.items():
            results, name, ratio = running[kind].result(), kind, ""
            times, peak = results[0]["times"], max(each["peak"] for each in results)
            if isinstance(kind, str):
                peer = times
            else:
                ratios = [ours / theirs for ours, theirs in zip(times, peer, strict=True)]
                name = f"ours, `{axis}=2`" + f", ZeRO {kind}" * bool(kind)
                ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            figures = f"{statistics.median(times):.2f}", f"{peak / MIB:,.0f}", f"{results[0]['sent'] / MIB:,.0f}"
            show(f"{results[0]['parameters'] / 1e6:.0f}M", rows * length, name, *figures, ratio)


def in_a_pipeline(layout, folder):
    """Seconds for each update of eight micro-batches, by how the loop is written."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    model, tokens, times = jobs.llama(layers=8, width=512, vocabulary=2048), torch.randint(2048, (8, 512)), {}
    optimizer = torch.optim.AdamW(model.parameters())

    def step(read):
        for part in tokens.chunk(8):
            (loss := model(input_ids=part, labels=part).loss).backward()
            read(loss)
        optimizer.step()
        optimizer.zero_grad()

    reads = {"no sync": lambda _: None, "`loss.item()` in each": torch.Tensor.item}
    reads["a gradient is read in each"] = lambda _: model.model.embed_tokens.weight.grad.norm().item()
    options = {"device": "cpu", "layout": layout, "budget": "8GiB"}
    step = partitioner.compile(step, **options)
    for name, read in [*reads.items()] * 5:
        start = time.perf_counter()
        step(read)
        times.setdefault(name, []).append(time.perf_counter() - start)

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, *_, **__):
            times.setdefault("Hugging Face's `Trainer`", []).append(time.perf_counter() - self.start)

    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "max_steps": 5}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(model, TrainingArguments(folder, **sizes, **quiet), train_dataset=rows, callbacks=[Clock()])
    with contextlib.redirect_stdout(io.StringIO()):
        partitioner.attach(trainer, **options).train()
    return {name: statistics.median(own[2:]) for name, own in times.items()}


def pipeline():
    with tempfile.TemporaryDirectory() as folder:
        times, _ = jobs.run(Layout(pipeline=2), in_a_pipeline, folder, patience=PATIENCE, OMP_NUM_THREADS=1)
    print("| the micro-batches' loop | s/step | of the time with no sync |\n|---|---:|---:|")
    for name, seconds in times.items():
        show(name, f"{seconds:.2f}", f"{seconds / times['no sync']:.2f}")


def run_script(launcher, script):
    """In each process. It prints the script's own line, and the process's growth from its imports on."""
    import torch.distributed.fsdp  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401

    before, sys.argv = outside.size_now(), script
    outside.reset_peak()
    with contextlib.redirect_stdout(io.StringIO()) as text:
        if launcher:
            partitioner.install(budget=launcher, device="cpu")
        runpy.run_path(str(TESTS / "support" / script[0]))
    return json.loads(text.getvalue() or "[]"), outside.status("VmHWM") - before


def scripts():
    """Each by itself, and then with a budget of 45% of what it took."""
    print("| script | its own peak, MiB | budget | peak under it | share | gap in loss |\n|---" + "|---:" * 5 + "|")
    for script in (["ddp_script.py", "1024", "24", "2048"], ["fsdp_script.py", "512", "8", "1024"]):
        (own, _), *_ = alone = jobs.outcomes(2, run_script, None, script, patience=PATIENCE)
        peak = max(nbytes for _, nbytes in alone)
        (ours, _), *_ = under = jobs.outcomes(2, run_script, int(peak * 0.45), script, patience=PATIENCE)
        held, gap = max(nbytes for _, nbytes in under), max(abs(a / b - 1) for a, b in zip(ours, own, strict=True))
        sizes = (f"{nbytes / MIB:,.0f}" for nbytes in (peak, peak * 0.45, held))
        show(f"`{script[0]}`", *sizes, f"{held / peak:.2f}", f"{gap:.0e}")


if __name__ == "__main__":
    {job.__name__: job for job in (sixteen, namespaces, in_a_node, zero, peers, pipeline, scripts)}[sys.argv[1]](
        *sys.argv[2:]
    )
