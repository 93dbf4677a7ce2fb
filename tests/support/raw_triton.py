"""Run by test_foreign.py: train through a hand-written Triton kernel."""

import sys

import torch
import triton
import triton.language as tl
from torch import nn
from triton.tools.tensor_descriptor import TensorDescriptor

from partitioner.runtime.spec.ops import pure_kernel
from partitioner.trace.hooks.triton_effects import written_by
from support import Target, check_like_eager, plain_step, steps_of


@triton.jit
def product_kernel(a, b, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(a + at, mask=at < count) * tl.load(b + at, mask=at < count), mask=at < count)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty_like(x)
        for part, result in zip(x.split([40, 24]), out.split([40, 24]), strict=True):
            count = part.numel()  # the grid function sees this change before the first launch runs
            product_kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](part, part, result, count, BLOCK=1024)  # noqa: B023
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx, grad):
        (x,), grad = ctx.saved_tensors, grad.clone()
        product_kernel[(x.numel() // 1024,)](x, grad, out=grad, count=x.numel(), BLOCK=1024)
        return 2 * grad


@triton.jit
def put(where, values, mask):
    tl.store(where, values, mask=mask)


@triton.jit
def widening_kernel(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    target = out + at
    put(target, tl.load(x + at // 8, mask=at < count).to(out.dtype.element_ty) * 2, at < count)


@triton.jit
def adding_kernel(x, out):
    tl.atomic_add(out, tl.load(x))


@triton.jit
def scattering_kernel(rows, first, second, flag):
    target = first
    for _ in range(2):
        tl.store(pointer=target + tl.load(rows), value=tl.load(flag))
        target = second


def check_effects():
    assert written_by(product_kernel) == written_by(widening_kernel) == {"out", "BLOCK"}
    assert written_by(triton.heuristics({"BLOCK": lambda args: 8})(widening_kernel)) == {"out", "BLOCK"}
    assert written_by(scattering_kernel) == {"first", "second"}
    assert written_by(adding_kernel) is None


def check_recomputed(target):
    """A kernel that only fills a new tensor is run again, rather than its result kept."""
    steps = []

    def widened(x):
        out = x.new_empty(len(x), 8 * x.shape[1])
        widening_kernel[(2,)](x.detach(), out, out.numel(), BLOCK=out.numel() // 2)
        return out

    def run(wrap):
        layers = [target.model(nn.Linear(128, 16)) for _ in range(8)]

        def step(x):
            for layer in layers:
                x = layer(widened(x)) + x
            x.square().mean().backward()

        steps[:] = [wrap(step)]
        for _ in range(3):
            steps[0](torch.randn(512, 16).to(target.device))
        return [layer.weight.grad for layer in layers]

    check_like_eager(target, run)
    assert any(step.again and step.op.target is pure_kernel for step in steps_of(steps[0].plan))


@triton.jit
def doubling_kernel(source, target):
    target.store([0], 2 * source.load([0]))


def check_wrapped(target):
    """The tensors inside a launch's arguments are its operands too."""

    def step(x):
        bits, product, doubled = (x + 1).view(torch.int32), torch.empty_like(x), torch.empty_like(x)
        product_kernel[(1,)](triton.reinterpret(bits, tl.float32), x, triton.reinterpret(product, tl.float32), 64, 64)
        doubling_kernel[(1,)](*(TensorDescriptor.from_tensor(t, [64]) for t in (product, doubled)))
        return product + 1, doubled + 1

    check_like_eager(target, lambda wrap: wrap(step)(torch.arange(64.0).to(target.device)), exact=True)


def check(name):
    target, steps = Target(name, torch.device("cuda:0" if name == "cuda" else "cpu")), []

    def run(wrap):
        first, second = (target.model(nn.Linear(64, width)) for width in (64, 10))
        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
        steps[:] = [wrap(plain_step(lambda x: second(Square.apply(first(x))), optimizer))]
        return [steps[0](*target.batch()) for _ in range(3)], first.weight

    check_like_eager(target, run, exact=True)
    check_effects()
    check_wrapped(target)
    if name != "cuda":  # there the budget between the two is chosen otherwise
        check_recomputed(target)
    print(steps[0].plan.source)


if __name__ == "__main__":
    check(sys.argv[1])
