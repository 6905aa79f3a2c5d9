"""Checks that a running maximum has already seen each value that a sum weights by it.

Only then is `exp(v - maximum so far)` at most 1. Otherwise it can overflow early, where the source's never does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from autotile.ir.affine import Affine, constant, iterator
from autotile.ir.dtypes import Kind
from autotile.ir.emptiness import Difference, is_empty
from autotile.ir.expr import Const, Expr, Load, Op, apply, conjuncts, constraint, loads, rewrite, substitute, walk
from autotile.ir.isl import Isl, set_text
from autotile.ir.kernel import relation_text
from autotile.ir.size import length
from autotile.polyhedral.dependences import Analysis

Loops = Mapping[int, Mapping[int, int]]  # per statement of a band, from its iterators to the band's loops
_Tests = frozenset[Expr]  # conditions that all hold


class Exponents:
    """Checks the exponents of one sum. Values are compared in its iterators, with the band's temporaries inlined."""

    def __init__(
        self, analysis: Analysis, loops: Loops, writers: Mapping[str, Sequence[int]], maximum: int, total: int
    ) -> None:
        self.isl, self.statements, self.loops, self.writers = analysis.isl, analysis.statements, loops, writers
        self.maximum, self.total = maximum, total
        self.top = self.statements[maximum].write.tensor
        self._values: dict[int, Expr] = {}

    def covered(self) -> bool:
        weighted = self._weighted(self._value(self.total), self._guard(self.total))
        return all(self._bounded(value, tests) for value, tests in weighted)

    def _places(self, index: int) -> list[Affine]:
        known, loops = {loop: k for k, loop in self.loops[self.total].items()}, self.loops[index]
        return [
            constant(values.start) if length(values) == 1 else iterator(known.get(loops[k], -1) if k in loops else k)
            for k, values in enumerate(self.statements[index].ranges)
        ]

    def _value(self, index: int) -> Expr:
        if index not in self._values:
            self._values[index] = self._plain(index, self.statements[index].value)
        return self._values[index]

    def _plain(self, index: int, value: Expr) -> Expr:
        """Return the value in a normal form: temporaries inlined, float casts dropped, commutative operands sorted."""

        def rule(node: Expr) -> Expr:
            match node:
                case Load(tensor) if len(writers := self.writers.get(tensor, ())) == 1 and writers[0] < index:
                    source = self.statements[writers[0]]
                    same = substitute(source.write.element, self._places(writers[0])) == node
                    return self._value(writers[0]) if same and not source.reduction else node
                case Op("cast", (inner,), dtype) if dtype.kind is inner.dtype.kind is Kind.FLOAT:
                    return inner
                case Op("add" | "mul" as op, args, dtype):
                    return Op(op, tuple(sorted(args, key=_rank)), dtype)
            return node

        return rewrite(substitute(value, self._places(index)), rule)

    def _guard(self, index: int) -> _Tests:
        guard = self.statements[index].guard
        return frozenset(conjuncts(self._plain(index, guard)) if guard else ())

    def _weighted(self, value: Expr, tests: _Tests) -> Iterator[tuple[Expr, _Tests]]:
        """The `v` of each `v - maximum`, with the conditions under which it counts."""
        for arm, when in _arms(value, tests):
            match arm:
                case Op("sub", (left, Load(self.top))):
                    yield left, when
                case Op(_, args) if any(load.tensor == self.top for load in loads(arm)):
                    yield from (found for arg in args for found in self._weighted(arg, when))

    def _bounded(self, value: Expr, tests: _Tests) -> bool:
        taken = list(_arms(self._value(self.maximum), self._guard(self.maximum)))
        return all(
            (isinstance(arm, Const) and arm.value == -math.inf)
            or any(arm == other and self._implies(when, needed) for other, needed in taken)
            for arm, when in _arms(value, tests)
        )

    def _implies(self, tests: _Tests, needed: _Tests) -> bool:
        """Whether the maximum runs, under the `needed` conditions, wherever the sum does under `tests`."""
        if any(constraint(test) is None for test in needed - tests):
            return False
        depth = len(self.statements[self.total].loops)
        given, wanted = (set_text(depth, filter(None, map(constraint, group))) for group in (tests, needed))
        domains = (self.statements[index].domain for index in (self.total, self.maximum))
        return is_empty(self.isl, _unseen, *domains, given, wanted, relation_text(depth, self._places(self.maximum)))


def _unseen(context: Isl, total: str, maximum: str, given: str, wanted: str, same: str) -> Difference:
    """The instances of the sum at which the maximum does not run."""
    runs = context.set(maximum).apply(context.map(same).reverse())
    return Difference(context.set(given).intersect(context.set(total)), runs.intersect(context.set(wanted)))


def _arms(value: Expr, tests: _Tests) -> Iterator[tuple[Expr, _Tests]]:
    """Yield each value that a nest of selects can take, with the conditions under which it does."""
    if isinstance(value, Op) and value.op == "select":
        test, chosen, other = value.args
        yield from _arms(chosen, tests | frozenset(conjuncts(test)))
        yield from _arms(other, tests | {apply("not", test)})
    else:
        yield value, tests


def _rank(value: Expr) -> list[str]:
    return [node.op if isinstance(node, Op) else repr(node) for node in walk(value)]
