"""Expressions in C. Integers are computed in 64 bits and wrapped to their type; 16-bit floats in float, and rounded."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from autotile.codegen.c.runtime import is_narrow
from autotile.codegen.text import remainders, signed_sum
from autotile.errors import InputError
from autotile.ir.affine import Affine, Atom, Floor
from autotile.ir.dtypes import DType, Kind, bool_, f32, f64, i64, is_half, limits, rounded, u32, u64, wrapped
from autotile.ir.expr import COMPARISONS, MATH, ROUNDINGS, Const, Expr, Load, Op

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&&", "or": "||", "bitand": "&", "bitor": "|"}
_INFIX |= COMPARISONS | {"eq": "==", "bitxor": "^"}
_ON_INTEGERS = {"min": "smaller", "max": "larger", "floordiv": "floor_div", "mod": "floor_mod", "fmod": "trunc_mod"}
_ON_INTEGERS |= {"pow": "pow_i64", "abs": "abs_i64", "shl": "shift_left", "shr": "shift_right"}
_ON_U64 = {name: f"{name}_u64" for name in ("shr", "min", "max", "floordiv", "mod")} | {"fmod": "mod_u64", "abs": ""}
_ON_FLOATS = {"min": "minimum", "max": "maximum", "floordiv": "float_div", "mod": "float_mod", "pow": "pow"}
_LIBM = {name: name for name in (*MATH, "fmod", "floor", "ceil") if name != "rsqrt"} | {"abs": "fabs", "round": "rint"}
_ON_COMPLEX = {"real": "crealf", "imag": "cimagf", "abs": "cabsf", "pow": "cpowf"}
_ON_COMPLEX |= {name: f"c{name}f" for name in ("exp", "log", "sqrt", "tanh", "sin", "cos")}

IN_COMPLEX_H = set(_ON_COMPLEX.values())
CALLED = {*_LIBM.values(), *(f"{name}f" for name in _LIBM.values()), *IN_COMPLEX_H}
CALLED |= {"ldexpf", "frexpf", "signbit", "pow", "isnan", "isinf", "memcpy", "memmove"}


def grouped(text: str) -> str:
    """Return the text in parentheses, unless it is one name, number or call."""
    depth = 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character in " -!~" and not depth:
            return f"({text})"
    return text


def literal(value: float, dtype: DType) -> str:
    if dtype.kind <= Kind.INT:
        bits = wrapped(int(value), i64)  # a u64 is held in an int64_t too
        return "INT64_MIN" if bits == -(2**63) else str(bits)
    value = rounded(value, dtype) if is_half(dtype) and not math.isnan(value) else float(value)
    single = dtype != f64
    if math.isnan(value):
        return "NAN"
    if math.isinf(value) or (single and abs(value) >= 2.0**128 - 2.0**103):
        return "INFINITY" if value > 0 else "-INFINITY"
    if single and abs(value) <= 2.0**-150:
        value *= 0
    return f"{value!r}f" if single else repr(value)


class Values:
    """`sizes` has, for some variables, the name of a tile size that they count in or are offset by."""

    def __init__(self, names: Callable[[int], str], read: Callable[[Load], str]) -> None:
        self.names, self.read = names, read
        self.natural: set[int] = set()  # variables that are never negative
        self.sizes: dict[int, tuple[int, str]] = {}

    def text(self, value: Expr, stored: bool = False) -> str:
        """If the value is `stored` in its own type, that rounds or wraps it."""
        if isinstance(value, Affine):
            return self.affine(value)
        if isinstance(value, Const):
            return literal(value.value, value.dtype.settled())
        if isinstance(value, Load):
            return self.read(value)
        if value.op in COMPARISONS and (known := _decided(value)) is not None:
            return str(int(known))
        return operation(value, [self.text(arg) for arg in value.args], stored)

    def is_natural(self, form: Affine) -> bool:
        found, rest = remainders(form)
        terms = all(times > 0 and self._natural_atom(atom) for atom, times in rest.terms)
        return terms and rest.const >= 0 and all(times > 0 for _, times in found)

    def _natural_atom(self, atom: Atom) -> bool:
        if isinstance(atom, int):
            return atom in self.natural
        if isinstance(atom, Floor):
            return self.is_natural(atom.dividend)
        return (any if atom.op == "max" else all)(map(self.is_natural, atom.args))

    def affine(self, form: Affine) -> str:
        found, rest = remainders(form)
        terms = [self._term(atom, times) for atom, times in rest.terms]
        terms += [(times, self._divided(atom, "%", times)) for atom, times in found]
        size, name = (0, "") if found or rest.plain is None else self.sizes.get(rest.plain, (0, ""))
        if size > 1 and rest.const == size:
            return signed_sum([*terms, (1, name)], 0)
        return signed_sum(terms, rest.const)

    def _term(self, atom: Atom, times: int) -> tuple[int, str]:
        if isinstance(atom, int):
            size, name = self.sizes.get(atom, (0, ""))
            return (1, f"{name} * {self.names(atom)}") if times == size > 1 else (times, self.names(atom))
        if isinstance(atom, Floor):
            return times, self._divided(atom, "/", times)
        return times, reduce(lambda a, b: f"{_ON_INTEGERS[atom.op]}({a}, {b})", map(self.affine, atom.args))

    def _divided(self, atom: Floor, operator: str, times: int) -> str:
        dividend = self.affine(atom.dividend)
        if not self.is_natural(atom.dividend):
            return f"{'floor_div' if operator == '/' else 'floor_mod'}({dividend}, {atom.divisor})"
        text = f"{grouped(dividend)} {operator} {atom.divisor}"
        return text if abs(times) == 1 else f"({text})"


def _decided(test: Op) -> bool | None:
    """Return the result of comparing an index with itself, of which compilers warn."""
    left, right = test.args
    return test.op in ("le", "ge", "eq") if isinstance(left, Affine) and left == right else None


def operation(node: Op, args: list[str], stored: bool = False) -> str:
    """Return an operator applied to operands that are already in C."""
    op, dtype, operand = node.op, node.dtype, node.args[-1].dtype
    operands = list(map(grouped, args))
    if op == "cast":
        return converted(args[0], operand, dtype, stored)
    if op == "select":
        return f"{operands[0]} ? {operands[1]} : {operands[2]}"
    if op == "not" or (op == "bitnot" and dtype == bool_):
        return f"!{operands[0]}"
    if op in COMPARISONS and all(isinstance(arg, Affine) for arg in node.args):
        operands = args
    if op in COMPARISONS and operand == bool_:
        operands = [f"wrap_bool({arg})" for arg in args]
    if op in COMPARISONS and operand == u64:  # with its top bit flipped, the order of a u64 is that of an i64
        operands = [f"({each} ^ INT64_MIN)" for each in operands]
    if op in (*COMPARISONS, "and", "or"):
        return f" {_INFIX[op]} ".join(operands)
    if op in ("isnan", "isinf"):
        return f"{op}({args[0] if operand.kind is Kind.FLOAT else f'(double){operands[0]}'}) != 0"
    if op == "complex":
        return f"to_complex({', '.join(args)})"
    if operand.kind <= Kind.INT and dtype.kind <= Kind.INT:
        exact = _on_integers(node, args, operands)
        within = (
            op in ("min", "max", "mod", "fmod", "shr", "bitand", "bitor", "bitxor", *ROUNDINGS)
            or dtype.bits == 64
            or not dtype.bits
        )
        return exact if within or (stored and dtype != bool_) else f"wrap_{dtype}({exact})"
    exact = _on_floats(op, operand, args, operands)
    return f"round_{dtype}({exact})" if is_half(dtype) and not stored else exact


def _on_integers(node: Op, args: list[str], operands: list[str]) -> str:
    op = node.op
    wide = node.dtype.bits == 64 or (op == "mul" and node.dtype == u32) or all(isinstance(a, Const) for a in node.args)
    if op == "neg":
        return f"sub_i64(0, {args[0]})" if wide else f"-{operands[0]}"
    if op in ("add", "sub", "mul") and wide:
        return f"{op}_i64({', '.join(args)})"
    if op in _ON_U64 and node.dtype == u64:
        return f"{_ON_U64[op]}({', '.join(args)})"
    if op in _ON_INTEGERS:
        return f"{_ON_INTEGERS[op]}({', '.join(args)})"
    return args[0] if op in ROUNDINGS else f"~{operands[0]}" if op == "bitnot" else f" {_INFIX[op]} ".join(operands)


def _on_floats(op: str, dtype: DType, args: list[str], operands: list[str]) -> str:
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(operands)
    if op == "neg":
        return f"-{operands[0]}"
    if op == "rsqrt":
        return f"1 / {_on_floats('sqrt', dtype, args, operands)}"
    if dtype.kind is Kind.COMPLEX:
        if op not in _ON_COMPLEX:
            raise InputError(f"C has no {op} for complex numbers")
        return f"{_ON_COMPLEX[op]}({', '.join(args)})"
    if op in ("real", "imag"):
        return args[0] if op == "real" else "0"
    if op in _LIBM:
        return f"{_LIBM[op]}{'' if dtype == f64 else 'f'}({', '.join(args)})"
    return f"{'' if dtype == f64 else '(float)'}{_ON_FLOATS[op]}({', '.join(args)})"


def converted(text: str, source: DType, dtype: DType, stored: bool = False) -> str:
    if source == dtype:
        return text
    if dtype == bool_:
        return f"wrap_bool({text})" if source.kind <= Kind.INT else f"{grouped(text)} != 0"
    if source.kind is Kind.COMPLEX:
        return converted(f"crealf({text})", f32, dtype, stored)
    if dtype.kind is Kind.INT:
        whole = f"to_{'u64' if dtype == u64 else 'integer'}({text})" if source.kind is Kind.FLOAT else text
        if source == bool_:
            return f"wrap_bool({text})"
        holds = source.kind is Kind.INT and source.bits and _within(limits(source), limits(dtype))
        return whole if holds or stored or dtype.bits == 64 else f"wrap_{dtype}({whole})"
    text = f"(uint64_t){grouped(text)}" if source == u64 else text
    if dtype == f64:
        return f"(double){grouped(text)}"
    single = text if is_narrow(source) or source == f32 else f"(float){grouped(text)}"
    if dtype.kind is Kind.COMPLEX:
        return f"to_complex({single}, 0)"
    return f"round_{dtype}({single})" if is_narrow(dtype) and not stored else single


def _within(inner: tuple[int, int], outer: tuple[int, int]) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]
