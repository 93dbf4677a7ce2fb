"""The demo's text, as one token for each byte of its UTF-8."""

from __future__ import annotations

import importlib.resources
import unicodedata
from pathlib import Path

import torch

from partitioner import files

MAX_BYTES = 16 << 20  # the demo samples far less, so the rest of a longer file is not read


def read_text(path: Path | None) -> str:
    if path is None:
        return importlib.resources.files(__package__).joinpath("shakespeare.txt").read_text("utf-8")
    return unicodedata.normalize("NFC", files.read_text(path, "the demo's text", MAX_BYTES, may_cut=True))


def tokenize(text: str, at_least: int) -> tuple[torch.Tensor, int]:
    """The tokens, and how many different ones there are."""
    data = bytearray(text.strip().encode())
    if len(data) < at_least:
        raise ValueError(f"the text has {len(data)} bytes, and the demo needs at least {at_least}.")
    alphabet, tokens = torch.frombuffer(data, dtype=torch.uint8).unique(return_inverse=True)
    return tokens, len(alphabet)
