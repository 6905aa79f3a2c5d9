"""Bounds on how far apart the values of subscripts can lie within one tile, by arithmetic alone.

A bound is an expression in the tile sizes. The first `tiled` iterators move within the tile, and the rest hold still.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from autotile.ir.affine import ZERO, Affine, Floor, constant, iterator


def linear_ends(forms: Sequence[Affine], origins: Sequence[int | None]) -> tuple[list[Affine], list[Affine]]:
    """The candidates for the least and the greatest value of linear forms, relative to the tile's place.

    A tile starts at its loop's origin, or anywhere if that is None. There are none if the forms drift apart.
    """
    fixed = {k: origin for k, origin in enumerate(origins) if origin is not None}
    if len({tuple(term for term in form.terms if term[0] not in fixed) for form in forms}) > 1:
        return [], []

    def greatest(form: Affine) -> Affine:
        moving = [(k, c) for k, c in form.terms if isinstance(k, int) and k < len(origins)]
        start = constant(form.const + sum(c * fixed.get(k, 0) for k, c in moving))
        return sum(((iterator(k) - 1) * c for k, c in moving if c > 0), start)

    lows = _undominated([greatest(form * -1) for form in forms])
    return [low * -1 for low in lows], _undominated([greatest(form) for form in forms])


def _undominated(values: Sequence[Affine]) -> list[Affine]:
    """Drop each value that another is at least as large as, for all tile sizes from 1 up."""

    def never_negative(gap: Affine) -> bool:
        return all(c > 0 for _, c in gap.terms) and gap.const + sum(c for _, c in gap.terms) >= 0

    values = list(dict.fromkeys(values))
    return [value for value in values if not any(other != value and never_negative(other - value) for other in values)]


def width_by_terms(forms: Sequence[Affine], tiled: int) -> Affine | None:
    """Bound the width by taking each term at its worst. Return None unless the forms differ only by constants."""
    if any(form.terms != forms[0].terms for form in forms):
        return None
    offsets = [form.const for form in forms]
    return _change(forms[0], tiled) + max(offsets) - min(offsets) + 1


def _change(form: Affine, tiled: int) -> Affine:
    total = ZERO
    for atom, coefficient in form.terms:
        if isinstance(atom, int):
            change = iterator(atom) - 1 if atom < tiled else ZERO
        elif isinstance(atom, Floor):
            change = (_change(atom.dividend, tiled) + atom.divisor - 1) // atom.divisor
        else:
            change = sum((_change(arg, tiled) for arg in atom.args), ZERO)
        total += change * abs(coefficient)
    return total


class _Strip(NamedTuple):
    """A form is the sum of slope times iterator, plus something from `low` to `high`."""

    slopes: dict[int, Fraction]
    low: Fraction
    high: Fraction


def width_by_slopes(forms: Sequence[Affine], tiled: int) -> Affine | None:
    """Bound the width by net slopes, which is tighter if terms cancel, as in a remainder. None if the slopes differ."""
    strips = [strip for form in forms if (strip := _strip(form))]
    if len(strips) < len(forms) or any(strip.slopes != strips[0].slopes for strip in strips):
        return None
    slopes = {k: abs(slope) for k, slope in strips[0].slopes.items() if k < tiled}
    slack = max(strip.high for strip in strips) - min(strip.low for strip in strips)
    # Rounded up to a power of two, so that a product with a tile size stays small.
    scale = 1 << 10
    rise = sum(((iterator(k) - 1) * math.ceil(slope * scale) for k, slope in slopes.items()), ZERO)
    return (rise + math.floor(slack * scale)) // scale + 1


def _strip(form: Affine) -> _Strip | None:
    slopes: dict[int, Fraction] = defaultdict(Fraction)
    low = high = Fraction(form.const)
    for atom, coefficient in form.terms:
        if isinstance(atom, int):
            slopes[atom] += coefficient
        elif isinstance(atom, Floor) and (inner := _strip(atom.dividend)):
            factor = Fraction(coefficient, atom.divisor)
            for k, slope in inner.slopes.items():
                slopes[k] += slope * factor
            ends = (inner.low - atom.divisor + 1) * factor, inner.high * factor
            low, high = low + min(ends), high + max(ends)
        else:
            return None
    return _Strip({k: slope for k, slope in slopes.items() if slope}, low, high)
