"""Projects a domain that is not a box onto some of its loops, and turns the result into a condition on a value."""

from __future__ import annotations

import random
from collections.abc import Collection, Sequence

import islpy as isl
import numpy as np

from autotile.ir.affine import ZERO
from autotile.ir.expr import Expr, Op, apply, cast, combined
from autotile.ir.isl import IN, SET, contains, inequalities
from autotile.ir.size import evaluate, length, symbols_in

_SAMPLES = 256


def shadow(domain: isl.Set, loops: Collection[int]) -> isl.Set:
    """The points that agree with some point of the domain in these loops."""
    domain = domain.coalesce()  # a bound with a min or a max comes in pieces, which hide its constraints
    for k in range(domain.dim(SET)):
        if k not in loops:
            domain = domain.eliminate(SET, k, 1)
    return domain


def condition(points: isl.Set, context: isl.Set) -> Expr | None:
    """Return a condition that tells `points` from the rest of `context`, or None if there is no rest."""
    if context.is_subset(points):
        return None
    parts = inequalities(points.compute_divs().coalesce().gist(context).coalesce(), IN)
    tests = [[apply("ge", side, ZERO) for side in part] for part in parts] or [[apply("lt", ZERO, ZERO)]]
    return combined("or", (combined("and", part) for part in tests))


def zero_outside(value: Expr, points: isl.Set, context: isl.Set) -> Expr:
    """The value at `points`, and 0 in the rest of `context`."""
    test = condition(points, context)
    return Op("select", (test, value, cast(ZERO, value.dtype)), value.dtype) if test else value


def density(domain: isl.Set, box: Sequence[range]) -> float:
    """Roughly what share of the box the domain fills, from a fixed sample: isl takes seconds to count points."""
    sizes = {s.name: s.ends[1] for s in symbols_in(end for values in box for end in (values.start, values.stop))}
    sides = [(evaluate(values.start, sizes), evaluate(length(values), sizes)) for values in box]
    draw = random.Random(0).random
    points = [np.array([start + int(draw() * count) for _ in range(_SAMPLES)]) for start, count in sides]
    return float(contains(domain, points).mean())
