"""What must hold of a band's buffers: capacity, alignment, overlap, lifetimes, partial results, and the GEMM rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from autotile.check.instructions import joined_by, of_kind, stored_tensor, stores, tiled_loops
from autotile.ir.expr import Const, Load, identity, loads
from autotile.ir.strides import row_major_strides
from autotile.ir.tile_program import Band, Buffer, Compute, Copy, Fill, For, Instruction, Map, Matmul, Member
from autotile.targets.schema import DDR, Cube, Target


def _end(buffer: Buffer) -> int:
    return buffer.offset + buffer.bytes * buffer.copies


def _element_at(buffer: Buffer, address: int) -> str:
    copy, byte = divmod(address - buffer.offset, buffer.bytes)
    name = f"copy {copy} of {buffer.name}" if buffer.copies > 1 else buffer.name
    return f"element {byte * 8 // buffer.dtype.bits} of {name}"


def _on_chip(band: Band) -> list[Buffer]:
    return [buffer for buffer in band.buffers.values() if buffer.memory != DDR]


def capacity(band: Band, target: Target) -> Iterator[str]:
    for buffer in _on_chip(band):
        memory = target.memory[buffer.memory]
        where = f"from step {buffer.alloc}, {buffer.name} takes bytes [{buffer.offset}, {_end(buffer)})"
        if buffer.offset < 0 or _end(buffer) > memory.bytes:
            first = _element_at(buffer, buffer.offset if buffer.offset < 0 else max(memory.bytes, buffer.offset))
            yield f"{where} of the {memory.bytes} in {buffer.memory}: {first} lies outside"
        hosts = (host for host in band.buffers.values() if not host.tensor and host.memory == buffer.memory)
        if buffer.in_scratch and not any(host.offset <= buffer.offset and _end(buffer) <= _end(host) for host in hosts):
            yield f"{where}, which are not within the scratch"
        for low, high in memory.reserved:
            if low < _end(buffer) and buffer.offset < high:
                yield f"{where}: {_element_at(buffer, max(low, buffer.offset))} is in the reserved [{low}, {high})"


def alignment(band: Band, target: Target) -> Iterator[str]:
    for buffer in _on_chip(band):
        memory = target.memory[buffer.memory]
        align, start = memory.align, memory.start_align
        if buffer.offset % start or buffer.bytes % (start * buffer.packed):
            yield f"at step {buffer.alloc}, element 0 of a copy of {buffer.name} is not aligned to {start} B"
        if buffer.pitch * buffer.dtype.bits % (8 * align):
            yield f"at step {buffer.alloc}, element {buffer.pitch} of {buffer.name} starts a row off the {align} B grid"
    for buffer in band.buffers.values():
        direction = -1 if buffer.transposed else 1
        if buffer.strides != (dense := row_major_strides(buffer.shape[::direction])[::direction]):
            yield f"{buffer.name} has the strides {buffer.strides}, and its shape gives {dense}"


def overlap(band: Band, _: Target) -> Iterator[str]:
    live: dict[str, list[Buffer]] = defaultdict(list)
    for b in sorted(band.buffers.values(), key=lambda buffer: buffer.alloc):
        live[b.memory] = [a for a in live[b.memory] if a.erase > b.alloc]
        for a in live[b.memory]:
            if not (a.tensor and b.tensor) and (a.in_scratch or b.in_scratch):
                continue
            if (address := max(a.offset, b.offset)) < min(_end(a), _end(b)):
                both = f"{_element_at(a, address)} and {_element_at(b, address)}"
                yield f"at step {b.alloc}, byte {address} of {b.memory} is both {both}"
        live[b.memory].append(b)


def lifetimes(band: Band, _: Target) -> Iterator[str]:
    """A buffer is live wherever it is used, and throughout any loop whose next iteration needs it."""
    steps: dict[int | None, list[int]] = defaultdict(list)  # by the id of a loop; None for the whole band
    uses: dict[str, list[tuple[Instruction, list[int]]]] = defaultdict(list)  # by buffer, with the loops around each
    for instruction, around in band.instructions():
        loops = [id(node) for node in around if isinstance(node, For)]
        for loop in (None, *loops):
            steps[loop].append(instruction.step)
        for view in instruction.views:
            uses[view.buffer].append((instruction, loops))
    for name in (name for name in uses if name in band.buffers):
        buffer = band.buffers[name]
        needed = {instruction.step for instruction, _ in uses[name] if not _overwrites(band, instruction, buffer)}
        shared = set.intersection(*(set(loops) for _, loops in uses[name]))
        # Its contents last through every iteration of a loop that holds only some of its uses.
        spanned: set[int | None] = {loop for _, loops in uses[name] for loop in loops if loop not in shared}
        if buffer.copies > 1 or band.recurrence:
            spanned.add(None)
        needed.update(end(steps[loop]) for loop in spanned for end in (min, max))
        if missed := sorted(step for step in needed if not buffer.alloc <= step < buffer.erase):
            yield f"{name} is live during [{buffer.alloc}, {buffer.erase}), and is needed at step {missed[0]}"


def _overwrites(band: Band, instruction: Instruction, operand: Buffer) -> bool:
    """Whether an operation is done in place: each element of the operand is read just where its result is written."""
    if not isinstance(instruction, Map) or instruction.guard:
        return False
    result = band.buffers[instruction.write.tensor]
    same_place = (operand.memory, operand.offset, operand.bytes) == (result.memory, result.offset, result.bytes)
    if operand is result or not same_place:
        return False
    origins = {view.buffer: view.origin for view in instruction.views}

    def addressing(load: Load, buffer: Buffer) -> list[object]:
        dims = zip(load.subscripts, origins[buffer.name], buffer.strides, buffer.shape, strict=True)
        return [(index, origin, stride * buffer.dtype.bits) for index, origin, stride, width in dims if width > 1]

    reads = [load for load in loads(instruction.value) if load.tensor == operand.name]
    return bool(reads) and all(addressing(load, operand) == addressing(instruction.write, result) for load in reads)


def reductions(band: Band, _: Target) -> Iterator[str]:
    """Results stored before their reduction ends must start at its identity, be combined, and have no other use."""
    cleared = {fill.views[0].buffer: fill.value for fill in of_kind(band, Fill)}
    for store, around in stores(band) if not band.recurrence else ():
        tensor, joined = stored_tensor(store), joined_by(store)
        loops = [k for k in tiled_loops(around) if k not in _resumed(band, store)]
        open_loops = [k for member in _stored(band, store) for k in loops if _reduces(member, k)]
        if not open_loops and not joined:
            continue
        users = [m for m in band.members if any(access.tensor == tensor for access in m.statement.accesses)]
        *fills, last = (m.statement for m in users if not m.reads_early or m.statement.write.tensor == tensor)
        if not last.reduction or joined != last.reduction:
            name = band.loops[open_loops[0]].name if open_loops else "no loop"
            yield f"step {store.step} stores {tensor} inside the reduction along {name}, and does not combine it"
            continue
        fills = [fill for fill in fills if fill.reduction != joined or fill.atomic is None]  # the others add beside it
        starts = [fill.value.value if isinstance(fill.value, Const) and not fill.reduction else None for fill in fills]
        starts = starts or [cleared.get(store.value.tensor) if store.first is None else None]
        neutral = identity(last.reduction, last.write.element.dtype)
        if len(starts) != 1 or starts[0] is None or (starts[0] != neutral and last.reduction not in ("max", "min")):
            yield f"step {store.step} combines parts of {tensor}, and they do not each start once, at {neutral}"


def _resumed(band: Band, store: Copy) -> set[int]:
    """The sequential loops in each step of which the stored buffer is first loaded from the same tensor."""
    way_back = store.value.tensor, store.write.tensor
    copies = ((node, around) for node, around in band.instructions() if isinstance(node, Copy))
    back = (around for node, around in copies if (node.write.tensor, node.value.tensor) == way_back)
    return {k for around in back for k in tiled_loops(around) if band.loops[k].kind == "sequential"}


def _stored(band: Band, store: Copy) -> list[Member]:
    """The statements whose results a store moves. The cube's may pass through other buffers on their way."""
    writers = [member for member in band.members if member.statement.write.tensor == stored_tensor(store)]
    if of_kind(band, Matmul):
        return writers
    names = {compute.statement for compute in of_kind(band, Compute) if compute.write.tensor == store.value.tensor}
    return [member for member in writers if member.statement.name in names]


def _reduces(member: Member, loop: int) -> bool:
    """Whether a statement accumulates into one element along a loop of the band."""
    row, statement = member.schedule[loop], member.statement
    return bool(statement.reduction) and row is not None and row.plain not in (None, *statement.indexing)


def _lone_tiles(band: Band, side: tuple[int, ...], granule: int) -> Iterator[str]:
    """If only one loop of a side of the matrix has a tile above 1, that tile must be whole granules."""
    for level in (0, 1):
        several = [(band.loops[k], band.loops[k].tiles[level]) for k in side if band.loops[k].tiles[level] > 1]
        if len(several) == 1:
            loop, tile = several[0]
            if tile % granule and tile < loop.extent:
                yield f"the tile {tile} of {loop.name} is not whole granules of {granule}"


def gemm_rules(band: Band, target: Target) -> Iterator[str]:
    products, cube = of_kind(band, Matmul), target.cube
    if not products or not cube:
        return
    operands = {view.buffer for product in products for view in product.views[1:3]}
    for copy in of_kind(band, Copy):
        if copy.write.tensor in operands and copy.pad != 0:
            yield f"step {copy.step} pads the tail of {copy.write.tensor} with {copy.pad}, not 0"
    for product in products:
        yield from _product_faults(band, product, cube)
    loops = [loop for loop in band.loops if not (band.mixed and loop.whole)]
    split = [loop.name for loop in loops if loop.kind == "reduced" and loop.tiles[0] < loop.extent]
    unequal = [loop.name for loop in loops if loop.kind != "reduced" and loop.tiles[0] != loop.tiles[1]]
    if split and unequal:
        stay = f"{split[0]} is split, so partial sums stay in {cube.accumulator}"
        yield f"{stay}, yet the two tiles of {unequal[0]} differ"


def _product_faults(band: Band, product: Matmul, cube: Cube) -> Iterator[str]:
    result, left, right, *scales = (band.buffers[view.buffer] for view in product.views)
    if (rule := (cube.scaled if scales else cube.types).get(left.dtype.name)) is None:
        yield f"step {product.step} multiplies {left.dtype}{' with scales' * bool(scales)}, and the cube cannot"
        return
    if any(scale.memory != cube.staging for scale in scales):
        yield f"step {product.step} has scales that do not lie in {cube.staging}"
    if (result.memory, left.memory, right.memory) != (cube.accumulator, cube.left, cube.right):
        yield f"step {product.step} multiplies buffers that the cube cannot reach"
    m, n, k = product.sides
    for side, granule in zip((m, k, n), rule.granule, strict=True):
        name, tiles = " x ".join(band.loops[loop].name for loop in side), band.loops[side[0]].tiles[:2]
        if len(side) > 1:  # only the matrix is padded
            yield from _lone_tiles(band, side, granule)
            tiles = tuple(width for width, loops in zip(result.shape, result.loops, strict=True) if loops == side)
        if any(tile % granule for tile in tiles):
            yield f"the tiles {list(tiles)} of {name} are not whole granules of {granule}"
        if tiles[-1] > cube.max_tile:
            yield f"the tile {tiles[-1]} of {name} is over the limit of {cube.max_tile}"
    for loop in (band.loops[axis.variable] for axis in product.axes if axis.variable not in (*m, *n, *k)):
        if loop.tiles[1] != 1:
            yield f"the inner tile of {loop.name} is {loop.tiles[1]}, and one product covers one value of it"
