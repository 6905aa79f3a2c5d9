"""Tells the border of a convolution, which is zero padding, from a mask, whose terms are skipped.

A window slides where a loop `h` of the result and a reduced loop `r` enter the factors that have both (the image) only
as one position `a h + b r`, and another factor (the weights) has `r` without `h`. Terms whose position lies before the
first or after the last one that the sum reads are the border, if the window has fewer taps than there are positions.

A window that is no shorter could as well be the data of a causal or banded Toeplitz product, `H[i - j] * V[j]`.
It counts only where it overhangs both ends and there are no more outputs than positions: a small image, padded.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import islpy as isl

from autotile.ir.affine import Affine
from autotile.ir.expr import Expr, iterators, walk
from autotile.ir.isl import Isl, set_text
from autotile.ir.kernel import relation_text
from autotile.ir.size import length
from autotile.polyhedral.coordinates import weighted_sums


def border(context: Isl, factors: Sequence[Expr], kept: frozenset[int], counted: isl.Set) -> isl.Set:
    """Return the points that lie in the padding, for a sum over `counted` whose result is indexed by `kept`."""
    ranges, inside = context.ranges(counted), []
    for h, r in itertools.product(sorted(kept), sorted(set(range(len(ranges))) - kept)):
        if not (steps := _steps(factors, h, r)):
            continue
        position = Affine.of(zip((h, r), steps, strict=True))
        (read,) = context.ranges(counted.apply(context.map(relation_text(len(ranges), [position]))))
        corners = [position.evaluate({h: ranges[h][i], r: ranges[r][j]}) for i in (0, -1) for j in (0, -1)]
        both_ends = min(corners) < read.start and max(corners) >= read.stop
        if length(ranges[r]) < length(read) or (both_ends and length(ranges[h]) <= length(read)):
            inside.append(f"{read.start} <= {position.text()} < {read.stop}")
    return context.set(set_text(len(ranges), inside)).complement()


def _steps(factors: Sequence[Expr], h: int, r: int) -> tuple[int, int] | None:
    """Return `a` and `b` of the position `a h + b r`, or None if these loops do not slide a window."""
    if not any(iterators(factor) & {h, r} == {r} for factor in factors):
        return None
    image = (node for factor in factors if {h, r} <= iterators(factor) for node in walk(factor))
    found = set()
    for terms in (terms for node in image if isinstance(node, Affine) for terms in weighted_sums(node)):
        a, b = terms.get(h, 0), terms.get(r, 0)
        if a or b:
            divisor = math.gcd(a, b) * (-1 if a < 0 else 1)
            found.add((a // divisor, b // divisor))
    return found.pop() if len(found) == 1 else None
