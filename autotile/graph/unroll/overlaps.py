"""Finds the transfers that must keep their order because they touch the same part of a tensor in DDR."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotile.ir.affine import Affine
from autotile.ir.expr import Expr, Load

_CROWD = 32  # accesses that one cell remembers

Bounds = tuple[range, ...]


class _Access(NamedTuple):
    op: str
    bounds: Bounds
    writes: bool


class Overlaps:
    """The accesses to one tensor, in a grid whose cells are as large as the largest of them."""

    def __init__(self, cell: Sequence[int]) -> None:
        self.cell = cell
        self.cells: dict[tuple[int, ...], list[_Access]] = defaultdict(list)

    def add(self, op: str, bounds: Bounds, writes: bool) -> list[str]:
        """The earlier operations that this one follows. Those that they follow in turn may be left out."""
        earlier: dict[str, None] = {}
        reach = [range(r.start // n, (r.stop - 1) // n + 1) for r, n in zip(bounds, self.cell, strict=True)]
        for key in itertools.product(*reach) if all(bounds) else ():
            inside = tuple(
                range(max(r.start, k * n), min(r.stop, k * n + n))
                for r, k, n in zip(bounds, key, self.cell, strict=True)
            )
            known = self.cells[key]
            if len(known) >= _CROWD:  # time stays linear if one access follows them all, and stands for them
                earlier |= dict.fromkeys(access.op for access in known)
                known[:] = [_Access(op, _hull([inside, *(access.bounds for access in known)]), True)]
                continue
            conflicting = (access for access in known if (writes or access.writes) and _meet(access.bounds, inside))
            earlier |= dict.fromkeys(access.op for access in conflicting)
            if writes:
                known[:] = [access for access in known if _hull([inside, access.bounds]) != inside]
            known.append(_Access(op, inside, writes))
        return list(earlier)


def reached(element: Load, shape: Sequence[int], place: Sequence[range]) -> Bounds:
    """The box of a tensor that holds `element` wherever the variables lie in `place`."""
    box = tuple(_span(index, size, place) for index, size in zip(element.subscripts, shape, strict=True) if all(place))
    return box if all(place) and all(box) else tuple(range(0) for _ in shape)


def _span(index: Expr, size: int, place: Sequence[range]) -> range:
    if not isinstance(index, Affine):  # it is read from data
        return range(size)
    if index.plain is not None:
        low, high = (place[index.plain][end] + index.const for end in (0, -1))
    else:
        points = ((place[k][0], place[k][-1]) if index.linear else place[k] for k in index.iterators)
        values = index.evaluate(dict(zip(index.iterators, np.ix_(*points), strict=True)))
        low, high = int(np.min(values)), int(np.max(values))
    return range(max(low, 0), min(high + 1, size))


def _meet(a: Bounds, b: Bounds) -> bool:
    return all(p.start < q.stop and q.start < p.stop for p, q in zip(a, b, strict=True))


def _hull(boxes: Sequence[Bounds]) -> Bounds:
    return tuple(range(min(r.start for r in dim), max(r.stop for r in dim)) for dim in zip(*boxes, strict=True))
