"""Turns the expressions of a nest into values, and keeps the names that they may use."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, reduce
from itertools import pairwise

from autotile.errors import InputError, Position, unknown
from autotile.frontends.arithmetic import Arithmetic
from autotile.frontends.nest.syntax import parse_type
from autotile.frontends.nesting import Variable
from autotile.ir.affine import Affine
from autotile.ir.builder import check_subscript, reads_data
from autotile.ir.conversions import converted, widened
from autotile.ir.dtypes import DTYPES, DType, Kind, bool_, dtype_named
from autotile.ir.expr import MATH, MAX_DEPTH, ROUNDINGS, Expr, Load, cast, literal, number
from autotile.ir.size import Size, scalar

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.BitAnd: "bitand",
    ast.BitOr: "bitor",
    ast.BitXor: "bitxor",
    ast.LShift: "shl",
    ast.RShift: "shr",
    ast.Invert: "bitnot",
    ast.USub: "neg",
    ast.Not: "not",
    ast.And: "and",
    ast.Or: "or",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}
_UNARY = ("abs", "sigmoid", *ROUNDINGS, *MATH)
_CONSTANTS = ("inf", "pi", "e")  # of math, or of NumPy or torch


class Scope:
    def __init__(
        self, file: str, text: str, overrides: Mapping[str, int], outside: Mapping[str, float], arithmetic: Arithmetic
    ) -> None:
        self.arithmetic = arithmetic  # of the statement that is being read
        self.file = file
        self.lines = text.split("\n")
        self.overrides = overrides
        self.outside = outside
        self.symbol: Callable[[str], int] | None = None  # makes a symbol for an unknown size, if those are allowed
        self.constants: dict[str, float] = {}
        self.names: dict[str, Variable | Affine] = {}
        self.references: dict[Load, Position] = {}  # where each element of this statement stands

    @property
    def sizes(self) -> dict[str, int]:
        return {name: scalar(value) for name, value in self.constants.items() if type(value) in (int, Size)}

    def position(self, node: ast.stmt | ast.expr | ast.arg) -> Position:
        line = self.lines[node.lineno - 1] if node.lineno <= len(self.lines) else ""
        column = node.col_offset  # in bytes
        if not line.isascii():
            column = len(line.encode()[:column].decode(errors="ignore"))
        return Position(self.file, node.lineno, column + 1)

    @contextmanager
    def at(self, node: ast.stmt | ast.expr | ast.arg) -> Iterator[None]:
        """Give the node's position to any error raised inside that has none yet."""
        try:
            yield
        except InputError as error:
            raise error.placed(self.position(node)) from None
        except RecursionError:
            raise InputError(f"this is nested over the limit of {MAX_DEPTH}", self.position(node)) from None

    def define(self, node: ast.Assign | ast.AnnAssign) -> None:
        """Read a line such as `M, N = 1024, 512` outside a function. `M: int` alone declares a size with no default."""
        if node.value is None:
            return
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            names, values = (n.elts if isinstance(n, ast.Tuple) else [n] for n in (target, node.value))
            if len(names) != len(values):
                raise InputError(f"there are {len(names)} names for {len(values)} values")
            found: dict[str, float] = {}
            for name, source in zip(names, values, strict=True):
                if not isinstance(name, ast.Name):
                    raise InputError("a size is a plain name")
                given = literal(self.overrides[name.id]) if name.id in self.overrides else self.value(source)
                if (value := number(given)) is None:
                    raise InputError(f"{name.id} is not a number")
                found[name.id] = value
            self.constants |= found

    def check_overrides(self) -> None:
        for name in sorted(self.overrides):
            if name not in self.constants:
                raise unknown("size", name, self.sizes, self.file)

    def annotation(self, node: ast.expr) -> tuple[DType, tuple[int, ...]]:
        with self.at(node):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                quoted = parse_type(node.value)
                for part in ast.walk(quoted):
                    ast.copy_location(part, node)
                node = quoted
            base, dimensions = (node.value, indices(node)) if isinstance(node, ast.Subscript) else (node, [])
            return dtype_named(called(base)), tuple(self._dimension(d) for d in dimensions)

    def _dimension(self, node: ast.expr) -> int:
        size = self.value(node)
        if not isinstance(size, Affine) or size.terms:
            raise InputError(f"the dimension {ast.unparse(node)} is not a constant integer", self.position(node))
        return size.const

    def value(self, node: ast.expr, depth: int = 0, indexing: bool = False) -> Expr:
        """Return the value of an expression. Set `indexing` if it is part of a subscript, a bound or a condition."""
        try:
            if depth > MAX_DEPTH:
                raise InputError(f"the expression is nested over the limit of {MAX_DEPTH}")
            return self._value(node, depth + 1, indexing)
        except InputError as error:
            raise error.placed(self.position(node)) from None

    def condition(self, node: ast.expr, depth: int = 0) -> Expr:
        """Return an expression as a bool."""
        if isinstance(node, ast.BoolOp) and depth < MAX_DEPTH:
            return self._chain(OPERATORS[type(node.op)], [self.condition(part, depth + 1) for part in node.values])
        return cast(self.value(node, depth, True), bool_)

    def _value(self, node: ast.expr, depth: int, indexing: bool) -> Expr:
        value = partial(self.value, depth=depth, indexing=indexing)
        apply = partial(self.arithmetic.apply, indexing=indexing)
        match node:
            case ast.Constant(int() | float() as given):
                return literal(given)
            case ast.Name(name):
                return self._name(name, node)
            case ast.Attribute(ast.Name(), name) if name in _CONSTANTS:
                return literal(getattr(math, name))
            case ast.Call(ast.Name("float"), [ast.Constant(str(text))], []):
                return _float(text)
            case ast.Subscript(ast.Name(name)):
                return self._element(name, indices(node), node, depth)
            case ast.Subscript(ast.Subscript()):
                raise InputError("write an element as X[i, j], not X[i][j]")
            case ast.BinOp(left, op, right) if type(op) in OPERATORS:
                return apply(OPERATORS[type(op)], value(left), value(right))
            case ast.UnaryOp(ast.UAdd(), operand):
                return value(operand)
            case ast.UnaryOp(ast.Not(), operand):
                return apply("not", self.condition(operand, depth))
            case ast.UnaryOp(ast.USub() | ast.Invert() as op, operand):
                return apply(OPERATORS[type(op)], value(operand))
            case ast.BoolOp(op, operands):
                return self._chain(OPERATORS[type(op)], list(map(value, operands)), indexing)
            case ast.Compare(left, ops, others) if all(type(op) in OPERATORS for op in ops):
                sides = pairwise([value(side, indexing=True) for side in (left, *others)])
                tests = [apply(OPERATORS[type(o)], *s, indexing=True) for o, s in zip(ops, sides, strict=True)]
                return self._chain("and", tests)
            case ast.IfExp(test, body, orelse):
                return apply("select", self.condition(test, depth), value(body), value(orelse))
            case ast.Call(function, args, []):
                return self._call(called(function), list(map(value, args)), indexing)
        raise InputError(f"`{ast.unparse(node)[:60]}` is not part of the kernel language")

    def _chain(self, op: str, operands: list[Expr], indexing: bool = False) -> Expr:
        def joined(a: Expr, b: Expr) -> Expr:
            if op in ("and", "or") and (a.dtype, b.dtype) != (bool_, bool_):  # Python gives one of the operands
                return self.arithmetic.apply("select", a, *((b, a) if op == "and" else (a, b)), indexing=indexing)
            return self.arithmetic.apply(op, a, b, indexing=indexing)

        if len(operands) > MAX_DEPTH:
            raise InputError(f"the expression is nested over the limit of {MAX_DEPTH}")
        return reduce(joined, operands)

    def _call(self, name: str, args: list[Expr], indexing: bool) -> Expr:
        if name in ("max", "min"):
            if len(args) < 2:
                raise InputError(f"{name} takes two or more arguments")
            return self._chain(name, args, indexing)
        if name == "running_max":
            raise InputError("running_max is written as `x = running_max(x, v)`")
        if name.startswith("float8_"):
            dtype_named(name)  # it knows the types that are mistaken for ours
        if name not in (*DTYPES, *_UNARY, "ragged"):
            raise unknown("function", name, ["max", "min", "running_max", "ragged", *_UNARY, *DTYPES])
        if len(args) != 1:
            raise InputError(f"{name} takes one argument, not {len(args)}")
        if name == "ragged":
            if not reads_data(args[0]) or args[0].dtype.kind is not Kind.INT:
                raise InputError("ragged takes an element of an integer input, as in ragged(Off[g])")
            return widened(args[0])
        if name in DTYPES:
            return converted(args[0], DTYPES[name])
        apply = partial(self.arithmetic.apply, indexing=indexing)
        if name == "sigmoid":
            return apply(
                "div", literal(1), apply("add", literal(1), apply("exp", apply("mul", literal(-1.0), args[0])))
            )
        return apply(name, args[0])

    def _name(self, name: str, node: ast.expr) -> Expr:
        found = self.names.get(name)
        if isinstance(found, Variable):
            return self._element(name, [], node, 0)
        if found is not None:
            return found
        if name not in self.constants:
            if name == "inf":
                return literal(math.inf)
            if name in self.overrides or name in self.outside:
                self.constants[name] = self.overrides[name] if name in self.overrides else self.outside[name]
            elif self.symbol:
                self.constants[name] = self.symbol(name)
            else:
                raise InputError(f"{name} is not defined; if it is a size, give it a default or pass -D {name}=...")
        return literal(self.constants[name])

    def _element(self, name: str, written: list[ast.expr], node: ast.expr, depth: int) -> Load:
        variable = self.names.get(name)
        if not isinstance(variable, Variable):
            raise unknown("tensor", name, (n for n, v in self.names.items() if isinstance(v, Variable)))
        tensor = variable.tensor
        rank = len(tensor.shape) - len(variable.private)
        if len(written) != rank:
            raise InputError(f"{name} takes {rank} subscript{'' if rank == 1 else 's'}, not {len(written)}")
        pairs = zip(written, variable.shape, strict=True)
        subscripts = [self.arithmetic.subscript(self.value(index, depth, True), size) for index, size in pairs]
        for index, subscript in zip(written, subscripts, strict=True):
            if not isinstance(subscript, Affine):
                with self.at(index):
                    check_subscript(subscript, (), ast.unparse(index))
        load = Load(tensor.name, (*variable.private, *subscripts), tensor.dtype)
        self.references.setdefault(load, self.position(node))
        return load


def indices(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def called(node: ast.expr) -> str:
    """Return `exp` for both `exp` and `math.exp`, since a decorated function may qualify its names."""
    return node.attr if isinstance(node, ast.Attribute) else ast.unparse(node)


def _float(text: str) -> Expr:
    try:
        return literal(float(text))
    except ValueError:
        raise InputError(f'{text!r:.40} is not a number; infinity is float("inf")') from None
