"""Matches the loops of different statements. Any matching is safe: legality is decided afterwards."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterator, Sequence

from msgspec import Struct

from autotile.ir.affine import Affine
from autotile.ir.builder import unique
from autotile.ir.expr import iterators
from autotile.ir.kernel import Statement
from autotile.ir.size import covering, length


class Alignment(Struct, frozen=True):
    names: list[str]
    ranges: list[range]
    loops: list[dict[int, int]]  # per statement, from its iterators to the band's loops
    widest: int  # the statement whose loops come first and give their names


def align(statements: Sequence[Statement], depth: int, states: Collection[str] = ()) -> Alignment:
    """Match loops, starting at the widest statement and following shared tensors. Matched loops have equal ranges.

    `states` pass from one step of a recurrence to the next, so they say no more of its loops than inputs do.
    """
    widest = max(range(len(statements)), key=lambda s: _width(statements[s], depth))
    written = {statement.write.tensor for statement in statements}.difference(states)
    users: dict[str, list[int]] = defaultdict(list)
    for number, statement in enumerate(statements):
        for access in statement.accesses:
            users[access.tensor].append(number)

    result = Alignment([], [], [{} for _ in statements], widest)
    marks: dict[Hashable, int] = {}
    placed: set[int] = set()
    for seed in (widest, *range(len(statements))):
        queue = deque([seed])
        while queue:
            number = queue.popleft()
            if number not in placed:
                placed.add(number)
                _place(statements[number], depth, written, marks, result, result.loops[number])
                for access in statements[number].accesses:
                    queue += users.pop(access.tensor, ())
    return result


def may_stretch(statements: Sequence[Statement], depth: int) -> bool:
    """Whether they are elementwise, over boxes that differ in their loops' names or in where the outermost ends."""
    if not all(s.rectangular and not s.reduction and not s.ragged and len(s.loops) > depth for s in statements):
        return False
    inner = {(s.ranges[depth].start, s.ranges[depth + 1 :]) for s in statements if length(s.ranges[depth]) > 1}
    boxes = {(s.loops[depth:], s.ranges[depth:]) for s in statements}
    return len(inner) == 1 < len(boxes) and all(length(s.ranges[depth]) > 1 for s in statements)


def by_place(statements: Sequence[Statement], depth: int) -> Alignment:
    """Match the loops of statements that `may_stretch`. The longest gives the band its loops."""
    widest = max(range(len(statements)), key=lambda s: length(statements[s].ranges[depth]))
    names, inner = statements[widest].loops[depth:], statements[widest].ranges[depth + 1 :]
    ranges = [covering([s.ranges[depth] for s in statements]), *inner]
    return Alignment(list(names), ranges, [{depth + k: k for k in range(len(names))} for _ in statements], widest)


def _width(statement: Statement, depth: int) -> tuple[int, ...]:
    extents = [length(r) for r in statement.ranges[depth:]]
    return sum(n > 1 for n in extents), math.prod(extents), len(extents)


def _clues(statement: Statement, depth: int, written: set[str]) -> Iterator[tuple[Hashable, int]]:
    """Yield (key, iterator) pairs, strongest evidence first. Iterators with the same key are likely one loop."""

    def dimensions(of_written: bool) -> Iterator[tuple[Hashable, int]]:
        for access in statement.accesses:
            if (access.tensor in written) == of_written:
                for dim, index in enumerate(access.subscripts):
                    if isinstance(index, Affine) and (k := index.plain) is not None and k >= depth:
                        yield (access.tensor, dim), k

    inner = range(depth, len(statement.loops))
    yield from dimensions(True)
    for load in (load for bound in statement.ragged for load in bound.reads):
        yield from ((load.tensor, k) for k in sorted(iterators(load)) if k >= depth)
    yield from ((statement.nest[k], k) for k in inner)
    yield from dimensions(False)
    yield from ((statement.loops[k], k) for k in inner)


def _place(
    statement: Statement,
    depth: int,
    written: set[str],
    marks: dict[Hashable, int],
    band: Alignment,
    loops: dict[int, int],
) -> None:
    # A ragged loop matches only one that is bounded by the same tensors.
    bounds = {bound.loop: tuple(load.tensor for load in bound.reads) for bound in statement.ragged}
    clues = [((clue, statement.ranges[k], bounds.get(k)), k) for clue, k in _clues(statement, depth, written)]
    for clue, k in clues:
        if k not in loops and clue in marks and marks[clue] not in loops.values():
            loops[k] = marks[clue]
    for k in range(depth, len(statement.loops)):
        name = statement.loops[k]
        if k not in loops and (length(statement.ranges[k]) > 1 or name not in band.names):
            loops[k] = len(band.names)
            band.names.append(unique(name, {*band.names, *statement.loops[:depth]}))
            band.ranges.append(statement.ranges[k])
    for clue, k in clues:
        if k in loops:
            marks.setdefault(clue, loops[k])
