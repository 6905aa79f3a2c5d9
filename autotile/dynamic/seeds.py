"""A seed is a recipe for tiles, taken from the optimum at one size. These formulas follow it at any other size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, reduce
from typing import Any

from autotile.dynamic.band import Need, SymbolicBand
from autotile.ir.formula import (
    Formula,
    Number,
    ceil_div,
    equal,
    evaluate,
    high,
    larger,
    nodes,
    round_up,
    smaller,
    where,
)
from autotile.model.sides import off_granules
from autotile.program.program import Move
from autotile.search.pool import Solution

# A field of a seed is a kind and what it belongs to:
#   cap, loop, level   no tile is larger
#   trips, loop        there are at least so many tiles
#   multiple, loop     the tile is a multiple of this, to suit the transfer grid
#   parts, loop        in how many parts it is dealt
#   copies, variable
#   fill               1 + the loop whose tiles or parts are multiplied until the last wave is full, or 0
Field = tuple[Any, ...]
Seed = tuple[int, ...]
UNCAPPED = 1 << 30
_WHOLE = 1 << 12  # the share of a need that there is room for, in fixed point


def loop_of(field: Field) -> int | None:
    return None if field[0] in ("fill", "copies") else int(field[1])


class Recipe:
    def __init__(self, band: SymbolicBand) -> None:
        self.band, self.program = band, band.program
        self.dealt = [k for k, _ in self.program.jobs]
        self.free = [k for k, pins in enumerate(band.pinned) if pins[0] is None]
        pinned, shared = band.launch.space.pins, self.program.shared
        self.pinned_parts = {k: pinned.parts(band.form.index, band.loops[k].name) for k in shared}
        # The loops whose tiles or parts may be multiplied to fill the last wave.
        self.fillers = [k for k in self.dealt if (not self.pinned_parts[k] if k in shared else k in self.free)]
        moves = (step for step in self.program.steps if isinstance(step, Move) and step.path.ragged_row > 1)
        rounded = {k for move in moves for k in move.dims[-1].span.loops}
        rounded |= {k for k, loop in enumerate(band.loops) if loop.ragged}  # even tiles suit only one of its lengths

        most: dict[Field, int] = {("fill",): len(band.loops)} if self.fillers else {}
        for k, pins in enumerate(band.pinned):
            most |= {("cap", k, level): UNCAPPED for level, pin in enumerate(pins) if pin is None}
            most |= {("trips", k): 1 << 16} if k in self.free and k in self.dealt else {}
            most |= {("multiple", k): 1 << 10} if k in self.free and k in rounded else {}
            most |= {("parts", k): self.program.cores} if self.pinned_parts.get(k, 1) is None else {}
        most |= {("copies", variable): count for variable, count in band.model.copies.most.items()}
        variable = band.launch.ranges.formulas.variable
        self.fields = {field: variable(field[0], int(field[0] != "fill"), limit) for field, limit in most.items()}

    @property
    def tries(self) -> int:
        """The unit of a launch's seeds and moves. It grows with the unknown tiles, as a greedy search's time does."""
        return 2 * min(max(sum(field[0] == "cap" for field in self.fields), 2), 6)

    def _get(self, *field: Any) -> Any:
        return self.fields.get(field, 1)

    def _outer(self, k: int, count: Any) -> tuple[Any, Any]:
        """Return a loop's outer tile and its factor of the jobs. `count` is its parts, or else its fewest trips."""
        band, extent = self.band, self.program.trips((k, 0), sampled=True).extent
        tile: Any = band.point[k][0]
        if k in self.free:
            cap, shared = self._get("cap", k, 0), k in self.program.shared
            trips = larger(ceil_div(extent, cap), self._get("trips", k) if shared else count)
            even = smaller(ceil_div(extent, round_up(trips, count) if shared else trips), cap)
            tile = round_up(round_up(even, self._get("multiple", k)), self.program.granules[k])
            if self.pinned_parts.get(k):  # even tiles may be too few: 5 rows in 4 parts need tiles of 1
                most = larger(extent // count // self.program.granules[k], 1) * self.program.granules[k]
                tile = where(ceil_div(extent, tile) < count, smaller(most, tile), tile)
            tile = smaller(larger(tile, max(pin or 1 for pin in band.pinned[k])), band.whole(k))
        trips = ceil_div(extent, tile)
        return tile, smaller(trips, count) if k in self.program.shared else trips

    @cached_property
    def proposal(self) -> dict[Formula, Number]:
        """A value for each of the band's variables."""
        band, count = self.band, len(self.band.loops)
        asked = [self._get("trips", k) for k in range(count)]
        for k, pinned in self.pinned_parts.items():
            asked[k] = pinned or self._get("parts", k)
        counts = {k: self._outer(k, asked[k])[1] for k in self.dealt}
        fills = {k: equal(self._get("fill"), k + 1) for k in self.fillers}
        others = math.prod(where(fills.get(k, 0), 1, jobs) for k, jobs in counts.items())
        filled = larger(round_up(math.prod(counts.values()), band.cores) // others, 1)

        values: dict[Any, Any] = {}
        for k in range(count):
            most = self.program.cores if k in self.program.shared else high(band.loops[k].extent)
            tile, share = self._outer(k, where(fills.get(k, 0), smaller(filled, most), asked[k]))
            values |= {band.point[count + k][0]: share} if k in self.program.shared else {}
            for level, (unknown, pin) in enumerate(zip(band.point[k], band.pinned[k], strict=True)):
                if level and pin is None:
                    cap = self._get("cap", k, level)
                    even = ceil_div(tile, ceil_div(tile, cap))
                    inner = where(cap >= UNCAPPED, tile, round_up(smaller(even, cap), self.program.granules[k]))
                    tile = smaller(larger(inner, max(pinned or 1 for pinned in band.pinned[k][level:])), tile)
                elif level:
                    (tile,) = evaluate([unknown], values)
                values |= {unknown: tile} if pin is None else {}
        for side in off_granules(self.program):  # a loop that is a side by itself is cut between granules
            tiles = {k: (*evaluate(band.point[k], values),) for k in side.variables}
            for k in (k for k in side.variables if band.pinned[k][side.level] is None):
                tile = tiles[k][side.level]
                lowered = where(side.value(tiles), larger(tile // side.granule * side.granule, 1), tile)
                values[band.point[k][side.level]] = lowered
        values |= {band.point[v][0]: self._get("copies", v) for v in band.model.copies.most}
        return {variable: values[variable] for variable in band.variables}

    @cached_property
    def squeeze(self) -> tuple[Any, dict[Formula, Number]]:
        """For tiles that do not fit: whether any can shrink, and new values of the fields that make it do so."""
        band, cube = self.band, bool(self.program.matrix)
        resident = (buffer.name for buffer in self.program.buffers if buffer.packed and buffer.flexible and cube)
        fields: dict[Formula, Number] = {}
        done = self._drop_copies({band.model.copies.variable[name] for name in resident}, 0, fields)
        for k, level, needs, when in self._shrinkable():
            tile, granule = band.point[k][level], self.program.granules[k]
            share = reduce(smaller, (need.room * _WHOLE // larger(need.amount, 1) for need in needs), _WHOLE)
            now = when * (1 - done) * (share < _WHOLE) * (tile > granule)
            done = smaller(done + now, 1)
            if not cube:  # some buffers do not shrink at all, so a near miss shrinks twice over
                share = where(share > _WHOLE // 2, share * share // _WHOLE, share)
            cap = tile * larger(share, 1) // _WHOLE
            # An inner tile that is as large as the outer one must stay so.
            both = level == 1 and cube and band.loops[k].kind != "reduced" and k in self.free
            outer = equal(tile, band.point[k][0]) if both else int(not level)
            multiple = where(cap < self._get("multiple", k), self._get("multiple", k) // 2, self._get("multiple", k))
            step = larger(where(outer, multiple, 1), granule)
            cap = smaller(larger(cap // step, 1) * step, UNCAPPED)
            changes = [(("cap", k, level), 1 - outer, cap), (("cap", k, 0), outer, cap), (("multiple", k), outer, step)]
            for field, chosen, value in changes:
                if (old := self.fields.get(field)) is not None:
                    fields[old] = where(now * chosen, smaller(value, old.high), fields.get(old, old))
        done = self._drop_copies(band.model.copies.most, done, fields)
        return done * band.serves, {field: value for field, value in fields.items() if value is not field}

    def _drop_copies(self, variables: Iterable[int], done: Any, fields: dict[Formula, Number]) -> Any:
        """Drop to one copy in each memory that overflows, unless `done`. Return whether anything has now changed."""
        band, stuck = self.band, 1 - done
        full = {need.name: need.amount > need.room for need in band.needs[: len(band.placement[1])]}
        for variable in sorted(variables):
            copies = self.fields["copies", variable]
            now = stuck * full[band.model.copies.memory[variable]] * (copies > 1)
            fields[copies], done = where(now, 1, fields.get(copies, copies)), smaller(done + now, 1)
        return done

    def _shrinkable(self) -> Iterator[tuple[int, int, list[Need], Any]]:
        """Yield tiles in the order to shrink them: loop, level, the needs that use the tile, and a condition."""
        band, order, levels = self.band, self.program.band.order, range(len(self.program.levels))
        uses = {need: set(nodes([need.amount])) for need in band.needs if need.room != 0}
        free = [(k, level) for level in levels for k in order if band.pinned[k][level] is None]
        steps: list[tuple[tuple[int, int], Iterable[Need], Any]] = []
        if self.program.matrix:  # the accumulator first, by the loop that fills the cores; then the operands' depth
            free.sort(key=lambda pair: -pair[1])
            deep = [pair for pair in free if band.loops[pair[0]].kind == "reduced"]
            flat = [need for need in uses if not any(band.point[k][level] in uses[need] for k, level in deep)]
            steps += [(pair, flat, equal(self._get("fill"), pair[0] + 1)) for pair in free if pair[0] in self.fillers]
            for buffer in (buffer for buffer in self.program.buffers if buffer.packed):  # depth cannot shrink these
                sides = {(k, dim.level) for dim in buffer.dims for k in dim.span.loops}.difference(deep)
                steps += [(p, [need for need in uses if need.name == buffer.memory], 1) for p in free if p in sides]
            steps += [(pair, flat, 1) for pair in free] + [(pair, uses, 1) for pair in deep]
        for (k, level), needs, when in [*steps, *((pair, uses, 1) for pair in free)]:
            if affected := [need for need in needs if band.point[k][level] in uses[need]]:
                yield k, level, affected, when

    def seed(self, values: Mapping[Field, int]) -> Seed:
        """Return the seed with these fields. One that is left out gets the value that constrains nothing."""
        defaults = {"cap": UNCAPPED, "fill": 0}
        return tuple(min(values.get(f, defaults.get(f[0], 1)), limit.high) for f, limit in self.fields.items())

    def seeds(self, solution: Solution) -> list[Seed]:
        """Return seeds that generalise one optimum: by tile sizes or tile counts, with or without a filler loop."""
        model, point, shared = solution.model, solution.point, self.program.shared
        places = {loop.name: k for k, loop in enumerate(model.loops)}
        copies = dict(zip((buffer.name for buffer in model.program.buffers), model.copies.at(point), strict=True))
        common: dict[Field, int] = {("copies", v): copies.get(b, 1) for b, v in self.band.model.copies.variable.items()}
        tile, trips, count = {}, {}, {}
        for k, loop in enumerate(self.band.loops):
            place = places[loop.name]
            tile[k] = point[place][0]
            trips[k] = ceil_div(model.program.trips((place, 0), sampled=True).extent, tile[k])
            count[k] = trips[k] if loop.kind == "parallel" else 1
            count[k] = common["parts", k] = point[len(places) + place][0] if place in model.program.shared else count[k]
            common["multiple", k] = math.gcd(tile[k], 256) if trips[k] > 1 else 1
            for level, (above, inner) in enumerate(itertools.pairwise(point[place]), 1):
                common["cap", k, level] = inner if inner < above or loop.kind == "reduced" else UNCAPPED
        one_wave = model.jobs(point) <= model.cores

        def read(counted: set[int], grown: set[int], fill: int | None) -> Seed:
            values = common | {("cap", k, 0): tile[k] for k in tile if k not in counted | grown}
            values |= {("trips", k): trips[k] for k in counted if k != fill}
            if fill is not None:
                values |= {("fill",): fill + 1} | ({("parts", fill): 1} if one_wave else {})
            return self.seed(values)

        whole = {k for k in tile if trips[k] == 1}
        few = {k for k in self.dealt if trips[k] <= model.cores and (k not in shared or trips[k] == count[k])}
        first, second, *_ = [*sorted(self.fillers, key=lambda k: -count[k]), None, None]
        return [
            read(set(), set(), first),
            read(few, whole, None),
            read(few, whole, first),
            read(set(), whole, second),
            read(few - {second}, whole | {k for k in self.dealt if k == first and not self.program.matrix}, first),
        ]

    def last_resorts(self) -> Iterator[tuple[Seed, Seed]]:
        """Yield pairs of fallback seeds with one copy of each buffer: the largest tiles, to squeeze, and the least."""
        loops, most = self.band.loops, self.seed({("fill",): self.fillers[0] + 1} if self.fillers else {})
        for equal_levels, reductions_whole in itertools.product((False, True), repeat=2):
            values = {
                field: 1
                for field in self.fields
                if field[0] == "cap"
                and not (loops[field[1]].kind == "reduced" and not field[2] and reductions_whole)
                and not (loops[field[1]].kind != "reduced" and field[2] and equal_levels)
            }
            yield most, self.seed(values)

    def least_room(self, seed: Seed) -> int | None:
        """The bytes of the vector memory with which a seed fits at every size, if the formulas' bounds prove any."""
        launch = self.band.launch
        point = evaluate(list(self.proposal.values()), dict(zip(self.fields.values(), seed, strict=True)))
        given = dict(zip(self.proposal, point, strict=True)) | {launch.ub_bytes: launch.ub_bytes.high}
        top = self.band.placement[1].get(launch.target.vector.memory, 1)
        fits, top = evaluate([self.band.fits, top], given)
        return high(top) if isinstance(fits, int) and fits else None
