"""Sizes that are parameters. A `Size` goes wherever an extent, an offset or a literal may be a number.

Arithmetic on it is exact, and `str` gives isl's syntax. `<` and `>` say what holds once the sizes are large, which
suits choices such as the longest loop. What must hold at every size is asked of isl, or of `least` and `most`.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from fractions import Fraction
from functools import cached_property
from typing import Any

from msgspec import Struct

MAX_EXTENT = 1 << 40

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    **{name: getattr(math, name) for name in ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos", "floor", "ceil")},
    **{name: getattr(math, name) for name in ("exp2", "log2", "expm1", "log1p")},
    "div": operator.truediv,
    "pow": pow,
    "min": min,
    "max": max,
    "abs": abs,
    "round": round,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
    "bitnot": operator.invert,
    "rsqrt": lambda x: 1 / math.sqrt(x),
}
_PARAMETER = re.compile(r"_size_(\w*?)__(\d*)_(\d*)\b")


class Symbol(Struct, frozen=True, cache_hash=True):
    """One with no `high` is unknown, and is trusted to keep accesses in bounds."""

    name: str
    low: int | None = None
    high: int | None = None

    def __str__(self) -> str:
        """Its name in isl holds its range too, so that a set's text says all about its parameters."""
        name = re.sub(r"[^A-Za-z0-9]", lambda found: f"_{ord(found[0]):x}_", self.name)
        return f"_size_{name}__{'' if self.low is None else self.low}_{self.high or ''}"

    @staticmethod
    def named(parameter: str | None) -> Symbol | None:
        """Return the symbol that one of isl's parameters is, if any."""
        if not (found := _PARAMETER.fullmatch(parameter or "")):
            return None
        name = re.sub(r"_([0-9a-f]+)_", lambda code: chr(int(code[1], 16)), found[1])
        return Symbol(name, *(int(end) if end else None for end in found.groups()[1:]))

    @property
    def ends(self) -> tuple[int, int]:
        return -MAX_EXTENT if self.low is None else self.low, self.high or MAX_EXTENT

    @property
    def size(self) -> Any:
        return Size({(self,): 1})


class Call(Struct, frozen=True, cache_hash=True):
    """One of the `FUNCTIONS`, of sizes and numbers."""

    op: str
    args: tuple[Any, ...]

    def __str__(self) -> str:
        if self.op == "floordiv":
            return f"floor(({self.args[0]})/{self.args[1]})"
        return f"{self.op}({', '.join(map(str, self.args))})"


_Product = tuple[Symbol | Call, ...]


class Size:
    """A polynomial in symbols and calls. It is never a constant: arithmetic that leaves one gives an int."""

    def __init__(self, terms: Mapping[_Product, int]) -> None:
        self.terms = tuple(sorted(terms.items(), key=lambda term: (not term[0], list(map(str, term[0])))))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __repr__(self) -> str:
        parts = ("*".join(map(str, [c] * (c != 1 or not factors) + list(factors))) for factors, c in self.terms)
        return " + ".join(parts).replace("+ -", "- ").replace(" 1*", " ")

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, float):
            return call("add", self, other)
        return _summed([*self.terms, *_terms(other)]) if isinstance(other, int | Size) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, float):
            return self if other == 1 else call("mul", self, other)
        if not isinstance(other, int | Size):
            return NotImplemented
        return _summed((tuple(sorted(a + b, key=str)), x * y) for a, x in self.terms for b, y in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __truediv__(self, other: Any) -> Any:
        return call("div", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return call("div", other, self)

    def __floordiv__(self, divisor: Any) -> Any:
        if isinstance(divisor, Size):
            return _by_size(self, divisor)
        if divisor < 0:
            return -self // -divisor
        whole = _summed((factors, c // divisor) for factors, c in self.terms if not factors or c % divisor == 0)
        if not isinstance(rest := self - whole * divisor, Size):
            return whole
        if rest < 0:  # so that a ceiling has one spelling
            return whole - (divisor - 1 - rest) // divisor
        match rest.terms:
            case (((Call("floordiv", (inner, int(by))),), 1), *more) if not any(factors for factors, _ in more):
                return whole + (inner + _summed(more) * by) // (by * divisor)  # two divisions in a row are one
        return whole + call("floordiv", rest, divisor)

    def __rfloordiv__(self, other: int) -> Any:
        return _by_size(other, self)

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __rmod__(self, other: int) -> Any:
        return other - other // self * self

    def __lt__(self, other: Any) -> bool:
        return _sign(self, other) < 0

    def __le__(self, other: Any) -> bool:
        return _sign(self, other) <= 0

    def __gt__(self, other: Any) -> bool:
        return _sign(self, other) > 0

    def __ge__(self, other: Any) -> bool:
        return _sign(self, other) >= 0

    @property
    def calls(self) -> list[Call]:
        """All that it has, those within others too."""
        found = [factor for factors, _ in self.terms for factor in factors if isinstance(factor, Call)]
        return found + [inner for each in found for arg in each.args if isinstance(arg, Size) for inner in arg.calls]

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        factors = [factor for factors, _ in self.terms for factor in factors]
        return symbols_in(arg for f in factors if isinstance(f, Call) for arg in f.args).union(
            factor for factor in factors if isinstance(factor, Symbol)
        )

    @cached_property
    def is_affine(self) -> bool:
        """Whether isl takes it."""
        args = [arg for each in self.calls for arg in each.args]
        sums = (self, *(arg for arg in args if isinstance(arg, Size)))
        return (
            all(c.op in ("min", "max") or (c.op == "floordiv" and isinstance(c.args[1], int)) for c in self.calls)
            and not any(isinstance(arg, float) for arg in args)
            and all(len(factors) < 2 for each in sums for factors, _ in each.terms)
        )

    @cached_property
    def corners(self) -> list[Any]:
        """Its values where each symbol is at an end of its range, but for those at which it has none."""
        found = []
        for ends in itertools.product(*(symbol.ends for symbol in self.symbols)):
            try:
                found.append(evaluate(self, {s.name: end for s, end in zip(self.symbols, ends, strict=True)}))
            except (ArithmeticError, ValueError):
                continue
        return [value for value in found if not isinstance(value, complex)] or [0.0]

    @cached_property
    def _smooth(self) -> tuple[dict[_Product, Fraction], Fraction, Fraction]:
        """It with each quotient left unrounded, and the least and the most that rounding adds."""
        total: dict[_Product, Fraction] = defaultdict(Fraction)
        below = above = Fraction()
        for factors, c in self.terms:
            match factors:
                case (Call("floordiv", (Size() as top, int(by))),):
                    terms, low, high = top._smooth
                    for inner, coefficient in terms.items():
                        total[inner] += coefficient * c / by
                    low, high = sorted(((low - by + 1) * c / by, high * c / by))
                    below, above = below + low, above + high
                case _:
                    total[factors] += c
        return total, below, above

    @cached_property
    def ends(self) -> tuple[Any, Any]:
        """Bounds on its value at every size."""
        terms, low, high = self._smooth
        for factors, c in terms.items():
            values = [math.prod(choice, start=c) for choice in itertools.product(*map(_ends, factors))]
            low, high = low + min(values), high + max(values)
        return (low, high) if isinstance(low, float) else (math.ceil(low), math.floor(high))

    @cached_property
    def trend(self) -> dict[tuple[str, ...], Fraction]:
        """The polynomial in the symbols' names that it stays near as they grow."""
        terms, low, high = self._smooth
        total = defaultdict[tuple[str, ...], Fraction](Fraction, {(): (low + high) / 2})
        for factors, c in terms.items():
            for choice in itertools.product(*(_trend(factor).items() for factor in factors)):
                names = tuple(sorted(name for names, _ in choice for name in names))
                total[names] += math.prod((coefficient for _, coefficient in choice), start=c)
        return total


class Range(Struct, frozen=True):
    """As `range(start, stop)`, where an end is a Size."""

    start: Any
    stop: Any

    def __getitem__(self, place: int) -> Any:
        return (self.stop if place < 0 else self.start) + place

    __iter__ = None


def between(start: Any, stop: Any) -> Any:
    return Range(start, stop) if Size in (type(start), type(stop)) else range(start, stop)


def length(values: range) -> int:
    return values.stop - values.start


def box_of(shape: Iterable[Any]) -> list[range]:
    return [between(0, size) for size in shape]


def covering(ranges: Collection[range]) -> range:
    """Return the least range that holds all these, at every size."""
    start, stop = pick("min", (each.start for each in ranges)), pick("max", (each.stop for each in ranges))
    return between(start, stop)  # type: ignore[no-any-return]


def first_and_rest(values: range) -> tuple[range, range]:
    return between(values.start, values.start + 1), between(values.start + 1, values.stop)


def call(op: str, *args: Any) -> Any:
    return Size({(Call(op, args),): 1})


def pick(op: str, values: Iterable[Any]) -> Any:
    """Return the "min" or the "max" of some sizes and numbers, as a formula unless one is that at every size."""
    sign, kept = 1 if op == "min" else -1, list[Any]()
    for value in values:
        if not any(least((value - other) * sign) >= 0 for other in kept):
            kept = [*(other for other in kept if least((other - value) * sign) < 0), value]
    return call(op, *sorted(kept, key=str)) if len(kept) > 1 else kept[0]


def least(value: Any) -> Any:
    return value.ends[0] if isinstance(value, Size) else value


def most(value: Any) -> Any:
    return value.ends[1] if isinstance(value, Size) else value


def scalar(value: Any) -> int:
    """Return one of NumPy's integers as Python's, and a Size as it is."""
    return value if isinstance(value, Size) else int(value)  # type: ignore[return-value]


def symbols_in(values: Iterable[object]) -> frozenset[Symbol]:
    return frozenset().union(*(value.symbols for value in values if isinstance(value, Size)))


def evaluate(value: Any, sizes: Mapping[str, Any], functions: Mapping[str, Callable[..., Any]] = FUNCTIONS) -> Any:
    """Return the value at some sizes, in the arithmetic that `functions` gives."""
    if not isinstance(value, Size):
        return value
    total = None
    for factors, c in value.terms:
        term = None if factors and c == 1 else c
        for factor in factors:
            if isinstance(factor, Symbol):
                found = sizes[factor.name]
            else:
                found = functions[factor.op](*(evaluate(arg, sizes, functions) for arg in factor.args))
            term = found if term is None else functions["mul"](found, term)
        total = term if total is None else functions["add"](total, term)
    return total


def readable(text: object) -> str:
    """Return a text with each symbol under the name that the user gave it."""
    return _PARAMETER.sub(lambda found: (Symbol.named(found[0]) or Symbol("")).name, str(text))


def _terms(value: int | Size) -> tuple[tuple[_Product, int], ...]:
    return value.terms if isinstance(value, Size) else (((), value),)


def _summed(terms: Iterable[tuple[_Product, int]]) -> Any:
    total: dict[_Product, int] = defaultdict(int)
    for factors, c in terms:
        total[factors] += c
    total = {factors: c for factors, c in total.items() if c}
    return Size(total) if any(total) else total.get((), 0)


def _by_size(top: int | Size, bottom: Size) -> Any:
    """A quotient by a size that is positive."""
    (shared, by), *_ = bottom.terms
    for factors, c in _terms(top):
        quotient = _summed([(tuple((Counter(factors) - Counter(shared)).elements()), c // by)])
        if quotient * bottom == top:
            return quotient
    if most(top) < 0 <= least(top + bottom):  # so that a loop that is one tile has one trip
        return -1
    return call("floordiv", top, bottom) if top else 0


def _ends(factor: Symbol | Call) -> tuple[Any, Any]:
    if isinstance(factor, Symbol):
        return factor.ends
    if factor.op in ("min", "max"):
        return FUNCTIONS[factor.op](map(least, factor.args)), FUNCTIONS[factor.op](map(most, factor.args))
    top, bottom = factor.args[0], factor.args[-1]
    if factor.op == "floordiv" and isinstance(bottom, int):
        return least(top) // bottom, most(top) // bottom
    if factor.op == "mod":
        return min(least(bottom), 0), max(most(bottom), 0)
    corners = Size({(factor,): 1}).corners
    return min(corners), max(corners)


def _trend(value: Any) -> Mapping[tuple[str, ...], Fraction]:
    match value:
        case Size():
            return value.trend
        case Symbol(name):
            return {(name,): Fraction(1)}
        case Call("min" | "max" as op, args):
            return _trend(FUNCTIONS[op](args))
        case Call("floordiv" | "div", (top, int(by) | float(by))):
            return {names: c / Fraction(by) for names, c in _trend(top).items()}
        case Call("mul" | "add" as op, (Size() as size, float(number))):
            return _trend(size * round(number * 2**40) // 2**40 if op == "mul" else size + round(number))
        case Call():
            return {(): Fraction(Size({(value,): 1}).corners[-1])}
    return {(): Fraction(value)}


def _sign(size: Size, other: Any) -> int:
    """Of `size - other` at large sizes. Of two symbols, the later by name counts as the larger."""
    if isinstance(other, float) and math.isinf(other):
        return -1 if other > 0 else 1
    first, second = size.trend, _trend(other)
    if not isinstance(other, Size) and any(c > 0 for names, c in first.items() if names):
        return 1  # an extent such as `N - S` is large too
    differences = {names: first.get(names, 0) - second.get(names, 0) for names in {*first, *second}}
    leading = max((names for names, c in differences.items() if c), key=lambda n: (len(n), n[::-1]), default=None)
    return 0 if leading is None else 1 if differences[leading] > 0 else -1
