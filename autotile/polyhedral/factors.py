"""Takes a summand apart into factors, and finds the types that hold a factor exactly."""

from __future__ import annotations

from autotile.ir.affine import constant
from autotile.ir.conversions import converted, holds, unwidened
from autotile.ir.dtypes import DType, Kind
from autotile.ir.expr import Const, Expr, Op, cast, constraint, iterators
from autotile.ir.intervals import Intervals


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


def conditional(summand: Expr) -> tuple[Expr, list[str]]:
    """Split `v if c else 0` into `v` and the affine conditions under which it counts, in isl's syntax."""
    inner = unwidened(summand)
    if isinstance(inner, Op) and inner.op == "select" and (text := constraint(inner.args[0])):
        for arm, other, where in ((1, 2, text), (2, 1, f"not ({text})")):
            if _is_zero(inner.args[other]):
                value, more = conditional(cast(inner.args[arm], summand.dtype))
                return value, [where, *more]
    return summand, []


def factors(summand: Expr) -> list[Expr]:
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
