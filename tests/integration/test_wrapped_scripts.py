"""Scripts that were written for DDP or FSDP2, with a layout doing their wrappers' work."""

import contextlib
import io
import json
import runpy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import partitioner
from partitioner import Layout
from support import TESTS, jobs, slow

DDP, FSDP = ["ddp_script.py", "256", "3", "16"], ["fsdp_script.py", "64", "2", "16", "save"]


def printed(script):
    sys.argv = script
    with contextlib.redirect_stdout(io.StringIO()) as text:
        runpy.run_path(str(TESTS / "support" / script[0]))
    return json.loads(text.getvalue() or "[]")


def alone_and_under_us(_, script, options, tolerance=1e-4):
    own = printed(script)
    with partitioner.install(**options) as installed:
        torch.testing.assert_close(printed(script), own, rtol=tolerance, atol=tolerance)
    assert 0 < installed.stats.peak_bytes <= (options.get("budget") or 1 << 40)
    return dict(installed.plan.summary.rows)["layout"]


@pytest.mark.parametrize(
    ("script", "layout", "tolerance"),
    [(DDP, "data=2", 1e-4), slow(FSDP, "shard=2", 1e-4), slow([*FSDP, "bf16"], "shard=2", 5e-3)],
    ids=["DDP", "FSDP2", "FSDP2 in bf16"],
)
def test_a_script_gives_its_own_losses(script, layout, tolerance):
    options = {"device": "virtual", "budget": 1 << 20}
    for row in jobs.run(Layout(data=2), alone_and_under_us, script, options, tolerance):
        assert row.startswith(layout)


@pytest.mark.gpu
@pytest.mark.parametrize("script", [DDP, FSDP], ids=["DDP", "FSDP2"])
def test_so_it_does_on_cards(script):
    jobs.on_cards(Layout(data=2), alone_and_under_us, script, {})


@pytest.mark.slow
def test_the_launcher_takes_a_layout_under_torchrun(tmp_path):
    def losses(*launcher):
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *launcher]
        script = [str(TESTS / "support" / FSDP[0]), *FSDP[1:]]
        return json.loads(subprocess.run([*command, *script], cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)

    flags = "--layout", "data=2", "--device", "virtual", "--out", "plan.json"
    torch.testing.assert_close(losses("-m", "partitioner", "run", *flags), losses(), rtol=1e-4, atol=1e-4)
    assert "data=2; this is process 0" in (tmp_path / "plan.json").read_text()


def parts_of_the_data(layout):
    with partitioner.install(device="virtual", layout=layout):
        dist.init_process_group("gloo")
        dist.barrier()  # a process that ended now would cut off another that is still connecting
        return list(torch.utils.data.DistributedSampler(range(4), shuffle=False))


@pytest.mark.slow
def test_a_sampler_gives_the_processes_of_one_model_the_same_part():
    assert jobs.run(Layout(data=2, tensor=2), parts_of_the_data) == [[0, 2], [0, 2], [1, 3], [1, 3]]


def what_cannot_be_honoured(_):
    dist.init_process_group("gloo")
    with partitioner.install(device="virtual"):
        model, other, x = DistributedDataParallel(nn.Linear(4, 4)), nn.Linear(4, 4), torch.ones(2, 4)
        optimizer = torch.optim.SGD([*model.parameters(), *other.parameters()], 0.1)
        model(x).sum().backward()
        optimizer.step(), optimizer.step()  # as an optimizer does that wraps another
        optimizer.zero_grad()
        for forward in (model.no_sync()(model), model.module, lambda x: other(model(x))):
            forward(x).sum().backward()
            with pytest.raises(partitioner.UnsupportedError, match="does not average"):
                optimizer.step()
            optimizer.zero_grad()
        model(x).sum().backward()
        with pytest.raises(partitioner.UnsupportedError, match="shard axis"):
            ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1).step()
        with pytest.raises(partitioner.UnsupportedError, match="hook"):
            model.register_comm_hook(None, print)
        with pytest.raises(partitioner.UnsupportedError, match="join"):
            model.join()


def test_training_that_a_layout_would_change_is_refused():
    jobs.run(Layout(data=2), what_cannot_be_honoured)
