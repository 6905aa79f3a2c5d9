"""Groups a kernel's statements into bands, and offers ways to cut a band further."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import chain, groupby, pairwise
from typing import Protocol, Self

from autotile.errors import Infeasible
from autotile.ir.builder import MAX_LOOPS
from autotile.ir.graphs import Partition, strong_components
from autotile.ir.kernel import Statement
from autotile.polyhedral.alignment import may_stretch
from autotile.polyhedral.band import Band, Way
from autotile.polyhedral.contraction import is_zero_fill, looks_like_product, written_box
from autotile.polyhedral.dependences import Analysis, Dependence, common_depth
from autotile.polyhedral.legality import acyclic_band, stepwise_band
from autotile.polyhedral.ragged import follows_data
from autotile.polyhedral.recurrence import recurrent_band

_Piece = list[int]  # statements that are never parted
Parting = list[list[_Piece]]  # runs of pieces, no two of which share a band


class Unit(Protocol):
    """What the target allows."""

    def runs(self, band: Band) -> bool: ...

    def idles(self, band: Band) -> bool: ...

    def products(self, indices: Sequence[int], depth: int) -> list[int]: ...

    def keeps_whole(self, index: int, depth: int) -> bool: ...


class Fusion:
    def __init__(
        self,
        analysis: Analysis,
        unit: Unit,
        order: Sequence[str] = (),
        starts: Collection[str] = (),
    ) -> None:
        """Each statement named in `starts` begins a band."""
        self.mixes = False
        self.analysis, self.unit, self.order, self.starts = analysis, unit, order, starts
        self._incoming: dict[tuple[int, int], list[Dependence]] = defaultdict(list)  # by depth and sink
        self._distributed: dict[tuple[int, ...], list[Band]] = {}
        self._units: dict[tuple[int, ...], list[tuple[_Piece, bool]]] = {}
        self._formed: dict[tuple[object, ...], Band] = analysis.kept.setdefault(Band, {})

    def mixing(self) -> Self:
        """Return a fusion whose bands are mixed wherever that might gain. The two share what they know."""
        other = copy.copy(self)
        other.mixes, other._distributed = True, {}
        return other

    def cut(self, band: Band) -> list[Band] | None:
        """The other way to run a band's statements, if there is one.

        A recurrence gives up its outermost loop, which then runs sequentially around the new bands.
        A mixed band falls into plain ones.
        Any other band is cut wherever staying fused keeps a loop whole or repeats a reduction.
        """
        indices, depth = list(band.member), len(band.outer)
        if band.recurrence:
            bands = self.bands(indices, depth + 1)
            return bands if all(follows_data(self.analysis, inner) for inner in bands) else None
        if band.stepwise:
            return None
        if band.mixed:
            return self._fuse(self._pieces(indices, depth), depth, _tileable, False)
        if _unconstrained(band):
            return None
        bands = self._fuse(self._pieces(indices, depth), depth, _unconstrained, False)
        return bands if len(bands) > 1 else None

    def stepwise(self, band: Band) -> Band | None:
        """Return a recurrence through products as a mixed band, in which each core steps through it for itself."""
        indices, depth = sorted(band.member), len(band.outer)
        if not band.recurrence or not (products := self.unit.products(indices, depth + 1)):
            return None
        found = stepwise_band(self.analysis, indices, depth, self.order, products)
        return found if found and self._runs(found) else None

    def ways(self, indices: Sequence[int], depth: int, cyclic: bool, mixes: bool | None) -> list[Way]:
        """Return the ways in which these statements may form a band. A later one must be cheaper."""
        if cyclic:
            return ["cyclic"]
        if self.unit.products(indices, depth):
            return ["plain"] if mixes is False else ["plain", "mixed"]
        statements = [self.analysis.statements[index] for index in indices]
        if may_stretch(statements, depth):
            return ["plain", "stretched"]
        reduced = {frozenset(s.loops[k] for k in s.reduced if k >= depth) for s in statements} - {frozenset()}
        return ["plain", "turned"] if len(reduced) > 1 and not self.order else ["plain"]

    def joined(self, indices: list[int], depth: int, way: Way) -> Band | None:
        """Return the statements as one band, or None if they cannot form one that way."""
        if way == "mixed" and (plain := self.joined(indices, depth, "plain")) and not self.unit.idles(plain):
            return None
        band = self._band(indices, depth, (), way)
        if way == "stretched" and len(band.loops) == len(self._band(indices, depth, (), "plain").loops):
            return None
        if way == "turned":  # of two reductions that clash, the one that is ordered first is tiled
            reduced = [k for k in band.order if band.loops[k].kind == "reduced"]
            turned = self._band(indices, depth, band.named(reversed(reduced)), "plain")
            if set(turned.stepped) == set(band.stepped):
                return None
            band = turned
        if not _tileable(band) or not self._runs(band):
            return None
        return self._band(indices, depth, self.order, way) if self.order else band

    def sources(self, index: int, depth: int) -> set[int]:
        """Return the statements that one depends on, once its `units` are known."""
        return {dependence.source.statement for dependence in self._incoming[depth, index]}

    def apart(self, band: Band) -> list[Band] | None:
        """Return a band for each piece, which takes the least memory, or None if there is only one."""
        pieces = [] if band.recurrence or band.stepwise else self._pieces(sorted(band.member), len(band.outer))
        return self.fuse([[piece] for piece in pieces], len(band.outer)) if len(pieces) > 1 else None

    def divisible(self, band: Band) -> bool:
        return not band.recurrence and len(self._pieces(list(band.member), len(band.outer))) > 1

    def halve(self, band: Band) -> list[Band]:
        """Cut a `divisible` band in two, as is needed when its buffers fit at no tile size."""
        pieces = self._pieces(list(band.member), len(band.outer))
        return self.fuse(_parted(pieces, [len(pieces) // 2]), len(band.outer))

    def fuse(self, parting: Parting, depth: int) -> list[Band]:
        return [band for pieces in parting for band in self._fuse(pieces, depth, _tileable, self.mixes)]

    def bands(self, indices: Sequence[int], depth: int = 0) -> list[Band]:
        """Return the fewest bands that each keep a loop to tile, inside `depth` sequential outer loops."""
        if (key := (depth, *indices)) not in self._distributed:
            bands: list[Band] = []
            for cyclic, run in groupby(self.units(indices, depth), lambda unit: unit[1]):
                pieces = [piece for piece, _ in run]
                if cyclic:
                    bands += [recurrent_band(self.analysis, piece, depth, self.order) for piece in pieces]
                else:
                    names = ({self.analysis.statements[index].name for index in piece} for piece in pieces)
                    pinned = [n for n, own in enumerate(names) if n and not own.isdisjoint(self.starts)]
                    bands += self.fuse(_parted(pieces, pinned), depth)
            self._distributed[key] = bands
        return self._distributed[key]

    def units(self, indices: Sequence[int], depth: int) -> list[tuple[_Piece, bool]]:
        """Return the pieces in the order in which they run, each with whether it is a dependence cycle."""
        if (key := (depth, *sorted(indices))) not in self._units:
            self._units[key] = list(self._ordered(indices, depth))
        return self._units[key]

    def _ordered(self, indices: Sequence[int], depth: int) -> Iterator[tuple[_Piece, bool]]:
        dependences = self.analysis.dependences(indices, depth)
        for dependence in dependences:
            self._incoming[depth, dependence.sink.statement].append(dependence)
        edges = [(d.source.statement, d.sink.statement) for d in dependences]
        looped = {a for (a, b), d in zip(edges, dependences, strict=True) if a == b and d.kind != "reduction"}

        # Statements that share no tensor, however indirectly, should not come between those that do.
        statements, related = self.analysis.statements, defaultdict[str, list[list[int]]](list)
        family = families(statements, indices)
        for component in components(statements, indices, edges, depth):
            related[family[component[0]]].append(component)
        for cyclic, run in groupby(chain(*related.values()), key=lambda c: len(c) > 1 or c[0] in looped):
            members = list(run)
            pieces = members if cyclic else self._pieces([c[0] for c in members], depth)
            reason = "lies on a dependence cycle with" if cyclic else "stays with the fill that starts it,"
            self._check_starts(pieces if cyclic else pieces[:1], reason)
            yield from ((piece, cyclic) for piece in pieces)

    def _check_starts(self, pieces: Sequence[_Piece], reason: str) -> None:
        for first, *rest in ([self.analysis.statements[index].name for index in piece] for piece in pieces):
            if pinned := [name for name in rest if name in self.starts]:
                raise Infeasible(f"{pinned[0]} cannot begin a band: it {reason} {first}")

    def _pieces(self, indices: Sequence[int], depth: int) -> list[_Piece]:
        """Return the groups that are never parted: single statements, or a reduction with the fill that starts it."""
        statements = self.analysis.statements
        pieces: dict[int, _Piece] = {}
        unread: set[int] = set()
        for index in indices:
            sources = self.sources(index, depth)
            statement = statements[index]
            fills = [s for s in sorted(sources & unread) if written_box(statements[s]) == written_box(statement)]
            unread -= sources
            fill = pieces.pop(fills[-1]) if fills and statement.reduction else []
            pieces[index] = [*fill, index]
            if not statement.inputs and not statement.write.reads:
                unread.add(index)
        return list(pieces.values())

    def _fuse(self, pieces: list[_Piece], depth: int, acceptable: Callable[[Band], bool], mixes: bool) -> list[Band]:
        """Take the longest acceptable run of pieces, again and again."""

        def attempt(start: int, count: int) -> Band | None:
            members = list(chain(*pieces[start : start + count]))
            plain = self._band(members, depth, (), "plain")
            runs = count == 1 or (acceptable(plain) and self._runs(plain))
            if mixes and self.unit.products(members, depth) and (not runs or self.unit.idles(plain)):
                mixed = self._band(members, depth, (), "mixed")
                if acceptable(mixed) and self._runs(mixed):
                    return mixed
            return plain if runs else None

        bands: list[Band] = []
        start = 0
        while start < len(pieces):
            count, band = len(pieces), None if start else attempt(0, len(pieces))
            if band is None:
                count, band = _longest(len(pieces) - start, partial(attempt, start))
            members = list(chain(*pieces[start : start + count]))
            bands.append(self._band(members, depth, self.order, band.way) if self.order else band)
            start += count
        return bands

    def reordered(self, band: Band, order: Sequence[str]) -> Band:
        """Return a band of the same statements, with its loops pinned in another order."""
        indices, depth = list(band.member), len(band.outer)
        if band.recurrence:
            return recurrent_band(self.analysis, sorted(indices), depth, order)
        if band.stepwise:
            products = self.unit.products(sorted(indices), depth + 1)
            return stepwise_band(self.analysis, sorted(indices), depth, order, products) or band
        return self._band(indices, depth, order, band.way)

    def _runs(self, band: Band) -> bool:
        return follows_data(self.analysis, band) and self.unit.runs(band)

    def _band(self, indices: list[int], depth: int, order: Sequence[str], way: Way) -> Band:
        if band := self._formed.get(key := (depth, way, tuple(order), *indices)):
            return band
        inside = set(indices)
        dependences = [d for index in indices for d in self._incoming[depth, index] if d.source.statement in inside]
        products = self.unit.products(indices, depth) if order or way == "mixed" else []
        spills = bool(order) and not products  # the cube keeps its sums until they are finished
        staged = products if way == "mixed" else ()
        band = acyclic_band(self.analysis, indices, depth, dependences, order, spills, staged, way == "stretched")
        return self._formed.setdefault(key, band)


def families(statements: Sequence[Statement], indices: Sequence[int]) -> dict[int, str]:
    """Return a name for each statement, which is the same for those that share a tensor, however indirectly."""
    related = Partition[str]()
    for index in indices:
        for name in statements[index].tensors:
            related.join(statements[index].write.tensor, name)
    return {index: related.find(statements[index].write.tensor) for index in indices}


def components(
    statements: Sequence[Statement], indices: Sequence[int], edges: Sequence[tuple[int, int]], depth: int
) -> list[list[int]]:
    """Return the strong components in order, arranged so that no recurrence parts a product from its zero fill."""
    found = strong_components(indices, edges)
    if all(len(component) == 1 for component in found) and all(a != b or statements[a].reduction for a, b in edges):
        return found
    place = {index: k for k, component in enumerate(found) for index in component}
    first: dict[int, int] = {}  # the first statement to depend on each
    for a, b in sorted(edges, key=lambda edge: (place[edge[1]], edge[1])):
        first.setdefault(a, b)
    ahead: dict[int, list[list[int]]] = defaultdict(list)
    for a, b in first.items():
        fill, user = statements[a], statements[b]
        starts = is_zero_fill(fill) and looks_like_product(user) and written_box(fill) == written_box(user)
        if starts and found[place[a]] == [a]:
            found[place[a]] = []
            if len(found[place[b]]) > 1 and common_depth(fill, user) > depth:
                found[place[b]] = sorted([a, *found[place[b]]])
            else:
                ahead[place[b]].append([a])
    return [group for k, component in enumerate(found) for group in (*ahead[k], component) if group]


def _parted(pieces: list[_Piece], places: Sequence[int]) -> Parting:
    return [pieces[start:stop] for start, stop in pairwise([0, *places, len(pieces)])]


def _longest(most: int, attempt: Callable[[int], Band | None]) -> tuple[int, Band]:
    """Gallop, then bisect. One failure is passed over: two small producers may only fuse with their consumer."""
    best, band = 1, None
    failures: list[int] = []
    count = 1
    while count < most and len(failures) < 2:
        count = min(2 * count, most)
        if found := attempt(count):
            best, band, failures = count, found, []
        else:
            failures.append(count)
    limit = failures[0] if failures else best
    while limit - best > 1:
        middle = (best + limit) // 2
        if found := attempt(middle):
            best, band = middle, found
        else:
            limit = middle
    band = band or attempt(1)
    assert band
    return best, band


def _tileable(band: Band) -> bool:
    """Fusion may keep reduced loops whole, and parallel ones too while another is left to tile."""
    parallel = [loop for loop in band.loops if loop.kind == "parallel" and loop.extent > 1]
    return len(band.loops) <= MAX_LOOPS and (not parallel or not all(loop.whole for loop in parallel))


def _unconstrained(band: Band) -> bool:
    long = [k for k, loop in enumerate(band.loops) if loop.extent > 1]
    repeated = any(m.statement.reduction and m.schedule[k] is None for m in band.members for k in long)
    return not repeated and not any(loop.whole for loop in band.loops)


def ragged_bands(analysis: Analysis) -> Iterator[Band]:
    """Yield the smallest band of each statement in a ragged loop. If these cannot follow the data, no band can."""
    indices = range(len(analysis.statements))
    dependences = analysis.dependences(indices)
    edges = [(d.source.statement, d.sink.statement) for d in dependences]
    for component in components(analysis.statements, indices, edges, 0):
        if any(analysis.statements[index].ragged for index in component):
            on_itself = [d for d in dependences if d.source.statement == d.sink.statement == component[0]]
            cyclic = len(component) > 1 or any(d.kind != "reduction" for d in on_itself)
            yield (
                recurrent_band(analysis, component, 0, ())
                if cyclic
                else acyclic_band(analysis, component, 0, on_itself)
            )
