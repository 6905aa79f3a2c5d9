"""A program with parameters in place of its sizes, and without its statements: all that its model is built from.

A parameter has no arithmetic, so whatever depends on a size must be among the `Measures`, or in the value of a term.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace

from autotile.model.algebra import Given
from autotile.model.measures import Measures, Passage
from autotile.model.transfers import Spacing
from autotile.polyhedral.band import Band, Loop
from autotile.polyhedral.regions import Region
from autotile.program.program import Dim, Move, Operation, Program, Shape, Step
from autotile.targets.schema import Target


class Parameter(Struct, frozen=True, cache_hash=True, gc=False):
    """Stands for a size, or for something that has sizes in it. It tells only which loops that lies along."""

    role: Hashable
    number: int  # among the band's values in that role
    loops: tuple[int, ...] = ()
    gathered: bool = False


class Outline(Struct, frozen=True):
    program: Program
    measures: Measures
    chip: str  # the whole target, as text

    def __hash__(self) -> int:
        steps = [(step.label, step.around) for step in self.program.steps]
        return hash((self.chip, self.program.buffers, *steps, *self.measures.passages.values()))


class Outliner:
    """Outlines the programs of one band, with the same parameters in all."""

    def __init__(self) -> None:
        self._roles: dict[Hashable, dict[Any, Parameter]] = defaultdict(dict)
        self._filled: dict[Struct, Any] = {}  # what each parameter stands for, and each record that has some
        self._shapes: dict[Shape, Shape] = {}
        self._passages: dict[tuple[Shape, Passage], Passage] = {}
        self._by_id: dict[int, tuple[Any, Any]] = {}  # each holds its object, so no other takes that id

    def outline(self, program: Program, measures: Measures, target: Target) -> Outline:
        bare = replace(
            program,
            band=self._once(program.band, self._band),
            regions=tuple([self._once(region, _bare_region) for region in program.regions]),
            buffers=tuple([replace(buffer, box=(), dims=self._shape(buffer.dims)) for buffer in program.buffers]),
            steps=tuple(map(self._step, program.steps)),
            stages=tuple([replace(stage, members=()) for stage in program.stages]),
            zeroed=dict.fromkeys(program.zeroed),
            granules=(),
            rings=(),
            fills=(),
            strip=self._along_loops(program.strip),
            occupancy=self._along_loops(program.occupancy),
            residence=program.residence._replace(working_set=0),
            miss_share=None,
        )
        return Outline(bare, self._measures(measures, bare), self._once(target, repr))

    def fill(self, value: Any) -> Any:
        """Return a term, or any part of one, with each parameter's value in its place."""
        if type(value) is tuple:
            return tuple(map(self.fill, value))
        if not isinstance(value, Struct):
            return value
        if (filled := self._filled.get(value)) is None:
            filled = self._filled[value] = type(value)(*map(self.fill, astuple(value)))
        return filled

    def _parameter(self, role: Hashable, value: Any, loops: tuple[int, ...] = (), gathered: bool = False) -> Any:
        """0, 1 and None stay as they are, since the model has less to say of them."""
        if value in (0, 1, None):
            return value
        if (parameter := (known := self._roles[role]).get(value)) is None:
            parameter = known[value] = Parameter(role, len(known), loops, gathered)
            self._filled[parameter] = value
        return parameter

    def _once(self, thing: Any, work: Callable[[Any], Any]) -> Any:
        if (found := self._by_id.get(id(thing))) is None:
            found = self._by_id[id(thing)] = thing, work(thing)
        return found[1]

    def _along_loops(self, thing: Any) -> Any:
        return thing and self._parameter(thing.loops, thing, thing.loops)

    def _band(self, band: Band) -> Band:
        return replace(band, loops=tuple(map(self._loop, band.loops)), outer=(), members=(), dependences=(), carried=())

    def _loop(self, loop: Loop) -> Loop:
        extent, whole = self._parameter(loop.name, loop.extent), self._parameter("whole", loop.whole)
        ragged = loop.ragged and replace(loop.ragged, hull=range(0))
        lengths = loop.lengths and self._fields(loop.name, loop.lengths)
        return replace(loop, start=0, extent=extent, whole=whole, ragged=ragged, lengths=lengths)

    def _fields(self, role: Hashable, record: Any) -> Any:
        """Return a record of numbers, with a parameter for each."""
        values = astuple(record) if isinstance(record, Struct) else record
        return type(record)(*(self._parameter((role, place), value) for place, value in enumerate(values)))

    def _shape(self, dims: Shape) -> Shape:
        if (shape := self._shapes.get(dims)) is None:
            shape = self._shapes[dims] = tuple(map(self._dim, dims))
        return shape

    def _dim(self, dim: Dim) -> Dim:
        span = dim.span
        bare = Dim(self._parameter((span.loops, dim.level), dim, span.loops, span.gathered), dim.level, (), dim.pad)
        self._filled[bare] = dim
        return bare

    def _step(self, step: Step) -> Step:
        if isinstance(step, Move):
            region = step.region and self._once(step.region, _bare_region)
            return replace(step, performs=None, dims=self._shape(step.dims), region=region, routes=())
        assert isinstance(step, Operation)
        return replace(
            step,
            performs=None,
            dims=self._shape(step.dims),
            serial=self._shape(step.serial),
            member=None,
            action=None,
            mirrors=step.mirrors and self._parameter("mirrors", step.mirrors),
            occupancy=self._along_loops(step.occupancy),
        )

    def _measures(self, measures: Measures, bare: Program) -> Measures:
        passages = {n: self._passage(bare.steps[n], passage) for n, passage in measures.passages.items()}
        missing, uncached = self._share("missing", measures.missing), self._share("uncached", measures.uncached)
        return Measures(passages, missing, uncached, self._fields("cores", measures.cores), measures.may_store_plainly)

    def _share(self, role: str, share: Given) -> Given:
        (part,) = share.summed
        return Given((self._parameter((role, "part"), part),), self._parameter((role, "whole"), share.bottom))

    def _passage(self, move: Any, passage: Passage) -> Passage:
        """Moves of one shape have the same parameters, so that the model prices them once."""
        if (found := self._passages.get(key := (move.dims, passage))) is None:
            number, (pitches, far, near) = partial(self._parameter, move.dims), passage.spacing
            pitches = tuple(self._fields((move.dims, way), pitch) for way, pitch in enumerate(pitches))
            spacing = Spacing(pitches, tuple(map(number, far)), tuple(map(number, near)))
            cuts = tuple(replace(cut, step=number(cut.step), room=number(cut.room)) for cut in passage.cuts)
            found = self._passages[key] = Passage(number(passage.bits), spacing, cuts)
        return found


def _bare_region(region: Region) -> Region:
    tensor = replace(region.tensor, shape=(), declared=None)
    return replace(region, tensor=tensor, references=(), box=(), load=None, store=None, writes=())
