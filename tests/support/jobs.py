"""Run a function in each process of a real job on gloo, and train as users do under a layout."""

import atexit
import copy
import multiprocessing.forkserver
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import partitioner
from partitioner.passes.ir.graph import Phase
from support import ON_STAND_IN

PATIENCE_SECONDS = 240
CONTEXT = multiprocessing.get_context("forkserver")  # the libraries are imported once
CONTEXT.set_forkserver_preload(["support.preloaded", __name__])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _work(environment, folder, function, args):
    atexit._clear()  # those of the process that it was forked from
    os.environ.update(environment)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        outcome = function(*args)
    except Exception as error:
        error.add_note(traceback.format_exc())
        outcome = error
    Path(folder, environment["RANK"]).write_bytes(pickle.dumps(outcome))
    atexit._run_exitfuncs()
    os._exit(0)


def outcomes(world, function, *args, patience=PATIENCE_SECONDS, may_die=True, **environment):
    """What each process returned or raised. None for one that died."""
    common = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    common |= {"WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "PARTITIONER_TIMEOUT": patience // 2, **environment}
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, sys.path))):
        multiprocessing.forkserver.ensure_running()  # it would not find our modules to preload
    with tempfile.TemporaryDirectory() as folder:
        own = [{k: str(v) for k, v in (common | {"RANK": r, "LOCAL_RANK": r}).items()} for r in range(world)]
        processes = [CONTEXT.Process(target=_work, args=(each, folder, function, args)) for each in own]
        deadline = time.monotonic() + patience
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
                assert process.exitcode is not None, "a process hangs"
            assert may_die or not any(process.exitcode for process in processes), "a process has died"
        finally:
            for process in processes:
                process.kill()
        paths = [Path(folder, str(rank)) for rank in range(world)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]


def run(layout, function, *args, **options):
    """The results of `function(layout, *args)`, by rank."""
    results = outcomes(world_of(layout), function, layout, *args, **{"may_die": False} | options)
    errors = [result for result in results if isinstance(result, Exception)]
    for error in sorted(errors, key=lambda error: isinstance(error, partitioner.PeerError)):
        raise error
    return results


def on_cards(layout, function, *args, run=run, **environment):
    """With a GPU for each process. The stand-in has as many as it is asked for."""
    world = world_of(layout)
    if not ON_STAND_IN and torch.cuda.device_count() < world:
        pytest.skip(f"needs {world} GPUs")
    return run(layout, function, *args, STANDIN_CARDS=world, **environment)


def world_of(layout):
    return layout.data_ranks * layout.tensor * layout.pipeline + layout.servers


def rank():
    return int(os.environ["RANK"])


def own_part(layout, batch):
    return batch.chunk(layout.data_ranks)[layout.data_rank]


def mean_over_job(number):
    total = torch.tensor(float(number), dtype=torch.float64)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def gpt2(dropout=0.0, layers=2, width=64, vocabulary=128, **options):
    from transformers import GPT2Config, GPT2LMHeadModel

    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    ids = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    sizes = {"vocab_size": vocabulary, "n_positions": 128, "n_embd": width, "n_layer": layers, "n_head": 4}
    return GPT2LMHeadModel(GPT2Config(**sizes, **rates, **ids, **options))


def llama(layers=2, width=64, vocabulary=128, groups=2, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": groups}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, use_cache=False, **sizes, **heads, **options))


def adamw(params):
    return torch.optim.AdamW(params, lr=1e-2, eps=1e-4)  # a gradient that is only rounding then moves nothing


def language_step(model, optimizer, micro_batches=2, autocast=None):
    def step(tokens):
        total = 0
        for part in tokens.chunk(micro_batches):
            with torch.autocast(tokens.device.type, autocast, enabled=autocast is not None):
                loss = model(input_ids=part, labels=part).loss / micro_batches
            loss.backward()
            total = total + loss.detach()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return total, norm

    return step


def reading_step(model, optimizer, after_backward=False):
    """It reads each micro-batch's loss, as scripts do that log it."""

    def step(tokens):
        losses = []
        for part in tokens.chunk(5):
            loss = model(input_ids=part, labels=part).loss
            losses += [] if after_backward else [loss.item()]
            loss.backward()
            losses += [loss.item()] if after_backward else []
        optimizer.step()
        optimizer.zero_grad()
        return losses

    return step


def most_in_flight(plan):
    """The most micro-batches that this stage had begun and not yet taken back through its layers."""
    begun, most = set(), 0
    for part in plan.parts:
        ops = (step.op for step in part.compiled.schedule.program.steps if not step.again)
        phases = {op.phase for op in ops if "mm" in op.facts.name}
        begun = begun - {part.unit} if Phase.BACKWARD in phases else begun | {part.unit} if phases else begun
        most = max(most, len(begun))
    return most


def assert_same_weights(model, reference, tolerance=2e-5):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=tolerance)


def train_both(layout, model, make_step, batches, optimizer=adamw, tolerance=2e-5, **options):
    """Train under a layout, and check each result and the weights against eager on the joined batch."""
    reference = copy.deepcopy(model)
    eager = make_step(reference, optimizer(reference.parameters()))
    options = {"device": "virtual", "budget": 1 << 30, "layout": layout} | options
    step = partitioner.compile(make_step(model, optimizer(model.parameters())), **options)
    for number, batch in enumerate(batches):
        torch.manual_seed(number)
        expected, state = eager(batch), torch.get_rng_state()
        torch.manual_seed(number)
        got = [mean_over_job(result) for result in step(own_part(layout, batch))]
        torch.testing.assert_close(got, [float(result) for result in expected], rtol=5 * tolerance, atol=tolerance)
        assert torch.equal(torch.get_rng_state(), state)
        assert step.stats.bytes_sent == step.plan.bytes_sent
        assert step.stats.peak_bytes <= options["budget"]
    assert_same_weights(model, reference, tolerance)
    return step
