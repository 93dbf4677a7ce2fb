"""A Hugging Face config, from a built-in shape, a file, a folder or the hub. No weights are read, and no code."""

from __future__ import annotations

import difflib
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

from partitioner import files

MAX_BYTES = 16 << 20
MAX_LAYERS = 1024
MAX_SIZE = 1 << 24
OWN_HEAD = "partitioner_own_head"  # on a config whose file says that its head is not tied
_SIZES = re.compile(
    r"(hidden|(moe_)?intermediate|vocab|patch)_size|(head|ffn)_dim|d_(model|ff|kv)|n_(embd|head)|.*_heads|(num_local|num|n_routed)_experts"
)
_DEPTHS = re.compile(r"depth|n_layer|(num_hidden|num|encoder|decoder|num_decoder)_layers")


def decoder_config(
    kind: str, layers: int, width: int, heads: int, groups: int, ffn: int, words: int, tied: bool
) -> Any:
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "intermediate_size": ffn,
        "vocab_size": words,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 32768,
    }


def _qwen3_experts(ffn: int) -> dict[str, Any]:
    routing = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
    return {"head_dim": 128, "moe_intermediate_size": ffn, **routing}


SHAPES = {
    "llama-3.2-3b": decoder_config("llama", 28, 3072, 24, 8, 8192, 128_256, True),
    "llama-3.1-8b": decoder_config("llama", 32, 4096, 32, 8, 14336, 128_256, False),
    "llama-3.1-70b": decoder_config("llama", 80, 8192, 64, 8, 28672, 128_256, False),
    "qwen2.5-0.5b": decoder_config("qwen2", 24, 896, 14, 2, 4864, 151_936, True),
    "qwen2.5-1.5b": decoder_config("qwen2", 28, 1536, 12, 2, 8960, 151_936, True),
    "qwen2.5-3b": decoder_config("qwen2", 36, 2048, 16, 2, 11008, 151_936, True),
    "qwen2.5-7b": decoder_config("qwen2", 28, 3584, 28, 4, 18944, 152_064, False),
    "qwen2.5-14b": decoder_config("qwen2", 48, 5120, 40, 8, 13824, 152_064, False),
    "qwen3-30b-a3b": decoder_config("qwen3_moe", 48, 2048, 32, 4, 6144, 151_936, False) | _qwen3_experts(768),
    "qwen3-235b-a22b": decoder_config("qwen3_moe", 94, 4096, 64, 4, 12288, 151_936, False) | _qwen3_experts(1536),
}


def find(model: str) -> Any:
    path = Path(os.path.expanduser(model))
    if model.lower() in SHAPES and not os.path.exists(path):
        return _config(SHAPES[model.lower()], model)
    if os.path.isdir(path):
        path /= "config.json"
    elif not (os.path.exists(path) or path.suffix == ".json" or model.startswith((".", "~", os.sep))):
        path = _download(model)
    return _config(_read(path), str(path))


def _download(name: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub's client raises those of several libraries
        cause = str(error).strip().partition("\n")[0][:200]
        raise ValueError(
            f"{name[:100]!r} is no file, folder or built-in shape, and Hugging Face gave no config for it ({cause}). "
            f"A gated model needs `hf auth login`. {files.choices(name.lower().rpartition('/')[2], SHAPES)}"
        ) from None


def _read(path: Path) -> dict[str, Any]:
    text = files.read_text(path, "a model's config", MAX_BYTES)
    try:
        table = json.loads(text)
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be a model's config.") from None
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 40) : error.pos + 20].strip()
        raise ValueError(
            f"{path}, line {error.lineno}: {error.msg}, near {near!r}. JSON takes double quotes, and no comments "
            "or trailing commas."
        ) from None
    except ValueError:
        raise ValueError(f"{path} has a number with thousands of digits. Correct it.") from None
    if not isinstance(table, dict):
        raise ValueError(f'{path} must hold one JSON object, such as {{"model_type": "llama", ...}}.')
    return table


def _config(table: dict[str, Any], where: str) -> Any:
    import transformers

    kind, known = table.get("model_type"), transformers.CONFIG_MAPPING
    if kind is None:
        fix = 'Add the kind of model, as in "model_type": "llama"'
        raise ValueError(f"{where}: model_type is missing. {fix}, or name the base model if this is an adapter.")
    if not isinstance(kind, str) or kind not in known:
        close = difflib.get_close_matches(str(kind).lower()[:60], known.keys(), n=1)
        raise ValueError(
            f"{where}: model_type {str(kind)[:60]!r} is unknown to transformers {transformers.__version__}. "
            f"{f'Did you mean {close[0]!r}? ' if close else ''}For a model with its own code, use file.py:function."
        )
    _check_sizes(table, where)
    try:
        config = known[kind].from_dict(dict(table))
    except Exception as error:  # whatever its validators raise
        raise ValueError(f"{where}: {' '.join(str(error).split())[:400]}. Correct that key, or delete it.") from None
    defaulted = [
        key for key in config.to_dict() if key not in table and (_SIZES.fullmatch(key) or _DEPTHS.fullmatch(key))
    ]
    for key in (key for key in table if not hasattr(known[kind], key) and key not in known[kind].attribute_map):
        for meant in difflib.get_close_matches(key.strip().lower(), defaulted, n=1, cutoff=0.9):
            if key.strip().lower() == meant or not (_SIZES.fullmatch(key) or _DEPTHS.fullmatch(key)):
                raise ValueError(f"{where}: the key {key!r} means nothing to a {kind} model. Did you mean {meant!r}?")
    if table.get("quantization_config"):
        warnings.warn(f"{where}: quantization_config is ignored. Try --allow weights4 with --lora-rank.", stacklevel=2)
    setattr(config, OWN_HEAD, table.get("tie_word_embeddings") is False)
    return config


def _check_sizes(table: dict[str, Any], where: str, prefix: str = "") -> None:
    for key, value in table.items():
        most = MAX_LAYERS if _DEPTHS.fullmatch(key) else MAX_SIZE if _SIZES.fullmatch(key) else 0
        if isinstance(value, dict) and not prefix:
            _check_sizes(value, where, f"{key}.")
        elif most and not (value is None or isinstance(value, list) or (type(value) is int and 0 <= value <= most)):
            raise ValueError(
                f"{where}: {prefix}{key} is {json.dumps(value)[:60]}, and must be a whole number up to {most:,}, "
                "without quotes or a decimal point."
            )
