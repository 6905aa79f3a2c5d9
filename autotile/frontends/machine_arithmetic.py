"""What C and MLIR compute otherwise than Python, and the reductions that their assignments spell."""

from __future__ import annotations

import math

import islpy as isl

from autotile.errors import InputError
from autotile.ir.affine import ZERO, Affine, extremum
from autotile.ir.builder import KernelBuilder
from autotile.ir.dtypes import MINIFLOATS, DType, bool_
from autotile.ir.expr import Const, Expr, Load, Op, cast, identity
from autotile.ir.kernel import Statement, relation_text
from autotile.ir.size import least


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
        case Op("add" | "mul" | "max" | "min" as op, (a, b)) if write in (a, b) and write.dtype not in MINIFLOATS:
            return op, b if a == write else a
    return None, value


def reduce_extrema(builder: KernelBuilder) -> None:
    """Make a reduction of each `m = fmax(m, x)` whose m is never NaN. A reduction would keep such a NaN."""
    for index, old in enumerate(list(builder.statements)):
        if (found := _extremum(old)) and _never_nan(builder, index):
            (op, term), write = found, old.write.element
            term = _unless_nan(term, Const(identity(op, write.dtype), write.dtype))
            places = {write: old.position} if old.position else {}
            builder.add(
                old.loops,
                old.nest,
                old.domain,
                write,
                term,
                reduction=op,
                guard=old.guard,
                name=old.name,
                positions=places,
            )
            builder.statements[index] = builder.statements.pop()


def _extremum(statement: Statement) -> tuple[str, Expr] | None:
    """Return the operator and the term, if it is such an update."""
    value, write = statement.value, statement.write.element
    if isinstance(value, Op) and value.op in ("max", "min") and not statement.reduction:
        for mine, other in (value.args, value.args[::-1]):
            term = mine.args[-1] if isinstance(mine, Op) else mine
            if (mine, other) == ignoring_nan(value.op, write, term).args and write.dtype not in MINIFLOATS:
                return value.op, term
    return None


def _never_nan(builder: KernelBuilder, index: int) -> bool:
    """Whether a number is stored in each element before this statement updates it, and nothing else ever is."""
    update = builder.statements[index]

    def fills(statement: Statement) -> bool:
        return (
            not statement.reduction
            and isinstance(statement.value, Const)
            and not math.isnan(least(statement.value.value))
        )

    def elements(statement: Statement) -> isl.Set:
        relation = builder.isl.map(relation_text(len(statement.loops), statement.write.subscripts))
        return builder.isl.set(statement.domain).apply(relation)

    def starts(fill: Statement) -> bool:
        first = fill.nest[:1] != update.nest[:1] or fill.write.element == update.write.element
        return (
            first and fill.write.exact and update.write.element.is_affine and elements(update).is_subset(elements(fill))
        )

    writers = [(k, each) for k, each in enumerate(builder.statements) if each.write.tensor == update.write.tensor]
    others = [(k, each) for k, each in writers if k != index]
    return all(fills(each) for _, each in others) and any(k < index and starts(each) for k, each in others)
