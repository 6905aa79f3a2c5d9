"""A band on a target: loops, buffers and steps, with every size still a function of the tiles."""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct

from autotile.ir.affine import constant, iterator
from autotile.ir.dtypes import DType, i32
from autotile.ir.expr import Expr, Load, Op
from autotile.ir.formula import ceil_div, round_up
from autotile.ir.mapping import BandMapping, Layout
from autotile.ir.residence import Residence
from autotile.ir.size import scalar
from autotile.ir.space import Scratch
from autotile.ir.tile_program import Method
from autotile.polyhedral.band import Band, Member
from autotile.polyhedral.footprint import Span
from autotile.polyhedral.occupancy import Occupancy
from autotile.polyhedral.pages import Pages
from autotile.polyhedral.regions import Box, Region
from autotile.polyhedral.strips import Strip
from autotile.targets.schema import Path, Vector, exact

# A value for each variable of a band with n loops: n tuples of tiles, outermost level first; then n numbers of
# parts, which matter only for `Program.shared` loops; then any that the solver adds.
Point = tuple[tuple[int, ...], ...]

TileLoop = tuple[int, int]  # a loop of the band, and a level
PART = -1  # the level above all tiles: the parts in which a loop is dealt to the cores

PIECE = 2  # in a mixed band, the level of the vector unit. Its tiles lie directly within those of level 0

SLOT = "slot"  # the operator that numbers the points of some loops within a tile. Its last operand is the level


def slot_of(loops: Iterable[int], level: int) -> Op:
    return Op(SLOT, (*map(iterator, loops), constant(level)), i32)


class Trips(Struct, frozen=True, cache_hash=True, gc=False):
    """How many tiles of one level lie in one of the level above. Above level 0 is a part, if `parts` is given."""

    loop: int
    level: int
    extent: int
    parts: int | None = None
    sharing: int = 0  # for pieces: among how many cores those of an outermost tile are shared

    @property
    def variables(self) -> tuple[int, ...]:
        return (self.loop,) if self.parts is None else (self.loop, self.parts)

    def value(self, point: Any) -> Any:
        """Return the count at `point[variable][level]`, which holds integers or arrays."""
        tiles, parts = point[self.loop], 1 if self.parts is None else point[self.parts][0]
        if self.sharing:
            return ceil_div(ceil_div(tiles[0], tiles[self.level]), self.sharing)
        if self.level > 0:
            return ceil_div(tiles[self.level - 1], tiles[self.level])
        return parts if self.level == PART else ceil_div(ceil_div(self.extent, tiles[0]), parts)


class Dim(Struct, frozen=True, cache_hash=True, gc=False):
    """One dimension of a buffer: the footprint of a tile rounded up to its loops' granules, then padded."""

    span: Span
    level: int
    granules: tuple[int, ...]  # of the span's loops
    pad: int = 1

    def width(self, tiles: Any) -> Any:
        """Return the width for `tiles[loop][level]`, which holds integers or arrays."""
        sizes = {k: round_up(tiles[k][self.level], g) for k, g in zip(self.span.loops, self.granules, strict=True)}
        granule = self.granules[0] if len(self.granules) == 1 else math.lcm(*self.granules)
        return round_up(self.span.width(sizes, round_up(self.span.size, granule)), self.pad)


Shape = tuple[Dim, ...]
# How an operation is done: by the vector unit's own instruction, as a tree of elementwise ones, or by the scalar unit.
Bursts = Literal["rows", "merged", "elements", "pieces", "blocks"]


class Buffer(Struct, frozen=True, gc=False):
    name: str
    tensor: str
    memory: str
    dtype: DType
    box: Box  # a span for each dimension of the tensor
    dims: Shape  # the dimensions as they are stored
    transposed: bool = False  # `dims` are in the reverse of the box's order
    packed: tuple[TileLoop, ...] = ()  # it holds a tile for each iteration of these
    copies: int = 1
    flexible: bool = False  # the solver may make do with one copy
    alloc: int = 0  # the lifetime with one copy. With more, the buffer lives throughout
    erase: int = 0
    in_scratch: bool = False  # it takes its bytes from the scratch of its memory
    align: int = 1  # of the start of each tile in it, where padding its rows does not see to that

    def tile_bytes(self, elements: Any) -> Any:
        return round_up(elements * self.dtype.bits // 8, self.align)


class Action(Struct, frozen=True, gc=False):
    """What an operation computes for each instance of `member`. Loads name buffers, in the band's iterators."""

    member: Member
    write: Load
    value: Expr
    reduction: str | None = None
    guard: Expr | None = None


class Route(Struct, frozen=True, gc=False):
    """For each instance of `member`, an element of a transfer's near buffer and its place at the far end."""

    member: Member
    near: tuple[Expr, ...]
    far: tuple[Expr, ...]
    guard: Expr | None = None


class Step(Struct, frozen=True, kw_only=True, gc=False):
    label: str
    pipe: str
    buffers: tuple[str, ...]  # all that it touches
    slot: int
    around: frozenset[TileLoop]  # it runs for each iteration of these
    performs: Member | None = None  # the statement that takes effect here
    stage: int | None = None  # of a mixed band
    turns: int | None = None  # the loop at whose pieces the vector cores take turns
    masks: bool = False  # it runs only in the tiles that an edge of the band's strip passes through


class Move(Step, frozen=True, kw_only=True):
    """A transfer into or out of `buffers[0]`, which is its end nearer to the unit that computes."""

    path: Path
    dims: Shape
    dtype: DType
    # How it falls into bursts: one a row, fewer where rows adjoin, one an element, one for each aligned piece
    # of a row, or blocks at no cost.
    bursts: Bursts
    region: Region | None = None  # if the far end is DDR
    stores: bool = False
    routes: tuple[Route, ...] = ()  # a load from DDR has one only to gather by; it moves the region's box
    hoisted: tuple[TileLoop, ...] = ()  # the loops that it is moved above, outermost first
    combines: str | None = None  # an atomic store of partial results: the reduction that joins them to those in DDR
    partial: str | None = None  # a store of partial results to the workspace: the reduction that is to join them
    ring: bool = False  # its far end is a ring in DDR
    pages: Pages | None = None  # it gathers a page at a time, and not a row
    crosses: bool = False  # between the cube and the vector unit, by a ring or not

    @property
    def adds_to_contents(self) -> bool:
        """Whether it is the atomic store of a statement that is marked so, and not only of a reduction's parts."""
        return self.stores and self.region is not None and self.region.combines is not None


class Operation(Step, frozen=True, kw_only=True):
    """`start + per_element x elements` cycles, once for each point of the `serial` dimensions."""

    dims: Shape
    start: Fraction
    per_element: Fraction
    serial: Shape = ()
    member: Member | None = None  # whose work it is
    action: Action | None = None  # none if its result stays in a register
    rescales: bool = False  # it keeps an online softmax in step, and belongs to no statement
    mirrors: Box | None = None  # it copies what a statement wrote into another buffer of that tensor, within this box
    occupancy: Occupancy | None = None  # in a band that has one: its runs along the loops that are in sequence
    method: Method = "vector"
    on_cube: bool = False


def fill_step(unit: Vector, name: str, dims: Shape, dtype: DType, slot: int, around: frozenset[TileLoop]) -> Operation:
    """Return the step that fills a buffer with its value in `Program.cleared`."""
    return Operation(
        label=f"{name} = fill()",
        pipe=unit.pipe,
        buffers=(name,),
        slot=slot,
        around=around,
        dims=dims,
        start=exact(unit.start),
        per_element=unit.per_element("fill", dtype.bits),
    )


class InPlace(Struct, frozen=True):
    """The operation of this step may write its result over an operand, if each has one copy."""

    step: int
    operand: int
    result: int


class Stage(Struct, frozen=True):
    """What one unit does in its turn, in a tile of a mixed band."""

    members: tuple[Member, ...]
    matrix: tuple[int, int, int] | None  # the loops m, n and k, if the stage runs on the cube
    loops: tuple[int, ...]  # that it tiles further, outermost first


class Program(Struct, frozen=True, dict=True):
    band: Band
    mapping: BandMapping  # that it was built from
    levels: tuple[str, ...]
    cores: int
    granules: tuple[int, ...]
    matrix: tuple[int, int, int] | None  # the loops m, n and k, if the band runs on the cube
    sides: tuple[tuple[int, ...], tuple[int, ...]]  # the loops that could form m, and n
    regions: tuple[Region, ...]
    flows: dict[str, list[str]]
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    in_place: tuple[InPlace, ...]
    zeroed: dict[str, Member]  # the cube's accumulators, each with the statement that clears it
    foldable: bool  # whether `Layout.folded` changes anything
    cleared: dict[str, float] = {}  # accumulators that start each part at this value, and not from DDR
    shared: frozenset[int] = frozenset()  # loops dealt in parts. Others go tile by tile if parallel, else not at all
    scratch: tuple[Scratch, ...] = ()  # each term has a buffer that belongs to no tensor
    stages: tuple[Stage, ...] = ()  # of a mixed band. `matrix` is then its first product's
    rings: tuple[Buffer, ...] = ()  # in DDR, for each core
    equal: frozenset[int] = frozenset()  # loops of a mixed band that have one tile at both of the cube's levels
    single: frozenset[int] = frozenset()  # loops that have tiles of 1 for `Layout.rowwise`
    carried: frozenset[str] = frozenset()  # buffers that take one copy, since each tile reads what the last one stored
    relayed: frozenset[str] = frozenset()  # buffers whose transfers overlap the next product, though they have one copy
    operators: frozenset[str] = frozenset()  # of its vector instructions, which may reserve memory
    fills: tuple[Member, ...] = ()  # fills that an earlier band must run, so that atomic stores find them done
    strip: Strip | None = None  # for `Layout.skips`
    occupancy: Occupancy | None = None  # of a recurrence that is skewed or triangular, or runs in wavefronts
    residence: Residence = Residence()  # of the whole kernel
    miss_share: Fraction | None = None  # of a product's reads, where the band's loops do not show their reuse

    @property
    def layout(self) -> Layout:
        return self.mapping.layout

    @property
    def dense(self) -> tuple[int, ...]:
        """The loops that form a dense row."""
        return self.band.numbered(self.layout.dense_row)

    @cached_property
    def tied(self) -> tuple[int, ...]:
        """The loops of its strip. Their tiles are never dealt in parts, and no load leaves them."""
        return self.strip.loops if self.strip else ()

    @property
    def takes_turns(self) -> bool:
        """Whether its jobs differ in length, so that the cores take turns at them, and not a run each."""
        return bool(self.band.ragged or self.strip or self.layout.wavefronts)

    @property
    def multiplied(self) -> tuple[int, ...]:
        """The loops that one product instruction covers."""
        merged = (k for side, on in zip(self.sides, self.layout.merged, strict=True) if on for k in side)
        later = (k for stage in self.stages for k in stage.matrix or ())
        return tuple(dict.fromkeys([*(self.matrix or ()), *merged, *later]))

    @cached_property
    def products(self) -> list[Operation]:
        """The cube's operations. Their buffers are the accumulator, the left matrix, the right, and any scales."""
        return [step for step in self.steps if isinstance(step, Operation) and step.on_cube]

    def whole_tile(self, loop: int) -> int:
        """The largest tile. The cube computes on padding too, so there it is the padded extent."""
        extent = self.band.loops[loop].extent
        return scalar(round_up(extent, self.granules[loop])) if self.matrix else extent

    def levels_used(self, point: Point) -> int:
        """Return the number of tile levels. An epilogue's counts only if its tiles are smaller than the cube's."""
        coarse = (
            self.matrix and not self.stages and all(tiles[-1] == tiles[1] for tiles in point[: len(self.band.loops)])
        )
        return 2 if coarse else len(self.levels)

    @cached_property
    def jobs(self) -> list[TileLoop]:
        """The loops whose iterations are dealt to the cores, outermost first."""
        order = dict.fromkeys([*self.tied, *self.band.order])  # so that the jobs come in the order of their lengths
        every = self.layout.wavefronts
        dealt = (k for k in order if every or k in self.shared or self.band.loops[k].kind == "parallel")
        return [(k, PART if k in self.shared else 0) for k in dealt]

    def nested(self, loops: Iterable[TileLoop]) -> list[TileLoop]:
        """Sort tile loops as they nest in a job: by level, then in the band's order, with inner reductions last."""
        order, band_loops = self.band.order, self.band.loops
        return sorted(loops, key=lambda p: (p[1], p[1] and band_loops[p[0]].kind == "reduced", order.index(p[0])))

    def tiles(self, loop: int, level: int = 0) -> Trips:
        """Return the count of a loop's tiles at a level, ignoring any split into parts."""
        return Trips(loop, level, self.band.loops[loop].extent, None, scalar(level == PIECE and self.band.mixed))

    def trips(self, pair: TileLoop, sampled: bool = False) -> Trips:
        """If `sampled`, a ragged loop is as long as the longest in its sample, and not as long as it can be."""
        loop, level = pair
        if level > 0:
            return self.tiles(loop, level)
        band_loop = self.band.loops[loop]
        parts = len(self.band.loops) + loop if loop in self.shared else None
        extent = band_loop.lengths.longest if sampled and band_loop.lengths else band_loop.extent
        return Trips(loop, level, extent, parts)

    def counts(self, loops: Iterable[TileLoop], point: Point) -> dict[TileLoop, int]:
        """Return the trip count of each of these loops that runs more than once."""
        return {pair: count for pair in loops if (count := scalar(self.trips(pair).value(point))) > 1}

    def shape(self, buffer: Buffer, point: Point) -> list[int]:
        return [*self.counts(buffer.packed, point).values(), *(scalar(dim.width(point)) for dim in buffer.dims)]

    def sizes(self, point: Point) -> list[int]:
        """The bytes of one copy of each buffer."""
        examples = {(buffer.dims, buffer.packed): buffer for buffer in self.buffers}
        elements = {key: math.prod(scalar(dim.width(point)) for dim in b.dims) for key, b in examples.items()}
        tiles = {key: math.prod(self.counts(b.packed, point).values()) for key, b in examples.items()}
        return [scalar(b.tile_bytes(elements[b.dims, b.packed])) * tiles[b.dims, b.packed] for b in self.buffers]
