"""Makes a band of statements that lie on no dependence cycle.

Any such statements form a legal band if every loop stays whole, since a tile runs them in a topological
order. So legality is one question per loop, whether it may be tiled, and a loop stays whole unless it may.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from autotile.ir.affine import constant, iterator
from autotile.ir.expr import iterators
from autotile.ir.ragged import with_groups
from autotile.polyhedral.alignment import align
from autotile.polyhedral.band import Band, Loop, Member, outer_loops, reordered
from autotile.polyhedral.dependences import Analysis, Dependence
from autotile.polyhedral.online import online_maxima
from autotile.polyhedral.ragged import lengths
from autotile.polyhedral.repetition import unrepeatable, unsplittable


def acyclic_band(
    analysis: Analysis,
    indices: Sequence[int],
    depth: int,
    dependences: Sequence[Dependence],
    pinned_order: Sequence[str] = (),
    may_spill: bool = False,
    products: Sequence[int] = (),
) -> Band:
    """Return the band of the statements `indices`, which are in a topological order of `dependences`.

    With `products` the band is mixed, and tiles only the loops that all of those statements have.
    """
    nest = _Nest(analysis, indices, depth, dependences, products)
    order = reordered(nest.default_order(), nest.names, pinned_order)
    nest.check_dependences()
    nest.check_repeats()
    nest.check_order(order, may_spill)
    stepped, slots = nest.find_slots(order)

    count = len(nest.names)
    loops = [
        Loop(
            name, r.start, len(r), "reduced" if k in nest.reduced else "parallel", nest.whole.get(k), k in nest.spilled
        )
        for k, (name, r) in enumerate(zip(nest.names, nest.ranges, strict=True))
    ]
    members = []
    for index in sorted(indices, key=slots.__getitem__):
        statement, band_loop = analysis.statements[index], nest.loops[index]
        places = [iterator(count + k) for k in range(depth)]
        places += [
            iterator(band_loop[k]) if k in band_loop else constant(statement.ranges[k].start)
            for k in range(depth, len(statement.loops))
        ]
        rows = {loop: iterator(k) for k, loop in band_loop.items()}
        members.append(Member(index, statement, tuple(places), tuple(map(rows.get, range(count))), slots[index]))
        for bound in (bound for bound in statement.ragged if bound.loop in band_loop):
            if not loops[k := band_loop[bound.loop]].ragged:
                sampled = lengths(analysis, statement, bound)
                loops[k] = structs.replace(loops[k], ragged=bound.renumbered(places), lengths=sampled)
    outer = outer_loops([member.statement for member in members], depth)
    online = tuple(maximum for maximum in nest.online if maximum.loop in stepped)
    return Band(
        tuple(loops), order, stepped, outer, tuple(members), tuple(dependences), (), False, online, bool(products)
    )


class _Nest:
    def __init__(
        self,
        analysis: Analysis,
        indices: Sequence[int],
        depth: int,
        dependences: Sequence[Dependence],
        products: Sequence[int],
    ) -> None:
        self.analysis, self.indices, self.dependences = analysis, indices, dependences
        matching = sorted(indices)  # loops are matched in the source's order
        alignment = align([analysis.statements[index] for index in matching], depth)
        self.names, self.ranges = alignment.names, alignment.ranges
        self.loops = dict(zip(matching, alignment.loops, strict=True))
        # Per statement, from each band loop of more than one iteration to the statement's iterator.
        self.uses = {
            index: {loop: k for k, loop in self.loops[index].items() if len(self.ranges[loop]) > 1} for index in indices
        }
        self.reduces = {
            index: {loops[k] for k in analysis.statements[index].reduced if k in loops}
            for index, loops in self.loops.items()
        }
        self.reduced = set().union(*self.reduces.values())
        self.spilled: set[int] = set()
        self.whole: dict[int, str] = {}
        for widest in products or [matching[alignment.widest]]:
            for loop, values in enumerate(self.ranges):
                if len(values) > 1 and loop not in self.uses[widest]:
                    self.whole.setdefault(loop, f"{analysis.statements[widest].name} is not inside it")
        self.online = list(online_maxima(analysis, indices, self.loops))

    def default_order(self) -> list[int]:
        """Reduced loops go last, and of those, the ones that more statements are inside go first."""

        def place(loop: int) -> tuple[bool, int]:
            reduced = loop in self.reduced
            return reduced, -sum(loop in loops.values() for loops in self.loops.values()) if reduced else 0

        return sorted(range(len(self.names)), key=place)

    def check_dependences(self) -> None:
        """A dependence must stay within one tile, or pass through a value that the loop does not index."""
        early = {(online.maximum, reader, online.loop) for online in self.online for reader in online.readers}
        for dependence in self.dependences:
            source, sink = self.uses[dependence.source.statement], self.uses[dependence.sink.statement]
            indexed = [
                with_groups(iterators(self.analysis.access(r).element), self.analysis.statements[r.statement].ragged)
                for r in (dependence.source, dependence.sink)
            ]
            for loop in (source.keys() | sink.keys()) - self.whole.keys():
                p, q = source.get(loop), sink.get(loop)
                invariant = p not in indexed[0] and q not in indexed[1]
                if p is not None and q is not None:
                    rescaled = (dependence.source.statement, dependence.sink.statement, loop) in early
                    reorders = invariant and dependence.kind == "reduction"
                    legal = rescaled or reorders or dependence.conflict.aligned(p, q)
                else:
                    legal = invariant and (loop in self.reduced or (p is None and dependence.kind == "flow"))
                if not legal:
                    self.whole[loop] = f"of {self.analysis.describe(dependence)}"

    def check_repeats(self) -> None:
        """A statement outside a parallel loop runs in each of its tiles, and must give the same result."""
        parallel = {k for k, values in enumerate(self.ranges) if len(values) > 1} - self.reduced
        for loop, reason in unrepeatable(self.analysis, self.uses, self.dependences, parallel):
            self.whole.setdefault(loop, reason)

    def tiled(self, order: Sequence[int]) -> list[int]:
        return [k for k in order if k not in self.whole and len(self.ranges[k]) > 1]

    def check_order(self, order: Sequence[int], may_spill: bool) -> None:
        """Keep a reduced loop whole if it is ordered outside a parallel one, unless it can spill to DDR."""
        tiled = self.tiled(order)
        for place, loop in reversed(list(enumerate(tiled))):
            inner = [self.names[k] for k in tiled[place:] if k not in self.reduced]
            if loop in self.reduced and inner:
                reason = "partial results stay on chip"
                if may_spill and not (reason := unsplittable(self.analysis, self.uses, self.dependences, loop) or ""):
                    self.reduced.remove(loop)
                    self.spilled.add(loop)
                else:
                    self.whole[loop] = f"it is a reduction, ordered outside {inner[0]}, and {reason}"
        stepped: list[int] = []
        for loop in (k for k in self.tiled(order) if k in self.reduced):
            for index in (i for i in self.indices if loop in self.uses[i]):
                reduces = self.reduces[index]
                if any(k not in self.uses[index] or (k in reduces and loop not in reduces) for k in stepped):
                    self.whole[loop] = f"it clashes with the reduction along {self.names[stepped[-1]]}"
            if loop not in self.whole:
                stepped.append(loop)

    def find_slots(self, order: Sequence[int]) -> tuple[tuple[int, ...], dict[int, int]]:
        """Return the stepped loops, and the earliest slot of each statement among them."""
        incoming = defaultdict(list)
        for dependence in self.dependences:
            if dependence.source.statement != dependence.sink.statement:
                incoming[dependence.sink.statement].append(dependence)
        while True:
            stepped = tuple(k for k in self.tiled(order) if k in self.reduced)
            last = 2 * len(stepped)
            slots: dict[int, int] = {}
            for index in self.indices:
                depth = sum(k in self.uses[index] for k in stepped)
                latest = max(incoming[index], key=lambda d: slots[d.source.statement], default=None)
                earliest = slots[latest.source.statement] if latest else 0
                if latest and earliest > last - depth:
                    self.whole[stepped[last - earliest]] = f"of {self.analysis.describe(latest)}"
                    break
                slots[index] = depth if earliest <= depth else last - depth
            else:
                return stepped, slots
