"""The reference: runs the untiled kernel as its source says. A loop that carries nothing becomes a NumPy axis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from autotile.check.arrays import Array, Evaluation, grid
from autotile.check.conflicts import Conflicts, carried_at
from autotile.check.wide_sums import WideSums
from autotile.ir.expr import Op, iterators
from autotile.ir.isl import IN, Isl, inequalities
from autotile.ir.kernel import Statement

_CHUNK = 1 << 22  # instances evaluated at once


class Reference:
    def __init__(self, statements: Sequence[Statement], context: Isl, strict: bool = False) -> None:
        """With `strict`, an index from data must be in range wherever it is used."""
        self.statements, self.isl, self.strict = statements, context, strict
        self.sequential: set[int] = set()  # ids of loops
        self.sequential |= {s.nest[k] for s in statements for ragged in s.ragged for k in ragged.groups}
        for conflict in Conflicts(context).among(statements):
            for depth, (loop, other) in enumerate(zip(conflict.first.nest, conflict.second.nest, strict=False)):
                if loop == other and loop not in self.sequential and carried_at(conflict, depth):
                    self.sequential.add(loop)

    def work(self) -> float:
        """Return the rough cost of a run, in elementwise operations."""
        total = 0.0
        for statement in self.statements:
            sizes = [len(values) for values in statement.ranges]
            for ragged in statement.ragged:
                if ragged.consecutive is not None:
                    sizes[ragged.loop] = math.ceil(sizes[ragged.loop] / sizes[ragged.consecutive])
            calls = math.prod(n for n, loop in zip(sizes, statement.nest, strict=True) if loop in self.sequential)
            total += calls * 20_000 + math.prod(sizes) / (
                200 if _is_product(statement) else 1 if statement.rectangular else 0.1
            )
        return total

    def run(self, arrays: Mapping[str, Array], domains: Mapping[str, str] | None = None) -> None:
        """Run all instances, or only the statements in `domains`, each over the isl set given there."""
        self.arrays, self.sums = arrays, WideSums(self.statements, arrays)
        self.domains = domains or {statement.name: statement.domain for statement in self.statements}
        self.boxes = {name: box for name, domain in self.domains.items() if (box := self.isl.box(domain))}
        self.masks = {
            n: inequalities(self.isl.set(self.domains[n]), IN) for n, (_, full) in self.boxes.items() if not full
        }
        self._block([s for s in self.statements if s.name in self.boxes], ())

    def _block(self, statements: Sequence[Statement], fixed: tuple[int | None, ...]) -> None:
        """`fixed` has the value of each enclosing loop that runs in order, and None for each that is an axis."""
        depth = len(fixed)
        for loop, run in itertools.groupby(statements, lambda s: s.nest[depth] if len(s.nest) > depth else None):
            inside = list(run)
            if loop is None:
                for statement in inside:
                    ranges = zip(self.boxes[statement.name][0], fixed, strict=True)
                    place = [r if v is None else range(max(v, r.start), min(v + 1, r.stop)) for r, v in ranges]
                    self._execute(statement, self._within_bounds(statement, place))
            elif loop not in self.sequential:
                self._block(inside, (*fixed, None))
            else:
                spans = [self.boxes[statement.name][0][depth] for statement in inside]
                for value in range(min(r.start for r in spans), max(r.stop for r in spans)):
                    self._block(inside, (*fixed, value))

    def _within_bounds(self, statement: Statement, place: list[range]) -> list[range]:
        for ragged in statement.ragged:
            if all(place):
                read, values = Evaluation(self.arrays, place).value, place[ragged.loop]
                start = max(int(read(ragged.start)), values.start) if ragged.start else values.start
                place[ragged.loop] = range(
                    start, min(int(read(ragged.stop)), values.stop) if ragged.stop else values.stop
                )
        return place

    def _execute(self, statement: Statement, place: list[range]) -> None:
        sizes = [len(values) for values in place]
        masked = statement.name in self.masks
        if not all(sizes):
            return
        if math.prod(sizes) > _CHUNK * (1 if masked or not _is_product(statement) else 1024):
            axis = sizes.index(max(sizes))
            for half in (place[axis][: sizes[axis] // 2], place[axis][sizes[axis] // 2 :]):
                self._execute(statement, [*place[:axis], half, *place[axis + 1 :]])
            return
        axes = range(len(place))
        points = None
        if masked:
            open_, inside = grid(place, axes), np.zeros(sizes, bool)
            for part in self.masks[statement.name]:
                inside |= np.logical_and.reduce(
                    np.broadcast_arrays(inside | True, *(s.evaluate(open_) >= 0 for s in part))
                )
            found = np.argwhere(inside)
            points = {k: found[:, k] + place[k].start for k in axes} | {-1: np.arange(len(found))}
        for write, value, reduction in self.sums.assignments(statement):
            evaluation = Evaluation(self.sums.arrays, place, axes, points, self.strict)
            evaluation.assign(write, value, reduction, statement.guard)


def _is_product(statement: Statement) -> bool:
    """Whether its factors are much smaller than its domain, as a matrix product's are."""
    value = statement.value
    if statement.reduction != "add" or not isinstance(value, Op) or value.op != "mul" or statement.guard:
        return False
    long = {k for k, values in enumerate(statement.ranges) if len(values) > 8}
    return statement.rectangular and all(long - iterators(factor) for factor in value.args)
