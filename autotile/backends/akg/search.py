"""One list of tiles for some of AKG's bands: the planner proposes, and AKG's back end has a veto.

AKG numbers its bands in ways that cannot be foreseen, gives band 0's groups to any band that has none, and gives one
string to every piece of a stitched kernel. So the string has band 0 alone, and its tiles must suit all.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from msgspec import structs

from autotile.backends.akg.dim import groups_text
from autotile.backends.akg.pinning import Carried
from autotile.backends.akg.pricing import Pricer, tiles_of
from autotile.backends.akg.request import Request, Tiling
from autotile.backends.akg.schedule import Nest
from autotile.backends.akg.storage import cores_used, row_ends, tile_bytes

Tiles = tuple[int, ...]

_LEADERS = 3  # bands that each get to propose tiles for all
_TIED_CHOICES = 16
_HOPELESS = 4  # times the capacity: `tile_bytes` does not overestimate by this much
_TOO_LONG = "AKG is unlikely to build this: it keeps a reduced loop whole for the ops after it, and that does not fit"


class Search:
    def __init__(self, nests: Sequence[Nest], request: Request, cores: int | None = None) -> None:
        self.nests, self.request = nests, request
        self.cores = min(filter(None, (cores, request.pins.cores, request.target.vector.cores)))
        self.block = request.memory.align
        self.pricers = [Pricer(nest, request) for nest in nests]
        columns = [[loop for loop in column if loop] for column in itertools.zip_longest(*(n.loops for n in nests))]
        self.extents = [max(loop.extent for loop in column) for column in columns]
        self.shifted = {place for place, column in enumerate(columns) if any(loop.shifted for loop in column)}
        # Loops that isl may put in either order share one tile size, so that the string means the same either way.
        self.ties: list[list[int]] = []
        for place, column in enumerate(columns):
            if not any(loop.tied for loop in column):
                self.ties.append([])
            self.ties[-1].append(place)
        self.units = [1] * len(columns)  # a partial tile of a row should be a multiple of this
        for place, unit in (end for nest in nests for end in row_ends(nest, self.block).items()):
            self.units[place] = max(self.units[place], unit)

    def best(self, pins: Carried, count: int = 1, shifts: bool = True) -> list[Tiling]:
        if pins.multiples:
            free = self.best(Carried(pins.tiles, {}, pins.divide))[0].attributes["dim"].split()[2::4]
            rounded = {place: max(int(free[place]) // unit, 1) * unit for place, unit in pins.multiples.items()}
            return self.best(Carried(rounded | pins.tiles, {}, pins.divide), count)
        shifted = {place: self.extents[place] for place in self.shifted if shifts}
        fixed, divide = shifted | pins.tiles, pins.divide
        for tie in self.ties:
            if given := [fixed[place] for place in tie if place in fixed]:
                fixed = dict.fromkeys(tie, max(given)) | fixed
        proposed = [tiles for choice in self._tied_choices(fixed) for tiles in self._proposals(choice, divide, count)]
        repaired = (fit for tiles in proposed or [self._completed(fixed)] for fit in self._fitted(tiles, fixed, divide))
        if found := list(dict.fromkeys(repaired)):
            return self.request.ranked(map(self._tiling, found))[:count]
        least = self._completed({place: self._sizes(tie, divide)[0] for tie in self.ties for place in tie} | fixed)
        if shifted and self._need(least) > _HOPELESS * self.request.capacity:
            # isl sometimes makes two bands in place of the shift. Only then can AKG build this at all.
            return [structs.replace(tiling, warnings=(_TOO_LONG,)) for tiling in self.best(pins, count, shifts=False)]
        name = self.request.target.vector.memory
        need = f"{self._need(least):,} B of {name}, which has {self.request.capacity:,} B"
        warning = f"AKG may run out of memory: these tiles, the least that it can take, need up to {need}"
        return [self._tiling(least, warning)]

    def untiled(self) -> Tiling | None:
        whole = self._completed({})
        return self._tiling(whole) if self._need(whole) <= self.request.capacity else None

    def _tiling(self, tiles: Tiles, *warnings: str) -> Tiling:
        plans = [pricer.price(tiles, self._cores(pricer.nest, tiles)) for pricer in self.pricers]
        tiles = tuple(min(tiles[place], max(self.extents[p] for p in tie)) for tie in self.ties for place in tie)
        pairs = (zip(nest.loops, tiles, strict=False) for nest in self.nests)
        bands = [[(loop.extent, min(loop.extent, tile)) for loop, tile in band] for band in pairs]
        return Tiling({"dim": groups_text([[(tile, tile) for tile in tiles]])}, bands, plans, warnings)

    def _completed(self, tiles: Mapping[int, int]) -> Tiles:
        """Return a tile for every loop. One that has none stays whole."""
        return tuple(tiles.get(place, max(self.extents[p] for p in tie)) for tie in self.ties for place in tie)

    def _need(self, tiles: Tiles) -> int:
        return max((tile_bytes(nest, tiles, self.block) for nest in self.nests), default=0)

    def _need_with(self, tiles: dict[int, int], tie: Sequence[int], size: int) -> int:
        return self._need(self._completed(tiles | dict.fromkeys(tie, size)))

    def _cores(self, nest: Nest, tiles: Tiles) -> int:
        return cores_used(nest, tiles, self.cores, self.block)

    def _tied_choices(self, fixed: dict[int, int]) -> Iterator[dict[int, int]]:
        ties = [tie for tie in self.ties if len(tie) > 1 and tie[0] not in fixed]
        options = []
        for tie in ties:
            longest = max(self.extents[place] for place in tie)
            sizes = (size for k in range(longest.bit_length(), -1, -1) if (size := min(1 << k, longest)))
            least = dict.fromkeys(range(len(self.extents)), 1) | fixed
            fit = [n for n in sizes if self._need_with(least, tie, n) <= self.request.capacity]
            options.append(list(dict.fromkeys(fit))[:4] or [1])
        for sizes_of_ties in itertools.islice(itertools.product(*options), _TIED_CHOICES):
            yield fixed | {place: size for tie, size in zip(ties, sizes_of_ties, strict=True) for place in tie}

    def _proposals(self, fixed: dict[int, int], divide: Collection[int], count: int) -> Iterator[Tiles]:
        leaders = sorted((p for p in self.pricers if p.places), key=lambda p: -len(p.nest.graph.ops))[:_LEADERS]
        for pricer in leaders:
            solved = partial(self._solved, pricer, count)
            found = solved(fixed, self.cores, divide)
            yield from found or [self._completed(fixed)]
            spread = any(loop.parallel for loop in pricer.nest.loops) and self.cores > 1
            if found and spread and self._cores(pricer.nest, found[0]) == 1:
                # A short write would keep AKG to one core. Do without partial tiles, or lengthen them, or accept it.
                yield from solved(fixed, self.cores, pricer.places)
                yield from solved(fixed, 1, divide)
                for place in row_ends(pricer.nest, self.block).keys() - {*fixed, *divide}:
                    sizes = self._sizes([place], ())
                    start = bisect.bisect_left(sizes, found[0][place])
                    long_enough = (n for n in sizes[start:] if not 0 < self.extents[place] % n < self.units[place])
                    if size := next((n for n in long_enough if n >= self.units[place]), None):
                        yield from solved(fixed | {place: size}, self.cores, divide)

    def _solved(
        self, pricer: Pricer, count: int, fixed: dict[int, int], cores: int, divide: Collection[int]
    ) -> list[Tiles]:
        return [self._completed(tiles_of(plan) | fixed) for plan in pricer.plans(fixed, cores, divide, count)]

    def _sizes(self, tie: Sequence[int], divide: Collection[int]) -> Sequence[int]:
        """The tiles that loops may take together, in rising order. The last may exceed their extents."""
        longest, unit = max(self.extents[place] for place in tie), max(self.units[place] for place in tie)
        if exact := [self.extents[place] for place in tie if place in divide]:
            common = math.gcd(*exact)
            low = [n for n in range(1, math.isqrt(common) + 1) if common % n == 0]
            return sorted({*low, *(common // n for n in low)})
        return range(unit, longest + unit, unit)

    def _fitted(self, tiles: Tiles, fixed: Mapping[int, int], divide: Collection[int]) -> Iterator[Tiles]:
        """Yield the tiles if AKG can allocate them, or else smaller ones, shrinking each loop first in turn."""
        if self._need(tiles) <= self.request.capacity:
            yield tiles
            return
        free = [tie for tie in self.ties if tie[0] not in fixed]
        for first in range(len(free)):
            shrunk = dict(enumerate(tiles))
            for tie in free[first:] + free[:first]:
                sizes = self._sizes(tie, divide)
                fitting = bisect.bisect_right(sizes, self.request.capacity, key=partial(self._need_with, shrunk, tie))
                shrunk |= dict.fromkeys(tie, min(shrunk[tie[0]], sizes[max(fitting - 1, 0)]))
                if fitting:
                    for size in (shrunk[tie[0]], *self._even(tie, shrunk[tie[0]], sizes)):
                        yield self._completed(shrunk | dict.fromkeys(tie, size))
                    break

    def _even(self, tie: Sequence[int], most: int, sizes: Sequence[int]) -> Iterator[int]:
        """Smaller tiles that share the loop out more evenly, among tiles or among cores."""
        extent, unit = self.extents[tie[0]], self.units[tie[0]]
        for among in (1, self.cores):
            trips = -(-extent // (most * among)) * among
            start = bisect.bisect_left(sizes, -(-extent // trips))
            near = sizes[start : bisect.bisect_right(sizes, most)]
            yield from itertools.islice((n for n in near if not 0 < extent % n < unit), 1)
