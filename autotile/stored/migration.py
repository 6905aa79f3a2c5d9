"""Works out a Mapping from a plan's bands: those of an earlier release, or those that a user has edited.

This is the only place where decisions are inferred from lists of buffers. Tiles always stand. So do addresses, unless
the plan is from an earlier model and that band now needs other buffers.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import takewhile

from msgspec import structs

from autotile.errors import CheckFailed, Error, InputError, check_known
from autotile.files import bare
from autotile.ir import plan as plans
from autotile.ir.formula import ceil_div
from autotile.ir.kernel import Kernel
from autotile.ir.mapping import BandMapping, Layout, Mapping
from autotile.ir.space import scratch_terms
from autotile.model.trips import job_count
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.regions import scattering_loops
from autotile.program.band_builder import BandBuilder
from autotile.program.build import (
    BuiltBand,
    build,
    build_band,
    builder_for,
    check_listed_once,
    check_same,
    checked_program,
    mapping_at,
    naming_band,
    point_of,
    within_range,
)
from autotile.program.hoisting import loads, unhoistable, way_out
from autotile.program.joins import parts_to_join, small_kernel
from autotile.program.paths import skippable
from autotile.program.program import Point, Program
from autotile.program.respelling import RESPELLINGS, spellings
from autotile.program.rewriting import START_AT_ZERO, TRANSPOSE, Rewritten
from autotile.program.splitting import joining_of
from autotile.search.pinning import held_level
from autotile.search.placing import solution_of
from autotile.search.stagings import USUAL, analyse, stagings
from autotile.stored.added_statements import Verdict, nearest_form, with_added_statements
from autotile.targets.schema import DDR, Target


def migrate(kernel: Kernel, target: Target, stored: plans.Plan) -> tuple[Mapping, plans.Addresses]:
    """Return the mapping that the plan's bands show, and the addresses that stand."""
    if stored.mapping or stored.revision < plans.REVISION:
        rewrites = stored.mapping.rewrites if stored.mapping else ()
        return _migrated(kernel, target, stored, set(RESPELLINGS).intersection(rewrites))
    found, failures = [], []
    for spelling in spellings(kernel, bool(target.cube)):
        try:
            found.append(_migrated(kernel, target, stored, spelling))
        except Error as error:
            failures.append(error)
    if not found:
        raise failures[0]
    listed = {(buffer.name, len(buffer.shape)) for band in stored.bands for buffer in band.on_chip}

    def strangers(mapping: Mapping) -> int:  # with no mapping, only the buffers tell the spelling
        buffers = (buffer for band in build(kernel, target, mapping).bands for buffer in band.program.buffers)
        return len({(buffer.name, len(buffer.dims)) for buffer in buffers} - listed)

    return min(found, key=lambda each: strangers(each[0])) if len(found) > 1 else found[0]


def _migrated(
    kernel: Kernel, target: Target, stored: plans.Plan, spelling: Collection[str]
) -> tuple[Mapping, plans.Addresses]:
    numbered = [(index, band) for index, band in enumerate(stored.bands) if band.role != "join"]
    older, bands = stored.revision < plans.REVISION, [band for _, band in numbered]
    listed = {name for band in bands for name in band.statements}
    analysis = nearest_form(forms(kernel, target, bands), kernel, target, bands) if older else None
    if analysis and len(analysis.names) > sum(len(band.statements) for band in bands):
        numbered = list(with_added_statements(analysis, kernel, target, bands, partial(_verdict, analysis, target)))
    if not analysis:
        alike = (form for form in forms(kernel, target, bands, spelling) if form.names == listed)
        analysis = next(alike, None) or analyse(kernel, target, USUAL.union(spelling))
    check_listed_once(analysis, (name for _, band in numbered for name in band.statements))
    mappings, standing = [], []
    for index, band in numbered:
        with naming_band("bands", index):
            mapping, built, stands = _read_band(analysis, target, band, older)
            small, beside = _bands_beside(analysis, target, built, stored.bands, index)
            read_beside = [_read_band(small, target, other, False)[0] for other in beside]
        mappings.append(structs.replace(mapping, beside=tuple(read_beside)))
        standing += [band, *beside] if stands else beside
    migrated = Mapping(rewrites=analysis.rewrites, off_cube=analysis.off_cube, bands=tuple(mappings))
    return migrated, plans.addresses_of(standing)


def forms(
    kernel: Kernel, target: Target, bands: Sequence[plans.Band] = (), spelling: Collection[str] = ()
) -> Iterator[Rewritten]:
    """Yield the kernel in each form that a stored plan may have, the likeliest first."""
    yield from stagings(kernel, target, (), spelling)
    yield from stagings(kernel, target, [TRANSPOSE], spelling)  # the plan leaves that to a path into the cube
    if bands:  # it may keep products on the vector unit, as the source has them
        prepared = {name for band in bands if len(band.levels) > 1 for name in band.statements}
        prepared |= {name.removesuffix("_zero") for band in bands for name in band.statements if name.endswith("_zero")}
        off_cube = [s.name for s in kernel.statements if s.reduction == "add" and s.name not in prepared]
        yield analyse(kernel, target, [START_AT_ZERO, *spelling], off_cube)


def _verdict(analysis: Analysis, target: Target, band: plans.Band) -> Verdict:
    """Judge a band that was given further statements and keeps its tiles."""
    try:
        built = _read_band(analysis, target, band, older=True)[1]
    except Error:
        return Verdict.ILLEGAL
    if any(loop.whole and min(band.tiles[loop.name]) < loop.extent for loop in built.program.band.loops):
        return Verdict.ILLEGAL
    model = solution_of(built, target, "cycles", False, {}).model
    return Verdict.OVERFLOWS if model.place(built.point) is None else Verdict.FITS


def _bands_beside(
    analysis: Analysis, target: Target, built: BuiltBand, bands: Sequence[plans.Band], index: int
) -> tuple[Analysis, list[plans.Band]]:
    """Return the kernel that clears or joins for a band, and the listed bands that run it, if they still suit it."""
    if not (counts := parts_to_join(built.program, built.point)):
        return analysis, []
    joining = list(takewhile(lambda band: band.role == "join", bands[index + 1 :]))
    listed = joining if joining_of(built.program) == "join" else bands[index].clearing
    small = small_kernel(analysis.kernel, target, built.program, counts)
    same = sorted(name for band in listed for name in band.statements) == sorted(small.names)
    extents = {len(values) for statement in small.statements for values in statement.ranges}
    return small, listed if same and all(extents.issuperset(band.extents.values()) for band in listed) else []


def _read_band(
    analysis: Analysis, target: Target, band: plans.Band, older: bool
) -> tuple[BandMapping, BuiltBand, bool]:
    """Return the band's mapping, what that builds, and whether its addresses stand."""
    mapping = BandMapping(
        tuple(band.statements),
        tuple(band.order),
        len(band.outer),
        mixed=bool(band.stages),
        independent=not band.role and [*band.clearing, band][0].independent,
        tiles={name: tuple(tiles) for name, tiles in band.tiles.items()},
        scratch=scratch_terms(band.scratch),
        queues=tuple(dict.fromkeys(buffer.tensor for buffer in band.buffers if band.in_scratch and buffer.tensor)),
    )
    builder = builder_for(analysis, target, mapping)
    check_same("loop", band.tiles, builder.band.names)
    check_known("loop", [*band.split, *band.dense, *band.merged, *band.single], builder.band.names)
    mapping = structs.replace(mapping, layout=_layout(builder, mapping, band, older))
    program = checked_program(builder, mapping)
    copies = {buffer.name: within_range(buffer.copies, f"the copies of {buffer.name}") for buffer in band.on_chip}
    # In a newer model a buffer may hold what one tile hands to the next, and then it cannot have several copies.
    lost = {name: 1 for name in program.carried if older and copies.get(name, 1) > 1}
    stands = not older or not (lost or _outdated(program, band, target))
    if stands:
        check_same("buffer", copies, [buffer.name for buffer in program.buffers])
    else:  # intermediate results are numbered in order, so their names may now be those of others
        gone = {b.name for b in band.buffers if b.tensor and b.tensor not in analysis.kernel.tensors}
        copies = {name: count for name, count in (copies | lost).items() if name not in gone}
        folded = program.foldable and not band.dense
        mapping = structs.replace(mapping, layout=structs.replace(mapping.layout, folded=folded))
    mapping = _completed(builder, structs.replace(mapping, copies=copies), band)
    return mapping, build_band(builder, mapping), stands


def _layout(builder: BandBuilder, mapping: BandMapping, band: plans.Band, older: bool) -> Layout:
    """Return the layout that the band's levels, tiles and buffers show."""
    target, cube = builder.target, builder.target.cube
    spelled = {name.upper(): name for name in target.memory} | {name: name for name in target.memory}
    memories = {(b.tensor, spelled.get(b.memory) or spelled.get(bare(b.memory).upper())) for b in band.on_chip}
    levels = 1 if cube else max(min(map(len, band.tiles.values()), default=1), 1)
    layout = Layout(
        levels=levels,
        held=min(held_level(builder.band, dict(band.tiles), levels), levels - 1),
        transposed=tuple(sorted({buffer.tensor for buffer in band.on_chip if buffer.transposed})),
    )
    plain = builder.program(structs.replace(mapping, layout=layout))
    if builder.band.recurrence:
        more = {buffer.name for buffer in band.on_chip if buffer.tensor} - {buffer.name for buffer in plain.buffers}
        fronts = any(loop.kind != "parallel" and band.split.get(loop.name, 1) > 1 for loop in builder.band.loops)
        layout = structs.replace(layout, apart=not older and bool(more), wavefronts=not older and fronts)
        plain = builder.program(structs.replace(mapping, layout=layout))
    if plain.matrix and len(band.levels) < 2 and all(memory == target.vector.memory for _, memory in memories):
        layout = structs.replace(layout, cube=False)
        plain = builder.program(structs.replace(mapping, layout=layout))
    if band.single and set(builder.band.numbered(band.single)) != scattering_loops(builder.band, plain.regions):
        raise InputError(f"`single` lists {', '.join(band.single)}, which are not the loops of a scatter that adds")
    folded = plain.foldable and not band.dense and len(band.on_chip) > len(plain.buffers)
    layout = structs.replace(layout, dense_row=tuple(band.dense), folded=folded, rowwise=bool(band.single))
    if band.strip and (not builder.strip or builder.band.named(builder.strip.loops) != tuple(band.strip)):
        raise InputError(f"`strip` lists {', '.join(band.strip)}, which are not the loops of a triangle or a strip")
    layout = structs.replace(layout, skips=bool(band.strip))
    if not cube or not plain.matrix or mapping.mixed:
        return layout
    operands = {tensor for tensor, memory in skippable(plain, target).items() if (tensor, memory) in memories}
    bypass = tuple(sorted(tensor for tensor in operands if (tensor, cube.staging) not in memories))
    rows, columns = map(partial(_is_merged, plain, band), plain.matrix, plain.sides)
    return structs.replace(layout, merged=(rows, columns), bypass=bypass)


def _is_merged(plain: Program, band: plans.Band, loop: int, side: tuple[int, ...]) -> bool:
    """Whether several loops form this side of the product. A plan may say so, or have tiles that allow nothing else."""
    tiles = {k: band.tiles[plain.band.names[k]] for k in side}
    unaligned = len(side) > 1 and any(tile % plain.granules[loop] for tile in tiles[loop])
    others = (k for k in side if k != loop and plain.band.loops[k].extent > 1)
    return plain.band.names[loop] in band.merged or unaligned or any(max(tiles[k][1:], default=1) > 1 for k in others)


def _completed(builder: BandBuilder, mapping: BandMapping, band: plans.Band) -> BandMapping:
    """Return the mapping with the band's parts, hoists and cores. A buffer that the band does not list has one copy."""
    dealt = {} if mapping.layout.wavefronts else band.split
    point = point_of(builder.program(mapping), structs.replace(mapping, parts=dealt))
    parts = {}
    for k, loop in () if mapping.layout.wavefronts else enumerate(builder.band.loops):
        count, trips = point[len(builder.band.loops) + k][0], ceil_div(loop.extent, point[k][0])
        usual = trips if loop.kind == "parallel" else 1
        # The tiles of a parallel ragged loop are dealt one by one, unless the band gives it parts.
        if loop.name in band.split if loop.ragged and loop.kind == "parallel" else count != usual:
            parts[loop.name] = count
    mapping = structs.replace(mapping, parts=parts)
    mapping = structs.replace(mapping, hoists=_hoists(checked_program(builder, mapping), band, point))
    program = builder.program(mapping)
    if band.cores > program.cores:
        raise CheckFailed(f"the plan fails: a band uses {band.cores} cores, and there are {program.cores}")
    # Cache misses are priced by the cores that were allowed, which may be more than the waves leave in use.
    used = within_range(band.cores, "cores")
    jobs = job_count(program, point, used)
    allowed = min(within_range(band.max_cores or program.cores, "max_cores"), program.cores)
    cores = band.max_cores if ceil_div(jobs, allowed) == ceil_div(jobs, used) else used
    copies = [1 if buffer.flexible else buffer.copies for buffer in program.buffers]
    return structs.replace(mapping_at(program, point, copies), in_place=None, cores=cores or None)


def _hoists(program: Program, band: plans.Band, point: Point) -> dict[str, tuple[str, int]]:
    """A buffer's `hoist` counts only the loops that have several iterations within a part."""
    counts = {buffer.name: buffer.hoist for buffer in band.on_chip if buffer.hoist}
    hoists = {}
    for move in loads(program).values():
        if move.region and (count := counts.pop(buffer := move.buffers[0], 0)):
            if reason := unhoistable(program, move.region.tensor.name):
                raise InputError(f"{buffer} cannot be hoisted: {reason}")
            loops = (pair for pair in way_out(program, move) if pair not in program.jobs)
            within = list(program.counts(loops, point))
            if not 0 < count <= len(within):
                cause = "no more loops run within a part"
                raise InputError(f"the hoist of {buffer} must be from 0 to {len(within)}: {cause}")
            loop, level = within[count - 1]
            hoists[buffer] = (program.band.names[loop], level)
    if counts:
        raise InputError(f"the hoist of {min(counts)} must be 0: it is not loaded from DDR")
    return hoists


def _outdated(program: Program, band: plans.Band, target: Target) -> bool:
    """Whether the band now has other buffers or loads, or has a buffer at an address that a newer rule forbids."""
    if {(b.name, b.dtype.name) for b in program.buffers} != {(b.name, b.dtype) for b in band.on_chip}:
        return True
    if any(flow[:1] == [DDR] and program.flows.get(name, flow)[0] != DDR for name, flow in band.flows.items()):
        return True
    memories, reserving = {b.name: b.memory for b in program.buffers}, target.reserving(program.operators)
    for buffer in band.on_chip:
        memory = memories[buffer.name]
        newly_reserved = set(reserving.memory[memory].reserved) - set(target.memory[memory].reserved)
        end = buffer.offset + buffer.bytes * buffer.copies
        if any(low < end and buffer.offset < high for low, high in newly_reserved):
            return True
        if buffer.offset % target.memory[memory].address_align and not buffer.offset % target.memory[memory].align:
            return True
    return False
