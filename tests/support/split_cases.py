"""Hold a kernel for weights in 24 bits to its twin."""

import torch

from partitioner.runtime.kernels import split
from partitioner.runtime.kernels.updates import twin
from partitioner.runtime.spec.coding import SIGNED, STATE_BLOCK, Coding
from partitioner.runtime.spec.updates import AdamStep, SgdStep, Update

ADAM, SGD = AdamStep(1e-3, 0.9, 0.99, 1e-8, 0.1, True, 1, False), SgdStep(1e-3, 0.9, 0.0, 0.0, False, False)
# Whether both parts are in rows, whether the moments are coded, and the step.
UPDATES = [(False, True, ADAM), (True, True, ADAM), (True, False, ADAM), (False, False, SGD)]
EDGES = [0.0, -0.0, 1.0, -1 + 2**-20, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, float("inf"), -float("inf"), float("nan")]


def weights(numel):
    values = torch.randn(numel) * torch.logspace(-4, 1, numel)
    values[: len(EDGES)] = torch.tensor(EDGES)
    return values


def value_of(update):
    param, shown = update.param.cpu(), update.shown
    return split.from_rows(param, update.grad.numel()) if shown is None else split.joined(shown.cpu(), param)


def check_updates(update_many, in_rows, coded, h, device="cpu", sizes=(2500, 300)):
    def made(numel, where):
        torch.manual_seed(numel)
        values, grad = weights(numel), torch.randn(numel).bfloat16()
        shown, param = (None, split.to_rows(values)) if in_rows else split.split(values)
        shape = Coding(SIGNED, STATE_BLOCK, numel, torch.float32).rows.shape if coded else (numel,)
        moments = [torch.zeros(shape, dtype=torch.uint8 if coded else torch.float32) for _ in range(2)]
        tensors = param, grad, moments[0], moments[1] if h is ADAM else None, torch.tensor(0.5)
        return Update(*(t if t is None else t.to(where) for t in tensors), h, shown if in_rows else shown.to(where))

    ours, theirs = ([made(numel, where) for numel in sizes] for where in (device, "cpu"))
    update_many(ours)
    for got, want in zip(ours, theirs, strict=True):
        before = value_of(want)
        twin(*want)
        torch.testing.assert_close(value_of(got), value_of(want), rtol=2**-14, atol=1e-9, equal_nan=True)
        assert (value_of(want) != before).float().mean() > 0.8


def check_decode(kernels, device="cpu"):
    rows, values = split.to_rows(weights(2500)), torch.empty(2500, device=device)
    kernels.decode(values, rows.to(device))
    torch.testing.assert_close(values.cpu(), split.from_rows(rows, 2500), rtol=0, atol=0, equal_nan=True)
