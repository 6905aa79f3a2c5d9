"""Executes single instructions of a tile program, on whichever bytes its caller gives for their buffers."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from autotile.check.arrays import Array, Evaluation, Fault, strided
from autotile.check.instructions import of_kind, path_of
from autotile.check.lowered import Lowered
from autotile.ir.affine import Affine, constant
from autotile.ir.dtypes import i64
from autotile.ir.expr import Expr, Load, apply, cast, loads, rewrite
from autotile.ir.kernel import BLOCK, Tensor
from autotile.ir.tile_program import Band, Buffer, Copy, Elementwise, Fill, Instruction, Reduce

JUNK = 0xFF  # NaN in every floating type, so that it spreads

Traffic = Counter[tuple[str, str]]  # bytes, by path


def core_order(band: Band) -> Sequence[int]:
    """Return the cores last to first, so that a dependence on their order shows, unless a store must be first."""
    rising = any(copy.first is not None for copy in of_kind(band, Copy))
    return range(band.cores)[:: 1 if rising else -1]


def place_of(instruction: Elementwise, values: Sequence[int]) -> list[range]:
    """The values that each variable takes in one execution of an instruction."""
    place = [range(value, value + 1) for value in values]
    for axis in instruction.axes:
        place[axis.variable] = range(axis.start.evaluate(values), axis.stop.evaluate(values))
    return place


class Executor:
    def __init__(self, lowered: Lowered, ddr: Mapping[str, Any], traffic: Traffic) -> None:
        """`ddr` has each tensor as a flat array. The bytes that move are added to `traffic`."""
        self.target, self.tensors, self.ddr, self.traffic = lowered.target, lowered.program.tensors, ddr, traffic
        self.blocks = StoredBlocks()
        self._addressed: dict[int, tuple[Elementwise, dict[str, Array]]] = {}  # by the id of an instruction
        self._bits = 7  # not yet counted as a byte. It starts so that the total is rounded up

    def execute(self, band: Band, instruction: Instruction, values: Sequence[int], tiles: Mapping[str, Any]) -> None:
        """`tiles` has a flat array for the tile of each buffer that the instruction reads or writes."""
        if isinstance(instruction, Fill):
            tiles[instruction.views[0].buffer][:] = instruction.value
            return
        assert isinstance(instruction, Elementwise)
        if isinstance(instruction, Copy) and instruction.pad is not None:
            tiles[instruction.write.tensor][:] = instruction.pad
        place = place_of(instruction, values)
        if not all(place):
            return
        if id(instruction) not in self._addressed:
            self._addressed[id(instruction)] = self._address(instruction)
        work, in_ddr = self._addressed[id(instruction)]
        arrays = dict(in_ddr)
        for view in work.views:
            if (flat := tiles.get(view.buffer)) is not None:
                origin = [int(start.evaluate(values)) for start in view.origin]
                arrays[view.buffer] = Array(_shaped(flat, band.buffers[view.buffer]), origin)
        evaluation = Evaluation(arrays, place, [axis.variable for axis in work.axes], bounded=isinstance(work, Copy))
        points = evaluation.where(work.mask).where(work.guard)
        if isinstance(work, Copy):
            self._copy(band, work, points, values[band.core])
        else:
            points.assign(work.write, work.value, work.reduction if isinstance(work, Reduce) else None)

    def finish(self) -> None:
        """Call when all cores have run a band. A store of less than a block has left junk in another's results."""
        for overrun in self.blocks.overruns():
            self.ddr[overrun.tensor][overrun.beyond.start : overrun.beyond.stop].view(np.uint8)[:] = JUNK
        self.blocks = StoredBlocks()

    def _copy(self, band: Band, copy: Copy, points: Evaluation, core: int) -> None:
        if not points.count:
            return
        combine = None if copy.first is not None and points.value(copy.first).all() else copy.combine
        points.assign(copy.write, copy.value, combine)
        ends = path_of(band, copy)
        stored = self.tensors.get(copy.write.tensor)
        if stored and not combine and (path := self.target.between(*ends)) and path.block > 1:
            addresses = np.ravel_multi_index(points.index(copy.write), _stored_shape(stored))
            self.blocks.add(stored, core, addresses, path.block)
        counted = self.tensors.get(copy.value.tensor) or stored or band.buffers[copy.write.tensor]
        count, self._bits = divmod(points.count * (2 if combine else 1) * counted.dtype.bits + self._bits, 8)
        self.traffic[ends] += count

    def _address(self, instruction: Elementwise) -> tuple[Elementwise, dict[str, Array]]:
        """The instruction with clamps and blocked layouts written into its subscripts, and its tensors in DDR."""

        def addressed(node: Expr) -> Expr:
            if not isinstance(node, Load):
                return node
            index = list(node.subscripts)
            if view := instruction.view(node.tensor):
                for dim, size in view.clamped:
                    low = view.origin[dim]
                    index[dim] = apply("min", apply("max", _wide(index[dim]), low), low + (size - 1))
            if node.tensor in self.tensors and self.tensors[node.tensor].fractal:
                row, column, block = index[-2], _wide(index[-1]), constant(BLOCK)
                index[-2:] = apply("floordiv", column, block), row, apply("mod", column, block)
            return Load(node.tensor, tuple(index), node.dtype)

        fields = {name: getattr(instruction, name) for name in ("write", "value", "guard")}
        changed = {name: rewrite(value, addressed) for name, value in fields.items() if value is not None}
        names = {load.tensor for value in changed.values() for load in loads(value)}
        shapes = {name: _stored_shape(self.tensors[name]) for name in names & self.tensors.keys()}
        arrays = {name: Array(self.ddr[name].reshape(shape), [0] * len(shape)) for name, shape in shapes.items()}
        return structs.replace(instruction, **changed), arrays


def _wide(index: Expr) -> Expr:
    """An index in a type that holds any address."""
    return index if isinstance(index, Affine) else cast(index, i64)


def _stored_shape(tensor: Tensor) -> tuple[int, ...]:
    if not tensor.fractal:
        return tensor.shape
    *batch, rows, columns = tensor.shape
    return (*batch, columns // BLOCK, rows, BLOCK)


def _shaped(flat: Any, buffer: Buffer) -> Any:
    try:
        data = strided(flat, 0, buffer.shape, [stride * flat.itemsize for stride in buffer.strides])
    except (ValueError, TypeError):
        raise Fault(f"a tile of {buffer.name} reaches outside its {len(flat)} elements") from None
    if not data.flags.forc:
        raise Fault(f"the strides {buffer.strides} of {buffer.name} leave gaps, or make its elements overlap")
    return data


class Overrun(NamedTuple):
    tensor: str
    core: int
    stored: range  # flat elements
    beyond: range  # the rest of the block that starts with them
    block_bytes: int


class StoredBlocks:
    """Collects the stores of one run of one band, and finds those that would overwrite another core's results.

    On a chip whose stores write whole blocks, a run of at least a block ends with a block that overlaps its own data.
    A shorter one takes the rest of its block along, as the core has read it. That loses whatever another core stores
    there in the same band, so each stretch of elements needs a block's room between its neighbours. A tensor is
    allocated in whole blocks.
    """

    def __init__(self) -> None:
        self._bursts: dict[tuple[Tensor, int], list[Any]] = defaultdict(list)  # rows of start, stop and core

    def add(self, tensor: Tensor, core: int, addresses: Any, block_bytes: int) -> None:
        """Records a store of the flat elements in the array `addresses`."""
        ordered = np.sort(addresses, axis=None, kind="stable")
        ends = np.flatnonzero(np.diff(ordered) > 1)
        starts, stops = ordered[np.append(0, ends + 1)], ordered[np.append(ends, -1)] + 1
        self._bursts[tensor, block_bytes].append(np.stack([starts, stops, np.full_like(starts, core)]))

    def overruns(self) -> Iterator[Overrun]:
        for (tensor, block_bytes), found in self._bursts.items():
            block = block_bytes * 8 // tensor.dtype.bits
            bursts = np.concatenate(found, axis=1)
            starts, stops, cores = bursts[:, np.argsort(bursts[0], kind="stable")]
            firsts = np.flatnonzero(np.diff(cores, prepend=-1))  # of the stretches that one core has to itself
            starts, stops, cores = starts[firsts], np.maximum.reduceat(stops, firsts), cores[firsts]
            allocated = -(-math.prod(tensor.shape) // block) * block
            room = np.maximum(np.append(starts[1:], allocated), stops) - np.minimum(np.append(0, stops[:-1]), starts)
            for k in np.flatnonzero(room < block).tolist():
                start, stop = int(starts[k]), int(stops[k])
                yield Overrun(tensor.name, int(cores[k]), range(start, stop), range(stop, start + block), block_bytes)
