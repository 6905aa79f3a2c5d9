"""Formulas as SymPy expressions, with names for the parts that would otherwise be written again and again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter

from autotile.ir.builder import unique
from autotile.ir.formula import Formula, Number, Operations, low, nodes

_MOST_SUMS = 6
_SMALL = 4  # operations, up to which a part is written out each time

# Conditions are 0 or 1, since SymPy multiplies out a Piecewise within another.
_OPERATIONS: Operations = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: sympy.floor(a / b),
    "ceil": lambda a, b: sympy.ceiling(a / b),
    "mod": lambda a, b: sympy.Mod(a, b, evaluate=False),
    "min": lambda a, b: sympy.Min(a, b, evaluate=False),
    "max": lambda a, b: sympy.Max(a, b, evaluate=False),
    "at_most": lambda a, b: sympy.Heaviside(b - a, 1, evaluate=False),
    "equal": lambda a, b: sympy.KroneckerDelta(a, b, evaluate=False),
    "where": lambda condition, a, b: condition * a + (1 - condition) * b,
    "gcd": lambda a, b: gcd(a, b),
}


class gcd(sympy.Function):  # type: ignore[misc]
    """SymPy's own is that of polynomials."""

    @classmethod
    def eval(cls, a: Any, b: Any) -> Any:
        return sympy.igcd(a, b) if a.is_Integer and b.is_Integer else None


class Expressions:
    """`where` defines each name in terms of the variables and of earlier names."""

    def __init__(self, inputs: Iterable[Formula], names: Mapping[Number, str]) -> None:
        self.where: dict[Any, Any] = {}
        self._names = dict(names)
        padded = (own for own in names if isinstance(own, Formula) and own.op == "mul" and isinstance(own.args[1], int))
        self._multiples = {own.args[0]: own for own in padded if own.args[0] not in names}
        self._known = {own: sympy.Symbol(own.name) for own in inputs}
        self._taken = {own.name for own in inputs}

    def __call__(self, value: Number) -> Any:
        for node in (node for node in nodes([value]) if node not in self._known):
            found: Any = _OPERATIONS[node.op](*map(self._operand, node.args)) if node.args else None
            # Constants are folded, so 4 * P comes as 64 * ceil(S / 16).
            own = self._multiples.get(node, node) if node.args else node
            factor = 1 if own is node else own.args[1]
            if name := self._names.get(own, own.name):
                self._taken.add(name := unique(name, self._taken))
                self._known[own] = sympy.Symbol(name)
                self.where |= {self._known[own]: found * factor} if node.args else {}
            self._known[node] = self._known[own] / factor if name else found
        return self._operand(value)

    def _operand(self, value: Number) -> Any:
        return self._known[value] if isinstance(value, Formula) else sympy.Integer(value)

    def sums(self, value: Number) -> list[Any]:
        """Maxima of sums of sizes, multiplied out: the value is the greatest of these, and none is within another."""
        found: dict[Number, list[Any]] = {}

        def of(own: Number) -> list[Any]:
            return found.get(own) or [self(own)]

        for node in (node for node in nodes([value]) if node.op in ("add", "max") and node not in self._names):
            left, right = map(of, node.args)
            each = list(dict.fromkeys(left + right if node.op == "max" else (a + b for a in left for b in right)))
            plain = min(map(low, node.args)) >= 0
            each = [a for a in each if not any(b is not a and _plainly_positive(b - a) for b in each)]
            found[node] = each if plain and len(each) <= _MOST_SUMS else []
        return of(value)

    def share(self, values: Iterable[Number]) -> None:
        """Names the larger parts that these use more than once."""
        order = nodes(values := list(values))
        uses = Counter(arg for node in order for arg in node.args)
        uses.update(values)
        weights: dict[Number, int] = {}
        for node in (node for node in order if node.args and node not in self._names and node not in self._known):
            weights[node] = 1 + sum(weights.get(arg, 0) for arg in node.args)
            if uses[node] > 1 and weights[node] > _SMALL:
                self._names[node], weights[node] = f"u{sum(own[0] == 'u' for own in self._names.values())}", 0


def _plainly_positive(difference: Any) -> bool:
    """Every name and function here is at least 0."""
    terms = sympy.Add.make_args(difference)
    return not any(term.could_extract_minus_sign() or term.has(sympy.KroneckerDelta) for term in terms)


def definitions(where: Mapping[Any, Any], expressions: Iterable[Any]) -> dict[Any, Any]:
    """Those of `where` that the expressions depend on."""
    needed = set().union(*(own.free_symbols for own in expressions))
    for name in reversed(list(where)):
        needed |= where[name].free_symbols if name in needed else set()
    return {name: own for name, own in where.items() if name in needed}


class _Printer(StrPrinter):  # type: ignore[misc]
    def _print_Heaviside(self, step: Any) -> str:
        terms = sympy.Add.make_args(step.args[0])
        lower = -sympy.Add(*(term for term in terms if term.could_extract_minus_sign()))
        return f"[{self._print(lower)} <= {self._print(step.args[0] + lower)}]"

    def _print_KroneckerDelta(self, delta: Any) -> str:
        return f"[{' == '.join(map(self._print, sorted(delta.args, key=lambda own: own.is_Number)))}]"

    def _print_ceiling(self, own: Any) -> str:
        return f"ceil({self._print(own.args[0])})"

    def _print_Mod(self, own: Any) -> str:
        return f"({' % '.join(self.parenthesize(arg, PRECEDENCE['Mul']) for arg in own.args)})"

    def _print_Min(self, own: Any) -> str:
        return f"{type(own).__name__.lower()}({self.stringify(own.args, ', ')})"

    _print_Max = _print_Min

    def _print_Float(self, number: Any) -> str:
        return f"{float(number):.4g}"


def text(expression: Any, decimal: bool = False) -> str:
    """For a person: `[a <= b]` is 1 or 0. With `decimal`, the coefficients of its terms are rounded."""
    if decimal:
        pairs = (term.as_coeff_Mul() for term in sympy.Add.make_args(expression))
        expression = sympy.Add(*((factor if factor.is_Integer else float(factor)) * rest for factor, rest in pairs))
    return str(_Printer().doprint(expression))
