"""Models that start on `meta`: from initialisers and from checkpoints, and back to files."""

import copy
import hashlib
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import partitioner
from partitioner.driver.weights import constructing
from partitioner.runtime.disk import mapped
from partitioner.runtime.machine import staging
from partitioner.trace.tensors import contents
from partitioner.trace.tensors.tensor import Managed, version_of
from support import assert_same, on_cpu, plain_step, slow


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(64, 64), nn.BatchNorm1d(64)
        self.attention = nn.MultiheadAttention(64, 4)
        self.second, self.head = nn.Linear(64, 64), nn.Linear(64, 10)
        self.second.weight = self.first.weight
        self.conv = nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)

    def forward(self, x):
        x = self.norm(self.first(x))
        return self.head(self.second(self.attention(x, x, x)[0]).relu())


def on_meta(build):
    with torch.device("meta"):
        return build()


def llama(**options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaConfig(vocab_size=128, **sizes, **options)


def digests(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in folder.iterdir()}


def all_tensors(model):
    return on_cpu(dict([*model.named_parameters(), *model.named_buffers()]))


@pytest.mark.parametrize("device", ["cpu", "virtual"])
def test_own_initialisers_draw_what_the_constructor_would(device):
    def build():
        return nn.Sequential(nn.Embedding(50, 16, padding_idx=1), nn.Linear(16, 8), nn.BatchNorm1d(8), nn.LSTM(8, 8))

    torch.manual_seed(1)
    want = all_tensors(build()), torch.rand(1)
    torch.manual_seed(1)
    model = partitioner.place(on_meta(build), device)
    assert_same((all_tensors(model), torch.rand(1)), want)


def test_a_models_own_scheme_comes_after_its_layers_defaults_and_spares_what_has_values(target):
    class Scheme(nn.Sequential):
        def _init_weights(self, module):
            if isinstance(module, nn.Linear):
                nn.init.constant_(module.weight, 2.0)

    model = Scheme(nn.Linear(4, 4), nn.Linear(4, 4, device="meta"))
    before = model[0].weight.tolist()
    partitioner.place(model, target.name)
    assert model[1].weight.device == target.device
    assert (model[0].weight.tolist(), model[1].weight.tolist()) == (before, [[2.0] * 4] * 4)
    assert 0 < model[1].bias.abs().max() <= 0.5


class ByHand(nn.Module):
    """Its constructor does what nanoGPT's, DiT's and LoRA's do."""

    def __init__(self, width=32):
        super().__init__()
        self.embedding, self.head = nn.Embedding(100, width), nn.Linear(width, 100, bias=False)
        self.blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 64, batch_first=True), 2)
        self.position, self.low = nn.Parameter(torch.randn(8, width) * 0.02), nn.Linear(width, 4)
        self.norm, self.mask = nn.BatchNorm1d(width), torch.ones(200, 200).tril()
        self.register_buffer("rates", 1 / 100 ** torch.linspace(0, 1, width), persistent=False)
        self.embedding.weight = self.head.weight
        nn.init.trunc_normal_(self.head.weight, std=0.02)
        nn.init.orthogonal_(self.low.weight).data.mul_(self.position.std().item())
        self.low.bias.data.zero_()

    def forward(self, x):
        x = self.blocks(self.embedding(x) + self.position * self.rates, self.mask[:8, :8].log().to(x.device))
        return self.head(x).square().mean() + self.low(x).mean()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_constructor_gives_its_own_values(tiered, monkeypatch, dtype):
    monkeypatch.setattr(constructing, "ROOM_BYTES", 64 << 10)
    torch.manual_seed(1)
    eager, after = ByHand().to(dtype).eval(), torch.rand(1)
    torch.manual_seed(1)
    model = partitioner.place(ByHand, tiered.name, dtype=dtype).eval()
    assert_same((all_tensors(model), model.mask, torch.rand(1)), (all_tensors(eager), eager.mask, after))
    assert model.head.weight is model.embedding.weight and model.position.device == tiered.device
    assert all(isinstance(param, Managed) and version_of(param).value.weight for param in model.parameters())
    if dtype is None:
        x = torch.randint(100, (2, 8))
        tiered.compile(lambda: model(x.to(tiered.device)).backward())()
        eager(x).backward()
        assert_same(model.head.weight.grad, eager.head.weight.grad, exact=False)


def test_a_constructor_with_weights_or_that_fails(tmp_path):
    save_model(eager := nn.Linear(8, 8), tmp_path / "a.safetensors")
    assert_same(all_tensors(partitioner.place(lambda: nn.Linear(8, 8), "cpu", weights=tmp_path)), all_tensors(eager))
    with pytest.raises(TypeError, match=r"must return a torch\.nn\.Module, not a Tensor"):
        partitioner.place(lambda: torch.ones(2), "cpu")
    with pytest.raises(TypeError, match="in_features"):
        partitioner.place(nn.Linear, "cpu")


def narrow(layer):
    layer.weight.data.normal_(std=0.02)


class ThroughAHelper(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.apply(lambda module: module is self or narrow(module))


class OnlyLayers(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(copy.deepcopy(depth))))
        self.width, self.layers[0].weight.requires_grad = self.layers[0].weight.shape[0], False


class Helpers:
    narrow = staticmethod(narrow)


HELPERS = {"narrow": narrow}


class ThroughAClass(OnlyLayers):
    def __init__(self):
        super().__init__(1)
        Helpers.narrow(self.layers[0])


class ThroughADict(OnlyLayers):
    def __init__(self):
        super().__init__(1)
        HELPERS["narrow"](self.layers[0])


class ThroughADefault(OnlyLayers):
    def __init__(self, initialise=narrow):
        super().__init__(1)
        initialise(self.layers[0])


class WithArguments(OnlyLayers):
    def __init__(self):
        super().__init__(1)
        self.init_weights(0.02)

    def init_weights(self, std=1.0):
        self.layers[0].weight.data.normal_(std=std)


def edited_llama():
    model = transformers.LlamaForCausalLM(llama())
    nn.init.zeros_(model.lm_head.weight)
    return model


def changed(change):
    model = OnlyLayers(2)
    model.layers.extend([nn.Linear(4, 4), nn.Embedding(4, 4)])
    change(model.layers)
    return model


LOSSES = {
    "ByHand.mask is on meta": ByHand,
    "ThroughAHelper.__init__ uses `weight`": ThroughAHelper,
    **{f"{kind.__name__}.__init__ uses": kind for kind in (ThroughAClass, ThroughADict, ThroughADefault)},
    "may have given `init_weights` arguments": WithArguments,
    "lm_head.weight was changed": edited_llama,
    "Embedding was changed": lambda: nn.Embedding.from_pretrained(torch.ones(4, 4)),
    "layers.mask is on meta": lambda: changed(lambda layers: setattr(layers, "mask", torch.ones(4))),
    "layers.1 was changed": lambda: changed(lambda layers: nn.init.zeros_(layers[1].weight)),
    "layers.2 was changed": lambda: changed(lambda layers: setattr(layers[2], "bias", nn.Parameter(torch.zeros(4)))),
    "is tied to": lambda: changed(lambda layers: setattr(layers[3], "weight", layers[0].weight)),
}


@pytest.mark.parametrize("cause", LOSSES)
def test_a_model_on_meta_that_may_have_lost_values_is_refused(cause, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "item", lambda _: 1.0)  # which `meta` lacks
    model = on_meta(LOSSES[cause])
    with pytest.raises(partitioner.UnsupportedError, match=f"{cause}.*place.lambda"):
        partitioner.place(model, "cpu")
    assert all(param.is_meta for param in model.parameters())


def test_a_model_on_meta_that_has_lost_nothing_is_accepted():
    def build():
        return nn.Sequential(OnlyLayers(3), nn.Transformer(8, 2, 1, 1, 16, batch_first=True).encoder.norm, nn.GRU(4, 4))

    torch.manual_seed(1)
    want = all_tensors(OnlyLayers(3))
    torch.manual_seed(1)
    assert_same(all_tensors(partitioner.place(on_meta(build), "cpu")[0]), want)
    for layers in (lambda: nn.Transformer(8, 2, 2, 2, 16), lambda: copy.deepcopy(nn.Linear(4, 4))):
        assert all(param.isfinite().all() for param in partitioner.place(on_meta(layers), "cpu").parameters())


TEXT = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1,
}  # fmt: skip
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
T5 = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
BART = {"vocab_size": 64, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0}
BART |= {f"{part}_{name}": 4 for part in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")}
ARCHITECTURES = {
    "llama": ("CausalLM", DECODER | {"tie_word_embeddings": True}),
    "bert": ("MaskedLM", TEXT),
    "t5": ("Seq2SeqLM", T5),
    "gemma2": ("CausalLM", DECODER),
    "qwen3": ("CausalLM", DECODER),
    "phi3": ("CausalLM", TEXT),
    "gpt2": ("CausalLM", TEXT),
    "gpt_neox": ("CausalLM", TEXT),
    "opt": ("CausalLM", TEXT | {"ffn_dim": 32, "word_embed_proj_dim": 32}),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 2}),
    "gpt_oss": ("CausalLM", DECODER | {"num_local_experts": 4}),
    "mamba": ("CausalLM", TEXT),
    "modernbert": ("MaskedLM", TEXT),
    "deberta-v2": ("SequenceClassification", TEXT),
    "bart": ("Seq2SeqLM", BART),
    "whisper": ("SpeechSeq2Seq", BART),
    "vit": ("ImageClassification", TEXT | {"image_size": 32}),
    "resnet": ("ImageClassification", {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}),
}
QUICK = ("llama", "bert", "t5")
every_architecture = pytest.mark.parametrize("kind", [kind if kind in QUICK else slow(kind) for kind in ARCHITECTURES])


def auto_and_config(kind):
    task, sizes = ARCHITECTURES[kind]
    return getattr(transformers, f"AutoModelFor{task}"), transformers.AutoConfig.for_model(kind, **sizes)


def assert_same_model(model, wanted):
    def ties(each):
        first = {}
        return {key: first.setdefault(p, key) for key, p in each.named_parameters(remove_duplicate=False)}

    assert_same(all_tensors(model), all_tensors(wanted))
    assert (ties(model), model.all_tied_weights_keys) == (ties(wanted), wanted.all_tied_weights_keys)


@every_architecture
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformers_model_starts_as_from_config_does(kind, dtype):
    auto, config = auto_and_config(kind)
    empty = on_meta(lambda: auto.from_config(config, dtype=torch.float32))
    torch.manual_seed(1)
    wanted = auto.from_config(config, dtype=dtype)
    for given, cast in ((empty, dtype), (lambda: auto.from_config(config, dtype=dtype), None)):
        torch.manual_seed(1)
        assert_same_model(partitioner.place(given, "virtual", dtype=cast), wanted)
    model = partitioner.place(auto.from_config(config, dtype=torch.float32), "virtual", dtype=dtype)
    assert [buffer.dtype for buffer in model.buffers()] == [buffer.dtype for buffer in wanted.buffers()]


@every_architecture
@pytest.mark.parametrize(
    ("saved", "dtype", "shard"), [(torch.float32, torch.float16, "1GB"), (torch.bfloat16, torch.bfloat16, "9KB")]
)
def test_a_transformers_model_loads_as_from_pretrained_does(tmp_path, kind, saved, dtype, shard):
    auto, config = auto_and_config(kind)
    auto.from_config(config, dtype=saved).save_pretrained(tmp_path, max_shard_size=shard)
    empty = on_meta(lambda: auto.from_config(transformers.AutoConfig.from_pretrained(tmp_path)))
    model = partitioner.place(empty, "virtual", dtype=dtype, weights=tmp_path)
    assert_same_model(model, auto.from_pretrained(tmp_path, dtype=dtype))


@pytest.mark.parametrize("kind", ["head of its own", "pickled", "quantized"])
def test_other_kinds_of_checkpoint(tmp_path, kind):
    auto, config = auto_and_config("llama" if kind == "quantized" else "t5")
    auto.from_config(config).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    state = {key: value.clone() for key, value in load_file(file).items()}
    if kind == "head of its own":  # as Flan-T5 has
        save_file(state | {"lm_head.weight": torch.randn(64, 16)}, file, {"format": "pt"})
    elif kind == "pickled":
        torch.save(state, tmp_path / "pytorch_model.bin")
        file.unlink()
    else:
        codes = {key: value.to(torch.float8_e4m3fn) for key, value in state.items() if "_proj" in key}
        scales = {f"{key}_scale_inv": torch.full((1, 1), 3.0) for key in codes}
        save_file(state | codes | scales, file, {"format": "pt"})
        config.quantization_config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
        config.save_pretrained(tmp_path)
    empty = on_meta(lambda: auto.from_config(transformers.AutoConfig.from_pretrained(tmp_path)))
    assert_same_model(model := partitioner.place(empty, "virtual", weights=tmp_path), auto.from_pretrained(tmp_path))
    model.save_pretrained(tmp_path / "again")
    assert_same(all_tensors(auto.from_pretrained(tmp_path / "again")), all_tensors(model))


def test_a_part_that_was_replaced_on_meta_is_initialised():
    def build():
        model = transformers.LlamaForSequenceClassification(llama())
        model.score = nn.Linear(32, 7)
        return nn.ModuleDict({"model": model, "extra": nn.Linear(4, 4)})

    model = partitioner.place(on_meta(build), "cpu")
    assert 0 < model.model.score.weight.abs().max() < 0.2 < model.extra.weight.abs().max() <= 0.5
    assert model.model.model.layers[1].mlp.up_proj.weight.std().item() == pytest.approx(0.02, rel=0.1)


def test_a_tensor_that_no_initialiser_sets_is_refused_and_the_model_stays_on_meta():
    model = on_meta(lambda: nn.ParameterDict({"position": nn.Parameter(torch.randn(4))}))
    with pytest.raises(partitioner.UnsupportedError, match=r"position has no values.*reset_parameters"):
        partitioner.place(model, "cpu")
    assert model["position"].is_meta
    assert isinstance(model["position"], nn.Parameter)


@pytest.mark.parametrize("form", ["file", "folder", "files", "index"])
def test_safetensors_load_train_and_are_never_written(tiered, tmp_path, monkeypatch, form):
    monkeypatch.setattr("partitioner.driver.weights.filling.PART_BYTES", 5000)
    eager = Net()
    state = {key: value.contiguous() for key, value in eager.state_dict().items() if key != "second.weight"}
    files = {key: f"{i % (1 if form == 'file' else 2)}.safetensors" for i, key in enumerate(state)}
    for name in set(files.values()):
        save_file({key: state[key] for key in state if files[key] == name}, tmp_path / name)
    if form == "index":
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}), "utf-8-sig")
    weights = {"file": str(tmp_path / "0.safetensors"), "folder": tmp_path, "files": list(tmp_path.iterdir())}
    before = digests(tmp_path)

    model = on_meta(Net)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    partitioner.place(model, tiered.name, weights=weights.get(form, tmp_path / "model.safetensors.index.json"))
    assert_same(all_tensors(model), all_tensors(eager))
    assert model.second.weight is model.first.weight
    assert model.conv.weight.stride() == eager.conv.weight.stride()
    step = tiered.compile(plain_step(model, optimizer), tiered.fixed_bytes() + 300_000)
    x, y = tiered.batch(8)
    step(x, y)
    plain_step(eager, torch.optim.SGD(eager.parameters(), 0.1))(x.cpu(), y.cpu())
    assert_same(all_tensors(model), all_tensors(eager), exact=False)
    assert digests(tmp_path) == before


def test_weights_are_cast_and_outlive_their_file(tmp_path):
    eager = nn.Linear(8, 8)
    save_model(eager, tmp_path / "a.safetensors")
    model = partitioner.place(nn.Linear(8, 8, device="meta"), "cpu", dtype=torch.bfloat16, weights=tmp_path)
    (tmp_path / "a.safetensors").write_bytes(b"")
    assert_same(all_tensors(model), all_tensors(eager.bfloat16()))


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        ({"weight": torch.ones(8, 8)}, ValueError, "lacks bias"),
        ({"weight": torch.ones(8, 8), "bias": torch.ones(8), "x": torch.ones(1)}, ValueError, "has unknown x"),
        ({"weight": torch.ones(8, 9), "bias": torch.ones(8)}, ValueError, r"weight is \[8, 9\] in the checkpoint"),
        (b"version https://git-lfs", ValueError, "not a whole safetensors file"),
        (None, FileNotFoundError, "no file or folder"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, state, error, message):
    path, model = tmp_path / "a.safetensors", nn.Linear(8, 8, device="meta")
    if state is not None:
        path.write_bytes(state) if isinstance(state, bytes) else save_file(state, path)
    with pytest.raises(error, match=message):
        partitioner.place(model, "cpu", weights=path)
    assert model.weight.is_meta


def test_weights_need_a_model_on_meta_and_compile_needs_values(tmp_path):
    with pytest.raises(ValueError, match="has values already"):
        partitioner.place(nn.Linear(2, 2), "cpu", weights=tmp_path)
    with pytest.raises(TypeError, match="Hugging Face name"):
        partitioner.place(nn.Linear(2, 2, device="meta"), "cpu", weights={"weight": torch.ones(2, 2)})
    with pytest.raises(partitioner.UnsupportedError, match=r"partitioner\.place"):
        partitioner.compile(nn.Linear(2, 2, device="meta"), device="cpu")


def test_disabled_it_gives_a_plain_model(tmp_path, monkeypatch):
    monkeypatch.setenv("PARTITIONER_DISABLE", "1")
    eager = nn.Linear(8, 8)
    save_model(eager, tmp_path / "a.safetensors")
    model = partitioner.place(nn.Linear(8, 8, device="meta"), "cpu", weights=tmp_path)
    assert type(model.weight) is nn.Parameter
    assert torch.equal(model.weight, eager.weight)


MIXTRAL = transformers.MixtralConfig(  # its experts are saved one by one, and merged on loading
    vocab_size=128, hidden_size=32, intermediate_size=16, num_hidden_layers=1, num_attention_heads=4,
    num_key_value_heads=2, num_local_experts=3,
)  # fmt: skip


@pytest.mark.parametrize("config", [llama(tie_word_embeddings=True), MIXTRAL], ids=["llama", "mixtral"])
@pytest.mark.parametrize("form", ["folder", "files"])
def test_hugging_face_folders_load_and_save_as_from_pretrained_does(tmp_path, monkeypatch, config, form):
    monkeypatch.setattr(mapped, "MIN_BYTES", 1024)
    for module in (staging, contents):
        monkeypatch.setattr(module, "PART_BYTES", 5000)
    auto = transformers.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(tmp_path / "in", max_shard_size="30KB")
    want = all_tensors(auto.from_pretrained(tmp_path / "in", dtype=torch.bfloat16))
    weights = tmp_path / "in" if form == "folder" else sorted(tmp_path.glob("in/*.safetensors"))
    model = partitioner.place(on_meta(lambda: auto.from_config(config)), "cpu", dtype=torch.bfloat16, weights=weights)
    assert_same(all_tensors(model), want)
    assert mapped.is_a_file(model.state_dict()["lm_head.weight"].untyped_storage())  # it takes no RAM
    model.save_pretrained(tmp_path / "out")
    assert_same(all_tensors(auto.from_pretrained(tmp_path / "out")), want)


def test_an_edit_to_a_state_dict_in_a_file_reaches_the_model_and_the_reverse(monkeypatch):
    monkeypatch.setattr(mapped, "MIN_BYTES", 1024)
    model = partitioner.place(nn.Linear(64, 64, device="meta"), "cpu")
    weight = model.state_dict()["weight"]
    weight.fill_(2)
    assert model.weight.sum().item() == 2 * 64 * 64
    model.weight.data.add_(1)
    assert weight.unique().tolist() == [3]


def test_another_models_checkpoint_is_refused_and_a_new_head_is_initialised(tmp_path):
    transformers.LlamaModel(llama()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight"):
        partitioner.place(on_meta(lambda: transformers.LlamaForCausalLM(llama())), "cpu", weights=tmp_path)
    model = partitioner.place(
        on_meta(lambda: transformers.LlamaForSequenceClassification(llama())), "cpu", weights=tmp_path
    )
    assert 0 < model.score.weight.abs().max() < 0.2


@pytest.mark.slow
def test_a_name_on_the_hub_then_lora(tmp_path):
    name, auto = "distilbert/distilgpt2", transformers.AutoModelForCausalLM
    tokens = torch.arange(100, 164).view(2, 32)

    def run(model, wrap, folder):
        torch.manual_seed(0)
        model = peft.get_peft_model(model.eval(), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)

        @wrap
        def step():
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        losses = [step(), step()]
        model.save_pretrained(folder)
        base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
        return base, (losses, load_file(folder / "adapter_model.safetensors"))

    model = partitioner.place(
        on_meta(lambda: auto.from_config(transformers.AutoConfig.from_pretrained(name))), "cpu", weights=name
    )
    base, got = run(model, partitioner.compile(budget="64MiB"), tmp_path / "ours")
    assert base == name
    assert_same(got, run(auto.from_pretrained(name), lambda step: step, tmp_path / "eager")[1], exact=False)
