"""Load a checkpoint into a model on `meta`, one tensor at a time. Its files are only ever read."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import tempfile
import threading
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from partitioner.driver.weights import hugging_face
from partitioner.driver.weights.filling import Filler, by_key
from partitioner.driver.weights.initialising import initialise
from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.trace.tensors.turning import become

Weights = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_INDEX = "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt")


def load(model: torch.nn.Module, filler: Filler, weights: Weights, dtype: torch.dtype | None) -> None:
    source = _resolve(weights)
    filler.read_from(lambda: _candidates(source))
    if hugging_face.is_one(model):
        with _as_folder(source) as folder:
            _load_hugging_face(model, filler, folder, dtype)
        if not isinstance(source, list):  # PEFT records this as an adapter's base
            vars(model)["name_or_path"] = vars(model)["config"].name_or_path = str(source)
        return
    if isinstance(source, str):
        source = Path(_module("huggingface_hub").snapshot_download(source, allow_patterns=["*.safetensors*"]))
    _load_files(model, filler, _files_in(source) if isinstance(source, Path) else source)


def _candidates(source: str | Path | list[Path]) -> list[Path]:
    """The files that a load may have read. By now those of a name on the Hub are in its cache."""
    if isinstance(source, str):
        config = _module("huggingface_hub").try_to_load_from_cache(source, "config.json")
        return _candidates(Path(config).parent) if isinstance(config, str) else []
    return source if isinstance(source, list) else [path for path in source.glob("[!.]*.safetensors") if path.is_file()]


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedError(f"weights= needs {name} here: pip install 'torch-partitioner[huggingface]'.") from error


def _resolve(weights: Any) -> str | Path | list[Path]:
    """A name on the Hub, a folder, or safetensors files."""
    given = [weights] if isinstance(weights, str | os.PathLike) else weights
    if (
        not isinstance(given, list | tuple)
        or not given
        or not all(isinstance(w, str | os.PathLike) and w for w in given)
    ):
        raise TypeError(f"weights must be a Hugging Face name, a folder or safetensors files, not {weights!r:.60}.")
    paths = [Path(item).expanduser() for item in given]
    named = isinstance(weights, str) and _HUB_NAME.fullmatch(weights) and not weights.endswith(_FILE_SUFFIXES)
    if named and not paths[0].exists():
        return str(weights)
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"weights: there is no file or folder {str(path)!r}.")
    if len(paths) == 1 and paths[0].is_dir():
        return paths[0]
    return [file for path in paths for file in (_indexed(path) if path.suffix == ".json" else [path])]


def _indexed(index: Path) -> list[Path]:
    try:
        return [index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"weights: {index} is not an index of safetensors files ({error!r}).") from error


def _files_in(folder: Path) -> list[Path]:
    indexes = sorted(folder.glob("*.safetensors.index.json"))
    files = _indexed(indexes[0]) if len(indexes) == 1 else sorted(folder.glob("[!.]*.safetensors"))
    if not files:
        raise FileNotFoundError(f"weights: {folder} has no safetensors files.")
    return files


def _open(files: list[Path]) -> dict[str, tuple[Path, Any]]:
    """Each key, with the file that has it and a reader of that."""
    safetensors, readers = _module("safetensors"), dict[str, tuple[Path, Any]]()
    for file in files:
        try:
            reader = safetensors.safe_open(file, framework="pt")
        except safetensors.SafetensorError as error:
            raise ValueError(f"weights: {file} is not a whole safetensors file ({error}).") from error
        for key in reader.keys():  # noqa: SIM118
            if readers.setdefault(key, (file, reader))[0] != file:
                raise ValueError(f"weights: {key} is in both {readers[key][0]} and {file}. Name the files to load.")
    return readers


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _load_files(model: torch.nn.Module, filler: Filler, files: list[Path]) -> None:
    readers, tensors = _open(files), by_key(model)
    saved = model.state_dict(keep_vars=True).keys()
    found = {id(tensors[key]): key for key in sorted(readers.keys() & tensors.keys())}  # one key serves tied weights
    missing = [key for key, tensor in tensors.items() if tensor.is_meta and key in saved and id(tensor) not in found]
    extra = [key for key in saved if key in readers and key.rpartition(".")[2] == "_extra_state"]
    if (unexpected := readers.keys() - tensors.keys() - set(extra)) or missing:
        problems = [f"lacks {_some(missing)}"] * bool(missing) + [f"has unknown {_some(unexpected)}"] * bool(unexpected)
        raise ValueError(
            f"weights: the checkpoint {', and '.join(problems)}. Its keys must be those of the model's state_dict. "
            "Place a model before PEFT or anything else wraps it."
        )
    for key in found.values():
        if (shape := readers[key][1].get_slice(key).get_shape()) != list(tensors[key].shape):
            raise ValueError(
                f"weights: {key} is {shape} in the checkpoint, and {list(tensors[key].shape)} in the model."
            )
    if unsaved := {key: tensor for key, tensor in tensors.items() if tensor.is_meta and id(tensor) not in found}:
        initialise(model, filler, unsaved)
    for key in found.values():
        values = readers[key][1].get_tensor(key)
        filler.put(tensors[key], filler.copy(tensors[key], values), f"{type(model).__name__}.{key}")
    for key in extra:
        model.get_submodule(key.rpartition(".")[0]).set_extra_state(readers[key][1].get_tensor(key))


@contextlib.contextmanager
def _as_folder(source: str | Path | list[Path]) -> Iterator[str]:
    if not isinstance(source, list):
        yield str(source)
        return
    with tempfile.TemporaryDirectory() as folder:
        links = {file: f"{i}.safetensors" for i, file in enumerate(source)}
        for file, link in links.items():
            Path(folder, link).symlink_to(file.absolute())
        index = {"metadata": {}, "weight_map": {key: links[file] for key, (file, _) in _open(source).items()}}
        Path(folder, _INDEX).write_text(json.dumps(index))
        yield folder


@contextlib.contextmanager
def _one_by_one() -> Iterator[None]:
    """Hugging Face's loader threads would convert every tensor at once."""
    name = "HF_DEACTIVATE_ASYNC_LOAD"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def _load_hugging_face(model: Any, filler: Filler, source: str, dtype: torch.dtype | None) -> None:
    """Only `from_pretrained` knows how each model's keys are renamed and merged, so it loads a twin for us."""
    thread = threading.get_ident()

    def to_disk(module: torch.nn.Module, name: str, param: torch.nn.Parameter | None) -> None:
        loaded = type(param) is torch.nn.Parameter and getattr(param, "_is_hf_initialized", False)
        if loaded and param is not None and param.is_cpu and threading.get_ident() == thread:
            with private.unrecorded():
                become(param, filler.copy(param, param))

    bare = Path(source).is_dir() and not Path(source, "config.json").exists()
    options = {"generation_config": model.generation_config} if bare and model.can_generate() else {}
    with _one_by_one(), register_module_parameter_registration_hook(to_disk), torch.device("cpu"):
        twin, report = type(model).from_pretrained(
            source, config=model.config, dtype=dtype or model.dtype, output_loading_info=True, **options
        )
    if getattr(twin, "is_quantized", False):
        raise UnsupportedError(
            "weights: this checkpoint is quantized, and Transformers keeps it as codes for kernels of its own. Load a "
            'checkpoint of the same model that is not quantized, and pass allow={"weights8"} or "weights4" to compile.'
        )
    theirs = by_key(twin)
    needed = {id(p) for part in (twin.base_model, twin.get_output_embeddings()) if part for p in part.parameters()}
    if missing := [key for key in report["missing_keys"] if id(theirs.get(key)) in needed and ".pooler." not in key]:
        raise ValueError(f"weights: the checkpoint lacks {_some(missing)}. Is it for a {type(model).__name__}?")
    for key in hugging_face.differences(model, twin):
        raise ValueError(
            f"weights: {key} is not as the checkpoint and the model's config describe it. Place the model first, and "
            "then change or wrap it."
        )
    hugging_face.take_values(model, twin, filler)
    if model.can_generate():
        model.generation_config = twin.generation_config
