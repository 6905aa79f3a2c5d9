"""A sum of products as its factors and the iterations that count, however its conditions are written."""

from __future__ import annotations

from typing import NamedTuple

from autotile.ir.expr import Expr, Op, constraint, loads, walk
from autotile.ir.isl import set_text
from autotile.ir.kernel import Statement
from autotile.polyhedral.factors import conditional, factors
from autotile.polyhedral.scalars import Scalars


class Terms(NamedTuple):
    factors: list[Expr]
    counted: str  # an isl set


def terms_of(scalars: Scalars, index: int) -> Terms | None:
    """Return the terms of a sum, or None if it does not sum a product or if data decides which terms count."""
    statement = scalars.kernel.statements[index]
    summand, conditions = conditional(scalars.expanded(statement.value, index))
    parts = factors(summand)
    if len(parts) < 2 or any(load.tensor == statement.write.tensor for load in loads(summand)):
        return None
    if statement.guard:
        if not (text := constraint(scalars.expanded(statement.guard, index))):
            return None
        conditions.append(text)
    if not conditions:
        return Terms(parts, statement.domain)
    chosen = scalars.isl.set(set_text(len(statement.loops), conditions))
    return Terms(parts, str(scalars.isl.set(statement.domain).intersect(chosen)))


def may_skip_terms(statement: Statement) -> bool:
    """A quick test: whether it is a sum under a condition, or over a domain that is not a box."""
    if statement.reduction != "add":
        return False
    chooses = (isinstance(node, Op) and node.op == "select" for node in walk(statement.value))
    return not statement.rectangular or statement.guard is not None or any(chooses)
