"""For each load, the padded tile and the packed buffer that the pins alone give it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import structs

from autotile.errors import Infeasible, InputError
from autotile.frontends.open_builder import OpenBuilder
from autotile.frontends.source import load_kernel
from autotile.ir.pins import EVERY_BUFFER
from autotile.ir.size import Call, Size, Symbol, scalar, symbols_in
from autotile.ir.space import Space
from autotile.lower.padding import padding
from autotile.polyhedral.footprint import Footprints
from autotile.polyhedral.fusion import Fusion
from autotile.program.band_builder import BandBuilder
from autotile.program.hoisting import loads, unhoistable, way_out
from autotile.program.program import Point, TileLoop
from autotile.program.units import Units
from autotile.report.explain import tile_loop
from autotile.search.matching import check_all_met
from autotile.search.pinning import pinned_mapping, pinned_tiles
from autotile.search.stagings import analyse
from autotile.targets.schema import Target

PLAIN_TARGET = "scratchpad"
_LEAST = 16  # of an unknown size, so that formulas have no cases for smaller ones


def packed_loads(
    source: object, target: Target, sizes: Mapping[str, int], open_sizes: Sequence[str], space: Space
) -> list[dict[str, Any]]:
    pins = space.pins
    if given := [name for name in open_sizes if name in sizes]:
        raise InputError(f"{given[0]} is given a value, so it cannot be unknown")
    if pins.band_keys:
        raise InputError(f"packing takes the pin {pins.band_keys[0]} only for every band")
    symbols = {name: Symbol(name, _LEAST).size for name in open_sizes}
    kernel = load_kernel(source, {**sizes, **symbols}, OpenBuilder(_LEAST, counting=True))
    analysis = analyse(structs.replace(kernel, any_size=bool(symbols_in(kernel.sizes.values()))), target)
    footprints, fusion = Footprints(analysis.isl), Fusion(analysis, Units(analysis, target), pins.order, ())
    bands = [
        _Packing(BandBuilder(analysis, footprints, target, band), space, index)
        for index, band in enumerate(fusion.bands(range(len(analysis.statements))))
    ]
    check_all_met(space, [packing.program for packing in bands], analysis.kernel, target)
    return [{"band": index, **entry} for index, band in enumerate(bands) for entry in band.entries()]


def _text(size: int | Size) -> int | str:
    """Return a number, or a formula in Python's syntax with `floor` and `ceildiv`."""
    if not isinstance(size, Size):
        return size
    const, parts = dict(size.terms).get((), 0), []
    for factors, c in (term for term in size.terms if term[0]):
        parts.append("*".join([*([str(c)] if c != 1 else []), *map(_factor_text, factors)]))
    return " + ".join(parts + [str(const)] * bool(const)).replace("+ -", "- ").replace(" 1*", " ")


def _factor_text(factor: Symbol | Call) -> str:
    if isinstance(factor, Symbol):
        return factor.name
    match factor:
        case Call("floordiv", (Size() as top, int(by))) if dict(top.terms).get(()) == by - 1:
            return f"ceildiv({_text(top - by + 1)}, {by})"
        case Call("floordiv", (top, by)):
            return f"floor(({_text(top)})/({_text(by)}))" if isinstance(by, Size) else f"floor(({_text(top)})/{by})"
    return f"{factor.op}({', '.join(str(_text(arg)) for arg in factor.args)})"


class _Packing:
    def __init__(self, builder: BandBuilder, space: Space, index: int) -> None:
        pins, program = space.pins, builder.program(pinned_mapping(builder, space, index))
        # A tile that is not pinned is as large as the one above it, and no loop is dealt in parts.
        tiles = [
            tuple(itertools.accumulate(pinned, lambda above, tile: tile or above, initial=program.whole_tile(k)))[1:]
            for k, pinned in enumerate(pinned_tiles(program, index, space))
        ]
        self.point: Point = (*tiles, *[(1,)] * len(tiles))
        self.paths: dict[int, list[TileLoop]] = {}  # of the loops that do not stay whole
        self.refused: dict[int, str] = {}
        hoists = {}
        for number, move in loads(program).items():
            assert move.region
            name, path = move.region.tensor.name, way_out(program, move)
            self.paths[number] = [pair for pair in path if program.tiles(*pair).value(self.point) > 1]
            count = pins.hoist.get(name, pins.hoist.get(EVERY_BUFFER, 0))
            if count and (reason := unhoistable(program, name)):
                if name in pins.hoist:
                    raise Infeasible(f"{name} cannot be hoisted: {reason}")
                self.refused[number] = reason
            elif crossed := self.paths[number][:count]:
                loop, level = crossed[-1]
                hoists[move.buffers[0]] = (program.band.names[loop], level)
        self.program = builder.program(structs.replace(program.mapping, hoists=hoists))

    def entries(self) -> Iterator[dict[str, Any]]:
        program, point = self.program, self.point
        pads, buffers = padding(program, point)[0], {buffer.name: buffer for buffer in program.buffers}
        for number, move in loads(program).items():
            buffer, crossed = buffers[move.buffers[0]], program.counts(move.hoisted, point)
            tile = [_text(scalar(dim.width(point))) for dim in buffer.dims]
            packed, pad = program.counts(buffer.packed, point), pads.get(buffer.name)
            around = [tile_loop(program, pair) for pair in self.paths[number] if pair not in crossed]
            yield {
                "tensor": buffer.tensor,
                "buffer": buffer.name,
                "shape": [*map(_text, packed.values()), *tile],
                "tile": tile,
                "pad": str(pad) if pad and math.isinf(pad) else pad,  # JSON has no infinity
                "hoist": len(crossed),
                "loops": [tile_loop(program, pair) for pair in packed],
                "inside": next(iter([*around, *(loop.name for loop in program.band.outer[::-1])]), None),
                "slot": list(map(self._slot, packed)),
                **({"refused": self.refused[number]} if number in self.refused else {}),
            }

    def _slot(self, pair: TileLoop) -> str:
        """The number of the tile that holds an iteration, within the tile of the level above."""
        k, level = pair
        name, start = self.program.band.loops[k].name, self.program.band.loops[k].start
        shift = str(_text(-start))
        text = name if shift == "0" else f"({name} + {shift})".replace("+ -", "- ").replace(" 1*", " ")
        above = [self.point[k][n] for n in range(level) if self.program.tiles(k, n).value(self.point) > 1]
        return " % ".join(map(str, [text, *above])) + f" // {self.point[k][level]}"
