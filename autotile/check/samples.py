"""Runs each band alone on a few of its tiles, against the same instances of its statements in the reference.

Those statements are the planner's. `rewrites.py` holds them to the source.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from autotile.check.arrays import Array, Fault
from autotile.check.differences import Judge, Result, reads_data, tolerance
from autotile.check.instructions import joined_by, stored_tensor, stores
from autotile.check.lowered import Lowered
from autotile.check.order_rules import OrderRules, coordinates
from autotile.check.reference import Reference
from autotile.check.rounding import STRICTER, narrow_sums, steady_contents, summed_loops
from autotile.check.scopes import Scope
from autotile.check.simulator import Simulator
from autotile.check.slices import hull, image, instances, writing
from autotile.check.tensors import Box, Contents, RandomContents, allocate, elements, whole_box, window
from autotile.check.trial import Trial, part
from autotile.check.whole_run import band_work, stored_by
from autotile.ir.affine import Affine
from autotile.ir.dtypes import largest
from autotile.ir.expr import Const, Expr, Op, identity, iterators, loads, walk
from autotile.ir.isl import Isl, set_text
from autotile.ir.kernel import Tensor
from autotile.ir.spread import bounding
from autotile.ir.tile_program import PART, Band, For, If, TileProgram
from autotile.ir.trace import Window

_TRIPS = 4  # of a reduced loop, in one sample
_MARGIN = 2  # elements around a sample that must stay as they were
_DRIFT_WORK = 2e8  # for a sample with whole sums, in elementwise operations
_DRIFT_ELEMENTS = 3e7  # and what it may hold

# Runs a window of a band of the nest on the flat tensors that the band uses, given the values of the loops around it.
BandRunner = Callable[[dict[str, Any], Band, Sequence[int], Window], None]


class Samples:
    def __init__(self, lowered: Lowered, run_band: BandRunner | None = None) -> None:
        """The simulator runs each sample, unless `run_band` does."""
        self.run_band = run_band or self._simulate
        self.lowered = structs.replace(lowered, program=lowered.nest)  # a pipeline would reach beyond a sample's tiles
        self.program, self.isl, self.judge = lowered.nest, Isl(), Judge()
        self.contents, self.tolerance = RandomContents(lowered.source), tolerance(lowered.source)
        self.readers: dict[str, set[str]] = defaultdict(set)
        for statement in self.program.kernel.statements:
            for access in (access for access in statement.accesses if access.reads):
                self.readers[access.tensor].add(statement.name)

    def faults(self) -> Iterator[str]:
        for band in self.program.bands:
            yield from _Band(self, band).faults()

    def _simulate(self, ddr: dict[str, Any], band: Band, outer: Sequence[int], window: Window) -> None:
        Simulator(self.lowered, ddr).run_band(band, outer, window)


class _Sample(NamedTuple):
    outer: Sequence[int]  # the values of the loops around the band
    trips: dict[int, range]  # by loop, the outermost tiles that run
    domains: dict[str, str]  # by statement, the instances in them
    boxes: list[tuple[str, Box, bool]]  # a tensor, what they touch of it, and whether they write there


class _Band:
    def __init__(self, samples: Samples, band: Band) -> None:
        self.samples, self.program, self.band, self.isl = samples, samples.program, band, samples.isl
        self.tensors, self.subject = self.program.kernel.tensors, f"band {band.number}"
        scopes = [Scope(band), *(scope for node, scope in Scope(band).visit(band.body) if isinstance(node, For))]
        main = (scope for scope in scopes if all(loop.tiles and not loop.branch for loop in scope.loops))
        self.innermost = max(main, key=lambda scope: scope.count)
        # The dimension of that scope that numbers the tiles of each loop at each level.
        self.dimensions = {loop.tiles: n for n, loop in enumerate(self.innermost.loops, len(band.outer) + 1)}
        self.outermost = [tiles[0] for tiles in self.dimensions if tiles and tiles[1] == 0]
        self.names = {member.statement.name for member in self.band.members}
        self.statements = [s for s in (self.band.kernel or self.program.kernel).statements if s.name in self.names]
        self.order = OrderRules(band.kernel or self.program.kernel, [band], self.isl)
        self.tested = {name for statement in self.statements for name in _tested_for_finiteness(statement.value)}
        self.split = _SplitSample(self.program, band, self.isl)
        self.reference = Reference(self.statements, self.isl)
        read = (self.tensors[name] for name in bounding(self.statements))
        self.bounds = {tensor.name: samples.contents(tensor, whole_box(tensor)) for tensor in read}

    def faults(self) -> Iterator[str]:
        points = self._points()
        if any(self._is_kept(statement.write.tensor) for statement in self.statements):
            self.samples.judge.expect(self.subject, reads_data(self.statements))
        faults: list[str] = []
        for point in points:
            faults += self._run(self._sample(point), self.samples.contents, self.samples.judge, self.samples.tolerance)
        yield from faults
        if points and not faults:
            yield from self._drift(points[-1])

    def _points(self) -> list[tuple[int, ...]]:
        """The dimensions of the innermost scope at the first tile, a middle one and the last."""
        count, tiles = self.innermost.count, self.isl.set(self.innermost.text())
        if tiles.is_empty():
            return []
        middle = tiles
        for k in range(count):
            values = self.isl.ranges(middle)[k]
            middle = middle.intersect(self.isl.set(set_text(count, [f"i{k} >= {values[len(values) // 2]}"])))
            middle = middle.intersect(self.isl.set(set_text(count, [f"i{k} = {coordinates(middle)[k]}"])))
        return list(dict.fromkeys(tuple(coordinates(points)) for points in (tiles, middle, tiles.lexmax())))

    def _drift(self, point: Sequence[int]) -> Iterator[str]:
        """A few steps of a sum in 16 bits cannot show that it drifts, so one sample runs all of them."""
        band, sums = self.band, narrow_sums(self.band)
        if not sums:
            return
        summed = [(member, k) for member in sums for k in summed_loops(member.statement)]
        whole = {j for member, k in summed for j, row in enumerate(member.schedule) if row and k in row.iterators}
        sample = self._sample(point, whole)
        excess = max(
            band_work(band, set(range(len(band.loops))) - whole) / _DRIFT_WORK,
            sum(math.prod(map(len, box)) for _, box, _ in sample.boxes) / _DRIFT_ELEMENTS,
        )
        if excess > 1 or any(k < band.source_depth for _, k in summed):
            sample = self._sample(point, whole, max(excess, 1))  # a part may still show drift, but cannot rule it out
            cause = f"sums {sums[0].statement.write.tensor} in 16 bits, and no sample is long enough to rule out drift"
            self.samples.judge.doubts.append(f"{self.subject} {cause}")
        for contents in steady_contents(self.samples.contents):
            faults = self._run(sample, contents, Judge(), self.samples.tolerance * STRICTER)
            yield from (f"on equal terms, {fault}" for fault in faults)

    def _sample(self, point: Sequence[int], whole: Collection[int] = (), cut: float = 1) -> _Sample:
        """Return a few tiles that end at `point`. Along the loops in `whole` it has all tiles, or `cut` times fewer."""
        band, outer = self.band, point[: len(self.band.outer)]
        spatial = [k for k in self.outermost if band.loops[k].kind != "reduced"]
        groups = {k for loop in band.loops if loop.ragged for k in loop.ragged.groups}
        lasts = {k: point[self.dimensions[k, 0]] for k in self.outermost}
        place = self._place(outer, {k: last for k, last in lasts.items() if k in groups})
        trips, spans = {}, {}
        for k, last in lasts.items():
            loop, ragged = band.loops[k], band.loops[k].ragged
            tile = loop.tiles[0]
            if ragged and (k, PART) in self.dimensions:  # its parts take turns, a tile for each
                tile *= loop.parts or 1
            if ragged:
                last = min(last, (len(place[k]) - 1) // tile)
            if k in groups or len(band.outer) > band.source_depth:  # a tile's neighbours lie in other wavefronts
                length = 1
            elif k in whole:
                last = max(len(place[k]) - 1, 0) // tile
                length = max(int((last + 1) / cut), 1)
                cut = max(cut * length / (last + 1), 1)  # what is left for the next such loop
            elif k in spatial:
                length = 2 if k == spatial[-1] and not whole else 1  # the second finds what the first left
            else:
                length = _TRIPS
            first, start = max(last + 1 - length, 0), place[k].start if ragged else loop.start
            trips[k] = range(first, first + length)
            spans[k] = range(start + first * tile, start + (first + length) * tile)
        return _Sample(outer, trips, *self._instances(outer, spans))

    def _place(self, outer: Sequence[int], groups: Mapping[int, int]) -> list[range]:
        """The values of each of the band's loops, where the data puts them in these groups, counted from 0."""
        loops = self.band.loops
        point = [*(loop.start + groups.get(k, 0) for k, loop in enumerate(loops)), *outer]
        place = [range(loop.start, loop.start + loop.extent) for loop in loops]
        for k, loop in enumerate(loops):
            if loop.ragged:
                start, stop = map(int, loop.ragged.bounds(self.bounds, point))
                place[k] = range(max(start, place[k].start), min(stop, place[k].stop))
        return place

    def _instances(
        self, outer: Sequence[int], spans: Mapping[int, range]
    ) -> tuple[dict[str, str], list[tuple[str, Box, bool]]]:
        """Return the instances within these values of the band's loops, and the boxes that they touch."""
        domains, boxes = {}, [(name, whole_box(self.tensors[name]), False) for name in self.bounds]
        for member in self.band.members:
            rows = ((member.schedule[k], values) for k, values in spans.items())
            inside = [f"{values.start} <= {row.text()} < {values.stop}" for row, values in rows if row]
            points = instances(self.isl, member.statement, inside, outer[: self.band.source_depth])
            if self.band.takes_turns and not self.band.ragged:  # the order rules judge what a strip leaves out
                points = points.intersect(self.order.reached(member.statement.name))
            domains[member.statement.name] = str(points)
            for access in member.statement.accesses if not points.is_empty() else ():
                reached, box = self.isl.ranges(image(self.isl, points, access.element)), []
                for r, index, size in zip(reached, access.subscripts, self.tensors[access.tensor].shape, strict=True):
                    beyond = _MARGIN if isinstance(index, Affine) else self.samples.contents.reach
                    box.append(range(max(r.start - _MARGIN, 0), min(r.stop + beyond, size)))
                boxes.append((access.tensor, tuple(box), access.writes))
        return domains, boxes

    def _run(self, sample: _Sample, contents: Contents, judge: Judge, tolerance: float) -> Iterator[str]:
        trial = Trial(self.reference, {name: self.tensors[name] for name in self._used()}, sample.domains)
        has_first = not any(trips.start for trips in sample.trips.values())
        filled = self.split.starts.keys() - (self.split.replaced if has_first else ())
        for name, box in dict.fromkeys((name, box) for name, box, _ in sample.boxes):
            values = contents(self.tensors[name], box)
            values = _with_infinities(values, box) if name in self.tested else values
            trial.fill(name, box, np.full_like(values, self.split.starts[name]) if name in filled else values)
        ddr, hulls = trial.ddr(trial.tensors), dict[str, Box]()
        for name, box, _ in sample.boxes:
            hulls[name] = hull(hulls.get(name), box)
        self.split.add_workspace(ddr, hulls)
        try:
            self.samples.run_band(ddr, self.band, sample.outer, sample.trips)
        except Fault as fault:
            yield str(fault)
            return
        if self.split.stores:
            self.split.join(ddr, hulls, sample.outer)
        arrays, compared = trial.arrays(), self._compared(sample)
        before = [part(arrays[name], box).copy() for name, box in compared]
        trial.run(arrays)
        results = []
        for (name, box), start in zip(compared, before, strict=True):
            tensor, where = self.tensors[name], stored_by([self.band], name)
            found, expected = elements(ddr[name], tensor, box), part(arrays[name], box)
            results.append(Result(tensor, box, start, found, expected, self.subject, where))
        yield from judge.faults(results, trial, tolerance)

    def _used(self) -> set[str]:
        """The tensors that the simulator or the reference looks at."""
        names = {access.tensor for statement in self.statements for access in statement.accesses}
        # The reference evaluates both arms of a condition, even one that is never chosen and so is no access.
        return names.union(self.bounds, (load.tensor for s in self.statements for load in loads(s.value)))

    def _is_kept(self, name: str) -> bool:
        """Whether the tensor outlives the band, and so must reach DDR."""
        read_later = not self.samples.readers[name] <= self.names
        return bool(self.band.role) or self.tensors[name].role != "temporary" or read_later

    def _compared(self, sample: _Sample) -> list[tuple[str, Box]]:
        """The boxes that must be in DDR after the sample. What every tile computes anew, only the first stores."""
        later = {loop.variable for loop in self.innermost.loops if _is_after_first(loop, sample.trips)}
        elsewhere = {
            stored_tensor(store)
            for store, around in stores(self.band)
            if around and isinstance(around[-1], If) and iterators(around[-1].condition) & later
        }
        written = dict.fromkeys((name, box) for name, box, writes in sample.boxes if writes)
        return [(name, box) for name, box in written if self._is_kept(name) and name not in elsewhere]


def _tested_for_finiteness(value: Expr) -> Iterator[str]:
    """Yield the tensors of which the value asks if their elements are finite, by comparing them with the largest."""
    for node in walk(value):
        match node:
            case Op("le", (tested, Const(limit))):
                yield from (load.tensor for load in loads(tested) if limit == largest(load.dtype))


def _with_infinities(values: Any, box: Box) -> Any:
    """Return a copy with inf in every seventh diagonal of the tensor, so that such a test has both outcomes."""
    diagonal = sum(np.ix_(*(np.arange(along.start, along.stop) for along in box)))
    return np.where(diagonal % 7 == 0, np.asarray(np.inf, values.dtype), values)


def _is_after_first(loop: For, trips: Mapping[int, range]) -> bool:
    """Whether a sample with these trips leaves out the first iteration of a loop."""
    return loop.tiles is not None and loop.tiles[1] == 0 and trips[loop.tiles[0]].start > 0


class _SplitSample:
    """Lets a band that splits a reduction be sampled alone, without the band that clears or joins its results."""

    def __init__(self, program: TileProgram, band: Band, context: Isl) -> None:
        self.tensors, self.isl = program.kernel.tensors, context
        parts = {stored_tensor(store): store for store, _ in stores(band) if joined_by(store)}
        self.stores = {name: store for name, store in parts.items() if store.partial}
        self.replaced = {name for name, store in parts.items() if store.first is not None}  # by their first parts
        # What each result holds before the sample's parts reach it: the value of its fill.
        self.starts: dict[str, float] = {}
        for fill in (member.statement for member in band.members):
            if fill.write.tensor in parts and not fill.reduction and isinstance(fill.value, Const):
                self.starts[fill.write.tensor] = fill.value.value
        joins = itertools.takewhile(lambda other: other.role == "join", program.bands[band.number + 1 :])
        kernel = next(joins, band).kernel if self.stores else None
        self.joining = kernel.statements if kernel else ()

    def add_workspace(self, ddr: dict[str, Any], boxes: Mapping[str, Box]) -> None:
        """Allocate the tensors of partial results, filled so that a part which the sample leaves out adds nothing."""
        for name, store in self.stores.items():
            workspace = self._workspace(name)
            ddr[workspace.name] = allocate(workspace)
            if name in boxes:
                array, index = window(ddr[workspace.name], workspace, _of_all_parts(workspace, boxes[name]))
                array[index] = self.starts.get(name, identity(joined_by(store) or "", workspace.dtype))

    def join(self, ddr: Mapping[str, Any], boxes: Mapping[str, Box], outer: Sequence[int]) -> None:
        """Runs the statements that join the parts in the reference, on these boxes of their results."""
        results = {name: boxes[name] for name in self.stores if name in boxes}
        held = dict(boxes) | {self._workspace(n).name: _of_all_parts(self._workspace(n), b) for n, b in results.items()}
        bounds = {load.tensor for statement in self.joining for ragged in statement.ragged for load in ragged.reads}
        arrays = {
            name: Array(elements(ddr[name], self.tensors[name], box).copy(), [values.start for values in box])
            for name, box in held.items()
            if name in bounds or name in results or name not in boxes
        }
        domains = {
            statement.name: str(instances(self.isl, statement, writing(statement, box), outer))
            for statement in self.joining
            if (box := results.get(statement.write.tensor)) is not None
        }
        if domains:
            Reference(self.joining, self.isl).run(arrays, domains)
        for name, box in results.items():
            array, index = window(ddr[name], self.tensors[name], box)
            array[index] = arrays[name].data

    def _workspace(self, name: str) -> Tensor:
        return self.tensors[self.stores[name].write.tensor]


def _of_all_parts(workspace: Tensor, box: Box) -> Box:
    return (range(workspace.shape[0]), *(box or (range(1),)))
