"""Collects the buffers and steps of a band, then gives each buffer its copies and its lifetime."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby

from msgspec import structs

from autotile.errors import InputError
from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.builder import unique
from autotile.ir.dtypes import DType
from autotile.ir.expr import Expr, loads, substitute
from autotile.ir.mapping import BandMapping
from autotile.ir.pins import EVERY_BUFFER
from autotile.polyhedral.band import Band, Member
from autotile.polyhedral.dependences import Analysis, Reference
from autotile.polyhedral.footprint import Footprints, Span
from autotile.polyhedral.pages import pages_of
from autotile.polyhedral.regions import Box, Region
from autotile.polyhedral.strips import Strip
from autotile.program.lifetimes import in_place_operations, single_copy_lifetimes
from autotile.program.program import Buffer, Bursts, Dim, Move, Program, Route, Shape, Step, TileLoop
from autotile.program.scratch import scratch_buffers, terms_in_band
from autotile.targets.schema import DDR, Path, Target

SLOTS = 2


def buffers_in(values: Iterable[Expr]) -> list[str]:
    read = (load for value in values if not isinstance(value, Affine) for load in loads(value))
    return list(dict.fromkeys(load.tensor for load in read))


class Assembly:
    def __init__(
        self,
        analysis: Analysis,
        footprints: Footprints,
        target: Target,
        band: Band,
        regions: Sequence[Region],
        mapping: BandMapping,
        single: frozenset[int],
        strip: Strip | None,
    ) -> None:
        self.analysis, self.footprints, self.target, self.band = analysis, footprints, target, band
        self.regions, self.mapping, self.layout, self.single = regions, mapping, mapping.layout, single
        self.dense, self.strip = band.numbered(self.layout.dense_row), strip
        self.region_of = {reference: region for region in self.regions for reference in region.references}
        self.granules = [1] * len(band.loops)
        self.matrix: tuple[int, int, int] | None = None
        self.sides: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
        self.merged: dict[Span, int] = {}  # sides of a matrix that several loops form, each with its granule
        self.flows: dict[str, list[str]] = {}
        self.buffers: dict[str, Buffer] = {}
        self.steps: list[Step] = []
        self.accumulators: set[str] = set()
        self.resident: set[str] = set()  # buffers that hold data across the inner tile level
        self.carried: set[str] = set()
        self.slotted: set[str] = set()  # one unit fills a copy while the other reads the last
        self.pieces: frozenset[int] | None = None  # the loops that a mixed band's current vector stage tiles
        self.foldable = False
        self.operators: set[str] = set()
        self.zeroed: dict[str, Member] = {}
        self.cleared: dict[str, float] = {}
        self._subscripts: dict[object, tuple[Expr, ...]] = {}
        self._shapes: dict[object, Shape] = {}
        self._loops: dict[object, frozenset[TileLoop]] = {}

    def written(self, member: Member) -> Region:
        return self.region_of[Reference(member.index, len(member.statement.accesses) - 1)]

    def loop_box(self, loops: Sequence[int]) -> Box:
        return tuple(map(self._loop_spans.__getitem__, loops))

    @cached_property
    def _loop_spans(self) -> list[Span]:
        loops = enumerate(self.band.loops)
        return [self.footprints.span(self.band, loop.extent, (iterator(k) - loop.start,), False) for k, loop in loops]

    def shape(self, box: Box, level: int, memory: str, dtype: DType, row_bytes: int | None = None) -> Shape:
        """Return the stored shape of a box: no dimensions of size 1, and rows padded to the memory's alignment."""
        align = self.target.memory[self.target.vector.memory if memory == DDR else memory].align
        pad = max((row_bytes or align) * 8 // dtype.bits, 1)
        # A buffer that the cube reads or writes holds one matrix, even if other loops index its tensor.
        sides: tuple[int, ...] | None = self.matrix if level and memory != self.target.vector.memory else None
        sides = sides and (*sides, *(k for side in self.merged for k in side.loops))
        key = (box, level, pad, sides, self.pieces)
        if key not in self._shapes:
            spans = [s for s in box if s.size > 1 or any(self.granules[k] > 1 for k in s.loops)]
            spans = [s for s in spans if not sides or set(sides) & set(s.loops)] or [Span(1, (ZERO,), (), ())]
            pad = 1 if set(spans[-1].loops) & set(self.dense) else pad
            self._shapes[key] = tuple(
                Dim(
                    span,
                    self.level_of(span, level),
                    tuple(self.granules[k] for k in span.loops),
                    math.lcm(self.merged.get(span, 1), pad if place == len(spans) else 1),
                )
                for place, span in enumerate(spans, 1)
            )
        return self._shapes[key]

    def level_of(self, span: Span, level: int) -> int:
        long = (k for k in span.loops if self.band.loops[k].extent > 1)
        return level if self.pieces is None or self.pieces.issuperset(long) else 0

    def buffer(
        self, stem: str, tensor: str, memory: str, dtype: DType, box: Box, level: int, transposed: bool = False
    ) -> str:
        name = unique(f"{stem}_ring" if memory == DDR else f"{stem}_local_{memory}", self.buffers)
        dims = self.shape(box[::-1] if transposed else box, level, memory, dtype)
        self.buffers[name] = Buffer(name, tensor, memory, dtype, box, dims, transposed)
        return name

    def region_buffer(self, region: Region, memory: str, level: int, transposed: bool = False) -> str:
        """Add a buffer for a region's box, and return its name."""
        tensor = region.tensor
        return self.buffer(tensor.name, tensor.name, memory, tensor.dtype, region.box, level, transposed)

    def in_band(self, member: Member, subscripts: tuple[Expr, ...]) -> tuple[Expr, ...]:
        key = (subscripts, member.iterators)
        if key not in self._subscripts:
            self._subscripts[key] = tuple(substitute(index, member.iterators) for index in subscripts)
        return self._subscripts[key]

    def around(self, slot: int, level: int, inner: Sequence[int] | None = None) -> frozenset[TileLoop]:
        """The tile loops around a step. Below level 0 they are those of `inner`, if it is given."""
        outer = self.band.enclosing(self.band.depth(slot))
        key = (outer, level, inner and tuple(inner))
        if key not in self._loops:
            levels = [outer, *[outer if inner is None else inner] * level]
            self._loops[key] = frozenset((k, number) for number, loops in enumerate(levels) for k in loops)
        return self._loops[key]

    def move(
        self,
        near: str,
        far: str | Region,
        outward: bool,
        slot: int,
        around: frozenset[TileLoop],
        bursts: Bursts = "rows",
        routes: Sequence[Route] = (),
        performs: Member | None = None,
        path: Path | None = None,
    ) -> None:
        """Add a transfer between the buffer `near` and either another buffer or a region of DDR."""
        buffer, region = self.buffers[near], far if isinstance(far, Region) else None
        dims, level = buffer.dims, max((level for _, level in around), default=0)
        if isinstance(far, Region):
            box = far.store if outward else far.load
            assert box is not None
            dims = self.shape(box, level, buffer.memory, buffer.dtype)
            ends = [(buffer.memory, near), (DDR, far.tensor.name)]
        else:
            if level > dims[0].level:  # an epilogue drains the accumulator piece by piece
                dims = self.shape(buffer.box, level, buffer.memory, buffer.dtype)
            ends = [(buffer.memory, near), (self.buffers[far].memory, far)]
        (source, origin), (destination, goal) = ends if outward else ends[::-1]
        path = path or self.target.between(source, destination)
        assert path
        indices = [index for route in routes for index in (*route.far, route.guard) if index]
        self.steps.append(
            Move(
                label=f"{goal} = {origin}",
                pipe=path.pipe,
                buffers=(near, *(filter(self.buffers.get, buffers_in(indices)) if isinstance(far, Region) else [far])),
                slot=slot,
                around=around,
                path=path,
                dims=dims,
                dtype=buffer.dtype,
                bursts="elements" if buffer.transposed else "blocks" if region and region.tensor.fractal else bursts,
                region=region,
                stores=outward,
                routes=tuple(routes),
                performs=performs,
                pages=pages_of(routes[0].far) if region and routes and routes[0].member.statement.paged else None,
                combines=region.combines if region and outward else None,
                ring=not region and DDR in (source, destination),
                crosses=not region and (self.pieces is not None or DDR in (source, destination)),
            )
        )

    def program(self, levels: tuple[str, ...], cores: int) -> Program:
        mapping, steps = self.mapping, sorted(self.steps, key=lambda step: step.slot)
        if self.band.recurrence:  # its operations interleave, so all loads come before them and all stores after
            steps.sort(key=lambda step: 1 if not isinstance(step, Move) else 2 if step.stores else 0)
        moved = {step.buffers[0] for step in steps if isinstance(step, Move)}
        lives = single_copy_lifetimes(self.band, steps, self.resident)
        scratch = terms_in_band(mapping.scratch, self.band, self.buffers)
        hosts = {term.memory for term in scratch if mapping.queues}
        buffers, rings, hosted = [], [], []
        for name, buffer in self.buffers.items():
            if buffer.memory == DDR:
                rings.append(structs.replace(buffer, copies=SLOTS, erase=len(steps)))
            elif buffer.memory in hosts and buffer.tensor not in mapping.queues:
                count, (alloc, erase) = self._copies(buffer, False)[0], lives[name]
                hosted.append(structs.replace(buffer, copies=count, alloc=alloc, erase=erase, in_scratch=True))
            else:
                count, flexible = self._copies(buffer, name in moved)
                alloc, erase = lives[name] if mapping.reuse else (0, len(steps))
                buffers.append(structs.replace(buffer, copies=count, flexible=flexible, alloc=alloc, erase=erase))
        buffers += [*scratch_buffers(scratch, self.band, self.buffers, self.target, len(steps)), *hosted]
        strict = {name: m.address_align for name, m in self.target.memory.items() if m.address_align > m.align}
        buffers = [structs.replace(b, align=strict[b.memory]) if b.memory in strict else b for b in buffers]
        return Program(
            self.band,
            mapping,
            levels,
            cores,
            tuple(self.granules),
            self.matrix,
            self.sides,
            tuple(self.regions),
            {name: [memory for memory, _ in groupby(flow)] for name, flow in self.flows.items()},
            tuple(buffers),
            tuple(steps),
            in_place_operations(self.band, steps, buffers, mapping.in_place) if mapping.reuse else (),
            self.zeroed,
            self.foldable,
            cleared=self.cleared,
            scratch=scratch,
            rings=tuple(rings),
            single=self.single,
            carried=frozenset(self.carried),
            operators=frozenset(self.operators),
            strip=self.strip,
            residence=self.analysis.residence,
        )

    def _copies(self, buffer: Buffer, moved: bool) -> tuple[int, bool]:
        """Return the buffer's number of copies, and whether the solver may take one instead."""
        pins = self.mapping.copies
        if buffer.name in self.carried and pins.get(buffer.name, 1) > 1:
            raise InputError(f"{buffer.name} takes one copy: each tile reads what the one before it stored")
        accumulator = buffer.name in self.zeroed
        if buffer.name in pins:
            return pins[buffer.name], False
        if buffer.name in self.slotted:
            return pins.get(buffer.memory, SLOTS if accumulator else pins.get(EVERY_BUFFER, SLOTS)), False
        if not accumulator and (not moved or buffer.name in self.carried or buffer.name in self.accumulators):
            return 1, False
        if buffer.memory in pins or EVERY_BUFFER in pins:
            return pins.get(buffer.memory, 1 if accumulator else pins.get(EVERY_BUFFER, 1)), False
        most = self.target.memory[buffer.memory].copies
        return most, most > 1
