"""`partitioner plan` and `partitioner tune`."""

import json
import sys

import huggingface_hub
import pytest
from typer.testing import CliRunner

import partitioner
from partitioner.cli import app
from partitioner.cli.longest import Excess, longest
from partitioner.passes.cost.cards import DEFAULT
from partitioner.runtime.constants import WORKSPACE_BYTES
from partitioner.workloads import configs, training

LLAMA = {
    "model_type": "llama", "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2,
    "num_attention_heads": 4, "vocab_size": 512,
}  # fmt: skip
PARAMETERS = 2 * (4 * 256**2 + 3 * 256 * 1024 + 2 * 256) + 2 * 512 * 256 + 256
FUNCTIONS = """
import torch
from torch import nn

def tokens():
    return nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 100))

def images(batch):
    print("noise")
    return nn.Conv2d(3, 8, 3), torch.randn(batch, 3, 16, 16)

def whole(batch, seq=6):
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    return step, (torch.randn(batch, seq, 8),)

def mismatched():
    return nn.Linear(4, 4), torch.randn(2, 5)

def nothing():
    pass
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path


def run(line, status=0):
    result = CliRunner().invoke(app, line.split())
    assert result.exit_code == status, result.output
    assert result.exception is None or isinstance(result.exception, SystemExit)
    return result


def plan(flags="", model="config.json", status=0):
    card = "" if "--hardware" in flags else "--hardware rtx4090"
    return json.loads(run(f"plan {model} {card} --seq 64 --json {flags}", status).stdout)


def test_the_figures_and_the_files(folder):
    figures = plan("--batch 4 --out a.html --out saved/a.json")
    assert figures["tokens_per_second"] == pytest.approx(4 * 64 / figures["seconds"])
    assert 0 < figures["lower_bound_seconds"] <= figures["seconds"]
    assert figures["peak_bytes"] > 16 * PARAMETERS and figures["host_peak_bytes"] == 0
    saved = partitioner.Plan.load(folder / "saved/a.json")
    assert saved.peak_bytes == figures["peak_bytes"] and "_scaled_dot_product_flash_attention.default" in saved.source
    assert f"{PARAMETERS:,} parameters" in (folder / "a.html").read_text()
    assert "tokens/s, modelled" in run("plan . --hardware rtx4090 --seq 64").stdout


def test_the_flags_change_the_bytes_of_a_parameter():
    def each(flags):
        return round((plan(f"--seq 2 {flags}")["peak_bytes"] - WORKSPACE_BYTES) / PARAMETERS)

    flags = (
        "--autocast none",
        "--autocast none --optimizer sgd",
        "--dtype bf16",
        "--autocast none --optimizer adamw8bit",
    )
    assert list(map(each, flags)) == [16, 12, 8, 10]
    assert each("--dtype bf16 --lora-rank 2") == 2


def test_adapters_go_only_on_the_named_layers():
    recipe = training.Recipe(lora_rank=2, lora_targets="q_proj, v_proj")
    model = training.build("config.json", 1, 8, recipe, DEFAULT).model
    assert sum(param.numel() for param in model.parameters() if param.requires_grad) == 2 * 2 * (2 * 2 * 256)


def test_accumulation_is_priced_without_recording_every_micro_batch():
    seconds = [plan(f"--accumulate {count}")["seconds"] for count in (2, 3, 1003)]
    assert seconds[2] - seconds[1] == pytest.approx(1000 * (seconds[1] - seconds[0]))


def test_budgets_and_lossy_options():
    tight = plan("--budget 54MiB")
    assert tight["peak_bytes"] - WORKSPACE_BYTES <= 13 << 20 < tight["host_peak_bytes"] and not tight["disk_peak_bytes"]
    spilled = plan("--budget 54MiB --host-budget 20MiB")
    assert spilled["host_peak_bytes"] <= 20 << 20 and spilled["disk_peak_bytes"] > 0
    assert list(plan("--budget 54MiB --host-budget 20MiB --allow state8,weights4")["lossy"]) == ["state8"]


def test_when_nothing_fits_each_remedy_does(folder):
    (folder / "config.json").write_text(json.dumps(LLAMA | {"attention_dropout": 0.1}))  # so attention stays whole
    refusal = plan("--batch 64 --seq 512 --budget 80MiB", status=1)
    least, batch = refusal["minimum_budget_bytes"], refusal["batch"]
    assert plan(f"--batch 64 --seq 512 --budget {least}")["peak_bytes"] <= least
    assert plan(f"--batch {batch} --seq 512 --budget 80MiB")["fits"]
    message = run(f"plan config.json --hardware rtx4090 --batch {2 * batch} --seq 512 --budget 80MiB", 1).stderr
    assert "--budget" in message and f"--batch {batch} fits" in message and "No --allow option" in message


@pytest.mark.slow
def test_without_the_disk_a_lossy_option_is_a_remedy():
    flags = "--budget 54MiB --no-disk --host-budget"
    refusal = plan(f"{flags} 20MiB", status=1)
    assert "state8" in refusal["allow"] and plan(f"{flags} 20MiB --allow state8")["fits"]
    assert plan(f"{flags} {refusal['minimum_host_budget_bytes']}")["fits"]


@pytest.mark.parametrize(("function", "tokens"), [("tokens", 64), ("images", 1), ("whole", 64)])
def test_a_function_of_the_users(function, tokens):
    figures = plan("--batch 3 --accumulate 2", f"mine.py:{function}")
    assert figures["tokens_per_second"] * figures["seconds"] == pytest.approx(6 * tokens)


def test_a_name_on_the_hub_fetches_only_its_config(folder, monkeypatch):
    asked = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args: asked.append(args) or folder / "config.json")
    assert plan(model="someone/model") == plan()
    assert asked == [("someone/model", "config.json")]


@pytest.mark.parametrize(
    ("name", "billions"),
    [("llama-3.2-3b", 3.21), ("llama-3.1-8b", 8.03), ("llama-3.1-70b", 70.55), ("qwen2.5-0.5b", 0.49),
     ("qwen2.5-1.5b", 1.54), ("qwen2.5-3b", 3.09), ("qwen2.5-7b", 7.62), ("qwen2.5-14b", 14.77),
     ("qwen3-30b-a3b", 30.53), ("qwen3-235b-a22b", 235.09)],
)  # fmt: skip
def test_the_built_in_shapes_have_their_published_sizes(name, billions):
    model = training.build(name, 1, 8, training.Recipe(), DEFAULT).model
    assert round(sum(param.numel() for param in model.parameters()) / 1e9, 2) == billions


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "bert", "architectures": ["BertForQuestionAnswering"], "num_hidden_layers": 1},
        {"model_type": "t5", "num_layers": 1, "decoder_start_token_id": 0},
        {"model_type": "vit", "num_hidden_layers": 1},
        {"model_type": "gpt2", "n_layer": 1},
    ],
    ids=lambda config: config["model_type"],
)
def test_other_kinds_of_model(folder, config):
    (folder / "config.json").write_text(json.dumps(config), "utf-16")
    assert plan("--hardware t4")["seconds"] > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": None}, "model_type is missing"),
        ({"model_type": "lama"}, "Did you mean 'llama'"),
        ({"hidden_size": "256"}, 'hidden_size is "256", and must be a whole number'),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers is 1000000"),
        ({"hidden_size": None, "hiden_size": 256}, "Did you mean 'hidden_size'"),
        ({"num_attention_heads": 3}, "heads"),
        ('{"model_type": "llama",\n}', "line 2"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "one JSON object"),
    ],
    ids=lambda item: str(item)[:24],
)
def test_a_bad_config_is_named_with_the_key_and_the_fix(folder, change, message):
    text = change if isinstance(change, str) else json.dumps({k: v for k, v in (LLAMA | change).items() if v})
    (folder / "config.json").write_text(text)
    with pytest.raises(ValueError, match=f"config.json.*{message}"):
        configs.find("config.json")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.json --hardware rtx409", "Did you mean 'rtx4090'"),
        ("config.json --hardware gone.toml", "cannot read gone.toml"),
        ("config.json --hardware t4 --dtype bf16", "no bfloat16"),
        ("config.json --optimizer adamx", "Did you mean"),
        ("config.json --allow state4", "Did you mean 'state8'"),
        ("config.json --budget 8G", "ambiguous"),
        ("config.json --out plan.png", ".html"),
        ("gone.json", "cannot read gone.json"),
        ("mine.py", "name the function"),
        ("mine.py:token", "Did you mean 'tokens'"),
        ("mine.py:nothing", "returned a NoneType"),
        ("mine.py:mismatched", "addmm"),
        ("config.json --lora-targets q_proj", "needs --lora-rank"),
        ("config.json --lora 4 --lora-targets q_prj", "Did you mean 'q_proj'"),
        ("mine.py:whole --lora-rank 4", "--lora-rank has nothing to change"),
    ],
)
def test_bad_input(line, message):
    result = run(f"plan {line}", 2)
    assert message in result.stderr and "Traceback" not in result.stderr and not result.stdout


@pytest.mark.slow
def test_tune_for_a_card_that_is_not_here(folder):
    line = "tune config.json --hardware rtx4090 --seq 64 --total-batch 4 --budget 1GiB"
    found = json.loads(run(f"{line} --json --out curve.svg").stdout)
    assert (found["micro_batch"], found["options"]) == (4, {"budget": "1GiB", "hardware": "rtx4090"})
    assert found["candidates"][0]["seconds"] == plan("--batch 4 --budget 1GiB")["seconds"]
    assert all(each["measured_seconds"] is None for each in found["candidates"])
    assert "seconds per step" in (folder / "curve.svg").read_text()


def test_tune_times_a_model_on_this_machine(monkeypatch):
    monkeypatch.setattr("partitioner.tuning.trials.TIMED_SECONDS", 0)
    found = json.loads(run("tune mine.py:images --hardware cpu --total-batch 2 --json").stdout)
    assert found["candidates"][0]["measured_seconds"] > 0


@pytest.mark.slow
def test_the_longest_sequence_fits_and_the_next_does_not():
    line = "plan mine.py:tokens --hardware rtx4090 --json --budget 256MiB --host-budget 64MiB"
    found = json.loads(run(f"{line} --longest").stdout)
    assert found["limited_by"] == "the budget for RAM" and not found["disk_peak_bytes"]
    assert found["host_peak_bytes"] <= 64 << 20 and found["longest"] * 32 * 4 > 8 << 20
    assert json.loads(run(f"{line} --no-disk --seq {found['longest']}").stdout)["seconds"] == found["seconds"]
    assert "without the disk" in run(f"{line} --no-disk --seq {int(found['longest'] * 1.1)}", 1).stderr


def test_a_table_of_positions_limits_the_longest_sequence(folder):
    config = {"model_type": "gpt2", "n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 64, "n_positions": 96}
    (folder / "config.json").write_text(json.dumps(config))
    text = run("plan config.json --hardware rtx4090 --longest").stdout
    assert "has 96 tokens, modelled. The limit is the model's positions." in text and "1 x 96 tokens" in text
    assert "longest" in run("plan config.json --hardware rtx4090,t4 --longest").stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [("config.json --seq 64", "none of --seq"), ("config.json --gpus 2", "one GPU"), ("mine.py:images", "--seq")],
)
def test_the_longest_sequence_needs_a_length_that_is_free(line, cause):
    assert cause in run(f"plan {line} --hardware rtx4090 --longest", 2).stderr


@pytest.mark.parametrize("power", [0.5, 1, 2])
@pytest.mark.parametrize("most", [0, 2, 77, 5000, 131072, 3_000_001])
def test_the_search_for_the_longest_ends_between_neighbours(most, power):
    tried = []

    def excess_at(length):
        tried.append(length)
        return Excess("RAM", ((length + 900) / (most + 900)) ** power) if length > most else None

    found = longest(excess_at)
    assert most / 1.032 <= found.length <= most and found.limit == "RAM"
    assert len(set(tried)) == len(tried) <= (7 if power == 1 else 16)
