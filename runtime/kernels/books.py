"""Code books: the values between -1 and 1 that a code can stand for."""

from __future__ import annotations

import statistics
from typing import Any

import numpy as np
import torch

from partitioner.runtime import private

Array = np.ndarray[Any, Any]
DECADES = 7
LLOYD_ROUNDS = 50


class Book:
    """16 or 256 rising values, with 0 and 1 among them."""

    def __init__(self, name: str, values: Array) -> None:
        self.name, self.values = name, np.asarray(values, dtype=np.float32)
        self.bits = (len(self.values) - 1).bit_length()
        self._tensors: dict[torch.device, torch.Tensor] = {}

    @property
    def edges(self) -> Array:
        """Where each code ends and the next begins."""
        edges: Array = (self.values[:-1] + self.values[1:]) / 2
        return edges

    def on(self, device: torch.device) -> torch.Tensor:
        if device not in self._tensors:
            with private.unrecorded():
                self._tensors[device] = torch.from_numpy(self.values).to(device)
        return self._tensors[device]


def _dynamic(signed: bool) -> Book:
    """The dynamic tree of Dettmers et al.: each decade is cut evenly, into twice the cells of the one below."""
    values = [0.0, 1.0]
    for decade in range(DECADES):
        cuts = torch.linspace(0.1, 1, 2 ** (decade + (not signed)) + 1, dtype=torch.float32, device="cpu")
        centres = ((cuts[:-1] + cuts[1:]) / 2 * 10.0 ** (decade - DECADES + 1)).tolist()
        values += centres + [-centre for centre in centres if signed]
    return Book("signed dynamic" if signed else "unsigned dynamic", np.sort(values))


SIGNED, UNSIGNED = _dynamic(True), _dynamic(False)


def linear(bits: int) -> Book:
    half = 1 << (bits - 1)
    return Book("linear", np.arange(1 - half, half + 1) / half)


def normal(bits: int) -> Book:
    """Evenly spaced quantiles of a bell curve."""
    quantiles = np.array([statistics.NormalDist().inv_cdf(0.5 + 0.47 * value) for value in linear(bits).values])
    return Book("normal", quantiles / quantiles[-1])


def squared_error(book: Book, points: Array, weights: Array) -> float:
    return float((weights * (book.values[np.searchsorted(book.edges, points)] - points) ** 2).sum())


def k_means(start: Book, points: Array, weights: Array) -> Book:
    """Lloyd's algorithm, as in Deep Compression, on sorted points. 0 and 1 stay, so zeros and extremes are exact."""
    mass, moment = (np.concatenate([[0], np.cumsum(x, dtype=np.float64)]) for x in (weights, weights * points))
    values = start.values.astype(np.float64)
    free = (values != 0) & (values != 1)
    for _ in range(LLOYD_ROUNDS):
        bounds = np.concatenate([[0], np.searchsorted(points, (values[:-1] + values[1:]) / 2), [len(points)]])
        cells = np.diff(mass[bounds])
        np.divide(np.diff(moment[bounds]), cells, out=values, where=free & (cells > 1e-9 * mass[-1]))
    return Book("k-means", values)


def fit(bits: int, blocks: Array) -> Book:
    """The book with the least squared error on a sample of blocks, one to a row."""
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1).astype(np.float64)
    points = (blocks / np.where(scales == 0, 1, scales)).ravel()
    order = np.argsort(points)
    points, weights = points[order], np.repeat(scales**2, blocks.shape[1])[order]
    # Books keep to float16's values, so that weights which one has coded give the same book again.
    present = np.unique(np.concatenate([points, [0, 1]]).astype(np.float16))
    if len(present) <= 1 << bits:
        return Book("k-means", np.pad(present, ((1 << bits) - len(present), 0), constant_values=-1))
    fixed = [linear(bits), normal(bits)]
    books = fixed + [k_means(book, points, weights) for book in fixed]
    rounded = (Book(book.name, book.values.astype(np.float16)) for book in books)
    return min(rounded, key=lambda book: squared_error(book, points, weights))
