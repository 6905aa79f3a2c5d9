"""For each load, the padded tile and the packed buffer that the pins alone give it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import structs

from autotile.errors import Infeasible, InputError, unknown
from autotile.frontends.open_nest import OpenBuilder
from autotile.frontends.source import load_kernel
from autotile.ir.pins import EVERY_BUFFER
from autotile.ir.space import Space
from autotile.lower.padding import padding
from autotile.polyhedral.footprint import Footprints
from autotile.polyhedral.fusion import Fusion
from autotile.program.band_builder import BandBuilder
from autotile.program.hoisting import loads, unhoistable, way_out
from autotile.program.program import Point, TileLoop
from autotile.program.units import Units
from autotile.report.explain import tile_loop
from autotile.report.symbolic import Formulas, Symbols
from autotile.search.matching import check_all_met
from autotile.search.pinning import pinned_mapping, pinned_tiles
from autotile.search.stagings import analyse
from autotile.targets.schema import Target

PLAIN_TARGET = "scratchpad"


def packed_loads(
    source: object, target: Target, sizes: Mapping[str, int], open_sizes: Sequence[str], space: Space
) -> list[dict[str, Any]]:
    pins = space.pins
    if given := [name for name in open_sizes if name in sizes]:
        raise InputError(f"{given[0]} is given a value, so it cannot be unknown")
    if pins.band_keys:
        raise InputError(f"packing takes the pin {pins.band_keys[0]} only for every band")
    builder = OpenBuilder(open_sizes, counting=True)
    kernel = load_kernel(source, sizes, builder)
    if strange := [name for name in open_sizes if name not in builder.symbols]:
        raise unknown("size", strange[0], [*builder.symbols, *kernel.sizes] if builder.read_again else ())
    symbols = Symbols(builder, kernel, max((size for pin in pins.fix for size in pin.sizes), default=1))
    analysis = analyse(symbols.kernel, target)
    footprints, bands = Footprints(analysis.isl), []
    try:
        fusion = Fusion(analysis, Units(analysis, target), pins.order, ())
        for index, band in enumerate(fusion.bands(range(len(analysis.statements)))):
            bands.append(_Packing(symbols, BandBuilder(analysis, footprints, target, band), space, index))
        check_all_met(space, [packing.program for packing in bands], analysis.kernel, target)
    except (Infeasible, InputError) as error:
        raise type(error)(symbols.reworded(str(error))) from None
    return [{"band": index, **entry} for index, band in enumerate(bands) for entry in band.entries()]


class _Packing:
    def __init__(self, symbols: Symbols, builder: BandBuilder, space: Space, index: int) -> None:
        pins, program = space.pins, builder.program(pinned_mapping(builder, space, index))
        ranges = [symbols.loop(program, k) for k in range(len(program.band.loops))]
        self.symbols, self.starts = symbols, [start for start, _ in ranges]
        # A tile that is not pinned is as large as the one above it, and no loop is dealt in parts.
        tiles = [
            tuple(itertools.accumulate(pinned, lambda above, tile: tile or above, initial=program.whole_tile(k)))[1:]
            for k, pinned in enumerate(pinned_tiles(program, index, space))
        ]
        self.point: Point = (*tiles, *[(1,)] * len(tiles))
        self.formulas = Formulas(symbols, program, self.point, [extent for _, extent in ranges])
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
            sizes = [self.symbols.size(buffer.tensor, n, span.size) for n, span in enumerate(buffer.box)]
            declared = dict(zip(buffer.box, sizes, strict=True))
            tile = [self.formulas.width(dim, declared.get(dim.span)) for dim in buffer.dims]
            packed, pad = program.counts(buffer.packed, point), pads.get(buffer.name)
            around = [tile_loop(program, pair) for pair in self.paths[number] if pair not in crossed]
            yield {
                "tensor": buffer.tensor,
                "buffer": buffer.name,
                "shape": [*map(self.formulas.trips, packed), *tile],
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
        name, start = self.program.band.loops[k].name, self.starts[k]
        shift = (start * -1).text(self.symbols.names)
        text = name if shift == "0" else f"({name} - {shift[1:]})" if shift[0] == "-" else f"({name} + {shift})"
        above = [self.point[k][n] for n in range(level) if self.program.tiles(k, n).value(self.point) > 1]
        return " % ".join(map(str, [text, *above])) + f" // {self.point[k][level]}"
