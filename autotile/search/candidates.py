"""The candidate values of each variable.

At a fixed trip count, cost and memory rise with the tile, so only the smallest aligned tile for each trip
count can be best: about 2 sqrt(N) of them. The one exception is a tile whose rows suit the transfer grid.
Likewise, only the fewest parts for each length of part can be.
"""

from __future__ import annotations

import bisect
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import chain
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from autotile.ir.affine import Affine
from autotile.ir.formula import ceil_div, round_up
from autotile.ir.graphs import Partition
from autotile.model.algebra import Monomial, Term, Terms, Values, mask_of, terms_of
from autotile.model.model import SAME, Model, Pinned
from autotile.polyhedral.band import Lengths
from autotile.polyhedral.footprint import Span
from autotile.program.program import Move, Point, Program, Shape
from autotile.search.branching import Cut, Ints, arranged
from autotile.search.matrices import Floats

Products = Sequence[Monomial]

MAX_CANDIDATES = 1 << 16  # of one group; beyond it each loop's are thinned evenly
_MAX_LISTED = 1 << 12  # a group of several loops that has more is a grid, until the hopeless ones are dropped
_MAX_HALOS = 64


class Group:
    """Variables that are chosen together, since some term depends on them all."""

    def __init__(self, columns: dict[int, Ints], cuts: Sequence[Cut] = ()) -> None:
        """In the form that terms take: `columns[variable][level]` has a value for each candidate."""
        self.columns, self.cuts = columns, cuts
        self._count = len(next(iter(columns.values()))[0])
        self._terms: dict[Term, Floats] = {}
        self._products: dict[Terms, _Products] = {}

    def __len__(self) -> int:
        return self._count

    def values(self, term: Term) -> Floats:
        """For each candidate."""
        if (found := self._terms.get(term)) is None:
            found = self._terms[term] = np.empty(self._count)
            found[:] = term.value(self.columns)
        return found

    def table(self, terms: Terms, products: Products) -> Floats:
        """By product and candidate. A small group keeps its products for the next structure."""
        if self._count > _MAX_LISTED:
            return _table(
                {n: self.values(term) for n, term in terms.among(products).items()},
                list(map(terms_of, products)),
                (self._count,),
            )
        if terms not in self._products:
            self._products = {terms: _Products(terms, self)}
        return np.array(list(map(self._products[terms].__getitem__, products)))

    def least(self, terms: Terms, products: Products) -> Floats:
        """Of each product, as a column."""
        least: Floats = self.table(terms, products).min(axis=1, keepdims=True)
        return least

    def keeping(self, kept: Any) -> Group:
        return Group({variable: column[:, kept] for variable, column in self.columns.items()})


class _Products(Values):
    """For each candidate of a group."""

    def __init__(self, terms: Terms, group: Group) -> None:
        super().__init__(terms, weakref.proxy(group))
        self[0] = np.ones(len(group))

    def of(self, term: Term) -> Any:
        return self.point.values(term)


class Grid:
    """A group that has every combination of its loops' candidates, and does not list them.

    Each loop has an axis, so a term is evaluated only along those of its own loops.
    """

    def __init__(self, axes: Sequence[Group]) -> None:
        self.axes, self.shape = axes, tuple(map(len, axes))
        self.columns = {
            variable: column.reshape(len(column), *(n if k == place else 1 for k, n in enumerate(self.shape)))
            for place, axis in enumerate(axes)
            for variable, column in axis.columns.items()
        }

    def __len__(self) -> int:
        return math.prod(self.shape)

    def _factors(self, terms: Terms, products: Products) -> tuple[dict[Monomial, Floats], list[list[Monomial]]]:
        """Return the values of some factors, and those of each product. A factor has all its terms of the same loops.

        So a tile meets its trip count in one factor, whose least is far above the product of theirs.
        """
        values, masks = {}, defaultdict[tuple[int, ...], int](int)
        for number, term in terms.among(products).items():
            found = values[number] = np.array(term.value(self.columns), float, ndmin=len(self.shape))
            masks[found.shape] |= mask_of(number)
        parts = [[part for mask in masks.values() if (part := monomial & mask)] for monomial in products]
        return {part: reduce(mul, map(values.__getitem__, terms_of(part))) for part in set(chain(*parts))}, parts

    def least(self, terms: Terms, products: Products) -> Floats:
        """A lower bound on each product, as a column."""
        values, parts = self._factors(terms, products)
        return _table({part: found.min() for part, found in values.items()}, parts, (1,))

    def hopeful(self, terms: Terms, products: Products, test: Callable[[Floats], Any]) -> list[Ints]:
        """Return each loop's candidate in the combinations that pass the test of a table of lower bounds.

        The loops are chosen one by one, with the later ones at their least, so most combinations are never made.
        """
        values, parts = self._factors(terms, products)
        chosen: list[Ints] = []
        for place, count in enumerate(self.shape):
            least = {n: found.min(axis=tuple(range(place + 1, len(self.shape)))) for n, found in values.items()}
            rows, step, kept = len(chosen[0]) if chosen else 1, _MAX_LISTED // count + 1, []
            for start in range(0, rows, step):
                at = (*(picks[start : start + step, None] for picks in chosen), np.arange(count)[None])
                factors = {
                    n: v[tuple(i if size > 1 else 0 for i, size in zip(at, v.shape, strict=True))]
                    for n, v in least.items()
                }
                table = _table(factors, parts, (min(step, rows - start), count)).reshape(len(products), -1)
                kept.append(start * count + np.flatnonzero(test(table)))
            earlier, picks = np.divmod(np.concatenate(kept or [np.zeros(0, np.int64)]), count)
            chosen = [*(each[earlier] for each in chosen), picks]
        return chosen

    def listed(self, chosen: Sequence[Ints], model: Model) -> Group:
        """Those combinations, ready to be searched."""
        choices = zip(self.axes, chosen, strict=True)
        columns = {v: column[:, choice] for axis, choice in choices for v, column in axis.columns.items()}
        return _arranged(Group(columns), model)


def _table(values: Mapping[int, Any], products: Sequence[Sequence[int]], shape: tuple[int, ...]) -> Floats:
    """The smallest factors are multiplied first, since they broadcast."""
    table = np.empty((len(products), *shape))
    for row, factors in zip(table, products, strict=True):
        row[...] = math.prod(sorted(map(values.__getitem__, factors), key=np.size), start=1.0)
    return table


def point_of(groups: Sequence[Group], choice: Sequence[int]) -> Point:
    chosen = {
        variable: tuple(column[:, candidate].tolist())
        for group, candidate in zip(groups, choice, strict=True)
        for variable, column in group.columns.items()
    }
    return tuple(chosen.get(variable, (1,)) for variable in range(max(chosen, default=-1) + 1))


def cases(model: Model) -> list[Pinned]:
    """The pins of each side of the GEMM rule: every parallel loop has equal tiles, or every reduction is whole."""
    program, pinned = model.program, model.structure.tiles
    if not program.matrix or program.stages:
        return [pinned]
    equal, unsplit = list(pinned), list(pinned)
    for loop, (outer, inner, *rest) in enumerate(pinned):
        if model.loops[loop].kind == "reduced":
            unsplit[loop] = (outer or program.whole_tile(loop), inner, *rest)
        else:
            equal[loop] = (outer or inner or None, inner or SAME, *rest)
    reduced = [k for k, loop in enumerate(model.loops) if loop.kind == "reduced"]
    if any(k in program.shared or (pinned[k][0] or math.inf) < model.loops[k].extent for k in reduced):
        return [equal]
    # An operand that skips L1 is fetched for each inner tile, so a larger outer one gains no more than a hoist.
    sides = [k for k in program.matrix[:2] if program.whole_tile(k) > program.granules[k]]
    if program.layout.bypass and not any(pinned[k][0] for k in sides):
        return [equal]
    return [unsplit] if all(pinned[k][0] for k in reduced) else [equal, unsplit]


def least_tiles(program: Program, pinned: Pinned) -> Point:
    """Each free tile at its smallest."""
    tiling = []
    for loop, pins in enumerate(pinned):
        tiles: list[int] = []
        for level, pin in enumerate(pins):
            smallest = next(filter(None, pins[level:]), min(program.granules[loop], program.whole_tile(loop)))
            tiles.append(tiles[-1] if pin == SAME else smallest)
        tiling.append(tuple(tiles))
    return tuple(tiling)


def completed(model: Model, tiling: Point, thrifty: bool) -> Point:
    """With parts and copies. To be `thrifty` with memory is to take many parts and single copies."""
    parts = []
    for k, loop in enumerate(model.loops):
        allowed, tiles = model.structure.parts.get(k, range(1, 2)), ceil_div(loop.extent, tiling[k][0])
        many = thrifty and k not in model.structure.gathered
        parts.append((max(min(allowed[-1], tiles - 1), allowed[0]) if many else allowed[0],))
    return (*tiling, *parts, *((1 if thrifty else most,) for most in model.copies.most.values()))


def least_points(model: Model) -> list[Point]:
    """If anything fits, then as a rule one of these does."""
    tilings = [least_tiles(model.program, pinned) for pinned in cases(model)]
    if written := model.structure.written:
        tilings = [written.least(model.program, tiling) for tiling in tilings]
    return [completed(model, tiling, True) for tiling in tilings]


def never_fits(model: Model) -> bool:
    """Whether its least tiles overflow, and larger ones only take more. That is quick to see, unlike its cost."""
    buffers = model.program.buffers
    rising = all(not b.packed and all(grows(dim.span) for dim in b.dims) for b in buffers)
    tilings = (least_tiles(model.program, pinned) for pinned in cases(model))
    return rising and all(model.overflows(completed(model, tiling, True)) for tiling in tilings)


class Candidates:
    """The structures of a band differ in little, so they share their candidates, and the values of terms on them."""

    def __init__(self) -> None:
        self._groups: dict[object, Group | Grid] = {}
        self._widths: dict[tuple[Shape, Point], list[int]] = {}

    def groups(self, model: Model, pinned: Pinned, terms: Mapping[int, Term]) -> list[Group | Grid]:
        """Variables that one of these terms links are in one group."""
        program, structure, count = model.program, model.structure, len(model.loops)
        least = least_tiles(program, pinned)
        most = self._most(model, pinned, least)
        # Off the cube a tile may have any size, and few divisors are aligned.
        granules = [1 if k in structure.divided and not program.matrix else g for k, g in enumerate(program.granules)]
        linked = Partition[int]()
        for variables in {term.variables for term in terms.values() if len(term.variables) > 1}:
            for variable in variables:
                linked.join(variables[0] % count, variable % count)
        moves = (step for step in program.steps if isinstance(step, Move))
        ragged = [move for move in moves if (move.path.minds_grid or move.path.block > 1) and move.bursts != "blocks"]
        groups = []
        for loops in linked.groups(range(count)):
            ranges = tuple(
                _Loop(
                    k,
                    model.loops[k].extent,
                    program.whole_tile(k),
                    granules[k],
                    pinned[k],
                    most[k],
                    k in structure.divided,
                    structure.parts.get(k),
                    tuple(_rows(model, ragged, k, least)),
                    tuple((level, values) for (loop, level), values in structure.allowed if loop == k),
                    bool(structure.written and structure.written.nested) and pinned[k][1] != SAME,
                    model.loops[k].lengths,
                    k in program.tied,
                )
                for k in loops
            )
            if ranges not in self._groups:
                self._groups[ranges] = _joined([loop.candidates(count) for loop in ranges], model)
            groups.append(self._groups[ranges])
        for variable, most_copies in model.copies.most.items():
            if (key := (variable, model.copies.memory[variable])) not in self._groups:
                self._groups[key] = _arranged(Group({variable: np.array([[1, most_copies]])}), model)
            groups.append(self._groups[key])
        return groups

    def _most(self, model: Model, pinned: Pinned, least: Point) -> list[tuple[int, ...]]:
        """By loop and level, a tile beyond which one buffer alone would overflow."""
        program = model.program
        most = [[program.whole_tile(k)] * len(pins) for k, pins in enumerate(pinned)]
        if written := model.structure.written:
            most = written.most(program, point := completed(model, least, True), model.copies.at(point), model.target)
        for memory, bits, dims in {(b.memory, b.dtype.bits, b.dims) for b in program.buffers}:
            if (widths := self._widths.get((dims, least))) is None:
                widths = self._widths[dims, least] = [int(dim.width(least)) for dim in dims]
            room = model.target.memory[memory].bytes * 8 // bits
            for dim, width in zip(dims, widths, strict=True):
                fitting = room // (math.prod(widths) // width)
                for k in dim.span.loops if fitting < dim.span.size and grows(dim.span) else ():
                    level = dim.level
                    while pinned[k][level] == SAME:
                        level -= 1
                    most[k][level] = min(most[k][level], max(fitting, least[k][level]))
        return [tuple(tiles) for tiles in most]


def _arranged(group: Group, model: Model) -> Group:
    order, cuts = arranged(group.columns, model)
    return Group(group.keeping(order).columns, cuts)


def _joined(groups: list[Group], model: Model) -> Group | Grid:
    while math.prod(map(len, groups)) > MAX_CANDIDATES:
        longest = max(range(len(groups)), key=lambda k: len(groups[k]))
        groups[longest] = groups[longest].keeping(np.r_[0 : len(groups[longest]) - 1 : 2, -1])
    if len(groups) == 1:
        return _arranged(groups[0], model)
    grid = Grid(sorted(groups, key=len, reverse=True))
    return grid if len(grid) > _MAX_LISTED else grid.listed(np.unravel_index(np.arange(len(grid)), grid.shape), model)


class _Loop(NamedTuple):
    """All that decides one loop's candidates."""

    loop: int
    extent: int
    whole: int
    granule: int
    pins: tuple[int | None, ...]
    most: tuple[int, ...]  # by level
    divides: bool
    parts: range | None
    rows: tuple[tuple[int, int], ...]  # of transfers along it: the grid in elements, and the widest halo
    allowed: tuple[tuple[int, Sequence[int]], ...]  # levels, and the values that they may take
    nested: bool  # the second tile divides the first, so the smallest for a trip count may not do
    lengths: Lengths | None  # of a ragged loop, whose trip counts are not those of its extent
    tied: bool  # a strip's edge meets fewer tiles where those of its two loops divide one another

    def candidates(self, count: int) -> Group:
        """`count` is the number of the band's loops."""
        tiles = np.array([[self.whole]], np.int64)
        for level, pin in enumerate(self.pins):
            least = next(filter(None, self.pins[level:]), 1)
            if pin is not None:
                above, chosen = np.arange(tiles.shape[1]), tiles[-1] if pin == SAME else np.full_like(tiles[-1], pin)
            elif self.nested and level < 2 and not self.divides:
                sizes = np.arange(round_up(least, self.granule), self.most[level] + 1, self.granule)
                above, columns = np.nonzero(sizes <= tiles[-1][:, None])
                chosen = sizes[columns]
            elif level or self.divides:
                above, chosen = self._within(tiles[-1], self.most[level], least, halving=level > 1)
            else:
                chosen = self._outermost(least)
                above = np.zeros_like(chosen)
            tiles = np.concatenate([tiles[:, above], chosen[None]])
            tiles = self._allowed(tiles, level) if self.allowed else tiles
            if self.nested and level == 1:
                tiles = tiles[:, (tiles[1] % tiles[2] == 0) | (tiles[1] == self.whole)]
        if self.parts is None:
            return Group({self.loop: tiles[1:], count + self.loop: np.ones_like(tiles[:1])})
        trips = ceil_div(self.extent, tiles[1])[:, None]
        parts = np.array([self.parts[0]])
        if len(self.parts) > 1:
            parts = np.arange(self.parts[0], min(self.parts[-1], trips.max(initial=0), MAX_CANDIDATES) + 1)
        fewest = (parts == ceil_div(trips, ceil_div(trips, parts))) | (parts == self.parts[0])
        rows, columns = np.nonzero(fewest & (parts <= trips))
        return Group({self.loop: tiles[1:, rows], count + self.loop: parts[None, columns]})

    def _allowed(self, tiles: Ints, level: int) -> Ints:
        """A free tile rises to the next that is allowed, here and at the levels within. `tiles[0]` is the whole."""
        if self.pins[level] is None and not self.divides:
            options = [tiles]
            for values in (values for at, values in self.allowed if at >= level):
                sizes, places = np.unique(tiles[-1], return_inverse=True)
                raised = [values[min(bisect.bisect_left(values, tile), len(values) - 1)] for tile in sizes.tolist()]
                last = np.minimum(round_up(np.array(raised, np.int64)[places], self.granule), tiles[-2])
                options.append(np.vstack([tiles[:-1], last]))
            tiles = np.concatenate(options, axis=1)
            tiles = tiles[:, np.lexsort(tiles[::-1])]  # np.unique takes many times as long
            tiles = tiles[:, np.diff(tiles, axis=1, prepend=0).any(axis=0)]
        kept = tiles[-1] >= (next(filter(None, self.pins[level:]), 1) if self.pins[level] is None else 1)
        for values in (values for at, values in self.allowed if at == level):
            sizes, places = np.unique(tiles[-1], return_inverse=True)
            kept &= np.array([n in values or n == self.whole <= values[-1] for n in sizes.tolist()], bool)[places]
        return tiles[:, kept]

    def _outermost(self, least: int) -> Ints:
        if self.lengths:
            sampled = (self._replace(extent=max(length, 1), lengths=None) for length, _ in self.lengths.counts)
            return np.unique(np.concatenate([loop._outermost(least) for loop in sampled] + [[self.whole]]))
        blocks, most = ceil_div(self.extent, self.granule), ceil_div(self.most[0], self.granule)
        root = math.isqrt(blocks) + 1
        trips = np.concatenate(
            [ceil_div(blocks, np.arange(1, min(root, most) + 1)), np.arange(ceil_div(blocks, most), root + 1)]
        )
        tiles = ceil_div(blocks, trips) * self.granule
        found = [tiles, self.granule << np.arange(most.bit_length())] if self.tied else [tiles]
        for grid, halo in self.rows:
            sizes = np.array([n for n in range(1, min(grid, 1 << 16) + 1) if grid % n == 0])
            # A halo or padding widens the row, and it is the row that must suit the grid.
            for extra in range(0, halo + 1, self.granule)[:_MAX_HALOS]:
                rows = tiles + extra
                below = sizes[np.minimum(np.searchsorted(sizes, rows), len(sizes) - 1)]
                suited = round_up(np.where(rows <= below, below, round_up(rows, grid)) - extra, self.granule)
                found.append(suited[ceil_div(self.extent, suited) == ceil_div(self.extent, tiles)])
        return np.array(sorted(set(np.clip(np.concatenate(found), least, self.whole).tolist())), np.int64)

    def _within(self, outer: Ints, most: int, least: int, halving: bool) -> tuple[Ints, Ints]:
        """Each tile within each outer one, with the place of that outer one. With `halving`, in 1, 2, 4... trips."""
        blocks = ceil_div(outer, self.granule)[:, None]
        inner = np.arange(1, min(ceil_div(most, self.granule), blocks.max(initial=0), 16 * MAX_CANDIDATES) + 1)
        sizes = np.minimum(np.maximum(inner * self.granule, least), outer[:, None])
        kept = (inner <= blocks) & (np.diff(sizes, prepend=0) > 0)
        if self.divides:
            kept &= (outer[:, None] % sizes == 0) & (sizes % least == 0)
        else:
            trips = ceil_div(blocks, inner)
            trips = 1 << np.ceil(np.log2(trips)).astype(np.int64) if halving else trips
            kept &= (inner == ceil_div(blocks, trips)) | (sizes == least)
        rows, columns = np.nonzero(kept)
        return rows, sizes[rows, columns]


def _rows(model: Model, moves: Sequence[Move], loop: int, least: Point) -> Iterator[tuple[int, int]]:
    program = model.program
    for step in moves:
        if loop in (row := step.dims[-1]).span.loops:
            widest = [tiles if k == loop else (program.whole_tile(k),) * len(tiles) for k, tiles in enumerate(least)]
            bits = 8 * (step.path.grid if step.path.minds_grid else step.path.block)
            grid = bits // math.gcd(bits, step.dtype.bits)
            yield grid, int(row.width(widest)) - least[loop][0]


def grows(span: Span) -> bool:
    """Whether it is at least as wide as each of its loops' tiles."""
    return span.gathered or all(isinstance(form, Affine) and form.linear for form in span.forms)
