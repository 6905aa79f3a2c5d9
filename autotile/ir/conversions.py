"""Converts values between types, and moves the conversion inwards where that gives the same result."""

from __future__ import annotations

from autotile.ir.affine import Affine
from autotile.ir.dtypes import (
    FLOAT_BITS,
    MINIFLOATS,
    DType,
    Kind,
    e8m0,
    f4e2m1,
    f32,
    i32,
    i64,
    is_half,
    promote,
    rounded,
)
from autotile.ir.expr import Const, Expr, Load, Op, cast
from autotile.ir.size import Size, scalar

# Operators for which the low bits of the result depend only on the low bits of the operands.
_MODULAR = ("add", "sub", "mul", "neg", "select", "bitand", "bitor", "bitxor", "bitnot")


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if wide in MINIFLOATS:
        return wide == narrow or (narrow == f4e2m1 and wide.bits == 8 and wide != e8m0)
    if narrow in FLOAT_BITS:
        return wide in FLOAT_BITS and all(a >= b for a, b in zip(FLOAT_BITS[wide], FLOAT_BITS[narrow], strict=True))
    if narrow.kind is Kind.COMPLEX or not narrow.bits:
        return wide == narrow
    return (narrow.unsigned or not wide.unsigned) and _digits(wide) >= _digits(narrow)


def _digits(dtype: DType) -> int:
    if dtype in FLOAT_BITS:
        return FLOAT_BITS[dtype][0]
    return dtype.bits - (not dtype.unsigned) if dtype.kind is Kind.INT else 1


def unwidened(value: Expr) -> Expr:
    """Return the value without its outer casts that change nothing."""
    while isinstance(value, Op) and value.op == "cast" and holds(value.dtype, value.args[0].dtype):
        value = value.args[0]
    return value


def converted(value: Expr, dtype: DType) -> Expr:
    """Return the value cast to `dtype`, avoiding a detour through a wider integer type."""
    if value.dtype == dtype:
        return value
    if isinstance(value, Op) and value.op == "pow" and value.dtype == i64 and dtype.kind >= Kind.FLOAT:
        real = promote(dtype, f32)  # `2 ** i` soon overflows i64, but fits in a float
        return cast(Op("pow", tuple(converted(arg, real) for arg in value.args), real), dtype)
    if dtype.kind is Kind.INT and isinstance(value, Op) and value.dtype.kind is Kind.INT:
        narrow = _narrowed(value, dtype) if dtype.bits <= value.dtype.bits else None
        if narrow is not None:
            return narrow
    return cast(_unpromoted(value), dtype)


def widened(value: Expr) -> Expr:
    """Return an integer value as i64, with all its 32-bit arithmetic done in 64 bits."""
    match value:
        case Const(number, dtype) if dtype.kind is Kind.INT:
            return Const(number, i64)
        case Op("cast", (Affine() as index,), dtype) if dtype == i32:
            return cast(index, i64)
        case Op(op, args, dtype) if dtype == i32 and op not in ("cast", "shl", "shr"):
            first = 1 if op == "select" else 0
            return Op(op, (*args[:first], *map(widened, args[first:])), i64)
    return converted(value, i64)


def summand(value: Expr, total: DType) -> Expr:
    """Return the value as a term of a sum of type `total`. A term of a 16-bit float sum is not rounded to 16 bits."""
    if not is_half(total):
        return converted(_widen_product(value, total), total)
    term = converted(_widen_product(value, f32), f32)
    return _as_half(term, total) or term


def _unpromoted(value: Expr) -> Expr:
    """Return the value without its outer casts to integer types that lose nothing."""
    while isinstance(value, Op) and value.op == "cast" and value.dtype.kind is Kind.INT:
        inner = value.args[0]
        if isinstance(inner, Affine) or promote(inner.dtype, value.dtype) != value.dtype:
            break
        value = inner
    return value


def _narrowed(value: Expr, dtype: DType) -> Expr | None:
    """Return the same arithmetic done in the narrower `dtype`, or None if an operand is wider than that."""
    value = _unpromoted(value)
    match value:
        case Op(op, args) if op in _MODULAR and value.dtype.kind is Kind.INT and value.dtype.bits >= dtype.bits:
            first = 1 if op == "select" else 0
            parts = [part for arg in args[first:] if (part := _narrowed(arg, dtype)) is not None]
            return Op(op, (*args[:first], *parts), dtype) if first + len(parts) == len(args) else None
        case Op("cast", (Affine() as index,)) if value.dtype.bits >= dtype.bits >= i32.bits:
            return cast(index, dtype)
        case Const(number):
            return cast(Affine((), scalar(number)), dtype)
    return cast(value, dtype) if value.dtype.kind is Kind.BOOL or value.dtype.bits <= dtype.bits else None


def _widen_product(value: Expr, wide: DType) -> Expr:
    """Return a product recomputed in `wide`, the type of its accumulator. Other values are unchanged."""
    if not isinstance(value, Op) or value.op not in ("mul", "neg"):
        return value
    if (value.dtype.kind, value.dtype.bits) >= (wide.kind, wide.bits):
        return value
    return Op(value.op, tuple(converted(_widen_product(arg, wide), wide) for arg in value.args), wide)


def _as_half(term: Expr, half: DType) -> Expr | None:
    """Return an f32 term as the 16-bit type `half`, or None if that might round it."""
    match term:
        case Op("cast", (Load() | Op() | Const() as inner,)) if inner.dtype == half:
            return inner
        case Op("neg", (operand,)) if inner_half := _as_half(operand, half):
            return Op("neg", (inner_half,), half)
        case Const(number) if not isinstance(number, Size) and rounded(number, half) == number:
            return Const(number, half)
    return None
