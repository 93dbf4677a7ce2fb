"""The four models that the peers are compared on. Each gives its model, the layers to checkpoint, and a batch.

At scale 1 a step takes seconds on two CPU cores.
"""

import torch
import transformers as hf

from support import real_models

RATE = 1e-4


def _times(count, scale):
    return max(1, round(count * scale))


def _tokens(words, batch, length):
    tokens = torch.randint(words, (batch, length))
    return {"input_ids": tokens, "labels": tokens}


def gpt(scale):
    dropout = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
    shape = {"n_layer": _times(8, scale), "n_embd": _times(6, scale) * 64, "n_head": _times(6, scale)}
    model = hf.GPT2LMHeadModel(
        hf.GPT2Config(**shape, **dropout, vocab_size=8192, bos_token_id=0, eos_token_id=0, use_cache=False)
    )
    return model, list(model.transformer.h), _tokens(8192, _times(5, scale), 512)


def llama(scale):
    heads = _times(3, scale) * 2
    shape = {"hidden_size": heads * 64, "intermediate_size": heads * 176, "num_hidden_layers": _times(8, scale)}
    config = hf.LlamaConfig(
        **shape, num_attention_heads=heads, num_key_value_heads=heads // 2, vocab_size=8192, use_cache=False
    )
    model = hf.LlamaForCausalLM(config)
    return model, list(model.model.layers), _tokens(8192, _times(5, scale), 512)


def vit(scale):
    heads, batch = _times(6, scale), _times(16, scale)
    shape = {"hidden_size": heads * 64, "intermediate_size": heads * 256, "num_hidden_layers": _times(8, scale)}
    model = hf.ViTForImageClassification(hf.ViTConfig(**shape, num_attention_heads=heads, num_labels=1000))
    layers = [module for module in model.modules() if type(module).__name__ == "ViTLayer"]
    return model, layers, {"pixel_values": torch.randn(batch, 3, 224, 224), "labels": torch.randint(1000, (batch,))}


def unet(scale):
    model, batch = real_models.UNet([_times(8, scale) * 4 << depth for depth in range(4)]), _times(12, scale)
    return (
        model,
        [*model.down, *model.up],
        {"pixel_values": torch.randn(batch, 3, 128, 128), "labels": torch.zeros(batch)},
    )


def fine_tune(scale):
    """1.2B parameters, batch 4 x 2048, under autocast."""
    heads = _times(16, scale) * 2
    shape = {"hidden_size": heads * 64, "intermediate_size": heads * 256, "num_hidden_layers": _times(16, scale)}
    words = _times(32000, scale)
    config = hf.LlamaConfig(**shape, num_attention_heads=heads, vocab_size=words, use_cache=False)
    model = hf.LlamaForCausalLM(config)
    model.autocast = True
    return model, list(model.model.layers), _tokens(words, 4, _times(2048, scale))


def lora(scale):
    import peft

    model, layers, batch = fine_tune(scale)
    peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules="all-linear"), model.bfloat16())
    for param in (param for param in model.parameters() if param.requires_grad):
        param.data = param.data.float()
    return model, layers, batch


MODELS = {make.__name__: make for make in (gpt, llama, vit, unet)}
ALL = MODELS | {"fine_tune": fine_tune, "lora": lora}


def training_step(model, forward=None, **options):
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, lr=RATE, **options)

    def step(batch):
        with torch.autocast(batch["labels"].device.type, torch.bfloat16, enabled=hasattr(model, "autocast")):
            loss = (model if forward is None else forward)(**batch)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
