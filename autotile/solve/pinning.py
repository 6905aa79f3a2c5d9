"""Applies the user's tile pins to one band."""

from __future__ import annotations

from collections.abc import Sequence

from autotile.errors import Infeasible, InputError, unknown
from autotile.ir.pins import EVERY_BUFFER, Pins, TilePin
from autotile.memory.program import Program
from autotile.solve.model import Pinned
from autotile.targets.schema import Target


class Illegal(Infeasible):
    """The pins would break a dependence."""


def forced_tiles(program: Program) -> Pinned:
    """The tiles that leave no choice."""
    forced = []
    for k, loop in enumerate(program.band.loops):
        whole = program.whole_tile(k)
        single = whole <= program.granules[k]
        tiles = [whole if loop.whole or single else None]
        if program.matrix:  # one product instruction covers m, n and k, and one value of any other loop
            tiles.append(1 if k not in program.matrix else whole if single else None)
        forced.append(tuple(tiles))
    return forced


def applies(pin: TilePin, program: Program, index: int) -> bool:
    """Whether the band takes the whole of this pin."""
    if pin.band not in (None, index):
        return False
    if any(loop.name == pin.loop for loop in program.band.outer):
        return set(pin.sizes) == {1}
    deep_enough = pin.level in program.levels if pin.level else len(pin.sizes) <= len(program.levels)
    return deep_enough and any(loop.name == pin.loop for loop in program.band.loops)


def pinned_tiles(program: Program, index: int, pins: Sequence[TilePin]) -> Pinned:
    """A pin for this band alone overrides one for every band."""
    forced = forced_tiles(program)
    pinned = [list(tiles) for tiles in forced]
    names = [loop.name for loop in program.band.loops]
    given: dict[tuple[int, int], tuple[TilePin, int]] = {}
    for pin in pins:
        if pin.band not in (None, index) or pin.loop not in names or pin.level not in (None, *program.levels):
            continue
        k = names.index(pin.loop)
        levels = range(program.levels.index(pin.level) if pin.level else 0, len(program.levels))
        for level, size in zip(levels, pin.sizes, strict=False):
            other, earlier = given.get((k, level), (pin, size))
            if other.band == pin.band and earlier != size:
                raise InputError(f"the pins {other.key} and {pin.key} give {pin.loop} both {earlier} and {size}")
            given[k, level] = pin, size
    for (k, level), (pin, size) in given.items():
        loop, granule = program.band.loops[k], program.granules[k]
        tile = pinned[k][level] = program.whole_tile(k) if size >= loop.extent else size
        if program.matrix and tile % granule:
            raise InputError(f"the tile {size} of {loop.name} is not a multiple of {granule}, the cube's granule here")
        if level and forced[k][level] not in (None, tile):
            raise InputError(
                f"the {program.levels[level]} tile of {loop.name} must be 1: it is not a side of the product"
            )
        if loop.whole and not level and size < loop.extent:
            raise Illegal(f"{pin.key} cannot be tiled by {size}: it stays whole ({loop.extent}) because {loop.whole}")
    for name, tiles in zip(names, pinned, strict=True):
        if tiles[0] and tiles[-1] and tiles[0] < tiles[-1]:
            sizes = " and ".join(f"{tile} in {level}" for tile, level in zip(tiles, program.levels, strict=True))
            raise InputError(f"the tiles of {name} are {sizes}; an inner tile cannot exceed the outer one")
    return [tuple(tiles) for tiles in pinned]


def check_pins_known(pins: Pins, programs: Sequence[Program], target: Target) -> None:
    """Every pin must have found something to pin."""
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
    for name in pins.order:
        if name not in everywhere:
            raise unknown("loop", name, everywhere)
    buffers = [buffer.name for program in programs for buffer in program.buffers]
    for name in pins.copies:
        if name != EVERY_BUFFER and name not in target.memory and name not in buffers:
            raise unknown("memory or buffer", name, [*target.memory, *buffers])
