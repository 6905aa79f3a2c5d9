"""A floor on the cycles of one structure, from its steps alone. It is known before any cost or table is built.

Each step runs at least as often as it does with the largest tiles that fit, and covers at least its loops' extents.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence, Set
from functools import cache, lru_cache, partial

from autotile.ir.formula import ceil_div, round_up
from autotile.model.model import Model
from autotile.model.volumes import miss_share
from autotile.program.program import Dim, Move, Operation, Shape, TileLoop
from autotile.search.fitting import grows, least_tiles

Tiles = Sequence[Sequence[int]]  # by loop and level


def cycles_floor(model: Model) -> float:
    """Return cycles that no point of the model can beat. They are infinite if a buffer fits at no tiles."""
    program, target = model.program, model.target
    if (most := _largest_tiles(model)) is None:
        return math.inf
    pipes, buses, busy = defaultdict[str, float](float), defaultdict[str, float](float), 0.0
    share = miss_share(program, target, model.cores, model.terms)
    missing = share.value(()) / share.bottom
    elements = cache(partial(_elements, program.band.extents, most))
    for step in () if program.takes_turns or program.occupancy else program.steps:
        cores = model.cores * (target.cube.vector_cores if target.cube and step.turns is not None else 1)
        total = partial(elements, step.around)
        if isinstance(step, Move):
            path, size = step.path, step.dtype.bits / 8
            moved, rows = total(step.dims) * size, total(step.dims[:-1]) if step.bursts == "rows" else 0
            cycles = moved / path.rate + rows * path.row + total(()) * path.start
            if path.bus and not step.ring:
                buses[path.bus] += (moved + rows * path.bus_row) / float(target.bus_rate(path.bus))
            if path.miss_rate and not step.ring and step.turns is None:
                read = elements(step.around.union(step.hoisted), step.dims) * size
                pipes[step.pipe] += read * missing / path.miss_rate / cores
        else:
            assert isinstance(step, Operation)
            cycles = total((*step.dims, *step.serial)) * float(step.per_element) + total(step.serial) * float(
                step.start
            )
        pipes[step.pipe] += cycles / cores
        busy += cycles / cores
    run = max([0, *pipes.values(), *buses.values()]) + busy * target.overlap_loss
    return (run * model.runs + float(model.barrier)) * (1 - 1e-9)


@lru_cache(maxsize=128)
def _covered(dim: Dim, extents: tuple[int, ...]) -> dict[int, int]:
    """Return the loops whose tiles the dimension is at least as wide as, each with its granule."""
    span = dim.span
    granules = dict(zip(span.loops, dim.granules, strict=True))
    if span.gathered:
        return granules
    long = [k for k in span.loops if extents[k] <= span.size] if span.pieces and grows(span) else []
    return {k: granules[k] for k in sorted(long, key=extents.__getitem__)[-1:]}


def _elements(extents: tuple[int, ...], most: Tiles, around: Set[TileLoop], dims: Shape) -> int:
    """Return the least elements of these dimensions, summed over all iterations of some loops on all cores."""
    count, counted = 1, set[int]()
    for dim in dims:
        for k, granule in _covered(dim, extents).items():
            if k not in counted and (k, 0) in around and (k, dim.level) in around:
                count *= round_up(extents[k], granule)
                counted.add(k)
    for k, extent in enumerate(extents):
        if k not in counted and (k, 0) in around:
            count *= ceil_div(extent, most[k][1 if (k, 1) in around else 0])
    return count


def _largest_tiles(model: Model) -> Tiles | None:
    """Return tiles beyond which one buffer alone would overflow, or None if one does at the least."""
    program, structure, extents = model.program, model.structure, model.program.band.extents
    least = least_tiles(program, structure.tiles)
    most = [[pin or program.whole_tile(k) for pin in pins] for k, pins in enumerate(structure.tiles)]
    for memory, bits, dims, packed in {(b.memory, b.dtype.bits, b.dims, b.packed) for b in program.buffers}:
        covered = [_covered(dim, extents) for dim in dims]
        widths = [math.prod(least[k][dim.level] for k in loops) for dim, loops in zip(dims, covered, strict=True)]
        for place, loops in enumerate(covered):
            if len(loops) == 1 and not dims[place].level and (k := min(loops), 0) in packed:
                widths[place] = ceil_div(extents[k], structure.parts.get(k, (1,))[-1])  # a part, at least
        room = model.target.memory[memory].bytes * 8 // bits
        if math.prod(widths) > room:
            return None
        for dim, loops, width in zip(dims, covered, widths, strict=True):
            for k in loops:
                most[k][dim.level] = min(most[k][dim.level], room // (math.prod(widths) // width))
    return [[min(tiles[0], tile) for tile in tiles] for tiles in most]
