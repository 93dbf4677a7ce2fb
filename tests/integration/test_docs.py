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


def test_every_link_and_every_named_file_exists():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        text = page.read_text()
        for target, heading in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if heading else []
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not heading or heading in anchors, f"{page.name} links to {target}#{heading}"
        for name in re.findall(r"`((?:partitioner|passes|runtime|driver|trace|tests)/[\w/]+\.py)`", text):
            assert (ROOT / name).exists() or (ROOT / "partitioner" / name).exists(), f"{page.name} names {name}"
