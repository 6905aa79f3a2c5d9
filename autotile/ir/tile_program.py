"""The tile program: all that a back end needs. docs/reference/tile-program.md describes it.

Running its nodes one by one, in order, gives the kernel's results. On a chip each instruction joins the queue of its
pipe, and only signals and waits order one pipe after another.

A variable is known by its place in `variables`: the program's outside the bands, and a band's own inside it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from autotile.ir.affine import ZERO, Affine
from autotile.ir.dtypes import DType
from autotile.ir.expr import Expr, Load
from autotile.ir.kernel import Kernel, Promises, Statement, Tensor
from autotile.ir.ragged import Ragged

FORMAT = 1
PART = -1  # the level above all tiles: the parts in which a loop is dealt to the cores

Tile = tuple[tuple[Affine, Affine], ...]  # [start, stop) of each loop of a band
Method = Literal["vector", "tree", "scalar"]  # one instruction, a tree of elementwise ones, or the scalar unit


class Record(Struct, frozen=True, kw_only=True):
    pass


class Buffer(Record, frozen=True, kw_only=True):
    """`copies` times `bytes`, from `offset`. A ring's memory is DDR, and its offset counts from its core's rings."""

    name: str
    tensor: str  # empty for a scratch
    memory: str
    dtype: DType
    shape: tuple[int, ...]  # of one tile, with a dimension for each of the tensor's
    strides: tuple[int, ...]  # in elements
    offset: int
    bytes: int
    copies: int
    packed: int = 1  # tiles in one copy
    pitch: int  # of a row, in elements
    sizes: tuple[int, ...]  # of the tensor's dimensions
    loops: tuple[tuple[int, ...], ...]  # those of the band that move along each dimension
    alloc: int  # it is live during the steps [alloc, erase)
    erase: int
    transposed: bool = False
    in_scratch: bool = False


class View(Record, frozen=True, kw_only=True):
    """The tile that a buffer holds for an instruction. The buffer's first element is the tensor's element `origin`.

    A tensor in DDR has a view only where subscripts into it must be clamped.
    """

    buffer: str
    origin: tuple[Affine, ...]
    turn: Affine = ZERO  # it changes whenever the buffer moves on to other data. The copy is `turn % copies`
    slot: Affine = ZERO  # which of the tiles that the copy packs
    vector_core: Affine | None = None  # whose memory it lies in, where several serve one cube
    clamped: tuple[tuple[int, int], ...] = ()  # (dimension, n): subscript - origin is clamped to [0, n) there


class Pipe(Record, frozen=True, kw_only=True):
    """A queue of instructions that run in order: one of the core's, or one of a vector core beside it."""

    name: str
    vector_core: Affine | None = None


class Axis(Record, frozen=True, kw_only=True):
    """`start <= variable < stop`. The bounds of one axis never depend on another."""

    variable: int
    start: Affine
    stop: Affine


class Instruction(Record, frozen=True, kw_only=True):
    """Work on a tile. Its loads name the buffers of its `views`, or else tensors in DDR."""

    pipe: Pipe
    views: tuple[View, ...]  # the buffer that it writes, those that it reads, and any scratch that it overwrites
    step: int  # in the band's timetable
    tile: Tile  # the tile of the band that it works for
    performs: str | None = None  # the statement that takes effect here

    def view(self, name: str) -> View | None:
        return next((view for view in self.views if view.buffer == name), None)


class Fill(Instruction, frozen=True, kw_only=True):
    """Sets all of its one view. On the cube's pipe it costs nothing, since the first product does it."""

    value: float


class Elementwise(Instruction, frozen=True, kw_only=True):
    """`write = value` at each point of the axes, in order, where the mask and then the guard hold."""

    axes: tuple[Axis, ...]
    write: Load
    value: Expr
    mask: Expr | None = None  # compares variables
    guard: Expr | None = None  # reads data


class Copy(Elementwise, frozen=True, kw_only=True):
    """A transfer. It converts if the types of its two ends differ."""

    value: Load
    pad: float | None = None  # the value for the rest of the view that it writes
    combine: str | None = None  # the reduction by which it atomically joins what DDR holds
    first: Expr | None = None  # where this holds, it replaces what DDR holds instead
    partial: tuple[str, str] | None = None  # the tensor and the reduction whose part it stores, for a band to join
    apart: tuple[int, ...] = ()  # axes whose stride in DDR is too long for one transfer


class Compute(Elementwise, frozen=True, kw_only=True):
    statement: str  # whose work it is
    instance: tuple[Affine, ...]  # that statement's iterators
    padded: bool = False  # its axes run on into the padding of a partial tile
    method: Method = "vector"


class Map(Compute, frozen=True, kw_only=True):
    pass


class Reduce(Compute, frozen=True, kw_only=True):
    """`write = reduction(write, value)`."""

    reduction: str


class Matmul(Reduce, frozen=True, kw_only=True):
    """On the cube. Its views are the accumulator, the left matrix, the right, and any scales."""

    sides: tuple[tuple[int, ...], ...]  # the axes that form m, n and k


class Signal(Record, frozen=True, kw_only=True):
    """`source` sets a flag once all that it was given before is done."""

    source: Pipe
    to: Pipe
    event: Affine


class Wait(Record, frozen=True, kw_only=True):
    """`to` starts nothing more until that flag is set, and then clears it."""

    source: Pipe
    to: Pipe
    event: Affine


class Barrier(Record, frozen=True, kw_only=True):
    """All cores finish all that they were given. At a `local` one, a core waits only for its own pipes."""

    local: bool = False


class Let(Record, frozen=True, kw_only=True):
    """Sets an integer variable. It lasts until the end of the body in which it was first set."""

    variable: int
    value: Expr  # it may read a ragged bound from DDR
    widest: int | None = None  # then, the value at which that loop runs over all that it can


class If(Record, frozen=True, kw_only=True):
    condition: Expr
    phase: Literal["prologue", "ahead"] | None = None  # its place in a software pipeline
    optional: bool = False  # where the condition fails, the body would change nothing
    body: Body


class For(Record, frozen=True, kw_only=True):
    variable: int
    start: Affine
    stop: Affine
    body: Body
    tiles: tuple[int, int] | None = None  # the band's loop and the level, if it steps through tiles or parts
    branch: bool = False  # it packs a buffer, or runs an epilogue or a stage, beside the band's own nest
    job: bool = False  # its iterations are dealt to the cores
    deals: bool = False  # the cores take turns at those of its iterations that have work


class Loop(Record, frozen=True, kw_only=True):
    """One of the loops that a band's statements share."""

    name: str
    start: int
    extent: int
    kind: Literal["parallel", "reduced", "sequential", "wave"]  # the last is around a band, and not in the source
    tiles: tuple[int, ...]  # outermost level first
    parts: int | None = None  # if it is dealt to the cores in parts
    whole: bool = False  # it may not be tiled
    ragged: Ragged | None = None


class Member(Record, frozen=True, kw_only=True):
    """A statement's place in a band."""

    statement: Statement
    iterators: tuple[Affine, ...]  # the statement's iterators, in the band's loops and outer loops
    schedule: tuple[Affine | None, ...]  # the band's loops, in the statement's iterators; None for one that it lacks
    serial: frozenset[int] = frozenset()  # loops along which its instances run one by one
    reads_early: str | None = None  # the statement of a running maximum that it reads before that is final


class Band(Record, frozen=True, kw_only=True):
    """Each of `cores` cores runs `body`. Its variables begin with its loops, the loops around it, and the core."""

    number: int
    variables: tuple[str, ...]
    loops: tuple[Loop, ...]
    outer: tuple[Loop, ...]
    levels: tuple[str, ...]
    members: tuple[Member, ...]
    cores: int
    vector_cores: int = 0  # that work beside each of its cube cores
    buffers: dict[str, Buffer]
    ring_bytes: int = 0  # of each core. The cores' rings lie in a row at the start of the workspace
    body: Body
    recurrence: bool = False  # a tile runs its statements interleaved, as the source does
    mixed: bool = False  # the cube and the vector unit both work in it, stage by stage
    stages: tuple[int, ...] = ()  # then the first step of each stage
    role: Literal["clear", "join"] | None = None  # if it only serves a reduction that its neighbour splits
    kernel: Kernel | None = None  # then the small kernel that its statements belong to

    @property
    def core(self) -> int:
        """The variable that numbers the cores."""
        return len(self.loops) + len(self.outer)

    @property
    def source_depth(self) -> int:
        """How many of the outer loops are the source's. One over wavefronts comes after those."""
        return sum(loop.kind != "wave" for loop in self.outer)

    @property
    def lines(self) -> list[int]:
        """The source lines of its statements."""
        return sorted({member.statement.position.line for member in self.members if member.statement.position})

    @property
    def ragged(self) -> bool:
        return any(loop.ragged for loop in self.loops)

    @property
    def takes_turns(self) -> bool:
        """Whether each core goes through all the jobs, and takes its turn at those with work."""
        return self.ragged or any(isinstance(node, For) and node.deals for node, _ in nodes(self.body))

    def instructions(self) -> Iterator[tuple[Instruction, tuple[For | If, ...]]]:
        """In the order of the text, each with the loops and conditions around it."""
        return ((node, around) for node, around in nodes(self.body) if isinstance(node, Instruction))


Node = Instruction | Signal | Wait | Barrier | Let | If | For | Band
Body = tuple[Node, ...]


class TileProgram(Record, frozen=True, kw_only=True):
    kernel: Kernel  # as it was planned
    target: str
    promises: Promises  # those that it relies on
    memories: dict[str, int]  # the bytes of each
    tensors: dict[str, Tensor]  # in DDR: the kernel's parameters in order, then those in the workspace
    workspace: dict[str, int]  # the offset of each temporary
    workspace_bytes: int
    variables: tuple[str, ...]  # of the sequential loops around bands
    body: Body

    @property
    def bands(self) -> list[Band]:
        return [node for node, _ in nodes(self.body) if isinstance(node, Band)]

    def __str__(self) -> str:
        from autotile.codegen.text import program_text

        return program_text(self)

    def to_json(self) -> str:
        from autotile.codegen.program_json import program_json

        return program_json(self)


def nodes(body: Sequence[Node], around: tuple[For | If, ...] = ()) -> Iterator[tuple[Node, tuple[For | If, ...]]]:
    """Every node of a body, each with the loops and conditions around it. Bands are not entered."""
    for node in body:
        yield node, around
        if isinstance(node, For | If):
            yield from nodes(node.body, (*around, node))
