"""Software pipelining: part of a loop's body runs one iteration ahead of the rest, in the buffers' other copies.

    early(start)                    # the prologue
    for k in range(start, stop):    # the steady state
        if k + 1 < stop:            # the last iteration drains the pipeline
            early(k + 1)
        rest(k)

The early part is the loads into buffers with several copies and, in a mixed band, the first stages.

The nest uses only the first copy of each buffer. Here a counter of turns picks the copy, since a loop's own variable
would skip at tails.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile

from msgspec import structs

from autotile.ir.affine import ZERO, Affine, constant, iterator
from autotile.ir.builder import unique
from autotile.ir.expr import apply, literal
from autotile.ir.tile_program import Band, Body, Copy, For, If, Instruction, Let, Matmul, Node, TileProgram, nodes
from autotile.lower.accesses import (
    Access,
    Accesses,
    contested,
    each_band,
    instructions,
    mapped,
    substituted,
    trips_of,
    vector_core_of,
)

_MOST_COPIES = 8  # of a buffer that are used. No chip has an event id for each of more


def pipeline(program: TileProgram) -> TileProgram:
    return each_band(program, lambda band: _Pipeline(band).band)


class _Pipeline:
    def __init__(self, band: Band) -> None:
        buffers = {name: structs.replace(b, copies=min(b.copies, _MOST_COPIES)) for name, b in band.buffers.items()}
        band = structs.replace(band, buffers=buffers)
        self.accesses, self.buffers, self.stages = Accesses(band), band.buffers, band.stages
        self.names = list(band.variables)
        self.counters: dict[int, int] = {}  # by the id of the loop or condition whose runs it counts
        self.turns = {name: self._counter(around) for name, around in _homes(band).items()}
        self.on_cube = {self._stage(node) for node, _ in band.instructions() if isinstance(node, Matmul)}
        products = (node for node, _ in band.instructions() if isinstance(node, Matmul))
        self.relayed = {v.buffer for node in products for v in node.views if buffers[v.buffer].copies == 1}
        self.ordered = contested(a for node in band.body for a in self.accesses.of(node)) - band.buffers.keys()
        starts = [Let(variable=counter, value=constant(-1)) for counter in self.counters.values()]
        self.band = structs.replace(band, variables=tuple(self.names), body=(*starts, *self._rewritten(band.body)))

    def _counter(self, around: Sequence[For | If]) -> Affine:
        """Return the turn of the buffers that move on in the last of these."""
        if not around:
            return ZERO
        if id(around[-1]) not in self.counters:
            loop = next(node for node in reversed(around) if isinstance(node, For))
            self.counters[id(around[-1])] = len(self.names)
            self.names.append(unique(self.names[loop.variable].removesuffix("_tile") + "_turn", set(self.names)))
        return iterator(self.counters[id(around[-1])])

    def _rewritten(self, body: Body) -> Iterator[Node]:
        for node in body:
            if isinstance(node, Instruction):
                views = (structs.replace(view, turn=self.turns.get(view.buffer, ZERO)) for view in node.views)
                yield structs.replace(node, views=tuple(views))
            elif isinstance(node, For | If):
                yield from self._counted(node)
            else:
                yield node

    def _counted(self, node: For | If) -> Sequence[Node]:
        body, counter = tuple(self._rewritten(node.body)), self.counters.get(id(node))
        if counter is None:
            return [structs.replace(node, body=body)]
        count: Node = Let(variable=counter, value=iterator(counter) + 1)
        if isinstance(node, For) and (core := vector_core_of(node)):  # each of them takes a piece in the same turn
            return [structs.replace(node, body=(If(condition=apply("eq", core, ZERO), body=(count,)), *body))]
        node = structs.replace(node, body=(count, *body))
        return self._skewed(node, counter) if isinstance(node, For) and trips_of(node) not in (0, 1) else [node]

    def _skewed(self, loop: For, counter: int) -> Sequence[Node]:
        """Return the loop with its prologue, or as it is if nothing can run ahead."""
        body, turn = loop.body, iterator(counter)
        values, unknown = _next_values(loop, counter)
        touched = [self.accesses.of(node) for node in body]

        def movable(wanted: set[int]) -> set[int]:
            wanted = {n for n in wanted if unknown.isdisjoint(_variables(body[n]))}
            wanted = {n for n in wanted if self.ordered.isdisjoint(a.name for a in touched[n])}
            return _independent(wanted, touched, turn, self.relayed)

        filling = {n for n, node in enumerate(body) if isinstance(node, Copy) and touched[n][0].turn == turn}
        place = next(n for n, node in enumerate(body) if not isinstance(node, Let))
        if not movable(stages := self._first_stages(body)) >= stages > set():
            stages = set()
        # A load of what an early stage makes would hold its pipe until that stage is over.
        made = {access.name for n in stages for access in touched[n] if access.writes}
        early = movable(stages | {n for n in filling if made.isdisjoint(access.name for access in touched[n])})
        # A load that runs ahead waits for its copy to be free, so it must not hold up a load that is needed sooner.
        for n, node in enumerate(() if stages else body):
            pipes = {copy.pipe for copy in instructions([node]) if self._loads(copy) and n not in early}
            if behind := {k for k in early if touched[k][0].pipe in pipes}:
                early, place = (early, n + 1) if isinstance(node, Copy) else (movable(early - behind), place)
        if not early:
            return [loop]

        work = substituted(tuple(body[n] for n in sorted(early)), values)
        ahead = If(condition=apply("lt", iterator(loop.variable) + 1, loop.stop), body=work, phase="ahead")
        rest = [[node for n, node in enumerate(body) if n not in early and (n >= place) == late] for late in (0, 1)]
        runs = literal(True) if (trips_of(loop) or 0) > 0 else apply("lt", loop.start, loop.stop)
        prologue = If(condition=runs, body=first_iteration(loop, work), phase="prologue")
        return [prologue, structs.replace(loop, body=(*rest[0], ahead, *rest[1]))]

    def _loads(self, node: Instruction) -> bool:
        return isinstance(node, Copy) and node.write.tensor in self.buffers

    def _stage(self, node: Instruction) -> int:
        return sum(first <= node.step for first in self.stages)

    def _first_stages(self, body: Body) -> set[int]:
        """Return the nodes before the last two changes of unit. Without a lead, the units would wait for each other."""
        units = [(self._stage(each) in self.on_cube, n) for n, node in enumerate(body) for each in instructions([node])]
        runs = [{n for _, n in run} for _, run in groupby(units, lambda pair: pair[0])]
        return set().union(*runs[:-2]).difference(*runs[-2:])


def first_iteration(loop: For, ahead: Body) -> Body:
    """Return a loop's prologue, given the work that it does for its next iteration."""
    return substituted(ahead, {loop.variable: loop.start - 1})


def _homes(band: Band) -> dict[str, list[For | If]]:
    """Return the tile loops around all uses of each buffer, with the conditions by which the last deals its jobs."""
    homes: dict[str, list[For | If]] = {}
    for node, around in band.instructions():
        tiled = list(takewhile(lambda outer: isinstance(outer, If) or outer.tiles, around))
        for name in (view.buffer for view in node.views if view.buffer in band.buffers):
            pairs = zip(homes.get(name, tiled), tiled, strict=False)
            homes[name] = [outer for outer, _ in takewhile(lambda pair: pair[0] is pair[1], pairs)]
    for home in homes.values():
        loops = [outer for outer in home if isinstance(outer, For)]
        while home and isinstance(home[-1], If) and not (loops and loops[-1].deals):
            home.pop()
    return homes


def _next_values(loop: For, counter: int) -> tuple[dict[int, Affine], set[int]]:
    """Return what the body's variables will hold in the next iteration, and the variables for which that is unknown."""
    values = {k: iterator(k) + 1 for k in (loop.variable, counter)}
    unknown: set[int] = set()
    sets = Counter(node.variable for node, _ in nodes(loop.body) if isinstance(node, Let))
    for let in (node for node in loop.body if isinstance(node, Let) and node.variable != counter):
        value = let.value
        if (
            isinstance(value, Affine)
            and sets[let.variable] == 1
            and value.iterators.isdisjoint({let.variable, *unknown})
        ):
            values[let.variable] = substituted(value, values)
        else:
            unknown.add(let.variable)
    return values, unknown


def _variables(node: Node) -> set[int]:
    found: set[int] = set()

    def note(value: Affine) -> Affine:
        found.update(value.iterators)
        return value

    mapped(node, note)
    return found


def _independent(wanted: set[int], touched: Sequence[Sequence[Access]], turn: Affine, relayed: set[str]) -> set[int]:
    """Return the most of the wanted nodes that can run an iteration before the others.

    They may only hand data forward to the others, in buffers that move on to another copy with each `turn`.
    Products take turns at the bytes of the `relayed` buffers in any order.
    """
    users = defaultdict(list)
    for n, accesses in enumerate(touched):
        for access in accesses:
            users[access.place].append((n, access))

    def clash(n: int, access: Access, k: int, other: Access) -> bool:
        if access.name != other.name:  # they share bytes at different times
            return access.pipe.name != other.pipe.name and not {access.name, other.name} <= relayed
        return (access.writes or other.writes) and not (access.turn == turn and n < k)

    while stuck := {
        n for n in wanted for a in touched[n] if any(k not in wanted and clash(n, a, k, b) for k, b in users[a.place])
    }:
        wanted = wanted - stuck
    return wanted
