"""On new sizes the commonest ops need no fake kernel, and Python still sees what it would in eager."""

import random

import pytest
import torch

from partitioner.runtime import private
from partitioner.runtime.spec.tensor_layout import TensorLayout

OPS = {
    "add": lambda a, b: a + b,
    "compare": lambda a, b: a > b,
    "where": lambda a, b: torch.where(a > 0, b, 2),
    "by_numbers": lambda a, b: (b.long() * 2, b.long() * 2.0, a * torch.tensor(3.0, dtype=torch.float64)),
    "cast": lambda a, b: (a.double(), a.to(torch.int32, memory_format=torch.contiguous_format), b.clone()),
    "products": lambda a, b: (a[0] @ a[1].t(), a @ a.mT, torch.addmm(a[0, :, :1], a[0], a[1].t())),
    "along_a_dimension": lambda a, b: (a.softmax(-1), a.log_softmax(1), a.cumsum(0), b.long().cumsum(-1)),
    "reductions": lambda a, b: (a.sum(1), a.mean((0, -1), keepdim=True), b.long().sum(-1), a.sum(2, dtype=torch.half)),
    "cat": lambda a, b: (torch.cat([a, a[:, :1]], 1), torch.cat([a[..., None], a[..., None]], -1), torch.cat([b, b])),
    "lookup": lambda a, b: torch.nn.functional.embedding((b > b).long(), a[0]),
    "one_row": lambda a, b: torch.nn.functional.embedding(torch.tensor(0), a[0]),
    "unslice": lambda a, b: torch.ops.aten.slice_backward(a, [*a.shape[:2], 2 * a.shape[2] + 9], 2, 9, 1 << 40, 2),
}


def operand(shape, seed):
    """For one seed, always the same order, gaps and broadcast dimensions."""
    rng = random.Random(seed)
    order, gaps = rng.sample(range(3), 3), [rng.choice([1, 1, 2]) for _ in range(3)]
    tensor = torch.randn([shape[d] * gaps[d] for d in order]).permute([order.index(d) for d in range(3)])
    tensor = tensor[tuple(slice(None, None, gap) for gap in gaps)]
    return rng.choice([tensor, tensor, tensor[:, :1].expand(shape)])


@pytest.mark.parametrize("name", OPS)
def test_layouts_on_new_sizes_are_eagers(cpu, name):
    def layouts(a, b):
        found = map(TensorLayout.of, private.tree_tensors(OPS[name](a, b)))
        return [(one.dtype, one.shape, [step for step, n in zip(*one[2:0:-1], strict=True) if n > 1]) for one in found]

    step = cpu.compile(layouts)
    for seed in range(12):
        for shape in ((2, 5, 7), (3, 9, 6), (2, 6, 6), (4, 1, 3)):
            a, b = operand(shape, seed), operand(shape, 100 + seed)[seed % 2, ..., : 1 if seed % 3 else None]
            assert step(a, b) == layouts(a, b)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.cat([a, b]),
        lambda a, b: torch.ops.aten._softmax_backward_data(a, b, 1, torch.float32),
        lambda a, b: torch.ops.aten.slice_backward(a, [20, b.shape[1]], 0, 5, 10, 1),
    ],
)
def test_sizes_that_do_not_go_together_raise_after_a_precedent(cpu, function):
    step = cpu.compile(lambda a, b: function(a, b).shape)
    assert step(torch.ones(5, 6), torch.ones(5, 6)) == function(torch.ones(5, 6), torch.ones(5, 6)).shape
    with pytest.raises(RuntimeError):
        step(torch.ones(5, 6), torch.ones(5, 8))


def test_a_precedent_spares_the_fake_kernel_and_hides_no_error(cpu, monkeypatch):
    step = cpu.compile(lambda a, b: (a @ b).tanh() + b[0])
    step(torch.ones(5, 6), torch.ones(6, 7))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        step(torch.ones(5, 6), torch.ones(8, 7))
    monkeypatch.setattr(private, "fake_tensor", lambda *_: pytest.fail("a fake kernel was asked"))
    assert step(torch.zeros(9, 8), torch.ones(8, 11)).tolist() == [[1] * 11] * 9
