"""The polynomials of a model are built once for each outline, and then serve every size that has that outline.

They are built from nothing but the outline, which is also their key. So they cannot depend on who asked first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple, TypeVar

from autotile.model.algebra import Given, Monomial, Poly, Term, Terms, last_term, mask_of, of_term
from autotile.model.measures import Measures
from autotile.model.outline import Outline, Outliner, Parameter
from autotile.program.program import Program
from autotile.recent import Recent
from autotile.targets.schema import Target

_Built = TypeVar("_Built")
_Build = Callable[[Program, Measures, Target, Terms], _Built]


class Template(NamedTuple):
    outline: Outline
    built: dict[_Build[Any], tuple[Any, Mapping[int, Term]]]  # each with its terms. Two threads may build the same


_RECENT = Recent[Template](most=1 << 12, weight=lambda template: 8 + len(template.outline.program.steps))


class Templates:
    """Those of one band."""

    def __init__(self, cached: bool) -> None:
        """A `cached` one has the same values, but its terms are numbered as the band that built it met them."""
        self._cached, self._outliner, self._terms = cached, Outliner(), _OpenTerms()

    def of(self, program: Program, measures: Measures, target: Target) -> Template:
        new = Template(self._outliner.outline(program, measures, target), {})
        # It keeps its own outline, since the model tells a band's paths apart by identity.
        return new._replace(built=_RECENT.get(new.outline, lambda: new).built) if self._cached else new

    def built(
        self, build: _Build[_Built], template: Template, target: Target, terms: Terms
    ) -> tuple[_Built, Callable[[Poly], Poly]]:
        """Return what `build` makes of the outline, and a function that gives each of its polynomials in `terms`."""
        outline, known = template
        if build not in known:
            known[build] = build(outline.program, outline.measures, target, self._terms), self._terms.terms
        built, open_terms = known[build]
        return built, terms.kept(id(open_terms), partial(_Sized, open_terms, terms, self._outliner.fill))


class _OpenTerms(Terms):
    """Of an outline. No term is a constant, unless it has neither variables nor parameters."""

    def known(self, term: Term) -> Poly | None:
        if isinstance(term, Given) and term.summed == (0,):
            return Poly()
        numbers = isinstance(term, Given) and Parameter not in map(type, (*term.summed, term.bottom))
        return super().known(term) if numbers else None


class _Sized(dict[Monomial, tuple[Monomial, int, int]]):
    """Gives a template's polynomials in the terms of one size. Most terms keep their numbers, and so need no work.

    It maps a monomial of the others to what that is there: a monomial, times a ratio.
    """

    def __init__(self, open_terms: Mapping[int, Term], terms: Terms, fill: Callable[[Term], Term]) -> None:
        self.open_terms, self.terms, self.fill, self[0] = open_terms, terms, fill, (0, 1, 1)
        self.unseen, self.changed = -1, 0  # masks of terms

    def __missing__(self, monomial: Monomial) -> tuple[Monomial, int, int]:
        last = of_term(last_term(monomial))
        (a, top, bottom), (b, times, over) = self[last], self[monomial - last]
        found = self[monomial] = a + b, top * times, bottom * over
        return found

    def _learn(self, number: int) -> None:
        poly = self.terms(self.fill(self.open_terms[number]), number)
        self.unseen &= ~mask_of(number)
        if of_term(number) not in poly.parts:
            self.changed |= mask_of(number)
            self[of_term(number)] = *next(iter(poly.parts.items()), (0, 0)), poly.denominator

    def __call__(self, poly: Poly) -> Poly:
        every = reduce(or_, poly.parts, 0)
        while unseen := every & self.unseen:
            self._learn(last_term(unseen))
        if not every & (changed := self.changed):
            return poly
        sized, parts = [self[monomial & changed] for monomial in poly.parts], dict[Monomial, int]()
        scale = math.lcm(*[bottom for _, _, bottom in sized])
        for (monomial, c), (instead, top, bottom) in zip(poly.parts.items(), sized, strict=True):
            if top:
                monomial += instead - (monomial & changed)
                parts[monomial] = parts.get(monomial, 0) + c * top * (scale // bottom)
        return Poly(parts, poly.denominator * scale)
