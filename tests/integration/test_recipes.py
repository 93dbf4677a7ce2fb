"""The recipes of the docs, at a small size: alone, and then under a budget."""

import re
import runpy

import pytest
import tokenizers
import torch
import transformers as hf
from accelerate.state import AcceleratorState

import partitioner
from support import TESTS

RECIPES = TESTS.parent / "docs" / "recipes"
BUDGETS = {"full_fine_tuning": 1.5, "qlora": 17, "accelerate_loop": 1.5, "preferences": 7, "diffusion": 2}  # in MiB


@pytest.fixture(scope="module")
def text_and_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    (folder / "book.txt").write_text((TESTS.parent / "partitioner" / "demo" / "shakespeare.txt").read_text()[:6000])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train(
        [str(folder / "book.txt")], tokenizers.trainers.WordLevelTrainer(vocab_size=256, special_tokens=["<end>"])
    )
    hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>").save_pretrained(folder)
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 2}
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, **shape)).save_pretrained(folder)
    return [str(folder / "book.txt"), "--model", str(folder), "--length", "32"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.py")), ids=lambda path: path.stem)
def test_a_recipe_trains_alike_under_a_budget(path, text_and_model, tmp_path, monkeypatch, capsys):
    own = ["--size", "16", "--width", "32"] if path.stem == "diffusion" else text_and_model
    monkeypatch.setattr("sys.argv", [str(path), "--steps", "3", *own])
    monkeypatch.chdir(tmp_path)

    def losses():
        AcceleratorState._reset_state(True)
        runpy.run_path(str(path), run_name="__main__")
        return [float(loss) for loss in re.findall(r"(?<![_a-z])loss'?:? '?([\d.]+)", capsys.readouterr().out)]

    want, on_gpu = losses(), torch.cuda.is_available()
    budget = int(BUDGETS[path.stem] * 2**20) + (256 << 20) * on_gpu
    with partitioner.install(budget=budget, device="cuda" if on_gpu else "virtual") as installed:
        assert len(want) >= 3 and losses() == pytest.approx(want, rel=1e-3)
    assert 0 < installed.stats.peak_bytes <= budget and (on_gpu or installed.stats.bytes_to_device)
    assert "import partitioner" not in path.read_text()
