"""The dynamic sizes of an exported program. Shapes are worked out with each as a parameter."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from autotile.errors import InputError, check_known
from autotile.frontends.te import expressions as te
from autotile.frontends.torch.archive import Limits, Tagged
from autotile.ir.size import Size, Symbol, evaluate

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {"Add": operator.add, "Mul": operator.mul}
_FUNCTIONS |= {"FloorDiv": operator.floordiv, "Mod": operator.mod, "PythonMod": operator.mod}


class Sizes:
    def __init__(self, limits: Mapping[str, Limits]) -> None:
        self.examples: dict[str, int] = {}  # by name, the value that the program was exported at
        self._limits = limits
        self._names: dict[str, str] = {}  # by PyTorch's symbol

    def name(self, size: Tagged, name: str) -> None:
        """Call a size so, if it is a symbol that has no name yet."""
        match _parsed(size["as_expr"]["expr_str"]) if "as_expr" in size else None:
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(symbol))]) if symbol not in self._names:
                self._names[symbol] = name
                self.examples[name] = operator.index(size["as_expr"]["hint"]["as_int"])

    def __call__(self, size: Tagged) -> int:
        return operator.index(size["as_int"]) if "as_int" in size else self._value(_parsed(size["as_expr"]["expr_str"]))

    def formula(self, size: int | Size) -> te.Node | int:
        found: te.Node | int = evaluate(size, {name: te.var(name) for name in self.examples})
        return found

    def values(self, given: Mapping[str, int]) -> dict[str, int]:
        """Return each size's value: the given one, or else the example's."""
        check_known("size", sorted(given), self.examples)
        for symbol, name in self._names.items():
            most = self._limits.get(symbol, Limits()).max_val
            if most is not None and isinstance(size := given.get(name), int) and size > most:
                raise InputError(f"the program was exported for {name} up to {most:,}, not {given[name]:,}")
        return self.examples | dict(given)

    def _value(self, node: ast.expr) -> int:
        match node:
            case ast.Call(ast.Name("Integer"), [number]):
                return operator.index(ast.literal_eval(number))
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(symbol))]):
                if symbol not in self._names:
                    raise InputError(f"the size {symbol} is no dimension of an input")
                size: int = Symbol(self._names[symbol], 1).size
                return size
            case ast.Call(ast.Name("Pow"), [base, ast.Call(ast.Name("Integer"), [ast.Constant(2 | 3 | 4 as power)])]):
                return math.prod([self._value(base)] * int(power.real))
            case ast.Call(ast.Name(name), args) if name in _FUNCTIONS:
                return reduce(_FUNCTIONS[name], map(self._value, args))
        raise InputError(f"a size is {ast.unparse(node):.60}, which is no sum, product or quotient")


def _parsed(text: str) -> ast.expr:
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, MemoryError):
        raise InputError(f"a size is {text!r:.60}, which is no formula") from None
