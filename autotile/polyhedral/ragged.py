"""Ragged loops in a band: when their tiles can follow the data, and how long they are taken to be."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np
from msgspec import structs

from autotile.errors import Infeasible
from autotile.ir.expr import iterators
from autotile.ir.intervals import Intervals
from autotile.ir.kernel import Statement
from autotile.ir.ragged import Ragged
from autotile.ir.size import Size, length, pick
from autotile.ir.spread import group_points
from autotile.polyhedral.band import Band, Lengths
from autotile.polyhedral.dependences import Analysis


def lengths(analysis: Analysis, statement: Statement, ragged: Ragged) -> Lengths:
    """Return the lengths of a ragged loop's groups in the sample. A group that the statement never reaches is empty."""
    if (key := (Lengths, statement.domain, statement.ranges, ragged)) not in analysis.kept:
        analysis.kept[key] = _lengths(analysis, statement, ragged)
    found: Lengths = analysis.kept[key]
    return found


def _lengths(analysis: Analysis, statement: Statement, ragged: Ragged) -> Lengths:
    groups = math.prod(length(statement.ranges[k]) for k in ragged.groups)
    if isinstance(length(ragged.hull), Size):
        return _even_lengths(statement, ragged, groups)
    start, stop = ragged.bounds(analysis.sample, group_points(statement, ragged))
    values = statement.ranges[ragged.loop]
    found = np.ravel(np.maximum(np.minimum(stop, values.stop) - np.maximum(start, values.start), 0))
    return Lengths.of(sorted((Counter(found.tolist()) + Counter({0: groups - len(found)})).items()), groups)


def _even_lengths(statement: Statement, ragged: Ragged, groups: int) -> Lengths:
    """Return them as formulas, for the even spread that a kernel with no sample is costed at."""
    rows, sharing = length(statement.ranges[ragged.loop]), groups if ragged.start and ragged.stop else 1
    sharing = sharing if ragged.consecutive is None else length(statement.ranges[ragged.consecutive])
    caps = [Intervals(statement.ranges).of(ragged.stop).high] if ragged.stop else []  # a narrow type may be one
    before, full = (rows - 1) // sharing, (rows - 1) % sharing + 1  # so many groups have one row more
    short, long = (pick("min", [n, *(max(cap, 1) for cap in caps)]) for n in (before, before + 1))
    sets = groups // sharing
    return Lengths.of([(short, (pick("min", [rows, sharing]) - full) * sets), (long, full * sets)], groups)


def following_data(analysis: Analysis, band: Band, shared: int) -> Band:
    """Return a recurrence's band with ragged bounds on its first `shared` loops, which are loops of the source."""
    loops, member = list(band.loops), band.members[0]
    for bound in member.statement.ragged:
        ragged = bound.renumbered(member.iterators) if 0 <= bound.loop - len(band.outer) < shared else None
        if not ragged or max(ragged.groups, default=0) >= shared:
            continue
        loop = loops[ragged.loop]
        # Each group has tiles of its own, so where groups run in order, a core must take all those tiles.
        ordered = [k for k in sorted(ragged.groups) if loops[k].kind == "sequential"]
        if inside := [loops[k].name for k in ordered if band.order.index(k) > band.order.index(ragged.loop)]:
            raise Infeasible(f"{inside[0]} must be ordered outside {loop.name}, whose bounds depend on it")
        sampled = lengths(analysis, member.statement, bound)
        loops[ragged.loop] = structs.replace(
            loop, kind="sequential" if ordered else loop.kind, ragged=ragged, lengths=sampled
        )
    return structs.replace(band, loops=tuple(loops))


def follows_data(analysis: Analysis, band: Band) -> bool:
    """Whether each ragged loop has one range in each tile of the other loops, for every statement that it concerns."""
    for member in band.members:
        statement = member.statement
        bounds = {
            bound.renumbered(member.iterators) for bound in statement.ragged if member.iterators[bound.loop].terms
        }
        if len(bounds) < len(statement.ragged) or not bounds <= set(band.ragged):
            return False
    for ragged in band.ragged:
        if max(ragged.groups, default=0) >= len(band.loops):
            return False
        groups = [loop for k in ragged.groups if (loop := band.loops[k]).extent > 1]
        if any(loop.kind == "reduced" or loop.whole or loop.ragged for loop in groups):
            return False
        for dependence in band.dependences if not band.recurrence else ():
            ends = (dependence.source, dependence.sink)
            rows = [band.member[end.statement].schedule[ragged.loop] for end in ends]
            p, q = (row.plain if row else None for row in rows)
            indexed = any(k in iterators(analysis.access(end).element) for k, end in zip((p, q), ends, strict=True))
            if indexed and (p is None or q is None or not dependence.conflict.aligned(p, q)):
                return False
    return True
