"""Integers that are known only at launch, as a graph of operations. Each node knows its least and greatest value.

The cost model runs on formulas unchanged. A sum or product that could exceed CAP saturates, so 64 bits always suffice.
The arithmetic functions here take integers or formulas, and all but `gcd` take arrays too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from autotile.ir.size import Size, pick

CAP = 1 << 61

Number: TypeAlias = "int | Formula"


class Formula:
    """One node. `==` is identity, which within one `Formulas` means the same structure. `equal` compares values."""

    __slots__ = ("args", "capped", "high", "low", "multiple", "name", "number", "op", "table", "within")

    def __init__(self, table: Formulas, op: str, args: tuple[Number, ...], low: int, high: int, multiple: int) -> None:
        self.table, self.op, self.args, self.number = table, op, args, len(table.nodes)
        self.capped = high > CAP
        assert low >= 0 or max(-low, high) <= CAP, "only what is never negative can be capped"
        self.low, self.high = min(low, CAP), min(high, CAP)
        self.multiple = 1 if self.capped else multiple  # a known divisor
        self.name = ""
        self.within: Number | None = None  # a variable never exceeds this

    def __bool__(self) -> bool:
        raise TypeError("a formula has no truth value before launch")

    def __add__(self, other: Number) -> Number:
        if isinstance(other, int) and self.op == "add" and isinstance(self.args[1], int) and not self.capped:
            return self.args[0] + (self.args[1] + other)
        if other == 0:
            return self
        return _node("add", (self, other), self.low + low(other), self.high + high(other), _common(self, other))

    def __mul__(self, other: Number) -> Number:
        if isinstance(other, int) and self.op == "mul" and isinstance(self.args[1], int) and not self.capped:
            return self.args[0] * (self.args[1] * other)
        if other == 1:
            return self
        ends = [a * b for a in (self.low, self.high) for b in (low(other), high(other))]
        return _node("mul", (self, other), min(ends), max(ends), self.multiple * _multiple(other))

    __radd__, __rmul__, __and__, __rand__ = __add__, __mul__, __mul__, __mul__

    def __neg__(self) -> Number:
        if self.op == "div" and high(self.args[0]) <= 0:  # the usual spelling of a ceiling
            return _divided("ceil", -self.args[0], self.args[1])
        return self * -1

    def __sub__(self, other: Number) -> Number:
        return self + other * -1

    def __rsub__(self, other: Number) -> Number:
        return self * -1 + other

    def __floordiv__(self, other: Number) -> Number:
        return _divided("div", self, other)

    def __rfloordiv__(self, other: Number) -> Number:
        return _divided("div", other, self)

    def __mod__(self, other: Number) -> Number:
        return _remainder(self, other)

    def __rmod__(self, other: Number) -> Number:
        return _remainder(other, self)

    def __le__(self, other: Number) -> Number:
        return _compared(self, other)

    def __ge__(self, other: Number) -> Number:
        return _compared(other, self)

    def __lt__(self, other: Number) -> Number:
        return _compared(self, other - 1)

    def __gt__(self, other: Number) -> Number:
        return _compared(other + 1, self)


class Formulas:
    """The table that interns formulas, so that each distinct one is made once."""

    def __init__(self) -> None:
        self.nodes: dict[object, Formula] = {}

    def variable(self, name: str, least: int, most: Number, multiple: int = 1) -> Formula:
        variable = Formula(self, "variable", (), least, high(most), multiple)
        self.nodes[variable.number] = variable
        variable.name, variable.within = name, most
        return variable


def low(value: Number) -> int:
    return value.low if isinstance(value, Formula) else value


def high(value: Number) -> int:
    return value.high if isinstance(value, Formula) else value


def _multiple(value: Number) -> int:
    return value.multiple if isinstance(value, Formula) else abs(value)


def _common(*values: Number) -> int:
    return math.gcd(*map(_multiple, values))


def _node(op: str, args: tuple[Number, ...], least: int, most: int, multiple: int = 1) -> Number:
    if least >= min(most, CAP):
        return min(least, CAP)
    if op in ("add", "mul", "min", "max", "equal"):
        args = tuple(sorted(args, key=lambda arg: arg.number if isinstance(arg, Formula) else math.inf))
    table = next(arg.table for arg in args if isinstance(arg, Formula))
    if (op, args) not in table.nodes:
        table.nodes[op, args] = Formula(table, op, args, least, most, multiple)
    return table.nodes[op, args]


def _divided(op: str, a: Number, b: Number) -> Number:
    assert low(b) >= 1
    if b == 1 or a is b:
        return 1 if a is b else a
    if isinstance(b, int) and isinstance(a, Formula) and a.op == "mul" and not a.capped:
        rest, factor = a.args
        if isinstance(factor, int) and (shared := math.gcd(factor, b)) > 1:
            return _divided(op, rest * (factor // shared), b // shared)
    if op == "ceil" and low(a) >= 1 and _at_most(a, b):
        return 1
    ends = [x // y if op == "div" else -(-x // y) for x in (low(a), high(a)) for y in (low(b), high(b))]
    return _node(op, (a, b), min(ends), max(ends))


def _remainder(a: Number, b: Number) -> Number:
    assert low(a) >= 0 < low(b)
    return 0 if isinstance(b, int) and _multiple(a) % b == 0 else _node("mod", (a, b), 0, min(high(a), high(b) - 1))


def _at_most(a: Number, b: Number) -> bool:
    """Return True if `a <= b` can be proved for all values of the variables."""
    if a is b or high(a) <= low(b):
        return True
    if not isinstance(a, Formula) or not isinstance(b, Formula):
        return False
    if (a.op == "min" and b in a.args) or (b.op == "max" and a in b.args):
        return True
    if a.within is not None and _at_most(a.within, b):
        return True
    rising = a.op in ("add", "div", "ceil") or (a.op == "mul" and low(a.args[1]) >= 0)
    return rising and a.op == b.op and a.args[1] == b.args[1] and _at_most(a.args[0], b.args[0])


def _compared(a: Number, b: Number) -> Number:
    return 1 if _at_most(a, b) else 0 if low(a) > high(b) else _node("at_most", (a, b), 0, 1)


def _open(*values: object) -> bool:
    return Formula in map(type, values)


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def round_up(a: Any, multiple: Any) -> Any:
    if type(multiple) is int and (multiple == 1 or (type(a) is Formula and a.multiple % multiple == 0)):
        return a
    return ceil_div(a, multiple) * multiple


def equal(a: Any, b: Any) -> Any:
    if type(a) is not Formula and type(b) is not Formula:
        return a == b
    return 1 if a is b else 0 if low(a) > high(b) or low(b) > high(a) else _node("equal", (a, b), 0, 1)


def smaller(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return a if a < b else b
    if Size in (type(a), type(b)):  # a size is taken to exceed a tile
        return pick("min", (a, b)) if type(a) is type(b) else min(a, b)
    if type(a) is not Formula and type(b) is not Formula:
        return np.minimum(a, b)
    if _at_most(a, b) or _at_most(b, a):
        return a if _at_most(a, b) else b
    return _node("min", (a, b), min(low(a), low(b)), min(high(a), high(b)), _common(a, b))


def larger(a: Any, b: Any) -> Any:
    if not _open(a, b):
        return where(a > b, a, b)
    if _at_most(a, b) or _at_most(b, a):
        return b if _at_most(a, b) else a
    return _node("max", (a, b), max(low(a), low(b)), max(high(a), high(b)), _common(a, b))


def where(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, int):
        return a if condition else b
    if not _open(condition):
        return np.where(condition, a, b)
    if a is b:
        return a
    return _node("where", (condition, a, b), min(low(a), low(b)), max(high(a), high(b)), _common(a, b))


def gcd(a: Any, b: Any) -> Any:
    """Return the greatest common divisor of two positive numbers."""
    if Size in (type(a), type(b)):  # the greatest that divides them at every size
        return math.gcd(*(c for x in (a, b) for _, c in (x.terms if isinstance(x, Size) else [((), x)])))
    if not _open(a, b):
        return math.gcd(a, b)
    return _node("gcd", (a, b), _common(a, b), min(high(a), high(b)), _common(a, b))


def clipped(value: Any, least: Any, most: Any) -> Any:
    return smaller(larger(value, least), most)


def floor_sum(slope: Any, offset: Any, divisor: Any, count: Any) -> Any:
    """Return the sum of `(slope * x + offset) // divisor` for x in `range(count)`. No argument is negative.

    It takes as many steps as Euclid's algorithm.
    """
    if _open(slope, offset, divisor, count):
        most = high(count) * (high(slope) * high(count) + high(offset)) // low(divisor)
        return _node("floor_sum", (slope, offset, divisor, count), 0, most)
    total = 0
    while np.any(count):
        total = total + count * (count - 1) // 2 * (slope // divisor) + count * (offset // divisor)
        slope, top = slope % divisor, slope % divisor * count + offset % divisor
        count, offset, slope, divisor = top // divisor, top % divisor, divisor, larger(slope, 1)
    return total


def nodes(values: Iterable[Number]) -> list[Formula]:
    """Return every formula that the values depend on, each after its operands."""
    found: set[Formula] = set()
    pending = list(values)
    while pending:
        if isinstance(node := pending.pop(), Formula) and node not in found:
            found.add(node)
            pending += node.args
    return sorted(found, key=lambda node: node.number)


Operations = Mapping[str, Callable[..., Any]]

_EXACT: Operations = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a // b,
    "ceil": ceil_div,
    "mod": lambda a, b: a % b,
    "min": smaller,
    "max": larger,
    "at_most": lambda a, b: (a <= b) * 1,
    "equal": lambda a, b: equal(a, b) * 1,
    "where": where,
    "gcd": gcd,
    "floor_sum": floor_sum,
}


def evaluate(values: Sequence[Number], given: Mapping[Formula, Any]) -> list[Any]:
    """Return the values with `given` substituted for variables, without saturating. Other variables stay symbolic."""
    known: dict[Number, Any] = {}
    for node in nodes(values):
        if node.args:
            known[node] = _EXACT[node.op](*[known.get(arg, arg) for arg in node.args])
        else:
            known[node] = given.get(node, node)
    return [known.get(value, value) for value in values]
