"""Each of our patches of PyTorch is reached from the public call that it is for, and one that cannot be is an error."""

import copy
import pickle
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import partitioner
from partitioner.driver import ambient
from partitioner.runtime import private
from partitioner.trace import gates, patches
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

    with pytest.raises(partitioner.UnsupportedError):
        flex_attention(*[torch.ones(1, 1, 8, 16)] * 3)


def compiled(_):
    with pytest.warns(UserWarning, match="no effect"):
        torch.compile(lambda x: x + 1)(torch.ones(2))


def triton_launch(_):
    import raw_triton

    assert callable(raw_triton.product_kernel[(1,)])


def on_a_stream(_):
    torch.cuda.Stream().wait_stream(torch.cuda.current_stream())


PLAIN = torch.ones(2)
# By the name of what is replaced: a public call that must reach the replacement.
CALLS = {
    "numpy": lambda _: PLAIN.numpy(),
    "tolist": lambda _: PLAIN.tolist(),
    "__repr__": lambda _: repr(PLAIN),
    "__deepcopy__": lambda _: copy.deepcopy(PLAIN),
    "__reduce_ex__": lambda _: pickle.dumps(PLAIN),
    "__dlpack__": lambda _: np.from_dlpack(PLAIN),
    "data_ptr": lambda _: PLAIN.data_ptr(),
    "untyped_storage": lambda _: PLAIN.untyped_storage(),
    "apply_": lambda _: PLAIN.apply_(float),
    "map_": lambda _: PLAIN.map_(PLAIN, max),
    "set_rng_state": lambda _: torch.set_rng_state(torch.get_rng_state()),
    "step": step_of(torch.optim.SGD, torch.optim.lr_scheduler.LinearLR),
    "adam": step_of(torch.optim.AdamW),
    "sgd": step_of(torch.optim.SGD),
    private.checkpoint_generator()[1]: lambda layer: torch.utils.checkpoint.checkpoint(
        layer, PLAIN, use_reentrant=False
    ),
    private.FLEX_ATTENTION_CHECK: flex,
    "_callback_from_stance": compiled,
    "__getitem__": triton_launch,
}
CUDA_CALLS = {
    "get_rng_state": lambda _: torch.cuda.get_rng_state(),
    "initial_seed": lambda _: torch.cuda.initial_seed(),
    "record": on_a_stream,
    "wait": on_a_stream,
}


@pytest.fixture
def reached(monkeypatch):
    """Counts the calls of each replacement."""
    import torch._dynamo.eval_frame
    import torch.nn.attention.flex_attention  # noqa: F401

    pytest.importorskip("triton")
    counts, listed = Counter(), gates.Gates._patches

    def counted(name, replacement):
        counts[name] += 0
        if not callable(replacement):
            return replacement
        return lambda *args, **kwargs: counts.update([name]) or replacement(*args, **kwargs)

    monkeypatch.setattr(gates.Gates, "_patches", lambda self: ((o, n, counted(n, r)) for o, n, r in listed(self)))
    return counts


@pytest.mark.parametrize("name", [*CALLS, *(pytest.param(name, marks=pytest.mark.gpu) for name in CUDA_CALLS)])
def test_a_gate_takes_effect(reached, name):
    partitioner.compile((CALLS | CUDA_CALLS)[name], device="virtual" if name in CALLS else "cuda")(nn.Linear(2, 2))
    assert reached[name]
    assert set(reached) <= {*CALLS, *CUDA_CALLS, "default_generator"}, "a new patch needs a call here"


def test_the_default_generator_is_read_after_pending_draws():
    def step():
        torch.rand(4)
        return torch.get_rng_state()

    torch.manual_seed(0)
    want = step()
    torch.manual_seed(0)
    assert torch.equal(partitioner.compile(step, device="virtual")(), want)


def test_a_checkpointed_function_runs_once(cpu):
    layer, calls = nn.Linear(2, 2), []
    layer.register_forward_pre_hook(lambda *_: calls.append(1))
    step = cpu.compile(lambda: torch.utils.checkpoint.checkpoint(layer, PLAIN, use_reentrant=False).sum().backward())
    step()
    assert calls == [1] and not any(step.again for step in steps_of(step.plan))


@pytest.mark.parametrize(
    ("gate", "call"),
    [
        ("_backward", lambda model, _: model(PLAIN).sum().backward()),
        ("_backward", lambda model, _: torch.autograd.grad(model(PLAIN).sum(), model.weight)),
        ("_save_to_state_dict", lambda model, _: model.state_dict()),
        ("_load_optimizer", lambda _, optimizer: optimizer.load_state_dict(optimizer.state_dict())),
        ("_step", lambda _, optimizer: optimizer.step()),
        ("flatten_parameters", lambda *_: nn.GRU(2, 2).to("cpu")),
    ],
)
def test_a_lasting_patch_takes_effect(gate, call):
    model, seen = partitioner.compile(nn.Linear(2, 2), device="virtual"), set()
    sys.setprofile(lambda frame, event, _: seen.add(frame.f_code))
    try:
        call(model, torch.optim.SGD(model.parameters()))
    finally:
        sys.setprofile(None)
    assert getattr(ambient.recurrent if gate == "flatten_parameters" else ambient, gate).__code__ in seen


def test_a_function_that_is_gone_is_an_error(cpu, monkeypatch):
    monkeypatch.setattr(private, "checkpoint_generator", lambda: (torch.utils.checkpoint, "_gone"))
    with pytest.raises(partitioner.UnsupportedError, match=r"torch.utils.checkpoint has no _gone"):
        cpu.compile(torch.neg)(PLAIN)
    assert "tolist" not in vars(torch.Tensor)


def test_a_function_that_is_no_longer_called_is_an_error(cpu, monkeypatch):
    """As when PyTorch 2.14 kept the old name only for other people's code."""
    monkeypatch.setattr(torch.utils.checkpoint, "_shim", print, raising=False)
    monkeypatch.setattr(private, "checkpoint_generator", lambda: (torch.utils.checkpoint, "_shim"))
    with pytest.raises(partitioner.UnsupportedError, match="checkpoint no longer calls _shim"):
        cpu.compile(torch.neg)(PLAIN)
    assert patches.original(torch.Tensor, "tolist") is torch.Tensor.tolist
