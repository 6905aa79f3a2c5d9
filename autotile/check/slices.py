"""Slices a kernel backwards: the instances that some elements of its results depend on.

Every instance that writes a needed element runs, whenever that is, so a reduction is always whole. Each tensor and each
statement has one box, so a slice may hold more than it must. It takes the loads from the statements' values, and
trusts neither their lists of accesses nor any dependence.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import islpy as isl
from msgspec import structs

from autotile.check.tensors import Box, whole_box
from autotile.ir.affine import Affine
from autotile.ir.expr import Expr, Load, Op, iterators, loads
from autotile.ir.isl import Isl, box_constraints, set_text
from autotile.ir.kernel import Kernel, Statement, relation_text

_GROWTHS = 8  # of one tensor's box, before it jumps to the tensor's edge. A recurrence would creep there


class Slice(NamedTuple):
    statements: list[Statement]  # each with just the instances that run
    held: dict[str, Box]  # what they touch of each tensor

    @property
    def domains(self) -> dict[str, str]:
        return {statement.name: statement.domain for statement in self.statements}

    @property
    def elements(self) -> int:
        return sum(math.prod(map(len, box)) for box in self.held.values())


def hull(a: Box | None, b: Box) -> Box:
    return tuple(range(min(p.start, q.start), max(p.stop, q.stop)) for p, q in zip(a or b, b, strict=True))


def read_by(statement: Statement) -> list[Load]:
    roots = (*statement.write.subscripts, statement.value, *([statement.guard] if statement.guard else []))
    return [load for root in roots for load in loads(root)] + [x for bound in statement.ragged for x in bound.reads]


def writing(statement: Statement, box: Box) -> list[str]:
    """Return the constraints under which the statement may write into the box."""
    ends = zip(statement.write.subscripts, box, strict=True)
    return [f"{r.start} <= {index.text()} < {r.stop}" for index, r in ends if isinstance(index, Affine)]


def instances(context: Isl, statement: Statement, constraints: list[str], outer: Sequence[int] = ()) -> isl.Set:
    """Return the statement's instances that meet the constraints, with its outermost loops at the `outer` values."""
    fixed = [f"i{k} = {value}" for k, value in enumerate(outer)]
    return context.set(statement.domain).intersect(context.set(set_text(len(statement.loops), fixed + constraints)))


def image(context: Isl, points: isl.Set, load: Load) -> isl.Set:
    """Return the elements that a load touches at these points, with 0 for a subscript from data."""
    forms = [index if isinstance(index, Affine) else Affine() for index in load.subscripts]
    return points.apply(context.map(relation_text(points.dim(isl.dim_type.set), forms)))


class Slicer:
    def __init__(self, kernel: Kernel, context: Isl, reach: int) -> None:
        """A subscript that is read from inputs is taken to be below `reach`."""
        self.kernel, self.isl, self.reach = kernel, context, reach
        self.writers: dict[str, list[Statement]] = defaultdict(list)
        for statement in kernel.statements:
            self.writers[statement.write.tensor].append(statement)

    def behind(self, name: str) -> list[Statement]:
        """The statements that a tensor may depend on."""
        names, waiting = {name}, [name]
        while waiting:
            read = {load.tensor for statement in self.writers[waiting.pop()] for load in read_by(statement)}
            waiting += read - names
            names |= read
        return [statement for statement in self.kernel.statements if statement.write.tensor in names]

    def slice(self, wanted: Mapping[str, Box]) -> Slice:
        needed, held = dict(wanted), dict(wanted)
        running: dict[str, Statement] = {}
        growths: Counter[str] = Counter()
        waiting = set(wanted)
        while waiting:  # a pass from the last statement to the first is enough, but for a recurrence
            stale, waiting, before = waiting, set(), dict(needed)
            for statement in reversed(self.kernel.statements):
                name = statement.write.tensor
                if name not in stale or not (narrowed := self._writing(statement, needed[name])):
                    continue
                running[statement.name], points = narrowed, self.isl.set(narrowed.domain)
                held[name] = hull(held[name], self._box(points, statement.write.element))
                for load in read_by(statement):
                    box = hull(needed.get(load.tensor), self._box(points, load))
                    if box != needed.get(load.tensor):
                        if growths[load.tensor] >= _GROWTHS:
                            box = self._to_the_edge(load.tensor, needed[load.tensor], box)
                        needed[load.tensor], held[load.tensor] = box, hull(held.get(load.tensor), box)
                        stale.add(load.tensor)
                        waiting.add(load.tensor)
            growths.update(name for name, box in needed.items() if box != before.get(name))
        return Slice([running[s.name] for s in self.kernel.statements if s.name in running], held)

    def _writing(self, statement: Statement, box: Box) -> Statement | None:
        """The statement, in a box around its instances that may write these elements."""
        domain, depth = self.isl.set(statement.domain), len(statement.loops)
        points = instances(self.isl, statement, writing(statement, box))
        if points.is_empty():
            return None
        ranges = self.isl.ranges(points)
        around = self.isl.set(set_text(depth, box_constraints(ranges)))
        full = around.is_subset(domain)
        narrowed = around if full else around.intersect(domain)
        return structs.replace(statement, domain=str(narrowed), ranges=ranges, rectangular=full)

    def _box(self, points: isl.Set, load: Load) -> Box:
        """Clipped to the tensor, as the reference clips a load in the arm that a condition does not choose."""
        reached, shape = self.isl.ranges(image(self.isl, points, load)), self.kernel.tensors[load.tensor].shape
        return tuple(
            range(min(max(r.start, 0), size - 1), max(min(r.stop, size), 1))
            if isinstance(index, Affine)
            else range(min(self.reach, size) if self._is_small(index) else size)
            for index, r, size in zip(load.subscripts, reached, shape, strict=True)
        )

    def _is_small(self, index: Expr) -> bool:
        """Whether only inputs decide it. One that is computed from a loop may reach anywhere."""
        if isinstance(index, Op):
            return all(map(self._is_small, index.args))
        if isinstance(index, Load):
            return not self.writers[index.tensor]
        return not iterators(index)

    def _to_the_edge(self, name: str, old: Box, new: Box) -> Box:
        return tuple(
            range(0 if b.start < a.start else a.start, edge.stop if b.stop > a.stop else a.stop)
            for a, b, edge in zip(old, new, whole_box(self.kernel.tensors[name]), strict=True)
        )
