"""What C and MLIR compute otherwise than Python, and the reductions that their assignments spell."""

from __future__ import annotations

import math

from autotile.errors import InputError
from autotile.ir.affine import ZERO, Affine, extremum
from autotile.ir.dtypes import MINIFLOATS, DType, bool_
from autotile.ir.expr import Const, Expr, Load, Op, cast, identity


def truncated(op: str, a: Expr, b: Expr, dtype: DType, natural: bool = False) -> Expr:
    """Return an integer "div" or "fmod", which rounds towards 0. `natural` is whether `a` is known to be at least 0."""
    if isinstance(a, Affine) and isinstance(b, Affine) and not b.terms and isinstance(b.const, int):
        if not (size := abs(b.const)):
            raise InputError("division by zero")
        quotient = (
            a // size if natural else extremum("max", [a, ZERO]) // size - extremum("max", [a * -1, ZERO]) // size
        )
        return quotient * (b.const // size) if op == "div" else a - quotient * size
    a, b = cast(a, dtype), cast(b, dtype)
    rest = Op("fmod", (a, b), dtype)
    return Op("floordiv", (Op("sub", (a, rest), dtype), b), dtype) if op == "div" else rest


def ignoring_nan(op: str, a: Expr, b: Expr) -> Op:
    """Return C's fmax or fmin, which takes the other operand where one is NaN."""
    return Op(op, (_unless_nan(a, b), _unless_nan(b, a)), a.dtype)


def _unless_nan(value: Expr, other: Expr) -> Expr:
    if isinstance(value, Const) and isinstance(value.value, float) and not math.isnan(value.value):
        return value
    return Op("select", (Op("eq", (value, value), bool_), value, other), value.dtype)


def as_reduction(write: Load, value: Expr) -> tuple[str | None, Expr]:
    """Return the operator and the term if the value is the written element's own, updated. Else None and the value."""
    match value:
        case Op("sub", (total, term)) if total == write and write.dtype not in MINIFLOATS:
            return "add", Op("neg", (term,), term.dtype)
        case Op("add" | "mul" | "max" | "min" as op, (a, b)) if write.dtype not in MINIFLOATS:
            if write in (a, b):
                return op, b if a == write else a
            for mine, other in ((a, b), (b, a)) if op in ("max", "min") else ():
                term = mine.args[-1] if isinstance(mine, Op) else mine
                if (mine, other) == ignoring_nan(op, write, term).args:
                    return op, _unless_nan(term, Const(identity(op, write.dtype), write.dtype))
    return None, value
