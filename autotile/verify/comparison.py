"""Runs the simulator and the reference on the same random inputs, and compares what they leave in DDR."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from autotile.ir.affine import Affine, iterator
from autotile.ir.dtypes import Kind
from autotile.ir.expr import iterators, loads, walk
from autotile.ir.isl import Isl, set_text
from autotile.ir.kernel import Kernel, Tensor, relation_text
from autotile.ir.spread import bounding
from autotile.lower.ragged import shifted
from autotile.lower.tile_program import BandProgram, TileProgram, Transfer
from autotile.memory.program import PART
from autotile.memory.splitting import reduces
from autotile.verify.arrays import Array, Fault
from autotile.verify.order_rules import coordinates, loop_constraints
from autotile.verify.reference import Reference
from autotile.verify.scheduled import Scheduled, ScheduleSimulator
from autotile.verify.simulator import Simulator
from autotile.verify.tensors import RandomContents, allocate, window
from autotile.verify.unit import JUNK

# By the narrowest floating type that the kernel computes in. Integers must be equal.
TOLERANCE = {"bf16": 4e-2, "f16": 5e-3, "f32": 1e-4, "complex64": 1e-4, "f64": 1e-10}
_STEP_WORK = 15_000  # what one simulated step costs, in elementwise operations
_LISTED_WORK = 100  # and one instance of a recurrence
_SAMPLED_TRIPS = 4  # of a reduced loop, in one sample
_MARGIN = 2  # elements around a sample that must stay as they were


class Comparison:
    def __init__(self, source: Kernel, program: TileProgram, context: Isl, in_batches: bool = False) -> None:
        """With `in_batches`, the reference rounds its sums where the plan does: after each tile of a reduced loop."""
        self.source, self.program, self.isl = source, program, context
        self.batches: dict[str, list[tuple[int, int, int]]] = {}
        for band in program.bands if in_batches else ():
            for member in (member for member in band.members if member.statement.reduction):
                loops = [f for f in band.nest() if f.level != PART and reduces(member, f.loop)]
                self.batches[member.statement.name] = [
                    (member.iterators.index(iterator(f.loop)), band.loops[f.loop].start, band.tiles[f.loop][f.level])
                    for f in loops
                    if iterator(f.loop) in member.iterators  # not so where the loop is reversed or strided
                ]
        self.contents = RandomContents(source)
        types = {n.dtype.name for s in source.statements for n in walk(s.value) if not hasattr(n, "tensor")}
        types |= {statement.write.element.dtype.name for statement in source.statements}
        self.tolerance = max((TOLERANCE.get(name, 0.0) for name in types), default=0.0)
        self.error, self.elements, self.finite, self.tiles = 0.0, 0, 0, 0
        self.bytes: Mapping[tuple[str, str], int] = {}
        self.reference = Reference(source.statements, context)
        self.reference.batches = self.batches

    def work(self) -> float:
        """Of running everything, roughly in elementwise operations."""
        total = 2 * self.reference.work() + sum(math.prod(tensor.shape) for tensor in self.source.tensors.values())
        for band in self.program.bands:
            points = math.prod(loop.extent for loop in (*band.loops, *band.outer))
            total += _LISTED_WORK * points * len(band.members) * band.recurrence
            above = [[_random_extent(band, k), *tiles] for k, tiles in enumerate(band.tiles)]
            for _, around in band.instructions():
                trips = math.prod(
                    -(-above[f.loop][f.level] // above[f.loop][f.level + 1]) for f in around if f.level != PART
                )
                total += _STEP_WORK * trips * math.prod(loop.extent for loop in band.outer)
        return total

    def whole(self, scheduled: Scheduled | None = None) -> Iterator[str]:
        """The tile program runs, or else the schedules of its graphs."""
        tensors = self.program.kernel.tensors
        ddr, plain = self._memories(tensors)
        for tensor in tensors.values():
            if tensor.role == "temporary":
                ddr[tensor.name].view(np.uint8)[:] = JUNK
            else:
                self._fill(tensor, [range(size) for size in tensor.shape], ddr, plain)
        for name, values in scheduled[0][0].bounds.items() if scheduled else ():  # a graph holds for these alone
            array, index = window(ddr[name], tensors[name], [range(size) for size in values.shape])
            array[index] = plain[name].data[...] = values
        simulator = (
            Simulator(self.program, ddr) if scheduled is None else ScheduleSimulator(self.program, ddr, scheduled)
        )
        try:
            simulator.run()
        except Fault as fault:
            yield str(fault)
            return
        self.bytes = simulator.bytes
        self.reference.run(plain)
        for tensor in (tensor for tensor in tensors.values() if tensor.role != "temporary"):
            yield from self._compare(tensor, [range(size) for size in tensor.shape], ddr, plain, None)

    def sampled(self) -> Iterator[str]:
        """Each band alone, on its first, a middle and its last tiles, with random contents for all that it reads."""
        kernel = self.program.kernel
        readers: dict[str, set[str]] = {name: set() for name in kernel.tensors}
        for statement in kernel.statements:
            for access in (access for access in statement.accesses if access.reads):
                readers[access.tensor].add(statement.name)
        for number, band in enumerate(self.program.bands):
            names = {member.statement.name for member in band.members}
            reference = Reference([s for s in kernel.statements if s.name in names], self.isl)
            reference.batches = self.batches
            kept = {n for n, t in kernel.tensors.items() if t.role != "temporary" or not readers[n] <= names}
            for point in self._samples(band):
                yield from self._sample(number, band, point, reference, kept)

    def _samples(self, band: BandProgram) -> list[tuple[int, ...]]:
        nest = band.nest()
        count = len(band.outer) + 1 + len(nest)
        tiles = self.isl.set(set_text(count, loop_constraints(band, nest)))
        if tiles.is_empty():
            return []
        middle = tiles
        for k in range(count):
            values = self.isl.ranges(middle)[k]
            middle = middle.intersect(self.isl.set(set_text(count, [f"i{k} >= {values[len(values) // 2]}"])))
            middle = middle.intersect(self.isl.set(set_text(count, [f"i{k} = {coordinates(middle)[k]}"])))
        return list(dict.fromkeys(tuple(coordinates(points)) for points in (tiles, middle, tiles.lexmax())))

    def _sample(
        self, number: int, band: BandProgram, point: Sequence[int], reference: Reference, kept: set[str]
    ) -> Iterator[str]:
        core, outermost = len(band.outer), [loop for loop in band.nest() if loop.level == 0]
        spatial = [loop for loop in outermost if band.loops[loop.loop].kind != "reduced"]
        tensors = self.program.kernel.tensors
        read = bounding(member.statement for member in band.members)
        bounds = {name: self.contents(tensors[name], list(map(range, tensors[name].shape))) for name in read}
        groups = {k for loop in band.loops if loop.ragged for k in loop.ragged.groups}
        place = [range(loop.start, loop.start + loop.extent) for loop in band.loops]
        for loop in (loop for loop in outermost if loop.loop in groups):
            place[loop.loop] = place[loop.loop][point[loop.variable] :][:1]
        place = shifted(band, place, bounds)
        parts = {f.loop: f.stop.const for f in band.nest() if f.level == PART and band.loops[f.loop].ragged}
        trips = {}
        for loop in outermost:  # two tiles in a row, so that copies rotate
            length = _SAMPLED_TRIPS if loop not in spatial else 2 if loop is spatial[-1] else 1
            length, last = 1 if loop.loop in groups else length, point[loop.variable]
            if band.loops[loop.loop].ragged:
                last = min(last, (len(place[loop.loop]) - 1) // (band.tiles[loop.loop][0] * parts.get(loop.loop, 1)))
            first = max(last + 1 - length, 0)
            trips[loop.loop] = range(first, first + length)

        domains, boxes = {}, [(name, tuple(map(range, tensors[name].shape)), False) for name in read]
        partial = set()  # tensors that only a tile outside the sample stores
        stores = (i for i, _ in band.instructions() if isinstance(i, Transfer))
        once = {(store.far, variable) for store in stores if store.condition for variable in iterators(store.condition)}
        for member in band.members:
            statement = member.statement
            inside = [f"i{k} = {point[k]}" for k in range(core)]
            for loop in outermost:
                row, start, tile = member.schedule[loop.loop], band.loops[loop.loop].start, band.tiles[loop.loop][0]
                own, start = trips[loop.loop], place[loop.loop].start if band.loops[loop.loop].ragged else start
                if band.loops[loop.loop].ragged:  # its parts take turns, so a trip covers a tile for each
                    tile *= parts.get(loop.loop, 1)
                inside += [f"{start + own.start * tile} <= {row.text()} < {start + own.stop * tile}"] if row else []
                partial |= (
                    {statement.write.tensor} if own.start and (statement.write.tensor, loop.variable) in once else set()
                )
            points = self.isl.set(statement.domain).intersect(self.isl.set(set_text(len(statement.loops), inside)))
            domains[statement.name] = str(points)
            for access in statement.accesses if not points.is_empty() else ():
                forms = [index if isinstance(index, Affine) else Affine() for index in access.subscripts]
                reached = self.isl.ranges(points.apply(self.isl.map(relation_text(len(statement.loops), forms))))
                box = tuple(
                    range(
                        max(r.start - _MARGIN, 0),
                        min(r.stop + (_MARGIN if isinstance(i, Affine) else self.contents.reach), size),
                    )
                    for r, i, size in zip(reached, access.subscripts, tensors[access.tensor].shape, strict=True)
                )
                boxes.append((access.tensor, box, access.writes))

        used = {a.tensor: tensors[a.tensor] for member in band.members for a in member.statement.accesses}
        # The reference evaluates both arms of a condition, even one that is never chosen and so is no access.
        used |= {load.tensor: tensors[load.tensor] for own in band.members for load in loads(own.statement.value)}
        ddr, plain = self._memories(used | {name: tensors[name] for name in read})
        for name, box in dict.fromkeys((name, box) for name, box, _ in boxes):
            self._fill(tensors[name], box, ddr, plain)
        try:
            Simulator(self.program, ddr).run_band(number, point[:core], trips)
        except Fault as fault:
            yield str(fault)
            return
        reference.run(plain, domains)
        self.tiles += 1
        for name, box in dict.fromkeys((name, box) for name, box, writes in boxes if writes):
            if name in kept - partial:
                yield from self._compare(tensors[name], box, ddr, plain, number)

    @staticmethod
    def _memories(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Array]]:
        ddr = {name: allocate(tensor) for name, tensor in tensors.items()}
        return ddr, {name: Array(allocate(t).reshape(t.shape), [0] * len(t.shape)) for name, t in tensors.items()}

    def _fill(self, tensor: Tensor, box: Sequence[range], ddr: Mapping[str, Any], plain: Mapping[str, Array]) -> None:
        array, index = window(ddr[tensor.name], tensor, box)
        array[index] = plain[tensor.name].data[_slices(box)] = self.contents(tensor, box)

    def _compare(
        self, tensor: Tensor, box: Sequence[range], ddr: Mapping[str, Any], plain: Mapping[str, Array], band: int | None
    ) -> Iterator[str]:
        """The error of an element is relative to its own size plus the mean size, so that sums may cancel."""
        array, index = window(ddr[tensor.name], tensor, box)
        found, expected = np.asarray(array[index]), plain[tensor.name].data[_slices(box)]
        if tensor.role == "input" and found.tobytes() == expected.tobytes():
            return
        if tensor.dtype.kind >= Kind.FLOAT:
            found, expected = (v.astype(np.float32) if tensor.dtype.bits == 16 else v for v in (found, expected))
            finite = np.isfinite(expected)
            size = np.where(finite, np.abs(expected), 0)
            errors = np.abs(found - expected) / (size + size.mean(dtype=float))
            errors = np.where(
                (found == expected) | (np.isnan(found) & np.isnan(expected)), 0, np.nan_to_num(errors, nan=np.inf)
            )
            self.finite += int(finite.sum())
        else:
            errors = np.where(found == expected, 0, np.inf)
            self.finite += errors.size
        self.elements += errors.size
        self.error = max(self.error, float(errors.max(initial=0)))
        if (wrong := errors > self.tolerance).any():
            at = np.unravel_index(int(wrong.argmax()), wrong.shape)
            element = ", ".join(str(r.start + k) for r, k in zip(box, at, strict=True))
            count = f"{int(wrong.sum()):,} of {wrong.size:,} differ"
            where = self._stored_by(tensor, band)
            yield f"{where}: {tensor.name}[{element}] is {found[at]}, not {expected[at]} ({count})"

    def _stored_by(self, tensor: Tensor, band: int | None) -> str:
        stores = [
            f"band {number}, step {i.step}, buffer {i.buffers[0]}"
            for number, own in enumerate(self.program.bands)
            for i, _ in own.instructions()
            if band in (None, number) and isinstance(i, Transfer) and i.outward and i.far == tensor.name
        ]
        return stores[-1] if stores else "no step stores it"


def _random_extent(band: BandProgram, k: int) -> int:
    """Whatever sample a plan was costed for, random offsets share out all the rows."""
    loop = band.loops[k]
    g = loop.ragged.consecutive if loop.ragged else None
    return loop.extent if g is None else -(-loop.extent // (*band.loops, *band.outer)[g].extent)


def _slices(box: Sequence[range]) -> tuple[Any, ...]:
    return (*(slice(r.start, r.stop) for r in box), ...)
