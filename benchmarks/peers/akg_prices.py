"""Prices the tiles in AKG's log with autotile's model, on the loops, order and cores that AKG built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from autotile.backends.akg import matmul
from autotile.backends.akg.graph import Graph, read_graph
from autotile.backends.akg.pieces import Peeler, pieces
from autotile.backends.akg.planner import stitches
from autotile.backends.akg.pricing import Pricer
from autotile.backends.akg.request import Request
from autotile.backends.akg.schedule import Nest, nests
from autotile.backends.akg.stitching import fused
from autotile.errors import Error
from autotile.frontends.composite.graph import Composite
from autotile.frontends.source import load_kernel
from autotile.ir.kernel import BLOCK
from benchmarks.peers.akg_process import Lowered


class Inexpressible(Error):
    """AKG's tiling is not among autotile's mappings."""


def cycles(description: Mapping[str, Any], lowered: Lowered, request: Request) -> int | None:
    """None for a kernel of scalars, which has no tiles."""
    composite = msgspec.convert(description, Composite)
    graph, cuts = read_graph(composite), stitches(composite)
    if matmul.product_of(graph):
        return _matmul(description, lowered, request)
    if lowered.peeling:
        return _stitched(graph, cuts, lowered, request)
    prices = []
    for nest, tiles in _paired([nest for piece in pieces(graph, cuts) for nest in nests(piece)], lowered):
        pricer = Pricer(nest, request)
        if not (plan := pricer.price(tiles, lowered.cores or 1)):
            raise Inexpressible(pricer.failure)
        prices.append(plan.cycles)
    return sum(prices) if prices else None


def _paired(predicted: Sequence[Nest], lowered: Lowered) -> list[tuple[Nest, list[int]]]:
    """Each band with AKG's tiles, in the predicted order of its loops."""
    logged = lowered.bands()
    pairs = []
    for nest in predicted:
        extents = [loop.extent for loop in nest.loops]
        band = next((band for band in logged if sorted(n for n, _ in band) == sorted(extents)), None)
        if band is None:
            raise Inexpressible(f"AKG made no band of the predicted extents {extents}")
        logged.remove(band)
        pairs.append((nest, [band.pop([n for n, _ in band].index(extent))[1] for extent in extents]))
    return pairs


def _stitched(graph: Graph, cuts: set[str], lowered: Lowered, request: Request) -> int:
    numbers = list(map(int, lowered.peeling.split()))
    parts = dict(zip(numbers[::2], numbers[1::2], strict=True))
    peeler = Peeler(graph, cuts)
    band = fused(peeler, request)
    if band is None or not parts.keys() <= set(band.axes.values()):
        raise Inexpressible(f"the peeling {lowered.peeling} splits an axis that is not parallel in every piece")
    shape = peeler.part(parts).domain(peeler.widest)
    tiles = {
        tuple(nest.tile_of(op, loops))
        for nest, loops in _paired([nest for piece in peeler.pieces(parts) for nest in nests(piece)], lowered)
        for op in nest.graph.ops
        if nest.graph.domain(op) == shape
    }
    tile = tiles.pop()
    if any(size < shape[axis] for each in (tile, *tiles) for axis, size in enumerate(each) if axis not in peeler.axes):
        raise Inexpressible("stitched pieces tile a reduced loop, and keep whole rows in L1 between them")
    if tiles:
        raise Inexpressible("stitched pieces have different tiles, and keep what they share in L1")
    if not (plan := band.price({place: tile[axis] for place, axis in band.axes.items()}, lowered.cores)):
        raise Inexpressible(band.pricer.failure)
    return plan.cycles


def _matmul(description: Mapping[str, Any], lowered: Lowered, request: Request) -> int:
    kernel = load_kernel(dict(description), {})
    product = next(s for s in kernel.statements if s.reduction)
    extents = dict(zip(product.loops, map(len, product.ranges), strict=True))
    groups = iter([outer, inner] for *_, outer, inner in lowered.pieces[0].groups)
    tiles = {name: next(groups) for name, n in extents.items() if name not in ("m", "n", "k") and n > 1}
    for name in ("n", "m", "mi", "ni", "k"):
        if extents.get(name, 2 * BLOCK) > BLOCK:
            tiles[name] = [size * BLOCK for size in next(groups)]
    try:
        return matmul.price(request, kernel, {x: tiles[x] for x in tiles if x in extents}, lowered.cores).cycles
    except Error as error:
        raise Inexpressible(str(error).splitlines()[0]) from None
