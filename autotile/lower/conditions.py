"""Affine conditions over a tile: which of them always hold, which become bounds, and which stay as a mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from autotile.ir.affine import ZERO, Affine, Floor, extremum, iterator
from autotile.ir.expr import Expr, apply
from autotile.ir.intervals import Ranges
from autotile.ir.isl import IN, Isl, inequalities
from autotile.polyhedral.band import Member

Cases = Sequence[Sequence[Affine]]  # a condition: in one of the cases, every expression is at least 0


def monotone(form: Affine, ranges: Ranges) -> bool:
    """Whether the form only rises, or only falls, with each of the variables."""
    signs = {pair for pair in _signs(form, True) if pair[0] in ranges}
    return len(signs) == len(dict(signs))


def _signs(form: Affine, rising: bool) -> set[tuple[int, bool]]:
    found: set[tuple[int, bool]] = set()
    for atom, coefficient in form.terms:
        sign = rising == (coefficient > 0)
        if isinstance(atom, int):
            found.add((atom, sign))
        else:
            found = found.union(*(_signs(a, sign) for a in ([atom.dividend] if isinstance(atom, Floor) else atom.args)))
    return found


def instances(context: Isl, member: Member) -> Cases:
    """Return the statement's domain in the band's loops."""
    key = ("instances", member.statement.domain, member.iterators, member.schedule)
    if key not in context.answers:
        # A row of a skewed schedule that no iterator was solved for still ties the instance to one tile.
        ties = [row.substitute(member.iterators) - iterator(k) for k, row in enumerate(member.schedule) if row]
        both_ways = [tie * sign for tie in ties if tie.terms for sign in (1, -1)]
        cases = inequalities(context.set(member.statement.domain), IN)
        context.answers[key] = [[*(side.substitute(member.iterators) for side in case), *both_ways] for case in cases]
    found: Cases = context.answers[key]
    return found


def restricted(axes: Ranges, cases: Cases, holds: Callable[[Affine], bool]) -> tuple[Ranges, Expr | None]:
    """Return the axes, narrowed by the conditions on one of them alone, and a mask for the other conditions."""
    cases = [[side for side in dict.fromkeys(case) if not holds(side)] for case in cases]
    if len(cases) != 1:
        return axes, as_mask(cases)
    narrowed, left = dict(axes), []
    for side in cases[0]:
        k = min(side.iterators & axes.keys(), default=None)
        step = 0 if k is None else dict(side.terms).get(k, 0)
        if k is None or (rest := side - iterator(k) * step).iterators & axes.keys():
            left.append(side)
        elif step > 0:
            narrowed[k] = extremum("max", [narrowed[k][0], (rest // step) * -1]), narrowed[k][1]
        else:
            narrowed[k] = narrowed[k][0], extremum("min", [narrowed[k][1], rest // -step + 1])
    return narrowed, as_mask([left])


def as_mask(cases: Cases) -> Expr | None:
    """Return the condition as an expression, or None if it always holds."""
    if not all(cases):
        return None
    tests = [reduce(partial(apply, "and"), map(_at_least_zero, case)) for case in cases]
    return reduce(partial(apply, "or"), tests) if tests else apply("lt", ZERO, ZERO)


def _at_least_zero(side: Affine) -> Expr:
    rising = Affine(tuple(term for term in side.terms if term[1] > 0), max(side.const, 0))
    return apply("ge", rising, rising - side)
