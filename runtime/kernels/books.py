"""Fit a code book to some weights, and put a book on a device."""

from __future__ import annotations

import statistics

import numpy as np
import torch

from partitioner.runtime import private
from partitioner.runtime.spec.coding import Array, Book, linear

LLOYD_ROUNDS = 50


def entries_on(book: Book, device: torch.device) -> torch.Tensor:
    if device not in book.tensors:
        with private.unrecorded():
            book.tensors[device] = torch.from_numpy(book.values).to(device)
    return book.tensors[device]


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
