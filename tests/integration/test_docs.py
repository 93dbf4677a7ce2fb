import re
import runpy

import pytest

from support import TESTS

ROOT = TESTS.parent
EXAMPLES = sorted((ROOT / "docs" / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_examples_run_and_show_their_plan(path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert "device peak" in capsys.readouterr().out


def test_each_supported_row_names_tests_that_exist():
    page = (ROOT / "docs" / "compatibility.md").read_text()
    rows = re.findall(r"^\|.*", page.partition("## Supported")[2].partition("###")[0], re.MULTILINE)[2:]
    assert rows
    for row in rows:
        names = re.findall(r"`(\w+)`", row.split("|")[-2])
        assert names and all(any(TESTS.glob(f"*/test_{name}.py")) for name in names), row
