"""What a chip demands of instructions: their types, the bytes that they reserve, whole blocks, and how parts join."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import structs

from autotile.check.blocks import StoredBlocks
from autotile.check.tensors import RandomContents
from autotile.check.trial import whole_box
from autotile.ir.affine import Affine
from autotile.ir.dtypes import Kind
from autotile.ir.expr import Const, Expr, Load, Op, identity, iterators, loads, walk
from autotile.ir.spread import bounding
from autotile.lower.instances import Coordinates, Instances
from autotile.lower.tile_program import BandProgram, Compute, For, Instruction, Storage, TileProgram, Transfer
from autotile.lower.trace import Body, trace
from autotile.lower.transfers import Transfers, origin_of
from autotile.lower.workspace import in_slice, layout_in_ddr
from autotile.targets.instructions import instruction, lacking, scalar_unit_takes, vector_unit_takes
from autotile.targets.schema import Target, Vector

_CORNERS = 3  # the innermost loops of a store, whose first and last tiles are tried in every combination


def types(band: BandProgram, target: Target) -> Iterator[str]:
    unit = target.vector
    for compute in (node for node, _ in band.instructions() if isinstance(node, Compute) and not node.on_cube):
        for op, dtypes in _instructions(band, compute, unit):
            if compute.method == "scalar" and scalar_unit_takes(unit, dtypes):
                continue
            if compute.method == "scalar" or not vector_unit_takes(unit, op, dtypes):
                who = "no unit has" if compute.method == "scalar" else "the vector unit has no"
                yield f"step {compute.step} writes {compute.buffers[0]}, and {who} {op} for {lacking(unit, op, dtypes)}"


def _instructions(band: BandProgram, compute: Compute, unit: Vector) -> Iterator[tuple[str, Sequence[Any]]]:
    action = compute.action
    yield from (instruction(node) for node in walk(action.value) if isinstance(node, Op))
    serial, written = action.member.serial, iterators(action.write)
    if action.reduction:
        operands = [load for load in loads(action.value) if written <= iterators(load)]
        along = [_along_row(load, band.buffers[load.tensor]) for load in operands]
        rows = unit.repeat_bytes and any(loops and not loops & written for loops in along)
        yield f"row_{action.reduction}" if rows and compute.method != "tree" else action.reduction, [action.write.dtype]
    row = _along_row(action.write, band.buffers[action.write.tensor]) - serial if unit.repeat_bytes else frozenset()
    if not action.reduction and isinstance(action.value, Load | Op) and not loads(action.write)[:-1]:
        for load in loads(action.value):
            if any(loads(index) and row and row <= iterators(index) for index in load.subscripts):
                yield "gather", [load.dtype]


def _along_row(load: Load, buffer: Storage) -> frozenset[int]:
    """The loops in the subscript of the dimension that is stored last."""
    long = [(index, span) for index, span in zip(load.subscripts, buffer.box, strict=False) if span.size > 1]
    return frozenset(long[0 if buffer.transposed else -1][1].loops) if long else frozenset()


def reserved_bytes(band: BandProgram, target: Target) -> Iterator[str]:
    unit = target.vector
    for op in sorted(band.operators() & unit.reserved.keys()):
        low, high = unit.reserved[op]
        for buffer in (buffer for buffer in band.buffers.values() if buffer.memory == unit.memory):
            end = buffer.offset + buffer.bytes * buffer.copies
            if buffer.offset < high and low < end:
                yield f"{buffer.name} takes bytes [{buffer.offset}, {end}), and {op} overwrites [{low}, {high})"


def joins(program: TileProgram) -> Iterator[str]:
    for number, band in enumerate(program.bands):
        for store in (node for node, _ in band.instructions() if isinstance(node, Transfer) and node.combines):
            if fault := (_unjoined if store.workspace else _not_atomic)(program, number, store):
                yield f"band {number}: step {store.step} stores partial results of {store.far}{fault}"


def _not_atomic(program: TileProgram, number: int, store: Transfer) -> str | None:
    band, target, dtype = program.bands[number], program.target, program.kernel.tensors[store.far].dtype
    if store.first_stores and _parts(band, store) == 1:
        return None
    if band.online:
        return " by a rescaling merge, which would take a lock"
    if not target.has_atomic(store.combines or "", dtype.name):
        return f" by an atomic {store.combines} of {dtype}, which {target.name} lacks"
    fills = [m.statement for m in band.members if m.statement.write.tensor == store.far and not m.statement.reduction]
    before = program.bands[number - 1].members if number else ()
    done = [(m.statement.domain, m.statement.write, m.statement.value, m.statement.ragged) for m in before]
    cleared = all((fill.domain, fill.write, fill.value, fill.ragged) in done for fill in fills)
    if target.atomics is not None and (store.first_stores or not cleared):
        return " atomically, and no band before it clears them"
    return None


def _unjoined(program: TileProgram, number: int, store: Transfer) -> str | None:
    """The bands that follow must fold in every slice, from the start that the source has."""
    band, parts = program.bands[number], _parts(program.bands[number], store)
    later = itertools.takewhile(lambda other: other.role == "join", program.bands[number + 1 :])
    writers = [m.statement for other in later for m in other.members if m.statement.write.tensor == store.far]
    if not writers or writers[-1].reduction != store.combines:
        return f", and no band after it joins them by {store.combines}"
    slices = [access.subscripts[0] for access in writers[-1].accesses if access.tensor == store.workspace]
    joined = [writers[-1].ranges[k] for index in slices for k in iterators(index)]
    if joined != [range(parts)]:
        return f" in {parts} parts, and the band after it joins {sum(map(len, joined))}"
    fresh = any(m.statement.write.tensor == store.far and not m.statement.reduction for m in band.members)
    neutral = identity(store.combines or "", writers[-1].write.element.dtype)
    starts = [fill.value.value if isinstance(fill.value, Const) else None for fill in writers[:-1]]
    return None if starts == ([neutral] if fresh else []) else ", and the band after it does not start them rightly"


def _parts(band: BandProgram, store: Transfer) -> int:
    """How many jobs store partial results of one element."""
    indexing = {k for span in store.footprint for k in span.loops}
    reduction = next(m for m in band.members if m.statement.write.tensor == store.far and m.statement.reduction)
    around = next(loops for node, loops in band.instructions() if node is store)
    count = 1
    for k in {loop.loop for loop in around if loop.loop not in indexing and reduction.schedule[loop.loop]}:
        tiles = -(-band.loops[k].extent // band.tiles[k][0])
        count *= band.parts.get(k, tiles)
    return count


def whole_blocks(program: TileProgram) -> Iterator[str]:
    for number, band in enumerate(program.bands):
        if band.cores > 1 and (body := _stores_alone(band.body)):
            for overrun in _corner_stores(program, structs.replace(band, body=body)).overruns():
                stored = f"elements [{overrun.stored.start}, {overrun.stored.stop}) of {overrun.tensor}"
                yield (
                    f"band {number}: core {overrun.core} stores only {stored}, and a block of "
                    f"{overrun.block_bytes} B around them reaches those of another core, or leaves the tensor"
                )


def _stores_alone(body: Body) -> tuple[For | Instruction, ...]:
    kept: list[For | Instruction] = []
    for node in body:
        if isinstance(node, For) and (inner := _stores_alone(node.body)):
            kept.append(structs.replace(node, body=inner))
        elif isinstance(node, Transfer) and node.outward and node.in_ddr and node.path.block > 1:
            kept += [node] if node.workspace or node.first_stores or not node.combines else []
    return tuple(kept)


def _corner_stores(program: TileProgram, band: BandProgram) -> StoredBlocks:
    """Of the first and the last tiles of each loop, where the shortest shares and the ends of rows lie."""
    kernel, blocks, instances = program.kernel, StoredBlocks(), Instances()
    contents, read = RandomContents(program.source), bounding(member.statement for member in band.members)
    data = {name: contents(kernel.tensors[name], whole_box(kernel.tensors[name])) for name in read}
    for store in (node for node, _ in band.instructions() if isinstance(node, Transfer)):
        near, tensor = band.buffers[store.buffers[0]], kernel.tensors[store.workspace or store.far]
        transfers = Transfers(store, near, layout_in_ddr(kernel, store), instances, _any_data)
        outer, seen = [loop.start for loop in band.outer], set()
        for window, core in itertools.product(_windows(band, store, tensor.dtype.bits), range(band.cores)):
            for node, place in trace(band, [*outer, core], window, data):
                if (
                    isinstance(node, Transfer)
                    and node.step == store.step
                    and (key := (core, node.part, *place)) not in seen
                ):
                    seen.add(key)
                    found = transfers.descriptors(place, origin_of(near, place), [0] * len(store.footprint))
                    blocks.add(tensor, core, in_slice(kernel, node, found), store.path.block)
    return blocks


def _windows(band: BandProgram, store: Transfer, bits: int) -> list[dict[int, range]]:
    """Enough tiles at each end of a loop for two blocks, and one more on either side."""
    tiles = [range(-(-loop.extent // levels[0])) for loop, levels in zip(band.loops, band.tiles, strict=True)]
    ends: dict[int, list[range]] = {}
    run = bits
    for span in reversed(store.footprint):
        for k in sorted(span.loops, key=lambda k: -k):
            count = 2 + 2 * 8 * store.path.block // (run * band.tiles[k][0])
            ends.setdefault(k, [tiles[k][:count], tiles[k][-count:]] if len(tiles[k]) > count else [tiles[k]])
        run *= span.size
    corners = [k for k in ends if len(ends[k]) > 1 and not band.loops[k].ragged][:_CORNERS]
    first = {k: ends[k][0] if k in ends else trips[:1] for k, trips in enumerate(tiles) if not band.loops[k].ragged}
    first |= {k: tiles[k] for loop in band.loops if loop.ragged for k in loop.ragged.groups}
    last = first | {k: ends[k][-1] for k in ends if k in first}
    return [
        *(first | dict(zip(corners, corner, strict=True)) for corner in itertools.product(*(ends[k] for k in corners))),
        last,
    ]


def _any_data(value: Expr, points: Coordinates) -> Any:
    """Every guard holds, and indices from data follow their loops, so that neighbours meet."""
    if isinstance(value, Affine):
        return value.evaluate(points)
    if value.dtype.kind is Kind.BOOL:
        return True
    return np.asarray(sum(points[k] for k in iterators(value)))
