"""Run by test_foreign.py: train through a hand-written Triton kernel."""

import sys

import torch
import triton
import triton.language as tl
from torch import nn

from support import Target, check_like_eager, plain_step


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


def check(name):
    target, steps = Target(name, torch.device("cuda:0" if name == "cuda" else "cpu")), []

    def run(wrap):
        first, second = (target.model(nn.Linear(64, width)) for width in (64, 10))
        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
        steps[:] = [wrap(plain_step(lambda x: second(Square.apply(first(x))), optimizer))]
        return [steps[0](*target.batch()) for _ in range(3)], first.weight

    check_like_eager(target, run, exact=True)
    print(steps[0].plan.source)


if __name__ == "__main__":
    check(sys.argv[1])
