"""What a nest's conditions on data need: a place to keep them, and what they say about the loops."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Mapping, Sequence

from autotile.ir.affine import ZERO, Affine, constant, iterator
from autotile.ir.conversions import unwidened
from autotile.ir.dtypes import Kind, bool_, i32, i64
from autotile.ir.expr import (
    COMPARISONS,
    LOGIC,
    NEGATIONS,
    Const,
    Expr,
    Load,
    Op,
    apply,
    combined,
    constraint,
    iterators,
    rewrite,
    walk,
)
from autotile.ir.isl import IN, SET, Isl, inequalities, set_text
from autotile.ir.kernel import Statement
from autotile.ir.ragged import Ragged
from autotile.ir.size import scalar

_MOST_BETWEEN = 8  # statements, from an argmax's comparison to its new maximum


def is_overwritten(node: ast.If) -> bool:
    """Whether the branches write what the condition reads, before the last time that it would be evaluated."""
    read = {part.id for part in ast.walk(node.test) if isinstance(part, ast.Name)}
    writes = list(assignments([*node.body, *node.orelse]))
    return any(name in read and (in_loop or place < len(writes)) for place, (name, in_loop) in enumerate(writes, 1))


def assignments(body: Sequence[ast.stmt], in_loop: bool = False) -> Iterator[tuple[str, bool]]:
    """Yield the name that each assignment writes, and whether it stands in a loop of this body."""
    for node in body:
        match node:
            case ast.For() | ast.If():
                yield from assignments([*node.body, *node.orelse], in_loop or isinstance(node, ast.For))
            case ast.Assign([target]) | ast.AugAssign(target) | ast.AnnAssign(target, value=ast.expr()):
                base = target.value if isinstance(target, ast.Subscript) else target
                yield base.id if isinstance(base, ast.Name) else "", in_loop


def keeps_place(earlier: Sequence[Statement], nest: tuple[int, ...], best: Load, value: Expr) -> bool:
    """Whether this iteration has already asked if the value beats the best so far, as an argmax does."""
    beside = itertools.takewhile(lambda statement: statement.nest == nest, reversed(earlier[-_MOST_BETWEEN:]))
    nodes = (node for each in beside for root in (each.value, each.guard) if root for node in walk(root))
    sides = (set(map(unwidened, node.args)) for node in nodes if isinstance(node, Op) and node.op in NEGATIONS)
    return len(iterators(best)) < len(nest) and {best, unwidened(value)} in sides


class Implications:
    """Inside `range(ragged(Off[b]), ...)`, `t - w >= Off[b]` implies `t - w >= 0`, since the loop starts in bounds."""

    def __init__(
        self, context: Isl, depth: int, domain: str, ragged: Sequence[Ragged], scalars: Mapping[Load, Expr]
    ) -> None:
        """`scalars` has the values of those that are set only once."""
        self.isl, self.depth, self.domain, self.ragged, self.scalars = context, depth, domain, ragged, scalars
        self._unknowns: dict[Expr, Affine] = {}  # each value from data is one more dimension

    def of(self, condition: Expr) -> Expr | None:
        """Return a condition on the loops that holds wherever this one does, or None if there is none."""
        facts = [self._text(condition, True)]
        for bound in self.ragged:
            loop = iterator(bound.loop).text()
            if bound.start:
                facts.append(f"{bound.hull.start} <= {self._form(bound.start).text()} <= {loop}")
            if bound.stop:
                facts.append(f"{loop} < {self._form(bound.stop).text()} <= {bound.hull.stop}")
        facts += [f"{form.text()} >= 0" for value, form in self._unknowns.items() if value.dtype.unsigned]
        points = self.isl.set(set_text(self.depth + len(self._unknowns), facts))
        points = points.project_out(SET, self.depth, len(self._unknowns)).remove_divs()
        cases = inequalities(points.gist(self.isl.set(self.domain)).coalesce(), IN)
        if not cases or not all(cases):
            return None
        return combined("or", (combined("and", (apply("ge", side, ZERO) for side in case)) for case in cases))

    def narrowed(self, value: Expr) -> Expr:
        """Return the value with each select on data inside one on what that implies, which bounds its loads."""

        def rule(node: Expr) -> Expr:
            if not isinstance(node, Op) or node.op != "select" or constraint(node.args[0]):
                return node
            test, chosen, other = node.args
            for holds, otherwise in ((test, other), (apply("not", test), chosen)):
                if implied := self.of(holds):
                    node = Op("select", (implied, node, otherwise), node.dtype)
            return node

        return rewrite(value, rule)

    def _text(self, condition: Expr, holds: bool) -> str:
        """Return, in isl's syntax, what follows if the condition holds, or else if it fails."""
        match self.scalars.get(condition, condition) if isinstance(condition, Load) else condition:
            case Op("not", (inner,)):
                return self._text(inner, not holds)
            case Op(op, args) if op in LOGIC:
                joint = " and " if (op == "and") == holds else " or "
                return f"({joint.join(self._text(arg, holds) for arg in args)})"
            case Op(op, (left, right)) if op in COMPARISONS and left.dtype.kind is Kind.INT:
                text = constraint(Op(op, (self._form(left), self._form(right)), bool_))
                return f"({text})" if holds else f"not ({text})"
        return "0 = 0"

    def _form(self, value: Expr) -> Affine:
        match value:
            case Affine():
                return value
            case Const(number):
                return constant(scalar(number))
            case Load() if value in self.scalars:
                return self._form(self.scalars[value])
            case Op("cast", (Affine() as form,), dtype) if dtype in (i32, i64):
                return form
            case Op("cast") if (inner := unwidened(value)) is not value and inner.dtype.kind is Kind.INT:
                return self._form(inner)
            case Op("add" | "sub" as op, (left, right), dtype) if not dtype.unsigned:
                return self._form(left) + self._form(right) * (1 if op == "add" else -1)
        return self._unknowns.setdefault(value, iterator(self.depth + len(self._unknowns)))
