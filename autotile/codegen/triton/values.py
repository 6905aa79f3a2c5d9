"""Blocks of values and the operations on them, as Triton expressions with the source's types."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from autotile.errors import InputError
from autotile.ir.dtypes import (
    LONG_NAMES,
    MINIFLOATS,
    DType,
    Kind,
    bf16,
    bool_,
    complex64,
    f16,
    f32,
    f64,
    i4,
    i8,
    i32,
    i64,
    is_half,
    rounded,
    u32,
)
from autotile.ir.expr import BITWISE, COMPARISONS, MATH, ROUNDINGS

_TYPES = {bool_: "int1", i4: "int8"}  # where Triton has a name of its own
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "bitand": "&", "bitor": "|"}
_INFIX |= COMPARISONS | {"eq": "==", "bitxor": "^", "shl": "<<", "shr": ">>"}
_CALLS = {"min": "tl.minimum", "max": "tl.maximum", "abs": "tl.abs", "select": "tl.where", "mod": "floor_mod"}
_CALLS |= {name: f"tl.{name}" for name in (*MATH, "floor", "ceil")} | {"round": "round_to_even", "pow": "power"}
_CALLS |= {name: name for name in ("tanh", "log1p", "expm1")}
_REDUCTIONS = {"add": "tl.sum({}, {})", "max": "tl.max({}, {})", "min": "tl.min({}, {})"}
_REDUCTIONS |= {"mul": "tl.reduce({}, {}, multiply)"}
KEEP_ZERO = ("cast", "mul", "neg", "abs", "sqrt")  # so the padding of their operands serves a sum
_MOST_FACTORS = 8  # a constant power up to this is written as a product


class Inexpressible(InputError):
    """Triton for Ascend has no way to write this that its compiler is known to build rightly."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Triton cannot express this kernel: {reason}")
        self.reason = reason


class Value(NamedTuple):
    text: str
    dtype: DType
    axes: tuple[int, ...] = ()  # the band's loops that its dimensions run along
    number: float | None = None  # if it is a literal
    beyond: Mapping[int, float] = {}  # by axis, what it holds past the end of a partial tile, where that is known
    floored: bool = False  # it is never minus infinity


def type_name(dtype: DType) -> str:
    """Return the name that torch and NumPy share. Two of i4 lie in one int8."""
    if dtype in (complex64, f64, *MINIFLOATS):  # its compiler for Ascend refuses fp8
        raise Inexpressible(f"it has no type {dtype}")
    return LONG_NAMES[i8 if dtype == i4 else dtype]


def triton_type(dtype: DType) -> str:
    return f"tl.{_TYPES.get(dtype) or type_name(dtype)}"


def literal(number: float, dtype: DType) -> Value:
    if dtype.kind <= Kind.INT:
        return Value(f"({bool(number) if dtype == bool_ else int(number)})", dtype, number=number)
    number = rounded(number, dtype) if is_half(dtype) and not math.isnan(number) else float(number)
    return Value(f"({number!r})" if math.isfinite(number) else f'float("{number}")', dtype, number=number)


def typed(value: Value) -> Value:
    """Return the value as a tensor of its type. Triton would take a literal for 32 bits."""
    if value.number is None:
        return value
    return Value(f"tl.full((), {value.text}, {triton_type(value.dtype)})", value.dtype)


def along(value: Value, axes: Sequence[int]) -> str:
    """Return the value with its dimensions in the order of these axes, and one of length 1 for each that it lacks."""
    text, order = value.text, [value.axes.index(k) for k in axes if k in value.axes]
    if order != sorted(order):
        text = f"tl.trans({text})" if len(order) == 2 else f"tl.permute({text}, {tuple(order)})"
    if value.axes and len(order) < len(axes):
        text += f"[{', '.join(':' if k in value.axes else 'None' for k in axes)}]"
    return text


def converted(value: Value, dtype: DType) -> Value:
    if value.dtype == dtype:
        return value
    if value.number is not None:
        return converted(typed(value), dtype) if dtype.kind < value.dtype.kind else literal(value.number, dtype)
    if dtype == i4:
        raise Inexpressible("it has no arithmetic in i4")
    if u32 in (value.dtype, dtype) and Kind.FLOAT in (value.dtype.kind, dtype.kind):  # the 910B has no such cast
        return converted(converted(value, i64), dtype)
    text = f"({value.text} != 0)" if dtype == bool_ else f"{value.text}.to({triton_type(dtype)})"
    if value.dtype == bool_ and not value.axes:
        text = f"tl.cast({value.text}, {triton_type(dtype)})"
    floats = dtype.kind is value.dtype.kind is Kind.FLOAT
    beyond = {k: number for k, number in value.beyond.items() if number == 0 or floats}
    same = value.dtype == i4 and dtype.name == "i8"
    return Value(value.text if same else text, dtype, value.axes, beyond=beyond)


class Operations:
    """`order` ranks the band's loops, for the dimensions of results. `named` names a value that is used twice."""

    def __init__(self, order: Sequence[int], named: Callable[[Value], Value]) -> None:
        self.order, self.named = order, named

    def axes_of(self, values: Sequence[Value]) -> tuple[int, ...]:
        shapes = {value.axes for value in values if value.axes}
        return shapes.pop() if len(shapes) == 1 else tuple(k for k in self.order if any(k in axes for axes in shapes))

    def apply(self, op: str, args: Sequence[Value], dtype: DType) -> Value:
        operand = args[-1].dtype
        if op == "cast":
            return converted(args[0], dtype)
        if (composed := self._composed(op, args, dtype)) is not None:
            return composed
        if wider := _computed_in(op, operand):
            widened = [converted(arg, wider) if arg.dtype == operand else arg for arg in args]
            return converted(self.apply(op, widened, dtype if op in COMPARISONS else wider), dtype)
        literals = all(arg.number is not None for arg in args[-2:])
        if literals or (op in _CALLS and operand not in (f32, i32)):
            args = list(map(typed, args))
        axes = self.axes_of(args)
        texts = [along(arg, axes) for arg in args]
        if op in ("and", "or", "not") and not axes:  # the interpreter may hold these as Python's own bool
            text = f"(not {texts[0]})" if op == "not" else f"({f' {op} '.join(texts)})"
        elif op in ("and", "or") and not args[0].axes:
            text = f"({texts[1]} {_INFIX[op]} {texts[0]})"
        elif op in _INFIX:
            text = f"({f' {_INFIX[op]} '.join(texts)})"
        elif op in ("neg", "not", "bitnot"):
            text = f"({'-' if op == 'neg' else '~'}{texts[0]})"
        elif op in _CALLS or op == "floordiv":
            # As in the source. It is also one instruction, where passing over a NaN takes several.
            texts += ["tl.PropagateNan.ALL"] if op in ("min", "max") and dtype.kind is Kind.FLOAT else []
            text = f"{_CALLS.get(op, 'floor_div')}({', '.join(texts)})"
        else:
            raise Inexpressible(f"it has no {op} for {operand}")
        beyond = {k: number for k in axes if (number := _beyond(op, args, k)) is not None}
        floored = op == "max" and any(arg.number is not None and arg.number > -math.inf for arg in args)
        return Value(text, dtype, axes, beyond=beyond, floored=floored)

    def _composed(self, op: str, args: Sequence[Value], dtype: DType) -> Value | None:
        """Return an operation that is written in terms of others, if this is one."""
        first, last, floats = args[0], args[-1], args[-1].dtype.kind is Kind.FLOAT
        if op in ROUNDINGS and not floats:
            return first
        if op in ("isnan", "isinf") and not floats:
            return literal(0, bool_)
        if op == "isnan":
            return self.apply("ne", [self.named(first)] * 2, dtype)
        if op == "isinf":
            return self.apply("eq", [self.apply("abs", args, first.dtype), literal(math.inf, first.dtype)], dtype)
        if op in ("min", "max") and dtype == bool_:
            return self.apply("and" if op == "min" else "or", args, dtype)
        if op == "floordiv" and floats:
            quotient = converted(self.apply("div", args, dtype), f32)
            return converted(quotient._replace(text=f"tl.floor({quotient.text})"), dtype)
        if op == "fmod":
            first = self.named(first)
            rest = self.named(self.apply("mod", [self.apply("abs", [x], dtype) for x in (first, last)], dtype))
            negative = self.apply("lt", [first, literal(0, dtype)], bool_)
            return self.apply("select", [negative, self.apply("neg", [rest], dtype), rest], dtype)
        if op == "pow" and last.number in range(1, _MOST_FACTORS + 1):
            product = first = self.named(first)
            for _ in range(int(last.number or 1) - 1):
                product = self.apply("mul", [product, first], dtype)
            return product
        if op == "pow" and not floats:
            raise Inexpressible("it has no power of integers, but for a small constant one")
        return None

    def reduced(self, reduction: str, value: Value, axes: Sequence[int]) -> Value:
        """Return the value reduced along these of its axes. Triton's reductions widen what is narrower than 32 bits."""
        narrow = value.dtype.bits < 32 and bool(axes)
        result = converted(value, f32 if value.dtype.kind is Kind.FLOAT else i32) if narrow else value
        for k in sorted(axes, key=value.axes.index):
            text = _REDUCTIONS[reduction].format(result.text, result.axes.index(k))
            result = Value(text, result.dtype, tuple(other for other in result.axes if other != k))
        return converted(result, value.dtype)


def _computed_in(op: str, operand: DType) -> DType | None:
    """Return the wider type that Triton takes for this operation, or needs."""
    if operand == bf16 and op != "select":
        return f32
    if operand == f16 and op in ("div", "mod", "pow", *ROUNDINGS, *MATH):
        return f32
    if operand == bool_ and op not in ("and", "or", "not", "select", *BITWISE):
        return i32
    return i64 if operand == u32 and op in ("mod", "floordiv", "lt", "le", "gt", "ge") else None


def _beyond(op: str, args: Sequence[Value], axis: int) -> float | None:
    """Return what a result holds past the end of a partial tile, if it follows from the operands and spares a mask."""
    held = [arg.beyond.get(axis, arg.number) for arg in args]
    if op == "mul" and None not in held:
        product = math.prod(number or 0 for number in held)
        return product if product in (0, -math.inf) else None
    if op in KEEP_ZERO and held == [0]:
        return 0
    if op == "sub" and held[0] == -math.inf and args[1].floored:
        return -math.inf
    return 0 if op == "exp" and held[0] == -math.inf else None
