"""Evaluates a kernel's expressions in plain Python, by the rules of docs/reference/kernels.md.

It uses nothing of autotile's.

A value is a type and one number for each i. None stands where the rules promise nothing: a division by zero, a float
that its integer type cannot hold, or signed data that overflows.
"""

import ast
import math
import operator
import struct
from typing import NamedTuple

INTEGERS = {"bool": (0, 1), "i4": (-8, 7), "i8": (-128, 127), "u8": (0, 255), "i16": (-32768, 32767)}
INTEGERS |= {"i32": (-(2**31), 2**31 - 1), "u32": (0, 2**32 - 1), "i64": (-(2**63), 2**63 - 1)}
FLOATS = ("f16", "bf16", "f32", "f64", "complex64")
BINARY = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
BINARY |= {ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow}
TESTS = {ast.Lt: operator.lt, ast.GtE: operator.ge, ast.Eq: operator.eq, ast.NotEq: operator.ne}


class Value(NamedTuple):
    type: str  # also "int" for exact integers of loops and literals, and "float" for a literal
    numbers: list
    natural: bool = False  # provably not negative
    literal: bool = False
    element: bool = False  # of a tensor, so that it may be any value of its type


def convert(number, name):
    if number is None or name in ("int", "float"):
        return number
    if name == "bool":
        return int(bool(number))
    if name in INTEGERS:
        low, high = INTEGERS[name]
        if isinstance(number, float):
            return int(number) if low <= number <= high else None
        return (number - low) % (high - low + 1) + low
    if name == "complex64":
        return complex(convert(number.real, "f32"), convert(number.imag, "f32"))
    if name == "bf16":
        (bits,) = struct.unpack("<I", struct.pack("<f", convert(number, "f32")))
        return struct.unpack("<f", struct.pack("<I", (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16))[0]
    code = {"f16": "<e", "f32": "<f", "f64": "<d"}[name]
    try:
        return struct.unpack(code, struct.pack(code, float(number)))[0]
    except OverflowError:
        return math.copysign(math.inf, number)


def _float_type(operands):
    found = {value.type for value in operands if value.type in FLOATS}
    name = "f32" if found in (set(), {"f16", "bf16"}) else max(found, key=FLOATS.index)
    for value in (value for value in operands if value.type in ("int", "float") and name in ("f16", "bf16")):
        if any(number and not 0 < abs(convert(number, name)) < math.inf for number in value.numbers):
            return "f32"
    wide = [value for value in operands if value.type in ("i32", "u32", "i64") and name == "f16"]
    if any(value.element or any(abs(number or 0) >= 65520 for number in value.numbers) for value in wide):
        return "f32"
    return None if wide else name  # it depends on what bounds can be proved of a computed integer


def _integer_type(operands, indexing):
    types = {value.type for value in operands}
    literals = [value.numbers[0] for value in operands if value.literal and value.type == "int"]
    typed = {value.type for value in operands if not (value.literal and value.type == "int")}
    if typed == {"u32"} and not indexing and all(0 <= number < 2**32 for number in literals):
        return "u32"
    if types == {"int"}:
        return "int"
    return "i64" if types & {"u32", "i64"} or any(abs(number) >= 2**31 for number in literals) else "i32"


def common(operands, indexing, real=False):
    if real or any(value.type in (*FLOATS, "float") for value in operands):
        return _float_type(operands)
    return _integer_type(operands, indexing)


def compute(function, operands, name, result=None):
    def one(*numbers):
        if None in numbers or not name:
            return None
        try:
            exact = function(*(convert(number, name) if name in FLOATS else number for number in numbers))
        except (ZeroDivisionError, ValueError, OverflowError):
            return None
        if exact != exact or (not result and name in ("i32", "i64") and convert(exact, name) != exact):
            return None
        return convert(exact, result or name)

    return Value(result or name or "f32", list(map(one, *(value.numbers for value in operands))))


class Evaluator:
    def __init__(self, tensors, count):
        """`tensors` are Values by name."""
        self.tensors, self.count = tensors, count

    def __call__(self, text, indexing=False):
        return self.value(ast.parse(text, mode="eval").body, indexing)

    def value(self, node, indexing):
        match node:
            case ast.Constant(number):
                return Value(type(number).__name__, [number] * self.count, number >= 0, True)
            case ast.UnaryOp(ast.USub(), ast.Constant(number)):
                return self.value(ast.Constant(-number), indexing)
            case ast.Name("i"):
                return Value("int", list(range(self.count)), True)
            case ast.Subscript(ast.Name(name), index):
                tensor, places = self.tensors[name], self.value(index, True).numbers
                numbers = [None if place is None else tensor.numbers[place] for place in places]
                return Value(tensor.type, numbers, tensor.type in ("bool", "u8", "u32"), element=True)
            case ast.Compare(left, [test], [right]):
                sides = [self.value(left, True), self.value(right, True)]
                return compute(TESTS[type(test)], sides, common(sides, True), "bool")._replace(natural=True)
            case ast.IfExp(test, body, orelse):
                return self.select(
                    self.value(test, True), self.value(body, indexing), self.value(orelse, indexing), indexing
                )
            case ast.BoolOp(op, [left, right]):
                a, b = self.value(left, indexing), self.value(right, indexing)
                return self.select(a, *((b, a) if isinstance(op, ast.And) else (a, b)), indexing)
            case ast.Call(ast.Name(name), [arg]) if name in (*INTEGERS, *FLOATS):
                return Value(name, [convert(number, name) for number in self.value(arg, indexing).numbers])
            case ast.BinOp(left, op, right):
                a, b = self.value(left, indexing), self.value(right, indexing)
                real = isinstance(op, ast.Div) or (isinstance(op, ast.Pow) and not b.natural)
                found = compute(BINARY[type(op)], [a, b], common([a, b], indexing, real))
                return found._replace(natural=isinstance(op, ast.Mod) and b.natural)
            case ast.UnaryOp(ast.USub(), arg):
                function, args = operator.neg, [arg]
            case ast.Call(ast.Name(name), args):
                function = {"min": min, "max": max, "abs": abs, "sqrt": math.sqrt}[name]
        operands = [self.value(arg, indexing) for arg in args]
        return compute(function, operands, common(operands, indexing, function is math.sqrt))

    def select(self, test, a, b, indexing):
        name = common([a, b], indexing)
        rows = zip(test.numbers, a.numbers, b.numbers, strict=True)
        chosen = (None if holds is None or not name else x if holds else y for holds, x, y in rows)
        return Value(name or "f32", [convert(number, name) if name in FLOATS else number for number in chosen])
