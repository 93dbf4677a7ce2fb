"""Each of our patches of PyTorch is reached from the public call that it is for, and one that cannot be is an error."""

import copy
import io
import pickle
import queue
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

import partitioner
from partitioner.driver import patch_table
from partitioner.runtime import private
from partitioner.trace.hooks import patches
from partitioner.trace.hooks.modes import Gates
from partitioner.trace.hooks.patches import Kind, Patch, PatchTable
from support import steps_of

pytestmark = pytest.mark.versions


def step_of(kind, scheduler=None):
    def step(layer):
        layer(torch.ones(2)).sum().backward()
        optimizer = kind(layer.parameters())
        schedule = scheduler and scheduler(optimizer)
        optimizer.step()
        return schedule and schedule.step()

    return step


def flex(_):
    from torch.nn.attention.flex_attention import flex_attention

    flex_attention(*[torch.ones(1, 1, 8, 16)] * 3)


def control_flow(_):
    torch.cond(PLAIN.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (PLAIN,))
    torch.while_loop(lambda x: x.sum() < 3, lambda x: (x * 2,), (PLAIN,))


def paged_state(layer):
    import bitsandbytes

    bitsandbytes.optim.PagedAdamW8bit(layer.parameters()).get_state_buffer(layer.weight)


def compiled(_):
    torch.compile(lambda x: x + 1)(torch.ones(2))


def triton_launch(_):
    from support import raw_triton

    assert callable(raw_triton.product_kernel[(1,)])
    raw_triton.TensorDescriptor.from_tensor(torch.ones(4), [4])


def on_a_stream(_):
    torch.cuda.Stream().wait_stream(torch.cuda.current_stream())


def scaled(layer):
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(layer.parameters())
    scaler.scale(layer(PLAIN).sum()).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


def generator_methods(_):
    generator = torch.Generator()
    torch.set_rng_state(torch.get_rng_state())
    pickle.dumps(generator.manual_seed(torch.initial_seed()).clone_state())
    generator.seed()


def cuda_generator_methods(_):
    generator = torch.cuda.default_generators[0]
    generator.set_offset(generator.get_offset())
    generator.graphsafe_get_state()
    if hasattr(generator, "philox_state"):
        generator.philox_state(4)


def wake_threads(_):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
    queue.Queue().put(1), queue.SimpleQueue().put(1), queue.SimpleQueue().put_nowait(1)
    (lock := threading.Lock()).acquire()
    lock.release()


def sequences(_):
    packed = rnn.pack_padded_sequence(torch.ones(2, 1, 2), [2])
    for layer in (nn.LSTM(2, 2), nn.GRU(2, 2), nn.RNN(2, 2), nn.RNN(2, 2, nonlinearity="relu")):
        rnn.pad_packed_sequence(layer(packed)[0])
    for loss in (functional.ctc_loss, torch.ctc_loss):
        loss(torch.zeros(2, 1, 2), torch.ones(1, 1, dtype=torch.long), [2], [1])


PLAIN, INDEX = torch.ones(2), torch.tensor([1])
# Public calls that between them must reach every row.
CALLS = [
    lambda _: (PLAIN.numpy(), PLAIN.tolist(), repr(PLAIN), copy.deepcopy(PLAIN), pickle.dumps(PLAIN)),
    lambda _: (np.from_dlpack(PLAIN), PLAIN.data_ptr(), PLAIN.untyped_storage()),
    lambda _: (PLAIN.apply_(float), PLAIN.map_(PLAIN, max)),
    lambda _: (torch.tensor([1]), torch.as_tensor([1]), torch.asarray([1]), PLAIN.new_tensor([1])),
    lambda _: (torch.tensor_split(PLAIN, INDEX), PLAIN.tensor_split(INDEX), functional.one_hot(INDEX, 2)),
    lambda _: functional.embedding_bag(INDEX[None], torch.ones(2, 2)),
    lambda _: nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 2), 1, None, False)(torch.ones(1, 1, 2)),
    lambda _: signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1)),
    lambda layer: torch.utils.checkpoint.checkpoint(layer, PLAIN, use_reentrant=False),
    lambda layer: layer.zero_grad(),
    lambda layer: torch.utils.checkpoint.checkpoint(layer, layer.bias, use_reentrant=True),
    lambda _: (torch.jit.script(nn.Tanh())(PLAIN), torch.jit.CompilationUnit("def f(x): return x\n").f(PLAIN)),
    lambda layer: torch.autocast("cpu")(layer)(PLAIN),
    lambda _: torch.quasirandom.SobolEngine(2).fast_forward(1).reset().draw(2),
    step_of(torch.optim.SGD, torch.optim.lr_scheduler.LinearLR),
    step_of(torch.optim.AdamW),
    scaled,
    generator_methods,
    wake_threads,
    sequences,
    flex,
    control_flow,
    paged_state,
    compiled,
    triton_launch,
]
CUDA_ROWS = {"record", "wait", "get_offset", "set_offset", "graphsafe_get_state", "philox_state"}


@pytest.fixture
def reached(monkeypatch):
    """The rows that have been asked about a call."""
    import torch._dynamo.eval_frame
    import torch.nn.attention.flex_attention  # noqa: F401

    pytest.importorskip("triton.tools.tensor_descriptor"), pytest.importorskip("bitsandbytes")
    rows, call = set(), PatchTable.call
    monkeypatch.setattr(PatchTable, "call", lambda self, row, *rest: rows.add(row) or call(self, row, *rest))
    return rows


def test_every_gate_takes_effect(reached):
    layer = nn.Linear(2, 2)
    layer.bias.grad = torch.ones(2)
    for call in CALLS:
        partitioner.compile(call, device="virtual")(layer)
    missed = {row.name for row in Gates.table.rows if row.kind is not Kind.LASTING and row not in reached}
    assert missed <= CUDA_ROWS, "a new patch needs a call here"


@pytest.mark.gpu
def test_every_gate_for_cuda_takes_effect(reached):
    for call in (on_a_stream, cuda_generator_methods):
        partitioner.compile(call, device="cuda")(None)
    assert {row for row in Gates.table.rows if row.name in CUDA_ROWS} <= reached


def test_a_call_with_an_argument_that_a_gate_does_not_know_goes_to_the_original(cpu, monkeypatch):
    class Library:
        def function(self, x, known=1, new=None):
            return "original"

    cpu.compile(torch.neg)(PLAIN)
    row = Patch(Kind.IN_CALL, Library, "function", lambda *_, **__: "gate", frozenset(["self", "x", "known"]))
    monkeypatch.setattr(Gates, "table", PatchTable([row]))
    function = lambda **options: Library().function(1, **options)  # noqa: E731

    def step():
        with ThreadPoolExecutor(1) as pool:
            return function(known=2), function(new=None), function(new=2), pool.submit(function).result()

    assert cpu.compile(step)() == ("gate", "gate", "original", "original")


def test_the_default_generator_is_read_after_pending_draws():
    def step():
        torch.rand(4)
        return torch.get_rng_state()

    torch.manual_seed(0)
    want = step()
    torch.manual_seed(0)
    assert torch.equal(partitioner.compile(step, device="virtual")(), want)


def test_a_checkpointed_function_runs_once(cpu):
    layer, output = nn.Linear(2, 2), io.StringIO()  # a list that grew would be a reason to run it again
    layer.register_forward_pre_hook(lambda *_: print("ran", file=output))
    step = cpu.compile(lambda: torch.utils.checkpoint.checkpoint(layer, PLAIN, use_reentrant=False).sum().backward())
    step()
    assert output.getvalue() == "ran\n" and not any(step.again for step in steps_of(step.plan))


def test_every_lasting_patch_takes_effect(tmp_path):
    from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

    model, seen = partitioner.compile(nn.Linear(2, 2), device="virtual"), set()
    optimizer, scripted = torch.optim.SGD(model.parameters()), torch.jit.script(model.eval())
    sys.setprofile(lambda frame, event, _: seen.add(frame.f_code))
    try:
        model(PLAIN).sum().backward()
        model.load_state_dict(model.state_dict()), torch.amp.GradScaler(enabled=False).step(optimizer)
        dcp.save(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path, no_dist=True), torch.optim.SGD(model.parameters())
        for where in ({"checkpoint_id": tmp_path}, {"storage_writer": dcp.FileSystemWriter(tmp_path)}):
            dcp.async_save(model.state_dict(), no_dist=True, **where).result()
        model.state_dict(), optimizer.load_state_dict(optimizer.state_dict()), nn.GRU(2, 2).to("cpu")
        torch.jit.save(scripted, io.BytesIO()), copy.deepcopy(scripted), torch.jit.freeze(scripted)
        torch.ones(2).set_(PLAIN).data = PLAIN
        torch.clear_autocast_cache(), Mxfp4HfQuantizer.get_state_dict_and_metadata(None, model)
        torch.compile(torch.neg, backend="eager")(PLAIN), nn.Tanh().compile()
    finally:
        sys.setprofile(None)
    assert [row.name for row in patch_table.rows() if row.kind is Kind.LASTING and row.gate.__code__ not in seen] == []


def test_a_function_that_is_gone_is_an_error(cpu, monkeypatch):
    cpu.compile(torch.neg)(PLAIN)
    gone = Patch(Kind.IN_CALL, torch.utils.checkpoint, "_gone", print)
    monkeypatch.setattr(Gates, "table", PatchTable([*Gates.table.rows, gone]))
    with pytest.raises(partitioner.UnsupportedError, match=r"torch.utils.checkpoint has no _gone"):
        cpu.compile(torch.neg)(PLAIN)
    assert "tolist" not in vars(torch.Tensor)


def test_a_function_that_is_no_longer_called_is_an_error(monkeypatch):
    """As when PyTorch 2.14 kept the old name only for other people's code."""
    monkeypatch.setattr(torch.utils.checkpoint, "_shim", print, raising=False)
    monkeypatch.setattr(private, "checkpoint_generator", lambda: (torch.utils.checkpoint, "_shim"))
    with pytest.raises(partitioner.UnsupportedError, match="checkpoint no longer calls _shim"):
        patches.PatchTable([Patch(Kind.FUNCTION, *private.checkpoint_generator(), print)])
