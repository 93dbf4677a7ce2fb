"""The dynamic code books in closed form, since table lookups are slow on vector units.

Number a book's positive values by `k`, so that decade `d` holds those from `2**e` to `2**(e + 1) - 1`, where `e` is
`d` in the signed book and `d + 1` in the unsigned. Inside a decade `k` is linear in the value. The value 1 is a
decade of its own, the eighth. Each table here has one entry per decade.
"""

from __future__ import annotations

from typing import NamedTuple

from partitioner.runtime.spec.coding import DECADES, SIGNED, UNSIGNED, Book

ZERO_CODE = 127  # of the signed book. A signed code is 127 plus or minus `k`, and an unsigned one is `k - 1`.
BASE = 8 / 9  # a magnitude `a` has the `k` of `2**e * min(a * gain + BASE, ALMOST_TWO)`, rounded down
ALMOST_TWO = 2 - 2.0**-22


class Lines(NamedTuple):
    """A dynamic book as one straight line for each decade."""

    ends: tuple[float, ...]  # magnitudes above this are nearer to the next decade
    gains: tuple[float, ...]
    slopes: tuple[float, ...]  # a value is `k * slope + offset`
    offsets: tuple[float, ...]


def _lines(book: Book, shift: int, k_zero_code: int) -> Lines:
    tops = [10.0 ** (decade - DECADES + 1) for decade in range(DECADES)]
    cells = [2 ** (decade + shift) for decade in range(DECADES)]
    slopes = [0.9 * top / count for top, count in zip(tops, cells, strict=True)]
    offsets = [0.1 * top + slope * (0.5 - count) for top, slope, count in zip(tops, slopes, cells, strict=True)]
    gains = [1 / (0.9 * top) for top in tops]
    if not shift:  # the lowest decade has one value, which takes over from zero half way
        gains[0] = (1 - BASE) / float(book.edges[ZERO_CODE])
    ends = [float(book.edges[k_zero_code + 2 * count - 1]) for count in cells]
    return Lines((*ends, 2.0), (*gains, 0.1125), (*slopes, 0.0), (*offsets, 1.0))


LINES = {True: _lines(SIGNED, 0, ZERO_CODE), False: _lines(UNSIGNED, 1, -1)}  # by whether the book is signed
