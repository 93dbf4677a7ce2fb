import pytest
import torch

import partitioner
from partitioner.demo.training import eager_peak
from support import slow
from support.real_models import MODELS, training


@pytest.mark.parametrize("name", [name if name == "llama_with_lora" else slow(name) for name in MODELS])
def test_trains_unchanged_in_a_third_of_eagers_peak(name):
    model, step, make_batch = training(name, pretrained=False)
    with eager_peak(model, torch.device("cpu")) as peak:
        want = [step(make_batch()) for _ in range(3)]
    _, step, make_batch = training(name, pretrained=False)
    step = partitioner.compile(step, budget=peak() // 3, device="virtual")
    assert [step(make_batch()) for _ in range(3)] == pytest.approx(want, rel=1e-4)
    assert step.stats.peak_bytes <= peak() // 3
