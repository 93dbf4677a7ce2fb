import functools
import re
import sys

import pytest
import torch
from typer.testing import CliRunner

from partitioner.cli import app
from partitioner.demo import text, training
from partitioner.demo.gpt import Shape
from support import ON_STAND_IN

UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
SAMPLE = "Café “au lait”,\nplease.\n"


def demo(*args):
    return CliRunner().invoke(app, ["demo", *map(str, args)])


def size_in(output, label):
    number, unit = re.search(rf"{label}\s+([\d.]+) (\w+)", output).groups()
    return float(number) * UNITS[unit]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_the_demo_on_cpu_measures_the_process():
    result = demo("--steps", 3, "--device", "cpu")
    assert result.exit_code == 0, result.output
    ours, budget, eager = (
        size_in(result.output, x) for x in ("our peak, measured", "budget", "eager's peak, measured")
    )
    assert budget / 2 < ours <= budget * 1.05 + (64 << 20) < eager / 3
    assert "VmHWM" in result.output


@pytest.mark.parametrize("device", ["virtual", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_demo_trains_in_a_quarter_of_eagers_memory(device, monkeypatch):
    if ON_STAND_IN:  # which computes on the CPU
        monkeypatch.setitem(training.SHAPES, "cuda", Shape(5, 768, 12, 4, 128))
    result = demo("--steps", 4, "--device", device)
    assert result.exit_code == 0, result.output

    size = functools.partial(size_in, result.output)
    ours = size("our peak, measured")
    assert ours <= size("eager's peak, measured") / 4
    assert ours <= size("budget") and ours < size("weights, gradients and optimizer state")
    assert f"Device: {device}" in result.output
    assert "from the solver" in result.output
    assert re.search(r"update .*, [1-9][\d,]+ on the CPU", result.output)
    gap = float(re.search(r"Largest difference in loss over 4 steps: (\S+)\.", result.output)[1])
    assert gap < (1e-4 if "float32" in result.output else 2e-2)


@pytest.mark.parametrize(
    ("args", "message"),
    [(["--budget", "lots"], "is not a size"), (["--text", "missing.txt"], "cannot read missing.txt"),
     (["--text", "."], "cannot read ."), (["--device", "tpu"], "is unknown"),
     (["--budget", "1KiB", "--steps", "3"], "a budget of at least")],
)  # fmt: skip
def test_bad_arguments_get_one_clear_line(args, message):
    result = demo(*args)
    assert result.exit_code == 2
    assert message in result.output.splitlines()[-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "sample.txt"
    path.write_bytes(SAMPLE.replace("\n", newline).encode(encoding))
    assert text.read_text(path) == SAMPLE


def test_a_long_text_is_cut_between_characters(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 4)
    (tmp_path / "long.txt").write_text(SAMPLE, encoding="utf-8")
    assert text.read_text(tmp_path / "long.txt") == "Caf"


def test_short_and_binary_files_are_refused(tmp_path):
    with pytest.raises(ValueError, match="has 3 bytes"):
        text.tokenize("abc", at_least=10)
    torch.save(torch.zeros(9), tmp_path / "weights.pt")
    with pytest.raises(ValueError, match="not plain text"):
        text.read_text(tmp_path / "weights.pt")
