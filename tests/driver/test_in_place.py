"""Frozen weights stay in their checkpoint's files, and a weight that lives on the device has no copy in RAM."""

import copy
import itertools
import os
import random
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

import partitioner
from partitioner.runtime.disk.borrowed import Borrowed, CheckpointFile
from partitioner.runtime.disk.spill import SpillFile
from partitioner.runtime.system import map_pages
from partitioner.trace.tensors.tensor import version_of
from support import assert_same, jobs, mlp, plain_step
from support.mixtures import freeze_experts, layer_bytes, mixture, stacks, trainer

WIDTH = 200  # so that no weight is whole pages


def loaded(target, folder, frozen=True, **options):
    """A model in eager, and the same one placed from a file."""
    reference = mlp(4, WIDTH)
    save_file(reference.state_dict(), path := folder / "model.safetensors")
    model = partitioner.place(lambda: mlp(4, WIDTH), target.name, weights=path, spill_dir=folder, **options)
    for each in (reference, model) if frozen else ():
        each[:-1].requires_grad_(False)
    return reference, model, path


def steps(target, reference, model, folder, budget=300_000):
    budget += target.fixed_bytes()
    eager, step = (plain_step(each, jobs.adamw(each.parameters())) for each in (reference, model))
    step = target.compile(step, budget, spill_dir=folder)

    def check():
        x, y = target.batch(8, WIDTH)
        assert_same(step(x, y), eager(x.cpu(), y.cpu()), exact=False)
        target.check_peak(step, budget)

    return check


def is_borrowed(param):
    return isinstance(version_of(param).disk, Borrowed)


@pytest.mark.parametrize("frozen", [True, False])
def test_frozen_weights_are_never_copied_and_trained_ones_leave_the_file_alone(tiered, tmp_path, frozen):
    reference, model, path = loaded(tiered, tmp_path, frozen)
    before, spilled = path.read_bytes(), tiered.owner().device.disk.file.in_use()
    assert spilled < WIDTH * WIDTH * 4
    check = steps(tiered, reference, model, tmp_path)
    for _ in range(3):
        check()
    assert [is_borrowed(block[0].weight) for block in model[:-1]] == [frozen] * 4 and path.read_bytes() == before
    assert_same(model.state_dict(), reference.state_dict(), exact=False)


@pytest.mark.parametrize("direct", [True, False])
def test_any_run_of_a_file_is_read_to_any_address(tmp_path, monkeypatch, direct):
    (path := tmp_path / "file").write_bytes(data := random.Random(0).randbytes(50_001))
    if not direct:
        monkeypatch.delattr(os, "O_DIRECT")
    file = CheckpointFile(path)
    for offset, start, length in itertools.product((0, 1, 4095, 9041), (0, 8, 4096), (5, 8192, 12_345, 40_960)):
        memory = memoryview(map_pages(1 << 16))
        file.read(offset, memory[start : start + length])
        assert bytes(memory) == (bytes(start) + data[offset : offset + length]).ljust(1 << 16, b"\0")


def test_only_runs_that_follow_each_other_in_one_file_are_read_as_one(tmp_path):
    data = {}
    for seed in range(2):
        (path := tmp_path / str(seed)).write_bytes(content := random.Random(seed).randbytes(50_000))
        data[CheckpointFile(path)] = content
    a, b = data
    sources = [(a, 8, 9000), (a, 9008, 700), (a, 9708, 10_000), (b, 19_708, 9000), (b, 28_709, 50), (b, 0, 28_709)]
    extent = Borrowed(SpillFile(tmp_path), sources)
    wanted = b"".join(data[file][offset : offset + length] for file, offset, length in sources)
    assert extent.sources == [(a, 8, 19_700), *sources[3:]]
    for start in (0, 8999, 9700, 19_700):
        extent.read(start, memory := memoryview(map_pages(1 << 16))[: len(wanted) - start])
        assert bytes(memory) == wanted[start:]


def test_a_cast_copies(cpu, tmp_path):
    reference, model, _ = loaded(cpu, tmp_path, dtype=torch.bfloat16)
    assert not any(map(is_borrowed, model.parameters()))
    assert_same(model.state_dict(), reference.bfloat16().state_dict())


def test_the_file_may_be_touched_moved_saved_over_or_deleted(cpu, tmp_path):
    reference, model, path = loaded(cpu, tmp_path)
    os.utime(path, (1, 1))
    assert_same(model.state_dict(), reference.state_dict())
    save_file(mlp(4, WIDTH).state_dict(), path)
    assert_same(model.state_dict(), reference.state_dict())
    path.unlink()
    assert_same(model.state_dict(), reference.state_dict())
    assert is_borrowed(model[0][0].weight)


@pytest.mark.parametrize("shorter", [False, True])
def test_writing_over_the_file_is_an_error_and_never_other_weights(tiered, tmp_path, shorter):
    reference, model, path = loaded(tiered, tmp_path)
    check = steps(tiered, reference, model, tmp_path)
    check()
    save_file(mlp(4 - 3 * shorter, WIDTH).state_dict(), other := tmp_path / "other")
    shutil.copyfile(other, path)
    os.utime(path, (1, 1))  # a clock may not have ticked since it was made
    with pytest.raises(OSError, match=r"model\.safetensors was written over"):
        check()


@pytest.mark.slow
def test_experts_that_a_checkpoint_stores_apart_are_read_where_they_are(cpu, tmp_path):
    reference = freeze_experts(mixture("mixtral"))
    copy.deepcopy(reference).save_pretrained(tmp_path, max_shard_size="1MB")
    (tmp_path / "broken.safetensors").write_bytes(b"\xff" * 99)
    model = partitioner.place(
        lambda: hf.AutoModelForCausalLM.from_config(reference.config), "virtual", weights=tmp_path, spill_dir=tmp_path
    )
    assert [len(version_of(stack).disk.sources) for stack in stacks(freeze_experts(model))] == [32, 3] * 2
    step = cpu.compile(trainer(model), layer_bytes(model) // 2, host_budget=1 << 20, spill_dir=tmp_path)
    eager = trainer(reference)
    for tokens in torch.randint(3, 64, (3, 2, 16)):
        assert_same(step(tokens), eager(tokens), exact=False)
    model.save_pretrained(tmp_path, max_shard_size="700KB")
    assert_same(hf.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), reference.state_dict(), exact=False)


def test_a_weight_that_lives_on_the_device_gives_up_its_copy_in_ram(target):
    model = partitioner.place(mlp(4, WIDTH), target.name)
    model[:-1].requires_grad_(False)
    step, pool = target.compile(plain_step(model, jobs.adamw(model.parameters()))), target.owner().device.pool
    assert pool.in_use() > 4 * WIDTH * WIDTH * 4
    for _ in range(5):
        step(*target.batch(8, WIDTH))
    assert pool.in_use() < WIDTH * WIDTH and pool.held_bytes < 2 * WIDTH * WIDTH * 4


def test_a_state_dict_with_tensors_larger_than_the_budget_loads_between_steps(target):
    model, other = partitioner.place(mlp(2, 512), target.name), mlp(2, 512)
    step = target.compile(lambda x: model(x).sum().detach(), 600_000 + target.fixed_bytes())
    step(x := torch.randn(2, 512, device=target.device))
    model.load_state_dict(other.state_dict())
    assert_same(model.state_dict(), other.state_dict())
    assert_same(step(x), other(x.cpu()).sum().detach(), exact=False)
