"""Follows how each value depends on the way in which the blocks cut the work.

A value is free of that if its lanes stand for the same elements throughout, its padding reaches no reduction, and
each reduction over several tiles is finished before its result is used. Anything else *spoils* those blocks.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from autotile.errors import Position
from autotile.frontends.triton.padding import IDENTITIES, Pad, padded
from autotile.frontends.triton.partials import Flow, Fold, Kind, Lanes, Part, fold_after, kind_after, plain
from autotile.frontends.triton.symbols import (
    Atom,
    Int,
    Monomial,
    atoms,
    blocks_in,
    conjuncts,
    is_static,
    lane,
    of_atom,
    of_terms,
    rewritten,
    slopes,
    substitute,
    terms,
)
from autotile.frontends.triton.trace import Loop, Shape, Tile, Trace
from autotile.ir.dtypes import bool_
from autotile.ir.expr import COMPARISONS, EXPONENTIALS

FOLDED = of_atom(Atom("folded"))  # as an origin: each lane has taken in one element of every tile


def origins(value: Int, shape: Shape) -> tuple[dict[int, Int], Int]:
    """Return the origin of each lane, by dimension from the last, and all else that the value has as one sum."""
    found: dict[int, dict[Monomial, int]] = {}
    steps = {place: step for place, step in slopes(value) if isinstance(step, int)}
    rest: list[Int] = []
    for monomial, coefficient in terms(value).items():
        factors = [atom for atom, _ in monomial]
        if any(atom.op == "lane" or (atom.op != "data" and _has_lanes(atom)) for atom in factors):
            for arg in (arg for atom in factors for arg in atom.args):
                inner, others = origins(arg, shape)
                found = {place: dict(terms(origin)) for place, origin in inner.items()} | found
                rest.append(others)
            rest += [of_atom(atom) for atom in factors if atom.op != "lane" and not _has_lanes(atom)]
            continue
        names = {atom.key for atom in factors if atom.op == "block"}
        moved = [p for p, step in steps.items() if names & blocks_in(shape[-1 - p]) and coefficient % step == 0]
        if moved:
            place = max(moved, key=lambda p: abs(steps[p]))
            found.setdefault(place, {})[monomial] = coefficient // steps[place]
        else:
            rest.append(of_terms({monomial: 1}))
    return dict.fromkeys(steps, 0) | {place: of_terms(each) for place, each in found.items()}, sum(rest)


def _has_lanes(atom: Atom) -> bool:
    return any(atoms(arg, "lane") for arg in atom.args)


def movers(value: Int) -> frozenset[Part]:
    """Return the blocks that are multiplied by a counter, each with that."""
    return frozenset(
        (atom.key, counter)
        for monomial in terms(value)
        for atom, _ in monomial
        if atom.op == "block"
        for counter in atoms(of_terms({monomial: 1}), "counter")
    )


def _blocks_moving(value: Int | None) -> set[str]:
    parts = (value or 0, *(arg for atom in atoms(value or 0) for arg in atom.args))
    return {name for part in parts for name, _ in movers(part)}


def bounds_above(mask: Int, place: int) -> bool:
    """Whether the mask fails from some lane on."""
    rising = (dict(slopes(atom.args[0])).get(place) for atom in conjuncts(mask) if atom.op == "negative")
    return any(isinstance(step, int) and step > 0 for step in rising)


def _spoiling(blocks: Iterable[str], cause: str, place: Position) -> frozenset[tuple[str, str]]:
    return frozenset((name, f"line {place.line} {cause}") for name in blocks)


class Dataflow:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._scans: dict[Tile, list[Tile]] = {}  # by the carried value that is added to them
        self._masks: set[Int] = set()  # the conditions that bound some access

    def masking(self, mask: Int) -> None:
        self._masks.update(map(_along_any_lane, conjuncts(mask)))

    def of(self, tile: Tile) -> Flow:
        """Return its flow, which an index gets only once it is used as a value."""
        if tile.flow or tile.index is None:
            return tile.flow or Flow()
        value, constant = tile.index, float(tile.index) if isinstance(tile.index, int) else None
        if tile.dtype == bool_:  # the check of the accesses covers their masks
            value = sum(of_atom(atom) for atom in conjuncts(value) if _along_any_lane(atom) not in self._masks)
        for counter in atoms(value, "counter").intersection(self.trace.loops):  # a loop's variable is one origin
            start = self.trace.loops[counter].start
            value -= start if blocks_in(start) - blocks_in(*tile.shape) and _has_terms(value, start) else 0
        found, rest = origins(value, tile.shape)
        places = range(len(tile.shape))[::-1]
        pads = (
            self._pad_of_mask(tile.index, p) if tile.dtype == bool_ and constant is None else constant for p in places
        )
        cause = "computes with the block itself, or with the number of a tile"
        spoiled = _spoiling(
            self.trace.blocks_behind(rewritten(rest, self._row_of_tiles)), cause, tile.place
        ) | self.unfinished(tile.index)
        return Flow(tuple(map(Lanes, map(found.get, places), pads)), constant, spoiled=spoiled)

    def _row_of_tiles(self, atom: Atom) -> int | None:
        """Where rows and their tiles share one counter, its quotient by the tiles in a row is free of the blocks."""
        for loop in self.trace.loops.values() if atom.op == "floordiv" and is_static(atom.args[1]) else ():
            total, (value, count) = loop.trips if loop.stop is None else loop.stop, atom.args
            if loop.counter in atoms(value) and not blocks_in(value) and len(terms(count)) == 1:
                rows = substitute(total, {each: 1 for factor in terms(count) for each, _ in factor})
                if isinstance(rows, int) and rows * count == total * sum(terms(count).values()):
                    return 0
        return None

    @staticmethod
    def _pad_of_mask(mask: Int, place: int) -> Pad:
        if bounds_above(mask, place):
            return 0.0
        (first, *others) = conjuncts(mask)
        beyond = not others and first.op == "negative" and atoms(mask, "lane") == {lane(place)}
        return 1.0 if beyond and isinstance(dict(slopes(first.args[0])).get(place), int) else None

    def unfinished(self, value: Int) -> frozenset[tuple[str, str]]:
        """Return what the data in an address, a bound or a condition spoils."""
        tiles = (self.trace.data[atom.key] for atom in atoms(value, "data"))
        return frozenset().union(*(used(tile.flow, "steers the kernel by", tile.place) for tile in tiles if tile.flow))

    def elementwise(self, op: str, operands: Sequence[Tile], shape: Shape, place: Position) -> Flow:
        flows = [self.of(operand) for operand in operands]
        if op == "cast":
            return flows[0]
        if op == "add":
            flows = self._completed(operands, flows)
            if len(flows) == 1:
                return flows[0]
        spoiled, dims = frozenset().union(*(flow.spoiled for flow in flows)), []
        for back in range(len(shape), 0, -1):
            each = [_lanes(flow, tile, back, op) for flow, tile in zip(flows, operands, strict=True)]
            origin, clash = _common(each, shape[-back], place)
            fold = fold_after(op, each) if origin == FOLDED else None
            dims.append(Lanes(origin, padded(op, [lanes.pad for lanes in each]), any(n.tail for n in each), fold))
            names = blocks_in(shape[-back]) if origin == FOLDED and not fold else ()
            spoiled |= clash | _spoiling(names, "computes with each lane's partial result", place)
        known = [flow.constant for flow in flows]
        constant = None if None in known else padded(op, known)
        positive = op in ("abs", "sqrt", *EXPONENTIALS, *COMPARISONS) or (op == "mul" and operands[0] is operands[1])
        positive |= op in ("add", "mul", "div", "max", "select") and all(map(_is_positive, flows[op == "select" :]))
        found = Flow(tuple(dims), constant, spoiled=spoiled, positive=positive)
        if not (parts := frozenset().union(*(flow.parts for flow in flows))):
            return found
        kind, shift = kind_after(op, operands, flows)
        if not kind:
            return found._replace(spoiled=spoiled | used(Flow(parts=parts), "computes with", place))
        return found._replace(parts=parts, kind=kind, shift=shift, cumulative=any(flow.cumulative for flow in flows))

    def _completed(self, operands: Sequence[Tile], flows: list[Flow]) -> list[Flow]:
        """A tile's scan is made whole by what the loop carries, and a position within a tile by the tile's origin."""
        for lacking, other in ((0, 1), (1, 0)):
            lacks, index = flows[lacking].lacks, operands[other].index
            carries = lacks == "carry" and plain(operands[other]).op == "carried"
            if carries:
                self._scans.setdefault(plain(operands[other]), []).append(plain(operands[lacking]))
            shifts = not isinstance(lacks, str | None) and index is not None and not blocks_in(index - lacks)
            if carries or (shifts and not operands[other].flow):
                kept = frozenset(entry for entry in flows[lacking].spoiled if not entry[1].endswith(_WITHIN))
                pair = flows[lacking]._replace(spoiled=kept, lacks=None), Flow(flows[other].dims)
                return [pair[lacking], pair[other]] if carries else [pair[0]]
        return flows

    def reduced(self, op: str, tile: Tile, axes: Sequence[int], place: Position) -> Flow:
        """`op` has an identity, or else is `argmax`, `argmin` or `other`."""
        flow, base = self.of(tile), op.removeprefix("arg")
        parts, spoiled, lacks = flow.parts, flow.spoiled, None
        for axis in axes:
            lanes, names = flow.dims[axis], blocks_in(tile.shape[axis])
            pad = -math.inf if base == "max" and flow.positive and lanes.pad == 0 else lanes.pad
            spoiled |= self._padding(lanes._replace(pad=pad), IDENTITIES.get(base, math.nan), names, place)
            moved = movers(lanes.origin or 0)
            parts |= moved
            if lanes.origin and (op != base or not moved) and lanes.fold != op.replace("add", "sum"):
                spoiled, lacks = spoiled | _spoiling(names, f"reduces {_WITHIN}", place), lanes.origin
        rising = all(_rises(flow.dims[axis]) for axis in axes)
        kind = _REDUCTIONS.get(op) if rising or op == base else None
        if not kind or flow.kind not in (None, kind, "weight" if kind == "sum" else None):
            parts, spoiled = frozenset(), spoiled | used(Flow(parts=parts), "reduces", place)
        others = (
            blocks_in(n) for k, n in enumerate(tile.shape) if k not in axes and flow.dims[k].fold not in (None, kind)
        )
        spoiled |= _spoiling(frozenset().union(*others), "reduces each lane's partial result", place)
        same = (lanes if lanes.pad == 0 or base in ("max", "min") else lanes._replace(pad=None) for lanes in flow.dims)
        dims = tuple(lanes for axis, lanes in enumerate(same) if axis not in axes)
        return Flow(
            dims,
            None,
            parts,
            kind if parts else None,
            False,
            spoiled,
            lacks,
            flow.positive,
            flow.shift if parts else None,
        )

    def scanned(self, op: str, tile: Tile, axis: int, reverse: bool, place: Position) -> Flow:
        flow = self.of(tile)
        lanes, names, spoiled = flow.dims[axis], blocks_in(tile.shape[axis]), used(flow, "scans", place)
        self.trace.reduced |= names
        spoiled |= self._padding(lanes, IDENTITIES.get(op, math.nan), names, place) if reverse else set()
        spoiled |= _spoiling(names if lanes.origin else (), f"scans {_WITHIN}", place)
        dims = tuple(each._replace(pad=None) for each in flow.dims)
        in_order = lanes.origin and lanes.origin != FOLDED and _rises(lanes) != reverse
        return Flow(dims, spoiled=spoiled, lacks="carry" if in_order and op == "add" else None)

    def product(self, left: Tile, right: Tile, place: Position) -> Flow:
        a, b = self.of(left), self.of(right)
        summed, names = (a.dims[-1], b.dims[-2]), blocks_in(left.shape[-1])
        origin, spoiled = _common(summed, left.shape[-1], place)
        terms = Lanes(origin, padded("mul", [lanes.pad for lanes in summed]), any(lanes.tail for lanes in summed))
        spoiled |= a.spoiled | b.spoiled | self._padding(terms, 0, names, place)
        spoiled |= _spoiling(names if origin and not movers(origin) else (), f"multiplies {_WITHIN}", place)
        for flow in (flow for flow in (a, b) if flow.kind not in (None, "weight")):
            spoiled |= used(flow, "multiplies", place)
        parts = a.parts | b.parts | movers(origin or 0)
        dims = tuple(lanes if lanes.pad == 0 else lanes._replace(pad=None) for lanes in (*a.dims[:-1], b.dims[-1]))
        return Flow(dims, None, parts, "sum" if parts else None, spoiled=spoiled, shift=a.shift or b.shift)

    def rearranged(self, tiles: Sequence[Tile], shape: Shape, whole: int, place: Position) -> Flow:
        """Return the flow of an operation that mixes up the lanes of all dimensions but the `whole` first."""
        flows = list(map(self.of, tiles))
        names = blocks_in(*shape[whole:], *(length for tile in tiles for length in tile.shape[whole:]))
        spoiled = _spoiling(names, "rearranges a tile's lanes", place).union(*(used(f, "takes", place) for f in flows))
        dims = (*(lanes._replace(pad=None) for lanes in flows[0].dims[:whole]), *[Lanes()] * (len(shape) - whole))
        return Flow(dims, spoiled=spoiled)

    def _padding(
        self, lanes: Lanes, identity: float, names: frozenset[str], place: Position
    ) -> frozenset[tuple[str, str]]:
        self.trace.reduced |= names
        if lanes.pad == identity:
            return frozenset()
        for name in names if lanes.tail else ():
            self.trace.exact.setdefault(name, f"line {place.line} reduces the lanes beyond the data too")
        return _spoiling(names if lanes.origin is None else (), "reduces a tile that holds no data", place)

    def entering(self, start: Tile, carried: Tile, loop: Loop) -> Flow:
        """Return the flow of a value at the start of an iteration."""
        flow = self.of(start)
        parts = flow.parts | {(name, loop.counter) for name in loop.blocks}
        dims = tuple(lanes._replace(pad=carried) for lanes in flow.dims)
        return Flow(dims, None, parts, "carried" if parts else None, True, flow.spoiled)

    def leaving(self, last: Tile, carried: Tile | None, loop: Loop, inside: frozenset[Part]) -> Flow:
        """Return the flow of a value after a loop. `inside` has what moves the loop's accesses."""
        flow, place = self.of(last), last.place
        finished = frozenset(part for part in flow.parts if part[1] == loop.counter)
        spoiled, dims = flow.spoiled, list(flow.dims)
        if not (carried and flow.cumulative):
            moving = (blocks_in(lanes.origin or 0) for lanes in dims if loop.counter in atoms(lanes.origin or 0))
            spoiled |= _spoiling(
                {name for name, _ in finished}.union(*moving), "keeps only the last tile's result", place
            )
        elif not flow.is_finishable:
            spoiled |= used(Flow(parts=finished), "carries on", place)
        for scan in self._scans.get(carried, ()) if carried else ():
            if not _totals(last, carried, scan):
                self.keep(_spoiling(blocks_in(scan.shape[scan.axes[0] or 0]), f"scans {_WITHIN}", scan.place))
        for axis, lanes in enumerate(dims if carried else ()):
            assert carried
            names, start = blocks_in(last.shape[axis]), self.of(carried.operands[0]).dims[axis]
            if loop.counter in atoms(lanes.origin or 0):
                for name in names if lanes.tail and lanes.pad is not carried else ():
                    self.trace.exact.setdefault(name, f"line {place.line} takes in the lanes beyond the data too")
                self.trace.reduced |= names
                dims[axis] = Lanes(FOLDED, start.pad, lanes.tail, _fold(flow, self.of(carried.operands[0]), start))
            else:
                dims[axis] = lanes._replace(pad=start.pad if lanes.pad is carried else None)
        # A program's share of the work may itself depend on the block.
        shares = {part for part in inside if finished and part[0] in loop.blocks and part[1].key < loop.counter.key}
        if any(other.stop == loop.start and not blocks_in(other.start) for other in self.trace.loops.values()):
            shares -= movers(loop.start)  # it goes on where a loop from a fixed place has stopped
        parts = (flow.parts - finished).union(shares)
        cumulative = bool(carried and self.of(carried.operands[0]).cumulative)
        kind, shift = (flow.kind, flow.shift) if parts else (None, None)
        return Flow(tuple(dims), None, parts, kind, cumulative, spoiled, None, flow.positive, shift)

    def stored(self, kind: str, value: Tile, at: Sequence[Lanes], shape: Shape, place: Position) -> frozenset[Atom]:
        """Mark the blocks that a store depends on. Return the counters over which an atomic one finishes its value."""
        flow = self.of(value)
        joins = kind != "store" and flow.kind == kind.replace("add", "sum") and not flow.shift
        spoiled = flow.spoiled if joins else used(flow, "stores", place)
        for back, lanes in enumerate(reversed(at), 1):
            spoiled |= _common([lanes, _lanes(flow, value, back, "store")], shape[-back], place)[1]
        self.keep(spoiled)
        return frozenset(counter for _, counter in flow.parts)

    def finish(self) -> None:
        """A loop that ends at a program's own tile covers a staircase, unless a mask makes a triangle of it."""
        if not any(tile.op in COMPARISONS and crosses(tile.operands) for tile in self.trace.tiles):
            for loop in self.trace.loops.values():
                ends = _blocks_moving(loop.stop) - _blocks_moving(loop.start)
                self.keep((name, "a loop ends at a program's own tile, and no mask evens that out") for name in ends)

    def keep(self, spoiled: Iterable[tuple[str, str]]) -> None:
        for name, cause in sorted(spoiled):
            self.trace.kept.setdefault(name, cause)


_WITHIN = "within each tile"
_REDUCTIONS: dict[str, Kind] = {"add": "sum", "max": "max", "min": "min", "argmax": "position", "argmin": "position"}


def _rises(lanes: Lanes) -> bool:
    """Whether later tiles hold later elements."""
    moving = (factor for monomial, factor in terms(lanes.origin or 0).items() if movers(of_terms({monomial: 1})))
    return all(factor > 0 for factor in moving)


def _fold(last: Flow, first: Flow, start: Lanes) -> Fold | None:
    """Return what each lane has after a loop. A sum must start from 0, or the start would count once for each lane."""
    if last.kind == "sum":
        return None if first.constant != 0 and start.fold != "sum" else "weights" if last.shift else "sum"
    return "max" if last.kind == "max" else "min" if last.kind == "min" else None


def _totals(last: Tile, carried: Tile | None, scan: Tile) -> bool:
    """Whether a loop adds to what it carries just the sum of what it scans."""
    added = [plain(operand) for operand in plain(last).operands]
    sums = (each for each in added if each.op == "reduce_add" and each.axes == scan.axes)
    scanned = plain(scan.operands[0])
    return plain(last).op == "add" and carried in added and any(plain(each.operands[0]) is scanned for each in sums)


def used(flow: Flow, verb: str, place: Position) -> frozenset[tuple[str, str]]:
    """Return what is spoiled if the value is taken to be finished."""
    return flow.spoiled | _spoiling((name for name, _ in flow.parts), f"{verb} a partial result", place)


def _has_terms(value: Int, part: Int) -> bool:
    return terms(part).items() <= terms(value).items()


def crosses(operands: Sequence[Tile]) -> bool:
    """Whether they are indices along different dimensions, as in a causal mask."""
    lanes = [atoms(operand.index or 0, "lane") for operand in operands]
    return len(lanes) == 2 and all(lanes) and lanes[0].isdisjoint(lanes[1])


def _along_any_lane(condition: Atom) -> Int:
    value = of_atom(condition)
    return substitute(value, dict.fromkeys(atoms(value, "lane"), of_atom(lane(0))))


def _is_positive(flow: Flow) -> bool:
    return flow.positive or (flow.constant is not None and flow.constant >= 0)


def _lanes(flow: Flow, tile: Tile, back: int, op: str) -> Lanes:
    """Return an operand's dimension, counted from the last, after broadcasting."""
    if back > len(flow.dims) or tile.shape[-back] == 1:
        return Lanes(pad=flow.constant)
    lanes = flow.dims[-back]
    return lanes._replace(pad=-math.inf) if op == "max" and flow.positive and lanes.pad == 0 and lanes.tail else lanes


def _common(each: Sequence[Lanes], length: Int, place: Position) -> tuple[Int | None, frozenset[tuple[str, str]]]:
    """Return the origin of dimensions that meet, and what is spoiled if they stand for different elements."""
    found = [lanes.origin for lanes in each if lanes.origin is not None]
    names = blocks_in(length) if len(set(found)) > 1 else ()
    return next(iter(found), None), _spoiling(names, "pairs lanes by their place within a tile", place)
