"""Evaluates the expressions of a Triton kernel. Constants are Python's own values; the rest are tiles and pointers."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from typing import Any

from autotile.errors import InputError
from autotile.frontends.triton.language import ELEMENTWISE, TYPES, Language
from autotile.frontends.triton.source import Expression, Function, Library, Module, Namespace
from autotile.frontends.triton.symbols import is_static
from autotile.frontends.triton.trace import BlockPointer, Pointer, PointerType, Tile
from autotile.frontends.triton.tracer import Tracer, describe
from autotile.ir.dtypes import DType, Kind, bool_, f32, i32
from autotile.ir.expr import MAX_CONSTANT_BITS

_OPERATORS: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.FloorDiv: ("floordiv", operator.floordiv),
    ast.Mod: ("mod", operator.mod),
    ast.Pow: ("pow", operator.pow),
    ast.BitXor: ("bitxor", operator.xor),
    ast.LShift: ("shl", operator.lshift),
    ast.RShift: ("shr", operator.rshift),
    ast.BitAnd: ("bitand", operator.and_),
    ast.BitOr: ("bitor", operator.or_),
    ast.USub: ("neg", operator.neg),
    ast.Invert: ("bitnot", operator.invert),
    ast.Not: ("not", operator.not_),
    ast.UAdd: ("", operator.pos),
    ast.Lt: ("lt", operator.lt),
    ast.LtE: ("le", operator.le),
    ast.Gt: ("gt", operator.gt),
    ast.GtE: ("ge", operator.ge),
    ast.Eq: ("eq", operator.eq),
    ast.NotEq: ("ne", operator.ne),
    ast.Is: ("", operator.is_),
    ast.IsNot: ("", operator.is_not),
    ast.In: ("", lambda a, b: a in b),
    ast.NotIn: ("", lambda a, b: a not in b),
}
_FROM_TRITON = ("range", "cdiv", "next_power_of_2")  # they need no prefix in a grid or a condition
_SHORT_TYPES = {"f": "fp", "bf": "bf", "i": "int", "u": "uint"}


class Unresolved(InputError):
    """A name stands for nothing that can be found by parsing."""


class Evaluator:
    def __init__(self, tracer: Tracer, function: Function, variables: dict[str, Any]) -> None:
        self.tracer, self.function, self.variables = tracer, function, variables
        self.language = Language(tracer, self.call)
        self.depth = 0

    def run(self, function: Function, variables: dict[str, Any]) -> Any:
        """Return what a user's function returns."""
        raise InputError("a function cannot be called here")

    @contextmanager
    def at(self, node: ast.AST) -> Iterator[None]:
        """Operations inside belong to this node, and so does any error. Values have Python's types, and its errors."""
        outer, self.tracer.place = self.tracer.place, self.function.place(node)
        try:
            yield
        except InputError as error:
            raise error.placed(self.tracer.place) from None
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            cause = str(error).rpartition("() ")[2]
            raise InputError(f"`{ast.unparse(node).splitlines()[0]:.60}` fails: {cause}", self.tracer.place) from None
        except RecursionError:
            raise InputError("this is nested too deeply, or calls itself", self.tracer.place) from None
        finally:
            self.tracer.place = outer

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.variables[name] if name in self.variables else self.resolved(self.function.namespace, name)
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(self.value, items))
            case ast.Attribute(owner, name):
                return self.attribute(self.value(owner), name)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self.operate(op, self.value(left), self.value(right))
            case ast.UnaryOp(op, operand):
                return self.operate(op, self.value(operand))
            case ast.Compare(left, ops, others):
                sides = list(map(self.value, [left, *others]))
                return reduce(partial(self.operate, ast.BitAnd()), map(self.operate, ops, sides, sides[1:]))
            case ast.BoolOp(op, parts):
                return self._logic(isinstance(op, ast.And), parts)
            case ast.IfExp(test, body, orelse):
                if (holds := self.truth(condition := self.value(test))) is not None:
                    return self.value(body if holds else orelse)
                return self.chosen(condition, self.value(body), self.value(orelse))
            case ast.Subscript(owner, index):
                return self._subscript(self.value(owner), index)
            case ast.Slice(lower, upper, step):
                return slice(*(end and self.value(end) for end in (lower, upper, step)))
            case ast.Call(function, args, keywords) if all(keyword.arg for keyword in keywords):
                named = {keyword.arg or "": self.value(keyword.value) for keyword in keywords}
                callee, given = self.value(function), list(map(self.value, args))
                with self.at(node):
                    return self.call(callee, *given, **named)
            case ast.Lambda():
                return Function(node, self.function.namespace)
            case ast.JoinedStr():
                return ""
        raise InputError(f"`{ast.unparse(node):.60}` is not part of Triton's language")

    def resolved(self, namespace: Namespace, name: str) -> Any:
        for meaning in namespace.meanings(name):
            with suppress(InputError):  # the file may work it out by running code, and have a plain fallback
                if not isinstance(meaning, Expression):
                    return _plain(meaning)
                if self.depth < 16:
                    outside = Evaluator(self.tracer, self.function._replace(namespace=meaning.namespace), {})
                    outside.depth = self.depth + 1
                    with outside.at(meaning.node):
                        return outside.value(meaning.node)
        if name in _FROM_TRITON:
            return Library(f"triton.{name}")
        if name in _BUILTINS:
            return partial(_BUILTINS[name], self)
        if name in ELEMENTWISE:  # projects pick these from one library or another as they start
            return Library(f"triton.language.math.{name}")
        raise Unresolved(f"{name} is not defined, or not by anything that can be read without running the file")

    def attribute(self, owner: Any, name: str) -> Any:
        match owner, name:
            case Library(path), _:
                return _plain(Library(f"{path}.{name}"))
            case Module(), _:
                return self.resolved(owner, name)
            case ((Pointer() | BlockPointer()), "dtype" | "type"):
                return PointerType((owner.base if isinstance(owner, BlockPointer) else owner).tensor.dtype)
            case Tile(), "dtype" | "type":
                return owner.dtype.settled()
            case ((int() | float()), "dtype"):
                return i32 if isinstance(owner, int) else f32
            case PointerType(dtype), "element_ty":
                return dtype
            case DType() | PointerType(), "scalar" | "element_ty" | "value":
                return owner
            case DType(), _:
                return _of_type(owner, name)
            case ((Tile() | Pointer()), "shape"):
                return tuple(n if isinstance(n, int) else self.tracer.index(n) for n in self.language.shape_of(owner))
            case ((Tile() | Pointer()), "T"):
                return self.language.trans(owner)
            case BlockPointer(descriptor=True), "load" | "store":
                return partial(self.call, Library(f"{name}_tensor_descriptor"), owner)
            case _, "value":
                return owner
        if isinstance(owner, Tile | Pointer | BlockPointer | int | float) and self.language.function(name):
            return partial(self.call, Library(name), owner)
        if isinstance(owner, dict) and name == "get":
            return partial(owner.get)
        if hasattr(owner, "meanings"):
            return self.resolved(owner, name)
        raise InputError(f"{describe(owner)} has no {name} that autotile knows")

    def call(self, callee: Any, /, *args: Any, **named: Any) -> Any:
        if isinstance(callee, Function):
            return self.run(callee, self.bound(callee, args, named))
        if isinstance(callee, partial):
            return callee(*args, **named)
        if not isinstance(callee, Library):
            raise InputError(f"{describe(callee)} is no function")
        if callee.path.startswith("math.") and callee.name in _OF_MATH and not any(isinstance(a, Tile) for a in args):
            return getattr(math, callee.name)(*args)
        if not (function := self.language.function(callee.name)):
            raise InputError(f"autotile does not know {callee.path}")
        return _folded(function(*args, **named))

    def bound(self, function: Function, args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        names = [parameter.arg for parameter in function.parameters]
        found = dict(zip(names, args, strict=False)) | named
        outside = Evaluator(self.tracer, function, {})
        found = {name: outside.value(node) for name, node in function.defaults.items() if name not in found} | found
        if len(args) > len(names) or found.keys() != set(names):
            raise InputError(f"the arguments do not suit ({', '.join(names)})")
        return found

    def operate(self, operator: ast.AST, *values: Any) -> Any:
        op, in_python = _OPERATORS[type(operator)]
        if op in ("add", "sub") and (pointers := [value for value in values if isinstance(value, Pointer)]):
            offsets = (value.offset if value is pointers[0] else value for value in values)
            if (offset := self.tracer.apply(op, *offsets)).index is None:
                raise InputError("what is added to a pointer must be an integer")
            return pointers[0]._replace(offset=offset)
        numbers = all(isinstance(value, Tile | int | float) for value in values)
        if op and numbers and any(isinstance(value, Tile) for value in values):
            return _folded(self.tracer.apply(op, *values))
        if op in ("pow", "shl") and numbers and abs(values[-1]) > MAX_CONSTANT_BITS and isinstance(values[-1], int):
            raise InputError(f"a constant is over the limit of {MAX_CONSTANT_BITS} bits")
        if not numbers and op not in ("", "eq", "ne", "not") and not (op == "add" and type(values[0]) is tuple):
            raise InputError(f"{' and '.join(map(describe, values))} cannot be the operands of {op}")
        found = in_python(*values)
        if isinstance(found, complex) or (isinstance(found, int) and found.bit_length() > MAX_CONSTANT_BITS):
            raise InputError(f"a constant is not real, or over the limit of {MAX_CONSTANT_BITS} bits")
        return found

    def truth(self, value: Any) -> bool | None:
        """Return None if it is known only as the kernel runs."""
        if not isinstance(value, Tile):
            return bool(value)
        index = self.tracer.cast(value, bool_).index
        if value.value is not None and not value.shape:
            return bool(value.value)
        return self.tracer.decided(index) if index is not None and is_static(index) else None

    def chosen(self, condition: Any, a: Any, b: Any) -> Any:
        """Return `a if condition else b`, for values of any kind."""
        if a is b or (type(a) is type(b) and not isinstance(a, Tile | tuple) and a == b):
            return a
        if isinstance(a, Pointer) and isinstance(b, Pointer):
            return a._replace(offset=self.chosen(condition, a.offset, b.offset))
        if isinstance(a, BlockPointer) and isinstance(b, BlockPointer):
            base, offsets = self.chosen(condition, (a.base, a.offsets), (b.base, b.offsets))
            return a._replace(base=base, offsets=offsets)
        if type(a) is type(b) is tuple:
            return tuple(self.chosen(condition, *pair) for pair in zip(a, b, strict=True))
        found = self.tracer.apply("select", condition, a, b)
        found.op = "branch"
        return found

    def _logic(self, all_hold: bool, parts: list[ast.expr]) -> Any:
        open_, value = [], None
        for part in parts:
            if (holds := self.truth(value := self.value(part))) is None:
                open_.append(value)
            elif holds != all_hold:
                return holds if isinstance(value, Tile) else value
        return reduce(partial(self.tracer.apply, "and" if all_hold else "or"), open_) if open_ else value

    def _subscript(self, owner: Any, node: ast.expr) -> Any:
        index = self.value(node)
        if isinstance(owner, Tile | Pointer):
            return self.language.subscript(owner, index if isinstance(index, tuple) else (index,))
        if type(owner) not in (tuple, dict):
            raise InputError(f"{describe(owner)} takes no subscript")
        return owner[index]


def _plain(meaning: Any) -> Any:
    if isinstance(meaning, Library) and meaning.path.startswith("math.") and meaning.name in ("pi", "e", "inf", "nan"):
        return getattr(math, meaning.name)
    return TYPES.get(meaning.name, meaning) if isinstance(meaning, Library) else meaning


def _folded(value: Any) -> Any:
    """A scalar with no type of its own is a Python number again, once it is known."""
    if isinstance(value, Tile) and not value.shape and isinstance(value.index, int) and not value.flow:
        return bool(value.index) if value.dtype == bool_ else value if value.dtype.bits else value.index
    return value


def _of_type(dtype: DType, name: str) -> Any:
    kind = dtype.name.rstrip("0123456789")
    facts = {"floating": dtype.kind is Kind.FLOAT, "int": dtype.kind <= Kind.INT, "bool": dtype == bool_}
    facts |= {"int_signed": dtype.kind is Kind.INT and not dtype.unsigned, "int_unsigned": dtype.unsigned}
    facts |= {"fp8": dtype.name.startswith("f8"), "int1": dtype == bool_, f"{_SHORT_TYPES.get(kind)}{dtype.bits}": True}
    if name.startswith("is_"):
        return partial(facts.get, name.removeprefix("is_"), False)
    if name not in ("primitive_bitwidth", "int_bitwidth"):
        raise InputError(f"a type has no {name} that autotile knows")
    return 1 if dtype == bool_ else dtype.bits


def _extremum(op: str) -> Callable[..., Any]:
    def extremum(evaluator: Evaluator, *values: Any) -> Any:
        if not any(isinstance(value, Tile) for value in values):
            return (min if op == "min" else max)(*values)
        return _folded(reduce(partial(evaluator.tracer.apply, op), values))

    return extremum


def _converted(kind: type, dtype: DType) -> Callable[..., Any]:
    def converted(evaluator: Evaluator, value: Any) -> Any:
        if not isinstance(value, Tile):
            return kind(value)
        return value if value.dtype.kind is dtype.kind else evaluator.tracer.cast(value, dtype)

    return converted


_OF_MATH = ("sqrt", "log", "log2", "log10", "exp", "ceil", "floor", "gcd", "sin", "cos", "tanh", "erf", "pow")
_BUILTINS: dict[str, Callable[..., Any]] = {
    "min": _extremum("min"),
    "max": _extremum("max"),
    "len": lambda _, value: len(value),
    "print": lambda *_, **__: None,
    "float": _converted(float, f32),
    "int": _converted(int, i32),
    "bool": _converted(bool, bool_),
    "abs": lambda evaluator, value: evaluator.tracer.apply("abs", value) if isinstance(value, Tile) else abs(value),
}
