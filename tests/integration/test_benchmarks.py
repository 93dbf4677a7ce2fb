"""The GPU's benchmarks are rehearsed, since a GPU is too rare to find their faults on."""

from support import TESTS, run_python, run_script


def test_every_benchmark_imports():
    """Most run too seldom for anyone to notice that a name which they use has gone."""
    folder = TESTS / "benchmarks"
    names = sorted(path.stem for path in folder.glob("*.py") if path.stem != "optimizers")  # which needs the peers
    assert "recipes" in names
    run_python(f"import sys; sys.path.insert(0, {str(folder)!r}); import {', '.join(names)}")


def test_the_gpu_benchmarks_rehearse_on_the_virtual_device(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    printed = run_script("benchmarks/gpu.py", "--device", "virtual", interpret=False)
    assert "Out of time" not in printed
    for row in ("| 8-bit AdamW |", "| fine_tune | FSDP2 offload |", "| lora | checkpoint", "| unet | checkpoint"):
        line = next(line for line in printed.splitlines() if line.startswith(row))
        assert float(line.removeprefix(row).split("|")[-3].split()[0]) > 0
    assert "| fine_tune | Liger | skipped" in printed
