"""The GEMMs and memories that every mapper is given. The peers' Pythons import this too: standard library only."""

from __future__ import annotations

import random
from typing import NamedTuple

KIB = 1024
OPERAND_BYTES, RESULT_BYTES = 2, 4  # f16 in, f32 out
BUFFER = 512 * KIB
CUBE = {"L1": 512 * KIB, "L0A": 64 * KIB, "L0B": 64 * KIB, "L0C": 128 * KIB}
GRANULE = 16


class Problem(NamedTuple):
    """C[m, n] = sum of A[m, k] B[k, n], on one buffer or on the cube's memories."""

    m: int
    n: int
    k: int
    cube: bool

    @property
    def shape(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def compulsory(self) -> int:
        """The bytes of moving everything once."""
        return OPERAND_BYTES * (self.m + self.n) * self.k + RESULT_BYTES * self.m * self.n

    def on_cube(self) -> Problem:
        """In whole granules, so that no mapper is charged for padding that another leaves out."""
        m, n, k = (-(-extent // GRANULE) * GRANULE for extent in (self.m, self.n, self.k))
        return Problem(m, n, k, True)


class Answer(NamedTuple):
    ddr_bytes: int
    mapping: str
    cpu_s: float = 0
    rounding: int = 0  # how far `ddr_bytes` may be off


def shapes(seed: int, odd: int) -> list[Problem]:
    """Three fixed GEMMs, then `odd` seeded ones: skinny, with a small K, and of primes, in turn."""
    draw = random.Random(seed)
    primes = [p for p in range(500, 5000) if all(p % d for d in range(2, int(p**0.5) + 1))]
    extents = [(1024, 1024, 1024), (4096, 11008, 4096), (1000, 1009, 997)]
    for place in range(odd):
        m, n, k = (draw.randrange(1000, 8000) for _ in range(3))
        skinny, shallow = (draw.randrange(20, 300), n, k), (m, n, draw.randrange(20, 200))
        extents.append([skinny, shallow, (draw.choice(primes), draw.choice(primes), draw.choice(primes))][place % 3])
    return [Problem(m, n, k, False) for m, n, k in extents]
