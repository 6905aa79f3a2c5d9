"""Sizes to learn from: log-uniform, with more of the ends and of round numbers, as real shapes have.

Some lie just past a round number, where a tile that was best leaves a tail of one.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Sequence

Sizes = tuple[int, ...]


def sample(box: Sequence[range], count: int) -> list[Sizes]:
    """Return up to `count` points. They are the same on every machine, as Python keeps the stream of `random()`."""
    draw = random.Random(repr(list(box))).random
    return list(dict.fromkeys(zip(*(_along(side, count, draw) for side in box), strict=True)))


def _along(side: range, count: int, draw: Callable[[], float]) -> list[int]:
    first, last = side[0], side[-1]
    lengths = range(first.bit_length(), max((last - 1).bit_length(), first.bit_length()) + 1)
    octaves = [(bits, max(1 << (bits - 1), first), min(1 << bits, last + 1)) for bits in lengths]
    found = []
    for _ in range(count):
        kind, (bits, start, stop) = draw(), octaves[int(draw() * len(octaves))]
        size = start + int(draw() * (stop - start))
        if kind < 0.1:
            size = first if kind < 0.06 else last
        elif kind < 0.3:
            zeros = max(bits - 1 - int(draw() * 4), 0)
            size = min(max((size >> zeros << zeros) + (kind >= 0.25), first), last)
        found.append(size)
    return found


def leaning_large(box: Sequence[range], count: int) -> list[Sizes]:
    """As `sample`, with half of the points in the upper octaves of every side. Small sizes leave little choice."""
    upper = [range(max(math.isqrt(side[0] * side[-1]) // 2, side[0]), side.stop) for side in box]
    return list(dict.fromkeys([*sample(box, count - count // 2), *sample(upper, count // 2)]))


def corners(box: Sequence[range]) -> list[Sizes]:
    """Return up to 50 points: the largest, and those with a size at its least and the others at an end or at 16.

    A row of 16 is whole blocks, so it needs no padding.
    """
    *grid, largest = sorted(itertools.product(*({side[0], side[:16][-1], side[-1]} for side in box)))
    points = [point for point in grid if any(size == side[0] for size, side in zip(point, box, strict=True))]
    return [*points[:: 1 + len(points) // 50], largest]
