"""Formulas as SymPy expressions, with names for the parts that would otherwise be written again and again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import sympy
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter

from autotile.ir import formula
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
    "at_most": lambda a, b: sympy.Heaviside(b - a, 1, evaluate=(b - a).is_Integer),
    "equal": lambda a, b: sympy.KroneckerDelta(a, b, evaluate=False),
    "where": lambda condition, a, b: condition * a + (1 - condition) * b,
    "gcd": lambda a, b: gcd(a, b),
    "floor_sum": lambda *args: floor_sum(*args),
}


class gcd(sympy.Function):  # type: ignore[misc]
    """The gcd of integers. SymPy's function of that name is for polynomials."""

    @classmethod
    def eval(cls, a: Any, b: Any) -> Any:
        return sympy.igcd(a, b) if a.is_Integer and b.is_Integer else None


class floor_sum(sympy.Function):  # type: ignore[misc]
    """The sum of `floor((a * x + b) / c)` for x from 0 to n - 1. SymPy's `Sum` would take the terms one by one."""

    @classmethod
    def eval(cls, a: Any, b: Any, c: Any, n: Any) -> Any:
        known = all(arg.is_Integer for arg in (a, b, c, n))
        return sympy.Integer(formula.floor_sum(*map(int, (a, b, c, n)))) if known else None


class Expressions:
    """Converts formulas to SymPy. `where` defines each name in terms of the variables and of earlier names."""

    def __init__(self, inputs: Iterable[Formula], names: Mapping[Number, str]) -> None:
        self.where: dict[Any, Any] = {}
        self._names = dict(names)
        products = (node for node in names if isinstance(node, Formula) and node.op == "mul")
        padded = (node for node in products if isinstance(node.args[1], int))
        self._multiples = {node.args[0]: node for node in padded if node.args[0] not in names}
        self._known = {size: sympy.Symbol(size.name) for size in inputs}
        self._taken = {size.name for size in inputs}

    def __call__(self, value: Number) -> Any:
        for node in (node for node in nodes([value]) if node not in self._known):
            found: Any = _OPERATIONS[node.op](*map(self._operand, node.args)) if node.args else None
            # Constants are folded, so 4 * P comes as 64 * ceil(S / 16).
            named = self._multiples.get(node, node) if node.args else node
            factor = 1 if named is node else named.args[1]
            if name := self._names.get(named, named.name):
                self._taken.add(name := unique(name, self._taken))
                self._known[named] = sympy.Symbol(name)
                self.where |= {self._known[named]: found * factor} if node.args else {}
            self._known[node] = self._known[named] / factor if name else found
        return self._operand(value)

    def _operand(self, value: Number) -> Any:
        return self._known[value] if isinstance(value, Formula) else sympy.Integer(value)

    def sums(self, value: Number) -> list[Any]:
        """Return sums whose maximum is the value, leaving out any that is plainly below another."""
        found: dict[Number, list[Any]] = {}

        def of(part: Number) -> list[Any]:
            return found.get(part) or [self(part)]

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
                self._names[node], weights[node] = f"u{sum(name[0] == 'u' for name in self._names.values())}", 0


def _plainly_positive(difference: Any) -> bool:
    """Whether no term is negative, given that every name and function here is at least 0."""
    terms = sympy.Add.make_args(difference)
    return not any(term.could_extract_minus_sign() or term.has(sympy.KroneckerDelta) for term in terms)


def definitions(where: Mapping[Any, Any], expressions: Iterable[Any]) -> dict[Any, Any]:
    """Return the entries of `where` that the expressions depend on."""
    needed = set().union(*(expression.free_symbols for expression in expressions))
    for name in reversed(list(where)):
        needed |= where[name].free_symbols if name in needed else set()
    return {name: value for name, value in where.items() if name in needed}


class _Printer(StrPrinter):  # type: ignore[misc]
    def _print_Heaviside(self, step: Any) -> str:
        terms = sympy.Add.make_args(step.args[0])
        lower = -sympy.Add(*(term for term in terms if term.could_extract_minus_sign()))
        return f"[{self._print(lower)} <= {self._print(step.args[0] + lower)}]"

    def _print_KroneckerDelta(self, delta: Any) -> str:
        return f"[{' == '.join(map(self._print, sorted(delta.args, key=lambda arg: arg.is_Number)))}]"

    def _print_ceiling(self, call: Any) -> str:
        return f"ceil({self._print(call.args[0])})"

    def _print_Mod(self, call: Any) -> str:
        return f"({' % '.join(self.parenthesize(arg, PRECEDENCE['Mul']) for arg in call.args)})"

    def _print_Min(self, call: Any) -> str:
        return f"{type(call).__name__.lower()}({self.stringify(call.args, ', ')})"

    _print_Max = _print_Min

    def _print_Float(self, number: Any) -> str:
        return f"{float(number):.4g}"


def text(expression: Any, decimal: bool = False) -> str:
    """Return an expression for a person to read, with `[a <= b]` for 1 or 0. `decimal` rounds its coefficients."""
    if decimal:
        pairs = (term.as_coeff_Mul() for term in sympy.Add.make_args(expression))
        expression = sympy.Add(*((factor if factor.is_Integer else float(factor)) * rest for factor, rest in pairs))
    return str(_Printer().doprint(expression))
