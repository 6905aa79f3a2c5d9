"""Collects the buffers and steps of a band, then gives each buffer its copies and its lifetime."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from msgspec import structs

from autotile.errors import InputError
from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.builder import unique
from autotile.ir.dtypes import DType
from autotile.ir.expr import Expr, Load, substitute, walk
from autotile.ir.pins import EVERY_BUFFER
from autotile.memory.program import Buffer, Dim, Move, Program, Route, Shape, Step
from autotile.polyhedral.band import Band, Member
from autotile.polyhedral.dependences import Analysis, Reference
from autotile.polyhedral.footprint import Footprints, Span
from autotile.polyhedral.regions import Box, Region, regions
from autotile.targets.schema import DDR, Target


def buffers_in(values: Iterable[Expr]) -> list[str]:
    loads = (node for value in values if not isinstance(value, Affine) for node in walk(value))
    return list(dict.fromkeys(node.tensor for node in loads if isinstance(node, Load)))


class Assembly:
    def __init__(self, analysis: Analysis, footprints: Footprints, target: Target, band: Band) -> None:
        self.analysis, self.footprints, self.target, self.band = analysis, footprints, target, band
        self.regions = regions(analysis, footprints, band)
        self.region_of = {reference: region for region in self.regions for reference in region.references}
        self.granules = [1] * len(band.loops)
        self.matrix: tuple[int, int, int] | None = None
        self.flows: dict[str, list[str]] = {}
        self.buffers: dict[str, Buffer] = {}
        self.steps: list[Step] = []
        self.accumulators: set[str] = set()
        self.resident: set[str] = set()  # buffers that hold data across the inner tile level
        self.carried: set[str] = set()
        self.zeroed: dict[str, Member] = {}
        self._subscripts: dict[object, tuple[Expr, ...]] = {}
        self._shapes: dict[object, Shape] = {}

    def written(self, member: Member) -> Region:
        return self.region_of[Reference(member.index, len(member.statement.accesses) - 1)]

    def loop_box(self, loops: Sequence[int]) -> Box:
        own = ((self.band.loops[k], iterator(k)) for k in loops)
        return tuple(self.footprints.span(self.band, loop.extent, (index - loop.start,), False) for loop, index in own)

    def shape(self, box: Box, level: int, memory: str, dtype: DType, row_bytes: int | None = None) -> Shape:
        """Without the dimensions of size 1, and with rows padded to the memory's alignment."""
        pad = max((row_bytes or self.target.memory[memory].align) * 8 // dtype.bits, 1)
        # Of the cube's own buffers, each holds one matrix, whatever else indexes its tensor.
        sides = self.matrix if level and memory != self.target.vector.memory else None
        key = (box, level, pad, sides)
        if key not in self._shapes:
            spans = [s for s in box if s.size > 1 or any(self.granules[k] > 1 for k in s.loops)]
            spans = [s for s in spans if not sides or set(sides) & set(s.loops)] or [Span(1, (ZERO,), (), ())]
            self._shapes[key] = tuple(
                Dim(
                    span,
                    level,
                    tuple(self.granules[k] for k in span.loops),
                    pad if place == len(spans) else 1,
                )
                for place, span in enumerate(spans, 1)
            )
        return self._shapes[key]

    def buffer(self, stem: str, tensor: str, memory: str, dtype: DType, box: Box, level: int) -> str:
        name = unique(f"{stem}_local_{memory}", self.buffers)
        self.buffers[name] = Buffer(name, tensor, memory, dtype, box, self.shape(box, level, memory, dtype))
        return name

    def in_band(self, member: Member, subscripts: tuple[Expr, ...]) -> tuple[Expr, ...]:
        key = (subscripts, member.iterators)
        if key not in self._subscripts:
            self._subscripts[key] = tuple(substitute(index, member.iterators) for index in subscripts)
        return self._subscripts[key]

    def repeats(self, slot: int, inner: Sequence[int] = ()) -> tuple[tuple[int, int], ...]:
        around = self.band.enclosing(self.band.depth(slot))
        return (*((k, 0) for k in around if self.band.loops[k].kind != "parallel"), *((k, 1) for k in inner))

    def move(
        self,
        near: str,
        far: str | Region,
        outward: bool,
        slot: int,
        inner: Sequence[int] = (),
        bursts: Literal["rows", "merged", "elements"] = "rows",
        routes: Sequence[Route] = (),
        performs: Member | None = None,
    ) -> None:
        """A transfer between the buffer `near` and either another buffer or a region of DDR."""
        buffer, region = self.buffers[near], far if isinstance(far, Region) else None
        dims = buffer.dims
        if isinstance(far, Region):
            box = far.store if outward else far.load
            assert box is not None
            dims = self.shape(box, dims[0].level, buffer.memory, buffer.dtype)
            ends = [(buffer.memory, near), (DDR, far.tensor.name)]
        else:
            ends = [(buffer.memory, near), (self.buffers[far].memory, far)]
        (source, origin), (destination, goal) = ends if outward else ends[::-1]
        path = self.target.between(source, destination)
        assert path
        indices = [index for route in routes for index in (*route.far, route.guard) if index]
        self.steps.append(
            Move(
                label=f"{goal} = {origin}",
                pipe=path.pipe,
                buffers=(near, *(buffers_in(indices) if isinstance(far, Region) else [far])),
                slot=slot,
                repeats=self.repeats(slot, inner),
                path=path,
                dims=dims,
                dtype=buffer.dtype,
                bursts="blocks" if region and region.tensor.fractal else bursts,
                region=region,
                stores=outward,
                routes=tuple(routes),
                performs=performs,
            )
        )

    def program(self, levels: tuple[str, ...], cores: int, copies: Mapping[str, int]) -> Program:
        steps = sorted(self.steps, key=lambda step: step.slot)
        if self.band.recurrence:  # its operations interleave, so all loads come before them and all stores after
            steps.sort(key=lambda step: 2 * step.stores if isinstance(step, Move) else 1)
        uses: dict[str, list[int]] = defaultdict(list)
        for number, step in enumerate(steps):
            for name in step.buffers:
                uses[name].append(number)
        moved = {step.buffers[0] for step in steps if isinstance(step, Move)}
        depths = [self.band.depth(step.slot) for step in steps]
        inside = [[n for n, depth in enumerate(depths) if depth > d] for d in range(len(self.band.stepped))]

        buffers = []
        for name, buffer in self.buffers.items():
            count = self._copies(buffer, name in moved, copies)
            first, last = uses[name][0], uses[name][-1]
            shallowest = min(depths[n] for n in uses[name])
            if count > 1 or name in self.resident or self.band.recurrence:
                first, last = 0, len(steps) - 1  # in flight, or in use, across iterations of an inner loop
            elif any(depths[n] > shallowest for n in uses[name]):
                first, last = min(first, inside[shallowest][0]), max(last, inside[shallowest][-1])
            buffers.append(structs.replace(buffer, copies=count, alloc=first, erase=last + 1))
        return Program(
            self.band,
            levels,
            cores,
            tuple(self.granules),
            self.matrix,
            tuple(self.regions),
            self.flows,
            tuple(buffers),
            tuple(steps),
            self.zeroed,
        )

    def _copies(self, buffer: Buffer, moved: bool, pins: Mapping[str, int]) -> int:
        if buffer.name in self.carried and pins.get(buffer.name, 1) > 1:
            raise InputError(f"{buffer.name} takes one copy: each tile reads what the one before it stored")
        if buffer.name in pins:
            return pins[buffer.name]
        default = self.target.memory[buffer.memory].copies
        if self.target.cube and buffer.memory == self.target.cube.accumulator:
            return pins.get(buffer.memory, default)
        if not moved or buffer.name in self.carried or buffer.name in self.accumulators:
            return 1
        return pins.get(buffer.memory, pins.get(EVERY_BUFFER, default))
