"""A band on a target: loops, buffers and steps, with every size still a function of the tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal

from msgspec import Struct

from autotile.ir.dtypes import DType
from autotile.ir.expr import Expr, Load
from autotile.polyhedral.band import Band, Member
from autotile.polyhedral.footprint import Span
from autotile.polyhedral.regions import Box, Region
from autotile.targets.schema import Path

Tiling = tuple[tuple[int, ...], ...]  # per loop, its tile at each level, outermost first

SLOT = "slot"  # the operator that numbers the indices of a gather, by the loops that they depend on


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def round_up(a: Any, multiple: int) -> Any:
    return ceil_div(a, multiple) * multiple


class Dim(Struct, frozen=True, cache_hash=True):
    """One dimension of a buffer: the footprint of a tile rounded up to its loops' granules, then padded."""

    span: Span
    level: int
    granules: tuple[int, ...]  # of the span's loops
    pad: int = 1

    def width(self, tiles: Any) -> Any:
        """For `tiles[loop][level]`, integers or arrays."""
        sizes = {k: round_up(tiles[k][self.level], g) for k, g in zip(self.span.loops, self.granules, strict=True)}
        return round_up(self.span.width(sizes, round_up(self.span.size, math.lcm(*self.granules))), self.pad)


Shape = tuple[Dim, ...]


class Buffer(Struct, frozen=True):
    name: str
    tensor: str
    memory: str
    dtype: DType
    box: Box  # a span for each dimension of the tensor
    dims: Shape  # those that are stored
    copies: int = 1
    alloc: int = 0
    erase: int = 0

    def shape(self, tiling: Tiling) -> list[int]:
        return [int(dim.width(tiling)) for dim in self.dims]


class Action(Struct, frozen=True):
    """What an operation computes for each instance of `member`. Loads name buffers, in the band's iterators."""

    member: Member
    write: Load
    value: Expr
    reduction: str | None = None
    guard: Expr | None = None


class Route(Struct, frozen=True):
    """For each instance of `member`, an element of a transfer's near buffer and its place at the far end."""

    member: Member
    near: tuple[Expr, ...]
    far: tuple[Expr, ...]
    guard: Expr | None = None


class Step(Struct, frozen=True, kw_only=True):
    label: str
    pipe: str
    buffers: tuple[str, ...]  # all that it touches
    slot: int
    repeats: tuple[tuple[int, int], ...]  # the (loop, level) pairs around it, but those dealt to cores
    performs: Member | None = None  # the statement that takes effect here


class Move(Step, frozen=True, kw_only=True):
    """A transfer into or out of `buffers[0]`, which is its end nearer to the unit that computes."""

    path: Path
    dims: Shape
    dtype: DType
    # How it falls into bursts: one a row, fewer where rows adjoin, one an element, or blocks at no cost.
    bursts: Literal["rows", "merged", "elements", "blocks"]
    region: Region | None = None  # if the far end is DDR
    stores: bool = False
    routes: tuple[Route, ...] = ()  # a load from DDR has one only to gather by; it moves the region's box


class Operation(Step, frozen=True, kw_only=True):
    """`start + per_element x elements` cycles, once for each point of the `serial` dimensions."""

    dims: Shape
    start: Fraction
    per_element: Fraction
    serial: Shape = ()
    action: Action | None = None  # none if its result stays in a register


class Program(Struct, frozen=True):
    band: Band
    levels: tuple[str, ...]
    cores: int
    granules: tuple[int, ...]
    matrix: tuple[int, int, int] | None  # the loops m, n and k, if the band runs on the cube
    regions: tuple[Region, ...]
    flows: dict[str, list[str]]
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    zeroed: dict[str, Member]  # the cube's accumulators, each with the statement that clears it

    def whole_tile(self, loop: int) -> int:
        """The largest tile. The cube computes on padding too, so there it is the padded extent."""
        extent = self.band.loops[loop].extent
        return int(round_up(extent, self.granules[loop])) if self.matrix else extent

    def sizes(self, tiling: Tiling) -> list[int]:
        """The bytes of one copy of each buffer."""
        elements = {dims: _elements(dims, tiling) for dims in {buffer.dims for buffer in self.buffers}}
        return [elements[buffer.dims] * buffer.dtype.bits // 8 for buffer in self.buffers]


def _elements(dims: Sequence[Dim], tiling: Tiling) -> int:
    return math.prod(int(dim.width(tiling)) for dim in dims)
