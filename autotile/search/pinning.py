"""Applies the pins and a back end's rules to one band: its starting mapping, and the values open to its tiles."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import structs

from autotile.errors import InputError
from autotile.ir.kernel import Kernel
from autotile.ir.mapping import MAX_LEVELS, BandMapping, Layout
from autotile.ir.pins import Pins, TilePin
from autotile.ir.space import Space
from autotile.model.model import SAME, Pinned
from autotile.model.sides import off_granules
from autotile.model.written import Written
from autotile.polyhedral.band import Band
from autotile.program.band_builder import BandBuilder
from autotile.program.program import Program, TileLoop
from autotile.search.constants import BandRules, ConstantRules
from autotile.search.failures import BadTiles


def pinned_storage(builder: BandBuilder, space: Space) -> BandMapping:
    """Return the band's plainest mapping that has the kernel's needs, and the pins on how buffers are stored."""
    pins, needs, rules = space.pins, space.needs, space.rules
    return structs.replace(
        builder.plain,
        copies=rules.copies(builder, pins.copies) if isinstance(rules, ConstantRules) else pins.copies,
        in_place=None if pins.in_place else (),
        reuse=pins.reuse,
        scratch=needs.scratch,
        queues=needs.queues,
    )


def pinned_mapping(builder: BandBuilder, space: Space, index: int) -> BandMapping:
    """Return `pinned_storage` with the pinned levels and transposes. Beside a cube, a second tile is the cube's."""
    band, fix = builder.band, space.pins.fix
    tiles = {
        pin.loop: pin.sizes for pin in fix if pin.band in (None, index) and pin.loop in band.names and not pin.level
    }
    levels = 1 if builder.target.cube else min(max(map(len, tiles.values()), default=1), MAX_LEVELS)
    held = min(held_level(band, dict(tiles), levels), levels - 1)
    layout = Layout(levels=levels, held=held, transposed=tuple(sorted(space.pins.transpose)))
    return structs.replace(pinned_storage(builder, space), layout=layout)


def held_level(band: Band, tiles: dict[str, Sequence[int]], levels: int) -> int:
    """The first level that splits a reduction, since its results must be held there; else the last."""
    stepped = [band.loops[k] for k in band.stepped]
    splits = (n for loop in stepped for n, tile in enumerate(tiles.get(loop.name, ())) if tile < loop.extent)
    return min(splits, default=levels - 1)


def given_tiles(program: Program, index: int, pins: Pins) -> dict[TileLoop, tuple[TilePin, int]]:
    """A pin for this band alone overrides one for every band."""
    names = [loop.name for loop in program.band.loops]
    given: dict[TileLoop, tuple[TilePin, int]] = {}
    for pin in pins.fix:
        if pin.band not in (None, index) or pin.loop not in names or pin.level not in (None, *program.levels):
            continue
        k = names.index(pin.loop)
        levels = range(program.levels.index(pin.level) if pin.level else 0, len(program.levels))
        for level, size in zip(levels, pin.sizes, strict=False):
            other, earlier = given.get((k, level), (pin, size))
            if other.band == pin.band and earlier != size:
                raise InputError(f"the pins {other.key} and {pin.key} give {pin.loop} both {earlier} and {size}")
            given[k, level] = pin, size
    return given


def pinned_tiles(program: Program, index: int, space: Space) -> Pinned:
    """Return, by loop and level, the tile that it must have, SAME, or None for the solver to choose."""
    pins, names = space.pins, program.band.names
    given: list[list[int | None]] = [[None] * len(program.levels) for _ in names]
    for (k, level), (pin, size) in given_tiles(program, index, pins).items():
        given[k][level] = _checked(program, k, level, pin, size)
    for k, tiles in enumerate(given):
        _check_nested(program, k, tiles, pins.divides(index, names[k]))
    found = [_with_defaults(program, k, tiles) for k, tiles in enumerate(given)]
    _check_sides(program, found)
    parallel = (k for k in program.multiplied if space.rules.equal_levels and program.band.loops[k].kind == "parallel")
    for k in sorted(program.equal.union(parallel)):
        outer, inner, *rest = found[k]
        if outer and inner and outer != inner:
            raise InputError(f"{names[k]} needs equal tiles in {' and '.join(program.levels[:2])}")
        found[k] = (outer or inner or None, outer or inner or SAME, *rest)
    return found


def ruled_tiles(
    kernel: Kernel, program: Program, index: int, space: Space
) -> tuple[tuple[tuple[TileLoop, Sequence[int]], ...], Written | None]:
    """Return the values that the rules allow for each tile, and how tiles become constants, if they do."""
    pins, rules, loops = space.pins, space.rules, program.band.loops
    band_rules = (rules.of_band(kernel, program) if isinstance(rules, ConstantRules) else None) or BandRules()
    given = {place: size for place, (_, size) in given_tiles(program, index, pins).items()}
    kept = [  # a pin that breaks a rule is for the back end to refuse, by name
        rule
        for rule in band_rules.allowed
        if rule.values and all(size in rule.values for (k, _), size in given.items() if loops[k].name == rule.loop)
    ]
    allowed = tuple(
        ((k, level), rule.values)
        for rule in (*rules.allowed, *kept)
        for k, loop in enumerate(loops)
        for level in range(len(program.levels))
        if rule.band in (None, index) and rule.loop in (None, loop.name) and rule.level in (None, level)
    )
    if not isinstance(rules, ConstantRules):
        return allowed, None
    nested = rules.nested and bool(program.matrix)
    for k in program.matrix or ():
        outer, inner = given.get((k, 0)), given.get((k, 1))
        equal = rules.equal_levels and loops[k].kind == "parallel"
        if outer and inner and (inner > outer or (equal and inner != outer) or (nested and outer % inner)):
            verb = "equal" if equal else "divide" if nested else "not exceed"
            raise InputError(f"the tiles of {loops[k].name} are {outer} and {inner}; the inner must {verb} the outer")
        if equal and (size := outer or inner):
            given[k, 0] = given[k, 1] = size
    divided = frozenset(k for k, loop in enumerate(loops) if pins.divides(index, loop.name))
    return allowed, Written(given, allowed, divided, nested, band_rules.caps, rules.most_jobs.get(index))


def _checked(program: Program, k: int, level: int, pin: TilePin, size: int) -> int:
    loop, granule = program.band.loops[k], program.granules[k]
    tile = program.whole_tile(k) if size >= loop.extent else size
    if k in program.band.groups and tile > 1:
        raise BadTiles(f"{pin.key} cannot be tiled by {size}: a ragged bound depends on it, so its tile is 1")
    if k in program.band.stepwise and tile > 1:
        raise BadTiles(f"{pin.key} cannot be tiled by {size}: each step needs the results of the one before")
    if k in program.single and tile > 1:
        raise BadTiles(f"{pin.key} cannot be tiled by {size}: indices may repeat, so rows move one at a time")
    if program.matrix and tile % granule:
        raise InputError(f"the tile {size} of {loop.name} is not a multiple of {granule}, the cube's granule here")
    if program.matrix and level and k not in program.multiplied and tile != 1:
        raise InputError(f"the {program.levels[level]} tile of {loop.name} must be 1: it is not a side of the product")
    if size < loop.extent and loop.whole and not (program.matrix and level):
        raise BadTiles(f"{pin.key} cannot be tiled by {size}: it stays whole ({loop.extent}) because {loop.whole}")
    if size < loop.extent and k in program.dense[1:]:
        raise BadTiles(f"{pin.key} cannot be tiled by {size}: dense rows need it whole")
    return tile


def _check_sides(program: Program, tiles: Pinned) -> None:
    for side in off_granules(program):
        if all(tiles[k][side.level] for k in side.variables) and side.value(tiles):
            size, k = max((tiles[k][side.level] or 1, k) for k in side.variables)
            name = program.band.loops[k].name
            raise InputError(f"the tile {size} of {name} is not a multiple of {side.granule}, the cube's granule here")


def _check_nested(program: Program, k: int, tiles: Sequence[int | None], divides: bool) -> None:
    name, above = program.band.loops[k].name, program.whole_tile(k)
    pieces = {j for stage in program.stages if not stage.matrix for j in stage.loops}
    if program.stages and k not in pieces and tiles[-1] not in (None, tiles[1]):
        raise InputError(f"{name} has no {program.levels[-1]} tile of its own: no vector stage can take it in pieces")
    if (
        program.matrix
        and k not in pieces
        and program.band.loops[k].kind == "reduced"
        and tiles[-1] not in (None, tiles[1])
    ):
        raise InputError(f"{name} has no {program.levels[-1]} tile of its own: the epilogue runs after that loop")
    for tile in filter(None, tiles):
        if tile > above:
            sizes = " and ".join(f"{n} in {level}" for n, level in zip(tiles, program.levels, strict=True) if n)
            raise InputError(f"the tiles of {name} are {sizes}; an inner tile cannot exceed the outer one")
        if divides and above % tile:
            raise InputError(f"the tiles of {name} must divide, and {tile} does not divide {above}")
        above = tile


def _with_defaults(program: Program, k: int, given: Sequence[int | None]) -> tuple[int | None, ...]:
    """Where a level is not pinned: the only tile that it can have, SAME, or None for the solver to choose."""
    loop, whole, last = program.band.loops[k], program.whole_tile(k), len(given) - 1
    single = whole <= program.granules[k] or k in program.dense[1:]
    ones = program.band.groups | program.band.stepwise | program.single
    defaults: list[int | None] = [1 if k in ones else whole if loop.whole or single else None]
    if program.matrix:
        merged = any(k in side and on for side, on in zip(program.sides, program.layout.merged, strict=True))
        # One product instruction covers its three sides, and one value of any other loop.
        defaults.append(1 if k not in program.multiplied else SAME if single or (merged and not given[0]) else None)
        rows = max((j for j in program.sides[0] if j in program.multiplied), key=lambda j: program.band.loops[j].extent)
        dealt = (
            [j for stage in program.stages if not stage.matrix for j in stage.loops[:1]] if program.stages else [rows]
        )
        defaults += [None if k in dealt and not single else SAME] * (last - 1)
    elif last:
        stays = defaults[0] or [tile for tile in given if tile][-1:] == [whole]
        defaults = [None if level in (program.layout.held, last) and not stays else SAME for level in range(last + 1)]
    tiles: list[int | None] = []
    for pin, default in zip(given, defaults, strict=True):
        above = tiles[-1] if tiles else whole
        tiles.append(pin or (above if default == SAME and above else default))
    return tuple(tiles)
