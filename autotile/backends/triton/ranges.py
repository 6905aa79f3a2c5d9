"""One module for ranges of sizes: a few plans, and a tree of thresholds that tells the launcher which to take."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from autotile.backends.triton.any_size import for_any_size, ranged_variant
from autotile.backends.triton.planning import TritonPlan, plans_for_triton
from autotile.codegen.triton.module import Module
from autotile.codegen.triton.values import Inexpressible
from autotile.codegen.triton.variants import Choice, Tree, Variant
from autotile.dynamic.ranges import Ranges
from autotile.errors import Error
from autotile.ir.isl import within_limits
from autotile.ir.kernel import Kernel
from autotile.ir.size import evaluate
from autotile.ir.space import Space
from autotile.program.build import build
from autotile.search.placing import place
from autotile.search.solvers import Solver
from autotile.targets.schema import Target

MAX_VARIANTS = 8
_POINTS, _MOST_ON_AN_AXIS, _PLANNED = 40, 12, 14  # points that are priced in all and along one size, and planned
_GAIN = 0.1  # a further variant is compiled only if the shares that it saves at the points add up to this
_UNPRICED = 4.0  # times the best, for a plan that runs at sizes where the model cannot rebuild it

Point = tuple[int, ...]
Cell = tuple[range, ...]  # of each size


@within_limits()
def module_for_ranges(ranges: Ranges, target: Target, space: Space, solver: Solver) -> Module:
    """A size of 0 removes statements, so each such case that leaves any has a variant of its own."""
    cases = {case.zeros: _Candidates(case, target, space, solver).tree(1) for case in ranges.zero_cases()}
    if len(cases) >= MAX_VARIANTS:
        raise Inexpressible(f"sizes of 0 need more than {MAX_VARIANTS} variants; start some ranges at 1")
    cases[()] = _Candidates(ranges, target, space, solver).tree(MAX_VARIANTS - len(cases))

    def by_zeros(names: Sequence[str], zeros: tuple[str, ...]) -> Tree:
        if not names:
            return cases.get(zeros)
        low, high = by_zeros(names[1:], (*zeros, names[0])), by_zeros(names[1:], zeros)
        return Choice(names[0], 0, low, high) if low or high else None

    return Module(by_zeros([name for name, values in ranges.ranges.items() if 0 in values], ()), ranges.ranges)


class _Candidate(NamedTuple):
    planned: TritonPlan
    variant: Variant


class _Candidates:
    """Plans at some points of a geometric grid, each priced at all of them."""

    def __init__(self, ranges: Ranges, target: Target, space: Space, solver: Solver) -> None:
        self.ranges, self.target, self.space, self.solver = ranges, target, space, solver
        self.box = tuple(ranges.running[name] for name in ranges.names)
        count = min(round(_POINTS ** (1 / max(sum(len(values) > 1 for values in self.box), 1))), _MOST_ON_AN_AXIS)
        self.axes = [_geometric(values, count) for values in self.box]
        self.points = list(itertools.product(*self.axes))
        self.kernel = cache(lambda point: ranges.read(self._named(point)))
        *smaller, largest = self.points
        self.found = [self._for_all_sizes(largest)]
        for point in sorted(random.Random(0).sample(smaller, min(len(smaller), _PLANNED))):
            with suppress(Error):
                # Where rows have one element, a column is dense. At other sizes its blocks would take far more room.
                if _with_one_column(self.kernel(point)) != _with_one_column(self.kernel(largest)):
                    continue
                planned = next(self._plans(point))
                if all(_shown(planned) != _shown(other.planned) for other in self.found):
                    self.found.append(_Candidate(planned, ranged_variant(planned, ranges)))
        self.excess = {point: self._excess(point) for point in self.points}

    def _named(self, point: Point) -> dict[str, int]:
        return dict(zip(self.ranges.names, point, strict=True))

    def _plans(self, point: Point) -> Iterator[TritonPlan]:
        return plans_for_triton(self.kernel(point), self.target, self.space, self.solver, "cycles")

    def _for_all_sizes(self, largest: Point) -> _Candidate:
        failures = []
        for planned in self._plans(largest):
            try:
                return _Candidate(planned, ranged_variant(planned, self.ranges))
            except Error as error:
                failures.append(error)
        raise failures[0] if isinstance(failures[0], Inexpressible) else Inexpressible(f"at other sizes {failures[0]}")

    def _excess(self, point: Point) -> list[float]:
        """Return the logarithm of each candidate's cycles over the best one's. It is infinite where one cannot run."""
        sizes, cycles = self._named(point), {}
        fitting = [number for number, each in enumerate(self.found) if fits(each.variant, sizes)]
        for number in fitting:
            planned = self.found[number].planned
            with suppress(Error):
                planning = place(build(self.kernel(point), planned.planning.target, for_any_size(planned)))
                if len(planning.programs) == len(planned.planning.programs):
                    cycles[number] = planning.figure
        best = min(cycles.values(), default=1)
        ratios = {number: cycles.get(number, best * _UNPRICED) / best for number in fitting}
        return [math.log(ratios.get(number, math.inf)) for number in range(len(self.found))]

    def _best(self, cell: Cell) -> tuple[float, int]:
        """Return the least summed excess of one candidate over a cell, and that candidate. Its top is on the grid."""
        inside = [self.excess[point] for point in self.points if all(map(range.__contains__, cell, point))]
        return min((sum(column), number) for number, column in enumerate(zip(*inside, strict=True)))

    def tree(self, most: int) -> Tree:
        """Halve the cell that gains most, again and again."""
        cells, cuts = [self.box], dict[Cell, tuple[int, int]]()
        while len(cells) < most:
            options = [
                (self._best(cell)[0] - sum(self._best(half)[0] for half in _halves(cell, axis, at)), cell, axis, at)
                for cell in cells
                for axis, values in enumerate(self.axes)
                for at in values
                if at in cell[axis][:-1]
            ]
            gain, cell, axis, at = max(options, key=lambda option: option[0], default=(0, self.box, 0, 0))
            if gain < _GAIN:
                break
            cuts[cell] = axis, at
            cells = [*(other for other in cells if other != cell), *_halves(cell, axis, at)]
        return self._subtree(self.box, cuts)

    def _subtree(self, cell: Cell, cuts: Mapping[Cell, tuple[int, int]]) -> Tree:
        if cell in cuts:
            axis, at = cuts[cell]
            low, high = (self._subtree(half, cuts) for half in _halves(cell, axis, at))
            return Choice(self.ranges.names[axis], at, low, high)
        variant = self.found[self._best(cell)[1]].variant
        return variant._replace(sizes=variant.sizes._replace(ranges=dict(zip(self.ranges.names, cell, strict=True))))


def fits(variant: Variant, sizes: Mapping[str, int]) -> bool:
    """Whether each loop that stays whole fits its block at these sizes."""
    return all(
        evaluate(loop.extent, sizes) <= variant.launches[band.number].blocks.get(k, 1)
        for band in variant.nest.bands
        for k, loop in enumerate(band.loops)
        if loop.tiles[0] >= loop.extent
    )


def _with_one_column(kernel: Kernel) -> set[str]:
    return {name for name, tensor in kernel.tensors.items() if len(tensor.shape) > 1 and tensor.shape[-1] == 1}


def _shown(planned: TritonPlan) -> object:
    return for_any_size(planned), [(launch.blocks, launch.multibuffer) for launch in planned.variant.launches]


def _halves(cell: Cell, axis: int, at: int) -> Iterator[Cell]:
    for values in (range(cell[axis].start, at + 1), range(at + 1, cell[axis].stop)):
        yield (*cell[:axis], values, *cell[axis + 1 :])


def _geometric(values: range, count: int) -> list[int]:
    """Return up to `count` of the values: powers of two that are evenly spread on a log scale, and the last."""
    low, high = (math.log2(max(end, 1)) for end in (values[0], values[-1]))
    powers = (1 << round(low + (high - low) * (step + 1) / count) for step in range(count - 1))
    return sorted({values[-1], *filter(values.__contains__, powers)})
