"""The language of the model: sums of products of terms, with positive rational coefficients.

A term is a whole number that depends on the tiles of a loop, or of a few loops that share a subscript.
That one form is evaluated exactly here, over NumPy arrays in `tableau`, and as cuts in `scip`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from msgspec import Struct

from autotile.memory.program import Dim, Tiling, ceil_div


class Term(Struct, frozen=True, cache_hash=True):
    @property
    def loops(self) -> tuple[int, ...]:
        return ()

    def value(self, tiles: Any) -> Any:
        """For `tiles[loop][level]`, integers or arrays."""
        return 1


class OfLoop(Term, frozen=True):
    loop: int

    @property
    def loops(self) -> tuple[int, ...]:
        return (self.loop,)


class OfDim(Term, frozen=True):
    dim: Dim

    @property
    def loops(self) -> tuple[int, ...]:
        return self.dim.span.loops


class Trips(OfLoop, frozen=True):
    """Tiles of this level in one of the level above, or in the extent."""

    level: int
    extent: int

    def value(self, tiles: Any) -> Any:
        own = tiles[self.loop]
        return ceil_div(own[self.level - 1] if self.level else self.extent, own[self.level])


class Width(OfDim, frozen=True):
    def value(self, tiles: Any) -> Any:
        return self.dim.width(tiles)


class Dense(OfDim, frozen=True):
    """1 if whether the buffer's dimension is exactly the tensor's equals `wanted`, else 0."""

    wanted: bool

    def value(self, tiles: Any) -> Any:
        return ((self.dim.width(tiles) == self.dim.span.size) == self.wanted) * 1


class Ragged(OfDim, frozen=True):
    """`slow` where a row's bytes neither divide the grid nor are a multiple of it, else `fast`."""

    bits: int
    grid_bits: int
    slow: int
    fast: int

    def value(self, tiles: Any) -> Any:
        row = self.dim.width(tiles) * self.bits
        return self.fast + (self.slow - self.fast) * ((row % self.grid_bits != 0) & (self.grid_bits % row != 0))


class Split(OfLoop, frozen=True):
    """1 if the tile of this level is smaller than that above it, else 0."""

    level: int
    extent: int

    def value(self, tiles: Any) -> Any:
        own = tiles[self.loop]
        return (own[self.level] < (own[self.level - 1] if self.level else self.extent)) * 1


Monomial = tuple[int, ...]  # numbers of terms, ascending


class Poly:
    __slots__ = ("parts",)

    def __init__(self, parts: Mapping[Monomial, Fraction] | None = None) -> None:
        self.parts = parts or {}

    def __add__(self, other: Poly | Fraction | int) -> Poly:
        return total([self, other if isinstance(other, Poly) else ONE * other])

    def __mul__(self, other: Poly | Fraction | int) -> Poly:
        if not isinstance(other, Poly):
            return self if other == 1 else Poly({m: c * other for m, c in self.parts.items()} if other else {})
        parts: dict[Monomial, Fraction] = {}
        for a, x in self.parts.items():
            for b, y in other.parts.items():
                monomial, c = tuple(sorted(a + b)), x if y == 1 else y if x == 1 else x * y
                parts[monomial] = parts[monomial] + c if monomial in parts else c
        return Poly(parts)

    def exact(self, values: Mapping[int, int] | list[int]) -> Fraction:
        denominator = math.lcm(*(c.denominator for c in self.parts.values()))
        numerator = 0
        for monomial, c in self.parts.items():
            numerator += math.prod([values[t] for t in monomial], start=c.numerator * (denominator // c.denominator))
        return Fraction(numerator, denominator)


ONE = Poly({(): Fraction(1)})


def total(polys: Iterable[Poly]) -> Poly:
    parts: dict[Monomial, Fraction] = {}
    for poly in polys:
        for monomial, c in poly.parts.items():
            parts[monomial] = parts[monomial] + c if monomial in parts else c
    return Poly(parts)


def product(polys: Iterable[Poly]) -> Poly:
    result = ONE
    for poly in polys:
        result = poly if result is ONE else result * poly
    return result


class Terms:
    """Numbers the terms of one model. A term of loops whose tiles are settled becomes a constant."""

    def __init__(self, settled: Mapping[int, tuple[int, ...]]) -> None:
        self.settled = settled
        self.terms: list[Term] = []
        self._polys: dict[Term, Poly] = {}

    def __call__(self, term: Term) -> Poly:
        if term not in self._polys:
            if all(loop in self.settled for loop in term.loops):
                self._polys[term] = ONE * int(term.value(self.settled))
            else:
                self._polys[term] = Poly({(len(self.terms),): Fraction(1)})
                self.terms.append(term)
        return self._polys[term]

    def values(self, tiling: Tiling) -> list[int]:
        return [int(term.value(tiling)) for term in self.terms]

    def approximate(self, poly: Poly, tiles: Any) -> Any:
        """In floating point, over arrays of tiles."""
        values = {t: np.asarray(self.terms[t].value(tiles), float) for t in {t for m in poly.parts for t in m}}
        return sum(math.prod((values[t] for t in m), start=float(c)) for m, c in poly.parts.items())
