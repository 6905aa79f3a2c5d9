"""Adds operations on tiles to a trace, with Triton's rules for types and shapes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from autotile.errors import InputError, Position
from autotile.frontends.triton import symbols
from autotile.frontends.triton.dataflow import Dataflow, bounds_above, crosses, origins
from autotile.frontends.triton.padding import Pad, as_filler
from autotile.frontends.triton.partials import Flow, Lanes
from autotile.frontends.triton.symbols import Atom, Int, Point, atoms, call, lane, less, negation, of_atom
from autotile.frontends.triton.trace import Access, Loop, Pointer, Shape, Tile, Trace
from autotile.ir.dtypes import INTEGER, REAL, DType, Kind, bool_, computed, f32, i32, is_half, promote
from autotile.ir.expr import BITWISE, COMPARISONS, LOGIC, MATH

MAX_TILES = 50_000
_MAX_WEIGHT = 400  # terms of an index. One with more is taken as data


def _shifted(a: Int, b: Int, op: str) -> Int | None:
    if not isinstance(b, int) or not 0 <= b < 64:
        return None
    return a * (1 << b) if op == "shl" else call("floordiv", a, 1 << b)


_ON_INDICES: dict[str, Callable[..., Int | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "and": operator.mul,
    "lt": less,
    "gt": lambda a, b: less(b, a),
    "le": lambda a, b: less(a, b + 1),
    "ge": lambda a, b: less(b, a + 1),
    **{op: lambda *args, op=op: call(op, *args) for op in ("floordiv", "mod", "min", "max", "select", "power_of_2")},
    **{op: lambda a, b, op=op: _shifted(a, b, op) for op in ("shl", "shr")},
    "eq": lambda a, b: call("zero", a - b),
    "ne": lambda a, b: negation(call("zero", a - b)),
    "not": negation,
    "or": lambda a, b: negation(negation(a) * negation(b)),
    "bitand": lambda a, b: call("mod", a, b + 1) if isinstance(b, int) and b >= 0 and not b & (b + 1) else None,
    "abs": lambda a: call("max", a, -a),
}


class Tracer:
    def __init__(self, blocks: Mapping[str, int], place: Position) -> None:
        """The values of the `blocks` decide only which way a branch on them goes."""
        self.trace, self.place = Trace(), place
        self.dataflow = Dataflow(self.trace)
        self.blocks = Point({symbols.block(name): value for name, value in blocks.items()})
        self.loops: tuple[Loop, ...] = ()
        self.condition: Int = 1  # under which the current statement runs
        self._numbers = itertools.count()
        self._made = 0

    def add(self, op: str, operands: Sequence[Tile], dtype: DType, shape: Shape, **fields: Any) -> Tile:
        self._made += 1
        if self._made > MAX_TILES:
            raise InputError(f"the kernel is over the limit of {MAX_TILES:,} operations")
        tile = Tile(op, tuple(operands), dtype, shape, self.loops, self.place, **fields)
        if dtype.kind <= Kind.INT and tile.index is None:
            lanes = (of_atom(lane(place)) for place, length in enumerate(reversed(shape)) if length != 1)
            self.trace.data[number := next(self._numbers)] = tile
            tile.index = of_atom(Atom("data", tuple(lanes), number))
        self.trace.tiles.append(tile)
        return tile

    def index(self, value: Int, dtype: DType = INTEGER, shape: Shape = ()) -> Tile:
        return self.add("index", (), dtype, shape, index=value)

    def tile(self, value: object, dtype: DType | None = None) -> Tile:
        """Return the tile of a value, which may be a Python number."""
        if isinstance(value, Tile):
            return value
        if not isinstance(value, int | float):
            raise InputError(f"{describe(value)} is used as a number or a tile")
        dtype = dtype or (bool_ if isinstance(value, bool) else INTEGER if isinstance(value, int) else REAL)
        if dtype.kind <= Kind.INT:
            return self.add("constant", (), dtype, (), index=int(value), value=value)
        return self.add("constant", (), dtype, (), flow=Flow(constant=float(value)), value=value)

    def integer(self, value: object, what: str) -> Int:
        """Return the value of a scalar."""
        if (tile := self.tile(value)).index is None or any(length != 1 for length in tile.shape):
            raise InputError(f"{what} must be one integer")
        return tile.index

    def length(self, value: object) -> Int:
        if not symbols.is_static(length := self.integer(value, "a tile's length")) or self.blocks(length) < 1:
            raise InputError("a tile's length must be a constant of 1 or more")
        return length

    def decided(self, condition: Int) -> bool:
        """Return a condition on the blocks, and note that the trace relies on it."""
        holds = bool(self.blocks(condition))
        return holds if isinstance(condition, int) else self.trace.guards.setdefault(condition, holds)

    def broadcast(self, *shapes: Shape) -> Shape:
        found = []
        for lengths in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
            first, *others = dict.fromkeys(length for length in lengths if length != 1) or [1]
            if not all(self.decided(call("zero", first - other)) for other in others):
                sizes = " and ".join(str(list(map(self.blocks, shape))) for shape in shapes if shape)
                raise InputError(f"tiles of the shapes {sizes} do not broadcast")
            found.append(first)
        return tuple(reversed(found))

    def apply(self, op: str, *values: object) -> Tile:
        """Return an elementwise operation, in the common type of its operands."""
        operands = list(map(self.tile, values))
        conditions = len(operands) if op in LOGIC else op == "select"
        common = reduce(promote, (computed(operand.dtype) for operand in operands[conditions:]), bool_)
        if op in BITWISE and common == bool_:
            return self.apply(BITWISE[op], *operands)
        if (op in MATH and common.kind < Kind.FLOAT) or (op == "div" and (common.kind < Kind.FLOAT or is_half(common))):
            common = f32
        common = i32 if common == bool_ and op in ("add", "sub", "neg") else common
        operands = [self.cast(each, bool_ if place < conditions else common) for place, each in enumerate(operands)]
        dtype = bool_ if op in (*COMPARISONS, *LOGIC, "isnan", "isinf") else common
        indices, index = [operand.index for operand in operands], None
        if op in _ON_INDICES and all(each is not None and symbols.weight(each) < _MAX_WEIGHT for each in indices):
            index = _ON_INDICES[op](*indices)
        return self._elementwise(op, operands, dtype, index)

    def cast(self, value: object, dtype: DType) -> Tile:
        if (tile := self.tile(value)).dtype == dtype:
            return tile
        if tile.value is not None and (dtype.kind > Kind.INT or isinstance(tile.value, int)) and not tile.shape:
            return self.tile(bool(tile.value) if dtype == bool_ else tile.value, dtype)
        index = tile.index if dtype.kind <= Kind.INT else None
        return self._elementwise("cast", [tile], dtype, index if index is None or dtype != bool_ else _truth(index))

    def _elementwise(self, op: str, operands: Sequence[Tile], dtype: DType, index: Int | None) -> Tile:
        shape = self.broadcast(*(operand.shape for operand in operands))
        plain = index is not None and not any(operand.flow for operand in operands)
        plain &= not (op in COMPARISONS and crosses(operands))  # their difference would hide where each tile lies
        truncates = op == "cast" and dtype.kind < operands[0].dtype.kind
        flow = (
            None if plain else self.dataflow.elementwise("truncate" if truncates else op, operands, shape, self.place)
        )
        return self.add(op, operands, dtype, shape, index=index, flow=flow)

    def view(self, tile: Tile, axes: Sequence[int | None], shape: Shape | None = None) -> Tile:
        """Return the tile with these of its dimensions, where None adds one of 1. A `shape` may then stretch those."""
        shape = tuple(1 if axis is None else tile.shape[axis] for axis in axes) if shape is None else shape
        places = {old: new for new, old in enumerate(reversed(axes)) if old is not None}
        moved = {lane(len(tile.shape) - 1 - old): of_atom(lane(new)) for old, new in places.items()}
        index, flow = None if tile.index is None else symbols.substitute(tile.index, moved), tile.flow
        if flow:
            stretched = (axis is None or tile.shape[axis] == 1 for axis in axes)
            dims = (
                Lanes(pad=flow.constant) if new else flow.dims[a or 0] for a, new in zip(axes, stretched, strict=True)
            )
            flow = flow._replace(dims=tuple(dims))
        return self.add("view", [tile], tile.dtype, shape, index=index, flow=flow, axes=tuple(axes), value=tile.value)

    def stretched(self, tile: Tile, shape: Shape) -> Tile:
        shape = self.broadcast(shape, tile.shape)
        axes = [*[None] * (len(shape) - len(tile.shape)), *range(len(tile.shape))]
        return tile if shape == tile.shape else self.view(tile, axes, shape)

    def load(self, pointer: Pointer, mask: Tile | None, other: Tile | None, filler: Pad = 0.0) -> Tile:
        access, dims = self._access("load", pointer, mask)
        filler = as_filler(self.dataflow.of(other).constant) if other else filler
        places = range(len(dims))[::-1]
        padded = (
            lanes._replace(pad=filler) if bounds_above(access.mask, p) else lanes
            for p, lanes in zip(places, dims, strict=True)
        )
        flow: Flow | None = Flow(tuple(padded), spoiled=self.dataflow.of(other).spoiled if other else frozenset())
        dtype, operands = pointer.tensor.dtype, filter(None, (pointer.offset, mask))
        flow = None if dtype.kind <= Kind.INT and not access.shape else flow
        return self.add("load", list(operands), dtype, access.shape, flow=flow, access=access, name=access.tensor.name)

    def store(self, kind: str, pointer: Pointer, value: object, mask: Tile | None) -> Tile:
        """Return what the place held before, which only an atomic store gives."""
        tile = self.cast(value, pointer.tensor.dtype)
        pointer = pointer._replace(offset=self.stretched(pointer.offset, tile.shape))
        access, dims = self._access(kind, pointer, mask)
        access.joined = self.dataflow.stored(kind, tile, dims, access.shape, self.place)
        names = symbols.blocks_in(*access.shape).union(*(loop.blocks for loop in self.loops))
        cause = f"line {self.place.line} uses what an atomic store found, which depends on the order of the tiles"
        flow = Flow(tuple(dims), spoiled=frozenset((name, cause) for name in names))
        operands = list(filter(None, (tile, pointer.offset, mask)))
        return self.add("store", operands, tile.dtype, access.shape, flow=flow, access=access, name=access.tensor.name)

    def _access(self, kind: str, pointer: Pointer, mask: Tile | None) -> tuple[Access, list[Lanes]]:
        address, shape = pointer.offset.index, self.broadcast(pointer.offset.shape, mask.shape if mask else ())
        holds = mask.index if mask else 1
        assert address is not None and holds is not None
        access = Access(kind, pointer.tensor, address, shape, holds * self.condition, self.loops, self.place)
        self.trace.accesses.append(access)
        self.dataflow.masking(holds)
        self.dataflow.keep(self.dataflow.unfinished(sum([address, access.mask, *(loop.trips for loop in self.loops)])))
        for factors in (symbols.factors(address), symbols.factors(access.mask)):
            numbered = (atom for each in factors if any(atom.op == "data" for atom in each) for atom in each)
            cause = f"line {self.place.line} multiplies it by a number that is read from a tensor"
            self.dataflow.keep((atom.key, cause) for atom in numbered if atom.op == "block")
        by_address, by_mask = origins(address, shape)[0], origins(holds, shape)[0]
        gathered: dict[int, Lanes] = {}
        for atom in atoms(address, "data"):
            source = self.trace.data[atom.key]
            long = (
                [lanes for lanes, n in zip(source.flow.dims, source.shape, strict=True) if n != 1]
                if source.flow
                else []
            )
            gathered |= {
                each.key: lanes for arg, lanes in zip(atom.args, long[::-1], strict=False) for each in atoms(arg)
            }
        wrapped = {
            each for atom in atoms(address) if atom.op != "data" for arg in atom.args for each in atoms(arg, "lane")
        }
        dims = []
        for place in reversed(range(len(shape))):
            source_lanes = gathered.get(place, Lanes())
            given = [o for o in (by_address.get(place), source_lanes.origin, by_mask.get(place)) if o is not None]
            tail = source_lanes.tail or lane(place) in atoms(holds) | wrapped
            dims.append(Lanes(next(filter(None, given), 0 if given else None), None, tail))
        return access, dims

    def enter(self, trips: Int, blocks: frozenset[str], of_grid: bool = False, unrolled: bool = False) -> Loop:
        counter = Atom("counter", key=next(self._numbers))
        loop = self.trace.loops[counter] = Loop(counter, trips, blocks, of_grid, unrolled)
        self.loops = (*self.loops, loop)
        return loop

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The loops that are entered inside, and the conditions that are added, end with it."""
        outer = self.loops, self.condition
        try:
            yield
        finally:
            self.loops, self.condition = outer

    @contextmanager
    def trial(self) -> Iterator[None]:
        """What is added inside is forgotten, but for the decisions on the blocks."""
        trace = self.trace
        marks = len(trace.tiles), len(trace.accesses)
        saved = dict(trace.loops), dict(trace.kept), dict(trace.exact), set(trace.reduced)
        try:
            with self.scope():
                yield
        finally:
            del trace.tiles[marks[0] :], trace.accesses[marks[1] :]
            trace.loops, trace.kept, trace.exact, trace.reduced = saved


def _truth(value: Int) -> Int:
    return negation(call("zero", value))


def describe(value: object) -> str:
    """Return what to call a value in an error."""
    kinds = {"Pointer": "a pointer", "BlockPointer": "a block pointer", "Tile": "a tile", "NoneType": "None"}
    return kinds.get(type(value).__name__) or f"{value!r:.60}"
