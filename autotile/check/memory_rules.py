"""What must hold of a band's buffers: capacity, alignment, overlap, lifetimes, partial results, and the GEMM rules."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from autotile.ir.descriptors import Layout
from autotile.ir.expr import Const, Load, identity, walk
from autotile.lower.tile_program import BandProgram, Compute, Instruction, Rotate, Storage, Transfer
from autotile.program.splitting import reduces
from autotile.targets.schema import DDR, Target


def _end(buffer: Storage) -> int:
    return buffer.offset + buffer.bytes * buffer.copies


def _element_at(buffer: Storage, address: int) -> str:
    copy, byte = divmod(address - buffer.offset, buffer.bytes)
    return f"element {byte * 8 // buffer.dtype.bits} of {f'copy {copy} of ' * (buffer.copies > 1)}{buffer.name}"


def _on_chip(band: BandProgram) -> list[Storage]:
    return [buffer for buffer in band.buffers.values() if buffer.memory != DDR]


def capacity(band: BandProgram, target: Target) -> Iterator[str]:
    for buffer in _on_chip(band):
        memory = target.memory[buffer.memory]
        where = f"from step {buffer.alloc}, {buffer.name} takes bytes [{buffer.offset}, {_end(buffer)})"
        if buffer.offset < 0 or _end(buffer) > memory.bytes:
            first = _element_at(buffer, buffer.offset if buffer.offset < 0 else max(memory.bytes, buffer.offset))
            yield f"{where} of the {memory.bytes} in {buffer.memory}: {first} lies outside"
        hosts = (own for own in band.buffers.values() if not own.tensor and own.memory == buffer.memory)
        if buffer.in_scratch and not any(own.offset <= buffer.offset and _end(buffer) <= _end(own) for own in hosts):
            yield f"{where}, which are not within the scratch"
        for low, high in memory.reserved:
            if low < _end(buffer) and buffer.offset < high:
                yield f"{where}: {_element_at(buffer, max(low, buffer.offset))} is in the reserved [{low}, {high})"


def alignment(band: BandProgram, target: Target) -> Iterator[str]:
    for buffer in _on_chip(band):
        memory = target.memory[buffer.memory]
        align, start = memory.align, memory.start_align
        if buffer.offset % start or buffer.bytes % (start * buffer.packed):
            yield f"at step {buffer.alloc}, element 0 of a copy of {buffer.name} is not aligned to {start} B"
        if buffer.pitch * buffer.dtype.bits % (8 * align):
            yield f"at step {buffer.alloc}, element {buffer.pitch} of {buffer.name} starts a row off the {align} B grid"
    for transfer, _ in band.instructions():
        if isinstance(transfer, Transfer):
            buffer = band.buffers[transfer.buffers[0]]
            direction = -1 if buffer.transposed else 1
            if transfer.strides != (own := Layout.of(buffer.shape[::direction]).strides[::direction]):
                yield f"step {transfer.step} moves {buffer.name} by strides {transfer.strides}, and its own are {own}"


def overlap(band: BandProgram, _: Target) -> Iterator[str]:
    live: dict[str, list[Storage]] = defaultdict(list)
    for b in sorted(band.buffers.values(), key=lambda buffer: buffer.alloc):
        live[b.memory] = [a for a in live[b.memory] if a.erase > b.alloc]
        for a in live[b.memory]:
            if not (a.tensor and b.tensor) and (a.in_scratch or b.in_scratch):
                continue
            if (address := max(a.offset, b.offset)) < min(_end(a), _end(b)):
                both = f"{_element_at(a, address)} and {_element_at(b, address)}"
                yield f"at step {b.alloc}, byte {address} of {b.memory} is both {both}"
        live[b.memory].append(b)


def lifetimes(band: BandProgram, _: Target) -> Iterator[str]:
    """A buffer is live wherever it is used, and throughout any loop whose next iteration needs it."""
    instructions = list(band.instructions())
    steps: dict[int | None, list[int]] = defaultdict(list)  # by the id of a loop
    for instruction, around in instructions:
        for loop in (None, *map(id, around)):
            steps[loop].append(instruction.step)
    ends = {loop: {min(own), max(own)} for loop, own in steps.items()}
    homes = {i.buffers[0]: len(around) for i, around in instructions if isinstance(i, Rotate)}
    needed: dict[str, set[int]] = defaultdict(set)
    for instruction, around in instructions:
        for name in instruction.buffers:
            if not _overwrites(band, instruction, band.buffers[name]):
                needed[name].add(instruction.step)
            if len(around) > homes[name]:
                needed[name] |= ends[id(around[homes[name]])]
            if band.buffers[name].copies > 1 or band.recurrence:
                needed[name] |= ends[None]
    for name, own in needed.items():
        buffer = band.buffers[name]
        if missed := sorted(step for step in own if not buffer.alloc <= step < buffer.erase):
            yield f"{name} is live during [{buffer.alloc}, {buffer.erase}), and is needed at step {missed[0]}"


def _overwrites(band: BandProgram, instruction: Instruction, operand: Storage) -> bool:
    """Whether an operation is done in place: each element of the operand is read just where its result is written."""
    if not isinstance(instruction, Compute) or instruction.action.reduction or instruction.action.guard:
        return False
    action = instruction.action
    result = band.buffers[action.write.tensor]

    def addressing(load: Load, buffer: Storage) -> list[object]:
        dims = zip(load.subscripts, buffer.box, buffer.strides, buffer.shape, strict=True)
        return [(index, span.forms, stride * buffer.dtype.bits) for index, span, stride, width in dims if width > 1]

    loads = [node for node in walk(action.value) if isinstance(node, Load) and node.tensor == operand.name]
    same_place = (operand.memory, operand.offset, operand.bytes) == (result.memory, result.offset, result.bytes)
    alike = all(addressing(load, operand) == addressing(action.write, result) for load in loads)
    return operand is not result and same_place and alike and bool(loads)


def reductions(band: BandProgram, _: Target) -> Iterator[str]:
    """Results stored before their reduction ends must start at its identity, be combined, and have no other use."""
    instructions = list(band.instructions())
    cleared = {i.buffers[0]: i.clear for i, _ in instructions if isinstance(i, Rotate)}
    for store, around in instructions if not band.recurrence else ():
        if not isinstance(store, Transfer) or not (store.outward and store.in_ddr):
            continue
        users = [m for m in band.members if any(access.tensor == store.far for access in m.statement.accesses)]
        writers = (
            [m for m in users if m.statement.write.tensor == store.far]
            if band.sides
            else [r.member for r in store.routes]
        )
        open_loops = [loop.loop for member in writers for loop in around if reduces(member, loop.loop)]
        if not open_loops and not store.combines:
            continue
        early = {reader for online in band.online for reader in online.readers}
        *fills, last = (m.statement for m in users if m.index not in early or m.statement.write.tensor == store.far)
        if not last.reduction or store.combines != last.reduction:
            name = band.loops[open_loops[0]].name if open_loops else "no loop"
            yield f"step {store.step} stores {store.far} inside the reduction along {name}, and does not combine it"
            continue
        starts = [fill.value.value if isinstance(fill.value, Const) and not fill.reduction else None for fill in fills]
        starts = starts or [None if store.first_stores else cleared[store.buffers[0]]]
        neutral = identity(last.reduction, last.write.element.dtype)
        if len(starts) != 1 or starts[0] is None or (starts[0] != neutral and last.reduction not in ("max", "min")):
            yield f"step {store.step} combines parts of {store.far}, and they do not each start once, at {neutral}"


def _lone_tiles(band: BandProgram, side: tuple[int, ...], granule: int) -> Iterator[str]:
    """Where the other loops of a side have tiles of 1, one loop is the side, and is cut only between granules."""
    for level in (0, 1):
        several = [(band.loops[k], band.tiles[k][level]) for k in side if band.tiles[k][level] > 1]
        if len(several) == 1:
            loop, tile = several[0]
            if tile % granule and tile < loop.extent:
                yield f"the tile {tile} of {loop.name} is not whole granules of {granule}"


def gemm_rules(band: BandProgram, target: Target) -> Iterator[str]:
    if not band.sides or not target.cube:
        return
    cube = target.cube
    products = [i for i, _ in band.instructions() if isinstance(i, Compute) and i.on_cube]
    operands = {name for product in products for name in product.buffers[1:]}
    for instruction, _ in band.instructions():
        if (
            isinstance(instruction, Transfer)
            and not instruction.outward
            and instruction.buffers[0] in operands
            and instruction.pad != 0
        ):
            yield f"step {instruction.step} pads the tail of {instruction.buffers[0]} with {instruction.pad}, not 0"
        if isinstance(instruction, Compute) and instruction.on_cube:
            result, left, right = (band.buffers[name] for name in instruction.buffers)
            if (result.memory, left.memory, right.memory) != (cube.accumulator, cube.left, cube.right):
                yield f"step {instruction.step} multiplies buffers that the cube cannot reach"
            m, n, k = instruction.sides
            for side, granule in zip((m, k, n), cube.types[left.dtype.name].granule, strict=True):
                name, tiles = " x ".join(band.loops[loop].name for loop in side), band.tiles[side[0]][:2]
                if len(side) > 1:  # only the matrix is padded
                    yield from _lone_tiles(band, side, granule)
                    tiles = tuple(w for w, span in zip(result.shape, result.box, strict=True) if span.loops == side)
                if any(tile % granule for tile in tiles):
                    yield f"the tiles {list(tiles)} of {name} are not whole granules of {granule}"
                if tiles[-1] > cube.max_tile:
                    yield f"the tile {tiles[-1]} of {name} is over the limit of {cube.max_tile}"
            for place, (loop, tiles) in enumerate(zip(band.loops, band.tiles, strict=True)):
                if instruction.action.member.schedule[place] and place not in (*m, *n, *k) and tiles[1] != 1:
                    yield f"the inner tile of {loop.name} is {tiles[1]}, and one product covers one value of it"
    pairs = [pair for pair in zip(band.loops, band.tiles, strict=True) if not (band.mixed and pair[0].whole)]
    split = [loop.name for loop, tiles in pairs if loop.kind == "reduced" and tiles[0] < loop.extent]
    unequal = [loop.name for loop, tiles in pairs if loop.kind != "reduced" and tiles[0] != tiles[1]]
    for reduced, other in itertools.islice(itertools.product(split, unequal), 1):
        yield f"{reduced} is split, so partial sums stay in {cube.accumulator}, yet the two tiles of {other} differ"
