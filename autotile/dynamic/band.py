"""One band's model for every size at once: its tiles as variables, and its buffers, limits and cycles as formulas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

from msgspec import structs

from autotile.dynamic.forms import Form, Substitution
from autotile.dynamic.ranges import Ranges
from autotile.dynamic.readings import Reading
from autotile.dynamic.stacking import best_order, stack
from autotile.errors import InputError
from autotile.ir.formula import Formula, Number, ceil_div, larger, round_up, smaller
from autotile.ir.size import readable
from autotile.ir.space import Rules, Space
from autotile.model.algebra import Given, Poly, terms_of
from autotile.model.model import SAME, Model, Structure
from autotile.model.trips import working_cores
from autotile.polyhedral.band import Member
from autotile.polyhedral.regions import separable
from autotile.program.program import PART, Move, Stage
from autotile.program.rewriting import STAGE_ALL
from autotile.program.splitting import combined_loops, reduces, split_reductions
from autotile.rewrite.joins import workspace_name, workspace_shape
from autotile.search.pinning import pinned_tiles
from autotile.search.pool import Solution
from autotile.targets.schema import DDR, Target

CYCLE = 1 << 24  # costs are whole numbers of this part of a cycle, so that C and Python rank alike
_RATIO = 1 << 10
_WORTH_A_CORE = 1 << 14  # bytes to clear or to join


def at_launch(space: Space) -> Space:
    """Return the space under the rules of a tiling function. Refuse the pins that it cannot keep at every size."""
    pins = space.pins
    refused: dict[str, object] = {"--queues": space.needs.queues}
    refused |= {key: True for key in pins.band_keys if key not in pins.split}
    if pin := next((text for text, given in refused.items() if given), None):
        raise InputError(f"a tiling function cannot take the pin {pin}")
    # Pinned tiles describe a kernel that exists, and that one is as written: it takes all its tiles, one by one.
    rules = Rules(as_written=True, without_rewrites=(STAGE_ALL,)) if pins.fix else Rules()
    return structs.replace(space, rules=structs.replace(rules, launches_bands=True))


class Launch(NamedTuple):
    """What a tiling function is given."""

    ranges: Ranges
    target: Target
    space: Space
    cores: Formula
    ub_bytes: Formula

    @staticmethod
    def of(ranges: Ranges, target: Target, space: Space) -> Launch:
        most = max(target.vector.cores, target.cube.cores if target.cube else 1)
        cores = ranges.formulas.variable("cores", 1, min(most, space.pins.cores or most))
        room = ranges.formulas.variable("ub_bytes", 1, target.memory[target.vector.memory].bytes)
        return Launch(ranges, target, space, cores, room)

    @property
    def inputs(self) -> list[Formula]:
        return [*self.ranges.sizes.values(), self.cores, self.ub_bytes]

    @property
    def title(self) -> str:
        sizes = " ".join(f"{name}={values[0]}..{values[-1]}" for name, values in self.ranges.ranges.items())
        return f"{self.ranges.kernel.name} on {self.target.name}, {sizes}"


class Need(NamedTuple):
    """`amount <= room`."""

    name: str
    amount: Number
    room: Number


class Temporary(NamedTuple):
    bits: int  # of an element
    bytes: Number


class SymbolicBand:
    def __init__(self, launch: Launch, reading: Reading, form: Form, examples: Sequence[Solution]) -> None:
        """`examples` are solutions of this form."""
        self.launch, self.reading, self.form, self.serves = launch, reading, form, reading.serves
        self.parametric = reading.program(form.mapping)
        self.program = program = Substitution(reading, self.parametric).program()
        self.loops = program.band.loops
        self.pinned = pinned_tiles(self.parametric, form.index, launch.space)
        self.cores = smaller(launch.cores, program.cores)
        self.model = Model(Structure(program, [(None,)] * len(self.loops)), launch.target, None, form.index == 0)
        self.model.cores = self.cores
        self.variables: list[Formula] = []
        self.point = (*map(self._tiles, range(len(self.loops))), *map(self._parts, range(len(self.loops))))
        self.point += tuple((self._variable(f"copies{v}", 1, most),) for v, most in self.model.copies.most.items())
        self.copies = self.model.copies.at(self.point)
        self._order = best_order(self.parametric, examples)

    @property
    def only_for(self) -> dict[str, int]:
        """The sizes that must be 0 or 1."""
        return dict.fromkeys(self.launch.ranges.zeros, 0) | dict.fromkeys(self.form.ones, 1)

    @property
    def edges(self) -> list[str]:
        """The inequalities outside which its tiles are left out."""
        strip = self.parametric.strip
        return [readable(edge) for edge in strip.edges(self.parametric.band)] if strip else []

    @property
    def wavefronts(self) -> list[str]:
        """The loops whose tile numbers add up to that of a wavefront."""
        return [loop.name for loop in self.loops if loop.kind == "sequential" and self.program.layout.wavefronts]

    @cached_property
    def plain_when_whole(self) -> bool:
        """Whether, with its reduction in one part, it is the band that splits none, but for a plain store."""
        split = self.parametric
        if not split.fills:
            return False
        parallel = {loop.name for loop in self.loops if loop.kind == "parallel"}
        plain = self.reading.program(self.form.undealt.dealing(parallel.intersection(self.form.mapping.parts)).mapping)
        return plain.buffers == split.buffers and [s.pipe for s in plain.steps] == [s.pipe for s in split.steps]

    def summary(self) -> str:
        """Return one line that says what a device kernel must do to implement this band."""
        mapping, program, layout = self.form.mapping, self.program, self.program.layout
        stores = [(step.region.tensor.name, step) for step in program.steps if isinstance(step, Move) and step.region]
        sides = (side for side, merged in zip(program.sides, layout.merged, strict=True) if merged)
        fills = program.fills
        skews = [_skew_text(m) for m in program.band.members if any(row and row.plain is None for row in m.schedule)]
        said = {
            "rewritten by": self.form.spelling,
            "statements": mapping.statements,
            "for each": [loop.name for loop in program.band.outer],
            "order": mapping.order,
            "levels": program.levels,
            "stages": list(map(_stage_text, program.stages)),
            "one side of the matrix": [" x ".join(self.loops[k].name for k in side) for side in sides],
            "dense row": layout.dense_row,
            "a row at a time along": [self.loops[k].name for k in sorted(program.single)],
            "ragged, with jobs dealt to the cores in turn": [loop.name for loop in self.loops if loop.ragged],
            "with jobs dealt to the cores in turn, only the tiles that meet": self.edges,
            "skewed to": skews,
            "with jobs dealt to the cores in turn, wavefronts over": self.wavefronts,
            "buffers apart for distant references to": sorted(separable(self.parametric.band)) if layout.apart else [],
            "dealt in parts": list(mapping.parts),
            "parts combined in DDR": [f"{name} by {store.combines}" for name, store in stores if store.combines],
            f"{'with several parts, ' * self.plain_when_whole}all cores first run": [m.statement.name for m in fills],
            "with one part, a plain store of": [m.statement.write.tensor for m in fills if self.plain_when_whole],
            "parts stored apart and then joined": [f"{name} by {s.partial}" for name, s in stores if s.partial],
            "hoisted": [f"{buffer} above {loop}" for buffer, (loop, _) in mapping.hoists.items()],
            "bypass": sorted(layout.bypass),
            "transposed": sorted(layout.transposed),
            "folded": ["short rows are reduced last"] if layout.folded else [],
            "workspace": list(self.temporaries),
            "only for": [f"{name}={size}" for name, size in self.only_for.items()],
            "only from": [f"{name}={size}" for name, size in self.reading.least.items()],
        }
        return "; ".join(f"{what} {', '.join(names)}" for what, names in said.items() if names)

    def _variable(self, name: str, least: int, most: Number, multiple: int = 1) -> Formula:
        self.variables.append(self.launch.ranges.formulas.variable(name, least, most, multiple))
        return self.variables[-1]

    def whole(self, k: int) -> Any:
        extent = self.loops[k].extent
        return round_up(extent, self.program.granules[k]) if self.program.matrix else extent

    def _tiles(self, k: int) -> tuple[Any, ...]:
        tiles, above = [], self.whole(k)
        granule = self.program.granules[k] if self.program.matrix else 1
        for level, pin in enumerate(self.pinned[k]):
            if pin is None:
                name = self.loops[k].name + (f"_{self.program.levels[level]}" if len(self.pinned[k]) > 1 else "")
                above = self._variable(f"t_{name}", granule, above, granule)
            elif pin not in (SAME, self.parametric.whole_tile(k)):
                above = smaller(above, pin)
            tiles.append(above)
        return tuple(tiles)

    def _parts(self, k: int) -> tuple[Any]:
        return (self._variable(f"p_{self.loops[k].name}", 1, self._most_parts(k)) if k in self.program.shared else 1,)

    def _most_parts(self, k: int) -> int:
        return self.launch.space.pins.parts(self.form.index, self.loops[k].name) or self.program.cores

    @cached_property
    def shapes(self) -> list[list[Any]]:
        """The shape of each buffer: the trips of the loops that it packs, then its tile."""
        program = self.program
        return [
            [*(program.trips(pair).value(self.point) for pair in b.packed), *(dim.width(self.point) for dim in b.dims)]
            for b in program.buffers
        ]

    @cached_property
    def sizes(self) -> list[Any]:
        """The bytes of one copy of each buffer."""
        return [
            math.prod(shape[: len(b.packed)]) * b.tile_bytes(math.prod(shape[len(b.packed) :]))
            for shape, b in zip(self.shapes, self.program.buffers, strict=True)
        ]

    def room(self, memory: str) -> range:
        """Return the largest free range of a memory, since a stack of buffers cannot step over a reserved one."""
        return max(self.model.target.memory[memory].free, key=len, default=range(0))

    @cached_property
    def placement(self) -> tuple[list[Any], dict[str, Any]]:
        """Each buffer's offset, and where the buffers of each memory end."""
        offsets, heights = stack(self.program, self._order, self.sizes, self.copies)
        starts = {name: self.room(name).start for name in heights}
        placed = [offset + starts[b.memory] for offset, b in zip(offsets, self.program.buffers, strict=True)]
        return placed, {name: height + starts[name] for name, height in heights.items()}

    @cached_property
    def needs(self) -> list[Need]:
        given = {self.launch.target.vector.memory: self.launch.ub_bytes}
        found = [
            Need(name, top, smaller(given.get(name, self.room(name).stop), self.room(name).stop))
            for name, top in self.placement[1].items()
        ]
        for limit in (limit for limit in self.model.limits if limit.kind != "capacity"):
            found.append(Need(limit.name or limit.kind, self._whole_number(limit.poly), limit.bound))
        return found

    @cached_property
    def fits(self) -> Any:
        return math.prod((need.amount <= need.room for need in self.needs), start=self.serves)

    @cached_property
    def jobs(self) -> Any:
        """Those with work. A ragged loop counts with an even spread."""
        if self.program.takes_turns:
            return larger(self._whole_number(self.model.cost.jobs), 1)
        return math.prod(self.program.trips(pair).value(self.point) for pair in self.program.jobs)

    @cached_property
    def working_cores(self) -> Any:
        return working_cores(self.program, self.point, self.jobs, self.cores)

    @cached_property
    def waves(self) -> Any:
        return ceil_div(self.jobs, self.cores)

    @cached_property
    def cost(self) -> Any:
        """The modelled cycles, in units of 1 / CYCLE."""
        lanes = self.model.band_cycles(self.waves, partial(self._sum, scale=CYCLE), partial(reduce, larger))
        return lanes + (self.model.core_start * smaller(self.jobs, self.cores) + self.beside) * CYCLE

    @cached_property
    def beside(self) -> Any:
        """An estimate of the cycles of the band that clears or joins a split reduction, which has no formulas."""
        target, size = self.model.target, 0
        cleared = {member.statement.write.tensor for member in self.program.fills}
        for step in self.program.steps:
            if (
                isinstance(step, Move)
                and step.region
                and (step.partial or (step.combines and step.region.tensor.name in cleared))
            ):
                tensor = step.region.tensor
                once = math.prod(map(self.reading.formula, tensor.shape)) * tensor.dtype.bits // 8
                size += once * (1 + (self._most_results(tensor.name) if step.partial else 0))
        if size == 0:
            return 0
        path = target.path[f"{target.vector.memory}->{DDR}"]
        cores = smaller(ceil_div(size, _WORTH_A_CORE), target.vector.cores)
        moving = ceil_div(size, cores * math.ceil(path.rate))
        if path.bus:
            moving = larger(moving, ceil_div(size, math.ceil(target.bus_rate(path.bus))))
        cycles = (2 * round(path.start + path.latency) + moving + round(target.core_start) * cores) * self.model.runs
        if not self.plain_when_whole:
            return cycles
        parts = (self.program.trips((k, PART if k in self.program.shared else 0)) for k in combined_loops(self.program))
        return cycles * (math.prod(trips.value(self.point) for trips in parts) > 1)

    @cached_property
    def rings(self) -> list[tuple[list[Any], Any, Any]]:
        """The shape of each ring, the bytes of one of its slots, and where it ends in a core's share."""
        found, end = [], 0
        for ring in self.program.rings:
            shape = [dim.width(self.point) for dim in ring.dims]
            size = math.prod(shape) * ring.dtype.bits // 8
            found.append((shape, size, end := end + size * ring.copies))
        return found

    @property
    def ring_bytes(self) -> Any:
        """Of one core."""
        return self.rings[-1][2] if self.rings else 0

    @cached_property
    def temporaries(self) -> dict[str, Temporary]:
        """Each tensor that passes through DDR, and the most parts that a result may be stored in."""
        found = {}
        for step in self.program.steps:
            if isinstance(step, Move) and step.region:
                tensor = step.region.tensor
                shape, bits = [self.reading.formula(size) for size in tensor.shape], tensor.dtype.bits
                if tensor.role == "temporary":
                    found[tensor.name] = Temporary(bits, ceil_div(math.prod(shape) * bits, 8))
                if step.partial:
                    slices = workspace_shape(shape, tensor.dtype, self._most_results(tensor.name), step.path.block)
                    name = workspace_name(self.reading.analysis.kernel, tensor.name)
                    found[name] = Temporary(bits, ceil_div(math.prod(slices) * bits, 8))
        return found

    def _most_results(self, tensor: str) -> Any:
        """Return the most partial results of a tensor: one for each part of a dealt loop, and each tile of another."""
        member = split_reductions(self.program)[tensor]
        loops = (k for k in combined_loops(self.program) if reduces(member, k))
        return math.prod(self._most_parts(k) if k in self.program.shared else self.loops[k].extent for k in loops)

    def _whole_number(self, poly: Poly) -> Any:
        """Return the polynomial as a formula, rounded up."""
        return ceil_div(self._sum(poly, poly.denominator), poly.denominator)

    def _sum(self, poly: Poly, scale: int) -> Any:
        """Return the polynomial times `scale` as a formula, with each coefficient rounded."""
        by_coefficient: dict[int, Number] = {}  # so that each is multiplied once
        for product, coefficient in self.terms(poly).items():
            rounded = round(coefficient * scale)
            by_coefficient[rounded] = by_coefficient.get(rounded, 0) + product
        return sum(products * rounded for rounded, products in by_coefficient.items())

    def terms(self, poly: Poly) -> dict[Number, Fraction]:
        """Return the polynomial as products of formulas, each with its coefficient."""
        coefficients: dict[Number, Fraction] = {}
        for monomial, numerator in poly.parts.items():
            coefficient = Fraction(numerator, poly.denominator)
            product: Number = 1
            for term in (self.model.terms.terms[number] for number in terms_of(monomial)):
                value = term.value(self.point)
                if isinstance(term, Given) and term.bottom != 1:  # a share of a whole
                    value, coefficient = smaller(value * _RATIO // term.bottom, _RATIO), coefficient / _RATIO
                if isinstance(value, Formula):
                    product *= value
                else:
                    coefficient *= int(value)
            coefficients[product] = coefficients.get(product, 0) + coefficient
        return coefficients


def _skew_text(member: Member) -> str:
    rows = (row.text(member.statement.loops) if row else "-" for row in member.schedule)
    return readable(f"{member.statement.name}[{', '.join(rows)}]")


def _stage_text(stage: Stage) -> str:
    return " ".join(["cube" if stage.matrix else "vector", *(member.statement.name for member in stage.members)])
