"""Which instructions of a band become operations, and what can be known of them before the band runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from autotile.check.executor import place_of
from autotile.check.instructions import path_of
from autotile.check.lowered import Lowered
from autotile.ir import expr
from autotile.ir.tile_program import (
    Band,
    Body,
    Buffer,
    Compute,
    Copy,
    Elementwise,
    Fill,
    For,
    If,
    Instruction,
    Matmul,
    Node,
    Reduce,
    nodes,
)
from autotile.targets.schema import DDR

Prices = Callable[[int, tuple[int, ...]], int]  # the cycles of a step, on a tile of these lengths


class Recurrence(Instruction, frozen=True, kw_only=True):
    """The computes of one tile of a recurrence. They interleave, so together they are one operation."""

    computes: tuple[Compute, ...]
    body: Body


class BandFacts:
    def __init__(self, lowered: Lowered, band: Band, prices: Prices) -> None:
        self.program, self.target, self.band, self.prices = lowered.program, lowered.target, band, prices
        self.body, buffers = operations_of(band), band.buffers
        self.shapes = {name: _stored_shape(buffer) for name, buffer in buffers.items()}
        self.plain = {name for name, b in buffers.items() if not b.transposed and b.shape == self.shapes[name]}
        instructions = [instruction for instruction, _ in band.instructions()]
        # These three are by the id of an instruction.
        self.kinds = {id(node): _kind(node) for node in instructions}
        self.written = {id(node): _written(node) for node in instructions}
        self.overwritten = {id(node): self._overwritten(node) for node in instructions if isinstance(node, Compute)}
        accumulators = {node.write.tensor for node in instructions if isinstance(node, Matmul)}
        self.has_cube = bool(accumulators)
        self.on_vector = {name for name, b in buffers.items() if b.memory == self.target.vector.memory} - accumulators
        self.cells = self._cells([node for node in instructions if isinstance(node, Copy)])

    def is_operation(self, node: Node, values: Sequence[int]) -> bool:
        """Whether a node takes time. The cube's fills do not, nor does work along a ragged loop that is empty."""
        if isinstance(node, Fill):
            return node.views[0].buffer in self.on_vector
        if isinstance(node, Elementwise) and self.band.ragged and min(_lengths(node, values)) < 1:
            return all(place_of(node, values))
        return isinstance(node, Instruction)

    def is_piece(self, copy: Copy) -> bool:
        """Whether a copy into a buffer hands part of a tile from one unit of a mixed band to the other."""
        source, destination = path_of(self.band, copy)
        shared = (DDR, self.target.cube.staging) if self.target.cube and self.band.mixed else ()
        return source != DDR and destination in shared and copy.write.tensor not in self.on_vector

    def cycles(self, node: Instruction, values: Sequence[int]) -> int:
        lengths = _lengths(node, values)
        if isinstance(node, Compute) and node.padded:
            lengths = list(map(max, lengths, map(len, place_of(node, values))))
        return self.prices(node.step, tuple(max(length, 1) for length in lengths))

    def _overwritten(self, compute: Compute) -> str | None:
        """The operand whose place the plan gives to the result."""
        result = self.band.buffers[compute.write.tensor]
        for operand in map(self.band.buffers.__getitem__, _operands(compute)):
            same = (operand.memory, operand.offset, operand.bytes) == (result.memory, result.offset, result.bytes)
            if same and operand.erase == compute.step == result.alloc:
                return operand.name
        return None

    def _cells(self, copies: Sequence[Copy]) -> dict[str, list[int]]:
        """For each tensor that the band stores to, the widths of the largest box that one copy moves."""
        stored = {copy.write.tensor for copy in copies} - self.band.buffers.keys()
        cells: dict[str, list[int]] = {}
        for far, near in (ends for copy in copies for ends in itertools.permutations((copy.write, copy.value))):
            if far.tensor in stored:
                held = dict(zip(near.subscripts, self.band.buffers[near.tensor].shape, strict=True))
                sizes = zip(far.subscripts, self.program.tensors[far.tensor].shape, strict=True)
                widths = [held.get(index, size) for index, size in sizes]
                cells[far.tensor] = list(map(max, widths, cells.get(far.tensor, widths)))
        return cells


def operations_of(band: Band) -> Body:
    """The band's body, with one `Recurrence` in place of the computes of each tile if it is a recurrence."""

    def tile_computed(node: Node) -> object:
        found = [inner for inner, _ in nodes([node]) if isinstance(inner, Instruction | For)]
        tiles = {inner.tile if isinstance(inner, Compute) else None for inner in found if not _within_tile(inner)}
        return tiles.pop() if len(tiles) == 1 and not isinstance(node, If) else None

    def fold(body: Body) -> Body:
        folded: list[Node] = []
        for tile, run in itertools.groupby(body, tile_computed):
            if tile is None:
                folded += (replace(node, body=fold(node.body)) if isinstance(node, For | If) else node for node in run)
            else:
                folded.append(_recurrence(tuple(run)))
        return tuple(folded)

    return fold(band.body) if band.recurrence else band.body


def _within_tile(node: Node) -> bool:
    return isinstance(node, For) and not node.tiles


def _recurrence(body: Body) -> Recurrence:
    computes = tuple(node for node, _ in nodes(body) if isinstance(node, Compute))
    first, views = computes[0], tuple(dict.fromkeys(view for compute in computes for view in compute.views))
    return Recurrence(pipe=first.pipe, views=views, step=first.step, tile=first.tile, computes=computes, body=body)


def _stored_shape(buffer: Buffer) -> tuple[int, ...]:
    """The shape of one tile as it is stored. A scalar is padded to a row."""
    elements = buffer.bytes // buffer.packed * 8 // buffer.dtype.bits
    shape = buffer.shape[::-1] if buffer.transposed else buffer.shape
    return shape if math.prod(shape) == elements else (elements,)


def _lengths(node: Instruction, values: Sequence[int]) -> list[int]:
    return [int(stop.evaluate(values) - start.evaluate(values)) for start, stop in node.tile]


def _operands(node: Instruction) -> list[str]:
    parts = (node.write, node.value, node.guard) if isinstance(node, Elementwise) else ()
    return [load.tensor for part in parts if part for load in expr.loads(part)]


def _written(node: Instruction) -> list[str]:
    """Its result, and its scratch: the buffers that it has views of and does not name."""
    result, *others = (view.buffer for view in node.views)
    return [result, *(name for name in others if name not in _operands(node))]


def _kind(node: Instruction) -> str:
    if isinstance(node, Reduce):
        return "matmul" if isinstance(node, Matmul) else node.reduction
    value = node.value if isinstance(node, Compute) else None
    return value.op if isinstance(value, expr.Op) else "copy" if isinstance(value, expr.Load) else "fill"
