"""Finds the blocks that decide whether a tile sees what another has stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import product

from autotile.frontends.triton.dataflow import movers
from autotile.frontends.triton.symbols import Atom, Int, Point, atoms, block, blocks_in, of_atom, substitute
from autotile.frontends.triton.trace import Access, Trace


def hazards(trace: Trace, point: Point, extent: Callable[[str], int]) -> Iterator[tuple[str, str]]:
    """Yield such blocks, each with why. `extent` gives the most that a block's tiles cover together."""
    stores = [access for access in trace.accesses if access.kind != "load"]
    for store, other in product(stores, trace.accesses):
        commute = store.kind == other.kind and store.kind in ("add", "max", "min")
        if other is store or other.tensor.name != store.tensor.name or commute:
            continue
        shared = {loop.counter for loop in store.loops if loop in other.loops}
        ours, theirs = _address(store, shared), _address(other, shared)
        for name in sorted(_moved(trace, ours, shared) | _moved(trace, theirs, shared)):
            if not _apart(name, ours, theirs, point, extent):
                lines = f"line {other.place.line} may touch what line {store.place.line} stores"
                yield name, f"{lines} in another tile of {store.tensor.name}"


def _address(access: Access, shared: set[Atom]) -> Int:
    """Return it at the start of the loops that are its own, with its lanes named by their lengths."""
    lanes = (each for each in atoms(access.address, "lane") if each.key < len(access.shape))
    named: dict[Atom, Int] = {each: of_atom(Atom("lane", key=access.shape[-1 - each.key])) for each in lanes}
    return substitute(access.address, named | dict.fromkeys(atoms(access.address, "counter") - shared, 0))


def _moved(trace: Trace, address: Int, shared: set[Atom]) -> set[str]:
    """Return the blocks whose tiles these loops go through."""
    of_loops = (trace.loops[counter].blocks for counter in shared.intersection(atoms(address)))
    moved = {name for name, counter in movers(address) if counter in shared}.union(*of_loops)
    return moved & blocks_in(address, *(each.key for each in atoms(address, "lane")))


def _change(value: Int, point: Point, atom: Atom, to: int = 1) -> int:
    """Return what it gains as a lane or a counter goes from 0 `to` there."""
    blocks = {each: size for each, size in point.items() if each.op == "block"}  # and not what it has cached
    return int(Point({**blocks, atom: to}, point.data)(value) - Point(blocks, point.data)(value))


def _apart(name: str, ours: Int, theirs: Int, point: Point, extent: Callable[[str], int]) -> bool:
    """Whether two elements that the block could put into different tiles are never the same."""
    lanes = {each for each in atoms(ours, "lane") if name in blocks_in(each.key)}
    if (difference := ours - theirs) == 0:
        return True
    if name in blocks_in(difference) or any(name in blocks_in(each.key) for each in atoms(difference, "lane")):
        return False

    def length(lane: Atom) -> int:
        return int(min([point(lane.key), *map(extent, blocks_in(lane.key))]))

    counters, unit = atoms(ours, "counter"), Point({**point, block(name): 1}, point.data)
    steps = [_change(ours, point, each) for each in lanes] or [_change(ours, unit, each) for each in counters]
    stride, offset = min(map(abs, filter(None, steps)), default=0), abs(first := int(point(difference)))
    spread = [_change(difference, point, each, length(each) - 1) for each in atoms(difference, "lane")]
    farthest = max(abs(first + sum(min(n, 0) for n in spread)), abs(first + sum(max(n, 0) for n in spread)))
    if atoms(difference, "counter") or not stride:
        return False
    if farthest < stride:
        return True
    reach = stride * extent(name)
    pitches = (abs(_change(ours, point, each)) for each in (*counters, *atoms(ours, "lane")))
    pitch = min((each for each in pitches if each >= reach), default=math.inf)
    return not any(spread) and (offset % pitch == 0 or reach <= offset % pitch <= pitch - reach)
