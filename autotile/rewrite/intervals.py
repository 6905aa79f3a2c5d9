"""The least and the greatest value that an integer expression can take, from its types and its loops."""

from __future__ import annotations

from collections.abc import Sequence

from autotile.ir.affine import Affine, Extremum, Floor
from autotile.ir.dtypes import DType, Kind, f16, f32
from autotile.ir.expr import Const, Expr, Op, identity

Interval = tuple[float, float]  # both ends included

_ANY = (-float("inf"), float("inf"))
_DIGITS = {f16: 11, f32: 24}


def exact_integers(dtype: DType) -> Interval:
    """Those that a type holds with no gap."""
    if dtype in _DIGITS:
        return -(1 << _DIGITS[dtype]), 1 << _DIGITS[dtype]
    return identity("max", dtype), identity("min", dtype)


def within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def interval(value: Expr, ranges: Sequence[range] | None, known: dict[Expr, Interval]) -> Interval:
    """With no `ranges`, a loop may take any value. `known` keeps what has been worked out."""
    if isinstance(value, Affine):
        return _of_index(value, ranges)
    if isinstance(value, Const):
        return value.value, value.value
    if value not in known:
        whole, found = exact_integers(value.dtype), _ANY
        operands = value.args[value.op == "select" :] if isinstance(value, Op) else ()
        if isinstance(value, Op) and value.dtype.kind is Kind.INT and all(a.dtype.kind <= Kind.INT for a in operands):
            found = unwrapped(value.op, [interval(arg, ranges, known) for arg in operands])
        known[value] = found if within(found, whole) else whole
    return known[value]


def unwrapped(op: str, operands: Sequence[Interval]) -> Interval:
    """Of an operator's result, before it wraps round in its type."""
    if _ANY in operands:
        return _ANY
    (a, b), (c, d) = operands[0], operands[-1]
    match op:
        case "cast":
            return a, b
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "mul":
            return min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)
        case "neg":
            return -b, -a
        case "abs":
            return 0, max(-a, b)
        case "max":
            return max(a, c), max(b, d)
        case "min":
            return min(a, c), min(b, d)
        case "select":
            return min(a, c), max(b, d)
        case "floordiv" if c > 0:
            return min(a // c, a // d), max(b // c, b // d)
        case "mod" if c > 0:
            return 0, d - 1
        case "floordiv" if c == 0:
            return min(a, 0), max(b, 0)
        case "floordiv":
            return -max(-a, b), max(-a, b)
        case "mod":
            return min(c, 0), max(d, 0)
        case "fmod":
            return min(a, 0), max(b, 0)
    return _ANY


def _of_index(index: Affine, ranges: Sequence[range] | None) -> Interval:
    total: Interval = (index.const, index.const)
    for atom, coefficient in index.terms:
        if isinstance(atom, Floor):
            values = unwrapped("floordiv", [_of_index(atom.dividend, ranges), (atom.divisor, atom.divisor)])
        elif isinstance(atom, Extremum):
            lows, highs = zip(*(_of_index(arg, ranges) for arg in atom.args), strict=True)
            values = min(lows), max(highs)
        else:
            values = (ranges[atom].start, ranges[atom].stop - 1) if ranges else _ANY
        total = unwrapped("add", [total, unwrapped("mul", [values, (coefficient, coefficient)])])
    return total
