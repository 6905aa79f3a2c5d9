"""Chooses the axes of a temporary that holds a value for every iteration of the loops that it depends on.

Loops that only ever appear in one combination, as `2 * h + r` does in a convolution, share one axis.
The temporary is then an image, and not a copy of every window.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from autotile.ir.affine import Affine, Extremum, Floor, constant, iterator
from autotile.ir.expr import Expr, iterators, loads, walk
from autotile.ir.size import between, length


class Axis(Struct, frozen=True):
    weights: dict[int, int]  # the coefficient of each loop; they have no common divisor
    values: range  # the range of the weighted sum
    longest: int  # the longest loop, which names the axis and has a positive weight

    @property
    def subscript(self) -> Affine:
        return Affine.of(self.weights.items(), -self.values.start)

    def loops_at(self, subscript: Affine) -> dict[int, Affine]:
        """Values of the loops that give this subscript. They may lie outside the loops' ranges."""
        divisor, multiples = 0, dict[int, int]()
        for loop, weight in self.weights.items():
            divisor, old, new = _bezout(divisor, weight)
            multiples = {k: c * old for k, c in multiples.items()} | {loop: new}
        return {k: (subscript + self.values.start) * (c * divisor) for k, c in multiples.items()}


def axes_of(value: Expr, ranges: Sequence[range], depth: int) -> list[Axis]:
    """Return the axes in the order of the largest tensor read, so that a copy transposes nothing.

    The `depth` outermost loops never share an axis.
    """
    sums = [terms for node in walk(value) if isinstance(node, Affine) for terms in weighted_sums(node)]
    alike: dict[object, dict[int, int]] = defaultdict(dict)
    for loop in sorted(iterators(value)):
        column = [terms.get(loop, 0) for terms in sums]
        weight = math.gcd(*column) * (1 if next(filter(None, column)) > 0 else -1)
        alike[loop if loop < depth else tuple(c // weight for c in column)][loop] = weight
    axes = []
    for weights in alike.values():
        apart = [Axis({k: 1}, ranges[k], k) for k in sorted(weights, key=lambda k: -abs(weights[k]))]
        shared = _axis(weights, ranges)
        overlap = shared.values.stop - shared.values.start < math.prod(length(axis.values) for axis in apart)
        axes += [shared] if overlap else apart

    largest = sorted(loads(value), key=lambda load: -math.prod(length(ranges[k]) for k in iterators(load)))
    places = {k: dim for load in largest[:1] for dim, index in enumerate(load.subscripts) for k in iterators(index)}
    return sorted(axes, key=lambda axis: places.get(axis.longest, -1))


def nest_over(axes: Sequence[Axis], ranges: Sequence[range], depth: int) -> tuple[list[Axis], list[Affine]]:
    """Return the axes that need new loops inside the `depth` outermost, and the old loops in terms of the new."""
    inner = [axis for axis in axes if axis.longest >= depth]
    places = {k: iterator(k) if k < depth else constant(values.start) for k, values in enumerate(ranges)}
    for position, axis in enumerate(inner, depth):
        places |= axis.loops_at(iterator(position))
    return inner, list(places.values())


def _axis(weights: dict[int, int], ranges: Sequence[range]) -> Axis:
    longest = max(weights, key=lambda k: length(ranges[k]))
    divisor = math.gcd(*weights.values()) * (1 if weights[longest] > 0 else -1)
    weights = {k: weight // divisor for k, weight in weights.items()}
    low, high = (sum(pick(c * ranges[k][0], c * ranges[k][-1]) for k, c in weights.items()) for pick in (min, max))
    return Axis(weights, between(low, high + 1), longest)


def weighted_sums(form: Affine) -> Iterator[dict[int, int]]:
    """Yield each linear part of the form, including those inside divisions, minima and maxima."""
    yield {atom: c for atom, c in form.terms if isinstance(atom, int)}
    for atom, _ in form.terms:
        for inner in [atom.dividend] if isinstance(atom, Floor) else atom.args if isinstance(atom, Extremum) else ():
            yield from weighted_sums(inner)


def _bezout(a: int, b: int) -> tuple[int, int, int]:
    """`(g, x, y)` with `a x + b y = g`, the greatest common divisor or its negative."""
    if not b:
        return a, 1, 0
    divisor, x, y = _bezout(b, a % b)
    return divisor, y, x - a // b * y
