"""Runs each band alone on a few of its tiles, against the same instances of its statements in the reference.

Those statements are the planner's. `rewrites.py` holds them to the source.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from autotile.check.arrays import Fault
from autotile.check.differences import Judge, Result, reads_data, tolerance
from autotile.check.drift import STRICTER, narrow_sums, steady_contents
from autotile.check.order_rules import coordinates, loop_constraints
from autotile.check.reference import Reference
from autotile.check.rounding import summed_loops
from autotile.check.simulator import Simulator
from autotile.check.slices import hull
from autotile.check.split_samples import SplitSample
from autotile.check.tensors import RandomContents, window
from autotile.check.trial import Box, Contents, Trial, part, whole_box
from autotile.check.whole_run import band_work, stored_by
from autotile.ir.affine import Affine
from autotile.ir.expr import iterators, loads
from autotile.ir.isl import Isl, set_text
from autotile.ir.kernel import Kernel, relation_text
from autotile.ir.spread import bounding
from autotile.lower.ragged import shifted
from autotile.lower.tile_program import TileProgram, Transfer
from autotile.program.program import PART

_TRIPS = 4  # of a reduced loop, in one sample
_MARGIN = 2  # elements around a sample that must stay as they were
_DRIFT_WORK = 2e8  # for a sample with whole sums, in elementwise operations
_DRIFT_ELEMENTS = 3e7  # and what it may hold


class Samples:
    def __init__(self, source: Kernel, program: TileProgram) -> None:
        self.program, self.isl, self.judge = program, Isl(), Judge()
        self.contents, self.tolerance = RandomContents(source), tolerance(source)
        self.readers: dict[str, set[str]] = defaultdict(set)
        for statement in program.kernel.statements:
            for access in (access for access in statement.accesses if access.reads):
                self.readers[access.tensor].add(statement.name)

    def faults(self) -> Iterator[str]:
        for number in range(len(self.program.bands)):
            yield from _Band(self, number).faults()


class _Sample(NamedTuple):
    outer: Sequence[int]  # the values of the loops around the band
    trips: dict[int, range]  # by loop, the outermost tiles that run
    domains: dict[str, str]  # by statement, the instances in them
    boxes: list[tuple[str, Box, bool]]  # a tensor, what they touch of it, and whether they write there


class _Band:
    def __init__(self, samples: Samples, number: int) -> None:
        self.samples, self.number, self.isl = samples, number, samples.isl
        self.program, self.band = samples.program, samples.program.bands[number]
        self.tensors, self.subject = self.program.kernel.tensors, f"band {number}"
        self.outermost = [loop for loop in self.band.nest() if loop.level == 0]
        self.names = {member.statement.name for member in self.band.members}
        self.statements = [s for s in (self.band.kernel or self.program.kernel).statements if s.name in self.names]
        self.split = SplitSample(self.program, number, self.isl)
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
        """The program's variables at the first tile, a middle one and the last."""
        nest = self.band.nest()
        count = len(self.band.outer) + 1 + len(nest)
        tiles = self.isl.set(set_text(count, loop_constraints(self.band, nest)))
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
        if excess > 1 or any(k < len(band.outer) for _, k in summed):
            sample = self._sample(point, whole, max(excess, 1))  # a part may still show drift, but cannot rule it out
            cause = f"sums {sums[0].statement.write.tensor} in 16 bits, and no sample is long enough to rule out drift"
            self.samples.judge.doubts.append(f"{self.subject} {cause}")
        for contents in steady_contents(self.samples.contents):
            faults = self._run(sample, contents, Judge(), self.samples.tolerance * STRICTER)
            yield from (f"on equal terms, {fault}" for fault in faults)

    def _sample(self, point: Sequence[int], whole: Collection[int] = (), cut: float = 1) -> _Sample:
        """The tiles that end at `point`. Of the loops in `whole` it has all tiles, or `cut` times fewer."""
        band = self.band
        spatial = [loop for loop in self.outermost if band.loops[loop.loop].kind != "reduced"]
        groups = {k for loop in band.loops if loop.ragged for k in loop.ragged.groups}
        place = [range(loop.start, loop.start + loop.extent) for loop in band.loops]
        for loop in (loop for loop in self.outermost if loop.loop in groups):
            place[loop.loop] = place[loop.loop][point[loop.variable] :][:1]
        place = shifted(band, place, self.bounds)
        parts = {f.loop: f.stop.const for f in band.nest() if f.level == PART and band.loops[f.loop].ragged}
        trips, spans = {}, {}
        for loop in self.outermost:
            k, last, ragged = loop.loop, point[loop.variable], band.loops[loop.loop].ragged
            tile = band.tiles[k][0] * parts.get(k, 1)  # the parts of a ragged loop take turns, a tile for each
            if ragged:
                last = min(last, (len(place[k]) - 1) // tile)
            if k in groups:
                length = 1
            elif k in whole:
                last = max(len(place[k]) - 1, 0) // tile
                length = max(int((last + 1) / cut), 1)
                cut = max(cut * length / (last + 1), 1)  # what is left for the next such loop
            elif loop in spatial:
                length = 2 if loop is spatial[-1] and not whole else 1  # two tiles in a row, so that copies rotate
            else:
                length = _TRIPS
            first, start = max(last + 1 - length, 0), place[k].start if ragged else band.loops[k].start
            trips[k], spans[k] = (
                range(first, first + length),
                range(start + first * tile, start + (first + length) * tile),
            )
        outer = point[: len(band.outer)]
        return _Sample(outer, trips, *self._instances(outer, spans))

    def _instances(
        self, outer: Sequence[int], spans: Mapping[int, range]
    ) -> tuple[dict[str, str], list[tuple[str, Box, bool]]]:
        """Those within these values of the band's loops, and what they touch."""
        domains, boxes = {}, [(name, whole_box(self.tensors[name]), False) for name in self.bounds]
        for member in self.band.members:
            statement, depth = member.statement, len(member.statement.loops)
            inside = [f"i{k} = {value}" for k, value in enumerate(outer)]
            inside += [f"{r.start} <= {row.text()} < {r.stop}" for k, r in spans.items() if (row := member.schedule[k])]
            points = self.isl.set(statement.domain).intersect(self.isl.set(set_text(depth, inside)))
            domains[statement.name] = str(points)
            for access in statement.accesses if not points.is_empty() else ():
                forms = [index if isinstance(index, Affine) else Affine() for index in access.subscripts]
                reached = self.isl.ranges(points.apply(self.isl.map(relation_text(depth, forms))))
                box = tuple(
                    range(
                        max(r.start - _MARGIN, 0),
                        min(r.stop + (_MARGIN if isinstance(i, Affine) else self.samples.contents.reach), size),
                    )
                    for r, i, size in zip(reached, access.subscripts, self.tensors[access.tensor].shape, strict=True)
                )
                boxes.append((access.tensor, box, access.writes))
        return domains, boxes

    def _run(self, sample: _Sample, contents: Contents, judge: Judge, tolerance: float) -> Iterator[str]:
        trial = Trial(self.reference, {name: self.tensors[name] for name in self._used()}, sample.domains)
        for name, box in dict.fromkeys((name, box) for name, box, _ in sample.boxes):
            values = contents(self.tensors[name], box)
            trial.fill(
                name, box, np.full_like(values, self.split.starts[name]) if name in self.split.starts else values
            )
        ddr, hulls = trial.ddr(trial.tensors), dict[str, Box]()
        for name, box, _ in sample.boxes:
            hulls[name] = hull(hulls.get(name), box)
        self.split.add_workspace(ddr, hulls)
        try:
            Simulator(self.program, ddr).run_band(self.number, sample.outer, sample.trips)
        except Fault as fault:
            yield str(fault)
            return
        if self.split.stores:
            self.split.join(ddr, hulls, sample.outer)
        arrays, compared = trial.arrays(), self._compared(sample)
        before = [part(arrays[name], box).copy() for name, box in compared]
        trial.run(arrays)
        results = [
            Result(
                self.tensors[name],
                box,
                start,
                self._found(ddr, name, box),
                part(arrays[name], box),
                self.subject,
                stored_by(self.program, name, self.number),
            )
            for (name, box), start in zip(compared, before, strict=True)
        ]
        yield from judge.faults(results, trial, tolerance)

    def _used(self) -> set[str]:
        """The tensors that the simulator or the reference looks at."""
        names = {access.tensor for statement in self.statements for access in statement.accesses}
        # The reference evaluates both arms of a condition, even one that is never chosen and so is no access.
        return names.union(self.bounds, (load.tensor for s in self.statements for load in loads(s.value)))

    def _is_kept(self, name: str) -> bool:
        """Whether the tensor outlives the band, and so must reach DDR."""
        return (
            bool(self.band.role)
            or self.tensors[name].role != "temporary"
            or not self.samples.readers[name] <= self.names
        )

    def _compared(self, sample: _Sample) -> list[tuple[str, Box]]:
        """The boxes that must be in DDR after the sample. What every tile computes anew, only the first stores."""
        later = {loop.variable for loop in self.outermost if sample.trips[loop.loop].start}
        stores = (step for step, _ in self.band.instructions() if isinstance(step, Transfer))
        elsewhere = {store.far for store in stores if store.condition and iterators(store.condition) & later}
        written = dict.fromkeys((name, box) for name, box, writes in sample.boxes if writes)
        return [(name, box) for name, box in written if self._is_kept(name) and name not in elsewhere]

    def _found(self, ddr: Mapping[str, Any], name: str, box: Box) -> Any:
        """What the band made of these elements."""
        array, index = window(ddr[name], self.tensors[name], box)
        return np.asarray(array[index])
