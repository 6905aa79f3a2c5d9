"""An access as boxes of elements: a first address, a stride for each lane, and the bounds that its mask sets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from autotile.frontends.triton.symbols import (
    Atom,
    Int,
    Point,
    atoms,
    block,
    blocks_in,
    conjuncts,
    lane,
    of_atom,
    rewritten,
    slopes,
    substitute,
    terms,
)
from autotile.frontends.triton.trace import Access, Trace


class Bound(NamedTuple):
    """`rest + slope * lane < 0`."""

    place: int
    slope: int
    rest: Int


class Boxes(NamedTuple):
    """Lanes are numbered from the last dimension."""

    access: Access
    base: Int
    strides: dict[int, Int]  # of the lanes that move the address or are bounded
    bounds: list[Bound]
    conditions: list[Int]  # on whole boxes

    def length(self, place: int) -> Int:
        return self.access.shape[-1 - place]


def at(trace: Trace, blocks: Mapping[str, Any], sample: int) -> Point:
    """Return a point at which a number from a tensor is `sample`, or a multiple if it lies further on in it."""

    def data(atom: Atom) -> int:
        access = trace.data[atom.key].access
        further = terms(access.address).get(frozenset(), 0) if access else 0
        return sample * (1 + max(min(further, 2), -1))

    return Point({block(name): value for name, value in blocks.items()}, data)


def boxes_of(trace: Trace, access: Access) -> Boxes:
    """An address that is not linear in its lanes is replaced by what it is computed from, which covers as much."""
    limits: list[Int] = []  # each is negative
    address = _straightened(trace, access.address, limits)
    limits = limits if access.kind in ("load", "store") else []  # an atomic store counts each time
    conditions: list[Int] = []
    for atom in conjuncts(access.mask):
        condition = of_atom(atom)
        if atoms(condition, "lane"):
            limits += atom.args if atom.op == "negative" else ()
        elif trace.blocks_behind(condition) or not atoms(condition, "data"):
            conditions.append(condition)
    bounds = list(filter(None, map(_bound, limits)))
    strides = dict.fromkeys((bound.place for bound in bounds), 0) | dict(slopes(address))
    strides = {place: _without_lanes(stride) for place, stride in strides.items() if place < len(access.shape)}
    return Boxes(access, _without_lanes(address), strides, [b for b in bounds if b.place in strides], conditions)


def _without_lanes(value: Int) -> Int:
    return substitute(value, dict.fromkeys(atoms(value, "lane"), 0))


def _straightened(trace: Trace, value: Int, limits: list[Int]) -> Int:
    quotients = {atom.args[0] for atom in atoms(value, "floordiv")}

    def straight(atom: Atom) -> Int | None:
        moving = [arg for arg in atom.args if atoms(arg, "lane")]
        if not moving:
            return None
        if atom.op == "data":
            return _straightened(trace, _origin(trace, atom), [])
        if atom.op == "select":
            limits.extend(each.args[0] for each in conjuncts(atom.args[0]) if each.op == "negative")
            moving = [arg for arg in atom.args[1:] if atoms(arg, "lane")] or [0]
        elif atom.op == "mod" and atom.args[0] not in quotients:  # the lanes beyond go over the same elements again
            limits.append(atom.args[0] - atom.args[1])
        elif atom.op == "min" and len(moving) == 1:
            limits.append(2 * moving[0] - sum(atom.args) - 1)
        return 0 if atom.op in ("negative", "zero") else rewritten(moving[0], straight)

    return rewritten(value, straight)


def _origin(trace: Trace, atom: Atom) -> Int:
    """Return the elements that a tile of integers stands for, in the lanes that it has now."""
    tile = trace.data[atom.key]
    places = [place for place, length in enumerate(reversed(tile.shape)) if length != 1]
    starts = (tile.flow.dims[-1 - place].origin or 0 if tile.flow else 0 for place in places)
    found = tile.access.address if tile.access else sum(starts) + sum(of_atom(lane(place)) for place in places)
    return substitute(found, dict(zip(map(lane, places), atom.args, strict=True)))


def _bound(limit: Int) -> Bound | None:
    """Return the bound on the lane with the longest step. None if it tells a tile's elements apart in another way."""
    for monomial, coefficient in terms(limit).items():
        if [(atom.op, power) for atom, power in monomial] == [("floordiv", 1)] and coefficient == 1:
            ((quotient, _),) = monomial
            if atoms(quotient.args[0], "lane"):
                limit = quotient.args[0] + (limit - of_atom(quotient)) * quotient.args[1]
    steps = dict(slopes(limit))
    if any(atoms(arg, "lane") for atom in atoms(limit) for arg in atom.args) or not steps:
        return None
    if not all(isinstance(step, int) for step in steps.values()):
        return None
    (place, slope), *others = sorted(steps.items(), key=lambda item: -abs(item[1]))  # type: ignore[arg-type]
    assert isinstance(slope, int)
    return None if others and others[0][1] in (slope, -slope) else Bound(place, slope, _without_lanes(limit))


class Extent(NamedTuple):
    """The length of something that a block cuts into tiles."""

    length: Int
    masked: bool


def extents(trace: Trace, every: list[Boxes], name: str) -> Iterator[Extent]:
    """Yield those that bound its lanes, and those that it divides, for the first tile of everything."""
    cutting = block(name)

    def first(value: Int) -> Int:
        return substitute(value, dict.fromkeys(atoms(value, "counter"), 0) | {cutting: 1})

    for boxes in every:
        for place, slope, rest in boxes.bounds:
            if slope > 0 and name in blocks_in(boxes.length(place)):
                yield Extent(_quotient(slope - 1 - first(rest), slope), True)
    for value in (*(loop.trips for loop in trace.loops.values()), *trace.guards, *trace.required):
        for atom in atoms(value):
            if atom.op in ("floordiv", "mod") and atom.args[1] == of_atom(cutting):
                yield Extent(first(atom.args[0]), False)


def _quotient(a: Int, b: int) -> Int:
    return a if b == 1 else of_atom(Atom("floordiv", (a, b)))
