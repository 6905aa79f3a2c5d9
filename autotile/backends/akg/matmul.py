"""A matmul and its epilogue within what AKG builds: one band, whose L0 tile goes through the vector unit whole."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from msgspec import structs

from autotile.backends.akg.dim import groups_text, matmul_groups
from autotile.backends.akg.graph import Graph, Op
from autotile.backends.akg.request import Request, Tiling, tile_pins
from autotile.backends.akg.storage import peak_bytes
from autotile.errors import Infeasible
from autotile.ir.kernel import Kernel
from autotile.ir.plan import Band, Plan

_BIAS_BYTES = 12  # an element: the product, the bias and their sum, all widened to 32 bits


def product_of(graph: Graph) -> Op | None:
    products = [op for op in graph.ops if op.name.endswith("MatMul")]
    return products[0] if len(products) == 1 else None


def cube_band(plan: Plan) -> Band | None:
    return next((band for band in plan.bands if len(band.levels) > 1 and {*"mnk"} <= band.tiles.keys()), None)


def element_bytes(graph: Graph, product: Op) -> int:
    """Return the bytes of the vector unit's memory that each element of the result's L0 tile needs."""
    elements = math.prod(graph.shapes[product.result])

    def size(op: Op, tensor: str | None, bits: int) -> int:
        operand = op is product and tensor != op.result
        return bits // 8 * (not operand and math.prod(graph.shapes[tensor or op.result]) >= elements)

    bias = (_BIAS_BYTES + graph.bits(product.result) // 8) * (len(product.operands) > 2)
    return max(peak_bytes(graph, size), bias)


def as_built(request: Request, kernel: Kernel) -> Request:
    """Return the request pinned to AKG's order of loops, with one matrix of a batch at a time."""
    loops = next(s.loops for s in kernel.statements if s.reduction and "k" in s.loops)
    batch = [name for name in loops if name not in ("m", "n", "k")]
    pinned = {pin.loop for pin in request.pins.fix}
    ones = tile_pins({name: [1] for name in batch if name not in pinned})
    return request.plain().pinning(fix=(*ones, *request.pins.fix), order=request.pins.order or (*batch, "n", "m", "k"))


def price(request: Request, kernel: Kernel, tiles: Mapping[str, Sequence[int]], cores: int | None = None) -> Plan:
    """Return the plan with these tiles, given for both levels of the cube. Raise Infeasible if they do not fit."""

    def planned(sizes: Mapping[str, Sequence[int]]) -> Plan:
        pinned = request.pinning(fix=tile_pins(sizes), cores=cores or request.pins.cores)
        return as_built(pinned, kernel).plans(kernel)[0]

    plan = planned(tiles)
    band = cube_band(plan)
    if band and any(len({*band.tiles[name][1:]}) > 1 for name in "mn"):  # AKG has no finer tile for an epilogue
        return planned({name: [*sizes, sizes[-1]] if name in ("m", "n") else sizes for name, sizes in tiles.items()})
    return plan


def matmul_tilings(graph: Graph, product: Op, kernel: Kernel, request: Request, count: int) -> list[Tiling] | None:
    """Return the best tilings, or None if the target does not run the product on a cube."""
    cube = request.target.cube
    if cube is None:
        return None
    pinned = {pin.loop for pin in request.pins.fix}
    free = [name for name in ("m", "n") if name not in pinned]
    area = request.capacity // element_bytes(graph, product)
    built = as_built(request, kernel).pinning(divide=(*request.pins.divide, *free))
    # The result's tile is bounded through the accumulator, which holds the same elements in 32 bits.
    memories = request.target.memory
    smaller = structs.replace(memories[cube.accumulator], bytes=min(memories[cube.accumulator].bytes, 4 * area))
    target = structs.replace(request.target, memory=memories | {cube.accumulator: smaller})
    wanted = 4 * count - 3  # plans that differ only in their copies give one string
    try:
        plans = structs.replace(built, target=target).plans(kernel, wanted)
    except Infeasible:
        plans = built.plans(kernel, wanted)

    tilings = []
    for plan in plans:
        if (band := cube_band(plan)) is None:
            return None
        tiles = {name: sizes[:2] for name, sizes in band.tiles.items()}
        if tiles["k"][0] < band.extents["k"]:  # AKG would pass partial sums through DDR, in the result's type
            tiles |= {name: [tiles[name][1]] * 2 for name in free}
        try:
            priced = price(request, kernel, tiles)
        except Infeasible:
            priced = None
        groups = matmul_groups(band.extents, tiles)
        need = tiles["m"][1] * tiles["n"][1] * element_bytes(graph, product)
        memory = f"{need:,} B of {request.target.vector.memory}, which has {request.capacity:,} B"
        warning = f"AKG may run out of memory: the pinned tiles need up to {memory}"
        warnings = (warning,) if need > request.capacity else ()
        dim = groups_text([[(outer, inner) for _, outer, inner in groups]])
        tilings.append(Tiling({"dim": dim}, [[(extent, outer) for extent, outer, _ in groups]], [priced], warnings))
    return request.ranked(tilings)[:count]
