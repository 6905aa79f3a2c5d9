"""Turns a plan for some sizes into a variant for ranges of them, by lowering it with the sizes as parameters."""

from __future__ import annotations

import math

from msgspec import structs

from autotile.backends.triton.planning import TritonPlan
from autotile.codegen.triton.module import Module
from autotile.codegen.triton.sizes import Sizes
from autotile.codegen.triton.values import Inexpressible
from autotile.codegen.triton.variants import Variant
from autotile.dynamic.ranges import Ranges, check_extents
from autotile.ir.formula import ceil_div
from autotile.ir.mapping import BandMapping, Mapping
from autotile.ir.plan import Band
from autotile.ir.size import MAX_EXTENT
from autotile.lower.nest import nest
from autotile.program.build import BuiltBand, build, check_band_order
from autotile.program.splitting import joining_of

WHOLE = 2 * MAX_EXTENT  # a tile that covers any loop


def for_any_size(planned: TritonPlan) -> Mapping:
    """Return the plan's mapping with its blocks as tiles, and with the loops that stay whole left open."""
    mapping, as_run = planned.plan.mapping, zip(planned.planning.programs, planned.variant.launches, strict=True)
    assert mapping
    bands = {program.mapping.statements: (program, launch) for (program, _), launch in as_run}

    def opened(band: BandMapping) -> BandMapping:
        program, launch = bands[band.statements]
        tiles = {}
        for k, loop in enumerate(program.band.loops):
            (outer, *inner), block = band.tiles[loop.name], WHOLE if loop.whole else launch.blocks.get(k, 1)
            tiles[loop.name] = (block, *(block if tile == outer else tile for tile in inner))
        return structs.replace(band, tiles=tiles, in_place=None, beside=tuple(map(opened, band.beside)))

    return structs.replace(mapping, bands=tuple(map(opened, mapping.bands)))


def ranged_variant(planned: TritonPlan, ranges: Ranges) -> Variant:
    """Return a variant that serves all sizes at which the plan's whole loops fit its blocks."""
    built, placed = build(ranges.kernel, planned.planning.target, for_any_size(planned)), planned.plan.bands_as_run
    check_extents(built.analysis.kernel)
    check_band_order(built.analysis, [band.program.mapping for band in built.bands])
    as_run = []
    for band in built.bands:
        small = [(other, band.small.kernel) for other in band.beside if band.small]
        as_run += [*small, (band, None)] if joining_of(band.program) == "clear" else [(band, None), *small]
    names = [{buffer.name for buffer in band.program.buffers} for band, _ in as_run]
    if names != [{buffer.name for buffer in band.on_chip} for band in placed]:
        raise Inexpressible("which buffers it has depends on the sizes")
    bands = [_on_one_core(band, given) for (band, _), given in zip(as_run, placed, strict=True)]
    programs = [(band.program, small) for band, small in as_run]
    launches = (
        each._replace(programs=_cores(band)) for each, (band, _) in zip(planned.variant.launches, as_run, strict=True)
    )
    lowered = nest(built.analysis.kernel, built.target, programs, structs.replace(planned.plan, bands=bands))
    variant = Variant(lowered, list(launches), Sizes({name: ranges.running[name] for name in ranges.ranges}))
    # Writing it shows whether Triton can express it.
    Module(variant, {name: values for name, values in ranges.ranges.items() if name not in ranges.zeros})
    return variant


def _on_one_core(band: BuiltBand, placed: Band) -> Band:
    """The compiler chooses the inner tiles, and the kernel deals out its own jobs."""
    program, names = band.program, band.program.band.names
    tiles = {name: [levels[0]] * len(levels) for name, levels in zip(names, band.point, strict=False)}
    return structs.replace(
        placed, cores=1, tiles=tiles, split={names[k]: band.point[len(names) + k][0] for k in program.shared}
    )


def _cores(band: BuiltBand) -> int:
    program = band.program
    most = min(program.cores, program.mapping.cores or program.cores)
    jobs = math.prod(program.counts(program.jobs, band.point).values())
    return (
        int(ceil_div(jobs, ceil_div(jobs, most)))
        if isinstance(jobs, int) and not program.takes_turns
        else min(most, jobs)
    )
