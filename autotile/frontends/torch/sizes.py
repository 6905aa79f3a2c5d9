"""The dynamic sizes of an exported program.

Shapes are worked out on integers, with a large prime for each dynamic size. So two sizes are equal, or one divides
another, only if that always holds. Each such integer is turned back into its formula for the tensor expressions.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from autotile.errors import InputError, check_known
from autotile.frontends import tensor_expr as te
from autotile.frontends.torch.archive import Limits, Tagged

_PRIMES = (16_777_259, 33_554_467, 67_108_879, 134_217_757, 268_435_459, 536_870_923, 1_073_741_827, 2_147_483_659)
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {"Add": operator.add, "Mul": operator.mul}
_FUNCTIONS |= {"FloorDiv": operator.floordiv, "Mod": operator.mod, "PythonMod": operator.mod}


class Sizes:
    def __init__(self, limits: Mapping[str, Limits]) -> None:
        self.examples: dict[str, int] = {}  # by name, the value that the program was exported at
        self._limits = limits
        self._names: dict[str, str] = {}  # by PyTorch's symbol
        self._formulas: dict[int, te.Node] = {}

    def name(self, size: Tagged, name: str) -> None:
        """Call a size so, if it is a symbol that has no name yet."""
        match _parsed(size["as_expr"]["expr_str"]) if "as_expr" in size else None:
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(symbol))]) if symbol not in self._names:
                if len(self._names) == len(_PRIMES):
                    raise InputError(f"it has over the limit of {len(_PRIMES)} dynamic sizes")
                self._names[symbol] = name
                self.examples[name] = operator.index(size["as_expr"]["hint"]["as_int"])

    def __call__(self, size: Tagged) -> int:
        return operator.index(size["as_int"]) if "as_int" in size else self._value(_parsed(size["as_expr"]["expr_str"]))

    def formula(self, size: int) -> te.Node | int:
        return self._formulas.get(size, size)

    def values(self, given: Mapping[str, int]) -> dict[str, int]:
        """Return each size's value: the given one, or else the example's."""
        check_known("size", sorted(given), self.examples)
        for symbol, name in self._names.items():
            most = self._limits.get(symbol, Limits()).max_val
            if most is not None and most < given.get(name, 0) < _PRIMES[0]:  # beyond that, it stands for a range
                raise InputError(f"the program was exported for {name} up to {most:,}, not {given[name]:,}")
        return self.examples | dict(given)

    def _value(self, node: ast.expr) -> int:
        match node:
            case ast.Call(ast.Name("Integer"), [number]):
                return operator.index(ast.literal_eval(number))
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(symbol))]):
                if symbol not in self._names:
                    raise InputError(f"the size {symbol} is no dimension of an input")
                value = _PRIMES[list(self._names).index(symbol)]
                self._formulas[value] = te.var(self._names[symbol])
                return value
            case ast.Call(ast.Name("Pow"), [base, ast.Call(ast.Name("Integer"), [ast.Constant(2 | 3 | 4 as power)])]):
                return self._applied(operator.mul, [self._value(base)] * int(power.real))
            case ast.Call(ast.Name(name), args) if name in _FUNCTIONS:
                return self._applied(_FUNCTIONS[name], list(map(self._value, args)))
        raise InputError(f"a size is {ast.unparse(node):.60}, which is no sum, product or quotient")

    def _applied(self, function: Callable[[Any, Any], Any], values: list[int]) -> int:
        value: int = reduce(function, values)
        if isinstance(formula := reduce(function, map(self.formula, values)), te.Node):
            if abs(value) < _PRIMES[0] >> 10:
                raise InputError("a size is a remainder or a small part of a dynamic one; export it at a fixed size")
            self._formulas.setdefault(value, formula)
        return value


def _parsed(text: str) -> ast.expr:
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, MemoryError):
        raise InputError(f"a size is {text!r:.60}, which is no formula") from None
