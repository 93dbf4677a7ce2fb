"""`partitioner.checkpoint`: across layouts, through deaths, and on bad input."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import partitioner
from partitioner import Layout, PeerError, checkpoint
from partitioner.checkpoint import boxes, tensors
from partitioner.runtime.disk import mapped
from stored import make
from support import TESTS, jobs, resumable

STORED = TESTS / "stored" / "checkpoint-1"


def carry_on(layout, folder, budget=1 << 30):
    torch.manual_seed(0)
    model, batches = jobs.gpt2(), torch.randint(128, (8, 8, 16))
    optimizer = jobs.adamw(model.parameters())
    step = jobs.language_step(model, optimizer)
    step = partitioner.compile(step, device="virtual", layout=layout, budget=budget) if layout else step
    done = (checkpoint.load(folder, model=model, optimizer=optimizer) or {"done": 0})["done"]
    for batch in batches[done : done + 2]:
        step(jobs.own_part(layout or Layout(), batch))
    checkpoint.save(folder, model=model, optimizer=optimizer, done=done + 2)


def exported(folder, item=None):
    checkpoint.export(folder, f"{folder}.pt", item)
    return torch.load(f"{folder}.pt", weights_only=True)


@pytest.mark.slow
def test_a_run_passes_from_layout_to_layout(tmp_path):
    jobs.run(Layout(shard=2, tensor=2), carry_on, tmp_path / "job", 400_000)
    jobs.run(Layout(pipeline=2), carry_on, tmp_path / "job")
    carry_on(None, tmp_path / "job")
    for _ in range(3):
        carry_on(None, tmp_path / "alone")
    ours, theirs = exported(tmp_path / "job"), exported(tmp_path / "alone")
    assert ours.pop("done") == theirs.pop("done") == 6
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=1e-4, atol=2e-5)
    torch.testing.assert_close(ours["optimizer"]["state"], theirs["optimizer"]["state"], rtol=1e-3, atol=1e-6)
    jobs.gpt2().load_state_dict(exported(tmp_path / "job", "model"))
    assert sorted(os.listdir(tmp_path / "job")) == ["3", "latest.json", "lock"]


def assert_same_ending(folder, tmp_path, layout):
    jobs.run(layout, resumable.train, tmp_path / "calm")
    ours, calm = exported(folder), exported(tmp_path / "calm")
    assert ours["done"] == resumable.STEPS and ours["scheduler"] == calm["scheduler"]
    torch.testing.assert_close(ours["model"], calm["model"], rtol=0, atol=1e-6)  # a step moves a weight by 1e-3


@pytest.mark.parametrize(
    ("fate", "layout"),
    [
        ("mid-step", Layout(pipeline=2)),
        pytest.param("mid-step", Layout(data=2, tensor=2), marks=pytest.mark.slow),
        ("mid-save", Layout(shard=2)),
    ],
    ids=str,
)
@pytest.mark.slow
def test_when_a_process_is_killed_the_others_end_and_the_run_resumes(fate, layout, tmp_path):
    ends = jobs.outcomes(jobs.world_of(layout), resumable.train, layout, tmp_path / "run", fate)
    assert ends.pop(1) is None and all(isinstance(end, PeerError) for end in ends)
    assert set(jobs.run(layout, resumable.train, tmp_path / "run")) == {resumable.FATAL_STEP}
    assert_same_ending(tmp_path / "run", tmp_path, layout)


@pytest.mark.slow
def test_torchrun_restarts_from_the_last_whole_checkpoint(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={jobs.free_port()}"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    command = [*launch, resumable.__file__, tmp_path / "run", "mid-save"]
    subprocess.run(command, env=environment, check=True, timeout=jobs.PATIENCE_SECONDS)
    assert (tmp_path / "run.began").read_text() == f"attempt 1 at step {resumable.FATAL_STEP}"
    assert_same_ending(tmp_path / "run", tmp_path, Layout(shard=2))


@pytest.mark.parametrize("version", [1, 2])
def test_the_stored_sample_opens(version):
    items, expected = make.trained(0), make.trained(1)
    assert checkpoint.load(STORED.with_name(f"checkpoint-{version}"), **items) == {"step": 1}
    for ours, theirs in zip(items.values(), expected.values(), strict=True):
        states = [each.state_dict() for each in (ours, theirs)]
        torch.testing.assert_close(*(state.get("state", state) for state in states))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_boxes_hold_a_stretch_exactly(shape, data):
    numbers = torch.arange(torch.Size(shape).numel()).view(shape)
    low, high = sorted(data.draw(st.integers(0, numbers.numel())) for _ in range(2))
    found = [
        numbers[tuple(slice(start, start + size) for start, size in zip(*box, strict=True))].flatten().tolist()
        for box in boxes.boxes_of_stretch(tuple(shape), low, high)
    ]
    assert [number for box in found for number in box] == list(range(low, high))


def test_a_large_checkpoint_is_written_and_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(boxes, "MAX_BOX_BYTES", 100_000)
    monkeypatch.setattr(tensors.system, "share_bytes", lambda: 1)
    items = {"big": torch.randn(600, 600).t(), "odd": {1: [torch.ones(2), torch.ones(())], "1": (torch.zeros(0), "é")}}
    checkpoint.save(tmp_path, **items)
    loaded = checkpoint.load(tmp_path)
    assert torch.equal(loaded["big"], items["big"]) and mapped.is_a_file(loaded["big"].untyped_storage())
    assert str(loaded["odd"]) == str(items["odd"])


def test_what_cannot_be_saved_or_loaded_leaves_everything_as_it_was(tmp_path):
    model, other = nn.Linear(3, 4), nn.Sequential(nn.Linear(3, 4))
    assert checkpoint.load(tmp_path / "new", model=model) is None
    checkpoint.save(tmp_path / "run", model=model)
    with pytest.raises(TypeError, match="holds tensors, numbers"):
        checkpoint.save(tmp_path / "run", model=model, where=tmp_path)
    with pytest.raises(ValueError, match="holds other files"):
        checkpoint.save(tmp_path, model=model)
    with pytest.raises(ValueError, match=r"another model: model\.0\.weight is absent there"):
        checkpoint.load(tmp_path / "run", model=other)
    with pytest.raises(ValueError, match="Did you mean 'model'"):
        checkpoint.load(tmp_path / "run", modle=model)
    with pytest.raises(TypeError, match="step has no load_state_dict"):
        checkpoint.load(tmp_path / "run", step=0)
    with pytest.raises(partitioner.UnsupportedError, match="between steps"):
        partitioner.compile(lambda: checkpoint.save(tmp_path / "run"), device="virtual")()
    torch.testing.assert_close(exported(tmp_path / "run", "model"), model.state_dict())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latest.json", json.dumps({"format": 3}), "Upgrade partitioner"),
        ("latest.json", json.dumps({"format": 1, "number": "../1"}), "which is not there"),
        ("latest.json", "[", "is damaged"),
        ("1/items.pt", "", "is damaged"),
        ("1/.metadata", "", "is damaged"),
        ("1/__1_0.distcp", "", "is damaged"),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, name, content, message):
    (shutil.copytree(STORED, tmp_path / "copy") / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        checkpoint.load(tmp_path / "copy")
