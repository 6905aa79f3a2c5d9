"""A band's structure apart from its sizes: taken from a solution at one size, and built again for all."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct, structs

from autotile.dynamic.readings import Reading, Spelling
from autotile.errors import InputError
from autotile.ir.formula import larger
from autotile.ir.mapping import BandMapping
from autotile.ir.size import symbols_in
from autotile.polyhedral.band import Lengths, Loop
from autotile.polyhedral.footprint import Span
from autotile.polyhedral.occupancy import Occupancy
from autotile.polyhedral.regions import Box
from autotile.program.granules import dense_granule
from autotile.program.program import Dim, Move, Operation, Program, Shape, Step
from autotile.program.scratch import UNBOUNDED


class Form(Struct, frozen=True, cache_hash=True):
    ones: tuple[str, ...]  # it serves only where these sizes are 1
    index: int
    mapping: BandMapping  # with its numbers open
    spelling: Spelling = ()

    @staticmethod
    def of(program: Program, index: int, ones: tuple[str, ...], spelling: Spelling) -> Form:
        return Form(ones, index, program.mapping, spelling).dealing(program.band.named(program.shared))

    def dealing(self, loops: Iterable[str]) -> Form:
        """Return the form with these loops dealt in parts too."""
        parts = dict.fromkeys(sorted({*self.mapping.parts, *loops}))
        return structs.replace(self, mapping=structs.replace(self.mapping, parts=parts))

    @property
    def undealt(self) -> Form:
        return structs.replace(self, mapping=structs.replace(self.mapping, parts={}))


Key = tuple[Form, ...]  # one variant of the kernel


class Substitution:
    """Turns the sizes of a program into formulas of a launch's inputs. Only what the model reads is replaced."""

    def __init__(self, reading: Reading, program: Program) -> None:
        self.formula, self.original = reading.formula, program
        band = program.band
        self.band = structs.replace(band, loops=self._loops(band.loops), outer=self._loops(band.outer))
        self.granules = list(program.granules)
        if dense := program.dense:
            self.granules[dense[0]] = dense_granule(self.band, program.regions, dense, reading.target)

    def program(self) -> Program:
        program = self.original
        return structs.replace(
            program,
            band=self.band,
            granules=tuple(self.granules),
            buffers=tuple(structs.replace(buffer, dims=self._shape(buffer.dims)) for buffer in program.buffers),
            rings=tuple(structs.replace(ring, dims=self._shape(ring.dims)) for ring in program.rings),
            steps=tuple(map(self._step, program.steps)),
            strip=program.strip and program.strip.with_sizes(self.formula),
            occupancy=self._occupancy(program.occupancy),
            residence=program.residence._replace(working_set=self.formula(program.residence.working_set)),
        )

    def _loops(self, loops: Iterable[Loop]) -> tuple[Loop, ...]:
        return tuple(map(self._loop, loops))

    def _loop(self, loop: Loop) -> Loop:
        if lengths := loop.lengths:  # the bounds of a remainder's formula do not show its sign
            *others, longest = (tuple(map(self.formula, each)) for each in lengths.counts)
            counts = [*((length, larger(count, 0)) for length, count in others), (longest[0], larger(longest[1], 1))]
            lengths = Lengths.of(counts, lengths.groups)
        return structs.replace(loop, extent=self.formula(loop.extent), lengths=lengths)

    def _occupancy(self, occupancy: Occupancy | None) -> Occupancy | None:
        return occupancy and occupancy.with_sizes(self.formula)

    def _span(self, span: Span) -> Span:
        if symbols_in(side.const for piece in span.pieces for side in (piece.value, *piece.conditions)):
            raise InputError("two subscripts that share a buffer lie a run-time size apart")
        return structs.replace(span, size=self.formula(span.size))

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
            dims, serial = self._shape(step.dims), self._shape(step.serial)
            return structs.replace(step, dims=dims, serial=serial, occupancy=self._occupancy(step.occupancy))
        assert isinstance(step, Move)
        if region := step.region:
            region = structs.replace(region, load=self._box(region.load), store=self._box(region.store))
        return structs.replace(step, dims=self._shape(step.dims), region=region)
