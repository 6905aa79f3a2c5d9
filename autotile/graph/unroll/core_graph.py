"""Turns what one core does in one run of a band into operations on tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct

from autotile.check.executor import place_of
from autotile.graph.records import Op, Tensor, pipe_name
from autotile.graph.unroll.band_facts import BandFacts, Recurrence
from autotile.graph.unroll.clock import Clock
from autotile.graph.unroll.overlaps import Bounds, Overlaps, reached
from autotile.ir.ragged import Contents
from autotile.ir.tile_program import Copy, Fill, Instruction, Signal, View, Wait
from autotile.ir.trace import follow, scalar
from autotile.targets.schema import DDR


class Work(Struct, frozen=True, gc=False):
    """What an operation does, for the simulator."""

    band: int
    instruction: Instruction
    values: tuple[int, ...]  # of the band's variables
    held: dict[str, str | None]  # for each of the band's buffers, the graph's; None if nothing has written it
    clear: float | None = None  # the value to which the cube's first product sets its accumulator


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
    """The data of a buffer in one turn. It has no buffer in the graph until it is written."""

    turn: int
    buffer: str | None = None
    versions: tuple[str, ...] = ()  # the tensors that hold it now: several, if it is written in pieces
    fill: tuple[Fill, list[int]] | None = None  # one on the cube that no product has done yet, with its variables
    # In a ring: the operations that it must follow into its slot, and those that have written and read it.
    earlier: tuple[str, ...] = ()
    writers: tuple[str, ...] = ()
    readers: tuple[str, ...] = ()


Tiles = Mapping[str, _Tile]  # by buffer, those of one instruction


class BandRun:
    """What the cores of a group share while they run a band once. `number` counts the runs of all bands."""

    def __init__(self, facts: BandFacts, names: Names, number: int) -> None:
        self.facts, self.names, self.number = facts, names, number
        self.ends: dict[str, int] = {}  # when each operation is over, and each tensor ready
        self.parts = {name: Overlaps(cell) for name, cell in facts.cells.items()}  # of split reductions


class CoreGraph:
    def __init__(self, run: BandRun, pins: Sequence[str | None]) -> None:
        """`pins` are the graph's names for the core's vector cores. Only a mixed band has more than one."""
        self.run, self.facts, self.names, self.band, self.pins = run, run.facts, run.names, run.facts.band, pins
        self.tiles: dict[tuple[str, int, int, int], _Tile] = {}  # by buffer, vector core, turn and slot
        self.slots: dict[str, _Tile] = {}  # the last tile in each slot of each ring
        self.overlaps = {name: Overlaps(cell) for name, cell in run.facts.cells.items()}

    def operations(self, values: list[int], data: Contents) -> Iterator[tuple[int, Op, Work]]:
        """The operations in the program's order, each with the cycle in which it starts."""
        clock = Clock(self.run.ends)
        for node in follow(self.facts.body, values, data):
            if isinstance(node, Signal | Wait):
                clock.synchronise(node, values)
            elif isinstance(node, Instruction) and self.facts.is_operation(node, values):
                for op, work in self._unroll(node, values):
                    yield clock.start(op, work.instruction.pipe, work.values), op, work
            elif isinstance(node, Fill):
                self._tile(node.views[0], values).fill = node, list(values)

    def _tile(self, view: View, values: list[int]) -> _Tile:
        """The tiles of a packed buffer are kept apart, so that each can be evicted and loaded again alone."""
        side, turn = view.vector_core.evaluate(values) if view.vector_core else 0, view.turn.evaluate(values)
        if (key := (view.buffer, side, turn, view.slot.evaluate(values))) not in self.tiles:
            self.tiles[key] = _Tile(turn)
        return self.tiles[key]

    def _unroll(self, node: Instruction, values: list[int]) -> Iterator[tuple[Op, Work]]:
        tiles = {view.buffer: self._tile(view, values) for view in node.views if view.buffer in self.band.buffers}
        pin = self.pins[node.pipe.vector_core.evaluate(values) if node.pipe.vector_core else 0]
        clear = None
        if isinstance(node, Copy):
            source = tiles.get(node.value.tensor)
            if source and source.fill:  # the reduction was empty, so no product cleared its accumulator
                yield from self._unroll(*source.fill)
            op = self._copy(node, values, tiles, pin)
        else:
            result = node.views[0].buffer
            clear = pending[0].value if (pending := tiles[result].fill) else None
            op = self._compute(node, values, tiles, pin if result in self.facts.on_vector else None)
        held = {name: tile.buffer for name, tile in tiles.items()}
        yield op, Work(self.band.number, node, tuple(values), held, clear)

    def _compute(self, node: Instruction, values: list[int], tiles: Tiles, pin: str | None) -> Op:
        facts, inputs, result = self.facts, _versions(tiles), tiles[node.views[0].buffer]
        steps = node.computes if isinstance(node, Recurrence) else (node,)
        if (operand := facts.overwritten.get(id(node))) and not result.buffer:
            result.buffer = tiles[operand].buffer
        written = dict.fromkeys(name for step in steps for name in facts.written[id(step)])
        outputs = tuple(self._write(name, tiles[name]) for name in written)
        kind = facts.kinds[id(steps[0])] if len(steps) == 1 else "recurrence"
        cycles = sum(facts.cycles(step, values) for step in steps)
        return Op(self.names.fresh(kind), kind, pipe_name(node.pipe.name), inputs, outputs, cycles, pin)

    def _copy(self, copy: Copy, values: list[int], tiles: Tiles, pin: str | None) -> Op:
        source, destination = copy.value.tensor, copy.write.tensor
        loads, stores = (name not in tiles or self.band.buffers[name].memory == DDR for name in (source, destination))
        inputs, after, offset = _versions(tiles), tuple[str, ...](), None
        # A load that needs more than DDR could not be repeated after a spill, so it is no copy_in.
        kind = (
            "copy_out" if stores else "move" if not loads else "copy_in" if source in tiles or not inputs else "gather"
        )
        name = self.names.fresh(kind)
        if destination not in tiles:
            output, after = self._access(name, copy, values, stores=True)
        elif self.facts.is_piece(copy):
            inputs, output = tiles[source].versions, self._write_piece(copy, values, tiles[destination])
        else:
            output = self._write(destination, tiles[destination])
        if source not in tiles:
            region, after = self._access(name, copy, values, stores=False)
            inputs = (region, *inputs)
        elif loads:
            tiles[source].readers += (name,)
        elif not stores:
            offset = self._window(copy, values)
        elif destination in tiles:
            after = tiles[destination].earlier
            tiles[destination].writers += (name,)
        # An operation runs where its source is, so the cube sends what a vector core takes from its accumulator.
        pin = pin if (destination if loads else source) in self.facts.on_vector else None
        pipe, cycles = pipe_name(copy.pipe.name), self.facts.cycles(copy, values)
        return Op(name, kind, pipe, inputs, (output,), cycles, pin, offset, after)

    def _access(self, op: str, copy: Copy, values: list[int], stores: bool) -> tuple[str, tuple[str, ...]]:
        """The region of DDR that a copy reaches, and the copies that it follows because they reach it too."""
        far, place = copy.write if stores else copy.value, place_of(copy, values)
        bounds = reached(far, self.facts.program.tensors[far.tensor].shape, place)
        after: Sequence[str] = ()
        if copy.first is not None:  # the first part of a reduction replaces, and the others follow it in any order
            after = self.run.parts[far.tensor].add(op, bounds, bool(scalar(copy.first, values)))
        elif far.tensor in self.overlaps and not copy.combine and not copy.partial:
            after = self.overlaps[far.tensor].add(op, bounds, stores)
        return self._region(far.tensor, bounds), tuple(after)

    def _region(self, name: str, bounds: Bounds) -> str:
        """A tensor that the kernel writes is named anew in each run of a band, so that a load from it is clean
        unless this very run stores to it. There each copy has a region to itself, and `after` orders them."""
        tensor, known = self.facts.program.tensors[name], self.names.tensors
        buffer = name if tensor.role == "input" else f"{name}@{self.run.number}"
        if buffer not in known:
            self.names.add(Tensor(buffer, DDR, tuple(tensor.shape), tensor.dtype.name))
        region = f"{buffer}[{','.join(f'{span.start}:{span.stop}' for span in bounds)}]"
        if name in self.overlaps:
            region = self.names.fresh(region)
        if region not in known:
            shape, offset = tuple(map(len, bounds)), tuple(span.start for span in bounds)
            self.names.add(Tensor(region, DDR, shape, tensor.dtype.name, buffer, offset))
        return region

    def _offset(self, move: Copy, values: list[int], whole: str, part: str) -> tuple[int, ...] | None:
        """Where the tile at one end starts in that at the other, if both are stored as the tensor is."""
        if move.write.subscripts != move.value.subscripts or not self.facts.plain.issuperset((whole, part)):
            return None
        origins = {view.buffer: view.origin for view in move.views}
        ends = zip(origins[whole], origins[part], strict=True)
        return tuple(int(corner.evaluate(values) - start.evaluate(values)) for start, corner in ends)

    def _window(self, move: Copy, values: list[int]) -> tuple[int, ...] | None:
        """Where a move reads, if it reads a plain window of its source."""
        source, destination, shapes = move.value.tensor, move.write.tensor, self.facts.shapes
        offset = self._offset(move, values, source, destination)
        ends = zip(offset or (), shapes[source], shapes[destination], strict=False)
        return offset if all(0 <= start <= whole - part for start, whole, part in ends) else None

    def _write(self, name: str, tile: _Tile) -> str:
        buffer = self.band.buffers[name]
        tensor = Tensor(self.names.fresh(name), buffer.memory, self.facts.shapes[name], buffer.dtype.name, tile.buffer)
        tile.buffer, tile.versions, tile.fill = tensor.buffer, (self.names.add(tensor),), None
        return tensor.name

    def _write_piece(self, move: Copy, values: list[int], tile: _Tile) -> str:
        """Write part of what the other unit reads. Pieces do not wait for each other, and a reader waits for all."""
        name = move.write.tensor
        buffer, shape = self.band.buffers[name], self.facts.shapes[name]
        if not tile.buffer:
            label = self._take_slot(name, tile) if buffer.memory == DDR else self.names.fresh(name)
            tile.buffer = self.names.add(Tensor(label, buffer.memory, shape, buffer.dtype.name))
        if offset := self._offset(move, values, name, move.value.tensor) or ():
            ends = zip(offset, shape, self.facts.shapes[move.value.tensor], strict=True)
            shape = tuple(min(part, whole - start) for start, whole, part in ends)
        piece = Tensor(self.names.fresh(name), buffer.memory, shape, buffer.dtype.name, tile.buffer, offset)
        tile.versions += (self.names.add(piece),)
        return piece.name

    def _take_slot(self, ring: str, tile: _Tile) -> str:
        """The name of the tile's slot. The scheduler does not place rings, so the tile follows the last one there."""
        slot = f"{ring}@{self.run.number}[{tile.turn % self.band.buffers[ring].copies}]"
        if last := self.slots.get(slot):
            tile.earlier = last.readers or last.writers
        self.slots[slot] = tile
        return slot


def _versions(tiles: Tiles) -> tuple[str, ...]:
    """A buffer that has been written is an input of every later writer too, which is then in place."""
    return tuple(version for tile in tiles.values() for version in tile.versions)
