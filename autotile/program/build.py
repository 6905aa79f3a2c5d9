"""Builds the programs of a Mapping that may come from anywhere, and refuses one that makes no sense for the kernel.

A mapping that only overflows a memory or breaks a rule of the chip is built all the same, for the checker to judge.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

from msgspec import structs

from autotile.errors import CheckFailed, Infeasible, InputError, check_known
from autotile.ir.formula import ceil_div
from autotile.ir.kernel import Kernel
from autotile.ir.mapping import USUAL_LAYOUT, BandMapping, Mapping
from autotile.ir.size import MAX_EXTENT
from autotile.polyhedral.alignment import may_stretch
from autotile.polyhedral.band import Band
from autotile.polyhedral.dependences import Analysis, common_depth
from autotile.polyhedral.footprint import Footprints
from autotile.polyhedral.fusion import components
from autotile.polyhedral.legality import acyclic_band, stepwise_band
from autotile.polyhedral.ragged import follows_data
from autotile.polyhedral.recurrence import recurrent_band
from autotile.polyhedral.regions import keeps_atomics_apart
from autotile.program.band_builder import BandBuilder
from autotile.program.granules import dense_rows
from autotile.program.hoisting import loads, unhoistable
from autotile.program.joins import parts_to_join, small_kernel
from autotile.program.lifetimes import with_copies
from autotile.program.program import Point, Program
from autotile.program.rewriting import Rewritten
from autotile.program.splitting import why_not_split
from autotile.program.units import Units
from autotile.targets.schema import Target


class BuiltBand(NamedTuple):
    program: Program
    point: Point  # its tiles and parts
    small: Analysis | None = None  # the kernel that the bands `beside` it run
    beside: tuple[BuiltBand, ...] = ()  # empty if it needs none, or if the mapping leaves them to the search


class Built(NamedTuple):
    source: Kernel
    analysis: Rewritten
    target: Target
    bands: tuple[BuiltBand, ...]


def build(kernel: Kernel, target: Target, mapping: Mapping) -> Built:
    """Return the rewritten kernel, and the buffers and steps of each band."""
    analysis = Rewritten(kernel, target, mapping.rewrites, mapping.off_cube)
    return Built(analysis.source, analysis, target, _bands(analysis, target, mapping.bands, "mapping.bands"))


def _bands(analysis: Analysis, target: Target, mappings: Sequence[BandMapping], field: str) -> tuple[BuiltBand, ...]:
    check_listed_once(analysis, (name for mapping in mappings for name in mapping.statements))
    bands = []
    for index, mapping in enumerate(mappings):
        with naming_band(field, index):
            band = build_band(builder_for(analysis, target, mapping), mapping)
        if mapping.beside and (counts := parts_to_join(band.program, band.point)):
            small = small_kernel(analysis.kernel, target, band.program, counts)
            band = band._replace(small=small, beside=_bands(small, target, mapping.beside, f"{field}[{index}].beside"))
        bands.append(band)
    return tuple(bands)


def build_band(builder: BandBuilder, mapping: BandMapping) -> BuiltBand:
    """Return the band of a mapping that gives every number, without the bands beside it."""
    copies = {name: within_range(count, f"the copies of {name}") for name, count in mapping.copies.items()}
    one_each = dict.fromkeys(builder.target.memory, 1)
    program = checked_program(builder, structs.replace(mapping, copies=one_each | copies))
    check_known("buffer", [*copies, *(mapping.in_place or ())], [buffer.name for buffer in program.buffers])
    return BuiltBand(program, point_of(program, mapping))


def builder_for(analysis: Analysis, target: Target, mapping: BandMapping) -> BandBuilder:
    band = band_of(analysis, target, mapping)
    if not follows_data(analysis, band):
        raise InputError("its statements do not agree on the bounds of a ragged loop")
    if not keeps_atomics_apart(band):
        raise InputError("one of its statements uses a tensor that another stores atomically")
    check_same("loop", mapping.order, band.names)
    return BandBuilder(analysis, Footprints(analysis.isl), target, band)


def band_of(analysis: Analysis, target: Target, mapping: BandMapping) -> Band:
    """Return the mapping's statements as a band. Loops that its order does not name keep their usual places."""
    indices, depth, order = [analysis.numbers[name] for name in mapping.statements], mapping.outer, mapping.order
    statements = [analysis.statements[index] for index in indices]
    if not statements or any(common_depth(statements[0], statement) < depth for statement in statements):
        raise InputError(f"it needs statements, all inside its {depth} outer loops")
    if len(set(order)) < len(order):
        raise InputError("its order names a loop twice")
    dependences = analysis.dependences(indices, depth)
    place = {index: k for k, index in enumerate(indices)}
    backward = [d for d in dependences if place[d.source.statement] > place[d.sink.statement]]
    if any(d.kind != "reduction" and place[d.source.statement] >= place[d.sink.statement] for d in dependences):
        edges = [(d.source.statement, d.sink.statement) for d in dependences]
        if backward and len(components(analysis.statements, indices, edges, depth)) > 1:
            raise CheckFailed(f"the plan fails: the order of its statements breaks {analysis.describe(backward[0])}")
        if mapping.mixed:
            products = Units(analysis, target).products(sorted(indices), depth + 1)
            if not (products and (band := stepwise_band(analysis, sorted(indices), depth, order, products))):
                raise InputError("its statements are a recurrence that no mixed band can step through")
            return band
        return recurrent_band(analysis, sorted(indices), depth, order)
    forward = [d for d in dependences if place[d.source.statement] <= place[d.sink.statement]]
    products = Units(analysis, target).products(indices, depth)
    staged = products if mapping.mixed else ()
    band = acyclic_band(analysis, indices, depth, forward, order, may_spill=not products, products=staged)
    if (
        len(order) < len(band.loops)
        and len(order) == len(statements[0].loops) - depth
        and may_stretch(statements, depth)
    ):
        return acyclic_band(analysis, indices, depth, forward, order, stretched=True)
    return band


def checked_program(builder: BandBuilder, mapping: BandMapping) -> Program:
    """Return the mapping's Program, once its layout, parts and hoists have proved legal. Its numbers may be open."""
    band, layout = builder.band, mapping.layout
    check_known("loop", [*layout.dense_row, *mapping.parts], band.names)
    if layout.held >= layout.levels:
        raise InputError(f"results cannot be held at level {layout.held}: the last is {layout.levels - 1}")
    if layout.wavefronts and (not band.recurrence or band.ragged or mapping.parts):
        raise InputError("only a recurrence with no ragged loop and no parts runs in wavefronts")
    plain = structs.replace(mapping, parts={}, hoists={})
    if layout.dense_row:
        padded = builder.program(structs.replace(plain, layout=structs.replace(layout, dense_row=())))
        if band.numbered(layout.dense_row) not in dense_rows(padded, builder.target, gainful=False):
            raise InputError(f"{', '.join(layout.dense_row)} cannot form a dense row")
    for k in band.numbered(mapping.parts):
        loop = band.loops[k]
        in_doubt = loop.kind != "parallel" or layout.skips
        if in_doubt and (reason := why_not_split(builder.analysis, builder.program(plain), k)):
            raise InputError(f"{loop.name} is a {loop.kind} loop, and cannot be split over cores: {reason}")
    unhoisted = builder.program(structs.replace(mapping, hoists={}))
    loaded = {move.buffers[0]: move.region.tensor.name for move in loads(unhoisted).values() if move.region}
    for buffer in mapping.hoists:
        if reason := unhoistable(unhoisted, loaded[buffer]) if buffer in loaded else "it is not loaded from DDR":
            raise InputError(f"{buffer} cannot be hoisted: {reason}")
    return builder.program(mapping)


def point_of(program: Program, mapping: BandMapping) -> Point:
    """Return the mapping's tiles and parts, each cut down to what its loop has."""
    check_same("loop", mapping.tiles, program.band.names)
    tiling = [_tiles(program, k, mapping.tiles[name]) for k, name in enumerate(program.band.names)]
    parts = []
    for loop, tiles in zip(program.band.loops, tiling, strict=True):
        count = within_range(mapping.parts.get(loop.name, 1), f"the split of {loop.name}")
        parts.append((min(count, ceil_div(loop.extent, tiles[0])),))
    return (*tiling, *parts)


def _tiles(program: Program, k: int, given: Sequence[int]) -> tuple[int, ...]:
    loop = program.band.loops[k]
    whole, given = program.whole_tile(k), [within_range(tile, f"a tile of {loop.name}") for tile in given]
    tiles = [whole if tile > MAX_EXTENT else min(tile, whole) for tile in given]
    if program.matrix and len(tiles) == 2 < len(program.levels):  # an epilogue's tile may be left as the cube's
        tiles.append(tiles[-1])
    if len(tiles) != len(program.levels) or tiles != sorted(tiles, reverse=True):
        raise InputError(f"{loop.name} needs a tile for each of {', '.join(program.levels)}, the largest first")
    if k in program.dense[1:] and tiles[0] < loop.extent:
        raise InputError(f"{loop.name} lies within a dense row, so it must stay whole")
    if k in program.equal and tiles[0] != tiles[1]:
        raise InputError(f"in this mixed band {loop.name} needs equal tiles in {' and '.join(program.levels[:2])}")
    if k in program.band.groups and tiles[0] > 1:
        raise InputError(f"the tile of {loop.name} must be 1: a ragged bound depends on it")
    if k in program.band.stepwise and tiles[0] > 1:
        raise InputError(f"the tile of {loop.name} must be 1: each step needs the results of the one before")
    if k in program.single and tiles[0] > 1:
        raise InputError(f"the tile of {loop.name} must be 1 while `single` lists it")
    return tuple(tiles)


def mapping_at(program: Program, point: Point, copies: Sequence[int]) -> BandMapping:
    """Return the program's mapping with these numbers filled in, and without the decisions that changed nothing."""
    mapping, layout, names = program.mapping, program.layout, program.band.names
    buffers, in_place = with_copies(program, copies)
    plain_cube = bool(program.matrix) and not program.stages
    operands = {name for step in program.products for name in step.buffers[1:3]}
    multiplied = {buffer.tensor for buffer in buffers if buffer.name in operands and plain_cube}
    layout = structs.replace(
        layout,
        levels=1 if program.matrix else layout.levels,
        folded=layout.folded and program.foldable,
        merged=layout.merged if plain_cube and any(layout.merged) else USUAL_LAYOUT.merged,
        rowwise=bool(program.single),
        skips=bool(program.strip),
        bypass=tuple(sorted(multiplied.intersection(layout.bypass))),
        transposed=tuple(sorted({buffer.tensor for buffer in buffers if buffer.transposed})),
    )
    return structs.replace(
        mapping,
        layout=USUAL_LAYOUT if layout == USUAL_LAYOUT else layout,  # JSON leaves out only the default itself
        tiles=dict(zip(names, point, strict=False)),
        parts={names[k]: point[len(names) + k][0] for k in sorted(program.shared)},
        copies={buffer.name: buffer.copies for buffer in buffers if buffer.copies > 1},
        in_place=tuple(buffers[operation.operand].name for operation in in_place),
        scratch=program.scratch,
        queues=mapping.queues if program.scratch else (),
    )


@contextmanager
def naming_band(field: str, index: int) -> Iterator[None]:
    """Add the band's place in the plan to any error."""
    try:
        yield
    except InputError as error:
        raise InputError(error.cause, f"{field}[{index}]") from None
    except Infeasible as error:
        raise CheckFailed(f"the plan fails: band {index}: {error}") from None


def check_listed_once(analysis: Analysis, statements: Iterable[str]) -> None:
    listed, known = Counter(statements), [statement.name for statement in analysis.statements]
    check_known("statement", listed, known)
    if wrong := [name for name in (*listed, *known) if listed[name] != 1]:
        raise InputError(f"it lists the statement {wrong[0]} {listed[wrong[0]]} times")


def check_band_order(analysis: Analysis, bands: Sequence[BandMapping], depth: int = 0) -> None:
    """Raise unless the bands keep every dependence between them. What holds at one size may not at all."""

    def outer_loop(place: int) -> object:  # bands in a row share it
        first = analysis.statements[analysis.numbers[bands[place].statements[0]]]
        return first.nest[depth : depth + 1] if bands[place].outer > depth else place

    runs = [[bands[place] for place in run] for _, run in groupby(range(len(bands)), outer_loop)]
    turn = {analysis.numbers[name]: n for n, run in enumerate(runs) for band in run for name in band.statements}
    for d in analysis.dependences(sorted(turn), depth) if len(runs) > 1 else ():
        if d.kind != "reduction" and turn[d.source.statement] > turn[d.sink.statement]:
            raise Infeasible(f"the order of the bands breaks {analysis.describe(d)}")
    for run in (run for run in runs if len(run) > 1):
        check_band_order(analysis, run, depth + 1)


def check_same(what: str, given: Collection[str], expected: Collection[str]) -> None:
    check_known(what, given, expected)
    if missing := [name for name in expected if name not in given]:
        raise InputError(f"the {what} {missing[0]} is missing")


def within_range(value: int | None, what: str) -> int:
    if value is None or not 1 <= value <= 1 << 41:
        raise InputError(f"{what} must be from 1 to 2^41, not {value}")
    return value
