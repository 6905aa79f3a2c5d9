"""The instances of a statement that fall in one tile, and the part of a tensor that the tile reaches."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from autotile.ir.affine import Affine
from autotile.ir.isl import IN, Isl, inequalities
from autotile.polyhedral.band import Member
from autotile.polyhedral.footprint import Span

Place = Sequence[range]  # a tile: the values of each loop of the band, then of each outer loop
Coordinates = dict[int, Any]  # for each of them an integer, or an array with an entry for each instance


def grid(place: Place, loops: Iterable[int]) -> Coordinates:
    """Open arrays, one axis for each of `loops`."""
    loops = list(loops)
    axes = np.ix_(*(np.arange(place[k].start, place[k].stop) for k in loops))
    return {k: values.start for k, values in enumerate(place)} | dict(zip(loops, axes, strict=True))


def bounds(form: Affine, place: Place) -> tuple[int, int]:
    """The least and the greatest value over a tile."""
    if not form.linear:
        values = form.evaluate(grid(place, sorted(form.iterators)))
        return int(np.min(values)), int(np.max(values))
    low = high = form.const
    for k, c in form.terms:
        assert isinstance(k, int)
        first, last = c * place[k].start, c * (place[k].stop - 1)
        low, high = low + min(first, last), high + max(first, last)
    return low, high


def span_of(span: Span, place: Place) -> range:
    """Clamped to the tensor."""
    if not span.pieces:
        return range(span.size)
    ends = [bounds(form, place) for form in span.forms if isinstance(form, Affine)]
    return range(max(min(low for low, _ in ends), 0), min(max(high for _, high in ends) + 1, span.size))


class Instances:
    def __init__(self) -> None:
        self.isl = Isl()
        self._conditions: dict[object, list[tuple[Affine, ...]]] = {}

    def conditions(self, member: Member) -> list[tuple[Affine, ...]]:
        """The statement's domain in the band's iterators: alternatives of expressions that are at least 0."""
        key = (member.statement.domain, member.iterators, member.schedule)
        if key not in self._conditions:
            # A row of a skewed schedule that no iterator was solved for still ties the instance to one tile.
            ties = [
                row.substitute(member.iterators) - Affine(((k, 1),)) for k, row in enumerate(member.schedule) if row
            ]
            self._conditions[key] = [
                (
                    *(side.substitute(member.iterators) for side in part),
                    *(t * s for t in ties if t.terms for s in (1, -1)),
                )
                for part in inequalities(self.isl.set(member.statement.domain), IN)
            ]
        return self._conditions[key]

    def fills(self, member: Member, place: Place) -> bool:
        """Whether every point of the tile, along the loops that the statement has, is an instance."""
        if member.statement.rectangular and not self._skewed(member):
            pairs = zip(member.iterators, member.statement.ranges, strict=True)
            return all(
                own.start <= place[k].start and place[k].stop <= own.stop for i, own in pairs for k in i.iterators
            )
        return any(
            all(side.linear and bounds(side, place)[0] >= 0 for side in part) for part in self.conditions(member)
        )

    @staticmethod
    def _skewed(member: Member) -> bool:
        rows = [row for row in member.schedule if row]
        return any(row.plain is None or row.const for row in rows) or len(set(rows)) < len(rows)

    @staticmethod
    def every(place: Place, loops: Sequence[int]) -> Coordinates:
        points = grid(place, loops)
        flat = [values.ravel() for values in np.broadcast_arrays(*(points[k] for k in loops))]
        return points | dict(zip(loops, flat, strict=True))

    def listed(self, member: Member, place: Place) -> Coordinates:
        """In the order of the band's loops. The key -1 numbers them, so that there is always one array."""
        loops = [k for k, row in enumerate(member.schedule) if row]
        points, shape = grid(place, loops), [len(place[k]) for k in loops]
        inside = np.zeros(shape, bool)
        for part in self.conditions(member):
            holds = np.ones(shape, bool)
            for side in part:
                holds &= side.evaluate(points) >= 0
            inside |= holds
        found = np.argwhere(inside)
        return (
            points | {k: found[:, axis] + place[k].start for axis, k in enumerate(loops)} | {-1: np.arange(len(found))}
        )

    @staticmethod
    def count(points: Coordinates) -> int:
        return len(points[-1])
