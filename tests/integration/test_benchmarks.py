"""The benchmarks write the page of figures. The GPU's are rehearsed, since one is too rare to find faults on."""

import runpy

import pytest

from support import TESTS, run_python, run_script


@pytest.mark.slow
def test_every_benchmark_imports():
    """Most run too seldom for anyone to notice that a name which they use has gone."""
    folder = TESTS / "benchmarks"
    names = sorted(path.stem for path in folder.glob("*.py") if path.stem != "optimizers")  # which needs the peers
    assert "recipes" in names
    run_python(f"import sys; sys.path.insert(0, {str(folder)!r}); import {', '.join(names)}")


@pytest.mark.slow
def test_the_gpu_benchmarks_rehearse_on_the_virtual_device(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    printed = run_script("benchmarks/gpu.py", "--device", "virtual", interpret=False)
    assert "Out of time" not in printed
    for row in ("| 8-bit AdamW |", "| fine_tune | FSDP2 offload |", "| lora | checkpoint", "| unet | checkpoint"):
        line = next(line for line in printed.splitlines() if line.startswith(row))
        assert float(line.removeprefix(row).split("|")[-3].split()[0]) > 0
    assert "| fine_tune | Liger | skipped" in printed


def test_a_benchmark_rewrites_its_own_tables_and_nothing_else():
    figures = runpy.run_path(str(TESTS / "benchmarks" / "figures.py"))
    other = "<!-- bench: b.py -->\n| kept |\n<!-- end -->\n"
    output = "noise\n| a |\n|---|\n| \\1 |\n- one\n  - two\nmore noise\n| b |\n"
    page = figures["renewed"](f"Top\n<!-- bench: a.py -->\n| old |\n<!-- end -->\n{other}", "bench", "a.py", output)
    assert page.startswith(
        "Top\n<!-- bench: a.py -->\n\n| a |\n|---|\n| \\1 |\n\n- one\n  - two\n\n| b |\n\nFrom `a.py`"
    )
    assert page.endswith(f"<!-- end -->\n{other}") and "old" not in page


def test_every_table_on_the_page_has_a_benchmark_that_writes_it():
    figures = runpy.run_path(str(TESTS / "benchmarks" / "figures.py"))
    page = figures["PAGE"].read_text()
    blocks = list(figures["BLOCK"].finditer(page))
    assert blocks and all((TESTS / "benchmarks" / block["command"].split()[0]).exists() for block in blocks)
    assert "\n|" not in figures["BLOCK"].sub("", page.partition("\n## ")[2])
