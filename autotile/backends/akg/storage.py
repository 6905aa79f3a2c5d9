"""What AKG's back end makes of a tile: the bytes that its allocator needs, and the cores that it uses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from autotile.backends.akg.graph import Graph, Op, squeezed
from autotile.backends.akg.schedule import Nest

# Tiles of 32-bit scratch that an op's expansion holds at once, beside its operands and result.
_SCRATCH = {"Pow": 6, "Select": 3, "SelectGT": 5, "SelectLT": 5, "Transpose": 2}
_SCRATCH |= dict.fromkeys(("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"), 4)
_SCRATCH |= dict.fromkeys(("Add", "TensorAdd", "AddN", "Sub", "Mul", "Neg", "Abs", "Minimum", "Maximum"), 0)
_SCRATCH |= dict.fromkeys(("Cast", "BroadcastTo", "Reshape", "Exp", "MatMul", "BatchMatMul"), 0)
_SCRATCH |= dict.fromkeys(("RealDiv", "Div", "Reciprocal", "Sqrt", "Log", "Rsqrt"), 1)
_SCRATCH |= dict.fromkeys(("ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd"), 1)
_OTHER_SCRATCH = 4

Sizer = Callable[[Op, str | None, int], int]  # the bytes of a tensor of the op, or of its domain, at this many bits


def peak_bytes(graph: Graph, size: Sizer) -> int:
    """The top of a first fit, with nothing in place and one buffer to spare, since AKG may order the ops otherwise.

    AKG unrolls the tile loop twice, but reuses the first half's space where it must, so one copy is all it needs.
    """
    last = {name: step for step, op in enumerate(graph.ops) for name in op.inputs}
    live: dict[str | int, tuple[int, int]] = {}  # the addresses of tensors, and of numbered scratch
    top = largest = 0
    for step, op in enumerate(graph.ops):
        wanted: dict[str | int, int] = {name: size(op, name, graph.bits(name)) for name in op.inputs}
        wanted |= {number: size(op, None, bits) for number, bits in enumerate(_scratch(graph, op))}
        wanted[op.result] = size(op, op.result, graph.bits(op.result))
        for name, length in wanted.items():
            if name in live and live[name][1] - live[name][0] >= length:
                continue
            start = 0
            for low, high in sorted(live.values()):
                if low - start >= length:
                    break
                start = max(start, high)
            live[name] = start, start + length
            top, largest = max(top, start + length), max(largest, length)
        for name in wanted:
            if isinstance(name, int) or (last.get(name) == step and name not in graph.outputs):
                del live[name]
    return top + largest * (len(graph.ops) > 1)


def _scratch(graph: Graph, op: Op) -> list[int]:
    """The bits of an element of each temporary: a broadcast is spread out first, and bytes convert by way of 16."""
    spread = [x for x in op.inputs if math.prod(graph.shapes[x]) < math.prod(graph.domain(op))]
    widths = [max(graph.bits(x), 16) for x in spread if op.elementwise and op.name != "BroadcastTo"]
    widths += [16] * (op.name == "Cast" and 8 in map(graph.bits, (*op.inputs, op.result)))
    return widths + [32] * _SCRATCH.get(op.name, _OTHER_SCRATCH)


def tile_bytes(nest: Nest, tiles: Sequence[int], block: int) -> int:
    """Return the bytes that a tile needs in the vector unit's memory, where each row takes whole blocks."""
    graph = nest.graph

    def size(op: Op, tensor: str | None, bits: int) -> int:
        tile, domain = nest.tile_of(op, tiles), graph.domain(op)
        loops = None if tensor is None else graph.subscripts(op, tensor)
        *rows, length = [tile[k] for k in loops or range(len(tile)) if k is not None and domain[k] > 1] or [1]
        unit = max(block * 8 // min(bits, *map(graph.bits, (*op.inputs, op.result))), 1)
        return math.prod(rows) * -(-length // unit) * unit * bits // 8

    return peak_bytes(graph, size)


def row_ends(nest: Nest, block: int) -> dict[int, int]:
    """The loops along which an output's elements are adjacent, and how many of them fill a block."""
    ends: dict[int, int] = {}
    for op in nest.graph.ops:
        loops = [k for k in nest.graph.subscripts(op, op.result) or () if k is not None]
        if op.result in nest.graph.outputs and loops and (place := nest.places[op.result][loops[-1]]) is not None:
            ends[place] = max(ends.get(place, 1), block * 8 // nest.graph.bits(op.result))
    return ends


def cores_used(nest: Nest, tiles: Sequence[int], cores: int, block: int) -> int:
    """Return the cores that AKG uses. It deals out one parallel loop after another, unless two share a block."""
    outputs = (op for op in nest.graph.ops if op.result in nest.graph.outputs)
    if any(_shortest_write(nest, op, tiles) * nest.graph.bits(op.result) < 8 * block for op in outputs):
        return 1
    counts = [1]  # a loop with no partial tile is merged into the one around it
    for loop, tile in zip(nest.loops, tiles, strict=False):
        if loop.parallel:
            counts += [1] * (tile < loop.extent and loop.extent % tile > 0)
            counts[-1] *= -(-loop.extent // tile) if 2 * tile <= loop.extent else 1
    used = 1
    for count in counts:
        left = cores // used
        if 2 * count > left:
            return used * -(-count // -(-count // left))
        used *= count
    return used


def _shortest_write(nest: Nest, op: Op, tiles: Sequence[int]) -> int:
    tile, domain = nest.tile_of(op, tiles), nest.graph.domain(op)
    run = 1
    for k in reversed([k for k in nest.graph.subscripts(op, op.result) or () if k is not None]):
        run *= domain[k] % tile[k] or tile[k]
        if tile[k] < domain[k] or not _unpadded(nest, tiles):
            break
    return run


def _unpadded(nest: Nest, tiles: Sequence[int]) -> bool:
    """Whether short rows lie end to end. They do if no tile is partial and no op starts again at each row."""
    graph = nest.graph
    for op in graph.ops:
        domain = graph.domain(op)
        if any(n % tile for n, tile in zip(domain, nest.tile_of(op, tiles), strict=True)) or not op.elementwise:
            return False
        last = max((k for k, n in enumerate(domain) if n > 1), default=-1)
        rows = (name for name in op.inputs if last in (graph.subscripts(op, name) or ()))
        if any(squeezed(graph.shapes[name]) != squeezed(domain) for name in rows):
            return False
    return True
