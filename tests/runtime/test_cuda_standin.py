"""The stand-in driver itself, without partitioner's steps. What other tests show under it rests on these."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import needs_the_stand_in

pytestmark = [pytest.mark.gpu, needs_the_stand_in]


def transformer():
    block = nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(50, 32), block, nn.RMSNorm(32), nn.LogSoftmax(-1)), torch.randint(50, (100, 40))


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)), torch.randn(4, 3, 12, 12)


def lstm():
    return nn.LSTM(8, 8, 2), torch.randn(5, 3, 8)


def gru():
    return nn.GRU(8, 8, 2), torch.randn(5, 3, 8)


@pytest.mark.parametrize("make", [transformer, convolutions, lstm, gru])
def test_training_gives_the_cpus_losses(make, standin):
    model, x = make()

    def losses(device):
        net = copy.deepcopy(model).to(device)
        optimizer = torch.optim.AdamW(net.parameters(), 1e-2, fused=make is convolutions)
        for _ in range(3):
            out = net(x.to(device))
            loss = ((out[0] if isinstance(out, tuple) else out) - 0.3).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    with standin.counting() as moved:
        torch.testing.assert_close(list(losses("cuda")), list(losses("cpu")), rtol=1e-3, atol=1e-5)
    assert moved["launches"] and "launches_without_values" not in moved


def test_flash_attention_has_a_twin():
    q, results = torch.randn(2, 4, 40, 16).bfloat16(), []
    for x in (q.float().requires_grad_(), q.cuda().requires_grad_()):
        out = F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True)
        out.square().sum().backward()
        results.append((out.float().cpu(), x.grad.float().cpu()))
    torch.testing.assert_close(*results, rtol=5e-2, atol=1e-1)


def test_random_numbers_follow_the_cuda_generator():
    x, state = torch.ones(1000, device="cuda"), torch.cuda.get_rng_state()
    first, second = F.dropout(x), F.dropout(x)
    torch.cuda.set_rng_state(state)
    assert torch.equal(F.dropout(x), first) and not torch.equal(first, second)
    assert first[first > 0].unique().tolist() == [2]


def test_a_copy_is_as_late_as_it_may_be():
    host = torch.zeros(1000).pin_memory()
    host.copy_(torch.ones(1000, device="cuda"), non_blocking=True)
    assert host.sum() == 0
    torch.cuda.synchronize()
    assert host.sum() == 1000


def test_the_card_fills_up(standin):
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(standin.capacity.value, dtype=torch.uint8, device="cuda")


def test_a_triton_launch_is_one_launch_with_its_twins_values(standin):
    from partitioner.runtime.kernels import int8, packing

    values = torch.randn(5000)
    on_device = values.cuda()
    with standin.counting() as moved:
        packed = packing.quantize(on_device)
    assert moved["launches"] == moved["triton_launches"] == 1
    assert torch.equal(packed.cpu(), int8.quantize_twin(values))
