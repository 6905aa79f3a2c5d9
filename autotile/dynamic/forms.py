"""A band's structure apart from its sizes: taken from a solution at one size, and built again for all."""

from __future__ import annotations

import math
from typing import Any

from msgspec import Struct, structs

from autotile.dynamic.ranges import Ranges
from autotile.errors import Infeasible, InputError
from autotile.ir.formula import Number
from autotile.ir.pins import Pins
from autotile.polyhedral.footprint import Footprints, Span
from autotile.polyhedral.regions import Box
from autotile.program.granules import dense_granule, dense_rows
from autotile.program.hoisting import hoisted, loads, unhoistable, way_out
from autotile.program.layouts import Programs
from autotile.program.paths import check_paths
from autotile.program.program import Dim, Layout, Move, Operation, Program, Shape, Step
from autotile.program.scratch import UNBOUNDED
from autotile.program.splitting import split, why_not_split
from autotile.search.stagings import analyse
from autotile.stored.replay import band_of
from autotile.targets.schema import Target

_SUSPECT = 1 << 18  # an extent this large that the source does not have was made from stand-ins


class Form(Struct, frozen=True):
    """Loops go by name, since their numbers depend on the sizes."""

    ones: tuple[str, ...]  # it serves only where these sizes are 1
    index: int
    statements: tuple[str, ...]
    depth: int
    order: tuple[str, ...]
    layout: Layout  # but for its dense loops
    dense: tuple[str, ...]
    shared: tuple[str, ...]
    hoists: tuple[tuple[str, str, int], ...]  # a buffer, and the outermost loop and level that its load crosses

    @staticmethod
    def of(program: Program, index: int, ones: tuple[str, ...]) -> Form:
        band, names = program.band, [loop.name for loop in program.band.loops]
        crossed = ((move.buffers[0], *move.hoisted[0]) for move in loads(program).values() if move.hoisted)
        return Form(
            ones,
            index,
            tuple(member.statement.name for member in band.members),
            len(band.outer),
            tuple(names[k] for k in band.order),
            structs.replace(program.layout, dense=()),
            tuple(names[k] for k in program.layout.dense),
            tuple(sorted(names[k] for k in program.shared)),
            tuple((buffer, names[k], level) for buffer, k, level in crossed),
        )


Key = tuple[Form, ...]  # one variant of the kernel


class Reading:
    """The kernel at its stand-in sizes, but for those that are 1."""

    def __init__(self, ranges: Ranges, ones: tuple[str, ...], target: Target) -> None:
        self.target = target
        self.analysis = analyse(ranges.at_stand_ins(ones), target)
        self.footprints = Footprints(self.analysis.isl)
        self.meanings = ranges.meanings(ones)

    def program(self, form: Form, pins: Pins) -> Program:
        """At the stand-ins. What was legal at one size is checked again for all."""
        analysis, target = self.analysis, self.target
        band = band_of(analysis, target, form.statements, form.depth, form.order)
        names = [loop.name for loop in band.loops]
        if sorted(names) != sorted(form.order):
            raise Infeasible(f"the band of {form.statements[0]} has other loops at large sizes")
        programs, dense = Programs(analysis, self.footprints, target, band, pins), tuple(map(names.index, form.dense))
        if dense and dense not in dense_rows(programs[form.layout], target, gainful=False):
            raise Infeasible(f"{', '.join(form.dense)} do not form a dense row at every size")
        program = programs[structs.replace(form.layout, dense=dense)]
        check_paths(program, target)
        shared = list(map(names.index, form.shared))
        for k in (k for k in shared if band.loops[k].kind != "parallel"):
            if reason := why_not_split(analysis, program, k):
                raise Infeasible(f"{names[k]} cannot be split: {reason}")
        program = split(program, shared, target)
        depths = {}
        for number, move in loads(program).items():
            for pair in ((names.index(loop), level) for own, loop, level in form.hoists if own == move.buffers[0]):
                assert move.region
                if unhoistable(program, move.region.tensor.name) or pair not in move.around:
                    raise Infeasible(f"{move.buffers[0]} cannot be hoisted at every size")
                depths[number] = way_out(program, move).index(pair) + 1
        return hoisted(program, depths)

    def length(self, value: int) -> Any:
        if value >= _SUSPECT and value not in self.meanings:
            raise InputError(
                "a loop or a buffer of this kernel is no longer one of its own extents once it is scheduled"
            )
        return self.meanings.get(value, value)

    def symbolic(self, program: Program) -> Program:
        """With formulas for its extents. Only what the model reads is replaced."""
        return _Substitution(self, program).program()


class _Substitution:
    def __init__(self, reading: Reading, program: Program) -> None:
        self.reading, self.original = reading, program
        band = program.band
        loops, outer = (
            tuple(structs.replace(loop, extent=reading.length(loop.extent)) for loop in own)
            for own in (band.loops, band.outer)
        )
        self.band = structs.replace(band, loops=loops, outer=outer)
        self.granules = list(program.granules)
        if dense := program.layout.dense:
            self.granules[dense[0]] = dense_granule(self.band, program.regions, dense, reading.target)

    def program(self) -> Program:
        program = self.original
        return structs.replace(
            program,
            band=self.band,
            granules=tuple(self.granules),
            buffers=tuple(structs.replace(buffer, dims=self._shape(buffer.dims)) for buffer in program.buffers),
            steps=tuple(map(self._step, program.steps)),
        )

    def _span(self, span: Span) -> Span:
        size: Number
        if span.size == UNBOUNDED:
            return span
        if len(span.loops) > 1 and span.size == math.prod(self.original.band.loops[k].extent for k in span.loops):
            size = math.prod(self.band.loops[k].extent for k in span.loops)  # a side that several loops form
        else:
            size = self.reading.length(span.size)
        if any(abs(side.const) >= _SUSPECT for own in span.pieces for side in (own.value, *own.conditions)):
            raise InputError("two subscripts that share a buffer lie a run-time size apart")
        return structs.replace(span, size=size)

    def _box(self, box: Box | None) -> Box | None:
        return box and tuple(map(self._span, box))

    def _shape(self, dims: Shape) -> Shape:
        return tuple(
            Dim(self._span(dim.span), dim.level, tuple(self.granules[k] for k in dim.span.loops), dim.pad)
            if dim.span.size != UNBOUNDED
            else dim
            for dim in dims
        )

    def _step(self, step: Step) -> Step:
        if isinstance(step, Operation):
            return structs.replace(step, dims=self._shape(step.dims), serial=self._shape(step.serial))
        assert isinstance(step, Move)
        region = step.region and structs.replace(
            step.region, load=self._box(step.region.load), store=self._box(step.region.store)
        )
        return structs.replace(step, dims=self._shape(step.dims), region=region)
