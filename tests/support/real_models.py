"""Well-known architectures with a batch for each: tiny for the tests, pretrained for the benchmark."""

import importlib.resources

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F

BATCH = 4
TEXT = importlib.resources.files("partitioner.demo").joinpath("shakespeare.txt").read_text()
SMALL = {"hidden_size": 64, "num_hidden_layers": 6, "num_attention_heads": 2, "intermediate_size": 128}


def tokens_of(name, pretrained):
    if not pretrained:
        return torch.tensor(list(TEXT.encode())) % 128
    return torch.tensor(hf.AutoTokenizer.from_pretrained(name)(TEXT[:60_000], verbose=False)["input_ids"])


def windows(tokens, length):
    return tokens[torch.randint(len(tokens) - length, (BATCH, 1)) + torch.arange(length)]


def build(kind, name, pretrained, tiny, **options):
    if pretrained:
        return kind.from_pretrained(name, dtype=torch.float32, **options)
    return kind(kind.config_class(**tiny, **options))


def gpt2(pretrained):
    name, length = "openai-community/gpt2", 256 if pretrained else 48
    tokens = tokens_of(name, pretrained)
    tiny = {**SMALL, "vocab_size": 128, "n_positions": 128, "bos_token_id": 0, "eos_token_id": 0}
    return build(hf.GPT2LMHeadModel, name, pretrained, tiny), lambda: dict.fromkeys(
        ["input_ids", "labels"], windows(tokens, length)
    )


def bert(pretrained):
    name, longest = "google-bert/bert-base-uncased", 128 if pretrained else 48
    tokens = tokens_of(name, pretrained)

    def batch():
        lengths = torch.randint(longest // 3, longest + 1, (BATCH, 1))
        mask = (torch.arange(lengths.max()) < lengths).long()
        return {"input_ids": windows(tokens, mask.shape[1]) * mask, "attention_mask": mask, "labels": lengths[:, 0] % 2}

    return build(hf.BertForSequenceClassification, name, pretrained, {**SMALL, "vocab_size": 128}), batch


def t5(pretrained):
    name, length = "google-t5/t5-small", 128 if pretrained else 32
    tokens = tokens_of(name, pretrained)
    tiny = {
        "vocab_size": 128,
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 128,
        "num_layers": 3,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    }

    def batch():
        text = windows(tokens, length + length // 2)
        return {"input_ids": text[:, :length].clone(), "labels": text[:, length:].clone()}

    return build(hf.T5ForConditionalGeneration, name, pretrained, tiny), batch


def llama_with_lora(pretrained):
    name, length = "HuggingFaceTB/SmolLM2-135M-Instruct", 256 if pretrained else 48
    tokens = tokens_of(name, pretrained)
    base = build(
        hf.LlamaForCausalLM, name, pretrained, {**SMALL, "vocab_size": 128, "num_key_value_heads": 1}, use_cache=False
    )
    model = get_peft_model(base, LoraConfig(r=8, lora_dropout=0.05, target_modules=["q_proj", "v_proj"]))
    return model, lambda: dict.fromkeys(["input_ids", "labels"], windows(tokens, length))


def images(size):
    return lambda: {"pixel_values": torch.randn(BATCH, 3, size, size), "labels": torch.randint(2, (BATCH,))}


def vit(pretrained):
    tiny = {**SMALL, "image_size": 32, "patch_size": 4}
    return build(hf.ViTForImageClassification, "google/vit-base-patch16-224", pretrained, tiny), images(
        224 if pretrained else 32
    )


def resnet(pretrained):
    tiny = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [4, 4]}
    return build(hf.ResNetForImageClassification, "microsoft/resnet-50", pretrained, tiny), images(
        224 if pretrained else 64
    )


def whisper(pretrained):
    tiny = {
        "vocab_size": 128,
        "d_model": 64,
        "max_source_positions": 50,
        "num_mel_bins": 8,
        "decoder_start_token_id": 1,
    }
    tiny |= {
        f"{side}_{k}": v
        for side in ("encoder", "decoder")
        for k, v in (("layers", 3), ("attention_heads", 2), ("ffn_dim", 128))
    }
    tiny |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    model = build(hf.WhisperForConditionalGeneration, "openai/whisper-tiny", pretrained, tiny)
    tokens, config = tokens_of("openai/whisper-tiny", pretrained), model.config
    shape = BATCH, config.num_mel_bins, 2 * config.max_source_positions
    return model, lambda: {"input_features": torch.randn(shape), "labels": windows(tokens, 32)}


class UNet(nn.Module):
    def __init__(self, widths):
        super().__init__()

        def double(a, b):
            return nn.Sequential(
                *(m for c in (a, b) for m in (nn.Conv2d(c, b, 3, padding=1), nn.GroupNorm(4, b), nn.SiLU()))
            )

        self.down = nn.ModuleList(map(double, [3, *widths], widths))
        self.up = nn.ModuleList(double(a + b, b) for a, b in zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, pixel_values, labels):
        x, skips = pixel_values, []
        for block in self.down:
            x = block(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], dim=1))
        return {"loss": F.mse_loss(self.head(x), pixel_values.relu())}


def unet(large):
    return UNet([32, 64, 128, 256] if large else [8, 16, 32, 64]), images(128 if large else 16)


class CharacterLSTM(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding, self.lstm, self.head = (
            nn.Embedding(128, width),
            nn.LSTM(width, width, 3, dropout=0.1),
            nn.Linear(width, 128),
        )

    def forward(self, text):
        logits = self.head(self.lstm(self.embedding(text[:, :-1].t()))[0])
        return {"loss": F.cross_entropy(logits.flatten(0, 1), text[:, 1:].t().flatten())}


def lstm(large):
    tokens = tokens_of("", pretrained=False)
    return CharacterLSTM(1024 if large else 64), lambda: {"text": windows(tokens, 64 if large else 8)}


MODELS = {f.__name__: f for f in (gpt2, bert, t5, llama_with_lora, vit, resnet, whisper, unet, lstm)}


def training(name, pretrained):
    """A model, its step, and a function that makes batches."""
    torch.manual_seed(0)
    model, make_batch = MODELS[name](pretrained)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5 if pretrained else 3e-4)

    def step(batch):
        loss = model(**batch)["loss"]
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return model, step, make_batch


def trainer(model, make_batch, folder, steps, **arguments):
    torch.manual_seed(1)
    batches = [make_batch() for _ in range(steps)]
    rows = [{key: value[i] for key, value in batch.items()} for batch in batches for i in range(BATCH)]
    defaults = {"max_steps": steps, "per_device_train_batch_size": BATCH, "logging_steps": 1, "save_strategy": "no"}
    settings = hf.TrainingArguments(folder, use_cpu=True, report_to="none", disable_tqdm=True, **defaults | arguments)
    result = hf.Trainer(model, settings, train_dataset=rows, eval_dataset=rows[:BATCH])
    result.remove_callback(hf.PrinterCallback)
    return result


def logged(trainer, key="loss"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]
