"""Finds the sums that need not wait for a running maximum (online softmax).

A value is *weighted* if raising the maximum `x` by `d` multiplies it by `exp(-c d)`, as it does `exp(c (v - x))`.
A sum of weighted values can start with the maximum so far, and be rescaled whenever that rises.

So too for argmax. A reduction over the places at which `v == x` starts anew whenever the maximum rises.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar, cast

from autotile.ir.affine import constant, iterator
from autotile.ir.conversions import unwidened
from autotile.ir.dtypes import Kind
from autotile.ir.expr import EXPONENTIALS, Const, Expr, Load, Op, iterators, loads, substitute
from autotile.ir.kernel import Statement
from autotile.ir.size import length
from autotile.polyhedral.band import Online
from autotile.polyhedral.contraction import is_zero_fill, written_box
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.exponents import Exponents, Loops

Value = TypeVar("Value", bound=Expr)


class _Unsuited(Exception):
    """Something depends on the maximum in a way that no rescaling can follow."""


def online_maxima(analysis: Analysis, indices: Sequence[int], loops: Loops) -> Iterator[Online]:
    for index in (index for index in indices if analysis.statements[index].running):
        try:
            yield _Finder(analysis, indices, loops, index).online()
        except _Unsuited:
            continue


def is_looked_for(statements: Sequence[Statement], index: int) -> bool:
    """Whether a statement takes an extremum, and a later reduction picks the terms that equal it."""
    if statements[index].reduction not in ("max", "min"):
        return False
    name, later = statements[index].write.tensor, statements[index + 1 :]
    return any(each.reduction in ("max", "min") and _matched(each.value, name) for each in later)


def _matched(term: Expr, extremum: str) -> tuple[Expr, Load, Const] | None:
    """Return `v`, the extremum `x` and `c`, for a term `a if v == x else c`."""
    match term:
        case Op("select", (Op("eq", sides), chosen, Const() as otherwise)):
            for value, top in (map(unwidened, sides), map(unwidened, sides[::-1])):
                apart = all(load.tensor != extremum for part in (value, chosen) for load in loads(part))
                if isinstance(top, Load) and top.tensor == extremum and apart:
                    return value, top, otherwise
    return None


class _Finder:
    def __init__(self, analysis: Analysis, indices: Sequence[int], loops: Loops, maximum: int) -> None:
        self.analysis, self.statements, self.indices = analysis, analysis.statements, indices
        self.loops, self.maximum = loops, maximum
        self.writers: dict[str, list[int]] = defaultdict(list)
        for index in indices:
            self.writers[self.statements[index].write.tensor].append(index)
        self.top = self.in_band(maximum, self.statements[maximum].write.element)
        self.weighted: dict[str, Load] = {}
        self.scales: set[float] = set()

    def in_band(self, index: int, load: Value) -> Value:
        statement, loops = self.statements[index], self.loops[index]
        places = [
            constant(values.start) if length(values) == 1 else iterator(loops.get(k, -1 - k))
            for k, values in enumerate(statement.ranges)
        ]
        return cast(Value, substitute(load, places))

    def reduced(self, index: int) -> set[int]:
        statement, loops = self.statements[index], self.loops[index]
        return {loops[k] for k in statement.reduced if k in loops and length(statement.ranges[k]) > 1}

    def fill(self, index: int, suits: Callable[[Statement], bool]) -> int:
        """Return the index of the statement that initialises a reduction's result. It must be the only other writer."""
        statement = self.statements[index]
        first, *rest = self.writers[statement.write.tensor]
        fill = self.statements[first]
        alike = written_box(fill) == written_box(statement) and statement.write.exact | bool(statement.guard)
        if rest != [index] or not alike or not suits(fill):
            raise _Unsuited
        return first

    def online(self) -> Online:
        start = self.fill(self.maximum, lambda s: isinstance(s.value, Const) and s.rectangular and not s.guard)
        if len(along := self.reduced(self.maximum)) != 1:
            raise _Unsuited
        (loop,) = along
        inside = [index for index in self.indices if loop in self.loops[index].values()]
        if found := self.places(inside, loop):
            return Online(loop, self.maximum, start, None, tuple(found.items()), frozenset(found))
        if self.statements[self.maximum].reduction != "max" or self.top.dtype.kind is not Kind.FLOAT:
            raise _Unsuited
        if is_looked_for(self.statements, self.maximum):  # then its mark is for the places alone
            raise _Unsuited
        sums, readers = {}, set()
        for index in inside:
            statement = self.statements[index]
            if statement.guard and self.is_weighted(index, statement.guard):
                raise _Unsuited
            if self.top.tensor in statement.inputs:
                readers.add(index)
            if not self.is_weighted(index, statement.value):
                continue
            write = self.in_band(index, statement.write.element)
            indexing = {self.loops[index].get(k) for k in statement.indexing}
            if index == self.maximum or not iterators(self.top) <= indexing:
                raise _Unsuited
            if statement.reduction == "add" and loop in self.reduced(index) and write.dtype.kind is Kind.FLOAT:
                sums[index] = self.fill(index, is_zero_fill)
            elif statement.reduction or self.writers[write.tensor] != [index] or not self.private(write.tensor, inside):
                raise _Unsuited
            else:
                self.weighted[write.tensor] = write
        totals = {self.statements[index].write.tensor for index in sums}
        early = any(totals.intersection(self.statements[index].inputs) for index in inside)
        if early or not sums or len(self.scales) != 1:
            raise _Unsuited
        if not all(Exponents(self.analysis, self.loops, self.writers, self.maximum, total).covered() for total in sums):
            raise _Unsuited
        return Online(loop, self.maximum, start, self.scales.pop(), tuple(sums.items()), frozenset(readers))

    def places(self, inside: Sequence[int], loop: int) -> dict[int, int]:
        """Return the reductions over the extremum's places, each with its fill, if nothing else reads it early."""
        extremum, found = self.statements[self.maximum], {}
        taken = self.in_band(self.maximum, unwidened(extremum.value))
        for index in (index for index in inside if self.top.tensor in self.statements[index].inputs):
            statement = self.statements[index]
            parts = _matched(statement.value, self.top.tensor) if statement.reduction in ("max", "min") else None
            if not parts or statement.guard or extremum.guard or self.reduced(index) != {loop}:
                return {}
            same = (self.in_band(index, parts[0]), self.in_band(index, parts[1])) == (taken, self.top)
            covers = (statement.domain, statement.ragged) == (extremum.domain, extremum.ragged)
            covers &= self.loops[index] == self.loops[self.maximum] and statement.indexing == extremum.indexing
            changed = any(w > self.maximum for load in loads(parts[0]) for w in self.writers.get(load.tensor, ()))
            early = any(statement.write.tensor in self.statements[other].inputs for other in inside)
            if not same or not covers or changed or early:
                return {}
            found[index] = self.fill(index, partial(_fills_with, parts[2]))
        return found

    def private(self, tensor: str, inside: Sequence[int]) -> bool:
        temporary = self.analysis.kernel.tensors[tensor].role == "temporary"
        return temporary and self.analysis.readers[tensor] <= set(inside)

    def is_weighted(self, index: int, value: Expr) -> bool:
        """Return True if the value is weighted, and False if it does not depend on the maximum. Otherwise raise."""
        tainted = {self.top.tensor, *self.weighted}
        if not any(load.tensor in tainted for load in loads(value)):
            return False
        match value:
            case Load(tensor) if self.weighted.get(tensor) == self.in_band(index, value):
                return True
            case Op(op, (exponent,)) if op in EXPONENTIALS:
                self.scales.add(self.slope(index, exponent) * EXPONENTIALS[op])
                return True
            case Op(op, args) if value.dtype.kind is Kind.FLOAT:
                found = [self.is_weighted(index, arg) for arg in args]
                zeros = [isinstance(arg, Const) and not arg.value for arg in args]
                terms = [weighted or zero for weighted, zero in zip(found, zeros, strict=True)]
                if (
                    (op in ("cast", "neg", "mul") and sum(found) == 1)
                    or (op == "div" and not found[1])
                    or (op in ("add", "sub") and all(terms))
                    or (op == "select" and not found[0] and all(terms[1:]))
                ):
                    return True
        raise _Unsuited

    def slope(self, index: int, exponent: Expr) -> float:
        """Return `scale` for an exponent `scale * (v - x)`, where `x` is the maximum."""
        match _uncast(exponent):
            case Op("sub", (value, top)) if not self.is_weighted(index, value):
                if isinstance(load := _uncast(top), Load) and self.in_band(index, load) == self.top:
                    return 1.0
            case Op("mul", (Const(factor), rest) | (rest, Const(factor))) if factor > 0:
                return factor * self.slope(index, rest)
            case Op("div", (rest, Const(divisor))) if divisor > 0:
                return self.slope(index, rest) / divisor
        raise _Unsuited


def _fills_with(value: Const, fill: Statement) -> bool:
    return fill.value == value and fill.rectangular and not fill.guard and not fill.reduction


def _uncast(value: Expr) -> Expr:
    while isinstance(value, Op) and value.op == "cast" and value.dtype.kind is Kind.FLOAT:
        value = value.args[0]
    return value
