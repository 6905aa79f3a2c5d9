"""Chooses bands as a shortest path. A node is the statements that have run, and an edge is one band."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain, pairwise
from operator import or_
from typing import NamedTuple

from autotile.errors import Error
from autotile.polyhedral.band import Band, Way
from autotile.polyhedral.fusion import families
from autotile.polyhedral.groups import Group, groups_of, latest_first
from autotile.search.attempts import Attempt, Attempts, Start

_MAX_SPAN = 4  # groups in a band that fusion did not propose, unless it is one or two whole loop nests
_MAX_ENDS = 16  # groups in such a band or a nest, for each of its beginnings and ends to be tried


class _Edge(NamedTuple):
    source: int  # a set of groups, as bits
    groups: tuple[Group, ...]
    likeness: Hashable
    floors: dict[Way, float]  # on each way in which it may be a band, without a barrier before it

    @property
    def statements(self) -> list[int]:
        return [index for group in self.groups for index in group.statements]


class _Path(NamedTuple):
    """Its last step's bands may be those of other statements of the same kind, so that step is kept to solve again."""

    figure: int
    pins: frozenset[object]
    end: Start
    last: tuple[_Path, _Edge, Way] | None = None


def with_best_cuts(
    attempts: Attempts, bands: Sequence[Band], depth: int, start: Start, seed: Attempt, cutoff: float
) -> Attempt:
    """Return the cheapest way to run the statements of `bands` in `depth` outer loops. `seed` wins a tie."""
    found = _Search(attempts, bands, depth, seed).shortest(start, seed.figure - 1 if seed.bands else cutoff)
    if not found or not found.bands or (seed.bands and not seed.pins <= found.pins):
        return seed
    return Attempt(found.bands, min(found.lower_bound, seed.lower_bound), found.pins)


class _Search:
    def __init__(self, attempts: Attempts, bands: Sequence[Band], depth: int, seed: Attempt) -> None:
        self.attempts, self.parts, self.fusion = attempts, attempts.plain, attempts.plain.fusion
        self.depth, self.seed, self.numbered = depth, seed, attempts.numbered
        self.runs = math.prod(loop.extent for loop in bands[0].outer[:depth])
        taken = [band.model.program.band for band in seed.bands]
        self.proposed = {frozenset(band.member): band for band in (*taken, *bands) if len(band.outer) == self.depth}
        self.groups = groups_of(self.fusion, sorted({*chain(*(b.member for b in bands))}), self.depth, self.proposed)
        self._last: dict[int, set[int]] = defaultdict(set)  # by node, the groups that may have run last

    def shortest(self, start: Start, cutoff: float) -> Attempt | None:
        edges, everything = self._edges(), (1 << len(self.groups)) - 1
        nodes = sorted(edges, key=lambda node: (node.bit_count(), node))
        ahead: dict[int, float] = defaultdict(lambda: math.inf, {everything: 0})
        for node in reversed(nodes):
            for edge in edges[node]:
                ahead[edge.source] = min(
                    ahead[edge.source], min(edge.floors.values()) + ahead[node] + self._sure_wait(edge)
                )
        paths: dict[int, list[_Path]] = defaultdict(list, {0: [_Path(0, frozenset(), start)]})
        for node in (node for node in nodes if ahead[node] < math.inf):
            for edge in edges[node]:
                for path in paths[edge.source]:
                    self._extend(path, edge, paths[node], cutoff - ahead[node])
        best = min(paths[everything], key=lambda path: (-len(path.pins), path.figure), default=None)
        return best and self._solved(best)

    def _edges(self) -> dict[int, list[_Edge]]:
        """Return the edges into each node. Those that fusion proposed come first, since they bound the rest."""
        found: dict[int, dict[tuple[int, ...], _Edge]] = defaultdict(dict)
        for order in [self.groups] if self.fusion.starts else [self.groups, latest_first(self.groups)]:
            done = list(accumulate((1 << group.number for group in order), or_, initial=0))
            for node, group in zip(done[1:], order, strict=True):
                self._last[node].add(group.number)
            for first, stop in self._spans(order):
                run = tuple(order[first:stop])
                if len(run) == 1 or self._may_share_band(run):
                    into, numbers = found[done[stop]], tuple(group.number for group in run)
                    into[numbers] = into.get(numbers) or self._edge(done[first], run)
        return {node: list(edges.values()) for node, edges in found.items()}

    def _may_share_band(self, groups: Sequence[Group]) -> bool:
        """Products that share no tensor, however indirectly, would only take turns at the cube."""
        if any(group.cyclic for group in groups) or any(group.pinned for group in groups[1:]):
            return False
        indices = [index for group in groups for index in group.statements]
        products = self.fusion.unit.products(indices, self.depth)
        if len(products) < 2 or frozenset(indices) in self.proposed:
            return True
        return len({*map(families(self.fusion.analysis.statements, indices).__getitem__, products)}) == 1

    def _spans(self, order: Sequence[Group]) -> Iterator[tuple[int, int]]:
        place = {index: n for n, group in enumerate(order) for index in group.statements}
        fused = [sorted({place[index] for index in members}) for members in self.proposed]
        spans = [(places[0], places[-1] + 1) for places in fused if places[-1] - places[0] < len(places)]
        nests = [0, *(n for n in range(1, len(order)) if order[n].nest != order[n - 1].nest), len(order)]
        spans += pairwise(nests)
        yield from (*spans, *zip(nests, nests[2:], strict=False))
        for first, stop in (span for span in spans if span[1] - span[0] <= _MAX_ENDS):
            yield from (span for n in range(first + 1, stop) for span in ((first, n), (n, stop)))
        for stop in range(1, len(order) + 1):
            yield from ((first, stop) for first in range(max(stop - _MAX_SPAN, 0), stop))

    def _edge(self, source: int, groups: tuple[Group, ...]) -> _Edge:
        statements, cyclic = [index for group in groups for index in group.statements], groups[0].cyclic
        floor = (0 if cyclic else self.parts.floors(statements)) + self.parts.barrier * (self.runs - 1)
        likeness, experience = self.attempts.likeness(statements), self.attempts.experience
        ways = self.fusion.ways(statements, self.depth, cyclic, self.attempts.pins.mixed)
        bounds = {way: experience.bound((likeness, self.depth, way), self.parts.analysis.residence) for way in ways}
        return _Edge(source, groups, likeness, {way: max(floor, bound) for way, bound in bounds.items()})

    def _sure_wait(self, edge: _Edge) -> float:
        """Return a barrier's cost, if the edge depends on each group that may come just before it."""
        needs = frozenset().union(*(group.needs for group in edge.groups))
        return self.parts.barrier * bool(edge.source and self._last[edge.source] <= needs)

    def _extend(self, path: _Path, edge: _Edge, found: list[_Path], cutoff: float) -> None:
        """Add the paths that end in this edge to those `found`, unless one there has all their pins and costs less."""
        for way, floor in edge.floors.items():
            limit = min([cutoff, *(other.figure - 1 for other in found if self._has_all_pins(other))]) - path.figure
            waits = self.attempts.waits(path.end, edge.statements, way == "mixed", self.depth)
            if floor + self.parts.barrier * waits > limit or floor == math.inf:
                continue
            alike = edge.likeness, self.depth, way
            if not (step := self.attempts.known(kind := (alike, path.end.index * self.numbered, waits), limit)):
                self.attempts.remember(kind, step := self._step(edge, way, path.end, limit))
            if not self.numbered:
                bound = step.lower_bound - self.parts.barrier * waits
                self.attempts.experience.learn(alike, self.parts.analysis.residence, max(floor, bound))
            if step.bands:
                end = self._end(path.end, edge, step, waits)
                new = _Path(path.figure + step.figure, path.pins | step.pins, end, (path, edge, way))
                if not any(self._beats(other, new) for other in found):
                    found[:] = [*(other for other in found if not self._beats(new, other)), new]

    def _end(self, start: Start, edge: _Edge, step: Attempt, waits: bool) -> Start:
        bands = [band.model.program.band for band in step.bands]
        statements = [self.parts.analysis.statements[index] for index in edge.statements]
        before = Start().running if waits else start.running
        mixed, in_loop = any(band.mixed for band in bands), any(band.outer for band in bands)
        return Start(start.index + len(bands), before.with_statements(statements, mixed, in_loop))

    def _has_all_pins(self, path: _Path) -> bool:
        pins = self.attempts.pins
        return not self.numbered and (self.seed.pins <= path.pins if self.seed.bands else not (pins.fix or pins.names))

    def _beats(self, path: _Path, other: _Path) -> bool:
        alike = not self.numbered or path.end.index == other.end.index
        return alike and path.pins >= other.pins and path.figure <= other.figure

    def _step(self, edge: _Edge, way: Way, start: Start, cutoff: float) -> Attempt:
        with suppress(Error):
            band = self.proposed.get(frozenset(edge.statements))
            in_order = all(a.number < b.number for a, b in pairwise(edge.groups))
            if not (band and band.way == way and in_order):
                if way == "cyclic":  # a back end may take a recurrence only in pieces
                    pieces = self.fusion.bands(edge.statements, self.depth)
                    return self.attempts.sequence(self.parts, pieces, start, cutoff)
                band = self.fusion.joined(edge.statements, self.depth, way)
            if band:
                solve = self.attempts.best if len(edge.groups) == 1 else self.attempts.fused
                return solve(self.parts[band], start, cutoff)
        return Attempt()

    def _solved(self, path: _Path) -> Attempt | None:
        steps: list[tuple[_Edge, Way]] = []
        while path.last:
            path, edge, way = path.last
            steps.append((edge, way))
        found, start = Attempt(lower_bound=0), path.end
        for edge, way in reversed(steps):
            if not (attempt := self._step(edge, way, start, math.inf)).bands:
                return None
            found, start = found + attempt, attempt.end(start)
        return found
