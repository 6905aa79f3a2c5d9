"""The reference: runs the untiled kernel as its source says. A loop that carries nothing becomes a NumPy axis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from autotile.check.arrays import Array, Evaluation, grid
from autotile.check.conflicts import Conflicts, carried_at
from autotile.check.tensors import allocate
from autotile.ir.dtypes import bool_, f32, is_half
from autotile.ir.expr import Const, Expr, Load, Op, cast, iterators
from autotile.ir.isl import IN, Isl, inequalities
from autotile.ir.kernel import Statement, Tensor

_CHUNK = 1 << 22  # instances evaluated at once


class Reference:
    def __init__(self, statements: Sequence[Statement], context: Isl, strict: bool = False) -> None:
        """With `strict`, an index from data must be in range wherever it is used."""
        self.statements, self.isl, self.strict = statements, context, strict
        self.sequential = {s.nest[k] for s in statements for ragged in s.ragged for k in ragged.groups}  # loop ids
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
            speed = 200 if _is_product(statement) else 1 if statement.rectangular else 0.1
            total += calls * 20_000 + math.prod(sizes) / speed
        return total

    def run(self, arrays: Mapping[str, Array], domains: Mapping[str, str] | None = None) -> None:
        """Run all instances, or only the statements in `domains`, each over the isl set given there."""
        self.arrays, self.sums = arrays, _WideSums(self.statements, arrays)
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
                stop = min(int(read(ragged.stop)), values.stop) if ragged.stop else values.stop
                place[ragged.loop] = range(start, stop)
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
                inside |= reduce(np.logical_and, (side.evaluate(open_) >= 0 for side in part), np.True_)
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


class _WideSums:
    """The reference's f32 accumulators: a sum into f16 or bf16 is rounded only when it is read or stored.

    Beside each element lie an f32 sum and a flag that says whether the sum is open. Any other write closes it.
    The element itself always holds the rounded sum, so reads need no care.
    """

    def __init__(self, statements: Sequence[Statement], arrays: Mapping[str, Array]) -> None:
        self.arrays = dict(arrays)
        sums = (statement.write.element for statement in statements if statement.reduction == "add")
        self.summed = {element.tensor for element in sums if is_half(element.dtype)} & arrays.keys()
        for name in self.summed:
            data, origin = arrays[name]
            for beside, dtype in ((f"the sum of {name}", f32), (f"{name} is open", bool_)):
                zeros = allocate(Tensor(beside, dtype, data.shape, "temporary"))
                self.arrays[beside] = Array(zeros.reshape(data.shape), origin)

    def assignments(self, statement: Statement) -> list[tuple[Load, Expr, str | None]]:
        """The elements, values and reductions that perform a statement. Its own element comes last."""
        element = statement.write.element
        if element.tensor not in self.summed:
            return [(element, statement.value, statement.reduction)]
        total = Load(f"the sum of {element.tensor}", element.subscripts, f32)
        is_open = Load(f"{element.tensor} is open", element.subscripts, bool_)
        if statement.reduction != "add":
            return [(is_open, Const(False, bool_), None), (element, statement.value, statement.reduction)]
        return [
            (total, Op("select", (is_open, total, cast(element, f32)), f32), None),
            (is_open, Const(True, bool_), None),
            (total, cast(statement.value, f32), "add"),
            (element, cast(total, element.dtype), None),
        ]
