"""The values that statements compute, with their typing and constant folding."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any, overload

from msgspec import Struct

from autotile.errors import InputError
from autotile.ir.affine import Affine, constant, extremum
from autotile.ir.dtypes import (
    INTEGER,
    MINIFLOATS,
    REAL,
    DType,
    Kind,
    bool_,
    complex64,
    computed,
    f32,
    limits,
    promote,
    wrapped,
)
from autotile.ir.size import FUNCTIONS, Size, call, pick, scalar

MAX_DEPTH = 200
MAX_CONSTANT_BITS = 128
MAX_TERMS = 10_000  # each % of a % doubles them


class Const(Struct, frozen=True, cache_hash=True):
    value: float
    dtype: DType


class Load(Struct, frozen=True, cache_hash=True, dict=True):
    """An element of a tensor. A subscript that is not Affine is read from data."""

    tensor: str
    subscripts: tuple[Expr, ...]
    dtype: DType

    @cached_property
    def is_affine(self) -> bool:
        return all(isinstance(index, Affine) for index in self.subscripts)

    @cached_property
    def iterators(self) -> frozenset[int]:
        return frozenset().union(*map(iterators, self.subscripts))


class Op(Struct, frozen=True, cache_hash=True, gc=False):
    op: str
    args: tuple[Expr, ...]
    dtype: DType


Expr = Affine | Const | Load | Op

COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=", "ne": "!="}
NEGATIONS = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}  # unless an operand is NaN
LOGIC = ("and", "or", "not")
MATH = ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos", "exp2", "log2", "expm1", "log1p")
EXPONENTIALS = {"exp": 1.0, "exp2": math.log(2)}  # each with the logarithm of its base
ROUNDINGS = ("round", "floor", "ceil")  # they keep their operand's type
BITWISE = {"bitand": "and", "bitor": "or", "bitxor": "ne", "bitnot": "not"}  # each with its meaning for conditions
SHIFTS = ("shl", "shr")  # the count is at least 0, and less than the width of the type
_RESULTS = dict.fromkeys([*COMPARISONS, "isnan", "isinf"], bool_)
_RESULTS |= {"complex": complex64, "real": f32, "imag": f32}


def signature(op: str, dtypes: Sequence[DType]) -> tuple[DType, DType]:
    """The type to which an operator's operands are converted, and the type of its result."""
    if op in LOGIC:
        return bool_, bool_
    common = reduce(promote, map(computed, dtypes[1:] if op == "select" else dtypes))
    if (op == "div" or op in MATH) and common.kind < Kind.FLOAT:
        common = promote(common, REAL)
    return common, _RESULTS.get(op, common)


def identity(reduction: str, dtype: DType) -> float:
    """The value that leaves a reduction's result as it is."""
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    if dtype.kind >= Kind.FLOAT:
        return -math.inf if reduction == "max" else math.inf
    least, most = limits(dtype)
    return least if reduction == "max" else most


def literal(value: float) -> Expr:
    if isinstance(value, Size):
        integral = isinstance(value.corners[0], int)
        return constant(scalar(value)) if value.is_affine else Const(value, INTEGER if integral else REAL)
    if isinstance(value, bool):
        return Const(value, bool_)
    if isinstance(value, int):
        if value.bit_length() > MAX_CONSTANT_BITS:
            raise InputError(f"a constant is over the limit of {MAX_CONSTANT_BITS} bits")
        return constant(value)
    return Const(value, REAL)


def number(value: Expr) -> float | None:
    """Return the value of an untyped literal, or None for any other expression."""
    if isinstance(value, Affine) and not value.terms:
        return value.const
    return value.value if isinstance(value, Const) and not value.dtype.bits else None


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype == dtype:
        return value
    known = number(value)
    if dtype in MINIFLOATS:
        return Op("cast", (cast(value, f32),), dtype)  # as in ml_dtypes and on the chips
    if known is None:
        return Op("cast", (value,), dtype)
    if isinstance(known, Size):
        exact = dtype.kind > Kind.INT or (dtype.kind is Kind.INT and value.dtype == INTEGER)
        return Const(known, dtype) if exact else Op("cast", (value,), dtype)
    if dtype.kind is Kind.INT and not math.isfinite(known):
        raise InputError(f"{known} has no value in {dtype}")
    if dtype.kind is Kind.INT:
        return Const(wrapped(int(known), dtype), dtype)
    return Const(bool(known) if dtype.kind is Kind.BOOL else float(known), dtype)


def apply(op: str, *args: Expr) -> Expr:
    """Return `op` applied in the common type of its operands, folded where `untyped` can do so."""
    if (plain := untyped(op, args)) is not None:
        return plain
    common, result = signature(op, [arg.dtype for arg in args])
    operands = [cast(arg, common.settled()) for arg in (args[1:] if op == "select" else args)]
    if op == "select":
        operands.insert(0, cast(args[0], bool_))
    return Op(op, tuple(operands), result.settled())


def combined(op: str, values: Iterable[Expr]) -> Expr:
    """Return the values joined by a binary operator, from the left."""
    return reduce(partial(apply, op), values)


def untyped(op: str, args: tuple[Expr, ...]) -> Expr | None:
    """Return the exact result for literals, affine arithmetic or an affine comparison. Otherwise return None."""
    known = [n for n in map(number, args) if n is not None]
    if len(known) == len(args) and op in FUNCTIONS:
        return _fold(op, known)
    indices = [arg for arg in args if isinstance(arg, Affine)]
    if len(indices) == len(args):
        if op in COMPARISONS:
            return Op(op, args, bool_)
        if (affine := _affine(op, indices)) is not None:
            terms, bits = affine.weight
            if terms > MAX_TERMS:
                raise InputError(f"an index expands to over the limit of {MAX_TERMS:,} terms")
            if bits > 2 * MAX_CONSTANT_BITS:  # room for a product of two constants
                raise InputError(f"a constant is over the limit of {MAX_CONSTANT_BITS} bits")
            return affine
    return None


def _fold(op: str, values: list[Any]) -> Expr:
    if Size in map(type, values):
        return literal(_with_sizes(op, values))
    if op == "pow" and abs(values[0]) > 1 and values[1] > 1024:
        raise InputError(f"a constant is over the limit of {MAX_CONSTANT_BITS} bits")
    try:
        result = FUNCTIONS[op](*values)
    except ZeroDivisionError:
        raise InputError("division by zero") from None
    except (ValueError, OverflowError):
        result = None
    if not isinstance(result, int | float):
        raise InputError(f"{op}({', '.join(map(str, values))}) is not a real number in range")
    return literal(result)


def _with_sizes(op: str, values: list[Any]) -> Any:
    if op in ("div", "floordiv", "mod") and not values[1]:
        raise InputError("division by zero")
    if all(literal(value).dtype == INTEGER for value in values):
        if op in ("min", "max"):
            return pick(op, values)
        if op in ("add", "sub", "mul", "neg") or (op in ("floordiv", "mod") and isinstance(values[1], int)):
            return FUNCTIONS[op](*values)
    return call(op, *values)


def _affine(op: str, args: list[Affine]) -> Affine | None:
    a, b = args[0], args[-1]
    if op not in ("add", "sub", "min", "max") and any(isinstance(x.const, Size) and not x.terms for x in args):
        return None
    match op:
        case "add":
            return a + b
        case "sub":
            return a - b
        case "neg":
            return a * -1
        case "mul" if not a.terms or not b.terms:
            return a * b.const if a.terms else b * a.const
        case "floordiv" | "mod" if not b.terms:
            if not b.const:
                raise InputError("division by zero")
            return a // b.const if op == "floordiv" else a % b.const
        case "bitnot":
            return a * -1 - 1
        case "bitand" | "bitor" | "bitxor" if not a.terms or not b.terms:
            both = _masked(a, b.const) if a.terms else _masked(b, a.const)
            return both if op == "bitand" else a + b - both * (1 if op == "bitor" else 2)
        case "abs":
            return extremum("max", [a, a * -1])
        case "min" | "max":
            return extremum("min" if op == "min" else "max", args)
    return None


def _masked(index: Affine, mask: int) -> Affine:
    """Return `index & mask`. Each run of ones in the mask is a difference of two remainders."""
    if mask < 0:
        return index - _masked(index, ~mask)
    edges = [1 << bit for bit in range(mask.bit_length() + 1) if (mask ^ mask << 1) >> bit & 1]
    return sum((index % high - index % low for low, high in zip(edges[::2], edges[1::2], strict=True)), constant(0))


def constraint(condition: Expr, names: Sequence[str] | None = None) -> str | None:
    """A condition in isl's syntax, or None if it is not affine."""
    match condition:
        case Op(op, (Affine() as a, Affine() as b), _) if op in COMPARISONS:
            return f"{a.text(names)} {COMPARISONS[op]} {b.text(names)}"
        case Op("cast", (Affine() as a,), dtype) if dtype == bool_:
            return f"{a.text(names)} != 0"
        case Const(value, dtype) if dtype == bool_:
            return "0 = 0" if value else "0 = 1"
        case Op(op, args, _) if op in LOGIC:
            parts = [f"({text})" for text in (constraint(arg, names) for arg in args) if text is not None]
            if len(parts) == len(args):
                return f"not {parts[0]}" if op == "not" else f" {op} ".join(parts)
    return None


def walk(value: Expr) -> Iterator[Expr]:
    """Yield each distinct subexpression, operands first."""
    found: dict[Expr, None] = {}
    _visit(value, found)
    return iter(found)


def _visit(node: Expr, found: dict[Expr, None]) -> None:
    for child in node.args if isinstance(node, Op) else node.subscripts if isinstance(node, Load) else ():
        if child not in found:
            _visit(child, found)
    found[node] = None


def loads(value: Expr) -> list[Load]:
    return [] if isinstance(value, Affine) else [node for node in walk(value) if isinstance(node, Load)]


def iterators(value: Expr) -> frozenset[int]:
    if isinstance(value, Affine | Load):
        return value.iterators
    return frozenset().union(*[node.iterators for node in walk(value) if isinstance(node, Affine)])


def rewrite(value: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """The value with `rule` applied to each part, operands first."""
    done: dict[Expr, Expr] = {}
    for node in walk(value):
        if isinstance(node, Op):
            done[node] = rule(Op(node.op, tuple(done[arg] for arg in node.args), node.dtype))
        elif isinstance(node, Load):
            done[node] = rule(Load(node.tensor, tuple(done[s] for s in node.subscripts), node.dtype))
        else:
            done[node] = rule(node)
    return done[value]


def replaced(value: Expr, parts: Mapping[Any, Expr]) -> Expr:
    """The value with each of these parts replaced."""
    return rewrite(value, lambda node: parts.get(node, node))


@overload
def substitute(value: Load, indices: Sequence[Affine]) -> Load: ...
@overload
def substitute(value: Expr, indices: Sequence[Affine]) -> Expr: ...
def substitute(value: Expr, indices: Sequence[Affine]) -> Expr:
    if isinstance(value, Affine):
        return value.substitute(indices)
    return rewrite(value, lambda node: node.substitute(indices) if isinstance(node, Affine) else node)


def show(value: Expr, names: Sequence[str]) -> str:
    """A subscript or an element as a person would write it."""
    match value:
        case Affine():
            return value.text(names)
        case Const():
            return str(value.value)
        case Load(tensor, subscripts, _):
            return f"{tensor}[{', '.join(show(s, names) for s in subscripts)}]" if subscripts else tensor
    return f"{value.op}({', '.join(show(arg, names) for arg in value.args)})"


def conjuncts(test: Expr) -> list[Expr]:
    if isinstance(test, Op) and test.op == "and":
        return [part for arg in test.args for part in conjuncts(arg)]
    return [test]
