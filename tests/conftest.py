import gc
import os

import pytest
import torch
from hypothesis import settings

from partitioner.driver.devices import OWNERS
from partitioner.driver.owner import Owner
from partitioner.passes.rewrites import chunked_loss, gradients, means, products
from partitioner.passes.tiling import apply, attention, loops, single_op
from partitioner.runtime.backends import cpu as cpu_back_end
from partitioner.runtime.backends.virtual import VirtualDevice
from support import ON_STAND_IN, Target

# Registering a device changes autograd for the whole process, so test_other_device.py starts a new one.
ON_OTHER_DEVICE = bool(os.environ.get("TEST_OTHER_DEVICE"))
if ON_OTHER_DEVICE:
    from support import other_device

RETIRED = []
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tensors are small, and the tests run side by side


def pytest_collection_modifyitems(config, items):
    if ON_OTHER_DEVICE:
        items[:] = [item for item in items if {"target", "tiered"} & set(item.fixturenames)]
        # Its plain tensors are a subclass, which replay leaves alone, and its kernels lead to other plans.
        left_out = "test_replay", "test_replay_across_calls", "test_direct", "test_new_sizes"
        left_out += "test_windows", "test_attention_tiles"  # it has no fused attention, and is slow at many small ops
        items[:] = [item for item in items if item.path.stem not in left_out]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        elif ON_STAND_IN and item.get_closest_marker("gpu") and (lack := item.get_closest_marker("needs_a_card")):
            item.add_marker(pytest.mark.skip(reason=f"the stand-in has no {lack.args[0]}"))


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Many tests collect garbage, and would each walk the millions of objects that the libraries import."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def virtual(monkeypatch, tmp_path_factory):
    """Fresh devices for every test."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp()))
    monkeypatch.setenv("XDG_CONFIG_HOME", own := str(tmp_path_factory.mktemp("user")))
    monkeypatch.setenv("PARTITIONER_CACHE", own)
    OWNERS.pop("cpu", None)
    if (earlier := OWNERS.pop("cuda:0", None)) is not None:  # what it holds would count towards this test's budgets
        earlier.device.streams.drain()
        RETIRED.append(earlier.device)  # what it has pinned must stay mapped
        del earlier
        gc.collect()
        RETIRED[-1].trim()
        torch.cuda.empty_cache()
    OWNERS["virtual"] = Owner(other_device.OtherDevice() if ON_OTHER_DEVICE else VirtualDevice())
    torch.manual_seed(0)
    return OWNERS["virtual"]


@pytest.fixture
def cpu():
    """The virtual device, for scripts written for the CPU."""
    return Target("virtual", torch.device("cpu"))


@pytest.fixture
def cuda():
    return Target("cuda", torch.device("cuda", 0))


@pytest.fixture
def standin():
    """The stand-in driver's counters and settings."""
    return pytest.importorskip("standin")


@pytest.fixture(params=["other"] if ON_OTHER_DEVICE else ["virtual", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, virtual):
    """Tests that take this run on each back end."""
    if request.param == "cuda":
        gc.collect()
        return Target("cuda", torch.device("cuda", 0))
    return Target("virtual", virtual.device.reported)


@pytest.fixture(
    params=["other"] if ON_OTHER_DEVICE else ["virtual", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def tiered(request, virtual):
    """Each back end, with so little host memory that it needs its disk."""
    gc.collect()
    if request.param == "cpu":
        return Target("cpu", torch.device("cpu"))
    device = torch.device("cuda", 0) if request.param == "cuda" else virtual.device.reported
    return Target("cuda" if request.param == "cuda" else "virtual", device, {"host_budget": 96 << 10})


@pytest.fixture
def small_pieces(monkeypatch):
    """Rewrite and tile tensors of a few kilobytes, as those of megabytes are."""
    for module, name in (
        (single_op, "MIN_TILE_BYTES"),
        (apply, "MIN_TILE_BYTES"),
        (attention, "MIN_TILE_BYTES"),
        (loops, "MIN_TILE_BYTES"),
        (chunked_loss, "MIN_LOGITS_BYTES"),
        (gradients, "MIN_SAVED_BYTES"),
        (means, "MIN_SAVED_BYTES"),
        (products, "MIN_SAVED_BYTES"),
        (cpu_back_end, "MIN_MAPPED_BYTES"),
    ):
        monkeypatch.setattr(module, name, 4096)
