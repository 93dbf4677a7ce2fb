"""The API reference says what the docstrings say, and those cover every argument and have examples that run."""

import doctest

import pytest
import torch

import partitioner
from support import api_page

PUBLIC = api_page.public()
PUBLIC |= {f"{owner}.{name}": one for owner, item in PUBLIC.items() for name, one in api_page.members(item).items()}
CALLED = {name: item for name, item in PUBLIC.items() if api_page.is_called(item)}


def test_the_page_is_up_to_date():
    assert api_page.PAGE.read_text() == api_page.page(), api_page.__doc__


@pytest.mark.parametrize("name", CALLED)
def test_every_argument_is_described(name):
    item = CALLED[name]
    text = item.__doc__
    if "takes the arguments of" in text:
        text += (partitioner.optim.SGD if "SGD" in name else partitioner.optim.Adam).__doc__
    names = {one.name for one in api_page.parameters(item)}
    if item is partitioner.compile:
        names = {"target", *partitioner.api.CompileOptions.__annotations__}
    assert [one for one in names if f" {one}: " not in text] == []


@pytest.mark.parametrize("name", [name for name, item in PUBLIC.items() if ">>>" in item.__doc__])
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"torch": torch, "partitioner": partitioner, "__name__": "__main__"}
    examples = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, scope, name, None, 0)
    assert doctest.DocTestRunner(verbose=False).run(examples).failed == 0


def test_everything_that_users_call_by_name_has_an_example():
    top = (name for name in api_page.public() if name in CALLED)
    assert [name for name in top if ">>>" not in CALLED[name].__doc__] == []
