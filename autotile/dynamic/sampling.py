"""Sizes to learn from: log-uniform, with more of the ends and of round numbers, as real shapes have."""

from __future__ import annotations

import random
from collections.abc import Sequence

Sizes = tuple[int, ...]


def sample(box: Sequence[range], count: int) -> list[Sizes]:
    """Return up to `count` points. They are the same on every machine, as Python keeps the stream of `random()`."""
    draw = random.Random(repr(list(box))).random

    def below(limit: int) -> int:
        return int(draw() * limit)

    def one(values: range) -> int:
        kind, first, last = below(100), values[0], values[-1]
        if kind < 10:
            return first if kind < 6 else last
        bits = first.bit_length() + below(max((last - 1).bit_length() - first.bit_length() + 1, 1))
        start = max(1 << (bits - 1), first)
        size = start + below(min(1 << bits, last + 1) - start)
        zeros = max(bits - 1 - below(4), 0) if kind < 25 else 0
        return max(size >> zeros << zeros, first)

    return list(dict.fromkeys(tuple(map(one, box)) for _ in range(count)))
