"""What must hold of a band's buffers: capacity, alignment, overlap, lifetimes, and the GEMM rules."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from autotile.lower.tile_program import BandProgram, Compute, Rotate, Storage, Transfer
from autotile.targets.schema import Target


def _end(buffer: Storage) -> int:
    return buffer.offset + buffer.bytes * buffer.copies


def _element_at(buffer: Storage, address: int) -> str:
    copy, byte = divmod(address - buffer.offset, buffer.bytes)
    return f"element {byte * 8 // buffer.dtype.bits} of {f'copy {copy} of ' * (buffer.copies > 1)}{buffer.name}"


def capacity(band: BandProgram, target: Target) -> Iterator[str]:
    for buffer in band.buffers.values():
        memory = target.memory[buffer.memory]
        where = f"from step {buffer.alloc}, {buffer.name} takes bytes [{buffer.offset}, {_end(buffer)})"
        if buffer.offset < 0 or _end(buffer) > memory.bytes:
            first = _element_at(buffer, buffer.offset if buffer.offset < 0 else max(memory.bytes, buffer.offset))
            yield f"{where} of the {memory.bytes} in {buffer.memory}: {first} lies outside"
        for low, high in memory.reserved:
            if low < _end(buffer) and buffer.offset < high:
                yield f"{where}: {_element_at(buffer, max(low, buffer.offset))} is in the reserved [{low}, {high})"


def alignment(band: BandProgram, target: Target) -> Iterator[str]:
    for buffer in band.buffers.values():
        align = target.memory[buffer.memory].align
        if buffer.offset % align or buffer.bytes % align:
            yield f"at step {buffer.alloc}, element 0 of a copy of {buffer.name} is not aligned to {align} B"
        if buffer.pitch * buffer.dtype.bits % (8 * align):
            yield f"at step {buffer.alloc}, element {buffer.pitch} of {buffer.name} starts a row off the {align} B grid"
    for transfer, _ in band.instructions():
        if isinstance(transfer, Transfer):
            buffer = band.buffers[transfer.buffers[0]]
            if transfer.strides != (own := tuple(math.prod(buffer.shape[k + 1 :]) for k in range(len(buffer.shape)))):
                yield f"step {transfer.step} moves {buffer.name} by strides {transfer.strides}, and its own are {own}"


def overlap(band: BandProgram, _: Target) -> Iterator[str]:
    live: dict[str, list[Storage]] = defaultdict(list)
    for b in sorted(band.buffers.values(), key=lambda buffer: buffer.alloc):
        live[b.memory] = [a for a in live[b.memory] if a.erase > b.alloc]
        for a in live[b.memory]:
            if (address := max(a.offset, b.offset)) < min(_end(a), _end(b)):
                both = f"{_element_at(a, address)} and {_element_at(b, address)}"
                yield f"at step {b.alloc}, byte {address} of {b.memory} is both {both}"
        live[b.memory].append(b)


def lifetimes(band: BandProgram, _: Target) -> Iterator[str]:
    """A buffer is live wherever it is used, and throughout any loop whose next iteration needs it."""
    nest, instructions = band.nest(), list(band.instructions())
    for outer, inner in itertools.pairwise(band.loops[loop.loop] for loop in nest if not loop.level):
        if outer.kind == "reduced" != inner.kind:
            yield f"the reduction along {outer.name} is ordered outside {inner.name}, so its sums have no home"
    inside = [[i.step for i, around in instructions if len(around) >= depth] for depth in range(len(nest) + 1)]
    homes = {i.buffers[0]: len(around) for i, around in instructions if isinstance(i, Rotate)}
    needed: dict[str, set[int]] = defaultdict(set)
    ends = [{min(steps), max(steps)} for steps in inside]
    for instruction, around in instructions:
        for name in instruction.buffers:
            needed[name].add(instruction.step)
            if len(around) > homes[name]:
                needed[name] |= ends[homes[name] + 1]
            if band.buffers[name].copies > 1 or band.recurrence:
                needed[name] |= ends[0]
    for name, steps in needed.items():
        buffer = band.buffers[name]
        if missed := sorted(step for step in steps if not buffer.alloc <= step < buffer.erase):
            yield f"{name} is live during [{buffer.alloc}, {buffer.erase}), and is needed at step {missed[0]}"


def gemm_rules(band: BandProgram, target: Target) -> Iterator[str]:
    if not band.matrix or not target.cube:
        return
    cube = target.cube
    for instruction, _ in band.instructions():
        if (
            isinstance(instruction, Transfer)
            and instruction.memories[1] in (cube.left, cube.right)
            and instruction.pad != 0
        ):
            yield f"step {instruction.step} pads the tail of {instruction.buffers[0]} with {instruction.pad}, not 0"
        if isinstance(instruction, Compute) and instruction.granules:
            result, left, right = (band.buffers[name] for name in instruction.buffers)
            if (result.memory, left.memory, right.memory) != (cube.accumulator, cube.left, cube.right):
                yield f"step {instruction.step} multiplies buffers that the cube cannot reach"
            m, n, k = band.matrix
            for side, granule in zip((m, k, n), cube.types[left.dtype.name].granule, strict=True):
                name, tiles = band.loops[side].name, band.tiles[side]
                if any(tile % granule for tile in tiles):
                    yield f"the tiles {list(tiles)} of {name} are not whole granules of {granule}"
                if tiles[-1] > cube.max_tile:
                    yield f"the tile {tiles[-1]} of {name} is over the limit of {cube.max_tile}"
    pairs = list(zip(band.loops, band.tiles, strict=True))
    for k, (loop, tiles) in enumerate(pairs):
        if k not in band.matrix and tiles[-1] != 1:
            yield f"the inner tile of {loop.name} is {tiles[-1]}, and one product covers one value of it"
    split = [loop.name for loop, tiles in pairs if loop.kind == "reduced" and tiles[0] < loop.extent]
    unequal = [loop.name for loop, tiles in pairs if loop.kind != "reduced" and tiles[0] != tiles[-1]]
    for reduced, other in itertools.islice(itertools.product(split, unequal), 1):
        yield f"{reduced} is split, so partial sums stay in {cube.accumulator}, yet the two tiles of {other} differ"
