"""All the attributes of a stitched kernel: its `peeling`, and a `dim` string for each piece."""

from __future__ import annotations

from typing import Any

from msgspec import structs

from autotile.backends.akg.pieces import Peeler, rewritten
from autotile.backends.akg.pinning import Carried, carried
from autotile.backends.akg.pricing import Pricer, tiles_of
from autotile.backends.akg.request import Request, Tiling
from autotile.backends.akg.schedule import Nest, nests
from autotile.backends.akg.search import Search
from autotile.backends.akg.storage import cores_used, row_ends
from autotile.errors import Infeasible, InputError
from autotile.ir.kernel import Kernel
from autotile.ir.plan import Plan

_SPARE = 2  # more plans than were asked for, since the best may not suit AKG


class Fused:
    """The pieces run one after another on each part, with what they share on chip: one band, whose tile is the part."""

    def __init__(self, peeler: Peeler, nest: Nest, request: Request) -> None:
        self.peeler, self.request = peeler, request
        widest = next(op for op in reversed(nest.graph.ops) if nest.graph.domain(op) == peeler.shape)
        places = nest.places[widest.result]
        self.axes = {place: axis for axis in peeler.axes if (place := places[axis]) is not None}
        loops = (structs.replace(loop, parallel=place in self.axes) for place, loop in enumerate(nest.loops))
        self.nest = structs.replace(nest, loops=tuple(loops))
        self.pricer = Pricer(self.nest, request)
        self.whole = {place: loop.extent for place, loop in enumerate(nest.loops) if place not in self.axes}
        self.cores = min(filter(None, (request.pins.cores, request.target.vector.cores)))

    def price(self, tiles: dict[int, int], cores: int | None = None) -> Plan | None:
        """`tiles` has the places that are peeled."""
        every = [size for _, size in sorted((self.whole | tiles).items())]
        return self.pricer.price(every, cores or cores_used(self.nest, every, self.cores, self.request.memory.align))


def fused(peeler: Peeler, request: Request) -> Fused | None:
    """Return the pieces as one band, or None if there is no axis to peel."""
    found = nests(rewritten(peeler.graph)) if peeler.axes else []
    wide = [nest for nest in found if any(nest.graph.domain(op) == peeler.shape for op in nest.graph.ops)]
    return band if wide and (band := Fused(peeler, wide[-1], request)).axes else None


def peeled(band: Fused, kernel: Kernel, count: int) -> list[Tiling]:
    pins = carried(band.request.pins, kernel, [band.nest])
    for place, size in pins.tiles.items():
        if size < band.whole.get(place, 0):
            raise InputError("of a stitched kernel's loops, only those that no op reduces can be pinned")
        if place in band.axes and (extent := band.nest.loops[place].extent) % size:
            raise Infeasible(f"a tile of {size} does not divide {extent}, and AKG peels only equal parts")
    fixed = band.whole | pins.tiles
    # A part that writes less than a block of some output would keep AKG to one core.
    ends = row_ends(band.nest, band.request.memory.align).items()
    long_enough = {p: _least_divisor(band.nest.loops[p].extent, unit) for p, unit in ends if p in band.axes} | fixed
    choices = [dict.fromkeys(band.axes, 1) | long_enough]  # if even this is too much, each piece tiles it
    for given in [fixed, long_enough][: 1 + (long_enough != fixed)]:
        choices += map(tiles_of, band.pricer.plans(given, band.cores, band.axes, count + _SPARE))
    parts = dict.fromkeys(tuple((place, tiles[place]) for place in band.axes) for tiles in choices)
    return band.request.ranked(_tiling(band, dict(tiles)) for tiles in parts)[:count]


def _least_divisor(extent: int, least: int) -> int:
    """Return the least divisor from `least` up to 8 times that, or 1 if there is none."""
    return next((n for n in range(min(least, extent), 8 * least) if extent % n == 0), 1)


def _tiling(band: Fused, tiles: dict[int, int]) -> Tiling:
    parts = {axis: max(band.peeler.shape[axis] // tiles[place], 1) for place, axis in band.axes.items()}
    peeling = " ".join(f"{axis} {n}" for axis, n in sorted(parts.items()) if n > 1)
    searches = [Search(nests(piece), band.request, cores=1) for piece in band.peeler.pieces(parts)]
    whole = [search.untiled() for search in searches]
    chosen = [tiling or search.best(Carried())[0] for tiling, search in zip(whole, searches, strict=True)]
    # An empty peeling still keeps AKG from looking one up.
    attributes: dict[str, Any] = {"peeling": peeling, "fold_dim": False}
    attributes |= {f"sub_attr_{number}": tiling.attributes for number, tiling in enumerate(chosen, 1)}
    warnings = tuple(dict.fromkeys(warning for tiling in chosen for warning in tiling.warnings))
    plan = band.price(tiles) if all(whole) else None  # tiled pieces pass their results through L1, which no plan does
    return Tiling(attributes, [loops for tiling in chosen for loops in tiling.bands], [plan], warnings)
