"""Makes a band of statements that lie on no dependence cycle.

Any such statements form a legal band if every loop stays whole, since a tile runs them in a topological
order. So legality is one question per loop, whether it may be tiled, and a loop stays whole unless it may.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from msgspec import structs

from autotile.ir.affine import constant, iterator
from autotile.ir.expr import iterators
from autotile.ir.kernel import Statement
from autotile.ir.ragged import with_groups
from autotile.ir.size import length
from autotile.polyhedral.alignment import align, by_place
from autotile.polyhedral.band import Band, Loop, Member, outer_loops, reordered
from autotile.polyhedral.dependences import Analysis, Dependence
from autotile.polyhedral.online import online_maxima
from autotile.polyhedral.ragged import lengths
from autotile.polyhedral.repetition import covered_reads, unrepeatable, unsplittable


def acyclic_band(
    analysis: Analysis,
    indices: Sequence[int],
    depth: int,
    dependences: Sequence[Dependence],
    pinned_order: Sequence[str] = (),
    may_spill: bool = False,
    products: Sequence[int] = (),
    stretched: bool = False,
) -> Band:
    """Return the band of the statements `indices`, which are in a topological order of `dependences`.

    With `products` the band is mixed, and tiles only the loops that all of those statements have.
    If it is `stretched`, the statements share their loops by place, whatever the length of the outermost.
    """
    return _Nest(analysis, indices, depth, dependences, products, stretched).band(pinned_order, may_spill)


def stepwise_band(
    analysis: Analysis, indices: Sequence[int], depth: int, pinned_order: Sequence[str], products: Sequence[int]
) -> Band | None:
    """Return a mixed band for a recurrence that only its outermost loop carries, or None if it is not one.

    That loop runs one value at a time, inside the parallel loops, like a reduction whose result is the state.
    """
    statements = [analysis.statements[index] for index in indices]
    if len({(s.nest[depth:][:1], s.ranges[depth:][:1]) for s in statements}) > 1 or any(s.ragged for s in statements):
        return None
    within = analysis.dependences(indices, depth + 1)
    if any(d.kind != "reduction" and d.source.statement >= d.sink.statement for d in within):
        return None
    passed = {analysis.access(d.sink).tensor for d in within}
    nest = _Nest(analysis, indices, depth, within, products, False, {s.write.tensor for s in statements} - passed)
    steps = {loops.get(depth) for loops in nest.loops.values()}
    if len(steps) > 1 or (step := steps.pop()) is None or length(nest.ranges[step]) == 1:
        return None
    every = analysis.dependences(indices, depth, relax=False)
    scratch = _scratch(analysis, indices, within)
    crossing = (d for d in every if not d.conflict.aligned(depth, depth))
    carried = tuple(d for d in crossing if analysis.access(d.sink).tensor not in scratch)
    nest.step_through(step, carried, products)
    band = nest.band(pinned_order, False)
    if band.stepped[:1] != (step,) or band.online:
        return None
    loops = (structs.replace(loop, kind="sequential") if k == step else loop for k, loop in enumerate(band.loops))
    return structs.replace(band, loops=tuple(loops), carried=carried, stepwise=frozenset([step]))


def _scratch(analysis: Analysis, indices: Sequence[int], within: Sequence[Dependence]) -> set[str]:
    """Return the temporaries that only these statements use, and of which each step writes all that it reads."""
    covered, statements = covered_reads(analysis, within), analysis.statements
    accesses = (((index, n), access) for index in indices for n, access in enumerate(statements[index].accesses))
    lasting = {access.tensor for reference, access in accesses if access.reads and reference not in covered}
    written = {statements[index].write.tensor for index in indices} - lasting
    temporaries = (name for name in written if analysis.kernel.tensors[name].role == "temporary")
    return {name for name in temporaries if analysis.readers[name] <= set(indices)}


def _reduced_on_chip(statement: Statement, mixed: bool) -> frozenset[int]:
    """Only a mixed band needs to send a sum off in every tile. Any other can order its loops to suit the sum."""
    return statement.reduced - statement.atomic if mixed and statement.atomic else statement.reduced


class _Nest:
    def __init__(
        self,
        analysis: Analysis,
        indices: Sequence[int],
        depth: int,
        dependences: Sequence[Dependence],
        products: Sequence[int],
        stretched: bool,
        states: Collection[str] = (),
    ) -> None:
        self.analysis, self.indices, self.dependences = analysis, indices, dependences
        self.depth, self.mixed, self.stretched = depth, bool(products), stretched
        matching = sorted(indices)  # loops are matched in the source's order
        statements = [analysis.statements[index] for index in matching]
        alignment = by_place(statements, depth) if stretched else align(statements, depth, states)
        self.names, self.ranges = alignment.names, alignment.ranges
        self.loops = dict(zip(matching, alignment.loops, strict=True))
        # Per statement, from each band loop of more than one iteration to the statement's iterator.
        self.uses = {
            index: {loop: k for k, loop in self.loops[index].items() if length(self.ranges[loop]) > 1}
            for index in indices
        }
        self.reduces = {
            index: {loops[k] for k in _reduced_on_chip(analysis.statements[index], self.mixed) if k in loops}
            for index, loops in self.loops.items()
        }
        self.reduced = set().union(*self.reduces.values())
        self.spilled: set[int] = set()
        self.whole: dict[int, str] = {}
        for widest in products or [matching[alignment.widest]]:
            for loop, values in enumerate(self.ranges):
                if length(values) > 1 and loop not in self.uses[widest]:
                    self.whole.setdefault(loop, f"{analysis.statements[widest].name} is not inside it")
        self.online = list(online_maxima(analysis, indices, self.loops))

    def band(self, pinned_order: Sequence[str], may_spill: bool) -> Band:
        order = reordered(self.default_order(), self.names, pinned_order)
        self.check_dependences(self.dependences)
        self.check_repeats()
        self.check_order(order, may_spill)
        stepped, slots = self.find_slots(order)
        loops = [
            Loop(name, r.start, length(r), "reduced" if k in self.reduced else "parallel", self.whole.get(k))
            for k, (name, r) in enumerate(zip(self.names, self.ranges, strict=True))
        ]
        loops = [structs.replace(loop, spilled=True) if k in self.spilled else loop for k, loop in enumerate(loops)]
        members = tuple(self._member(index, slots[index]) for index in sorted(self.indices, key=slots.__getitem__))
        for member in members:
            band_loop = self.loops[member.index]
            for bound in (bound for bound in member.statement.ragged if bound.loop in band_loop):
                if not loops[k := band_loop[bound.loop]].ragged:
                    sampled = lengths(self.analysis, member.statement, bound)
                    loops[k] = structs.replace(loops[k], ragged=bound.renumbered(member.iterators), lengths=sampled)
        outer = outer_loops([member.statement for member in members], self.depth)
        online = tuple(maximum for maximum in self.online if maximum.loop in stepped)
        parts = tuple(loops), order, stepped, outer, members, tuple(self.dependences)
        return Band(*parts, online=online, mixed=self.mixed, stretched=self.stretched)

    def _member(self, index: int, slot: int) -> Member:
        statement, band_loop, count = self.analysis.statements[index], self.loops[index], len(self.names)
        places = [iterator(count + k) for k in range(self.depth)]
        places += [
            iterator(band_loop[k]) if k in band_loop else constant(statement.ranges[k].start)
            for k in range(self.depth, len(statement.loops))
        ]
        rows = {loop: iterator(k) for k, loop in band_loop.items()}
        return Member(index, statement, tuple(places), tuple(map(rows.get, range(count))), slot)

    def step_through(self, loop: int, carried: Sequence[Dependence], products: Sequence[int]) -> None:
        """Run a loop in order. What it carries must stay within one tile of each of the others."""
        self.reduced.add(loop)
        self.check_dependences(carried)
        for dependence in carried:  # a state that tiles share, or repeat, would be stepped by each of them
            ends = (self.uses[dependence.source.statement], self.uses[dependence.sink.statement])
            for other in (k for k in range(len(self.names)) if k not in self.reduced and not all(k in e for e in ends)):
                self.whole.setdefault(other, f"of {self.analysis.describe(dependence)}")
        for index in products:  # each step finishes one product before the next reads it
            for other in self.reduced.intersection(self.uses[index]) - self.reduces[index]:
                self.whole.setdefault(other, f"{self.analysis.statements[index].name} has results along it")
        self.whole.pop(loop, None)
        for reduces in self.reduces.values():
            reduces.discard(loop)

    def default_order(self) -> list[int]:
        """Reduced loops go last, and of those, the ones that more statements are inside go first."""

        def place(loop: int) -> tuple[bool, int]:
            reduced = loop in self.reduced
            return reduced, -sum(loop in loops.values() for loops in self.loops.values()) if reduced else 0

        return sorted(range(len(self.names)), key=place)

    def check_dependences(self, dependences: Sequence[Dependence]) -> None:
        """A dependence must stay within one tile, or pass through a value that the loop does not index."""
        early = {(online.maximum, reader, online.loop) for online in self.online for reader in online.readers}
        for dependence in dependences:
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
        parallel = {k for k, values in enumerate(self.ranges) if length(values) > 1} - self.reduced
        for loop, reason in unrepeatable(self.analysis, self.uses, self.dependences, parallel):
            self.whole.setdefault(loop, reason)

    def tiled(self, order: Sequence[int]) -> list[int]:
        return [k for k in order if k not in self.whole and length(self.ranges[k]) > 1]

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
