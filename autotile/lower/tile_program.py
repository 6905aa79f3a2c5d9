"""The tile program. Bounds are affine in its variables: the outer loops, then the core, then the tile loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct, structs

from autotile.ir.affine import Affine
from autotile.ir.dtypes import DType
from autotile.ir.expr import Expr, Op, walk
from autotile.ir.kernel import Kernel
from autotile.polyhedral.band import Loop, Member, Online
from autotile.polyhedral.regions import Box
from autotile.program.program import Action, Method, Route
from autotile.targets.instructions import instruction, reserving_operator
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
    combines: str | None = None  # for partial results, the reduction that joins them: by default, atomically
    first_stores: bool = False  # the first to arrive replaces what is there
    workspace: str | None = None  # or they go to this tensor in place of `far`, for a later band to join
    part: Affine | None = None  # into this slice of it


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
    parts: dict[int, int] = {}  # of the loops that are dealt in parts
    role: Literal["clear", "join"] | None = None  # if it only serves a reduction that its neighbour splits
    kernel: Kernel | None = None  # then the small kernel that its statements belong to

    @property
    def ragged(self) -> bool:
        return any(loop.ragged for loop in self.loops)

    def operators(self) -> set[str]:
        """Those of its vector instructions, as the keys of what they reserve."""
        computes = (node for node, _ in self.instructions() if isinstance(node, Compute) and node.method != "scalar")
        actions = [compute.action for compute in computes if not compute.on_cube]
        values = (node for action in actions for node in walk(action.value) if isinstance(node, Op))
        reductions = {action.reduction for action in actions if action.reduction}
        return {reserving_operator(*instruction(node)) for node in values} | reductions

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
    kernel: Kernel  # as it was planned, with the tensors that hold partial results
    target: Target
    bands: tuple[BandProgram, ...]
    body: tuple[Outer | int, ...]

    def by_kernel(self) -> Iterator[TileProgram]:
        """The kernel's own bands; then those of each small kernel that clears or joins. The others stay, empty."""
        kernels = {id(band.kernel): band.kernel for band in self.bands}
        for kernel in kernels.values():
            bands = tuple(band if band.kernel is kernel else structs.replace(band, body=()) for band in self.bands)
            yield structs.replace(self, kernel=kernel or self.kernel, bands=bands)
