"""The form that a parameter's state should have, and how to bring it to that form from any other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from partitioner.passes.solver.lossy import CODED_DTYPES
from partitioner.runtime.kernels import split
from partitioner.runtime.kernels.coded import decode_twin, encode_twin
from partitioner.runtime.spec.coding import FULL_STATE, MIN_CODED_NUMEL, Book, Coding, block_of
from partitioner.runtime.spec.updates import BOOKS

MASTER = "master"
# A coded moment has a key of its own, so that an optimizer which does not know the format cannot take it for numbers.
CODED = "_8bit"
CORRECTION = MASTER + CODED


class Form(NamedTuple):
    """How one parameter's optimizer state is stored."""

    block: int  # 0 for moments that are not coded
    dtype: torch.dtype  # of those, and of the master copy
    master: bool
    split: bool  # it is a correction of 8 bits, and not a whole copy


def form_of(param: torch.Tensor, group: dict[str, Any], coded: bool, may_split: bool = False) -> Form:
    """With `may_split`, a step's lossy option asks for a correction in the place of a master copy."""
    master = bool(group["master_weights"]) and param.dtype.itemsize == 2
    suits = param.numel() >= MIN_CODED_NUMEL and param.dtype in CODED_DTYPES and not getattr(param, FULL_STATE, False)
    dtype = torch.promote_types(param.dtype, torch.float32) if master or coded else param.dtype
    split = master and param.dtype == torch.bfloat16 and (may_split or group["master_weights"] == "8bit")
    return Form(group["block_size"] if coded and suits else 0, dtype, master, split)


def conform(
    state: dict[str, Any], param: torch.Tensor, form: Form, moments: Sequence[str], loading: bool = False
) -> None:
    """Convert what is there and make what is missing. Coded blocks follow the order of indices, not of memory.

    While `loading`, a correction stays one, since the weights that it corrects may not have been loaded yet.
    """
    for name, book in zip(moments, BOOKS, strict=False):
        key = name + CODED if form.block else name
        other = name if form.block else name + CODED
        state[key] = _moment(state.get(key, state.get(other)), param, form, book)
        state.pop(other, None)
    whole, low = state.get(MASTER), state.get(CORRECTION)
    narrow, kept = form._replace(dtype=torch.int8), ""
    if form.split or (form.master and low is not None and loading):
        low = low if whole is None else split.split(whole)[1]
        kept = CORRECTION
        state[kept] = _like(torch.zeros_like(param, dtype=torch.int8) if low is None else low, param, narrow)
    elif form.master:
        whole = (
            whole
            if low is None or param.dtype != torch.bfloat16
            else split.joined(param.detach(), _like(low, param, narrow))
        )
        kept = MASTER
        state[kept] = _like(param.detach() if whole is None else whole, param, form)
    for key in {MASTER, CORRECTION} - {kept}:
        state.pop(key, None)


def _moment(saved: torch.Tensor | None, param: torch.Tensor, form: Form, book: Book) -> torch.Tensor:
    if saved is None:
        if not form.block:
            return torch.zeros_like(param, dtype=form.dtype)
        shape = Coding(book, form.block, param.numel(), form.dtype).rows.shape
        return torch.zeros(shape, dtype=torch.uint8, device=param.device)
    if saved.dtype == torch.uint8:
        if block_of(saved) == form.block:
            return saved.to(param.device).contiguous()
        saved = decode_twin(saved, book, param.numel()).view(param.shape)
    return encode_twin(saved, book, form.block).to(param.device) if form.block else _like(saved, param, form)


def _like(values: torch.Tensor, param: torch.Tensor, form: Form) -> torch.Tensor:
    values = values.to(param.device, form.dtype)
    return values.contiguous() if form.block or param.is_contiguous() else _in_order(values, param)


def _in_order(values: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
    if values.stride() == param.stride():
        return values
    return torch.empty_like(param, dtype=values.dtype).copy_(values)
