"""Turns what one core does in one run of a band into operations on tensors."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct

from autotile.ir import expr
from autotile.ir.graph import Op, Tensor, pipe_name
from autotile.lower.instances import Place, span_of
from autotile.lower.overlaps import Bounds, Overlaps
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
from autotile.memory.assembly import buffers_in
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
    value: str | None = None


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
        self.stored = {own.far for own in transfers if own.outward}
        self.cells: dict[str, list[int]] = {}  # by stored tensor, the largest box that is moved
        tiles = [own[0] for own in self.band.tiles]
        for own in (own for own in transfers if own.far in self.stored):
            widths = [span.size if span.gathered else max(int(span.width(tiles)), 1) for span in own.footprint]
            self.cells[own.far] = list(map(max, widths, self.cells.get(own.far, widths)))

    def _overwritten(self, compute: Compute) -> str | None:
        """The operand whose place the plan gives to the result."""
        result = self.band.buffers[compute.action.write.tensor]
        for operand in map(self.band.buffers.__getitem__, self.operands[compute.step]):
            same = (operand.memory, operand.offset, operand.bytes) == (result.memory, result.offset, result.bytes)
            if same and operand.erase == compute.step == result.alloc and not self.band.recurrence:
                return operand.name
        return None


class CoreGraph:
    def __init__(self, facts: BandFacts, names: Names, run: int, vector_core: str | None) -> None:
        """`run` numbers the runs of all bands. Vector work is pinned to `vector_core`."""
        self.facts, self.names, self.run, self.vector_core = facts, names, run, vector_core
        self.band, self.target = facts.band, facts.program.target
        self.tiles: dict[str, _Tile] = {}
        self.packs: dict[str, dict[int, _Tile]] = {}
        self.overlaps = {name: Overlaps(cell) for name, cell in facts.cells.items()}

    def operations(self, values: list[int]) -> Iterator[tuple[Op, Work]]:
        for computing, steps in itertools.groupby(trace(self.band, values, {}), lambda s: isinstance(s[0], Compute)):
            if computing and self.band.recurrence:
                computes, places = zip(*steps, strict=True)
                yield self._compute(computes, places[-1])
                continue
            for instruction, place in steps:
                name = instruction.buffers[0]
                if isinstance(instruction, Compute):
                    yield self._compute([instruction], place)
                elif isinstance(instruction, Transfer):
                    yield self._transfer(instruction, place)
                elif isinstance(instruction, Select):
                    # Nothing needs the tiles of a packed buffer side by side, and apart each can be loaded again.
                    self.tiles[name] = self.packs[name].setdefault(instruction.slot.const, _Tile(place))
                    self.tiles[name].place = place
                elif isinstance(instruction, Rotate):
                    self.tiles[name] = _Tile(place, instruction.clear)
                    self.packs[name] = {0: self.tiles[name]}
                    if is_fill(instruction):
                        yield self._fill(instruction, place)

    def _fill(self, rotate: Rotate, place: Place) -> tuple[Op, Work]:
        pipe, outputs = pipe_name(self.target.vector.pipe), (self._write(rotate.buffers[0]),)
        op = Op(self.names.fresh("fill"), "fill", pipe, (), outputs, self._cycles(rotate, place), self.vector_core)
        return op, self._work([rotate], place, rotate.clear)

    def _compute(self, computes: Sequence[Compute], place: Place) -> tuple[Op, Work]:
        first, facts = computes[0], self.facts
        result = self.tiles[first.action.write.tensor]
        clear = None if result.value else result.clear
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
        inputs, after, offset = self._values(transfer.buffers), [], None
        if not transfer.in_ddr:
            source, destination = (near, far) if transfer.outward else (far, near)
            kind, offset, output = "move", self._window(transfer, source, destination), self._write(destination)
            name = self.names.fresh(kind)
        else:
            # A load that needs more than DDR could not be repeated after a spill, so it is no copy_in.
            kind = "copy_out" if transfer.outward else "gather" if inputs else "copy_in"
            name = self.names.fresh(kind)
            bounds = tuple(span_of(span, place) for span in transfer.footprint)
            if far in self.overlaps and not transfer.combines:  # the parts of a reduction may arrive in any order
                after = self.overlaps[far].add(name, bounds, transfer.outward)
            region = self._region(far, bounds)
            inputs, output = (inputs, region) if transfer.outward else ((region, *inputs), self._write(near))
        on_vector = self.band.buffers[near].memory == self.target.vector.memory
        op = Op(
            name, kind, pipe_name(transfer.path.pipe), inputs, (output,), self._cycles(transfer, place),
            self.vector_core if on_vector else None, offset, tuple(after),
        )  # fmt: skip
        return op, self._work([transfer], place)

    def _window(self, move: Transfer, source: str, destination: str) -> tuple[int, ...] | None:
        """Where a move reads, if it reads a plain window of its source."""
        ends = [self.band.buffers[name] for name in (source, destination)]
        plain = all(route.near == route.far for route in move.routes)
        if not plain or any(own.transposed or own.shape != self.facts.shapes[own.name] for own in ends):
            return None
        start, corner = (origin_of(own, self.tiles[own.name].place) for own in ends)
        offset = tuple(int(b - a) for a, b in zip(start, corner, strict=True))
        inside = all(0 <= at <= n - own for at, n, own in zip(offset, ends[0].shape, ends[1].shape, strict=True))
        return offset if inside else None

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
        return tuple(value for name in names if (value := self.tiles[name].value))

    def _write(self, name: str) -> str:
        tile, storage = self.tiles[name], self.band.buffers[name]
        tensor = Tensor(
            self.names.fresh(name), storage.memory, self.facts.shapes[name], storage.dtype.name, tile.buffer
        )
        tile.buffer, tile.value = tensor.buffer, self.names.add(tensor)
        return tensor.name

    def _cycles(self, instruction: Instruction, place: Place) -> int:
        lengths = tuple(map(len, place[: len(self.band.loops)]))
        if isinstance(instruction, Compute) and instruction.granules:
            lengths = tuple(n + -n % granule for n, granule in zip(lengths, instruction.granules, strict=True))
        return self.facts.prices(instruction.step, lengths)

    def _work(self, instructions: Sequence[Instruction], place: Place, clear: float | None = None) -> Work:
        tiles = {name: self.tiles[name] for own in instructions for name in own.buffers}
        held = tuple((name, tile.buffer, tile.place) for name, tile in tiles.items())
        return Work(self.facts.number, tuple(instructions), place, held, clear)


def is_fill(instruction: Instruction) -> bool:
    """Whether a rotation is an operation. The cube's first product clears its accumulator for nothing."""
    return isinstance(instruction, Rotate) and instruction.clear is not None and not instruction.performs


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
