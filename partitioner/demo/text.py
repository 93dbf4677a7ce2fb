"""Read a text file as people save it, into one token per byte of UTF-8."""

from __future__ import annotations

import codecs
import importlib.resources
import unicodedata
from pathlib import Path

import torch

MAX_BYTES = 16 << 20  # the demo samples far less, so the rest of a longer file is not read
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class TextError(ValueError):
    pass


def read_text(path: Path | None) -> str:
    if path is None:
        return importlib.resources.files(__package__).joinpath("shakespeare.txt").read_text("utf-8")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES)
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}.") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=len(data) < MAX_BYTES)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # what Windows calls ANSI
    if "\0" in text:
        raise TextError(f"{path} is not plain text: it holds NUL bytes. Save it as UTF-8.")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def tokenize(text: str, at_least: int) -> tuple[torch.Tensor, int]:
    """The tokens, and how many different ones there are."""
    data = bytearray(text.strip().encode())
    if len(data) < at_least:
        raise TextError(f"the text has {len(data)} bytes, and the demo needs at least {at_least}.")
    alphabet, tokens = torch.frombuffer(data, dtype=torch.uint8).unique(return_inverse=True)
    return tokens, len(alphabet)
