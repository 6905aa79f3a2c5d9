"""A traced kernel as a Program, so that the planner's own model prices it.

Each loop of the kernel, and each length of a tile, becomes a loop of one band. The blocks decide its point.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from autotile.blocking.body import Body, in_loop, is_transposition, lengths
from autotile.blocking.boxes import at, boxes_of
from autotile.errors import InputError
from autotile.frontends.triton import trace as traced
from autotile.frontends.triton.symbols import Int, Point, atoms, call, substitute
from autotile.frontends.triton.trace import Tile
from autotile.ir.affine import ZERO, iterator
from autotile.ir.dtypes import DType, f32
from autotile.ir.expr import Const, Load, Op, walk
from autotile.ir.kernel import Tensor
from autotile.ir.mapping import BandMapping, Layout
from autotile.ir.residence import Residence
from autotile.model.algebra import Poly, Term, Values
from autotile.model.model import Model, Structure
from autotile.polyhedral.band import Band, Loop
from autotile.polyhedral.footprint import Piece, Span
from autotile.polyhedral.regions import Region
from autotile.program.program import PIECE, Buffer, Bursts, Dim, Move, Operation, Program, Shape, Step, TileLoop
from autotile.program.scratch import UNBOUNDED
from autotile.rewrite.vector_types import Composer
from autotile.targets.instructions import instruction, vector_unit_takes
from autotile.targets.schema import DDR, Target, exact

TYPICAL = 1024  # what a length that is read from a tensor is priced at
_GRID, _HALVES = 0, 1  # the first two loops: the programs, and the vector cores beside a cube core
_SAMPLES = np.arange(16)[:, None] * (math.sqrt(5) - 1) / 2 % 1  # places in an outer loop, from its start on
_RANDOM_ROUNDS = 100  # operations in ten rounds of Philox


class Priced:
    def __init__(self, body: Body, target: Target, multibuffer: bool, touched: Mapping[tuple[str, bool], int]) -> None:
        """`touched` has the elements that are read, and written, of each tensor."""
        self.body, self.target, self.multibuffer, self._touched = body, target, multibuffer, dict(touched)
        self._variables: dict[object, int] = {"grid": _GRID, "halves": _HALVES}  # then by trace loop, or by length
        self._steps: list[Step] = []
        self._buffers: dict[str, Buffer] = {}
        self._names = {tile: f"t{number}" for number, tile in enumerate(body.tiles)}
        self._arrived: set[Tile] = set()  # in the memory of the other unit
        self._halved = bool(body.products and target.cube and target.cube.vector_cores > 1)
        self._working_set = 0
        for tile in body.tiles:
            if tile.op == "dot":
                self._product(tile)
            elif tile.access:
                self._access(tile)
            elif tile not in body.accumulated and tile not in body.staged:
                self._on_vector_unit(tile)

    def cycles(self, blocks: Mapping[str, Any], miss_share: Fraction) -> Any:
        """Return the modelled cycles for arrays of blocks."""
        program = self._program(miss_share)
        model = Model(Structure(program, [(None,)] * len(program.band.loops)), self.target, None, True)
        point, programs = self._point(at(self.body.trace, blocks, TYPICAL), model.cores)
        values = _Arrays(model.terms, point)

        def value(poly: Poly) -> Any:
            return sum(values[monomial] * (factor / poly.denominator) for monomial, factor in poly.parts.items())

        band = model.band_cycles(-(-programs // model.cores), value, lambda lanes: reduce(np.maximum, lanes))
        return np.ceil(band + model.core_start * np.minimum(programs, model.cores))

    def work(self, blocks: Mapping[str, Any]) -> Any:
        """Return the multiplications of all products."""
        point = at(self.body.trace, blocks, TYPICAL)
        trips = self._trips(point, 0)
        each = ((tile.loops, (*tile.shape, tile.operands[0].shape[-1])) for tile in self.body.products)
        return sum(math.prod([*map(trips.__getitem__, loops), *map(point, sides)], start=1.0) for loops, sides in each)

    def _trips(self, point: Point, cores: int) -> dict[traced.Loop, Any]:
        """Return each loop's mean trips, or the most if they vary only among programs that have a core each."""
        trace, found, sampled = self.body.trace, {}, Point(point, point.data)
        grid, alone = (
            {loop.counter for loop in trace.grid},
            math.prod(point(loop.trips) for loop in trace.grid) <= cores,
        )
        for number, loop in enumerate(trace.loops.values()):
            trips, counters = np.maximum(sampled(loop.trips), 0), atoms(loop.trips, "counter")
            sampled[loop.counter] = (_SAMPLES * (2 * number + 1) % 1 * trips).astype(np.int64)
            if np.ndim(trips) == 2:
                trips = np.where(alone & (counters <= grid), trips.max(axis=0), trips.mean(axis=0))
            found[loop] = trips
        return found

    def _point(self, point: Point, cores: int) -> tuple[list[tuple[Any, ...]], Any]:
        trips = self._trips(point, cores)
        programs = math.prod(trips[loop] for loop in self.body.trace.grid)
        tiles: list[tuple[Any, ...]] = [(1, 1), (2, 2, 1)]
        for key in list(self._variables)[len(tiles) :]:
            tiles.append((np.maximum(trips[key], 1), 1) if isinstance(key, traced.Loop) else (point(key),))  # type: ignore
        return [*tiles, (programs,)], programs

    def _program(self, miss_share: Fraction) -> Program:
        counts = [key in ("grid", "halves") or isinstance(key, traced.Loop) for key in self._variables]
        loops = tuple(Loop(f"v{k}", 0, 1, "parallel" if each else "reduced") for k, each in enumerate(counts))
        band = Band(loops, tuple(range(len(loops))), (), (), (), (), mixed=self._halved)
        cube = self.target.cube if self.body.products else None
        return Program(
            band,
            BandMapping((), (), layout=Layout(held=1)),
            levels=(),
            cores=cube.cores if cube else self.target.vector.cores,
            granules=(1,) * len(loops),
            matrix=(0, 0, 0) if cube else None,
            sides=((), ()),
            regions=(),
            flows={},
            buffers=tuple(self._buffers.values()),
            steps=tuple(self._steps),
            in_place=(),
            zeroed={},
            foldable=False,
            shared=frozenset([_GRID]),
            residence=Residence(self._working_set, bool(cube)),
            miss_share=miss_share,
        )

    def _variable(self, key: object) -> int:
        return self._variables.setdefault(key, len(self._variables))

    def _dim(self, length: Int, pad: int = 1, size: int = UNBOUNDED, gathered: bool = False) -> Dim:
        span = Span(size, (ZERO,), (self._variable(length),), (Piece((), iterator(0)),), gathered)
        return Dim(span, 0, (1,), pad)

    def _shape(self, sides: Sequence[Int], bits: int, row_bytes: int | None = None) -> Shape:
        pad = max((row_bytes or self.target.memory[self.target.vector.memory].align) * 8 // bits, 1)
        return tuple(self._dim(n, pad if k == len(sides) else 1) for k, n in enumerate(sides or [1], bool(sides)))

    def _place(self, tile: Tile, on_vector_core: bool) -> dict[str, Any]:
        """Return the fields of a step that say how often it runs. Beside a cube, two vector cores share the rows."""
        around: set[TileLoop] = {(self._variable(loop), 1) for loop in tile.loops if not loop.of_grid}
        if on_vector_core and self._halved:
            return {"slot": 0, "around": frozenset({*around, (_HALVES, PIECE)}), "turns": _HALVES}
        return {"slot": 0, "around": frozenset(around)}

    def _share(self, sides: Sequence[Int]) -> list[Int]:
        return [call("floordiv", n + 1, 2) if self._halved and not k else n for k, n in enumerate(sides)]

    def _buffer(self, tile: Tile, memory: str, copies: int) -> str:
        name = f"{self._names.get(tile)} in {memory}"
        return self._buffers.setdefault(name, Buffer(name, "", memory, tile.dtype, (), (), copies=copies)).name

    def _move(self, tile: Tile, ends: tuple[str, str], buffers: tuple[str, ...], dims: Shape, **fields: Any) -> None:
        if not (path := self.target.between(*ends)):
            raise InputError(f"{self.target.name} has no path from {ends[0]} to {ends[1]}", tile.place)
        on_vector_core = (
            self.target.vector.memory in ends and self._halved and (DDR in ends or fields.get("stores", False))
        )
        pipe = f"{self.target.vector.pipe} {path.pipe}" if on_vector_core else path.pipe
        bursts: Bursts = fields.pop("bursts", "rows")
        fields |= self._place(tile, on_vector_core) | {"label": buffers[0], "dtype": fields.get("dtype", tile.dtype)}
        self._steps.append(Move(pipe=pipe, buffers=buffers, path=path, dims=dims, bursts=bursts, **fields))

    def _access(self, tile: Tile) -> None:
        assert tile.access
        access, body, cube, stores = tile.access, self.body, self.target.cube, tile.op == "store"
        memory, held = self.target.vector.memory, (body.operands(tile)[0] if stores else None) or tile
        if cube and (tile in body.staged or tile in body.accumulated):
            memory = self.target.drain()[-2] if stores else cube.staging
        elif stores:
            self._arrive(held, tile)
        # Beside a cube the vector unit has one copy, but its stages still overlap those of the cube.
        copies = 1 + (self.multibuffer and in_loop(tile) and (not cube or memory != cube.accumulator))
        name = self._buffer(held, memory, copies)
        elements = self._touched.pop((access.tensor.name, stores), 0)
        self._working_set += elements * tile.dtype.bits // 8
        box = (Span(elements, (ZERO,), (), ()),)
        tensor = Tensor(access.tensor.name, tile.dtype, (elements,), "output" if stores else "input")
        combines = None if access.kind in ("load", "store") else "add"
        region = Region(tensor, (), box, None if stores else box, box if stores else None, (), 0, False, combines)
        dims, bursts = self._moved(tile, memory)
        ends = (memory, DDR) if stores else (DDR, memory)
        self._move(tile, ends, (name,), dims, bursts=bursts, region=region, stores=stores, combines=combines)
        walk = body.walks[access]
        if walk.transposed and memory == self.target.vector.memory:
            self._operation("transpose", tile, lengths(tile), tile.dtype, [name])

    def _moved(self, tile: Tile, memory: str) -> tuple[Shape, Bursts]:
        """Return the dimensions of a transfer in the order of the tensor. What a mask leaves out is not moved."""
        assert tile.access
        walk, sides = self.body.walks[tile.access], list(tile.shape)
        for place, slope, rest in boxes_of(self.body.trace, tile.access).bounds:
            if slope == 1:
                first = substitute(rest, dict.fromkeys(atoms(rest, "counter"), 0))
                sides[-1 - place] = call("min", sides[-1 - place], call("max", -first, 1))
        order = sorted(walk.strides, key=lambda k: k == walk.row)
        sides = [sides[k] for k in order] or [1]
        sides = self._share(sides) if memory == self.target.vector.memory else sides
        pitch = walk.strides[order[-2]] if len(order) > 1 and walk.row is not None else None
        pad = max(self.target.memory[memory].align * 8 // tile.dtype.bits, 1)
        dims = [
            self._dim(n, gathered=walk.by_element or k in walk.computed) for k, n in zip(order, sides, strict=False)
        ]
        if not walk.by_element:
            dims[-1:] = [self._dim(sides[-1], pad, pitch if isinstance(pitch, int) and pitch > 1 else UNBOUNDED)]
        return tuple(dims), "elements" if walk.spaced else "merged" if memory == self.target.vector.memory else "rows"

    def _cross(self, tile: Tile, at: Tile, source: str, destination: str) -> str:
        """Move a tile from one unit to the other, through DDR if there is no path. Return its new buffer."""
        unit, copies = self.target.vector.memory, 1 + self.multibuffer
        old, new = self._buffer(tile, source, 1 + (source == unit)), self._buffer(tile, destination, copies)
        at = Tile(at.op, (), tile.dtype, (), at.loops, at.place)
        whole, half = (self._shape(n, tile.dtype.bits) for n in (lengths(tile), self._share(lengths(tile))))
        if self.target.between(source, destination):
            self._move(at, (source, destination), (old, new), half if source == unit else whole, stores=True)
            return new
        ring = self._buffer(tile, DDR, copies)
        way = {"ring": True, "crosses": True}
        self._move(at, (source, DDR), (old, ring), half if source == unit else whole, stores=True, **way)
        self._move(at, (DDR, destination), (new, ring), whole if source == unit else half, **way)
        return new

    def _arrive(self, tile: Tile, reader: Tile) -> str:
        """Return the buffer in which the vector unit finds a tile."""
        unit = self.target.vector.memory
        if self.target.cube and tile in self.body.accumulated and tile not in self._arrived:
            self._arrived.add(tile)
            self._cross(tile, reader, self.target.cube.accumulator, unit)
        return f"{self._names.get(tile)} in {unit}"

    def _product(self, tile: Tile) -> None:
        cube, (left, right) = self.target.cube, tile.operands
        if not cube or not (rule := cube.rule(left.dtype.name)):
            raise InputError(f"{self.target.name} has no cube that multiplies {left.dtype}", tile.place)
        *batch, m, k = map(self._dim, left.shape)
        m, k, n = (
            Dim(d.span, 0, (1,), g) for d, g in zip((m, k, self._dim(right.shape[-1])), rule.granule, strict=True)
        )
        buffers = []
        for operand, memory, sides in ((left, cube.left, (m, k)), (right, cube.right, (k, n))):
            source = self.body.source(operand) or operand
            staged = f"{self._names.get(source)} in {cube.staging}"
            if source not in self.body.staged and source not in self._arrived:
                self._arrived.add(source)
                self._cross(source, source, self.target.vector.memory, cube.staging)
            buffers.append(f"{self._names[tile]} in {memory}")
            self._move(tile, (cube.staging, memory), (buffers[-1], staged), (*batch, *sides), dtype=operand.dtype)
        price = {"dims": (*batch, m, n, k), "start": exact(cube.start), "per_element": 1 / exact(rule.macs)}
        fields: dict[str, Any] = price | self._place(tile, False)
        self._steps.append(Operation(label="", pipe=cube.pipe, buffers=tuple(buffers), on_cube=True, **fields))

    def _on_vector_unit(self, tile: Tile) -> None:
        buffers = [self._arrive(each, tile) for each in self.body.operands(tile) if each and tile.op != "carried"]
        buffers.append(f"{self._names[tile]} in {self.target.vector.memory}")
        sides, dtype, kind = lengths(tile), tile.dtype.settled(), tile.op.removeprefix("reduce_")
        if tile.op in ("carried", "result", "reshape", "branch"):
            return
        if kind != tile.op:
            whole, op = tile.operands[0], kind if kind in ("add", "mul", "min") else "max"
            rows = len(whole.shape) - 1 in tile.axes
            for _ in range(2 if kind.startswith("arg") else 1):
                self._operation(f"row_{op}" if rows else op, tile, lengths(whole), f32, buffers, binary=True)
        elif tile.op == "scan":  # along rows it goes element by element
            rows = tile.axes[0] == len(tile.shape) - 1
            self._operation("add", tile, sides, dtype, buffers, binary=True, scalar=rows)
        elif tile.op == "random":
            for _ in range(_RANDOM_ROUNDS):
                self._operation("mul", tile, sides, dtype, buffers, binary=True)
        elif tile.op in ("transpose", "copy", "index", "view"):
            self._operation("transpose" if is_transposition(tile) else tile.op, tile, sides, dtype, buffers)
        else:
            self._composed(tile, buffers)

    def _composed(self, tile: Tile, buffers: Sequence[str]) -> None:
        """Add an elementwise operation, made of those that the unit has."""
        unit, operands = self.target.vector, zip(tile.operands, self.body.operands(tile), strict=True)
        args = tuple(
            Load(str(k), (), o.dtype.settled()) if held else Const(1, o.dtype.settled())
            for k, (o, held) in enumerate(operands)
        )
        args += args * (len(args) == 1 and tile.op == "add")
        for node in walk(Composer(unit)(Op("cast" if tile.op == "saturate" else tile.op, args, tile.dtype.settled()))):
            if isinstance(node, Op):
                widest = max([node.dtype, *(arg.dtype for arg in node.args)], key=lambda dtype: dtype.bits)
                binary = sum(not isinstance(arg, Const) for arg in node.args) > 1
                scalar = not vector_unit_takes(unit, *instruction(node))
                self._operation(node.op, tile, lengths(tile), widest, buffers, binary, scalar)

    def _operation(
        self,
        op: str,
        tile: Tile,
        sides: Sequence[Int],
        dtype: DType,
        buffers: Sequence[str],
        binary: bool = False,
        scalar: bool = False,
    ) -> None:
        unit = self.target.vector
        each = exact(unit.scalar.cycles) if scalar and unit.scalar else unit.per_element(op, dtype.bits, binary)
        dims = self._shape(self._share(sides), dtype.bits, unit.repeat_bytes if op.startswith("row_") else None)
        fields = self._place(tile, True)
        fields.update(dims=dims, start=unit.start_of(op, dtype.bits), per_element=each)
        self._steps.append(Operation(label="", pipe=unit.pipe, buffers=tuple(buffers), **fields))


class _Arrays(Values):
    def of(self, term: Term) -> Any:
        return term.value(self.point) * 1.0
