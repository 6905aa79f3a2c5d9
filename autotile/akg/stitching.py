"""All the attributes of a stitched kernel: its `peeling`, and a `dim` string for each piece."""

from __future__ import annotations

from typing import Any

from msgspec import structs

from autotile.akg.pieces import Peeler
from autotile.akg.pinning import Carried, carried
from autotile.akg.pricing import Pricer, tiles_of
from autotile.akg.request import Request, Tiling
from autotile.akg.rewrites import rewritten
from autotile.akg.schedule import Nest, nests
from autotile.akg.search import Search
from autotile.akg.storage import cores_used
from autotile.errors import Infeasible, InputError
from autotile.ir.kernel import Kernel
from autotile.ir.plan import Plan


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
    """None if there is nothing to peel."""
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
    plans = band.pricer.plans(band.whole | pins.tiles, band.cores, band.axes, count)
    # If even one row is too much, each piece tiles it.
    choices = [tiles_of(plan) for plan in plans] or [dict.fromkeys(band.axes, 1) | pins.tiles]
    tilings = [_tiling(band, {place: tiles[place] for place in band.axes}) for tiles in choices]
    return sorted(tilings, key=lambda tiling: tiling.cycles or 0)


def _tiling(band: Fused, tiles: dict[int, int]) -> Tiling:
    parts = {axis: max(band.peeler.shape[axis] // tiles[place], 1) for place, axis in band.axes.items()}
    peeling = " ".join(f"{axis} {n}" for axis, n in sorted(parts.items()) if n > 1)
    searches = (Search(nests(piece), band.request, cores=1) for piece in band.peeler.pieces(parts))
    own = [search.untiled() or search.best(Carried())[0] for search in searches]
    # An empty peeling still keeps AKG from looking one up.
    attributes: dict[str, Any] = {"peeling": peeling, "fold_dim": False}
    attributes |= {f"sub_attr_{number}": tiling.attributes for number, tiling in enumerate(own, 1)}
    plan = band.price(tiles)
    warnings = tuple(dict.fromkeys(warning for tiling in own for warning in tiling.warnings))
    return Tiling(
        attributes, [loops for tiling in own for loops in tiling.bands], plan.cycles if plan else None, warnings
    )
