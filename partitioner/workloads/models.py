"""Build a model on `meta`, with a way to make a batch for it."""

from __future__ import annotations

import inspect
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from partitioner import files
from partitioner.runtime import private
from partitioner.workloads import configs

DEFAULT_SEQ = 2048
Batch = tuple[tuple[Any, ...], dict[str, Any]]  # a model's arguments
# For a config that names no architecture with a loss, the first of these that takes it.
_HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")
_RETURNS = "It must return a model, a (model, inputs) pair, or a (step, arguments) pair."


@dataclass(frozen=True)
class Subject:
    """What the command was asked to plan, and a way to make a batch of any size for it."""

    target: Any  # a model, or the user's own step
    batch: Callable[[int], Batch]
    tokens: int  # in one sample; 1 for a model that takes none


def find(name: str, batch: int, seq: int | None, dtype: torch.dtype | None) -> Subject:
    path, _, function = name.rpartition(":")
    if name.endswith(".py"):
        raise ValueError(f"name the function too, as in {name}:build. {_RETURNS}")
    if path.endswith(".py"):
        return _from_function(Path(path).expanduser(), function, batch, seq)
    return from_config(configs.find(name), name, seq, dtype)


def from_config(config: Any, name: str, seq: int | None, dtype: torch.dtype | None) -> Subject:
    import transformers

    named = (getattr(transformers, str(each), None) for each in config.architectures or ())
    tables = (getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in _HEADS)
    kinds: list[Any] = [
        kind for kind in named if getattr(kind, "config_class", None) is type(config) and _has_loss(kind)
    ]
    kinds += [table[type(config)] for table in tables if not kinds and type(config) in table][:1]
    if not kinds:
        raise ValueError(f"{name}: no head with a loss is known for {config.model_type}. Use file.py:function.")
    config.use_cache = False
    try:
        with torch.device("meta"):
            model = private.model_from_config(kinds[0], config, dtype or torch.float32)
    except Exception as error:
        raise ValueError(
            f"{name}: {kinds[0].__name__} cannot be built from this config: {type(error).__name__}: {error}. "
            "Check its sizes against each other."
        ) from None
    return _of_hugging_face(model.train(), name, seq)


def _has_loss(kind: Any) -> bool:
    return not {"labels", "start_positions"}.isdisjoint(inspect.signature(kind.forward).parameters)


def _of_hugging_face(model: Any, name: str, seq: int | None) -> Subject:
    config, kind = model.config.get_text_config(), type(model).__name__
    longest = getattr(config, "max_position_embeddings", 0) or getattr(config, "max_target_positions", 0) or 0
    seq = seq or min(DEFAULT_SEQ, longest or DEFAULT_SEQ, 512 if longest == 514 else DEFAULT_SEQ)
    main, shape = model.main_input_name, tuple[int, ...]((seq,))
    if main == "pixel_values":
        size = getattr(config, "image_size", 224)
        shape, seq = (config.num_channels, *((size, size) if isinstance(size, int) else size)), 1
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        shape = config.num_mel_bins, 2 * config.max_source_positions
    elif main != "input_ids":
        raise ValueError(f"{name}: we cannot make {main} for a {kind}. Use file.py:function, which returns inputs.")
    rotary = any(getattr(config, key, None) for key in ("rope_parameters", "rope_theta", "rotary_dim"))
    if 0 < longest < seq and not rotary:
        raise ValueError(f"--seq {seq} is more than the {longest} positions that {name} has.")
    per_sample = kind.endswith(("SequenceClassification", "ImageClassification", "QuestionAnswering"))
    labels = ("start_positions", "end_positions") if kind.endswith("QuestionAnswering") else ("labels",)

    def batch(size: int) -> Batch:
        inputs = {label: torch.ones((size,) if per_sample else (size, seq), dtype=torch.long) for label in labels}
        return (), {main: torch.ones(size, *shape, dtype=torch.long if main == "input_ids" else model.dtype), **inputs}

    return Subject(model, batch, seq)


def _from_function(path: Path, name: str, batch: int, seq: int | None) -> Subject:
    if not path.is_file():
        raise ValueError(f"cannot read {path}: there is no such file.")
    sys.path.insert(0, str(path.resolve().parent))  # as for a script
    defined = runpy.run_path(str(path), run_name=path.stem)
    if not callable(function := defined.get(name)):
        own = [key for key, item in defined.items() if getattr(item, "__module__", None) == path.stem]
        raise ValueError(f"{path} has no function {name[:60]!r}. {files.choices(name, own) if own else _RETURNS}")
    takes = inspect.signature(function).parameters
    for needed in takes.values():
        variadic = needed.kind in (needed.VAR_POSITIONAL, needed.VAR_KEYWORD)
        if needed.default is needed.empty and not variadic and needed.name not in ("batch", "seq"):
            raise ValueError(
                f"{path}:{name} needs {needed.name!r}, and is given only batch and seq. Give it a default."
            )
    if seq is None and "seq" in takes:
        seq = DEFAULT_SEQ if takes["seq"].default is takes["seq"].empty else takes["seq"].default

    def build(size: int) -> Any:
        with torch.device("meta"):
            return function(**{key: value for key, value in (("batch", size), ("seq", seq)) if key in takes})

    built = build(batch)
    if isinstance(built, torch.nn.Module):
        if hasattr(built, "main_input_name"):
            return _of_hugging_face(built.train(), f"{path}:{name}", seq)
        length = seq or DEFAULT_SEQ
        return Subject(built, lambda size: ((torch.ones(size, length, dtype=torch.long),), {}), length)
    if not (isinstance(built, tuple) and len(built) == 2 and callable(built[0])):
        raise ValueError(f"{path}:{name} returned a {type(built).__name__}. {_RETURNS}")
    given = private.tree_tensors(built[1])
    if "batch" not in takes and not all(tensor.dim() for tensor in given):
        raise ValueError(f"{path}:{name} returns a scalar input, so it must take `batch` and size the inputs itself.")

    def inputs(size: int) -> Batch:
        made = build(size)[1] if "batch" in takes and size != batch else built[1]
        made = private.tree_map_tensors(lambda t: _with_values(t, None if "batch" in takes else size), made)
        return ((), dict(made)) if isinstance(made, Mapping) else (made if isinstance(made, tuple) else (made,), {})

    ids = bool(given) and not given[0].is_floating_point() and given[0].dim() == 2
    return Subject(built[0], inputs, given[0].shape[1] if ids else seq if "seq" in takes and seq else 1)


def _with_values(tensor: torch.Tensor, rows: int | None) -> torch.Tensor:
    shape = tensor.shape if rows is None else (rows, *tensor.shape[1:])
    if not tensor.is_meta and shape == tensor.shape:
        return tensor
    return (
        torch.randn(shape, dtype=tensor.dtype) if tensor.is_floating_point() else torch.zeros(shape, dtype=tensor.dtype)
    )
