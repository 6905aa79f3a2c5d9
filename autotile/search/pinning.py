"""Applies the user's tile pins to one band, and checks that every pin found something to pin."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from autotile.errors import Error, Infeasible, InputError, unknown
from autotile.ir.kernel import Kernel
from autotile.ir.pins import EVERY_BUFFER, NONE, Pins, TilePin, band_number
from autotile.model.model import SAME, Pinned
from autotile.model.sides import off_granules
from autotile.model.written import Written
from autotile.polyhedral.band import Band
from autotile.program.hoisting import indexing, loads, unhoistable
from autotile.program.program import Program, TileLoop
from autotile.targets.schema import Target

_MAX_LEVELS = 8
_MIXED = "--mixed"


class BadTiles(Infeasible):
    """They overflow, or break a dependence. Others may do."""


def held_level(band: Band, tiles: dict[str, Sequence[int]], levels: int) -> int:
    """The first level that splits a reduction, since its results must be held there; else the last."""
    stepped = [band.loops[k] for k in band.stepped]
    splits = (n for loop in stepped for n, tile in enumerate(tiles.get(loop.name, ())) if tile < loop.extent)
    return min(splits, default=levels - 1)


def pinned_levels(band: Band, index: int, pins: Sequence[TilePin], target: Target) -> tuple[int, int]:
    """How many levels a vector band has, and at which it holds results. Beside a cube, a second tile is the cube's."""
    names = [loop.name for loop in band.loops]
    tiles = {p.loop: p.sizes for p in pins if p.band in (None, index) and p.loop in names and not p.level}
    levels = 1 if target.cube else min(max(map(len, tiles.values()), default=1), _MAX_LEVELS)
    return levels, min(held_level(band, dict(tiles), levels), levels - 1)


def applies(pin: TilePin, program: Program, index: int) -> bool:
    """Whether the band takes the whole of this pin."""
    if pin.band not in (None, index):
        return False
    if any(loop.name == pin.loop for loop in program.band.outer):
        return set(pin.sizes) == {1}
    deep_enough = pin.level in program.levels if pin.level else len(pin.sizes) <= len(program.levels)
    return deep_enough and any(loop.name == pin.loop for loop in program.band.loops)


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


def pinned_tiles(program: Program, index: int, pins: Pins) -> Pinned:
    names, given = [loop.name for loop in program.band.loops], given_tiles(program, index, pins)
    own: list[list[int | None]] = [[None] * len(program.levels) for _ in names]
    for (k, level), (pin, size) in given.items():
        own[k][level] = _checked(program, k, level, pin, size)
    for k, tiles in enumerate(own):
        _check_nested(program, k, tiles, pins.divides(index, names[k]))
    found = [_with_defaults(program, k, tiles) for k, tiles in enumerate(own)]
    _check_sides(program, found)
    parallel = (k for k in program.multiplied if pins.equal_levels and program.band.loops[k].kind == "parallel")
    for k in sorted(program.equal.union(parallel)):
        outer, inner, *rest = found[k]
        if outer and inner and outer != inner:
            raise InputError(f"{names[k]} needs equal tiles in {' and '.join(program.levels[:2])}")
        found[k] = (outer or inner or None, outer or inner or SAME, *rest)
    return found


def allowed_tiles(program: Program, index: int, pins: Pins) -> tuple[tuple[TileLoop, Sequence[int]], ...]:
    places = [(k, level) for k in range(len(program.band.loops)) for level in range(len(program.levels))]
    rules = list(pins.allowed)
    if pins.rules:  # a pin that breaks one is for the framework to refuse, by name
        given = [(pin.loop, size) for pin, size in given_tiles(program, index, pins).values()]
        for rule in pins.rules.allowed(program):
            if rule.values and all(size in rule.values for loop, size in given if loop == rule.loop):
                rules.append(rule)
    return tuple(
        ((k, level), rule.values)
        for rule in rules
        for k, level in places
        if rule.band in (None, index)
        and rule.loop in (None, program.band.loops[k].name)
        and rule.level in (None, level)
    )


def written_tiles(kernel: Kernel, program: Program, index: int, pins: Pins) -> Written | None:
    if not pins.rules:
        return None
    loops, nested = program.band.loops, pins.nested and bool(program.matrix)
    given = {place: size for place, (_, size) in given_tiles(program, index, pins).items()}
    for k in program.matrix or ():
        outer, inner = given.get((k, 0)), given.get((k, 1))
        equal = pins.equal_levels and loops[k].kind == "parallel"
        if outer and inner and (inner > outer or (equal and inner != outer) or (nested and outer % inner)):
            rule = "equal" if equal else "divide" if nested else "not exceed"
            raise InputError(f"the tiles of {loops[k].name} are {outer} and {inner}; the inner must {rule} the outer")
        if equal and (size := outer or inner):
            given[k, 0] = given[k, 1] = size
    divided = frozenset(k for k, loop in enumerate(loops) if pins.divides(index, loop.name))
    caps, most_jobs = pins.rules.caps(kernel, program), pins.rules.most_jobs(index)
    return Written(given, allowed_tiles(program, index, pins), divided, nested, caps, most_jobs)


def _checked(program: Program, k: int, level: int, pin: TilePin, size: int) -> int:
    loop, granule = program.band.loops[k], program.granules[k]
    tile = program.whole_tile(k) if size >= loop.extent else size
    if k in program.band.groups and tile > 1:
        raise BadTiles(f"{pin.key} cannot be tiled by {size}: a ragged bound depends on it, so its tile is 1")
    if k in program.single and tile > 1:
        raise BadTiles(f"{pin.key} cannot be tiled by {size}: indices may repeat, so rows move one at a time")
    if program.matrix and tile % granule:
        raise InputError(f"the tile {size} of {loop.name} is not a multiple of {granule}, the cube's granule here")
    if program.matrix and level and k not in program.multiplied and tile != 1:
        raise InputError(f"the {program.levels[level]} tile of {loop.name} must be 1: it is not a side of the product")
    if size < loop.extent and loop.whole and not (program.matrix and level):
        raise BadTiles(f"{pin.key} cannot be tiled by {size}: it stays whole ({loop.extent}) because {loop.whole}")
    if size < loop.extent and k in program.layout.dense[1:]:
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
            sizes = " and ".join(f"{own} in {level}" for own, level in zip(tiles, program.levels, strict=True) if own)
            raise InputError(f"the tiles of {name} are {sizes}; an inner tile cannot exceed the outer one")
        if divides and above % tile:
            raise InputError(f"the tiles of {name} must divide, and {tile} does not divide {above}")
        above = tile


def _with_defaults(program: Program, k: int, given: Sequence[int | None]) -> tuple[int | None, ...]:
    """Where a level is not pinned: the only tile that it can have, SAME, or None for the solver to choose."""
    loop, whole, last = program.band.loops[k], program.whole_tile(k), len(given) - 1
    single = whole <= program.granules[k] or k in program.layout.dense[1:]
    defaults: list[int | None] = [
        1 if k in program.band.groups | program.single else whole if loop.whole or single else None
    ]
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


def pins_met(pins: Pins, program: Program, index: int) -> frozenset[object]:
    """Those that find something to pin in this band. A cut must not lose any."""
    names = {loop.name for loop in program.band.loops} | {buffer.name for buffer in program.buffers}
    names |= {move.region.tensor.name for move in loads(program).values() if move.region}
    names |= {f"{index}.{name}" for name in (*names, *(own.memory for own in program.buffers), EVERY_BUFFER, NONE)}
    names |= {_MIXED} if program.stages else set()
    named = (
        *[_MIXED] * bool(pins.mixed),
        *pins.order,
        *pins.split,
        *pins.divide,
        *pins.copies,
        *pins.hoist,
        *pins.band_keys,
        *pins.transpose,
    )
    return frozenset([*(pin for pin in pins.fix if applies(pin, program, index)), *names.intersection(named)])


def check_pins_known(pins: Pins, programs: Sequence[Program], kernel: Kernel, target: Target) -> None:
    for key in pins.band_keys:
        if (index := band_number(key) or 0) >= len(programs):
            raise InputError(f"the pin {key} names band {index}, and the last is {len(programs) - 1}")
        try:
            check_pins_known(pins.only(index), programs[index : index + 1], kernel, target)
        except Error as error:
            raise type(error)(f"in band {index}, {error}") from None
    pins = pins.in_band(None)
    loops = [[loop.name for loop in (*p.band.outer, *p.band.loops)] for p in programs]
    everywhere = [name for names in loops for name in names]
    for pin in pins.fix:
        if any(applies(pin, program, index) for index, program in enumerate(programs)):
            continue
        if pin.band is not None and pin.band >= len(programs):
            raise InputError(f"the pin {pin.key} names band {pin.band}, and the last is {len(programs) - 1}")
        having = [p for i, p in enumerate(programs) if pin.band in (None, i) and pin.loop in loops[i]]
        if not having:
            raise unknown("loop", pin.loop, everywhere if pin.band is None else loops[pin.band])
        levels = max((program.levels for program in having), key=len)
        if pin.level and pin.level not in levels:
            raise unknown("level", pin.level, levels)
        if len(pin.sizes) > len(levels):
            raise InputError(f"the pin {pin.key} gives {len(pin.sizes)} tiles, and the levels are {', '.join(levels)}")
        raise Infeasible(f"{pin.loop} cannot be tiled: it carries a dependence, and runs around the bands")
    _known("loop", pins.order, everywhere)
    numbered = [f"{index}.{name}" for index, names in enumerate(loops) for name in names]
    for key in (*pins.split, *pins.divide):
        _known("loop", [key], numbered if "." in key else everywhere)
    for key in (key for key, parts in pins.split.items() if parts > 1):
        if not any(key in (o.name, f"{i}.{o.name}") for i, p in enumerate(programs) for o in p.band.loops):
            raise Infeasible(f"{key} cannot be split: it carries a dependence, and runs around the bands")
    buffers = [buffer.name for program in programs for buffer in program.buffers]
    _known("memory or buffer", pins.copies.keys() - {EVERY_BUFFER}, [*target.tiled_memory, *buffers])
    _known("tensor", pins.hoist.keys() - {EVERY_BUFFER}, [*kernel.tensors, *buffers])
    _known("tensor", [*(pins.bypass or ()), *pins.transpose, *pins.queues], kernel.tensors)
    for term in pins.scratch:
        _known("memory", [term.memory], target.tiled_memory)
        _known("loop", term.loops, everywhere)
        if not any(term in program.scratch for program in programs):
            loops_too = f" and has the loops of the scratch {term}" * bool(term.loops)
            raise InputError(f"no band uses {term.memory}{loops_too}")
    for cause in _unmet(pins, programs):
        raise Infeasible(cause)


def _known(what: str, names: Iterable[str], known: Iterable[str]) -> None:
    for name in sorted(set(names).difference(known)):
        raise unknown(what, name, known)


def _unmet(pins: Pins, programs: Sequence[Program]) -> Iterator[str]:
    moves = [move for program in programs for move in loads(program).values()]
    for name in (name for name, count in pins.hoist.items() if count and name != EVERY_BUFFER):
        own = [move for move in moves if move.region and name in (move.region.tensor.name, move.buffers[0])]
        if not any(move.hoisted for move in own):
            reasons = (reason for program in programs if (reason := unhoistable(program, name)))
            otherwise = "no tile loop lies around its transfer" if own else "it is never loaded"
            yield f"{name} cannot be hoisted: {next(reasons, otherwise)}"
    on_cube = [move for p in programs if p.matrix for move in loads(p).values() if p.matrix[2] in indexing(move)]
    for name in pins.bypass or ():
        if not any(name in program.layout.bypass for program in programs):
            operands = dict.fromkeys(move.region.tensor.name for move in on_cube if move.region)
            if name in operands:
                yield f"{name} has no memory to skip: the cube reads it where it is staged"
            else:
                yield f"{name} has no memory to skip: the cube's operands are {', '.join(operands) or 'none'}"
    for name in pins.transpose:
        if not any(buffer.transposed and buffer.tensor == name for program in programs for buffer in program.buffers):
            yield f"{name} cannot be transposed: only a tile that is loaded and never written can be"
    if pins.dense and not any(program.layout.dense for program in programs):
        yield "no rows can be dense: that takes short rows, whole and contiguous in every operand, and none broadcast"
