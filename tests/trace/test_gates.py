"""Ways to get a wrong answer out of a recorder, each of which must give eager's or be refused."""

import copy

import numpy as np
import pytest
import torch
from torch import get_rng_state, manual_seed, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import partitioner
from support import assert_same, check_like_eager, mlp, plain_step, smallest_budget


def reads_of_recorded_values(x):
    y = x * 2
    return [y.tolist(), y.numpy().sum().item(), np.asarray(y).sum().item(), float(f"{y.sum():.4f}"), copy.deepcopy(y)]


def reads_of_a_plain_tensor_with_a_pending_write(x):
    seen = []
    for read in (lambda t: t.tolist(), copy.deepcopy, lambda t: len(repr(t)), lambda t: t.numpy().copy()):
        x.mul_(-3)
        seen.append(read(x))
    return seen


def a_read_inside_backward(x):
    seen, leaf = [], torch.ones(4, 4, requires_grad=True)
    leaf.register_hook(lambda grad: seen.append([grad.tolist(), x.add_(grad).tolist()]))
    (leaf * 3).sum().backward()
    return seen


def a_reused_numpy_buffer(x):
    buffer, results = np.zeros(4, dtype=np.float32), []
    for i in range(3):
        buffer[:] = i
        results.append(x + torch.from_numpy(buffer))
    return results


def a_write_to_numpy_memory(x):
    buffer = np.zeros(4, dtype=np.float32)
    torch.from_numpy(buffer).add_(x[0] * 2)
    return buffer.tolist()


def a_write_through_numpy_after_a_recorded_read(x):
    y = x + 1
    x.numpy()[:] = 0
    return y, x + 1


def an_array_that_shares_a_recorded_tensors_memory(x):
    y = x + 1
    before, array = y * 2, y.numpy()
    array[0] = 5
    after = y * 2
    y.neg_()
    seen = array.tolist()
    array[1] = 7
    return before, after, seen, y


def statistics_that_an_op_writes_without_saying_so(x):
    mean, variance = torch.zeros(4), torch.ones(4)
    torch.batch_norm_update_stats(x, mean, variance, 0.5)
    return mean.tolist(), variance


def metadata_changes_after_a_recorded_read(x):
    y = x + 1
    first, second = y * 2, x * 2
    y.t_().unsqueeze_(0)
    x.t_()
    return first, second, y * 2, x * 2


def rebinding_data(x):
    y, plain = x + 1, torch.tensor([1.0, 2.0])
    before = y * 2
    y.data = y.data * 5
    plain.data = y[0] + 1
    x.data = torch.tensor([7.0])
    return before, y, plain * 2, x + 1


def reseeding_and_restoring(x):
    first = torch.rand(3)
    manual_seed(7)
    state = (torch.rand(3), get_rng_state())
    second = F.dropout(x)
    torch.set_rng_state(state[1])
    third = F.dropout(x)
    torch.default_generator.manual_seed(7)
    with torch.random.fork_rng(devices=[]):
        forked = torch.rand(3)
    return first, state[0], second, third, forked, torch.rand(3), torch.initial_seed()


def an_explicit_generator(x):
    own = torch.Generator().manual_seed(1)
    first = torch.randn(4, generator=own)
    state = own.get_state()
    second = torch.randn(4, generator=own)
    own.set_state(state)
    return (
        first,
        second,
        x.clone().normal_(generator=own),
        torch.rand(2, generator=torch.default_generator),
        torch.rand(2),
    )


def flags_that_change_before_the_ops_run(x):
    torch.set_default_dtype(torch.float64)
    try:
        wide = torch.ones(3) / 3, x.long() / 7
    finally:
        torch.set_default_dtype(torch.float32)
    return wide, torch.ones(3) / 3


def numbers_that_look_alike(x):
    counts = x.long()
    return [counts + 1, counts + 1.0, (x > 0) + True, (x > 0) + 1, torch.arange(0.0, 2.0), torch.arange(0.0, 3.0),
            F.pad(x, (1, 0), value=0.0).signbit(), F.pad(x, (1, 0), value=-0.0).signbit()]  # fmt: skip


def tensors_in_a_list(x):
    return torch.tensor([[x.sum(), x.mean()], [1.0, (x * 2)[0, 0]]])


def out_arguments(x):
    values, indices, total = torch.empty(0), torch.empty(0, dtype=torch.long), torch.tensor([])
    torch.max(x * 2, 0, out=(values, indices))
    torch.add(x, values, out=total)
    return values, indices, total


def conjugate_views(x):
    z = torch.complex(x, x * 2)
    return z.conj() @ z, z.conj().imag + 1, z.conj().resolve_conj()


def shapes_that_depend_on_data(x):
    y = x * 2
    y[y < 0] = 0
    return y[y > 0], y[:, y[0] > 0], y.nonzero(), y.round().unique(), y.repeat_interleave((y[0] > 0).long(), dim=0)


def a_scalar_written_before_and_after_recorded_reads(x):
    total = torch.zeros(())
    scaled = x * total.add_(2)
    total.add_(1)
    total += x.sum()
    return scaled, total * 2, total.item()


def sizes_in_tensors(x):
    lengths = (x > -9).sum(1) - torch.arange(4)
    packed = nn.utils.rnn.pack_padded_sequence(x[:, :, None] * 2, lengths)
    return packed.data, nn.utils.rnn.pad_packed_sequence(packed), x.tensor_split(lengths[2:].flip(0))


def a_gradient_that_is_zero_everywhere(x):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(leaf.sgn().sum(), leaf)


def inference_mode(x):
    y = x + 1
    with torch.inference_mode():
        z = F.linear(y.reshape(2, 8), y.view(2, 8)).to(torch.float64).softmax(0)
    return z.tolist()


def a_result_with_more_storage_than_it_shows(x):
    return F.mse_loss(x.repeat(64, 1), x.repeat(64, 1) * 2)


SCRIPTS = [value for value in list(globals().values()) if getattr(value, "__module__", None) == __name__]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
def test_same_as_eager(script):
    def run(step):
        torch.manual_seed(0)
        inputs = [torch.randn(4, 4) for _ in range(3)]
        return [step(x) for x in inputs], inputs, torch.rand(2)

    torch.testing.assert_close(run(partitioner.compile(script, device="virtual")), run(script), rtol=0, atol=0)


def test_printing_shows_values():
    weight = nn.Parameter(torch.ones(2))

    def step():
        return repr(weight * 2), str((weight * 2).detach()), repr(weight)

    want = step()
    assert partitioner.compile(step, device="virtual")() == want


def test_transfers_inside_the_step(target):
    def step(host, pinned):
        x = host.to(target.device, torch.float64, non_blocking=True) * torch.tensor(2.0)
        host.zero_()
        y = torch.empty(4, device=target.device).copy_(host[0] + 1) + x[0]
        pinned.copy_(y)
        return x.cpu(), y, pinned.clone(), torch.zeros_like(y, device="cpu")

    assert_same(*(f(torch.ones(4, 4), torch.zeros(4)) for f in (target.compile(step), step)))


def test_strides_that_the_shape_function_got_wrong_are_corrected():
    @torch.library.custom_op("tests::transposed_copy", mutates_args=())
    def transposed_copy(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t()

    transposed_copy.register_fake(torch.empty_like)
    step = partitioner.compile(lambda x: transposed_copy(x) + 1, device="virtual")
    x = torch.randn(3, 5)
    assert torch.equal(step(x), x + 1)
    assert step(x).stride() == (transposed_copy(x) + 1).stride()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout(reentrant, target):
    def run(wrap):
        blocks = target.model(
            nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.GELU()) for _ in range(3))
        )

        @wrap
        def step(x):
            for block in blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            x.square().mean().backward()

        for _ in range(3):
            step(target.batch()[0].requires_grad_())
        return [p.grad for p in blocks.parameters()]

    if target.device.type == "other":
        pytest.skip("eager cannot save this device's generator")
    check_like_eager(target, run, exact=True)


def test_checkpointed_batch_norm_updates_its_statistics_twice_as_in_eager(cpu):
    def run(wrap):
        block = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.GELU())
        step = wrap(lambda x: checkpoint(block, x, use_reentrant=False).square().mean().backward())
        for _ in range(2):
            step(torch.randn(64, 64))
        return block.state_dict(), block[0].weight.grad

    check_like_eager(cpu, run, exact=True)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind):
    def run(wrap):
        torch.manual_seed(0)
        model = kind(8, 8, num_layers=2)
        wrap(lambda x: model(x)[0].sum().backward())(torch.randn(5, 3, 8))
        return [p.grad for p in model.parameters()]

    assert_same(run(partitioner.compile(device="virtual")), run(lambda step: step), exact=False)


@pytest.mark.parametrize("ask", [lambda t: t.data_ptr(), lambda t: t.untyped_storage(), torch.from_dlpack])
def test_a_pointer_is_refused_with_the_users_line(ask):
    with pytest.raises(partitioner.UnsupportedError, match=r"test_gates.py:\d+ asks for the memory"):
        partitioner.compile(lambda x: ask(x + 1), device="virtual")(torch.ones(2))


def test_a_subclass_that_computes_in_its_own_way_is_refused():
    from torch.testing._internal.logging_tensor import LoggingTensor

    with pytest.raises(partitioner.UnsupportedError, match=r"LoggingTensor.*plain tensor"):
        partitioner.compile(lambda x: x * 2, device="virtual")(LoggingTensor(torch.ones(2)))


def test_a_subclass_that_names_its_inner_tensors_computes_with_them():
    from torch.testing._internal.two_tensor import TwoTensor

    pair = partitioner.compile(lambda x: x * 2, device="virtual")(TwoTensor(torch.ones(2), torch.arange(2.0)))
    assert (pair.a.tolist(), pair.b.tolist()) == ([2, 2], [0, 2])


def test_the_gates_close_after_an_error():
    def snapshot():
        hooks = torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks
        return (
            dict(vars(torch.Tensor)),
            torch.random.default_generator,
            torch.optim.lr_scheduler.LRScheduler.step,
            *map(len, hooks),
        )

    before = snapshot()
    with pytest.raises(ZeroDivisionError):
        partitioner.compile(lambda: torch.rand(2) + 1 / 0, device="virtual")()
    assert snapshot() == before
    assert torch.initial_seed() == 0


def test_a_checkpoint_in_a_compiled_model_keeps_the_smallest_budget():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(3, 16)

        def forward(self, x):
            return checkpoint(lambda t: self.body(t), x, use_reentrant=False)

    def attempt(budget):
        model = partitioner.compile(Model(), budget=budget, device="cpu")
        step = plain_step(model, torch.optim.SGD(model.parameters()))
        for _ in range(3):
            step(torch.randn(8, 16), torch.zeros(8, dtype=torch.long))
        return model.stats.peak_bytes

    budget, peak = smallest_budget(attempt)
    assert 0 < peak <= budget
