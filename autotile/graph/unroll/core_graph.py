"""Turns what one core does in one run of a band into operations on tensors."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct

from autotile.graph.records import Op, Tensor, pipe_name
from autotile.graph.unroll.handovers import Ring
from autotile.graph.unroll.overlaps import Bounds, Overlaps
from autotile.ir import expr
from autotile.ir.ragged import Contents
from autotile.lower.instances import Place, span_of
from autotile.lower.tile_program import (
    Compute,
    Instruction,
    Rotate,
    Select,
    Storage,
    TileProgram,
    Transfer,
)
from autotile.lower.trace import trace
from autotile.lower.transfers import origin_of
from autotile.program.assembly import buffers_in
from autotile.targets.schema import DDR

Prices = Callable[[int, tuple[int, ...]], int]  # the cycles of a step, on a tile of these lengths


class Work(Struct, frozen=True, gc=False):
    """What an operation does. Only those of a recurrence have several instructions, which interleave."""

    band: int
    instructions: tuple[Instruction, ...]
    place: Place
    held: tuple[tuple[str, str | None, Place], ...]  # each of the band's buffers: the graph's, and its tile
    clear: float | None = None  # what `buffers[0]` is set to first


class Names:
    """The tensors of a graph, and the numbers that keep names apart."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}.{self._counts[stem] - 1}"

    def add(self, tensor: Tensor) -> str:
        self.tensors[tensor.name] = tensor
        return tensor.name


@dataclass(slots=True)
class _Tile:
    """What one of the band's buffers stands for. It has no tensor until it is written."""

    place: Place
    clear: float | None = None
    buffer: str | None = None
    values: tuple[str, ...] = ()  # several, if it is written in pieces
    rotation: Rotate | None = None


class BandFacts:
    """What unrolling needs to know of a band, worked out once."""

    def __init__(self, program: TileProgram, number: int, prices: Prices) -> None:
        self.program, self.number, self.band, self.prices = program, number, program.bands[number], prices
        instructions = [own for own, _ in self.band.instructions()]
        transfers = [own for own in instructions if isinstance(own, Transfer) and own.in_ddr]
        computes = [own for own in instructions if isinstance(own, Compute)]
        self.shapes = {name: _shape(storage) for name, storage in self.band.buffers.items()}
        self.kinds = {own.step: _kind(own) for own in computes}
        self.operands = {own.step: _operands(own) for own in computes}
        self.overwritten = {own.step: name for own in computes if (name := self._overwritten(own))}
        target, buffers = program.target, self.band.buffers.values()
        self.vector_cores = max(target.cube.vector_cores, 1) if target.cube and self.band.mixed else 1
        accumulators = {compute.buffers[0] for compute in computes if compute.on_cube}
        self.on_vector = {buffer.name for buffer in buffers if buffer.memory == target.vector.memory} - accumulators
        self.stored = {transfer.workspace or transfer.far for transfer in transfers if transfer.outward}
        self.cells: dict[str, list[int]] = {}  # by stored tensor, the largest box that is moved
        tiles = [own[0] for own in self.band.tiles]
        for own in (own for own in transfers if own.far in self.stored):
            widths = [span.size if span.gathered else max(int(span.width(tiles)), 1) for span in own.footprint]
            self.cells[own.far] = list(map(max, widths, self.cells.get(own.far, widths)))

    def sides(self, instruction: Instruction) -> Sequence[int]:
        """The vector cores that run it. A buffer that is held across pieces rotates on all of them."""
        if instruction.vector_core:
            return [instruction.vector_core.const]
        held = isinstance(instruction, Rotate) and instruction.buffers[0] in self.on_vector
        return range(self.vector_cores if held else 1)

    def is_fill(self, instruction: Instruction) -> bool:
        """Whether a rotation is an operation. The cube's first product clears its accumulator for nothing."""
        clears = isinstance(instruction, Rotate) and instruction.clear is not None
        return clears and instruction.buffers[0] in self.on_vector

    def _overwritten(self, compute: Compute) -> str | None:
        """The operand whose place the plan gives to the result."""
        result = self.band.buffers[compute.action.write.tensor]
        for operand in map(self.band.buffers.__getitem__, self.operands[compute.step]):
            same = (operand.memory, operand.offset, operand.bytes) == (result.memory, result.offset, result.bytes)
            if same and operand.erase == compute.step == result.alloc and not self.band.recurrence:
                return operand.name
        return None


class CoreGraph:
    def __init__(self, facts: BandFacts, names: Names, run: int, pins: Sequence[str | None]) -> None:
        """`run` numbers the runs of all bands. `pins` name the vector cores that take turns; most bands have one."""
        self.facts, self.names, self.run, self.pins = facts, names, run, pins
        self.band, self.target = facts.band, facts.program.target
        self.sides: list[dict[str, _Tile]] = [{} for _ in pins]  # the cube's tiles are in each
        self.tiles, self.vector_core = self.sides[0], pins[0]
        self.rings = {name: Ring(own.copies) for name, own in self.band.buffers.items() if own.memory == DDR}
        self.packs: dict[str, dict[int, _Tile]] = {}
        self.overlaps = {name: Overlaps(cell) for name, cell in facts.cells.items()}

    def operations(self, values: list[int], data: Contents) -> Iterator[tuple[Op, Work]]:
        traced = trace(self.band, values, {}, data)
        for computing, steps in itertools.groupby(traced, lambda step: isinstance(step[0], Compute)):
            if computing and self.band.recurrence:
                computes, places = zip(*steps, strict=True)
                yield self._compute(computes, places[-1])
                continue
            for instruction, place in steps:
                for side in self.facts.sides(instruction):
                    self.tiles, self.vector_core = self.sides[side], self.pins[side]
                    yield from self._follow(instruction, place)

    def _follow(self, instruction: Instruction, place: Place) -> Iterator[tuple[Op, Work]]:
        name = instruction.buffers[0]
        if isinstance(instruction, Compute):
            yield self._compute([instruction], place)
        elif isinstance(instruction, Transfer):
            source = self.tiles.get(name if instruction.outward else instruction.far)
            if source and source.rotation and source.clear is not None and not source.values:
                yield self._fill(source.rotation, source.place)  # a ragged reduction had no product to clear it
            yield self._transfer(instruction, place)
        elif isinstance(instruction, Select):
            # Nothing needs the tiles of a packed buffer side by side, and apart each can be loaded again.
            self._bind(name, self.packs[name].setdefault(instruction.slot.const, _Tile(place)))
            self.tiles[name].place = place
        elif isinstance(instruction, Rotate):
            self._bind(name, _Tile(place, instruction.clear, rotation=instruction))
            self.packs[name] = {0: self.tiles[name]}
            if name in self.rings:
                self.rings[name].rotate()
            if self.facts.is_fill(instruction):
                yield self._fill(instruction, place)

    def _bind(self, name: str, tile: _Tile) -> None:
        for tiles in [self.tiles] if name in self.facts.on_vector else self.sides:
            tiles[name] = tile

    def _fill(self, rotate: Rotate, place: Place) -> tuple[Op, Work]:
        cube = None if rotate.buffers[0] in self.facts.on_vector else self.target.cube
        op = Op(
            self.names.fresh("fill"), "fill", pipe_name((cube or self.target.vector).pipe), (),
            (self._write(rotate.buffers[0]),), self._cycles(rotate, place), None if cube else self.vector_core,
        )  # fmt: skip
        return op, self._work([rotate], place, rotate.clear)

    def _compute(self, computes: Sequence[Compute], place: Place) -> tuple[Op, Work]:
        first, facts = computes[0], self.facts
        result = self.tiles[first.action.write.tensor]
        clear = None if result.values else result.clear
        touched = dict.fromkeys(name for own in computes for name in own.buffers)
        inputs = self._values(touched)
        if (operand := facts.overwritten.get(first.step)) and not result.buffer:
            result.buffer = self.tiles[operand].buffer
        # What an operation touches and does not read is its scratch.
        written = [
            name
            for own in computes
            for name in own.buffers
            if name == own.action.write.tensor or name not in facts.operands[own.step]
        ]
        outputs = tuple(map(self._write, dict.fromkeys(written)))
        kind = facts.kinds[first.step] if len(computes) == 1 else "recurrence"
        cube = self.target.cube if first.on_cube else None
        op = Op(
            self.names.fresh(kind), kind, pipe_name((cube or self.target.vector).pipe), inputs, outputs,
            sum(self._cycles(own, place) for own in computes), None if cube else self.vector_core,
        )  # fmt: skip
        return op, self._work(computes, place, clear)

    def _transfer(self, transfer: Transfer, place: Place) -> tuple[Op, Work]:
        near, far = transfer.buffers[0], transfer.far
        inputs, offset = self._values(transfer.buffers), None
        after: Sequence[str] = ()
        if transfer.in_ddr:
            # A load that needs more than DDR could not be repeated after a spill, so it is no copy_in.
            kind = "copy_out" if transfer.outward else "gather" if inputs else "copy_in"
            name = self.names.fresh(kind)
            bounds = tuple(span_of(span, place) for span in transfer.footprint)
            if transfer.workspace and transfer.part:
                part = transfer.part.const
                far, bounds = transfer.workspace, (range(part, part + 1), *(bounds or (range(1),)))
            elif far in self.overlaps and not transfer.combines:  # the parts of a reduction may arrive in any order
                after = self.overlaps[far].add(name, bounds, transfer.outward)
            region = self._region(far, bounds)
            inputs, output = (inputs, region) if transfer.outward else ((region, *inputs), self._write(near))
        else:
            kind = "move" if far not in self.rings else "copy_out" if transfer.outward else "copy_in"
            name = self.names.fresh(kind)
            source, destination = (near, far) if transfer.outward else (far, near)
            if transfer.outward and self.band.mixed and far not in self.facts.on_vector:
                inputs, output = self._values([near]), self._write_piece(transfer)
            else:
                output = self._write(destination)
            if kind == "move":
                offset = self._window(transfer, source, destination)
            elif transfer.outward:
                after = self.rings[far].write(name)
            else:
                self.rings[far].read(name)
        # An operation runs where its source is, so the cube sends what a vector core takes from its accumulator.
        pinned = near in self.facts.on_vector and (transfer.outward or transfer.memories[0] == DDR)
        op = Op(
            name, kind, pipe_name(transfer.path.pipe), inputs, (output,), self._cycles(transfer, place),
            self.vector_core if pinned else None, offset, tuple(after),
        )  # fmt: skip
        return op, self._work([transfer], place)

    def _offset(self, move: Transfer, whole: str, part: str) -> tuple[int, ...] | None:
        """Where the tile of one end starts in that of the other, if both are stored as the tensor is."""
        ends = [self.band.buffers[name] for name in (whole, part)]
        plain = all(route.near == route.far for route in move.routes)
        if not plain or any(own.transposed or own.shape != self.facts.shapes[own.name] for own in ends):
            return None
        start, corner = (origin_of(own, self.tiles[own.name].place) for own in ends)
        return tuple(int(b - a) for a, b in zip(start, corner, strict=True))

    def _window(self, move: Transfer, source: str, destination: str) -> tuple[int, ...] | None:
        """Where a move reads, if it reads a plain window of its source."""
        offset, shapes = self._offset(move, source, destination), self.facts.shapes
        ends = zip(offset or (), shapes[source], shapes[destination], strict=False)
        return offset if all(0 <= at <= n - own for at, n, own in ends) else None

    def _region(self, name: str, bounds: Bounds) -> str:
        """A tensor that the kernel writes is named anew in each run of a band, so that a load from it is clean
        unless this very run stores to it. There each transfer has its own region, and `after` orders them."""
        tensor, known = self.facts.program.kernel.tensors[name], self.names.tensors
        buffer = name if tensor.role == "input" else f"{name}@{self.run}"
        if buffer not in known:
            self.names.add(Tensor(buffer, DDR, tuple(tensor.shape), tensor.dtype.name))
        bounds = bounds if all(bounds) else tuple(range(0) for _ in bounds)
        region = f"{buffer}[{','.join(f'{own.start}:{own.stop}' for own in bounds)}]"
        if name in self.facts.stored:
            region = self.names.fresh(region)
        if region not in known:
            shape, offset = tuple(map(len, bounds)), tuple(own.start for own in bounds)
            self.names.add(Tensor(region, DDR, shape, tensor.dtype.name, buffer, offset))
        return region

    def _values(self, names: Iterable[str]) -> tuple[str, ...]:
        """A buffer that has been written is an input of every later writer too, which is then in place."""
        return tuple(value for name in names for value in self.tiles[name].values)

    def _write(self, name: str) -> str:
        tile, storage = self.tiles[name], self.band.buffers[name]
        tensor = Tensor(
            self.names.fresh(name), storage.memory, self.facts.shapes[name], storage.dtype.name, tile.buffer
        )
        tile.buffer, tile.values = tensor.buffer, (self.names.add(tensor),)
        return tensor.name

    def _write_piece(self, move: Transfer) -> str:
        """Part of what the other unit reads. Pieces do not wait for each other, and a reader waits for them all."""
        name, tile, shape = move.far, self.tiles[move.far], self.facts.shapes[move.far]
        memory, dtype = self.band.buffers[name].memory, self.band.buffers[name].dtype.name
        if not tile.buffer:
            ring = self.rings.get(name)
            buffer = f"{name}@{self.run}[{ring.slot}]" if ring else self.names.fresh(name)
            tile.buffer = self.names.add(Tensor(buffer, memory, shape, dtype))
        if offset := self._offset(move, name, move.buffers[0]) or ():
            piece = self.facts.shapes[move.buffers[0]]
            shape = tuple(min(own, n - at) for own, n, at in zip(piece, shape, offset, strict=True))
        tile.values += (self.names.add(Tensor(self.names.fresh(name), memory, shape, dtype, tile.buffer, offset)),)
        return tile.values[-1]

    def _cycles(self, instruction: Instruction, place: Place) -> int:
        lengths = tuple(max(len(values), 1) for values in place[: len(self.band.loops)])
        if isinstance(instruction, Compute) and instruction.granules:
            lengths = tuple(n + -n % granule for n, granule in zip(lengths, instruction.granules, strict=True))
        return self.facts.prices(instruction.step, lengths)

    def _work(self, instructions: Sequence[Instruction], place: Place, clear: float | None = None) -> Work:
        tiles = {name: self.tiles[name] for own in instructions for name in own.buffers}
        held = tuple((name, tile.buffer, tile.place) for name, tile in tiles.items())
        return Work(self.facts.number, tuple(instructions), place, held, clear)


def _shape(storage: Storage) -> tuple[int, ...]:
    """Of one tile as it is stored. A scalar is padded to a row."""
    elements = storage.bytes // storage.packed * 8 // storage.dtype.bits
    shape = storage.shape[::-1] if storage.transposed else storage.shape
    return shape if math.prod(shape) == elements else (elements,)


def _operands(compute: Compute) -> list[str]:
    action = compute.action
    return buffers_in([action.write, action.value, *([action.guard] if action.guard else [])])


def _kind(compute: Compute) -> str:
    action = compute.action
    if compute.on_cube:
        return "matmul"
    if action.reduction:
        return action.reduction
    return action.value.op if isinstance(action.value, expr.Op) else "copy" if buffers_in([action.value]) else "fill"
