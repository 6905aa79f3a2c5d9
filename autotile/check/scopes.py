"""What a band's loops, conditions and Lets say of its variables at each place, as constraints for isl.

A ragged bound counts at its widest. A variable that is not affine, or that is set again, is unknown, and so is left
out of the constraints with every condition that reads it.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator

from autotile.ir.affine import Affine, Extremum, constant, iterator
from autotile.ir.expr import Expr, Op, constraint, iterators, rewrite
from autotile.ir.isl import set_text
from autotile.ir.tile_program import Axis, Band, Body, For, If, Instruction, Let, nodes


class Scope:
    """Its dimensions i0, i1, ... are the loops around the band, the core, and then each For or axis around it."""

    def __init__(self, band: Band) -> None:
        """The scope around the band's body. Where cores take turns at the jobs, core 0 stands for all."""
        self.loops: tuple[For, ...] = ()
        self.count = len(band.outer) + 1  # of dimensions
        self.constraints = [f"{loop.start} <= i{k} < {loop.start + loop.extent}" for k, loop in enumerate(band.outer)]
        self.constraints.append(f"0 <= i{len(band.outer)} < {1 if band.takes_turns else band.cores}")
        self._values: dict[int, Affine | None] = {len(band.loops) + k: iterator(k) for k in range(self.count)}
        self._lets: dict[int, Affine] = {}  # that are not yet in terms of the dimensions

    def text(self, *further: str) -> str:
        """The set of its points that also meet some further constraints."""
        return set_text(self.count, [*self.constraints, *further])

    def affine(self, value: Expr) -> Affine | None:
        """A value in terms of the dimensions, if it is affine in them."""
        if not isinstance(value, Affine) or (known := self._known(value)) is None:
            return None
        return value.substitute(known)

    def between(self, start: Affine, value: str, stop: Affine) -> list[str]:
        """`start <= value < stop`, with a constraint for each argument of a min or max, or isl would take cases."""
        lows, highs = _arguments(self.affine(start), "max"), _arguments(self.affine(stop), "min")
        return [f"{low.text()} <= {value}" for low in lows] + [f"{value} < {high.text()}" for high in highs]

    def inside(self, ranges: Iterable[For | Axis] = (), condition: Expr | None = None) -> Scope:
        """The scope within some loops or axes, where a condition holds."""
        inner = copy.copy(self)
        inner.constraints, inner._values, inner._lets = [*self.constraints], {**self._values}, {**self._lets}
        for loop in ranges:
            inner.constraints += self.between(loop.start, f"i{inner.count}", loop.stop)
            bounded = self._known(loop.start) is not None and self._known(loop.stop) is not None
            inner._values[loop.variable] = iterator(inner.count) if bounded else None
            inner._lets.pop(loop.variable, None)
            inner.count += 1
            if isinstance(loop, For):
                inner.loops += (loop,)
        if condition is not None:
            inner.constraints += inner._conditions(condition)
        return inner

    def visit(self, body: Body) -> Iterator[tuple[Instruction | For, Scope]]:
        """In the order of the text, each instruction with the scope around it, and each For with the one inside it."""
        last_set = {let.variable: n for n, node in enumerate(body) for let, _ in nodes([node]) if isinstance(let, Let)}
        for position, node in enumerate(body):
            if isinstance(node, Let) and node.variable not in self._values:
                value = node.value if node.widest is None else constant(node.widest)
                if isinstance(value, Affine) and last_set[node.variable] == position:
                    self._lets[node.variable] = value
                else:
                    self._values[node.variable] = None
            elif isinstance(node, If):
                yield from self.inside(condition=node.condition).visit(node.body)
            elif isinstance(node, For):
                yield node, (inner := self.inside([node]))
                yield from inner.visit(node.body)
            elif isinstance(node, Instruction):
                yield node, self

    def _known(self, value: Expr) -> dict[int, Affine] | None:
        known = {}
        for variable in iterators(value):
            if variable in self._lets:
                self._values[variable] = self.affine(self._lets.pop(variable))
            if (found := self._values.get(variable)) is None:
                return None
            known[variable] = found
        return known

    def _conditions(self, condition: Expr) -> list[str]:
        if isinstance(condition, Op) and condition.op == "and":
            return [text for part in condition.args for text in self._conditions(part)]
        if (known := self._known(condition)) is None:
            return []
        text = constraint(rewrite(condition, lambda node: node.substitute(known) if isinstance(node, Affine) else node))
        return [f"({text})"] if text else []


def scoped_instructions(band: Band) -> list[tuple[Instruction, Scope]]:
    return [(node, scope) for node, scope in Scope(band).visit(band.body) if isinstance(node, Instruction)]


def _arguments(bound: Affine | None, op: str) -> list[Affine]:
    """The values of which a bound is the min or the max."""
    if bound is None:
        return []
    for atom, factor in bound.terms:
        if isinstance(atom, Extremum) and (atom.op == op) == (factor > 0):
            rest = bound - Affine(((atom, factor),))
            return [part for arg in atom.args for part in _arguments(rest + arg * factor, op)]
    return [bound]
