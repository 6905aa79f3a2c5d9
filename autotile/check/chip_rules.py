"""What a chip demands of instructions: their types, the bytes that they reserve, whole blocks, and how parts join."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import structs

from autotile.check.arrays import Evaluation
from autotile.check.executor import StoredBlocks, place_of
from autotile.check.instructions import member_named, of_kind, path_of, stored_tensor, stores, tiled_loops
from autotile.check.lowered import Lowered
from autotile.check.tensors import RandomContents, whole_box
from autotile.ir.affine import Affine
from autotile.ir.dtypes import DType
from autotile.ir.expr import Const, Expr, Load, Op, identity, iterators, loads, walk
from autotile.ir.kernel import Tensor
from autotile.ir.spread import bounding
from autotile.ir.strides import flat_address
from autotile.ir.tile_program import Band, Body, Buffer, Compute, Copy, For, If, Let, Matmul, Node, Reduce, nodes
from autotile.ir.trace import follow, start_values
from autotile.targets.instructions import instruction, lacking, reserving_operator, scalar_unit_takes, vector_unit_takes
from autotile.targets.schema import Target, Vector

_CORNERS = 3  # the innermost loops of a store, whose first and last tiles are tried in every combination


def types(band: Band, target: Target) -> Iterator[str]:
    unit = target.vector
    for compute in _off_the_cube(band):
        for op, dtypes in _instructions(band, compute, unit):
            if compute.method == "scalar" and scalar_unit_takes(unit, dtypes):
                continue
            if compute.method == "scalar" or not vector_unit_takes(unit, op, dtypes):
                who = "no unit has" if compute.method == "scalar" else "the vector unit has no"
                cause = f"{who} {op} for {lacking(unit, op, dtypes)}"
                yield f"step {compute.step} writes {compute.write.tensor}, and {cause}"


def _off_the_cube(band: Band) -> list[Compute]:
    return [compute for compute in of_kind(band, Compute) if not isinstance(compute, Matmul)]


def _instructions(band: Band, compute: Compute, unit: Vector) -> Iterator[tuple[str, Sequence[DType]]]:
    """The operators that a compute takes, each with the types that it works on."""
    yield from (instruction(node) for node in walk(compute.value) if isinstance(node, Op))
    member, write = member_named(band, compute.statement), compute.write
    # In a recurrence the subscripts are in the statement's iterators, and not in the band's loops.
    pairs = zip(compute.instance, member.iterators, strict=True) if band.recurrence else ()
    in_band = {value.plain: form.iterators for value, form in pairs}

    def loops_of(value: Expr) -> set[int]:
        return {k for variable in iterators(value) for k in in_band.get(variable, [variable])}

    if isinstance(compute, Reduce):
        written, summed = loops_of(write), any(axis.variable not in iterators(write) for axis in compute.axes)
        along = [_along_row(band.buffers[load.tensor]) for load in loads(compute.value) if written <= loops_of(load)]
        rows = unit.repeat_bytes and summed and any(loops and not loops & written for loops in along)
        yield f"row_{compute.reduction}" if rows and compute.method != "tree" else compute.reduction, [write.dtype]
    elif unit.repeat_bytes and len(loads(write)) == 1:
        row = _along_row(band.buffers[write.tensor]) - member.serial
        for load in loads(compute.value):
            if row and any(loads(index) and row <= loops_of(index) for index in load.subscripts):
                yield "gather", [load.dtype]


def _along_row(buffer: Buffer) -> frozenset[int]:
    """The loops that move along the dimension that is stored last."""
    long = [loops for loops, size in zip(buffer.loops, buffer.sizes, strict=True) if size > 1]
    return frozenset(long[0 if buffer.transposed else -1] if long else ())


def vector_operators(band: Band) -> set[str]:
    """The operators of a band's vector instructions, as the keys of what they reserve."""
    computes = [compute for compute in _off_the_cube(band) if compute.method != "scalar"]
    values = (node for compute in computes for node in walk(compute.value) if isinstance(node, Op))
    reductions = {compute.reduction for compute in computes if isinstance(compute, Reduce)}
    return {reserving_operator(*instruction(node)) for node in values} | reductions


def reserved_bytes(band: Band, target: Target) -> Iterator[str]:
    unit = target.vector
    for op in sorted(vector_operators(band) & unit.reserved.keys()):
        low, high = unit.reserved[op]
        for buffer in (buffer for buffer in band.buffers.values() if buffer.memory == unit.memory):
            end = buffer.offset + buffer.bytes * buffer.copies
            if buffer.offset < high and low < end:
                yield f"{buffer.name} takes bytes [{buffer.offset}, {end}), and {op} overwrites [{low}, {high})"


def joins(lowered: Lowered) -> Iterator[str]:
    bands = lowered.nest.bands
    for position, band in enumerate(bands):
        for store, around in stores(band):
            if store.partial:
                fault = _unjoined(band, store, _parts(band, store, around), bands[position + 1 :])
            elif store.combine and (store.first is None or _parts(band, store, around) > 1):
                fault = _not_atomic(band, store, bands[position - 1] if position else None, lowered.target)
            else:
                continue
            if fault:
                yield f"band {band.number}: step {store.step} stores partial results of {stored_tensor(store)}{fault}"


def _not_atomic(band: Band, store: Copy, before: Band | None, target: Target) -> str | None:
    tensor, dtype = store.write.tensor, store.write.dtype
    if any(member.reads_early for member in band.members):
        return " by a rescaling merge, which would take a lock"
    if not target.has_atomic(store.combine or "", dtype.name):
        return f" by an atomic {store.combine} of {dtype}, which {target.name} lacks"
    fills = [m.statement for m in band.members if m.statement.write.tensor == tensor and not m.statement.reduction]
    earlier = (member.statement for member in before.members) if before else ()
    done = [(statement.domain, statement.write, statement.value, statement.ragged) for statement in earlier]
    cleared = all((fill.domain, fill.write, fill.value, fill.ragged) in done for fill in fills)
    if target.atomics is not None and (store.first is not None or not cleared):
        return " atomically, and no band before it clears them"
    return None


def _unjoined(band: Band, store: Copy, parts: int, later: Sequence[Band]) -> str | None:
    """Return what is wrong with the bands that join the parts: they must fold in each one, from the source's start."""
    assert store.partial
    tensor, reduction = store.partial
    joining = itertools.takewhile(lambda other: other.role == "join", later)
    writers = [m.statement for other in joining for m in other.members if m.statement.write.tensor == tensor]
    if not writers or writers[-1].reduction != reduction:
        return f", and no band after it joins them by {reduction}"
    slices = [access.subscripts[0] for access in writers[-1].accesses if access.tensor == store.write.tensor]
    joined = [writers[-1].ranges[k] for index in slices for k in iterators(index)]
    if joined != [range(parts)]:
        return f" in {parts} parts, and the band after it joins {sum(map(len, joined))}"
    fresh = any(m.statement.write.tensor == tensor and not m.statement.reduction for m in band.members)
    neutral = identity(reduction, writers[-1].write.element.dtype)
    starts = [fill.value.value if isinstance(fill.value, Const) else None for fill in writers[:-1]]
    return None if starts == ([neutral] if fresh else []) else ", and the band after it does not start them rightly"


def _parts(band: Band, store: Copy, around: Sequence[For | If]) -> int:
    """How many jobs store partial results of one element."""
    indexing = {k for loops in band.buffers[store.value.tensor].loops for k in loops}
    tensor = stored_tensor(store)
    reduction = next(m for m in band.members if m.statement.write.tensor == tensor and m.statement.reduction)
    split = [band.loops[k] for k in set(tiled_loops(around)) - indexing if reduction.schedule[k]]
    return math.prod(loop.parts or -(-loop.extent // loop.tiles[0]) for loop in split)


def whole_blocks(lowered: Lowered) -> Iterator[str]:
    for band in lowered.nest.bands:
        for overrun in _corner_stores(lowered, band).overruns() if band.cores > 1 else ():
            stored = f"elements [{overrun.stored.start}, {overrun.stored.stop}) of {overrun.tensor}"
            yield (
                f"band {band.number}: core {overrun.core} stores only {stored}, and a block of "
                f"{overrun.block_bytes} B around them reaches those of another core, or leaves the tensor"
            )


def _corner_stores(lowered: Lowered, band: Band) -> StoredBlocks:
    """The stores of the first and the last tiles of each loop, where the shortest shares and the ends of rows lie."""
    tensors, blocks, outer = lowered.nest.tensors, StoredBlocks(), [loop.start for loop in band.outer]
    read = [tensors[name] for name in bounding(member.statement for member in band.members)]
    data = {tensor.name: RandomContents(lowered.source)(tensor, whole_box(tensor)) for tensor in read}
    for store, _ in stores(band):
        path, tensor = lowered.target.between(*path_of(band, store)), tensors[store.write.tensor]
        if not path or path.block == 1 or (store.combine and store.first is None):
            continue
        body, used, seen = _leading_to(store, band.body), sorted(iterators(store.write)), set()
        windows = _windows(band, band.buffers[store.value.tensor], 8 * path.block // tensor.dtype.bits)
        for window, core in itertools.product(windows, range(band.cores)):
            values = start_values(band, outer, core)
            for _ in follow(body, values, data, window):
                place = place_of(store, values)
                if all(place) and (key := (core, *(place[k] for k in used))) not in seen:
                    seen.add(key)
                    points = Evaluation({}, place, [axis.variable for axis in store.axes]).where(store.mask)
                    if points.count:
                        blocks.add(tensor, core, _addresses(store.write, tensor, points), path.block)
    return blocks


def _leading_to(store: Copy, body: Body) -> Body:
    """A body with no other instruction, and with only the loops and conditions that set a variable or hold it."""
    kept: list[Node] = []
    for node in body:
        if node is store or isinstance(node, Let):
            kept.append(node)
        elif isinstance(node, For | If):
            inner = [found for found, _ in nodes(node.body)]
            if any(found is store for found in inner) or all(isinstance(found, Let | For | If) for found in inner):
                kept.append(structs.replace(node, body=_leading_to(store, node.body)))
    return tuple(kept)


def _addresses(element: Load, tensor: Tensor, points: Evaluation) -> Any:
    """Return the flat elements that a store writes. An index from data is taken to rise with its loops."""
    index = []
    for subscript, size in zip(element.subscripts, tensor.shape, strict=True):
        form = subscript if isinstance(subscript, Affine) else Affine.of((k, 1) for k in iterators(subscript))
        index.append(np.clip(points.value(form), 0, size - 1))
    return flat_address(tensor.shape, index, tensor.fractal)


def _windows(band: Band, buffer: Buffer, block: int) -> list[dict[int, range]]:
    """Enough tiles at each end of a loop for two blocks of so many elements, and one more on either side."""
    tiles = [range(-(-loop.extent // loop.tiles[0])) for loop in band.loops]
    ends: dict[int, list[range]] = {}
    stride = 1
    for loops, size in zip(reversed(buffer.loops), reversed(buffer.sizes), strict=True):
        for k in sorted(loops, reverse=True):
            count = 2 + 2 * block // (stride * band.loops[k].tiles[0])
            ends.setdefault(k, [tiles[k][:count], tiles[k][-count:]] if len(tiles[k]) > count else [tiles[k]])
        stride *= size
    corners = [k for k in ends if len(ends[k]) > 1 and not band.loops[k].ragged][:_CORNERS]
    first = {k: ends[k][0] if k in ends else trips[:1] for k, trips in enumerate(tiles) if not band.loops[k].ragged}
    first |= {k: tiles[k] for loop in band.loops if loop.ragged for k in loop.ragged.groups}
    last = first | {k: ends[k][-1] for k in ends if k in first}
    combinations = itertools.product(*(ends[k] for k in corners))
    return [*(first | dict(zip(corners, corner, strict=True)) for corner in combinations), last]
