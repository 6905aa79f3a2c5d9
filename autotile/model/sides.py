"""The sides of a product that several loops form."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from autotile.ir.formula import Number, equal
from autotile.program.program import Program


class OffGranule(Struct, frozen=True, cache_hash=True):
    """1 if the tile of a side is that of one loop alone, and cuts it elsewhere than between granules. Else 0."""

    variables: tuple[int, ...]
    extents: tuple[Number, ...]
    level: int
    granule: int

    def value(self, point: Any) -> Any:
        tiles = [point[k][self.level] for k in self.variables]
        off = ((t > 1) * (t % self.granule > 0) * (t < n) * 1 for t, n in zip(tiles, self.extents, strict=True))
        return equal(sum((tile > 1) * 1 for tile in tiles), 1) * sum(off)


def off_granules(program: Program) -> Iterator[OffGranule]:
    """For each merged side and each level of the cube. They must all be 0."""
    if not any(program.layout.merged):
        return
    for dim in (dim for dim in program.products[0].dims if dim.span.gathered):
        extents = tuple(program.band.loops[k].extent for k in dim.span.loops)
        yield from (OffGranule(dim.span.loops, extents, level, dim.pad) for level in (0, 1))
