"""The least and greatest values of integer expressions, by interval arithmetic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autotile.ir.affine import Affine, Atom, Floor, constant, extremum, iterator
from autotile.ir.dtypes import DType, Kind, i64, limits
from autotile.ir.expr import Const, Expr, Op
from autotile.ir.size import least, most

Ranges = Mapping[int, tuple[Affine, Affine]]  # [start, stop) of some variables
_MAX_EXPONENT = 65  # at this exponent, any base but 0, 1 and -1 overflows 64 bits


class Interval(NamedTuple):
    low: int
    high: int

    def fits(self, dtype: DType) -> bool:
        low, high = limits(dtype)
        return low <= self.low and self.high <= high

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


class Intervals:
    def __init__(self, loops: Sequence[range] = ()) -> None:
        """`loops` gives the range of each iterator. An iterator beyond those may have any i64 value."""
        self.loops = loops
        self._known: dict[Expr, Interval] = {}

    def of(self, value: Expr) -> Interval:
        """Return the interval of an integer or a bool. If it may wrap around, return the whole range of its type."""
        if value not in self._known:
            self._known[value] = self._find(value)
        return self._known[value]

    def _find(self, value: Expr) -> Interval:
        if isinstance(value, Affine):
            terms = [_product(self._atom(atom), Interval(factor, factor)) for atom, factor in value.terms]
            return Interval(
                sum((t.low for t in terms), least(value.const)), sum((t.high for t in terms), most(value.const))
            )
        if isinstance(value, Const):
            return Interval(int(least(value.value)), int(most(value.value)))
        if isinstance(value, Op) and value.dtype.kind is Kind.INT:
            found = self.unwrapped(value.op, value.args[1:] if value.op == "select" else value.args)
            if found and found.fits(value.dtype):
                return found
        return Interval(*limits(value.dtype))

    def unwrapped(self, op: str, operands: Sequence[Expr]) -> Interval | None:
        """The interval of an operator's exact result, if it is known. The operands of a select are its arms."""
        if any(operand.dtype.kind > Kind.INT for operand in operands):
            return None
        return _result(op, self.of(operands[0]), self.of(operands[-1]))

    def _atom(self, atom: Atom) -> Interval:
        if isinstance(atom, int):
            if atom >= len(self.loops):
                return Interval(*limits(i64))
            return Interval(least(self.loops[atom].start), most(self.loops[atom].stop) - 1)
        if isinstance(atom, Floor):
            low, high = self.of(atom.dividend)
            return Interval(low // atom.divisor, high // atom.divisor)
        pick, parts = min if atom.op == "min" else max, [self.of(arg) for arg in atom.args]
        return Interval(pick(part.low for part in parts), pick(part.high for part in parts))


def _result(op: str, a: Interval, b: Interval) -> Interval | None:
    match op:
        case "cast" | "select" | "round" | "floor" | "ceil":
            return _hull(*a, *b)
        case "add":
            return Interval(a.low + b.low, a.high + b.high)
        case "sub":
            return Interval(a.low - b.high, a.high - b.low)
        case "neg":
            return Interval(-a.high, -a.low)
        case "mul":
            return _product(a, b)
        case "abs":
            return Interval(max(a.low, -a.high, 0), a.magnitude)
        case "min":
            return Interval(min(a.low, b.low), min(a.high, b.high))
        case "max":
            return Interval(max(a.low, b.low), max(a.high, b.high))
        case "floordiv" if b.low > 0:
            return _hull(*(x // y for x in a for y in b))
        case "floordiv":
            return Interval(0 if a.low >= 0 and b.low >= 0 else -a.magnitude, a.magnitude)
        case "mod":
            return Interval(min(b.low + 1, 0), max(b.high - 1, 0))
        case "fmod":
            return Interval(min(a.low, 0), max(a.high, 0))
        case "shl" | "shr" if 0 <= b.low <= b.high < _MAX_EXPONENT:
            return _hull(*(x << y if op == "shl" else x >> y for x in a for y in b))
        case "bitnot":
            return Interval(-a.high - 1, -a.low - 1)
        case "bitand" if a.low >= 0 or b.low >= 0:
            return Interval(0, min(side.high for side in (a, b) if side.low >= 0))
        case "bitand" | "bitor" | "bitxor":
            room = 1 << max(end.bit_length() for end in (*a, *b))
            return Interval(0 if a.low >= 0 and b.low >= 0 else -room, room - 1)
        case "pow":
            power = max(a.magnitude, 1) ** min(max(b.high, 0), _MAX_EXPONENT)
            even = b.low == b.high and b.low % 2 == 0
            return Interval(0 if a.low >= 0 or even else -power, power)
    return None


def _product(a: Interval, b: Interval) -> Interval:
    return _hull(*(x * y for x in a for y in b))


def _hull(*values: int) -> Interval:
    return Interval(min(values), max(values))


def ends(form: Affine, ranges: Ranges) -> tuple[Affine, Affine]:
    """Return bounds on the least and the greatest value of a form. They are exact if it is `monotone`."""
    low = high = constant(form.const)
    for atom, coefficient in form.terms:
        if isinstance(atom, int):
            first, stop = ranges.get(atom, (iterator(atom), iterator(atom) + 1))
            last = stop - 1
        elif isinstance(atom, Floor):
            first, last = (end // atom.divisor for end in ends(atom.dividend, ranges))
        else:
            first, last = (extremum(atom.op, side) for side in zip(*(ends(a, ranges) for a in atom.args), strict=True))
        if coefficient < 0:
            first, last = last, first
        low, high = low + first * coefficient, high + last * coefficient
    return low, high


def never_negative(form: Affine, ranges: Ranges) -> bool:
    low = ends(form, ranges)[0]
    return not low.terms and least(low.const) >= 0
