"""Quasi-affine expressions of loop iterators, in a normal form.

An iterator is known by its position, so nests that differ only in names compare equal and share
their analysis. `x % c` is kept as `x - c * (x // c)`, which makes `16 * (x // 16) + x % 16` just `x`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, reduce
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from autotile.ir.dtypes import INTEGER, DType
from autotile.ir.size import Size, most, pick


class Floor(Struct, frozen=True, cache_hash=True):
    dividend: Affine
    divisor: int


class Extremum(Struct, frozen=True, cache_hash=True):
    op: Literal["min", "max"]
    args: tuple[Affine, ...]


Atom = int | Floor | Extremum


class Affine(Struct, frozen=True, cache_hash=True, dict=True):
    """`const`, which may be a Size, plus the sum of coefficient times atom."""

    terms: tuple[tuple[Atom, int], ...] = ()
    const: int = 0

    @staticmethod
    def of(terms: Iterable[tuple[Atom, int]], const: int = 0) -> Affine:
        total: dict[Atom, int] = {}
        for atom, coefficient in terms:
            total[atom] = total.get(atom, 0) + coefficient
        return Affine(tuple(sorted((t for t in total.items() if t[1]), key=_term_order)), const)

    @property
    def dtype(self) -> DType:
        return INTEGER

    def __add__(self, other: Affine | int) -> Affine:
        if not isinstance(other, Affine):
            return Affine(self.terms, self.const + other)
        return Affine.of(self.terms + other.terms, self.const + other.const)

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    def __mul__(self, factor: int) -> Affine:
        return Affine(tuple((a, c * factor) for a, c in self.terms), self.const * factor) if factor else ZERO

    def __floordiv__(self, divisor: int) -> Affine:
        if divisor < 0:
            return (self * -1) // -divisor
        whole = Affine(tuple((a, c // divisor) for a, c in self.terms if c % divisor == 0))
        left = tuple(term for term in self.terms if term[1] % divisor)
        taken = 0 if left and isinstance(self.const, Size) and self.const % divisor else self.const // divisor
        rest, whole = Affine(left, self.const - taken * divisor), whole + taken
        match rest.terms:
            case ():
                return whole
            case (*others, (Floor(inner, by), 1)):  # two divisions in a row are one
                return whole + (inner + Affine(tuple(others), rest.const) * by) // (by * divisor)
        return whole + Affine(((Floor(rest, divisor), 1),))

    def __mod__(self, divisor: int) -> Affine:
        return self - (self // divisor) * divisor

    @cached_property
    def iterators(self) -> frozenset[int]:
        return frozenset(i for atom, _ in self.terms for i in _iterators(atom))

    @cached_property
    def linear(self) -> bool:
        return all(isinstance(atom, int) for atom, _ in self.terms)

    @cached_property
    def weight(self) -> tuple[int, int]:
        """The size of the expression: its number of terms, nested ones included, and the bits of its largest number."""
        count, bits = len(self.terms), most(self.const).bit_length()
        for atom, coefficient in self.terms:
            bits = max(bits, coefficient.bit_length(), atom.divisor.bit_length() if isinstance(atom, Floor) else 0)
            for part in () if isinstance(atom, int) else (atom.dividend,) if isinstance(atom, Floor) else atom.args:
                count, bits = count + part.weight[0], max(bits, part.weight[1])
        return count, bits

    @cached_property
    def plain(self) -> int | None:
        """The iterator `i`, if this is `i + const`."""
        match self.terms:
            case ((int(position), 1),):
                return position
        return None

    def substitute(self, values: Sequence[Affine] | Mapping[int, Affine]) -> Affine:
        if (position := self.plain) is not None:
            return values[position] + self.const if self.const else values[position]
        total = Affine((), self.const)
        for atom, coefficient in self.terms:
            if isinstance(atom, int):
                value = values[atom]
            elif isinstance(atom, Floor):
                value = atom.dividend.substitute(values) // atom.divisor
            else:
                value = extremum(atom.op, [arg.substitute(values) for arg in atom.args])
            total += value * coefficient
        return total

    def evaluate(self, values: Sequence[Any] | Mapping[int, Any]) -> Any:
        """Return the value at one point, or at NumPy arrays of points."""
        total: Any = self.const
        for atom, coefficient in self.terms:
            if isinstance(atom, int):
                value = values[atom]
            elif isinstance(atom, Floor):
                value = atom.dividend.evaluate(values) // atom.divisor
            else:
                chosen = np.minimum if atom.op == "min" else np.maximum
                value = reduce(chosen, [arg.evaluate(values) for arg in atom.args])
            total = total + (value if coefficient == 1 else coefficient * value)
        return total

    def text(self, names: Sequence[str] | Mapping[int, str] | None = None) -> str:
        """Return the expression in isl's syntax. Iterators are i0, i1, ... unless `names` is given."""
        parts = [(c, _atom_text(atom, names)) for atom, c in self.terms]
        if isinstance(self.const, Size):
            parts += [(c, "*".join(map(str, factors))) for factors, c in self.const.terms]
        elif self.const or not parts:
            parts.append((self.const, ""))
        text = ""
        for c, atom_text in parts:
            body = atom_text if abs(c) == 1 and atom_text else f"{abs(c)}*{atom_text}".rstrip("*")
            text += (f" - {body}" if text else f"-{body}") if c < 0 else (f" + {body}" if text else body)
        return text


ZERO = Affine()


@cache
def iterator(position: int) -> Affine:
    return Affine(((position, 1),))


def constant(value: int) -> Affine:
    return Affine((), value)


def extremum(op: Literal["min", "max"], args: Sequence[Affine]) -> Affine:
    if len({arg.terms for arg in args}) == 1:
        return Affine(args[0].terms, pick(op, [arg.const for arg in args]))
    return Affine(((Extremum(op, tuple(args)), 1),))


def _term_order(term: tuple[Atom, int]) -> tuple[int, str]:
    return (term[0], "") if isinstance(term[0], int) else (1 << 30, repr(term[0]))


def _iterators(atom: Atom) -> Iterable[int]:
    if isinstance(atom, int):
        return (atom,)
    if isinstance(atom, Floor):
        return atom.dividend.iterators
    return (i for arg in atom.args for i in arg.iterators)


def _atom_text(atom: Atom, names: Sequence[str] | Mapping[int, str] | None) -> str:
    if isinstance(atom, int):
        return names[atom] if names else f"i{atom}"
    if isinstance(atom, Floor):
        return f"floor(({atom.dividend.text(names)})/{atom.divisor})"
    return f"{atom.op}({', '.join(arg.text(names) for arg in atom.args)})"


def told_apart(subscripts: Iterable[object], lengths: Mapping[int, int]) -> set[int]:
    """Return the iterators that these subscripts surely determine, where each runs over so many values."""
    told: set[int] = set()
    for index in (index for index in subscripts if isinstance(index, Affine) and index.linear):
        steps = sorted((abs(c), k) for k, c in index.terms if isinstance(k, int) and k in lengths)
        spans = [c * (lengths[k] - 1) for c, k in steps]
        if all(c > sum(spans[:place]) for place, (c, _) in enumerate(steps)):
            told.update(k for _, k in steps)
    return told
