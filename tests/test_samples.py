"""A seeded share of PyTorch's operator and module samples. `tests/benchmarks/operators.py` runs them all."""

import random

import pytest

from samples import MATCH, REFUSED, judge, module_cases, operator_cases

ONCE_WRONG = {"sgn", "sparse.mm.reduce", "tensor_split", "nn.CTCLoss.train"}


@pytest.mark.parametrize(("cases", "count"), [(operator_cases, 150), (module_cases, 40)])
def test_samples_match_eager_or_are_refused(cases, count):
    everything = dict(cases(per_entry=3))
    names = {*random.Random(0).sample(sorted(everything), count), *ONCE_WRONG.intersection(everything)}
    verdicts = {name: verdict for name in sorted(names) if (verdict := judge(name, everything[name]))}
    assert {name: why for name, (kind, why) in verdicts.items() if kind not in (MATCH, REFUSED)} == {}
    assert sum(kind == MATCH for kind, _ in verdicts.values()) >= 0.95 * len(verdicts) >= 0.9 * count
