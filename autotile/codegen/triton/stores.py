"""The stores of a band. One to every other element of some rows is joined with the one to those between."""

from __future__ import annotations

from contextlib import nullcontext
from typing import NamedTuple

from autotile.codegen.triton.accesses import Box, Limits, memory_order
from autotile.codegen.triton.conditions import Conditions, all_of, conditions_of
from autotile.codegen.triton.expressions import Expressions
from autotile.codegen.triton.statements import Call
from autotile.codegen.triton.values import Inexpressible, Value, converted, literal
from autotile.ir.affine import Affine
from autotile.ir.expr import Load, identity, substitute
from autotile.ir.tile_program import Reduce


class _EvenStore(NamedTuple):
    """A store to every other element of some rows, which waits to see if the next store has those between."""

    alone: str
    both: Box
    value: Value
    limits: Limits


class Stores:
    def __init__(self, expressions: Expressions) -> None:
        self.expressions, self.indices, self.accesses = expressions, expressions.indices, expressions.accesses
        self._even: _EvenStore | None = None
        expressions.before_reading_back = self.flush

    def store(self, value: Value, combine: str | None = None) -> None:
        """Store the value at the instruction's elements. A reduction has already put its conditions into it."""
        expressions, node = self.expressions, self.expressions.node
        write = expressions.placed(node.write)
        assert isinstance(write, Load)
        box, (scalars, limits, others) = expressions.box(write), conditions_of(expressions)
        limits = {k: limit for k, limit in limits.items() if k in box.axes and any(limit)}
        others = [] if isinstance(node, Reduce) else others
        if not box.axes.keys() >= {*value.axes, *(k for test in others for k in test.axes)}:
            raise Inexpressible(f"several points of a block write one element of {box.tensor.name}")
        if where := all_of(Conditions([], {}, others), expressions):
            self._check_alone(box)
            old = literal(identity(combine, value.dtype), value.dtype) if combine else expressions.load(box, None)
            value = expressions.operations.apply("select", [where, converted(value, old.dtype), old], old.dtype)
        pairs = box.in_pairs() if expressions.pairs_up and not (combine or scalars) else None
        if pairs and pairs[1] and self._even and (self._even.both, self._even.limits) == (pairs[0], limits):
            self._interleave(self._even, value, memory_order(box.subscripts, box.axes))
        else:
            self.flush()
            if pairs and not pairs[1]:
                value = expressions.named(value)
                self._even = _EvenStore(self.accesses.store(box, value, limits), pairs[0], value, limits)
            else:
                where = all_of(Conditions(scalars, {}, []), expressions)
                with self.indices.inside(None, where.text) if where else nullcontext():
                    self.indices.add(Call(self.accesses.store(box, value, limits, combine)))
        expressions.stored += 1

    def _interleave(self, even: _EvenStore, odd: Value, axes: tuple[int, ...]) -> None:
        expressions, dtype, limits = self.expressions, even.both.tensor.dtype, dict(even.limits)
        halves = (
            expressions.named(expressions.spread(converted(half, dtype), axes)).text for half in (even.value, odd)
        )
        if row := limits.get(axes[-1]):
            limits[axes[-1]] = [start * 2 for start in row[0]], [stop * 2 for stop in row[1]]
        both = Value(f"tl.interleave({', '.join(halves)})", dtype, axes)
        self._even = None
        self.indices.add(Call(self.accesses.store(even.both, both, limits)))

    def _check_alone(self, box: Box) -> None:
        """A store that puts back what it must not change needs the elements of its block to itself."""
        name, members = box.tensor.name, self.indices.band.members
        written = {
            substitute(m.statement.write.element, m.iterators) for m in members if m.statement.write.tensor == name
        }
        subscripts = (index for element in written for index in element.subscripts)
        if len(written) > 1 or not all(isinstance(index, Affine) and len(index.terms) <= 1 for index in subscripts):
            raise Inexpressible(f"a tile stores only some of a block of {name}, and another tile may store the rest")

    def flush(self) -> None:
        """Write a store that was waiting for its other half."""
        if self._even:
            self.indices.add(Call(self._even.alone))
            self._even = None
