"""Finds the transfers that must keep their order because they touch the same part of a tensor in DDR."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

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
                earlier |= dict.fromkeys(own.op for own in known)
                known[:] = [_Access(op, _hull([inside, *(own.bounds for own in known)]), True)]
                continue
            earlier |= dict.fromkeys(own.op for own in known if (writes or own.writes) and _meet(own.bounds, inside))
            if writes:
                known[:] = [own for own in known if _hull([inside, own.bounds]) != inside]
            known.append(_Access(op, inside, writes))
        return list(earlier)


def _meet(a: Bounds, b: Bounds) -> bool:
    return all(p.start < q.stop and q.start < p.stop for p, q in zip(a, b, strict=True))


def _hull(boxes: Sequence[Bounds]) -> Bounds:
    return tuple(range(min(r.start for r in own), max(r.stop for r in own)) for own in zip(*boxes, strict=True))
