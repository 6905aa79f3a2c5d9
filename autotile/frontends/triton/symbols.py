"""Integers of a Triton kernel, as polynomials in its blocks, its loops' counters and the lanes of a tile.

What is no polynomial, such as a quotient or a comparison, is an atom with arguments. A condition is 0 or 1,
so that `a & b` is the product of the two.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from msgspec import Struct

Int: TypeAlias = "int | Symbolic"


class Atom(Struct, frozen=True, cache_hash=True):
    """A `block` by name; a `counter` or `data` by number; a `lane` by its dimension, from the last; or an operator."""

    op: str
    args: tuple[Int, ...] = ()
    key: Any = None


Monomial = frozenset[tuple[Atom, int]]  # each atom with its power
_UNIT: Monomial = frozenset()


class Symbolic:
    """A polynomial that is not a constant. Arithmetic gives a plain int wherever it can."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Symbolic) and self.terms == other.terms)

    def __add__(self, other: Int) -> Int:
        found = dict(self.terms)
        for monomial, coefficient in terms(other).items():
            found[monomial] = found.get(monomial, 0) + coefficient
        return of_terms(found)

    def __mul__(self, other: Int) -> Int:
        found: dict[Monomial, int] = {}
        for b, y in terms(other).items():
            for a, x in self.terms.items():
                both = _times(a, b)
                found[both] = found.get(both, 0) + x * y
        return of_terms(found)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        direct = {atom for monomial in self.terms for atom, _ in monomial}
        return frozenset(direct).union(*(atoms(arg) for atom in direct for arg in atom.args))

    @cached_property
    def weight(self) -> int:
        """Its number of terms, nested ones included."""
        return len(self.terms) + sum(weight(arg) for each in self.terms for atom, _ in each for arg in atom.args)


def _times(a: Monomial, b: Monomial) -> Monomial:
    if not a or not b:
        return a or b
    powers = dict(a)
    for atom, power in b:
        powers[atom] = powers.get(atom, 0) + power
    return frozenset(powers.items())


def terms(value: Int) -> Mapping[Monomial, int]:
    return value.terms if isinstance(value, Symbolic) else {_UNIT: value} if value else {}


def of_terms(given: Mapping[Monomial, int]) -> Int:
    found = {monomial: coefficient for monomial, coefficient in given.items() if coefficient}
    return Symbolic(found) if any(found) else found.get(_UNIT, 0)


def of_atom(atom: Atom) -> Symbolic:
    return Symbolic({frozenset([(atom, 1)]): 1})


def weight(value: Int) -> int:
    return value.weight if isinstance(value, Symbolic) else value.bit_length() // 8


def atoms(value: Int, op: str | None = None) -> frozenset[Atom]:
    """All that it depends on, however deeply; or only those of one kind."""
    if not isinstance(value, Symbolic):
        return frozenset()
    return value.atoms if op is None else frozenset(atom for atom in value.atoms if atom.op == op)


def factors(value: Int) -> Iterator[list[Atom]]:
    """Yield the atoms of each term, nested ones included."""
    for part in (value, *(arg for atom in atoms(value) for arg in atom.args)):
        yield from ([atom for atom, _ in monomial] for monomial in terms(part))


def block(name: str) -> Atom:
    return Atom("block", key=name)


def lane(place: int) -> Atom:
    return Atom("lane", key=place)


def blocks_in(*values: Int) -> frozenset[str]:
    return frozenset(atom.key for value in values for atom in atoms(value, "block"))


def is_static(value: Int) -> bool:
    """Whether the blocks alone decide it."""
    return not any(atom.op in ("counter", "lane", "data") for atom in atoms(value))


_OPERATORS: dict[str, Callable[..., Any]] = {
    "floordiv": lambda a, b: a // (b + (b == 0)),  # a program that has no work may divide by 0
    "mod": lambda a, b: a % (b + (b == 0)),
    "min": lambda a, b: a + (b - a) * (b < a),
    "max": lambda a, b: a + (b - a) * (b > a),
    "negative": lambda a: (a < 0) * 1,
    "zero": lambda a: (a == 0) * 1,
    "select": lambda test, a, b: b + (a - b) * (test != 0),
    "power_of_2": lambda a: np.int64(2) ** np.frexp(np.maximum(a, 1) - 1)[1],
}


def call(op: str, *args: Int) -> Int:
    """Return one of the operators that polynomials lack."""
    first, last = args[0], args[-1]
    if all(isinstance(arg, int) for arg in args):
        return int(_OPERATORS[op](*args))
    if (
        op in ("floordiv", "mod")
        and isinstance(last, int)
        and last
        and not any(c % last for c in terms(first).values())
    ):
        return of_terms({monomial: c // last for monomial, c in terms(first).items()}) if op == "floordiv" else 0
    if op == "select" and (isinstance(first, int) or args[1] == last):
        return args[1] if first else last
    return first if op in ("min", "max") and first == last else of_atom(Atom(op, args))


def cdiv(a: Int, b: Int) -> Int:
    return call("floordiv", a + b - 1, b)


def less(a: Int, b: Int) -> Int:
    return call("negative", a - b)


def negation(condition: Int) -> Int:
    found = conjuncts(condition)
    return less(-1, found[0].args[0]) if [atom.op for atom in found] == ["negative"] else call("zero", condition)


def conjuncts(condition: Int) -> list[Atom]:
    """Return the conditions that must all hold."""
    if len(terms(condition)) > 1:
        return [Atom("zero", (call("zero", condition),))]
    return [atom for monomial in terms(condition) for atom, _ in monomial]


def slopes(value: Int) -> Iterator[tuple[int, Int]]:
    """Yield each lane that is a factor of some terms, by its dimension, with the sum of their other factors."""
    found: dict[int, dict[Monomial, int]] = {}
    for monomial, coefficient in terms(value).items():
        for atom, power in monomial:
            if atom.op == "lane" and power == 1:
                found.setdefault(atom.key, {})[monomial - {(atom, 1)}] = coefficient
    return ((place, of_terms(found[place])) for place in sorted(found))


def rewritten(value: Int, rule: Callable[[Atom], Int | None]) -> Int:
    """Return the value with the atoms replaced for which the rule gives something."""

    def new(atom: Atom) -> Int:
        if (found := rule(atom)) is not None:
            return found
        args = tuple(rewritten(arg, rule) for arg in atom.args)
        return call(atom.op, *args) if atom.op in _OPERATORS else of_atom(Atom(atom.op, args, atom.key))

    return sum(
        math.prod((new(atom) for atom, power in monomial for _ in range(power)), start=coefficient)
        for monomial, coefficient in terms(value).items()
    )


def substitute(value: Int, given: Mapping[Atom, Int]) -> Int:
    return value if atoms(value).isdisjoint(given) else rewritten(value, given.get)


class Point(dict[Atom, Any]):
    """Integers or arrays for the blocks and counters. Called with a value, it evaluates that. Any other atom is 0."""

    def __init__(self, given: Mapping[Atom, Any], data: Callable[[Atom], int] = lambda _: 0) -> None:
        super().__init__(given)
        self.data = data

    def __missing__(self, atom: Atom) -> Any:
        if atom.op not in _OPERATORS:
            return self.data(atom) if atom.op == "data" else 0
        found = self[atom] = _OPERATORS[atom.op](*map(self, atom.args))
        return found

    def __call__(self, value: Int) -> Any:
        total = 0
        for monomial, product in terms(value).items():
            for atom, power in monomial:
                product = product * (self[atom] if power == 1 else self[atom] ** power)
            total = total + product
        return total
