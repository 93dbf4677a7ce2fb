"""Frozen weights inside a kernel library's own objects leave the device like any others."""

import dataclasses

import pytest
import torch
from torch import nn

from support import assert_same

WIDTH, DEPTH = 64, 12


@dataclasses.dataclass(frozen=True, slots=True)
class Wrapper:
    data: torch.Tensor

    def data_ptr(self):
        return self.data.data_ptr()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(WIDTH))
        self.settings = {"weights": [(Wrapper((torch.randn(WIDTH, WIDTH) / 8).t()),)]}
        self.settings["cycle"] = self.settings

    @property
    def wrapper(self):
        return self.settings["weights"][0][0]

    def forward(self, x):
        return (x @ self.wrapper.data + self.bias).tanh()


@pytest.mark.parametrize("form", ["model", "step"])
def test_wrapped_weights_train_in_less_than_their_bytes(cpu, form):
    budget = 2 * DEPTH * WIDTH * WIDTH

    def run(ours):
        torch.manual_seed(0)
        model = nn.Sequential(*(Layer() for _ in range(DEPTH)))
        step = lambda x: model(x).square().sum().backward()  # noqa: E731
        compiled = cpu.compile(model if form == "model" else step, budget) if ours else None
        for _ in range(3):
            (compiled if ours and form == "step" else step)(torch.randn(2, WIDTH))
        return compiled, [layer.bias.grad.clone() for layer in model]

    compiled, got = run(True)
    assert_same(got, run(False)[1], exact=False)
    cpu.check_peak(compiled, budget)


def test_a_view_that_someone_else_holds_stays_the_same_tensor(cpu):
    layer = Layer()
    view = layer.wrapper.data
    cpu.compile(layer)(torch.ones(WIDTH))
    assert layer.wrapper.data is view
