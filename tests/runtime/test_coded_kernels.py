"""Code books, the coded format, and the kernels that work on it."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from partitioner.runtime.kernels import books, coded, coded_cpu, updates_cpu
from partitioner.runtime.spec import coding
from partitioner.runtime.spec.ops import sgd
from partitioner.runtime.spec.updates import SgdStep
from support import TESTS
from support import coded_cases as cases

STORED = TESTS / "stored"


def test_the_dynamic_books_are_bitsandbytes():
    saved = torch.load(STORED / "bitsandbytes.pt")["AdamW8bit"]["optimizer"]["state"][0]
    theirs = saved["__bnb_optimizer_quant_state__"]
    assert coding.SIGNED.values.tolist() == theirs["qmap1"].tolist()
    assert coding.UNSIGNED.values.tolist() == theirs["qmap2"].tolist()


@pytest.mark.parametrize("book", [coding.SIGNED, coding.UNSIGNED, books.normal(4), coding.linear(8)])
def test_each_value_gets_its_nearest_code_and_coding_again_changes_nothing(book):
    values = cases.awkward(0)[768:1792].view(-1, 64)
    values = values.abs() if book is coding.UNSIGNED else values
    rows = coded.encode_twin(values, book, 64)
    decoded = coded.decode_twin(rows, book, values.numel()).view_as(values)
    scales = values.gather(1, values.abs().argmax(1, keepdim=True))
    entries = torch.from_numpy(book.values[book is coding.UNSIGNED :])
    nearest = (values.unsqueeze(2) - scales.unsqueeze(2) * entries).abs().amin(2)
    assert ((decoded - values).abs() <= nearest + 1e-6 * values.abs()).all()
    assert torch.equal(coded.encode_twin(decoded, book, 64), rows)


def test_a_second_moment_is_never_rounded_to_zero():
    values = torch.tensor([1e10, 1e-30, 0.0, 1.0])
    decoded = coded.decode_twin(coded.encode_twin(values, coding.UNSIGNED, 4), coding.UNSIGNED, 4)
    assert (decoded > 0).tolist() == [True, True, False, True]


@pytest.mark.parametrize("signed", [True, False])
def test_the_cpu_finds_every_code_on_both_sides_of_every_edge(signed):
    book = coding.SIGNED if signed else coding.UNSIGNED
    edges = torch.from_numpy(book.edges)
    values = torch.cat([edges * 0.99999, edges * 1.00001, torch.from_numpy(book.values)])
    values = torch.nn.functional.pad(values, (0, 1024 - len(values)))
    rows = [torch.zeros(1, 1028, dtype=torch.uint8) for _ in range(2)]
    h = cases.ADAMW._replace(beta1=0, beta2=0)  # the moments become the gradient and its square
    updates_cpu.update(torch.zeros(1024), values if signed else values.sqrt(), *rows, None, h)
    assert torch.equal(rows[not signed], coded.encode_twin(values, book, 1024))


@pytest.mark.parametrize("bits", [4, 8])
def test_k_means_beats_the_fixed_books_and_finds_its_own_again(bits):
    weights = torch.distributions.StudentT(3).sample((512, 64))
    book = books.fit(bits, weights.numpy())

    def round_trip(book):
        return coded.decode_twin(coded.encode_twin(weights, book, 64), book, weights.numel()).view_as(weights)

    errors = [(round_trip(b) - weights).square().sum() for b in (book, coding.linear(bits), books.normal(bits))]
    assert book.name == "k-means" and errors[0] < 0.95 * min(errors[1:])
    assert (np.diff(book.values) >= 0).all() and {0, 1} <= set(book.values)
    weights = round_trip(book)
    assert torch.equal(round_trip(books.fit(bits, weights.numpy())), weights)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "dampening": 0.1}, {"momentum": 0.9, "nesterov": True}])
def test_the_device_sgd_is_eagers_bit_for_bit(options, foreach):
    want = torch.nn.Parameter(torch.randn(1000))
    optimizer = torch.optim.SGD([want], lr=0.1, weight_decay=0.1, foreach=foreach, **options)
    got, velocity, group = want.detach().clone(), torch.zeros(1000) if options else None, optimizer.param_groups[0]
    for step in range(4):
        want.grad = torch.randn(1000)
        h = SgdStep(0.1, group["momentum"], group["dampening"] * (step > 0), 0.1, group["nesterov"], foreach)
        sgd(got, want.grad, velocity, None, None, h)
        optimizer.step()
    assert torch.equal(got, want)


@pytest.mark.parametrize("case", cases.UPDATES)
def test_the_cpu_updates_match_their_twin(case):
    cases.check_update(updates_cpu.update, *case)


@pytest.mark.parametrize("features", ["", "+avx2"])
@pytest.mark.slow
def test_the_update_is_the_same_on_a_plainer_cpu(tmp_path, features):
    if features and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this CPU is no better than that")
    code = (
        "from support import coded_cases as c; from partitioner.runtime.kernels import updates_cpu as k\n"
        "c.check_update(k.update, *c.UPDATES[3])"
    )
    paths = os.pathsep.join([str(STORED.parent), str(STORED.parents[1])])
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    generic |= {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    subprocess.run([sys.executable, "-c", code], env=os.environ | generic, check=True)


@pytest.mark.parametrize("case", cases.DECODES)
def test_cpu_decoding_equals_its_twin(case):
    cases.check_decode(coded_cpu, *case)


@pytest.mark.parametrize("numel", [1, 13, coded_cpu.PART + 5])
def test_masks_come_back_from_bits(numel):
    cases.check_bits(coded_cpu, numel)


def test_the_cpu_kernels_reach_past_2_to_the_31():
    def update_from(block, *operands):
        updates_cpu.tiles(*operands)[-1][1]()

    def decode_from(block, values, rows, book):
        coded_cpu.decode(values[block * 256 :], rows[block:], book)

    cases.check_the_end_of_a_huge_tensor(update_from, decode_from)


@pytest.mark.parametrize("case", cases.PLAIN_UPDATES, ids=str)
def test_every_option_of_the_cpus_update_matches_its_twin(case):
    cases.check_plain_updates(updates_cpu.update_many, *case)
