"""Groups a kernel's statements into bands, and offers ways to cut a band further."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import chain, groupby, pairwise, starmap
from typing import Protocol

from autotile.errors import Infeasible
from autotile.ir.builder import MAX_LOOPS
from autotile.ir.kernel import Statement
from autotile.polyhedral.band import Band
from autotile.polyhedral.contraction import is_zero_fill, looks_like_product, written_box
from autotile.polyhedral.dependences import Analysis, Dependence, common_depth
from autotile.polyhedral.graphs import Partition, strong_components
from autotile.polyhedral.legality import acyclic_band
from autotile.polyhedral.ragged import follows_data
from autotile.polyhedral.recurrence import recurrent_band

_Piece = list[int]  # statements that are never parted
Parting = list[list[_Piece]]  # runs of pieces, no two of which share a band

_MAX_SEAMS = 8  # of one band


class Unit(Protocol):
    """What the target allows."""

    def runs(self, band: Band) -> bool: ...

    def idles(self, band: Band) -> bool: ...

    def products(self, indices: Sequence[int], depth: int) -> list[int]: ...


class Fusion:
    def __init__(
        self,
        analysis: Analysis,
        unit: Unit,
        order: Sequence[str] = (),
        starts: Collection[str] = (),
        mixes: bool = False,
    ) -> None:
        """Each statement named in `starts` begins a band. With `mixes`, bands are mixed wherever that might gain."""
        self.mixes = mixes
        self.analysis, self.unit, self.order, self.starts = analysis, unit, order, starts
        self._incoming: dict[tuple[int, int], list[Dependence]] = defaultdict(list)  # by depth and sink
        self._distributed: dict[tuple[int, ...], list[Band]] = {}

    def bands(self, indices: range, depth: int = 0) -> list[Band]:
        """Return the fewest bands that each keep a loop to tile, inside `depth` sequential outer loops."""
        return self._distribute(indices, depth)

    def cut(self, band: Band) -> list[Band] | None:
        """The other way to run a band's statements, if there is one.

        A recurrence gives up its outermost loop, which then runs sequentially around the new bands.
        A mixed band falls into plain ones.
        Any other band is cut wherever staying fused keeps a loop whole or repeats a reduction.
        """
        indices, depth = list(band.member), len(band.outer)
        if band.recurrence:
            bands = self._distribute(indices, depth + 1)
            return bands if all(follows_data(self.analysis, inner) for inner in bands) else None
        if band.mixed:
            return self._fuse(self._pieces(indices, depth), depth, _tileable, False)
        if _unconstrained(band):
            return None
        bands = self._fuse(self._pieces(indices, depth), depth, _unconstrained, False)
        return bands if len(bands) > 1 else None

    def seams(self, band: Band) -> list[Parting]:
        """Ways to part a band's statements: at any one place where their loops change, and around every reduction."""
        pieces = [] if band.recurrence else self._pieces(list(band.member), len(band.outer))
        last = [band.member[piece[-1]] for piece in pieces]
        if band.mixed:  # without its prologue, without its epilogue, or between two products
            products = self.unit.products([member.index for member in last], len(band.outer))
            first, *later = (n for n, member in enumerate(last) if member.index in products)
            after = max(n for n, member in enumerate(last, 1) if member.slot == len(band.stepped))
            between = [first + 1] if any(n > first + 1 for n in later) else []
            return [_parted(pieces, [n]) for n in (first, after, *between) if 0 < n < len(pieces)]
        loops = [[row is None for row in member.schedule] for member in last]
        places = [n for n in range(1, len(last)) if loops[n] != loops[n - 1]]
        around, written = [], set()
        for n, member in enumerate(last):
            continues = member.statement.reduction and member.statement.write.tensor in written
            if n and (continues or last[n - 1].statement.reduction):
                around.append(n)
            written.add(member.statement.write.tensor)
        choices = [(n,) for n in places[:: len(places) // (_MAX_SEAMS + 1) + 1]] + ([tuple(around)] if around else [])
        return [_parted(pieces, choice) for choice in dict.fromkeys(choices)]

    def halve(self, band: Band) -> list[Band] | None:
        """Cut a band in two, as is needed when its buffers fit at no tile size. Return None if it cannot be cut."""
        pieces = self._pieces(list(band.member), len(band.outer))
        half = len(pieces) // 2
        return None if band.recurrence or not half else self.fuse(_parted(pieces, [half]), len(band.outer))

    def fuse(self, parting: Parting, depth: int) -> list[Band]:
        return [band for pieces in parting for band in self._fuse(pieces, depth, _tileable, self.mixes)]

    def _distribute(self, indices: Sequence[int], depth: int) -> list[Band]:
        key = (depth, *indices)
        if key in self._distributed:
            return self._distributed[key]
        dependences = self.analysis.dependences(indices, depth)
        for dependence in dependences:
            self._incoming[depth, dependence.sink.statement].append(dependence)
        edges = [(d.source.statement, d.sink.statement) for d in dependences]
        looped = {a for (a, b), d in zip(edges, dependences, strict=True) if a == b and d.kind != "reduction"}

        # Statements that share no tensor, however indirectly, should not come between those that do.
        related = Partition[str]()
        statements = self.analysis.statements
        for index in indices:
            for access in statements[index].accesses:
                related.join(statements[index].write.tensor, access.tensor)
        families: dict[str, list[list[int]]] = defaultdict(list)
        for component in components(statements, indices, edges, depth):
            families[related.find(statements[component[0]].write.tensor)].append(component)

        bands: list[Band] = []
        for cyclic, run in groupby(chain(*families.values()), key=lambda c: len(c) > 1 or c[0] in looped):
            if cyclic:
                cycles = list(run)
                self._check_starts(cycles, "lies on a dependence cycle with")
                bands += [recurrent_band(self.analysis, component, depth, self.order) for component in cycles]
            else:
                pieces = self._pieces([c[0] for c in run], depth)
                self._check_starts(pieces[:1], "stays with the fill that starts it,")
                pinned = [
                    n for n, piece in enumerate(pieces) if n and any(statements[i].name in self.starts for i in piece)
                ]
                bands += self.fuse(_parted(pieces, pinned), depth)
        self._distributed[key] = bands
        return bands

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
            sources = {d.source.statement for d in self._incoming[depth, index]}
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
            plain = self._band(members, depth, (), False)
            runs = count == 1 or (acceptable(plain) and self._runs(plain))
            if mixes and self.unit.products(members, depth) and (not runs or self.unit.idles(plain)):
                mixed = self._band(members, depth, (), True)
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
            bands.append(self._band(members, depth, self.order, band.mixed) if self.order else band)
            start += count
        return bands

    def reordered(self, band: Band, order: Sequence[str]) -> Band:
        """Return a band of the same statements, with its loops pinned in another order."""
        indices, depth = list(band.member), len(band.outer)
        if band.recurrence:
            return recurrent_band(self.analysis, sorted(indices), depth, order)
        return self._band(indices, depth, order, band.mixed)

    def _runs(self, band: Band) -> bool:
        return follows_data(self.analysis, band) and self.unit.runs(band)

    def _band(self, indices: list[int], depth: int, order: Sequence[str], mixed: bool) -> Band:
        inside = set(indices)
        dependences = [d for index in indices for d in self._incoming[depth, index] if d.source.statement in inside]
        products = self.unit.products(indices, depth) if order or mixed else []
        spills = bool(order) and not products  # the cube keeps its sums until they are finished
        staged = products if mixed else ()
        return acyclic_band(self.analysis, indices, depth, dependences, order, may_spill=spills, products=staged)


def nests(statements: Sequence[Statement]) -> list[range]:
    """Return the statements of each outermost loop. One that only fills goes with the next, which it may start."""
    runs = (list(run) for _, run in groupby(range(len(statements)), lambda k: statements[k].nest[:1] or k))
    ends = [run[-1] + 1 for run in runs if any(statements[k].inputs for k in run)]
    return list(starmap(range, pairwise([0, *ends[:-1], len(statements)])))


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
