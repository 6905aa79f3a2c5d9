"""The language of the model: sums of products of terms, with positive rational coefficients.

A term is a whole number that depends on a few variables: the tiles of a loop or of loops that share a subscript,
a number of parts, a number of copies. That one form is evaluated exactly here, over NumPy arrays in `tableau`,
as linear rows in `milp`, and as formulas of run-time sizes in `dynamic`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from fractions import Fraction
from functools import lru_cache, reduce
from operator import mul, or_
from types import MappingProxyType
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from autotile.ir.formula import Formula, Number, equal, larger, smaller
from autotile.program.program import Dim, Trips


class Term(Protocol):
    @property
    def variables(self) -> tuple[int, ...]: ...

    def value(self, point: Any) -> Any:
        """For `point[variable][level]`, integers, arrays or formulas."""


def _indicator(holds: Any, wanted: bool) -> Any:
    return holds * 1 if wanted else 1 - holds


class Given(Struct, frozen=True, gc=False):
    """A sum over a divisor. It depends on no variable, but on sizes that are not known yet."""

    summed: tuple[Number, ...]
    bottom: Number = 1
    variables: tuple[int, ...] = ()

    def value(self, point: Any) -> Any:
        """Times `bottom`."""
        return sum(self.summed)


class OfDim(Struct, frozen=True, cache_hash=True, gc=False):
    dim: Dim

    @property
    def variables(self) -> tuple[int, ...]:
        return self.dim.span.loops


class Width(OfDim, frozen=True):
    def value(self, point: Any) -> Any:
        return self.dim.width(point)


class Dense(OfDim, frozen=True):
    """1 if whether the buffer's dimension is exactly the tensor's equals `wanted`, else 0."""

    wanted: bool

    def value(self, point: Any) -> Any:
        return _indicator(equal(self.dim.width(point), self.dim.span.size), self.wanted)


class OffGrid(OfDim, frozen=True):
    """`slow` where a row's bytes neither divide the grid nor are a multiple of it, else `fast`."""

    bits: int
    grid_bits: int
    slow: int
    fast: int

    def value(self, point: Any) -> Any:
        return self.fast + (self.slow - self.fast) * off_grid(self.dim.width(point) * self.bits, self.grid_bits)


def off_grid(bits: Any, grid: int) -> Any:
    return (bits % grid > 0) & (grid % bits > 0)


class Wasted(OfDim, frozen=True):
    """The bytes that a row moves in vain. One that straddles lines of the grid fetches a line more, a very short one
    takes the place of a longer, and a short one that is not in whole blocks is moved piece by piece."""

    bits: int
    pitch: Number  # between rows in DDR, in bits; 0 if there is only one row
    grid_bits: int
    block_bits: int
    off_grid: int  # these three as in `Path`
    off_block: int
    least_row: int
    stores: bool

    def value(self, point: Any) -> Any:
        span, row = self.dim.span, self.dim.width(point) * self.bits
        unpadded = span.width({k: point[k][self.dim.level] for k in span.loops}, span.size) * self.bits
        askew = (off_grid(row, self.grid_bits) + (self.pitch % self.grid_bits > 0) * 1) > 0
        apart = unpadded < span.size * self.bits  # whole rows adjoin, and share the lines that they straddle
        wasted = (askew & apart) * smaller(row // 8, self.off_grid)
        if self.pitch == 0:
            return wasted
        wasted = larger(wasted, apart * (self.least_row - smaller(row // 8, self.least_row)))
        broken = (unpadded % self.block_bits + self.pitch % self.block_bits) > 0
        piecemeal = broken & (self.pitch > self.block_bits) & (row < self.grid_bits)
        return wasted + (piecemeal if self.stores else piecemeal & apart) * self.off_block


class Tail(Struct, frozen=True, cache_hash=True):
    """1 if a loop's outermost tile leaves a partial one, else 0."""

    variables: tuple[int]
    extent: Number

    def value(self, point: Any) -> Any:
        tile = point[self.variables[0]][0]
        return 0 if tile is self.extent else ((self.extent % tile > 0) & (tile < self.extent)) * 1


class Several(Struct, frozen=True, cache_hash=True, gc=False):
    """1 if whether there are several trips equals `wanted`, else 0."""

    trips: Trips
    wanted: bool = True

    @property
    def variables(self) -> tuple[int, ...]:
        return self.trips.variables

    def value(self, point: Any) -> Any:
        return _indicator(self.trips.value(point) > 1, self.wanted)


class Inverse(Struct, frozen=True, cache_hash=True):
    """ONE_OVER divided by a tile, rounded down."""

    variables: tuple[int]
    level: int

    def value(self, point: Any) -> Any:
        return ONE_OVER // point[self.variables[0]][self.level]


ONE_OVER = 1 << 16


class Single(Struct, frozen=True, cache_hash=True):
    """1 if whether the variable says one copy equals `wanted`, else 0."""

    variable: int
    wanted: bool = True

    @property
    def variables(self) -> tuple[int, ...]:
        return (self.variable,)

    def value(self, point: Any) -> Any:
        return _indicator(equal(point[self.variable][0], 1), self.wanted)


Monomial = int  # each term's exponent has its own bits, so that a product of monomials is a sum
_BITS = 6


def of_term(number: int) -> Monomial:
    return 1 << _BITS * number


def last_term(monomial: Monomial) -> int:
    return (monomial.bit_length() - 1) // _BITS


def mask_of(number: int) -> int:
    """The bits of that term's exponent."""
    return of_term(number + 1) - of_term(number)


@lru_cache(maxsize=1 << 12)
def terms_of(monomial: Monomial) -> tuple[int, ...]:
    """The numbers of its terms, ascending."""
    found = []
    while monomial:
        found.append(number := last_term(monomial))
        monomial -= 1 << _BITS * number
    return tuple(found[::-1])


class Poly(Struct, frozen=True, eq=False, gc=False):
    """The coefficients share one denominator: Fractions would take most of the time of planning."""

    parts: Mapping[Monomial, int] = MappingProxyType({})
    denominator: int = 1

    def __add__(self, other: Poly | Fraction | int) -> Poly:
        if not isinstance(other, Poly):
            other = constant(other)
        return total((self, other)) if self.parts and other.parts else self if self.parts else other

    def __mul__(self, other: Poly | Fraction | int) -> Poly:
        if other is ONE or not self.parts:
            return self
        if not isinstance(other, Poly):
            top, bottom = other.as_integer_ratio()
            if top == 1:
                return self if bottom == 1 else Poly(self.parts, self.denominator * bottom)
            return Poly({m: c * top for m, c in self.parts.items()} if top else {}, self.denominator * bottom)
        if self is ONE or not other.parts:
            return other
        few, many = (self.parts, other.parts) if len(self.parts) < len(other.parts) else (other.parts, self.parts)
        (a, x), *rest = few.items()
        parts = {a + b: x * y for b, y in many.items()}
        for a, x in rest:
            for b, y in many.items():
                b += a
                parts[b] = parts[b] + x * y if b in parts else x * y
        return Poly(parts, self.denominator * other.denominator)

    def __truediv__(self, other: Fraction | int) -> Poly:
        top, bottom = other.as_integer_ratio()
        return Poly((self * bottom).parts, self.denominator * top)

    def replacing(self, old: Poly, new: Poly) -> Poly:
        """Return the monomials that have the term `old`, each with `new` in its place."""
        (mask,) = (mask_of(*terms_of(monomial)) for monomial in old.parts)
        rest = {monomial & ~mask: c for monomial, c in self.parts.items() if monomial & mask}
        return Poly(rest, self.denominator) * new

    def scaled(self, values: Values) -> int:
        """The value times the denominator."""
        return int(sum(map(mul, map(values.__getitem__, self.parts), self.parts.values())))

    def exact(self, values: Values) -> Fraction:
        return Fraction(self.scaled(values), self.denominator)


ONE = Poly({0: 1})


def constant(value: Fraction | int) -> Poly:
    top, bottom = value.as_integer_ratio()
    return ONE if top == bottom else Poly({0: top} if top else {}, bottom)


def total(polys: Iterable[Poly]) -> Poly:
    polys = [poly for poly in polys if poly.parts]
    if len(polys) == 1:
        return polys[0]
    denominator = math.lcm(*[poly.denominator for poly in polys])
    parts: dict[Monomial, int] = {}
    for poly in polys:
        if (scale := denominator // poly.denominator) == 1 and not parts:
            parts.update(poly.parts)
            continue
        for monomial, c in poly.parts.items():
            parts[monomial] = parts[monomial] + c * scale if monomial in parts else c * scale
    return Poly(parts, denominator)


def product(polys: Iterable[Poly]) -> Poly:
    return reduce(mul, polys, ONE)


_Kept = TypeVar("_Kept")


class Terms:
    """Numbers the terms of some models of one band. A term of variables that are settled becomes a constant."""

    def __init__(self, settled: Mapping[int, tuple[int, ...]] = MappingProxyType({})) -> None:
        self.settled = settled
        self.terms: dict[int, Term] = {}  # by number
        self._polys: dict[Term, Poly] = {}
        self._volumes: dict[tuple[Dim, ...], Poly] = {}
        self._kept: dict[Hashable, Any] = {}

    def kept(self, key: Hashable, work: Callable[[], _Kept]) -> _Kept:
        """Return what `work` gives, which the key must decide. The structures of a band have most steps in common."""
        if (found := self._kept.get(key)) is None:
            found = self._kept[key] = work()
        return found

    def __call__(self, term: Term, number: int | None = None) -> Poly:
        """A new term takes this number, if it is free."""
        if (poly := self._polys.get(term)) is None:
            if (poly := self.known(term)) is None:
                number = len(self.terms) if number is None else number
                while number in self.terms:
                    number += 1
                poly, self.terms[number] = Poly({of_term(number): 1}), term
            self._polys[term] = poly
        return poly

    def known(self, term: Term) -> Poly | None:
        """Return the term as a constant, if it is one."""
        if not all(variable in self.settled for variable in term.variables):
            return None
        value, bottom = term.value(self.settled), term.bottom if isinstance(term, Given) else 1
        return None if isinstance(value, Formula) or isinstance(bottom, Formula) else constant(int(value)) / bottom

    def among(self, monomials: Iterable[Monomial]) -> dict[int, Term]:
        """Return the terms that these have, by number."""
        every = reduce(or_, monomials)
        return {number: term for number, term in self.terms.items() if every >> _BITS * number & mask_of(0)}

    def given(self, *summed: Number) -> Poly:
        """Return a sum of numbers that follow from the kernel's sizes and the number of cores."""
        return self(Given(summed))

    def elements(self, dims: Iterable[Dim]) -> Poly:
        if (poly := self._volumes.get(dims := tuple(dims))) is None:
            poly = self._volumes[dims] = product([self(Width(dim)) for dim in dims])
        return poly


class Values(dict[Monomial, Any]):
    """Of the monomials at one point, each worked out when it is first needed."""

    def __init__(self, terms: Terms, point: Any) -> None:
        self.terms, self.point, self[0] = terms.terms, point, 1

    def __missing__(self, monomial: Monomial) -> Any:
        last = of_term(number := last_term(monomial))
        value = self[monomial] = self.of(self.terms[number]) if monomial == last else self[last] * self[monomial - last]
        return value

    def of(self, term: Term) -> Any:
        return int(term.value(self.point))
