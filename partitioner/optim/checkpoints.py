"""Read the state dicts of our optimizers, of `torch.optim`'s and of bitsandbytes'."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from partitioner.optim.state import CODED, CORRECTION, MASTER
from partitioner.runtime.kernels.coded import decode_twin, join
from partitioner.runtime.spec.coding import BLOCKS, SCALE_BYTES, Book, block_of
from partitioner.runtime.spec.updates import BOOKS

FORMAT_KEY, FORMAT = "partitioner_format", 2
_NESTED = "__bnb_optimizer_quant_state__"
_BNB_BLOCKS = (256, 2048)  # today's, and that of releases before 0.44


def format_of(saved: Mapping[str, Any]) -> int:
    """The oldest that can hold a state, so that an earlier release still reads it."""
    return 2 if any(CORRECTION in entry for entry in saved["state"].values()) else 1


def check_format(saved: Any) -> None:
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError("this is not an optimizer's state dict: it needs the keys 'state' and 'param_groups'.")
    if saved.get(FORMAT_KEY, FORMAT) not in range(1, FORMAT + 1):
        raise ValueError(f"this optimizer state has format {saved[FORMAT_KEY]!r}. Upgrade partitioner to load it.")


def is_bitsandbytes(state: Mapping[Any, Mapping[str, Any]]) -> bool:
    return any(_NESTED in entry or "state1" in entry for entry in state.values())


def group_from_bitsandbytes(group: Mapping[str, Any], moments: Sequence[str]) -> dict[str, Any]:
    """Its Adam always decouples weight decay. Its SGD keeps the momentum as the first beta, and never dampens."""
    if len(moments) == 2:
        return {**group, "decoupled_weight_decay": True}
    rest = {key: item for key, item in group.items() if key not in ("betas", "eps")}
    return {**rest, "momentum": group["betas"][0], "dampening": 0, "nesterov": False}


def read_entry(saved: Mapping[str, Any], param: torch.Tensor, moments: Sequence[str]) -> dict[str, Any]:
    """One parameter's state under our keys. It raises for state that is another optimizer's or another shape's."""
    entry = {key: item for key, item in {**saved, **saved.get(_NESTED, {})}.items() if item is not None}
    entry.pop(_NESTED, None)
    if "state1" in entry:
        for number, (name, book) in enumerate(zip(moments, BOOKS, strict=False), start=1):
            if f"state{number}" in entry:
                values = _from_bitsandbytes(entry, number, book, param)
                entry[name + CODED if values.dtype == torch.uint8 else name] = values
    if len(moments) == 1 and "momentum_buffer" in {key.removesuffix(CODED) for key in entry}:
        entry.pop("step", None)
    found = {key.removesuffix(CODED) for key in entry} - {MASTER}
    if found and found != {*moments, *["step"][: len(moments) - 1]}:
        raise ValueError(
            f"the saved state has {sorted(found)}, so it is another optimizer's. This one keeps {moments}."
        )
    for key, item in entry.items():
        if key != "step" and not _fits(item, param, key):
            raise ValueError(f"the saved {key} does not fit its parameter, of shape {tuple(param.shape)}.")
    return entry


def _fits(item: Any, param: torch.Tensor, key: str) -> bool:
    if not isinstance(item, torch.Tensor):
        return False
    if key == CORRECTION:  # `torch.optim` casts it to the weight's dtype, which holds it exactly
        return item.dtype in (torch.int8, param.dtype) and item.shape == param.shape
    if not key.endswith(CODED):
        return item.is_floating_point() and item.shape == param.shape
    known = item.dtype == torch.uint8 and item.dim() == 2 and item.shape[1] - SCALE_BYTES in BLOCKS
    return known and len(item) == -(-param.numel() // block_of(item))


def _from_bitsandbytes(entry: dict[str, Any], number: int, book: Book, param: torch.Tensor) -> torch.Tensor:
    codes: torch.Tensor = entry.pop(f"state{number}")
    if codes.dtype != torch.uint8:
        return codes
    scales, theirs = entry.pop(f"absmax{number}", None), entry.pop(f"qmap{number}", None)
    block = next((b for b in _BNB_BLOCKS if scales is not None and len(scales) == -(-codes.numel() // b)), None)
    if block is None or theirs is None or codes.shape != param.shape:
        raise ValueError(
            f"the saved state{number} is not bitsandbytes' block-wise state for the shape {tuple(param.shape)}."
        )
    padded = torch.nn.functional.pad(codes.flatten(), (0, -codes.numel() % block))
    rows = join(scales.float(), padded.view(-1, block))
    entries = torch.tensor(theirs.tolist(), device="cpu").numpy()
    if (entries == book.values).all():
        return rows
    return decode_twin(rows, Book("saved", entries), param.numel()).view(param.shape)
