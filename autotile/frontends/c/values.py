"""Turns C's expressions into values, with C's own arithmetic."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from pycparser import c_ast, c_generator

from autotile.errors import InputError, Position
from autotile.frontends.c.types import basic_type, common_type, parse_literal, promoted
from autotile.frontends.c.unit import Node, Unit, at, names_in, position
from autotile.frontends.machine_arithmetic import ignoring_nan, truncated
from autotile.frontends.nesting import Context, Variable, always, is_natural
from autotile.ir.affine import ZERO, Affine, constant, extremum
from autotile.ir.builder import KernelBuilder, check_subscript
from autotile.ir.conversions import converted, widened
from autotile.ir.dtypes import DType, Kind, bool_, f32, f64, i32, i64, limits, wrapped
from autotile.ir.expr import COMPARISONS, MATH, MAX_DEPTH, SHIFTS, Const, Expr, Load, Op, cast, constraint, untyped

OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "%": "fmod", "&": "bitand", "|": "bitor", "^": "bitxor"}
OPERATORS |= {"<<": "shl", ">>": "shr", "<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_FUNCTIONS = {name: name for name in (*MATH, "floor", "ceil", "pow", "fmod")}
_FUNCTIONS |= {"fabs": "abs", "fmax": "max", "fmin": "min", "rint": "round", "nearbyint": "round"}
_BINARY = ("pow", "fmod", "max", "min")
_FOLDED = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative}
_MOST_CALLS = 2000  # of the file's own functions, each of which is written out


class Value(NamedTuple):
    """An integer that is affine in the loops stays exact, whatever its type, until that could show."""

    expr: Expr
    dtype: DType


def text_of(node: Node) -> str:
    return f"{' '.join(c_generator.CGenerator().visit(node).split()):.60}"


class Values:
    def __init__(self, unit: Unit, builder: KernelBuilder, outside: Callable[[str], Value | Variable]) -> None:
        """`outside` gives what a name means that no open block declares."""
        self.unit, self.builder, self.outside = unit, builder, outside
        self.names = ChainMap[str, Value | Variable | DType]()  # a type alone is that of a loop's variable
        self.context = Context()
        self.references: dict[Load, Position] = {}  # where each element of this statement stands
        self.hidden: set[str] = set()  # the kernel's parameters and variables, which no other function sees
        self._calls = 0

    def check_visible(self, names: Iterable[str]) -> None:
        """These names stand outside the kernel."""
        for name in sorted(self.hidden.intersection(names)):
            raise InputError(f"the kernel has a variable {name} that hides another, which it also needs; rename one")

    def declared(self, node: Node) -> tuple[DType, list[Node | None]]:
        """Return a declaration's element type and its dimensions. That of a pointer is None."""
        match node:
            case c_ast.ArrayDecl() | c_ast.PtrDecl():
                dtype, inner = self.declared(node.type)
                if None in inner:
                    raise InputError("an array of pointers is not a tensor; declare it as in `float A[M][N]`")
                return dtype, [getattr(node, "dim", None), *inner]
            case c_ast.TypeDecl() | c_ast.Typename() | c_ast.Decl():
                return self.declared(node.type)
            case c_ast.IdentifierType(names=[name]) if name in self.unit.typedefs:
                return self.declared(self.unit.typedefs[name])
            case c_ast.IdentifierType():
                return basic_type(node.names), []
        raise InputError(f"a kernel has numbers and arrays of them, and no {type(node).__name__.lower()}")

    def integer(self, node: Node, what: str) -> Affine:
        with at(node):
            if not isinstance(found := self.exact(self.value(node)), Affine):
                raise InputError(f"{what} {text_of(node)} is not an integer, affine in loops and sizes")
            return found

    def condition(self, node: Node, depth: int = 0) -> Expr:
        return self.converted(self.value(node, depth), bool_).expr

    def value(self, node: Node, depth: int = 0) -> Value:
        with at(node):
            if depth > MAX_DEPTH // 2:
                raise InputError(f"the expression is nested over the limit of {MAX_DEPTH // 2}")
            return self._value(node, depth + 1)

    def _value(self, node: Node, depth: int) -> Value:
        match node:
            case c_ast.Constant():
                number, dtype = parse_literal(node.value)
                return Value(constant(number), dtype) if isinstance(number, int) else _float(number, dtype)
            case c_ast.ID() | c_ast.ArrayRef() | c_ast.UnaryOp(op="*"):
                return self._element(node, depth)
            case c_ast.UnaryOp(op="!"):
                return Value(Op("not", (self.condition(node.expr, depth),), bool_), bool_)
            case c_ast.UnaryOp(op="+" | "-" | "~"):
                operand = self.value(node.expr, depth)
                operand = self.converted(operand, promoted(operand.dtype))
                return operand if node.op == "+" else self.apply({"-": "neg", "~": "bitnot"}[node.op], operand)
            case c_ast.BinaryOp(op="&&" | "||"):
                sides = self.condition(node.left, depth), self.condition(node.right, depth)
                return Value(Op("and" if node.op == "&&" else "or", sides, bool_), bool_)
            case c_ast.BinaryOp():
                return self.apply(OPERATORS[node.op], self.value(node.left, depth), self.value(node.right, depth))
            case c_ast.TernaryOp():
                return self._chosen(self.condition(node.cond, depth), node.iftrue, node.iffalse, depth)
            case c_ast.Cast() if not (declared := self.declared(node.to_type))[1]:
                return self.converted(self.value(node.expr, depth), declared[0])
            case c_ast.FuncCall(name=c_ast.ID()):
                return self._call(node.name.name, [self.value(arg, depth) for arg in node.args or ()], depth)
        raise InputError(f"`{text_of(node)}` cannot stand in a kernel's expression")

    def _element(self, node: Node, depth: int) -> Value:
        base, indices = node, list[Node | None]()
        while isinstance(base, c_ast.ArrayRef) or (isinstance(base, c_ast.UnaryOp) and base.op == "*"):
            base, index = (base.name, base.subscript) if isinstance(base, c_ast.ArrayRef) else (base.expr, None)
            indices.insert(0, index)
        if not isinstance(base, c_ast.ID):
            raise InputError(f"write `{text_of(node)}` as an element of an array, such as A[i][j]")
        found = self.names[base.name] if base.name in self.names else self.outside(base.name)
        if isinstance(found, DType):
            raise InputError(f"{base.name} counts a loop, and is used outside it")
        if len(indices) != (rank := len(found.shape) if isinstance(found, Variable) else 0):
            raise InputError(f"{base.name} takes {rank} subscript{'s' * (rank != 1)}, not {len(indices)}")
        if isinstance(found, Value):
            return found
        subscripts = []
        for index in indices:
            subscript = self.value(index, depth).expr if index else ZERO
            check_subscript(subscript, (), index and text_of(index))
            subscripts.append(
                subscript if isinstance(subscript, Affine) or subscript.dtype == i32 else widened(subscript)
            )
        load = Load(found.tensor.name, (*found.private, *subscripts), found.tensor.dtype)
        if place := position(base):
            self.references.setdefault(load, place)
        return Value(load, load.dtype)

    def _chosen(self, test: Expr, first: Node, second: Node, depth: int) -> Value:
        a, b = self.value(first, depth), self.value(second, depth)
        dtype = common_type(a.dtype, b.dtype)
        a, b = self.converted(a, dtype), self.converted(b, dtype)
        match test:
            case Op("lt" | "le" | "gt" | "ge" as op, (Affine() as x, Affine() as y)) if {x, y} == {a.expr, b.expr}:
                return Value(extremum("min" if (op[0] == "l") == (a.expr == x) else "max", [x, y]), dtype)
        if (text := constraint(test)) and any(self.always(each) for each in (text, f"not ({text})")):
            return a if self.always(text) else b
        return Value(Op("select", (test, typed(a), typed(b)), dtype), dtype)

    def _call(self, name: str, args: list[Value], depth: int) -> Value:
        if function := self.unit.functions.get(name):
            return self._written_out(function, args, depth)
        if name in ("abs", "labs", "llabs"):
            op, dtype = "abs", i32 if name == "abs" else i64
        elif name in ("isnan", "isinf") and len(args) == 1:
            return Value(Op(name, (typed(self.converted(args[0], common_type(args[0].dtype, f32))),), bool_), bool_)
        elif name in _FUNCTIONS or (name[-1] == "f" and name[:-1] in _FUNCTIONS):
            op, dtype = (_FUNCTIONS[name], f64) if name in _FUNCTIONS else (_FUNCTIONS[name[:-1]], f32)
        else:
            known = f"; those of math.h are {', '.join(_FUNCTIONS)}, isnan and isinf"
            raise InputError(f"unknown function {name!r}{self.unit.hint or known}")
        if len(args) != (count := 1 + (op in _BINARY)):
            raise InputError(f"{name} takes {count} argument{'s' * (count > 1)}, not {len(args)}")
        return self.apply(op, *(self.converted(arg, dtype) for arg in args))

    def _written_out(self, function: Node | InputError, args: list[Value], depth: int) -> Value:
        if isinstance(function, InputError):
            raise function
        name, parameters, body = function.decl.name, parameters_of(function), function.body.block_items or []
        if len(body) != 1 or not isinstance(body[0], c_ast.Return) or not body[0].expr or len(args) != len(parameters):
            raise InputError(f"{name} can be called only if it is one `return`, and with all its arguments")
        if (calls := self._calls + 1) > _MOST_CALLS:
            raise InputError(f"the kernel makes over the limit of {_MOST_CALLS:,} calls")
        given = {
            each.name: self.converted(arg, self.declared(each)[0]) for each, arg in zip(parameters, args, strict=True)
        }
        self.check_visible(names_in(body[0]) - given.keys())
        self._calls, outer, self.names = calls, self.names, ChainMap[str, Value | Variable | DType](dict(given))
        result = self.converted(self.value(body[0].expr, depth), self.declared(function.decl.type.type)[0])
        self.names = outer
        return result

    def always(self, condition: str) -> bool:
        return always(self.builder, self.context, condition)

    def exact(self, value: Value) -> Expr:
        """Return the value as C has it: an unsigned one wraps around."""
        form, dtype = value
        return self._wrapped(form, dtype) if isinstance(form, Affine) and dtype.unsigned else form

    def _wrapped(self, form: Affine, dtype: DType) -> Expr:
        low, high = limits(dtype)
        sized = self.builder.isl.symbols and dtype.bits >= i32.bits  # an unknown size is taken to fit
        if (sized and low) or self.always(f"{low} <= {form.text()}" + f" <= {high}" * (not sized)):
            return form
        if dtype.bits < i64.bits:
            return (form - low) % (high - low + 1) + low
        return cast(cast(_reduced(form, dtype), i64), dtype)

    def converted(self, value: Value, dtype: DType) -> Value:
        if value.dtype == dtype:
            return value
        form = self.exact(value)
        if isinstance(form, Affine) and dtype.kind is Kind.INT:
            stays = dtype.bits >= i32.bits if dtype.unsigned else dtype.bits > value.dtype.bits
            return Value(_reduced(form, dtype) if stays else self._wrapped(form, dtype), dtype)
        if isinstance(form, Const) and isinstance(form.value, float) and dtype in (f32, f64):
            return _float(form.value, dtype)
        if isinstance(form, Affine) and not form.terms and isinstance(form.const, int) and dtype in (f32, f64):
            return _float(form.const, dtype)
        return Value(converted(form, dtype), dtype)

    def apply(self, op: str, *args: Value) -> Value:
        dtype = promoted(args[0].dtype) if op in SHIFTS else common_type(args[0].dtype, args[-1].dtype)
        if dtype.kind is Kind.FLOAT and (op in SHIFTS or op.startswith("bit")):
            raise InputError("&, |, ^, ~, << and >> take integers, not floats")
        operands = [self.converted(arg, dtype) for arg in args]
        result = bool_ if op in COMPARISONS else dtype
        if dtype.kind is Kind.INT and op not in ("add", "sub", "mul", "neg"):
            operands = [Value(self.exact(each), dtype) for each in operands]
        exprs = [each.expr for each in operands]
        if op in ("div", "fmod") and dtype.kind is Kind.INT:
            natural = is_natural(self.builder, self.context, exprs[0])
            return Value(truncated(op, exprs[0], exprs[1], dtype, natural), dtype)
        if op in ("max", "min"):
            return Value(ignoring_nan(op, exprs[0], exprs[1]), dtype)
        if (found := self._on_indices(op, exprs)) is not None:
            return Value(_reduced(found, dtype) if isinstance(found, Affine) else found, result)
        numbers = [each.value for each in exprs if isinstance(each, Const) and isinstance(each.value, float)]
        if op in _FOLDED and len(numbers) == len(args):
            with np.errstate(all="ignore"):
                return _float(float(_FOLDED[op](*numbers)), dtype)
        return Value(Op(op, tuple(map(typed, operands)), result), result)

    def _on_indices(self, op: str, operands: list[Expr]) -> Expr | None:
        """Return the result for integers that are affine in the loops, if it is so too or compares them."""
        a, b = operands[0], operands[-1]
        if not isinstance(a, Affine) or not isinstance(b, Affine):
            return None
        if op in SHIFTS and not b.terms and isinstance(b.const, int) and 0 <= b.const < i64.bits:
            return a * (1 << b.const) if op == "shl" else a // (1 << b.const)
        found = None if op in SHIFTS else untyped(op, tuple(operands))
        return found if isinstance(found, Affine | Op) else None


def typed(value: Value) -> Expr:
    """Return it as an expression that has its type."""
    plain = not isinstance(value.expr, Affine) or not value.dtype.unsigned
    return cast(value.expr if plain else cast(value.expr, i64), value.dtype)


def _reduced(form: Affine, dtype: DType) -> Affine:
    """Return a form that is the same in the type's bits, with the least numbers."""
    signed = i64 if dtype.bits == i64.bits else i32
    least = constant(wrapped(form.const, signed) if isinstance(form.const, int) else form.const)
    return sum((Affine(((atom, 1),), 0) * wrapped(factor, signed) for atom, factor in form.terms), least)


def parameters_of(function: Node) -> list[Node]:
    given = getattr(function.decl.type, "args", None) or ()
    return [each for each in given if isinstance(each, c_ast.Decl) and each.name]


def _float(number: float, dtype: DType) -> Value:
    with np.errstate(over="ignore"):
        return Value(Const(float(np.float32(number) if dtype == f32 else number), dtype), dtype)
