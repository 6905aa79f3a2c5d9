"""The tile program. Bounds are affine in its variables: the outer loops, then the core, then the tile loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec import Struct

from autotile.ir.affine import Affine
from autotile.ir.dtypes import DType
from autotile.ir.expr import Expr
from autotile.ir.kernel import Kernel
from autotile.memory.program import Action, Method, Route
from autotile.polyhedral.band import Loop, Member, Online
from autotile.polyhedral.regions import Box
from autotile.targets.schema import Path, Target

Tile = tuple[tuple[Affine, Affine], ...]  # for each loop of the band, [start, stop), clamped at the tail


class Storage(Struct, frozen=True):
    """A buffer at its address. It has a dimension for each of its tensor's, and `strides` in elements."""

    name: str
    tensor: str
    memory: str
    dtype: DType
    box: Box
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    pitch: int  # of a row, in elements
    slots: tuple[Affine | None, ...]  # for a gathered dimension, the place of each index
    offset: int
    bytes: int
    copies: int
    alloc: int
    erase: int
    transposed: bool = False
    packed: int = 1  # tiles in one copy
    in_scratch: bool = False


class Instruction(Struct, frozen=True, kw_only=True):
    step: int  # in the band's timetable
    tile: Tile
    buffers: tuple[str, ...]
    performs: Member | None = None  # the statement that takes effect here
    vector_core: Affine | None = None  # where several take turns beside the cube, which of them runs it


class Rotate(Instruction, frozen=True, kw_only=True):
    """`buffers[0]` moves on to its next copy, which from now on stands for this tile's part of the tensor."""

    clear: float | None = None  # what it then holds: 0, as the cube's first product has it, or a reduction's identity


class Select(Instruction, frozen=True, kw_only=True):
    """One tile of the packed `buffers[0]` stands for this tile's part of the tensor from now on."""

    slot: Affine


class Transfer(Instruction, frozen=True, kw_only=True):
    """Between `buffers[0]` and `far`, a tensor or a buffer. It moves a `box`, or the elements of its `routes`."""

    far: str
    in_ddr: bool
    outward: bool
    memories: tuple[str, str]  # from, to
    path: Path
    strides: tuple[int, ...]  # in the near buffer
    box: Box | None
    routes: tuple[Route, ...]
    footprint: Box = ()  # in DDR, a box around all that it moves
    condition: Expr | None = None  # what every tile computes anew, only the first stores
    pad: float | None = None  # the value for the rest of the destination
    prefetch: bool = False  # it runs an iteration ahead, into the next copy
    combines: str | None = None  # the reduction that joins it to what is in DDR. One transfer at a time does so
    first_stores: bool = False  # but the first to arrive replaces what is there
    merge: Action | None = None  # how an online sum is joined, from what both ends hold of it and of its maximum


class Compute(Instruction, frozen=True, kw_only=True):
    """With `granules`, which are by loop, the operation covers whole ones, and so the padding of a partial tile."""

    action: Action
    granules: tuple[int, ...] | None = None
    sides: tuple[tuple[int, ...], ...] = ()  # on the cube, the loops that form m, n and k
    method: Method = "vector"

    @property
    def on_cube(self) -> bool:
        return bool(self.sides)


class For(Struct, frozen=True):
    """The tiles of one loop at one level. It runs only if `condition` holds."""

    variable: int
    name: str
    loop: int
    level: int
    start: Affine
    stop: Affine
    condition: Expr | None
    body: tuple[For | Instruction, ...]
    branch: bool = False  # it packs a buffer, or runs an epilogue, beside the band's own nest
    tile: Tile = ()  # within it, in a band with ragged loops
    deals: bool = False  # those of its iterations that have work go to the cores in turn


class BandProgram(Struct, frozen=True):
    """What each core runs. In a `recurrence`, a tile's operations interleave as in the source."""

    loops: tuple[Loop, ...]
    outer: tuple[Loop, ...]
    members: tuple[Member, ...]
    tiles: tuple[tuple[int, ...], ...]
    sides: tuple[tuple[int, ...], ...]  # on the cube, the loops that form m, n and k
    recurrence: bool
    cores: int
    buffers: dict[str, Storage]
    body: tuple[For | Instruction, ...]
    online: tuple[Online, ...] = ()
    mixed: bool = False

    @property
    def ragged(self) -> bool:
        return any(loop.ragged for loop in self.loops)

    def nest(self) -> list[For]:
        """The tile loops, outermost first."""
        loops, body = [], self.body
        while inner := [node for node in body if isinstance(node, For) and not node.branch]:
            loops.append(inner[0])
            body = inner[0].body
        return loops

    def instructions(self) -> Iterator[tuple[Instruction, tuple[For, ...]]]:
        """In program order, each with the loops around it."""

        def visit(
            body: Sequence[For | Instruction], around: tuple[For, ...]
        ) -> Iterator[tuple[Instruction, tuple[For, ...]]]:
            for node in body:
                yield from visit(node.body, (*around, node)) if isinstance(node, For) else [(node, around)]

        return visit(self.body, ())


class Outer(Struct, frozen=True):
    """A sequential loop around bands, which are given by number. All cores meet after each band."""

    name: str
    values: range
    body: tuple[Outer | int, ...]


class TileProgram(Struct, frozen=True):
    source: Kernel
    kernel: Kernel  # as it was planned
    target: Target
    bands: tuple[BandProgram, ...]
    body: tuple[Outer | int, ...]
