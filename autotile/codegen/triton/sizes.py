"""Sizes that are known only at launch. A program for them has large numbers that stand in for their formulas."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from autotile.codegen.text import expression_text
from autotile.codegen.triton.helpers import HELPERS
from autotile.codegen.triton.statements import Names
from autotile.codegen.triton.values import Inexpressible
from autotile.ir.affine import Affine
from autotile.ir.expr import Expr

NEAR = 1000  # a number this near a stand-in is its formula plus a constant
FIRST_SIZE = 1 << 20  # in `Sizes.constants`, the sizes are the variables from here on


class Source(NamedTuple):
    """A dimension whose length is `times * size + more`."""

    tensor: str
    dim: int
    times: int
    more: int


class Sizes(NamedTuple):
    """With no ranges, every number is itself."""

    ranges: Mapping[str, range] = {}
    formulas: Mapping[int, Affine] = {}  # by stand-in. Their variables number the ranges
    constants: Mapping[float, Expr] = {}  # by the literal that stands in for it, a value that depends on sizes alone

    @property
    def names(self) -> dict[str, str]:
        names = Names(HELPERS)
        return {name: names.fresh(name) for name in self.ranges}

    def form(self, number: int) -> Affine | None:
        """Return the formula that a number stands in for, if it does."""
        near = (formula + (number - known) for known, formula in self.formulas.items() if abs(number - known) <= NEAR)
        return next(near, None)

    def formula(self, number: int) -> str | None:
        """Return that formula's text, as a factor."""
        return f"({self.text(number)})" if self.form(number) else None

    def text(self, number: int) -> str:
        form = self.form(number)
        return expression_text(form, list(self.names.values())) if form else str(number)

    def value(self, number: int, sizes: Mapping[str, int]) -> int:
        form = self.form(number)
        return int(form.evaluate([sizes[name] for name in self.ranges])) if form else number

    def most(self, number: int) -> int:
        return self.value(number, {name: values[-1] for name, values in self.ranges.items()})

    def sources(self, names: Collection[str], shapes: Mapping[str, Sequence[int]]) -> dict[str, Source]:
        """Return where the launcher reads each of these sizes, among tensors of these shapes."""
        found: dict[str, Source] = {}
        for tensor, shape in shapes.items():
            for dim, form in enumerate(map(self.form, shape)):
                if form and form.linear and len(form.terms) == 1:
                    found.setdefault(
                        list(self.ranges)[min(form.iterators)], Source(tensor, dim, form.terms[0][1], form.const)
                    )
        if missing := [name for name in names if name not in found]:
            raise Inexpressible(f"the launcher reads sizes from shapes, and no dimension tells {missing[0]}")
        return {name: found[name] for name in names}
