"""Other people's kernels and wrappers."""

import ctypes

import pytest
import torch
from torch import nn

import partitioner
from partitioner.runtime import private
from support import ON_STAND_IN, check_like_eager, run_script, steps_of


@torch.library.custom_op("tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x) + torch.from_numpy(x.numpy() * 0)


noisy.register_fake(torch.empty_like)
noisy.register_autograd(lambda ctx, grad: grad)


@torch.library.custom_op("tests::without_a_fake", mutates_args=())
def without_a_fake(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0] + torch.rand(())


@torch.library.custom_op("tests::doubled_in_place", mutates_args=["x"])
def doubled_in_place(x: torch.Tensor) -> None:
    x.mul_(2)


def test_custom_ops_are_opaque_and_keep_their_place_in_the_random_stream(cpu):
    def run(wrap):
        layer = nn.Linear(64, 64)

        @wrap
        def step(x):
            y = nn.functional.dropout(noisy(layer(x))).tanh()
            copy = y.detach().clone()
            doubled_in_place(copy)
            y.sum().backward()
            return without_a_fake(copy).sum(), torch.rand(2)

        return [step(torch.randn(64, 64)) for _ in range(3)], layer.weight.grad

    check_like_eager(cpu, run, exact=True)
    step = cpu.compile(lambda x: noisy(x) + 1)
    step(torch.ones(2))
    assert [s.op.facts.name for s in steps_of(step.plan)] == ["tests.noisy", "add"]


@pytest.mark.slow
def test_raw_triton_launches_are_opaque_ops():
    assert "pure_kernel" in run_script("support/raw_triton.py", "virtual")


@pytest.mark.gpu
def test_raw_triton_launches_on_a_gpu():
    assert "pure_kernel" in run_script("support/raw_triton.py", "cuda", interpret=ON_STAND_IN)


def test_an_extension_that_takes_a_pointer_is_refused_by_name():
    extension = torch._C.TensorBase.data_ptr

    def step(x):
        with torch._C.DisableTorchFunction():  # as C++ does it, past every Python gate
            return extension(x + 1)

    with pytest.raises(partitioner.UnsupportedError, match=r"test_foreign.py:\d+ \(return extension.*custom_op"):
        partitioner.compile(step, device="virtual")(torch.ones(2))


def test_an_extension_never_reads_a_plain_tensor_ahead_of_a_recorded_write():
    buffer = torch.zeros(4)
    read = lambda: ctypes.c_float.from_address(torch._C._data_address(buffer)).value  # noqa: E731
    with pytest.raises(partitioner.UnsupportedError, match="custom_op"):
        partitioner.compile(lambda: (buffer.add_(1), read()), device="virtual")()
    assert partitioner.compile(lambda: (buffer.add_(1).sum().item(), read()), device="virtual")() == (8, 2)


def unseen(tensor):
    """An alias that the step cannot tell from C++: a write to it is not recorded, and no version counter moves."""
    alias = tensor.data

    def write(change):
        with private.unrecorded():
            change(alias)

    return write


CHANGES = {
    "first": lambda t: t[0].fill_(9),
    "last": lambda t: t[-1].fill_(9),
    "middle": lambda t: t[len(t) // 2].fill_(9),
    "signs": lambda t: t.neg_(),
    "order": lambda t: t.copy_(t.roll(4)),
}


@pytest.mark.parametrize("size", [7, 509 * 130 + 1])
@pytest.mark.parametrize("change", CHANGES)
def test_an_extension_that_overwrites_what_an_op_has_yet_to_read_is_refused(target, change, size):
    buffer = torch.rand(size, dtype=torch.float64).to(target.device)
    write = unseen(buffer)

    def step(wait):
        before = buffer * 2
        if wait:
            before.sum().item()
        write(CHANGES[change])
        return before, buffer * 2

    with pytest.raises(partitioner.UnsupportedError, match=r"overwritten after test_foreign.py:\d+.*custom_op"):
        target.compile(step)(False)
    expected = buffer.cpu() * 2
    before, after = target.compile(step)(True)
    assert torch.equal(before.cpu(), expected) and torch.equal(after.cpu(), buffer.cpu() * 2)


def test_an_extension_may_write_beside_what_an_op_has_yet_to_read(target):
    halves = torch.ones(2, 8).to(target.device)
    write = unseen(halves[1])
    assert target.compile(lambda: (halves[0] * 2, write(torch.Tensor.zero_))[0])().sum().item() == 16


def test_an_overwrite_in_a_later_step_is_found_before_any_weight_is_read(target):
    model, buffer = target.model(nn.Linear(4, 4)), torch.ones(4).to(target.device)
    write = unseen(buffer)
    step = target.compile(lambda change: (model(buffer).sum().backward(), write(change))[1])
    step(lambda _: None)
    with pytest.raises(partitioner.UnsupportedError, match="overwritten"):
        step(torch.Tensor.zero_)
        model.weight.tolist()


def test_numpy_may_write_a_tensor_that_the_step_has_written_and_then_read(cpu):
    def step(tensor, array):
        doubled = tensor.add_(1) * 2
        array[:] = 0
        return doubled

    tensor = torch.ones(4)
    assert cpu.compile(step)(tensor, tensor.numpy()).tolist() == [4] * 4


def test_other_higher_order_ops_are_refused_by_name():
    with pytest.raises(partitioner.UnsupportedError, match=r"test_foreign.py:\d+ calls out_dtype"):
        step = lambda x: torch.ops.higher_order.out_dtype(torch.ops.aten.mm.default, torch.int32, x, x)  # noqa: E731
        partitioner.compile(step, device="virtual")(torch.ones(2, 2, dtype=torch.int8))


def test_a_weights_address_can_be_compared_but_not_used(target):
    first, second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    second.weight = first.weight
    model = partitioner.place(torch.nn.Sequential(first, second), target.name)
    assert len({param.data_ptr() for _, param in model.named_parameters(remove_duplicate=False)}) == 3
    assert first.weight[0].data_ptr() == first.weight.data_ptr() != first.weight[1].data_ptr()
    with pytest.raises(partitioner.UnsupportedError, match="has no fixed address"):
        int(first.weight.data_ptr())


def test_flash_attentions_forward_is_recomputed_with_its_dropout(cpu):
    """Its op is known by name. This one has that name and that way of drawing."""

    @torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
    def attention(q: torch.Tensor, dropout_p: float) -> torch.Tensor:
        return torch.nn.functional.dropout(q.repeat(1, 8), dropout_p)

    attention.register_fake(lambda q, dropout_p: q.new_empty(len(q), 8 * q.shape[1]))
    steps = []

    def run(wrap):
        layers = [torch.nn.Linear(128, 16) for _ in range(8)]

        def step(x):
            for layer in layers:
                x = layer(attention(x.detach(), 0.5)) + x
            x.square().mean().backward()

        steps[:] = [wrap(step)]
        for _ in range(3):
            steps[0](torch.randn(512, 16))
        return [layer.weight.grad for layer in layers]

    check_like_eager(cpu, run)
    assert any(step.again and "flash_attn" in step.op.facts.name for step in steps_of(steps[0].plan))


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


class DeepSpeedEngine(nn.Sequential):
    """Stands in for DeepSpeed's, which is recognised by its name."""


def fully_sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (1,)))


@pytest.mark.parametrize(
    ("wrapper", "name"),
    [
        (nn.parallel.DistributedDataParallel, "DistributedDataParallel"),
        (fully_sharded, "FSDP"),
        (DeepSpeedEngine, "DeepSpeed"),
    ],
)
def test_wrappers_are_refused_on_the_first_call(process_group, wrapper, name):
    model = wrapper(nn.Linear(2, 2))
    with pytest.raises(partitioner.UnsupportedError, match=name):
        partitioner.compile(lambda x: model(x), device="virtual")(torch.ones(1, 2))
    with pytest.raises(partitioner.UnsupportedError, match=name):
        partitioner.compile(model, device="virtual")


def test_collectives_are_refused(process_group):
    with pytest.raises(partitioner.UnsupportedError, match="allreduce"):
        partitioner.compile(lambda x: torch.distributed.all_reduce(x + 1), device="virtual")(torch.ones(2))
