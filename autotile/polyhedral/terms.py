"""A sum of products as its factors and the iterations that count, however its conditions are written."""

from __future__ import annotations

from typing import NamedTuple

from autotile.ir.affine import constant
from autotile.ir.conversions import converted, holds, unwidened
from autotile.ir.dtypes import DType, Kind
from autotile.ir.expr import Const, Expr, Op, cast, constraint, iterators, loads, walk
from autotile.ir.intervals import Intervals
from autotile.ir.isl import set_text
from autotile.ir.kernel import Statement
from autotile.polyhedral.scalars import Scalars


class Terms(NamedTuple):
    factors: list[Expr]
    counted: str  # an isl set


def terms_of(scalars: Scalars, index: int) -> Terms | None:
    """Return the terms of a sum, or None if it does not sum a product or if data decides which terms count."""
    statement = scalars.kernel.statements[index]
    summand, conditions = _conditional(scalars.expanded(statement.value, index))
    parts = _factors(summand)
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


def exactly(value: Expr, dtype: DType) -> Expr | None:
    """Return the value converted to `dtype`, or None if that might change it."""
    value = unwidened(value)
    if _is_zero(value):
        return cast(constant(0), dtype)
    if isinstance(value, Op) and value.op == "select":
        first, second = (exactly(arm, dtype) for arm in value.args[1:])
        return Op("select", (value.args[0], first, second), dtype) if first and second else None
    integers = value.dtype.kind is dtype.kind is Kind.INT
    fits = holds(dtype, value.dtype) or (integers and Intervals().of(value).fits(dtype))
    return converted(value, dtype) if fits else None


def _conditional(summand: Expr) -> tuple[Expr, list[str]]:
    """Split `v if c else 0` into `v` and the affine conditions under which it counts, in isl's syntax."""
    inner = unwidened(summand)
    if isinstance(inner, Op) and inner.op == "select" and (text := constraint(inner.args[0])):
        for arm, other, where in ((1, 2, text), (2, 1, f"not ({text})")):
            if _is_zero(inner.args[other]):
                value, more = _conditional(cast(inner.args[arm], summand.dtype))
                return value, [where, *more]
    return summand, []


def _factors(summand: Expr) -> list[Expr]:
    """Return the factors of a summand, each cast to its type.

    A product in a narrower type rounds or wraps round, so it stays one factor. The exception is the floating
    product of the two matrices themselves, which is formed in the accumulator's type, as a cube forms it.
    """
    wide, loops = summand.dtype, iterators(summand)

    def split(value: Expr) -> list[Expr]:
        inner = unwidened(value)
        if isinstance(inner, Op) and inner.op in ("mul", "neg"):
            outermost = inner.dtype.kind is Kind.FLOAT and iterators(inner) == loops
            if inner.dtype == wide or outermost:
                sign = [cast(constant(-1), wide)] if inner.op == "neg" else []
                return [*(factor for arg in inner.args for factor in split(arg)), *sign]
        return [cast(inner, wide)]

    return split(summand)


def _is_zero(value: Expr) -> bool:
    value = unwidened(value)
    return isinstance(value, Const) and value.value == 0
