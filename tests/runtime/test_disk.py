"""The disk tier: its budget, its files, and what happens when it fails."""

import contextlib
import errno
import gc
import itertools
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import partitioner
from partitioner.driver.plans.runnable import Runnable
from partitioner.passes.ir.program import Step
from partitioner.passes.schedule.instructions import Action, Move
from partitioner.runtime import system
from partitioner.runtime.backends.cpu import CpuDevice
from partitioner.runtime.disk import spill
from partitioner.runtime.disk.spill import SpillFile
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.spec.sizes import PAGE, whole_pages
from support import assert_same, limited_training, mlp, on_cpu, plain_step, run_script

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
BUDGET, HOST_BUDGET = 150_000, 256 << 10


def training(target, budget=BUDGET, **options):
    torch.manual_seed(0)
    model = target.model(mlp(depth=8))
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
    step = plain_step(model, optimizer, clip=1.0)
    return model, optimizer, (budget and target.compile(step, target.fixed_bytes() + budget, **options)) or step


def run(target, **options):
    model, optimizer, step = training(target, **options)
    losses = [step(*target.batch(16)) for _ in range(4)]
    return step, on_cpu((losses, model.state_dict(), optimizer.state_dict()["state"]))


def actions(step):
    return [i for part in step.plan.parts for i in part.compiled.schedule.instructions if isinstance(i, Move | Step)]


def open_files(folder, process="self"):
    links = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(OSError):
            links += [link] * os.readlink(link).startswith(str(folder))
    return links


def test_three_tiers_keep_both_budgets(target):
    _, want = run(target, budget=None)
    step, got = run(target, host_budget=HOST_BUDGET)
    assert_same(got, want, exact=False)
    assert HOST_BUDGET / 2 < step.stats.host_peak_bytes <= HOST_BUDGET
    assert step.plan.host_peak_bytes <= HOST_BUDGET
    used = {item.action for item in actions(step) if isinstance(item, Move)}
    assert {Action.FETCH, Action.OFFLOAD} <= used and {Action.READ, Action.LOAD} & used and "disk" in str(step.plan)


def test_the_host_budget_covers_every_pinned_byte(cpu, virtual, monkeypatch):
    pin, most = virtual.device.streams.pin, [0]

    def watched(address, nbytes):
        pinned = pin(address, nbytes)
        most.append(sum(virtual.device.streams.pinned.values()))
        return pinned

    monkeypatch.setattr(virtual.device.streams, "pin", watched)
    run(cpu, host_budget=HOST_BUDGET)
    assert HOST_BUDGET / 2 < max(most) <= HOST_BUDGET


def test_a_lower_host_budget_sheds_what_an_earlier_step_left_and_a_higher_one_takes_it_back(cpu, virtual):
    model, optimizer, ample = training(cpu)
    ample(*cpu.batch(16))
    assert virtual.device.pool.held_bytes > HOST_BUDGET
    step = cpu.compile(plain_step(model, optimizer), BUDGET, host_budget=HOST_BUDGET)
    step(*cpu.batch(16))
    assert virtual.device.pool.held_bytes < step.stats.host_peak_bytes + 1 <= HOST_BUDGET + 1
    for _ in range(2):
        ample(*cpu.batch(16))
    assert "disk" not in str(ample.plan)


def test_reads_are_issued_ahead_of_their_use_and_run_on_other_threads(monkeypatch):
    threads, read = set(), SpillFile.read
    monkeypatch.setattr(SpillFile, "read", lambda *args: threads.add(threading.current_thread()) or read(*args))
    model = mlp(depth=12).requires_grad_(False)
    step = partitioner.compile(lambda x: model(x), budget=200_000, device="cpu")
    for _ in range(3):
        step(torch.randn(64, 64))
    items, ahead = actions(step), []
    for i, item in enumerate(items):
        if isinstance(item, Move) and item.action is Action.READ:
            steps = [later for later in items[i:] if isinstance(later, Step)]
            ahead.append(next(n for n, later in enumerate(steps) if item.value in later.op.reads))
    assert sum(n > 0 for n in ahead) > len(ahead) / 2
    assert threads and threading.main_thread() not in threads


@pytest.mark.parametrize("direct", [True, False])
@settings(max_examples=40)
@given(nbytes=st.integers(1, 40_000), cuts=st.lists(st.floats(0, 1), max_size=4), skew=st.sampled_from([0, 64]))
def test_windows_at_any_offset_leave_their_neighbours_alone(tmp_path_factory, direct, nbytes, cuts, skew):
    disk = CpuDevice().disk
    disk.configure(tmp_path_factory.getbasetemp(), 0)
    with pytest.MonkeyPatch.context() as patch:
        if not direct:
            patch.delattr(os, "O_DIRECT", raising=False)
        extents = [disk.file.allocate(nbytes) for _ in range(2)]
    assert direct or not disk.file.direct
    data = torch.frombuffer(system.map_pages(nbytes + skew), dtype=torch.uint8)[skew : skew + nbytes].random_()
    disk.transfer(Queue.DISK_OUT, extents[1], data)
    for start, stop in reversed(list(itertools.pairwise(sorted({0, nbytes, *(int(c * nbytes) for c in cuts)})))):
        disk.transfer(Queue.DISK_OUT, extents[0].window(start, stop - start), data[start:stop])
    for extent in extents:
        back = torch.empty_like(data)
        disk.transfer(Queue.DISK_IN, extent, back)
        assert torch.equal(back, data)


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 30_000), st.integers(0, 9)), max_size=40))
def test_extents_never_overlap_and_all_space_comes_back(tmp_path_factory, requests):
    file, live = SpillFile(tmp_path_factory.getbasetemp()), {}
    for nbytes, key in requests:
        live[key] = file.allocate(nbytes)
        ranges = sorted((start, start + length) for extent in live.values() for start, length in extent.runs)
        assert sum(length for _, length in live[key].runs) == whole_pages(nbytes)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(ranges))
        assert file.in_use() == sum(end - start for start, end in ranges)
    live.clear()
    file.trim()
    assert os.fstat(file.fileno()).st_size == 0


def test_a_value_fills_the_holes_that_others_have_left(virtual, tmp_path):
    disk = virtual.device.disk
    disk.configure(tmp_path, 1 << 20)
    kept = [disk.file.allocate(pages * PAGE) for pages in (3, 1, 2, 1, 4, 1)][1::2]
    data, size = torch.randint(256, (9 * PAGE - 5,), dtype=torch.uint8), os.fstat(disk.file.fileno())
    extent, back = disk.file.allocate(len(data)), torch.empty(5 * PAGE, dtype=torch.uint8)
    disk.transfer(Queue.DISK_OUT, extent, data)
    disk.transfer(Queue.DISK_IN, extent.window(10_001, len(back)), back)
    assert torch.equal(back, data[10_001:][: len(back)])
    assert len(extent.runs) == len(kept) and os.fstat(disk.file.fileno()).st_size == size.st_size


@pytest.mark.parametrize("most_kib", range(150, 500, 50))
def test_a_quota_never_tears_an_update(tiered, tmp_path, monkeypatch, most_kib):
    def claim(descriptor, start, nbytes):
        assert not running, "space is taken before a schedule starts"
        if start + nbytes > most_kib << 10:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        os.ftruncate(descriptor, start + nbytes)

    model, optimizer, step = training(tiered, spill_dir=tmp_path)
    running, run = [], Runnable.run
    monkeypatch.setattr(Runnable, "run", lambda *args: (running.append(1), run(*args), running.clear()))
    monkeypatch.setattr(os, "posix_fallocate", claim)
    for _ in range(3):
        before = [weight.tolist() for weight in model.parameters()]
        try:
            step(*tiered.batch())
        except OSError as error:
            assert "quota" in str(error) and before == [weight.tolist() for weight in model.parameters()]
            optimizer.zero_grad()


def test_too_little_free_space_is_found_before_any_op_runs(tiered, tmp_path, monkeypatch):
    model, optimizer, step = training(tiered, spill_dir=tmp_path)
    before, batch = on_cpu(model.state_dict()), tiered.batch(16)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"only 100\.0 KiB is free.*spill_dir") as raised:
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 100 << 10))
        step(*batch)
    assert raised.value.errno == errno.ENOSPC and str(tmp_path) in str(raised.value)
    assert_same(model.state_dict(), before)
    assert not optimizer.state
    optimizer.zero_grad()
    assert_same(step(*batch), training(tiered, budget=None)[2](*batch), exact=False)


@pytest.mark.slow
@pytest.mark.parametrize(("call", "code"), [("pwrite", errno.ENOSPC), ("preadv", errno.EIO)])
@pytest.mark.parametrize("share", [0.3, 0.95])
def test_a_failing_disk_loses_no_weight(tiered, monkeypatch, call, code, share):
    batch = tiered.batch(16)
    model, _, step = training(tiered, budget=None)
    states = [(step(*batch), on_cpu(model.state_dict()))[1] for _ in range(9)]
    real, calls, fail_from = getattr(os, call), [], float("inf")

    def flaky(*args):
        calls.append(1)
        if len(calls) > fail_from:
            raise OSError(code, os.strerror(code))
        return real(*args)

    monkeypatch.setattr(os, call, flaky)
    model = optimizer = step = None
    gc.collect()
    model, optimizer, step = training(tiered, **({"host_budget": HOST_BUDGET} if tiered.options else {}))
    done = 0
    with pytest.raises(OSError, match=f"spill file in .*{os.strerror(code)}") as raised:
        while done < len(states) - 1:  # the number of calls varies, so a step may end before the disk fails
            fail_from = int(share * len(calls)) if done >= 3 else float("inf")
            calls.clear()
            step(*batch)
            done += 1
            assert call == "pwrite" or len(calls) <= fail_from  # only a write can be in flight after its step
    fail_from = float("inf")
    interrupted = "a step ahead" in "".join(getattr(raised.value, "__notes__", ()))
    for name, value in on_cpu(model.state_dict()).items():
        allowed = [state[name] for state in states[done - 1 : done + interrupted]]
        assert any(torch.allclose(value, state, atol=1e-5) for state in allowed), name
    optimizer.zero_grad()
    assert step(*batch).isfinite()


SPILL_AND_WAIT = """
import sys, torch, partitioner
model = partitioner.place(torch.nn.Linear(512, 512, device="meta"), "cpu", spill_dir=sys.argv[1])
partitioner.compile(lambda x: model(x).sum(), budget="1MiB", spill_dir=sys.argv[1])(torch.ones(512))
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
@linux
def test_spill_files_are_private_and_vanish_after_a_kill(tmp_path):
    folder, pipe = tmp_path / "new folder", subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", SPILL_AND_WAIT, folder], stdin=pipe, stdout=pipe) as child:
        assert child.stdout.readline()
        ((status),) = [link.stat() for link in open_files(folder, child.pid)]
        child.send_signal(signal.SIGKILL)
    assert (status.st_nlink, stat.S_IMODE(status.st_mode) & 0o077) == (0, 0)
    assert status.st_size >= 1 << 20
    assert not list(folder.iterdir())


@pytest.mark.skipif(not spill.is_in_ram(Path("/dev/shm")), reason="needs a tmpfs")
def test_a_spill_dir_in_ram_is_noticed_and_is_never_the_default(monkeypatch):
    with pytest.warns(RuntimeWarning, match="in RAM .* saves no memory"):
        partitioner.place(torch.nn.Linear(8, 8, device="meta"), "cpu", spill_dir="/dev/shm")
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/shm")
    assert not spill.default_directory().is_relative_to("/dev/shm")


def test_bad_options_are_refused_when_decorating(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="file is not a folder"):
        partitioner.compile(spill_dir=tmp_path / "file" / "inside")
    with pytest.raises(TypeError, match="spill_dir"):
        partitioner.compile(spill_dir=3)
    with pytest.raises(ValueError, match="host_budget='8G' is ambiguous"):
        partitioner.compile(host_budget="8G")
    with pytest.raises(ValueError, match="below 64 KiB"):
        partitioner.compile(host_budget=1000)


V2_STAT = "anon 7\ninactive_file 100\nactive_file 700\nfile_dirty 200\nfile_writeback 100\n"
V1_STAT = "total_inactive_file 100\ntotal_active_file 700\ntotal_dirty 200\ntotal_writeback 100\n"


@pytest.mark.parametrize(
    ("line", "folder", "files", "stat"),
    [
        ("0::/job/task", "job", ("memory.max", "memory.current"), V2_STAT),
        ("0::/job/task", "job", ("memory.high", "memory.current"), V2_STAT),
        ("4:memory:/elsewhere", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), V1_STAT),
    ],
)
def test_available_ram_is_a_containers_where_there_is_one(tmp_path, monkeypatch, line, folder, files, stat):
    """Clean pages of files are free, whether or not they have been read twice."""
    contents = {
        "proc/self/cgroup": f"3:cpu:/\n{line}\n",
        "sys/fs/cgroup/job/task/memory.max": "max\n",
        f"sys/fs/cgroup/{folder}/{files[0]}": "5000\n",
        f"sys/fs/cgroup/{folder}/{files[1]}": "3000\n",
        f"sys/fs/cgroup/{folder}/memory.stat": stat,
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000 << 10, available=900 << 10))
    assert system.system_bytes(tmp_path) == (5000, 2500)
    (tmp_path / "proc/self/cgroup").unlink()
    assert system.system_bytes(tmp_path) == (1000 << 10, 900 << 10)


def test_processes_of_one_machine_share_its_ram(monkeypatch):
    monkeypatch.setattr(system, "system_bytes", lambda: (2000, 1000))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert system.share_bytes() == 200


def test_cpu_is_the_device_of_cpu_tensors_and_its_results_are_ordinary(small_pieces):
    step = partitioner.compile(lambda x: x.exp(), host_budget="1MiB")
    x = torch.randn(100, 100)
    result = step(x)
    assert str(step.plan).startswith("Plan for cpu") and step.plan.setting.budget == 1 << 20
    assert "bounds the tensors only" in str(step.plan)
    assert torch.equal(result, x.exp())
    assert result.resize_(20_000).shape == (20_000,)


@linux
@pytest.mark.slow
def test_a_model_trains_and_saves_under_a_hard_limit_that_its_weights_exceed(tmp_path):
    result = json.loads(run_script("support/limited_training.py", tmp_path / "model.safetensors"))
    eager = limited_training.build()
    assert result["losses"] == pytest.approx(limited_training.train(eager, lambda step: step), rel=1e-5)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), eager.state_dict())
    assert result["growth"] <= limited_training.BUDGET * 1.05 + (64 << 20)


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "a"}, 8),
        ({"SLURM_NTASKS_PER_NODE": "8"}, 1),  # a batch script that starts one process
        ({"SLURM_STEP_TASKS_PER_NODE": "4"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 3),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2)", "LOCAL_WORLD_SIZE": "4"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x4)", "LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "a"}, 8),
    ],
    ids=str,
)
def test_ram_is_shared_among_the_processes_of_a_machine(monkeypatch, settings, count):
    monkeypatch.setattr(os, "environ", settings)
    monkeypatch.setattr(system, "system_bytes", lambda: (2400, 1200))
    assert system.share_bytes() == 960 // count


@pytest.mark.parametrize("kind", ["nfs4", "lustre", "fuse.gcsfuse"])
def test_the_default_folder_is_never_on_a_network(monkeypatch, tmp_path, kind):
    mounts = {"/": "fuse.fuse-overlayfs", f"{tmp_path}/home": kind}
    monkeypatch.setattr(
        psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint=at, fstype=of) for at, of in mounts.items()]
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path / "node"))
    assert spill.default_directory() == tmp_path / "node"
    mounts["/"] = kind
    with pytest.raises(OSError, match="Give a spill_dir"):
        spill.default_directory()
