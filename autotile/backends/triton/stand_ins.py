"""Turns a plan for some sizes into a variant for a range of them.

The plan is lowered at huge sizes that stand in for the real ones, and the back end writes each number that comes from
them as its formula. That is done twice, with other stand-ins. If the two texts differ, some number was missed.
"""

from __future__ import annotations

import copy
import itertools
import random
from collections.abc import Iterator

from msgspec import structs

from autotile.backends.triton.planning import TritonPlan, nest_of_one_core
from autotile.codegen.triton.module import Module
from autotile.codegen.triton.sizes import FIRST_SIZE, NEAR, Sizes
from autotile.codegen.triton.values import Inexpressible
from autotile.codegen.triton.variants import Variant
from autotile.dynamic.ranges import Ranges
from autotile.frontends.open_nest import FIRST_SYMBOL
from autotile.ir.affine import Affine, iterator
from autotile.ir.dtypes import Kind
from autotile.ir.expr import Const, Expr, Load, Op, iterators, substitute
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.mapping import BandMapping, Mapping
from autotile.program.build import build
from autotile.search.placing import place
from autotile.search.plans import best_plans

_LEAST = 1 << 36
WHOLE = 1 << 41  # a tile that covers any loop
_TRIES = 40


def for_any_size(planned: TritonPlan) -> Mapping:
    """Return the plan's mapping with its blocks as tiles, and with the loops that stay whole left open."""
    mapping, as_run = planned.plan.mapping, zip(planned.planning.programs, planned.variant.launches, strict=True)
    assert mapping
    bands = {program.mapping.statements: (program, launch) for (program, _), launch in as_run}

    def opened(band: BandMapping) -> BandMapping:
        program, launch = bands[band.statements]
        tiles = {}
        for k, loop in enumerate(program.band.loops):
            (outer, *inner), block = band.tiles[loop.name], WHOLE if loop.whole else launch.blocks.get(k, 1)
            tiles[loop.name] = (block, *(block if tile == outer else tile for tile in inner))
        return structs.replace(band, tiles=tiles, in_place=None, beside=tuple(map(opened, band.beside)))

    return structs.replace(mapping, bands=tuple(map(opened, mapping.bands)))


def ranged_variant(planned: TritonPlan, ranges: Ranges) -> Variant:
    """Return a variant that serves all sizes at which the plan's whole loops fit its blocks."""
    first, second = (next(_variants(planned, ranges, descending), None) for descending in (False, True))
    read = {name: values for name, values in ranges.ranges.items() if name not in ranges.zeros}
    if not first or not second or Module(first, read).source() != Module(second, read).source():
        raise Inexpressible("a bound or a value depends on the sizes in a way that has no formula here")
    return first


def _variants(planned: TritonPlan, ranges: Ranges, descending: bool) -> Iterator[Variant]:
    """Yield the plan at stand-ins that no block divides by chance, which would spare a mask that other sizes need."""
    mapping, target = for_any_size(planned), planned.planning.target
    for seed in range(int(descending), _TRIES, 2):
        reading = _Reading(ranges, seed, descending)
        planning = place(build(reading.kernel, target, mapping))
        if len(planning.programs) != len(planned.variant.launches):
            return
        tiled = [
            (loop.extent, form, launch.blocks[k])
            for (program, _), launch in zip(planning.programs, planned.variant.launches, strict=True)
            for k, loop in enumerate(program.band.loops)
            if (form := reading.sizes.form(loop.extent)) and k in launch.blocks and not loop.whole
        ]
        if all(extent % block or not (form % block).terms for extent, form, block in tiled):
            counts = {-(-extent // block): (form + block - 1) // block for extent, form, block in tiled}
            sizes = reading.sizes._replace(formulas={**reading.sizes.formulas, **_unambiguous(counts)})
            plan = best_plans(planning, 1)[0]
            bands = zip(planned.variant.launches, plan.bands_as_run, strict=True)
            launches = [launch._replace(programs=band.cores) for launch, band in bands]
            yield Variant(nest_of_one_core(planning, plan), launches, sizes)


def _unambiguous(formulas: dict[int, Affine]) -> dict[int, Affine]:
    """Leave out those that lie near a different one, as `T // 2` does to `(T + 1) // 2`."""
    return {
        number: formula
        for number, formula in formulas.items()
        if all(abs(number - near) > 2 * NEAR or other.terms == formula.terms for near, other in formulas.items())
    }


class _Reading:
    """The kernel at one set of stand-ins, and what its numbers mean."""

    def __init__(self, ranges: Ranges, seed: int, descending: bool) -> None:
        symbols, draw = ranges.builder.symbols, random.Random(seed)
        drawn = sorted((draw.randrange(_LEAST, 2 * _LEAST) for _ in symbols), reverse=descending)
        ranges = copy.copy(ranges)
        ranges.stand_ins = dict(zip(symbols, drawn, strict=True)) | dict.fromkeys(ranges.zeros, 0)
        self._seed, self._places = seed, [list(ranges.ranges).index(name) for name in symbols]
        self._constants: dict[Expr, float] = {}
        variables = [iterator(k) for k, name in enumerate(symbols) if name not in ranges.zeros]
        self._forms = [*ranges.lengths, *variables, *(a - b for a, b in itertools.combinations(variables, 2))]
        self.kernel = self._marked_kernel(ranges.open, ranges.at_stand_ins(()))

        formulas: dict[int, Affine] = {}
        in_order = [iterator(k) * (name not in ranges.zeros) for k, name in zip(self._places, symbols, strict=True)]
        for form in self._forms:
            number, formula = form.evaluate(list(ranges.stand_ins.values())), form.substitute(in_order)
            if formula.terms and formulas.setdefault(number, formula) != formula:
                raise Inexpressible(f"the extent {form.text(symbols)} cannot be told from another")
        constants = {marker: value for value, marker in self._constants.items()}
        self.sizes = Sizes({name: ranges.running[name] for name in ranges.ranges}, _unambiguous(formulas), constants)

    def _marked_kernel(self, symbolic: Kernel, kernel: Kernel) -> Kernel:
        def marked(open_: Statement, statement: Statement) -> Statement:
            self._marked(open_.write.element, statement.write.element)
            guard = statement.guard and open_.guard and self._marked(open_.guard, statement.guard)
            return structs.replace(statement, value=self._marked(open_.value, statement.value), guard=guard)

        if len(symbolic.statements) != len(kernel.statements):
            raise Inexpressible("which statements run depends on the sizes")
        return structs.replace(kernel, statements=tuple(map(marked, symbolic.statements, kernel.statements)))

    def _marked(self, symbolic: Expr, value: Expr) -> Expr:
        """Return the value with a literal of its own for each part that the front end folded from sizes."""
        variables = iterators(symbolic)
        if max(variables, default=0) < FIRST_SYMBOL:
            return value
        if isinstance(value, Const) and min(variables) >= FIRST_SYMBOL and value.dtype.kind is not Kind.BOOL:
            return Const(self._marker(symbolic, value), value.dtype)
        if isinstance(value, Op) and value.op == "cast":
            return structs.replace(value, args=(self._marked(symbolic, value.args[0]),))
        match symbolic, value:
            case Op("cast", (inner,), _), _:
                return self._marked(inner, value)
            case Op(op, args, _), Op() if isinstance(value, Op) and value.op == op:
                return structs.replace(value, args=tuple(map(self._marked, args, value.args)))
            case Load(_, subscripts, _), Load(_, known, _) if tuple(map(self._marked, subscripts, known)) == known:
                return value
            case Affine(terms, _), Affine():
                sized = [(atom, c) for atom, c in terms if max(Affine(((atom, c),)).iterators) >= FIRST_SYMBOL]
                if (part := Affine(tuple(sized))).linear:
                    self._forms.append(part.substitute({k: iterator(k - FIRST_SYMBOL) for k in part.iterators}))
                    return value
        raise Inexpressible("a value depends on the sizes in a way that has no formula here")

    def _marker(self, symbolic: Expr, value: Const) -> float:
        """Return a literal that no rewrite rounds: a large integer, or a fraction of 8 bits."""
        renamed = [*map(iterator, range(FIRST_SYMBOL)), *(iterator(FIRST_SIZE + place) for place in self._places)]
        count, whole = len(self._constants), value.dtype.kind is Kind.INT
        marker = (1 << 30) + 7919 * (count + 64 * self._seed) if whole else (139 + 2 * count) / (512 << self._seed % 4)
        return self._constants.setdefault(
            substitute(symbolic, renamed), marker if value.value >= 0 or whole else -marker
        )
