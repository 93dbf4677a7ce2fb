"""Results have their real kernel's strides from the first call on, so random ops draw in eager's order."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import partitioner
from support import check_like_eager

pytestmark = pytest.mark.versions


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


OPS = {
    "batch_norm": lambda x: F.batch_norm(x.transpose(2, 3), None, None, training=True),
    "roll": lambda x: last(x).roll(1, 2),
    "channel_shuffle": lambda x: F.channel_shuffle(last(x), 2),
    "logsigmoid": lambda x: F.logsigmoid(last(x)),
    "glu": lambda x: F.glu(last(x), 1),
    "bilinear": lambda x: F.interpolate(last(x), scale_factor=2, mode="bilinear"),
    "reflection_pad": lambda x: F.pad(last(x), (1, 2, 2, 1), mode="reflect"),
    "group_norm": lambda x: F.group_norm(last(x), 2),
    "sliced": lambda x: F.logsigmoid(last(x)[:, :4, 1:]),
}


@pytest.mark.parametrize("name", OPS)
def test_dropout_after_an_op_with_its_own_idea_of_strides(target, name):
    if target.device.type == "other":
        pytest.skip("its tensors only wrap the CPU's")

    def run(wrap):
        @wrap
        def step(x):
            result = OPS[name](x * 1)
            return list(result.stride()), F.dropout(result)

        return [step(torch.randn(4, 6, 5, width).to(target.device)) for width in (7, 8)]

    check_like_eager(target, run, exact=True)


@pytest.mark.parametrize("name", OPS)
def test_a_large_operand_is_tried_small(target, name):
    if target.device.type == "other":
        pytest.skip("its tensors only wrap the CPU's")
    x = torch.ones(9, 48, 57, 61, device=target.device)
    step = target.compile(lambda: OPS[name](x * 1).stride())
    assert step() == OPS[name](x).stride()


@torch.library.custom_op("tests::transposing", mutates_args=())
def transposing(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


transposing.register_fake(torch.empty_like)


def test_a_wrong_fake_kernel_that_changes_a_draw_is_refused_and_then_known(cpu):
    step = cpu.compile(lambda x: (lambda y: (y.stride(), F.dropout(y)))(transposing(x)))
    with pytest.raises(partitioner.UnsupportedError, match=r"tests.transposing .* other strides.*pure=True"):
        step(torch.ones(8, 9))
    assert step(torch.ones(10, 11))[0] == (1, 10)


def test_a_wrong_fake_kernel_that_changes_no_draw_is_let_be(cpu):
    step = cpu.compile(lambda x: (transposing(x), F.dropout(x[0], 1e-9)))
    assert step(torch.ones(8, 9))[0].all()


def reordered(tensor):
    """The same values, with channels last or else with the last two dimensions swapped."""
    if tensor.layout is not torch.strided or tensor.dim() < 2:
        return tensor
    return last(tensor) if tensor.dim() == 4 else tensor.mT.contiguous().mT


def wrong_strides(target, infos, per_op):
    """The samples whose results' strides differ from eager's on a first call, and how many were compared."""
    wrong, compared = {}, 0

    def strides(info, args, kwargs):
        results = (t for t in tree_leaves(info(*args, **kwargs)) if torch.is_tensor(t) and t.layout is torch.strided)
        return [
            [step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1 and t.numel()] for t in results
        ]

    for info in infos:
        samples = list(info.sample_inputs("cpu", torch.float32))
        for sample in samples[:: max(1, len(samples) // per_op)]:
            arguments = (sample.input, *sample.args), sample.kwargs
            args, kwargs = tree_map_only(torch.Tensor, lambda t: reordered(t).to(target.device), arguments)
            try:
                want = strides(info, args, kwargs)
            except Exception:
                continue
            compared += 1
            if (got := target.compile(strides)(info, args, kwargs)) != want:
                wrong[info.full_name] = got, want
    return wrong, compared


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_pytorchs_samples_have_eagers_strides(cpu):
    from torch.testing._internal.common_methods_invocations import op_db

    infos = [info for info in op_db if torch.float32 in info.supported_dtypes("cpu")]
    wrong, compared = wrong_strides(cpu, random.Random(0).sample(infos, 150), per_op=4)
    assert wrong == {} and compared > 400
