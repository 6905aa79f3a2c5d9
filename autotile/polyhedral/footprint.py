"""How far a tile reaches along each dimension of a tensor, as a function of the tile's sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import islpy as isl
from msgspec import Struct

from autotile.ir.affine import Affine, iterator
from autotile.ir.expr import Expr, iterators
from autotile.ir.formula import smaller, where
from autotile.ir.isl import PARAM, Isl, affine_of, inequalities, next_question, space
from autotile.polyhedral.band import Band
from autotile.polyhedral.widths import linear_ends, width_by_slopes, width_by_terms

# Limits in elements. With a longer stride or wrap-around, one transfer per index beats one for the box around them.
_MAX_STRIDE, _MAX_WRAP = 128, 2048


class Piece(Struct, frozen=True):
    """`value`, for the tile sizes at which every one of `conditions` is at least 0."""

    conditions: tuple[Affine, ...]
    value: Affine


class Span(Struct, frozen=True, cache_hash=True, gc=False):
    """One dimension of a footprint. It bounds the subscripts `forms` over a tile that starts anywhere."""

    size: int  # of the tensor's dimension
    forms: tuple[Expr, ...]
    loops: tuple[int, ...]
    pieces: tuple[Piece, ...]  # over the tile sizes of `loops`; none if nothing bounds the dimension
    gathered: bool = False  # each index gets a separate slot in the buffer: it is read from data, or jumps far
    leader: int | None = None  # a gathered dimension with all of this one's loops, whose slots this one shares
    exact: bool = True  # False if isl ran out of steps, so that the width is an upper bound

    def width(self, tiles: Any, limit: int | None = None) -> Any:
        """Return the width for `tiles[loop]`, integers or arrays, capped at `limit` or else at the tensor's size."""
        sizes = [tiles[loop] for loop in self.loops]
        if self.gathered:
            return math.prod(sizes)
        if not self.pieces:
            return self.size
        width = self.pieces[-1].value.evaluate(sizes)
        for piece in self.pieces[:-1]:
            holds: Any = True
            for condition in piece.conditions:
                holds = holds & (condition.evaluate(sizes) >= 0)
            width = where(holds, piece.value.evaluate(sizes), width)
        return smaller(width, self.size if limit is None else limit)


class Footprints:
    def __init__(self, context: Isl) -> None:
        self.isl = context
        self._spans: dict[object, Span] = {}

    def span(self, band: Band, size: int, forms: tuple[Expr, ...], may_gather: bool) -> Span:
        """Return the span of the subscripts `forms`, which are in the band's iterators."""
        key = (band.loops, size, forms, may_gather)
        if (span := self._spans.get(key)) is None:
            span = self._spans[key] = self._span(band, size, forms, may_gather)
        return span

    def _span(self, band: Band, size: int, forms: tuple[Expr, ...], may_gather: bool) -> Span:
        used = sorted({k for form in forms for k in iterators(form)})
        loops = tuple(k for k in used if k < len(band.loops))
        affine = [form for form in forms if isinstance(form, Affine)]
        if len(affine) < len(forms):
            gathered = len(forms) == 1 and may_gather
            return Span(size, forms, loops if gathered else (), (), gathered)

        # Renumbered and shifted, most dimensions of a kernel are the same question to isl.
        renumbered = {k: iterator(place) for place, k in enumerate(used)}
        ends = [pick(group, key=lambda form: form.const) for group in _by_terms(affine) for pick in (min, max)]
        shapes = tuple(dict.fromkeys(form.substitute(renumbered) - ends[0].const for form in ends))
        uniform = all(form.linear and form.terms == affine[0].terms for form in affine)
        fixed = [k for k in loops if band.loops[k].whole and not band.loops[k].ragged and not uniform]
        origins = tuple(band.loops[k].start if k in fixed else None for k in loops)
        key = ("footprint", shapes, origins, len(used))
        if key not in self.isl.answers:
            self.isl.answers[key] = self._pieces(shapes, origins, len(used))
        pieces, exact = self.isl.answers[key]
        span = Span(size, forms, loops if pieces else (), pieces, exact=exact)
        # Where two neighbours can lie far apart, as at the seam of a modulo, a box would be mostly gaps.
        most = _MAX_WRAP if not affine[0].linear else _MAX_STRIDE if len(loops) == 1 else size
        if may_gather and len(forms) == 1 and span.loops and span.width(dict.fromkeys(loops, 2)) > most:
            return Span(size, forms, loops, (), gathered=True, exact=exact)
        return span

    def _pieces(
        self, forms: Sequence[Affine], origins: Sequence[int | None], count: int
    ) -> tuple[tuple[Piece, ...], bool]:
        """Return the pieces of the width, and whether they are exact rather than an upper bound."""
        if all(form.linear for form in forms):
            lows, highs = linear_ends(forms, origins)
            return tuple(_between(low, high, lows, highs) for low in lows for high in highs), True
        if (pieces := self.isl.attempt(lambda: self._widest(forms, origins, count), forms)) is not None:
            return pieces, True
        by_terms, by_slopes = width_by_terms(forms, len(origins)), width_by_slopes(forms, len(origins))
        if by_terms and by_slopes:
            return (Piece((by_slopes - by_terms,), by_terms), Piece((), by_slopes)), False
        return tuple(Piece((), width) for width in (by_terms, by_slopes) if width), False

    def _widest(self, forms: Sequence[Affine], origins: Sequence[int | None], count: int) -> tuple[Piece, ...]:
        """Return the largest difference between two subscripts in one tile, plus 1. Outer loops are held fixed."""
        tiled = len(origins)
        corner = [f"o{k}" if k >= tiled or origins[k] is None else str(origins[k]) for k in range(count)]
        inside = [f"{corner[k]} <= i{k} < {corner[k]} + t{k}" for k in range(tiled)]
        inside += [f"i{k} = o{k}" for k in range(tiled, count)]
        touched = " or ".join(f"x = {form.text()}" for form in forms)
        constraints = " and ".join([*inside, f"({touched})"])
        quantified = f"exists {space(count)[1:-1]} : {constraints}" if count else constraints
        footprint = self.isl.map(f"{space(tiled, 't')} -> {{ {space(count, 'o')} -> [x] : {quantified} }}")
        widest = reach(footprint)
        pieces: list[Piece] = []
        for sizes, value in widest.get_pieces() if widest else ():
            pieces += [Piece(part, affine_of(value, PARAM)) for part in inequalities(sizes, PARAM)]
        return tuple(pieces)


def _between(low: Affine, high: Affine, lows: Sequence[Affine], highs: Sequence[Affine]) -> Piece:
    """Return the piece of the width in which `low` is the least subscript and `high` the greatest."""
    conditions = [other - low for other in lows if other != low] + [high - other for other in highs if other != high]
    return Piece(tuple(conditions), high - low + 1)


def _by_terms(forms: Sequence[Affine]) -> list[list[Affine]]:
    found: dict[object, list[Affine]] = {}
    for form in forms:
        found.setdefault(form.terms, []).append(form)
    return list(found.values())


def reach(footprint: isl.Map) -> isl.PwAff | None:
    """Return the most elements that a footprint spans anywhere. It maps each tile's origin to a subscript's values.

    Return None if there is no bound. Both the buffers of plans and the shapes of `autotile regions` use it.
    """
    differences = footprint.reverse().apply_range(footprint).deltas().coalesce()
    try:
        widest = differences.dim_max(0).coalesce()
    except isl.Error:
        next_question(footprint.get_ctx())  # raises if the real cause was running out of steps
        return None
    return None if widest.involves_nan() else widest.add_constant_val(isl.Val.one(footprint.get_ctx()))
