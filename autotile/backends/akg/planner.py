"""From any kernel to the tiles that AKG should build it with."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct, structs

from autotile.backends.akg.dim import dim_string
from autotile.backends.akg.graph import Graph, read_graph
from autotile.backends.akg.matmul import matmul_tilings, product_of
from autotile.backends.akg.pieces import Peeler, handed_over, pieces
from autotile.backends.akg.pinning import carried
from autotile.backends.akg.request import Request, Tiling
from autotile.backends.akg.schedule import nests
from autotile.backends.akg.search import Search
from autotile.backends.akg.stitching import fused, peeled
from autotile.errors import Infeasible, InputError
from autotile.frontends.composite.graph import Composite
from autotile.frontends.source import load_source
from autotile.ir.kernel import Kernel
from autotile.ir.promises import relied_on
from autotile.ir.space import Space
from autotile.report.notes import with_notes
from autotile.search.plans import best_plans


class _Stitch(Struct):
    stitch_op: list[list[str]] = []


def tilings(
    source: object, sizes: Mapping[str, int], request: Request, count: int = 1, peel: bool = False
) -> list[Tiling]:
    """Return up to `count` tilings, best first. Without `peel`, the only attribute is `dim`."""
    kernel, description = load_source(source, sizes)
    composite = msgspec.convert(description, Composite) if isinstance(description, dict) else None
    graph = composite and read_graph(composite)
    found = None
    if graph and (request.pins.order or any(pin.band for pin in request.pins.fix)) and not product_of(graph):
        warning = "AKG chooses its own order and bands, so with these pins the string is for autotile's loops"
        return [structs.replace(tiling, warnings=(warning,)) for tiling in _on_own_loops(kernel, request, count)]
    if composite and graph and not any(op.name.endswith(("MatMul", "Conv2D")) for op in graph.ops):
        found = _vector(graph, stitches(composite), kernel, request, count, peel)
    elif graph and (product := product_of(graph)):
        found = matmul_tilings(graph, product, kernel, request, count)
    return found or _on_own_loops(kernel, request, count)


def stitches(composite: Composite) -> set[str]:
    try:
        hint = msgspec.convert(composite.buffer_stitch, _Stitch | None)
    except msgspec.ValidationError as error:
        raise InputError(f"buffer_stitch is not as AKG writes it: {error}") from None
    return {name for names in (hint.stitch_op if hint else ()) for name in names}


def _on_own_loops(kernel: Kernel, request: Request, count: int) -> list[Tiling]:
    """Return tilings of autotile's loops, for a kernel whose loops in AKG are up to whoever writes it there."""
    plain = request.plain()
    planning = with_notes(plain.planning(kernel, count), plain.ruled, plain.solver)
    return [
        Tiling(
            {"dim": dim_string(planning, plan)},
            [[(band.extents[name], tiles[0]) for name, tiles in band.tiles.items()] for band in plan.numbered_bands],
            [plan],
            (*relied_on(planning.analysis.kernel).sentences(), *plan.notes),
        )
        for plan in best_plans(planning, count)
    ]


def _vector(graph: Graph, cuts: set[str], kernel: Kernel, request: Request, count: int, peel: bool) -> list[Tiling]:
    _check_pins(kernel, request)
    parts = pieces(graph, cuts)
    if peel and len(parts) > 1 and (band := fused(Peeler(graph, cuts), request)):
        return peeled(band, kernel, count)
    bands = [nest for part in parts for nest in nests(part)]
    found = Search(bands, request, 1 if len(parts) > 1 else None).best(carried(request.pins, kernel, bands), count)
    if len(parts) < 2:
        return found
    staging = request.target.cube and request.target.memory[request.target.cube.staging].bytes
    overflows = staging and sum(size for size in handed_over(parts) if size <= staging) > staging
    outcome = "runs out of memory between its pieces" if overflows else "runs it on one core"
    warning = (
        f"this kernel is stitched: with a dim string alone AKG {outcome}, unless it has a peeling stored; "
        "--format akg-attrs gives all that it needs"
    )
    return [structs.replace(tiling, warnings=(*tiling.warnings, warning)) for tiling in found]


def _check_pins(kernel: Kernel, request: Request) -> None:
    pins = request.pins
    unsaid = {"hoist": any(pins.hoist.values()), "split": pins.split, "cut": pins.cut}
    unsaid |= {"scratch": bool(request.space.needs.scratch), "no-reuse": not pins.reuse}
    for option, given in (unsaid | {"dense": pins.dense, "transpose": pins.transpose}).items():
        if given:
            raise InputError(f"a dim string cannot say --{option}: AKG chooses that for a vector kernel")
    if request.space != Space():
        with suppress(Infeasible):  # only the names matter here: AKG's band is not this one
            request.planning(kernel)
