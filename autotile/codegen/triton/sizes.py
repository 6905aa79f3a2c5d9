"""Sizes that are known only at launch. A program for them has a `Size` in place of each number that they decide."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from autotile.codegen.text import expression_text
from autotile.codegen.triton.helpers import HELPERS
from autotile.codegen.triton.statements import Names
from autotile.codegen.triton.values import Inexpressible
from autotile.ir.affine import ZERO, Affine, extremum, iterator
from autotile.ir.dtypes import i64
from autotile.ir.expr import Expr, apply, cast, literal
from autotile.ir.size import FUNCTIONS, Size, evaluate

FIRST_SIZE = 1 << 20  # in an expression of the sizes, they are the variables from here on


class Source(NamedTuple):
    """A dimension whose length is `times * size + more`."""

    tensor: str
    dim: int
    times: int
    more: int


class Sizes(NamedTuple):
    """With no ranges, every number is itself."""

    ranges: Mapping[str, range] = {}

    @property
    def names(self) -> dict[str, str]:
        names = Names(HELPERS)
        return {name: names.fresh(name) for name in self.ranges}

    def form(self, number: int) -> Affine | None:
        """Return a Size with the ranges as its variables, and None for any other number."""
        if not isinstance(number, Size):
            return None
        if not number.is_affine:
            raise Inexpressible(f"the bound {number} is not linear in the sizes")
        picks = {op: lambda *args, op=op: extremum(op, [ZERO + arg for arg in args]) for op in ("min", "max")}
        form: Affine = evaluate(number, {name: iterator(k) for k, name in enumerate(self.ranges)}, FUNCTIONS | picks)
        return form

    def value(self, size: Size) -> Expr:
        """Return how a kernel computes a constant that depends on the sizes."""

        def applied(op: str, *args: Any) -> Expr:
            operands = [literal(arg) if isinstance(arg, int | float) else arg for arg in args]
            if op in ("mul", "pow") and all(isinstance(arg, Affine) for arg in operands):  # it may outgrow 32 bits
                operands = [cast(arg, i64) for arg in operands]
            return apply(op, *operands)

        variables = {name: iterator(FIRST_SIZE + k) for k, name in enumerate(self.ranges)}
        found: Expr = evaluate(size, variables, {op: partial(applied, op) for op in FUNCTIONS})
        return found

    def formula(self, number: int) -> str | None:
        """Return that formula's text, as a factor."""
        return f"({self.text(number)})" if self.form(number) else None

    def text(self, number: int) -> str:
        form = self.form(number)
        return expression_text(form, list(self.names.values())) if form else str(number)

    def most(self, number: int) -> int:
        return int(evaluate(number, {name: values[-1] for name, values in self.ranges.items()}))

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
