"""What running a Triton kernel on shapes leaves: its tiles, its loops and its accesses, each visited once."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from autotile.errors import Position
from autotile.frontends.triton.symbols import Atom, Int, atoms, blocks_in
from autotile.ir.dtypes import DType

if TYPE_CHECKING:
    from autotile.frontends.triton.partials import Flow

Shape = tuple[Int, ...]


class Tensor(NamedTuple):
    """What a pointer argument points to."""

    name: str
    dtype: DType
    elements: int | None = None


@dataclass(eq=False)
class Loop:
    """A loop of the kernel, or an axis of its grid. The counter runs from 0."""

    counter: Atom
    trips: Int
    blocks: frozenset[str]  # that decide what one iteration covers
    of_grid: bool = False
    unrolled: bool = False
    start: Int = 0  # of its variable
    stop: Int | None = None


@dataclass(eq=False)
class Access:
    """A load, a store, or an atomic `add`, `max`, `min` or `swap`."""

    kind: str
    tensor: Tensor
    address: Int  # in elements
    shape: Shape
    mask: Int  # with the conditions around it
    loops: tuple[Loop, ...]  # those of the grid first
    place: Position
    joined: frozenset[Atom] = frozenset()  # the counters over whose partial results an atomic one reduces


@dataclass(eq=False)
class Tile:
    """One operation and its result. A scalar is a tile with no dimensions."""

    op: str
    operands: tuple[Tile, ...]
    dtype: DType
    shape: Shape
    loops: tuple[Loop, ...]
    place: Position
    index: Int | None = None  # the value of an integer or a condition
    flow: Flow | None = None  # None if `index` says all: the tile was computed from no data but scalars
    value: float | None = None  # of a constant
    axes: tuple[int | None, ...] = ()  # of the operand: those that a reduction takes, or each dimension of a view
    access: Access | None = None
    name: str = ""  # that the source gives it


class Pointer(NamedTuple):
    tensor: Tensor
    offset: Tile


class BlockPointer(NamedTuple):
    base: Pointer
    extents: tuple[Tile, ...]
    strides: tuple[Tile, ...]
    offsets: tuple[Tile, ...]
    shape: Shape
    descriptor: bool = False  # each access gives the offsets, and checks every bound


class PointerType(NamedTuple):
    element_ty: DType


@dataclass
class Trace:
    tiles: list[Tile] = field(default_factory=list)
    accesses: list[Access] = field(default_factory=list)
    loops: dict[Atom, Loop] = field(default_factory=dict)
    data: dict[int, Tile] = field(default_factory=dict)  # what each atom of that kind stands for
    guards: dict[Int, bool] = field(default_factory=dict)  # on the blocks. Where one differs, so does the trace
    required: dict[Int, str] = field(default_factory=dict)  # conditions on the blocks, each with its origin
    kept: dict[str, str] = field(default_factory=dict)  # the blocks on which results may depend, each with why
    exact: dict[str, str] = field(default_factory=dict)  # those whose partial tiles would change a result, with why
    reduced: set[str] = field(default_factory=set)  # those along which something is reduced

    @property
    def grid(self) -> list[Loop]:
        return [loop for loop in self.loops.values() if loop.of_grid]

    def blocks_behind(self, *values: Int) -> frozenset[str]:
        """Return the blocks that these depend on, by themselves or through the loops whose counters they have."""
        counters = (atom for value in values for atom in atoms(value, "counter") if atom in self.loops)
        return blocks_in(*values).union(*(self.loops[counter].blocks for counter in counters))
