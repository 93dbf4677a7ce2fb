"""What PyTorch does only on CUDA."""

import pytest
import torch
from torch import nn

import partitioner
from partitioner.passes.ir.op_info import aten, facts
from support import check_like_eager, needs_the_stand_in, plain_step, run_python, steps_of

pytestmark = pytest.mark.gpu


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(16, 16, 2)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.rnn(x.view(4, -1, 16))[0][-1]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_are_one_schedule(cuda, kind):
    steps = []

    def run(wrap):
        model = Recurrent(kind).cuda()
        steps[:] = [wrap(plain_step(model, torch.optim.SGD(model.parameters(), 0.1)))]
        return [steps[0](*cuda.batch(8)) for _ in range(2)], list(model.parameters())

    check_like_eager(cuda, run)
    assert len([part for part in steps[0].plan.parts if part.unit >= 0]) == 1
    assert steps[0].dry_run(*cuda.batch(8)).seconds > 0


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_compiled_rnn_can_be_moved_and_flattened(kind):
    model = partitioner.compile(kind(8, 8), device="cuda")
    with torch.backends.cudnn.flags(enabled=True):
        assert model.to("cuda") is model
        model.flatten_parameters()
    assert model(torch.ones(3, 2, 8, device="cuda"))[0].isfinite().all()


def test_dropout_that_cudnn_would_draw_is_refused_with_a_way_out(cuda):
    model, x = cuda.compile(nn.LSTM(8, 8, 2, dropout=0.5)), torch.ones(3, 2, 8, device="cuda")
    with torch.backends.cudnn.flags(enabled=True), pytest.raises(partitioner.UnsupportedError, match="enabled=False"):
        model(x)
    with torch.backends.cudnn.flags(enabled=False):
        assert model(x)[0].shape == x.shape


def test_weights_in_cudnns_flat_buffer_can_leave_the_device(cuda):
    model = nn.LSTM(8, 8).cuda()
    flat = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    for weight, part in zip(model.parameters(), flat.split([w.numel() for w in model.parameters()]), strict=True):
        weight.data = part.view_as(weight)
    del flat, part
    x = torch.ones(3, 2, 8, device="cuda")
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
        want, step = model(x)[0], cuda.compile(lambda: model(x)[0])
        torch.testing.assert_close(step(), want)
    assert "cannot leave" not in str(step.plan)


def test_an_op_with_a_cuda_kernel_is_no_composite_there(cuda):
    def run(wrap):
        model = nn.Sequential(nn.Linear(64, 64), nn.RMSNorm(64)).cuda()
        steps[:] = [wrap(plain_step(model, torch.optim.SGD(model.parameters(), 0.1)))]
        return [steps[0](*cuda.batch()) for _ in range(2)]

    steps = []
    check_like_eager(cuda, run)
    names = {step.op.facts.name for step in steps_of(steps[0].plan)}
    assert {"_fused_rms_norm", "_fused_rms_norm_backward"} <= names and "rsqrt" not in names


def test_an_op_with_only_a_cpu_kernel_is_a_composite_there(cuda):
    x = torch.arange(48.0, device="cuda").view(2, 6, 2, 2)
    with torch.inference_mode():
        assert torch.equal(cuda.compile(torch.native_channel_shuffle)(x, 2), torch.native_channel_shuffle(x, 2))


@pytest.mark.parametrize("has_bias", [True, False])
def test_our_shape_functions_agree_with_the_kernels(has_bias):
    gates, hx, bias = (torch.ones(shape, device="cuda") for shape in ((5, 12), (5, 4), (12,)))
    forward = gates, gates, hx, *[bias] * 2 * has_bias
    backward = hx, aten._thnn_fused_gru_cell(*forward)[1], has_bias
    for op, args in ((aten._thnn_fused_gru_cell, forward), (aten._thnn_fused_gru_cell_backward, backward)):
        real, fake = (
            [None if t is None else (t.shape, t.stride()) for t in f(*args)] for f in (op, facts(op.default).fake)
        )
        assert real == fake


@pytest.mark.parametrize("generic", [False, True])
def test_side_streams_in_forward(cuda, generic):
    side = torch.Stream("cuda") if generic else torch.cuda.Stream()

    def run(wrap):
        left, right = nn.Linear(64, 10).cuda(), nn.Linear(64, 10).cuda()

        def model(x):
            main = torch.accelerator.current_stream() if generic else torch.cuda.current_stream()
            side.wait_stream(main)
            with side if generic else torch.cuda.stream(side):
                branch = left(x).tanh()
            trunk = right(x)
            main.wait_stream(side)
            branch.record_stream(main)
            return branch + trunk

        step = wrap(plain_step(model, torch.optim.SGD([*left.parameters(), *right.parameters()], 0.1)))
        return [step(*cuda.batch()) for _ in range(3)], left.weight

    check_like_eager(cuda, run)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_an_input_that_a_side_stream_is_still_copying_is_waited_for(cuda):
    side, x = torch.cuda.Stream(), torch.zeros(1000, device="cuda")

    @cuda.compile
    def step():
        with torch.cuda.stream(side):
            return x.sum()

    torch.cuda.synchronize()
    source = torch.ones(1000).pin_memory()
    with torch.cuda.stream(side):
        x.copy_(source, non_blocking=True)
    assert step().item() == 1000


@needs_the_stand_in
@pytest.mark.parametrize("capability", [75, 80, 90, 100])
def test_dry_runs_choose_the_kernels_that_pytorch_does(capability):
    run_python(
        f"""
        import dataclasses, support
        from torch.nn.attention import SDPBackend as B
        from partitioner.passes.cost import cards, hardware
        torch.backends.cudnn.enabled = True
        torch.backends.cuda.enable_cudnn_sdp(True)
        card = dataclasses.replace(cards.DEFAULT, capability={capability / 10})
        names = {{B.CUDNN_ATTENTION: "cudnn", B.FLASH_ATTENTION: "flash", B.EFFICIENT_ATTENTION: "efficient"}}
        usual = dict(width=64, values=0, dtype=torch.float16, groups=4, queries=32, keys=32)
        usual |= dict(mask=False, p=0.0, causal=False)
        for change in [
            {{}}, dict(dtype=torch.float32), dict(width=136), dict(width=192, values=128), dict(width=256),
            dict(values=32), dict(mask=True), dict(p=0.1), dict(p=0.125), dict(causal=True, queries=16), dict(groups=2),
            dict(groups=2, mask=True), dict(queries=1), dict(keys=1), dict(width=264),
        ]:
            c = type("Case", (), usual | change)
            def operands(device):
                shapes = (4, c.queries, c.width), (c.groups, c.keys, c.width), (c.groups, c.keys, c.values or c.width)
                tensors = [torch.empty(2, *shape, dtype=c.dtype, device=device, requires_grad=True) for shape in shapes]
                mask = torch.empty(c.queries, c.keys, dtype=c.dtype, device=device) if c.mask else None
                return *tensors, mask, c.p, c.causal
            want = names.get(B(torch._fused_sdp_choice(*operands("cuda"), enable_gqa=c.groups < 4)))
            def step(*args):
                torch.nn.functional.scaled_dot_product_attention(*args, enable_gqa=c.groups < 4).sum().backward()
            runner = partitioner.steps.Runner(partitioner.options.parse_options(hardware=card))
            with runner.recorded(step, operands("cpu"), {{}}, absent=True) as (dry, result):
                rehearsal = dry.rehearsal(result)
                ops = [s.op.facts.name for s in support.steps_of(rehearsal.plan())]
            got = [name.split("_")[4] for name in ops if name.startswith("_scaled_dot")]
            assert got == [want] * 2 * bool(want), (change, got, want)
        """,
        STANDIN_SM=str(capability),
        STANDIN_VALUES="0",
    )
