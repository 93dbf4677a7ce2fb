"""What a row holds, how it starts and how it is updated. A row is its weights and then its optimizer's state."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from partitioner.runtime.kernels.jit import jit

Array = np.ndarray[Any, Any]
SGD, ADAGRAD, ADAM = range(3)
OPTIMIZERS = ("sgd", "adagrad", "adam")
kernel = jit(error_model="numpy")


class Spec(NamedTuple):
    """The width, the optimizer and the initial values of a table's rows."""

    width: int
    optimizer: str
    seed: int
    scale: float  # new weights are uniform within this

    @property
    def columns(self) -> int:
        """Adagrad has one sum for the row. Adam has two moments for each weight, and the row's count of updates."""
        return {"sgd": self.width, "adagrad": self.width + 1, "adam": 3 * self.width + 1}[self.optimizer]


class Rates(NamedTuple):
    """The hyperparameters of one update of a table."""

    lr: float
    beta1: float
    beta2: float
    eps: float


@kernel
def mixed(key: Any, salt: Any) -> Any:
    """SplitMix64's finaliser."""
    x = np.uint64(key) + np.uint64(salt) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@kernel
def holders_of(keys: Array, count: int) -> Array:
    holders = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        holders[i] = mixed(keys[i], 1) % np.uint64(count)
    return holders


@kernel
def distinct(keys: Array) -> tuple[Array, Array]:
    """The keys in order of first use, and where each of those given is among them."""
    size = 2
    while size < 2 * len(keys):
        size *= 2
    slots, found, places = np.full(size, -1, np.int64), np.empty_like(keys), np.empty_like(keys)
    count = 0
    for i in range(len(keys)):
        slot = np.int64(mixed(keys[i], 2) & np.uint64(size - 1))
        while slots[slot] >= 0 and found[slots[slot]] != keys[i]:
            slot = (slot + 1) & (size - 1)
        if slots[slot] < 0:
            slots[slot], found[count] = count, keys[i]
            count += 1
        places[i] = slots[slot]
    return found[:count], places


@kernel
def summed(values: Array, places: Array, count: int, scale: float) -> Array:
    totals = np.zeros((count, values.shape[1]), np.float32)
    for i in range(len(places)):
        for j in range(values.shape[1]):
            totals[places[i], j] += values[i, j] * np.float32(scale)
    return totals


def record_type(columns: int) -> np.dtype[Any]:
    return np.dtype([("key", "<i8"), ("row", "<f4", (columns,))])


def records(keys: Array, rows: Array) -> Array:
    """As bytes, with each key before its row."""
    joined = np.empty(len(keys), record_type(rows.shape[1]))
    joined["key"], joined["row"] = keys, rows
    return joined.view(np.uint8)


def new_rows(spec: Spec, keys: Array) -> Array:
    """They depend on the key and the seed alone, so not on when or where a row is first used."""
    rows = np.zeros((len(keys), spec.columns), np.float32)
    _draw(rows, keys, spec.width, spec.seed, spec.scale)
    return rows


@kernel
def _draw(rows: Array, keys: Array, width: int, seed: int, scale: float) -> None:
    for i in range(len(keys)):
        start = mixed(mixed(keys[i], 3), seed)
        for j in range(width):
            rows[i, j] = ((np.int64(mixed(start, j) >> np.uint64(40)) + 0.5) / (1 << 23) - 1) * scale


def update(spec: Spec, rows: Array, grads: Array, rates: Rates) -> None:
    _update(rows, grads, OPTIMIZERS.index(spec.optimizer), *rates)


@kernel
def _update(rows: Array, grads: Array, kind: int, lr: float, beta1: float, beta2: float, eps: float) -> None:
    width = grads.shape[1]
    for i in range(len(rows)):
        row, grad, rate = rows[i], grads[i], lr
        if kind == ADAM:
            row[-1] += 1
            rate, root = lr / (1 - beta1 ** row[-1]), np.sqrt(1 - beta2 ** row[-1])
            for j in range(width):
                row[width + j] += (1 - beta1) * (grad[j] - row[width + j])
                row[2 * width + j] += (1 - beta2) * (grad[j] * grad[j] - row[2 * width + j])
                row[j] -= rate * row[width + j] / (np.sqrt(row[2 * width + j]) / root + eps)
            continue
        if kind == ADAGRAD:
            squares = np.float32(0)
            for j in range(width):
                squares += grad[j] * grad[j]
            row[-1] += squares / width
            rate = lr / (np.sqrt(row[-1]) + eps)
        for j in range(width):
            row[j] -= np.float32(rate) * grad[j]
