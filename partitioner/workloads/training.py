"""The ordinary training step around a model, as the command's flags describe it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from partitioner import files, optim
from partitioner.passes.cost.hardware import Hardware
from partitioner.runtime import private
from partitioner.workloads import models
from partitioner.workloads.code import StepCode

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_ALIASES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16", "off": "none"}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
    "adafactor": torch.optim.Adafactor,
    "adamw8bit": optim.AdamW8bit,
    "adamw-master": functools.partial(optim.AdamW, master_weights=True),
}
DEFAULT_CLIP = 1.0


@dataclass(frozen=True)
class Recipe:
    """None is a flag that was not given."""

    dtype: str | None = None
    autocast: str | None = None
    optimizer: str | None = None
    clip: float | None = None
    lora_rank: int | None = None
    tf32: bool | None = None
    images: int | None = None
    lora_targets: str | None = None


@dataclass(frozen=True)
class Workload:
    """A whole training step and its batches."""

    step: Callable[..., Any]  # one micro-batch, and the update
    make_args: Callable[[int], tuple[Any, ...]]
    tokens: int  # in one sample
    description: str
    model: torch.nn.Module | None  # None for the user's own step
    code: StepCode | None = None  # likewise

    @property
    def unit(self) -> str:
        return "tokens" if self.tokens > 1 else "samples"


def _choice(flag: str, given: str, known: list[str]) -> str:
    name = given.strip().lower().removeprefix("torch.")
    if (name := _ALIASES.get(name, name)) not in known:
        raise ValueError(f"--{flag} {given[:60]!r} is unknown. {files.choices(name, known)}")
    return name


def _precisions(recipe: Recipe, hardware: Hardware) -> tuple[str | None, str]:
    """Of the weights, if the flags name it, and of autocast."""
    dtype = recipe.dtype and _choice("dtype", recipe.dtype, [*DTYPES])
    usual = (
        "none"
        if hardware.kind == "cpu" or dtype in ("bf16", "fp16")
        else "bf16"
        if hardware.capability >= 8
        else "fp16"
    )
    return dtype, _choice("autocast", recipe.autocast or usual, ["bf16", "fp16", "none"])


def lack(recipe: Recipe, hardware: Hardware) -> str:
    """What the card lacks for the recipe, if anything."""
    old = "bf16" in _precisions(recipe, hardware) and hardware.kind == "gpu" and hardware.capability < 8
    return f"{hardware.name} has no bfloat16 arithmetic. Use fp16." if old else ""


def build(name: str, batch: int, seq: int | None, recipe: Recipe, hardware: Hardware) -> Workload:
    dtype, autocast = _precisions(recipe, hardware)
    optimizer = _choice("optimizer", recipe.optimizer or "adamw", [*OPTIMIZERS])
    if lacking := lack(recipe, hardware):
        raise ValueError(lacking)
    subject = models.find(name, batch, seq, DTYPES[dtype] if dtype else None, recipe.images)
    if not isinstance(subject.target, torch.nn.Module):
        for flag in (flag for flag, value in vars(recipe).items() if value is not None):
            raise ValueError(f"{name} returns a whole step, so --{flag.replace('_', '-')} has nothing to change.")
        return Workload(_calling(subject.target), subject.batch, subject.tokens, name, None)
    model = subject.target
    if dtype and any(p.is_floating_point() and p.dtype != DTYPES[dtype] for p in model.parameters()):
        model.to(DTYPES[dtype])
    targets = _lora_targets(model, recipe)
    if recipe.lora_rank:
        model = _with_lora(model, recipe.lora_rank, targets)
    trained = [param for param in model.parameters() if param.requires_grad]
    if not trained:
        raise ValueError(f"{name} has no parameter to train.")
    clip = DEFAULT_CLIP if recipe.clip is None else recipe.clip
    step = step_of(model, OPTIMIZERS[optimizer](trained), DTYPES.get(autocast), clip)
    step = _in_tf32(step) if recipe.tf32 else step
    total, training = (sum(param.numel() for param in params) for params in (model.parameters(), trained))
    words = [
        f"{name}: {total:,} parameters" + f" ({training:,} trained)" * (training != total),
        f"{next((n for n, d in DTYPES.items() if d == next(model.parameters()).dtype), 'other')} weights",
        "no autocast" if autocast == "none" else f"{autocast} autocast",
        optimizer,
        "clipping" if clip else "no clipping",
        "TF32" if recipe.tf32 else "",
        subject.remark,
    ]
    narrow = DTYPES.get(autocast)
    code = StepCode(
        "cuda" if hardware.kind == "gpu" else "cpu",
        str(next(model.parameters()).dtype),
        str(narrow) if narrow else None,
        _needs_scaling(trained, narrow),
        optimizer,
        clip,
        recipe.lora_rank,
        targets,
        bool(recipe.tf32),
        hasattr(model, "main_input_name"),
    )

    def make_args(size: int) -> tuple[Any, ...]:
        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(DTYPES[dtype]) if dtype and tensor.is_floating_point() else tensor

        return tuple(private.tree_map_tensors(cast, subject.batch(size)))

    return Workload(step, make_args, subject.tokens, ", ".join(filter(None, words)), model, code)


def _calling(step: Callable[..., Any]) -> Callable[..., Any]:
    return lambda args, kwargs: step(*args, **kwargs)


def _lora_targets(model: torch.nn.Module, recipe: Recipe) -> str | list[str]:
    """As PEFT takes them."""
    if recipe.lora_targets is None:
        return "all-linear"
    if not recipe.lora_rank:
        raise ValueError("--lora-targets names where adapters go, so it needs --lora-rank too.")
    layers = [path for path, layer in model.named_modules() if getattr(getattr(layer, "weight", None), "ndim", 0) > 1]
    targets = recipe.lora_targets.replace(",", " ").split()
    for name in targets or [""]:
        if not any(f".{path}".endswith(f".{name}") for path in layers):
            known = sorted({path.rpartition(".")[2] for path in layers})
            raise ValueError(f"--lora-targets: the model has no layer {name[:60]!r}. {files.choices(name, known)}")
    return targets


def _with_lora(model: torch.nn.Module, rank: int, targets: str | list[str]) -> torch.nn.Module:
    import peft

    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    config = peft.LoraConfig(r=rank, target_modules=targets, fan_in_fan_out=transposed)
    with torch.device("meta"):
        peft.inject_adapter_in_model(config, model)
    for param in (param for param in model.parameters() if param.requires_grad):
        param.data = param.data.float()  # as get_peft_model leaves adapters
    return model


def _in_tf32(step: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
        try:
            return step(*args)
        finally:
            matmul.fp32_precision = before

    return run


def _needs_scaling(params: list[Any], autocast: torch.dtype | None) -> bool:
    return autocast is torch.float16 and all(param.dtype == torch.float32 for param in params)


def step_of(
    model: Any, optimizer: torch.optim.Optimizer, autocast: torch.dtype | None, clip: float, scale_loss: bool = True
) -> Any:
    params = optimizer.param_groups[0]["params"]
    scaled = scale_loss and _needs_scaling(params, autocast)

    def step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        device = params[0].device if not params[0].is_meta else torch.device("cpu")
        scaler = torch.amp.GradScaler(device.type, enabled=scaled)
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            loss = _loss(model(*args, **kwargs), args)
        scaler.scale(loss).backward()
        if clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(params, clip)
        scaler.step(optimizer)
        optimizer.zero_grad()
        return loss.detach()

    return step


def _loss(output: Any, args: tuple[Any, ...]) -> torch.Tensor:
    """The model's own, or else cross-entropy where it maps tokens to logits, or else the output's mean square."""
    loss: torch.Tensor | None = output.get("loss") if isinstance(output, Mapping) else None
    tensors = [tensor for tensor in private.tree_tensors(output) if tensor.requires_grad]
    loss = next((tensor for tensor in tensors if tensor.dim() == 0), None) if loss is None else loss
    if loss is not None:
        return loss
    if not tensors:
        raise ValueError("the model returns no tensor that has a gradient, so there is nothing to train on.")
    tokens = args[0] if args and isinstance(args[0], torch.Tensor) and args[0].dtype == torch.long else None
    if tokens is not None and tensors[0].shape[:-1] == tokens.shape:
        return torch.nn.functional.cross_entropy(tensors[0].flatten(0, -2), tokens.flatten())
    return tensors[0].float().square().mean()
