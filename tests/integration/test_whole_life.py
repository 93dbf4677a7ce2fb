"""A job loads, trains, evaluates, saves, is killed, resumes, rewinds and exports, as in eager and inside its budget."""

import os
import re
import shutil
import signal
import subprocess
import sys

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import partitioner
from partitioner.runtime.disk import mapped
from support import assert_same, on_cpu, whole_life
from support.forms import check, every_form, layers

PHASES = {"load", "resume", "train", "evaluate", "save", "rewind", "export"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A folder with the first weights, and those that eager has at the best step."""
    folder, model = tmp_path_factory.mktemp("unbroken"), whole_life.Net()
    save_file(model.state_dict(), folder / "first.safetensors")
    optimizer = whole_life.adamw(model)
    for _ in range(whole_life.BEST):
        whole_life.train(model, optimizer)
    save_file(model.state_dict(), folder / "best.safetensors")
    del model, optimizer
    yield folder
    shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("loop", whole_life.LOOPS)
def test_a_jobs_whole_life(tmp_path, unbroken, loop):
    (tmp_path / "first.safetensors").symlink_to(unbroken / "first.safetensors")
    environment, peaks = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, {}
    for status in (-signal.SIGKILL, 0):
        command = [sys.executable, whole_life.__file__, loop, tmp_path]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr[-4000:]
        for phase, nbytes in re.findall(r"^phase (\w+) (-?\d+)$", done.stdout, re.MULTILINE):
            peaks[phase] = max(peaks.get(phase, 0), int(nbytes))
    print({phase: nbytes >> 20 for phase, nbytes in peaks.items()})
    assert peaks.keys() == PHASES and max(peaks.values()) <= whole_life.BUDGET
    wanted = load_file(unbroken / "best.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), wanted)
    if loop == "plain":
        torch.testing.assert_close(dict(torch.load(tmp_path / "best.pt", mmap=True)), wanted)
    shutil.rmtree(tmp_path)


SAVERS = {
    "save": lambda state, folder: dcp.save(state, checkpoint_id=folder, no_dist=True) and None,
    "async": lambda state, folder: dcp.async_save(state, checkpoint_id=folder, no_dist=True),
    "writer": lambda state, folder: dcp.async_save(state, storage_writer=dcp.FileSystemWriter(folder), no_dist=True),
}


@pytest.mark.versions
@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing checkpoint")
@every_form
@pytest.mark.parametrize("saver", SAVERS)
def test_pytorchs_savers_keep_the_moment_of_the_save(target, form, saver, tmp_path):
    def script(use):
        model = use.model(layers())
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
        train = use.trainer(model, optimizer)

        def state():
            return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

        losses, pending = [train()], SAVERS[saver](state(), tmp_path)
        losses.append(train())
        if pending is not None:
            pending.result()
        dcp.load(loaded := state(), checkpoint_id=tmp_path, no_dist=True)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        return losses, train(), model.state_dict()

    check(target, form, script)


class Wide(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))

    def training_step(self, x):
        return self.layers(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), eps=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("host_budget", [12 << 20, 1 << 30])
def test_lightnings_teardown_leaves_the_model_on_the_cpu_inside_the_host_budget(cuda, host_budget):
    def fitted(wrap):
        torch.manual_seed(0)
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer, model = wrap(lightning.Trainer(accelerator="cuda", devices=1, max_steps=2, **quiet)), Wide()
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(4, 512), 2))
        moments = [state[key] for state in trainer.optimizers[0].state.values() for key in ("exp_avg", "exp_avg_sq")]
        return trainer, [*model.parameters(), *moments]

    wanted = on_cpu(fitted(lambda trainer: trainer)[1])
    options = {"budget": cuda.fixed_bytes() + (8 << 20), "host_budget": host_budget}
    trainer, tensors = fitted(lambda trainer: partitioner.attach(trainer, **options))
    assert_same(tensors, wanted, exact=False)
    large = [tensor for tensor in tensors if tensor.nbytes >= mapped.MIN_BYTES]
    in_ram = sum(tensor.nbytes for tensor in large if not mapped.is_a_file(tensor.untyped_storage()))
    assert all(tensor.is_cpu for tensor in tensors) and bool(in_ram) == (host_budget == 1 << 30)
    assert in_ram <= trainer.stats.host_peak_bytes <= host_budget
