"""The operations of the arith and math dialects. An integer has no sign of its own: each operation gives it one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autotile.errors import InputError, unknown
from autotile.frontends.machine_arithmetic import ignoring_nan, truncated
from autotile.ir.affine import Affine, constant
from autotile.ir.conversions import converted
from autotile.ir.dtypes import DTYPES, INTEGER, DType, Kind, bf16, bool_, i32, i64, limits, wrapped
from autotile.ir.expr import COMPARISONS, MATH, NEGATIONS, Const, Expr, Op, cast, literal, untyped

_UNARY = {f"math.{name}": name for name in (*MATH, "floor", "ceil", "isnan", "isinf")}
_UNARY |= {"math.absf": "abs", "math.absi": "abs", "math.roundeven": "round", "arith.negf": "neg"}
_BINARY = {f"arith.{name}{kind}": name for name in ("add", "sub", "mul") for kind in "fi"}
_BINARY |= {"arith.divf": "div", "arith.remf": "fmod", "math.powf": "pow", "math.fpowi": "pow"}
_BINARY |= {f"arith.{name}{suffix}": name for name in ("max", "min") for suffix in ("imumf", "f", "numf", "si", "ui")}
_BINARY |= {"arith.andi": "bitand", "arith.ori": "bitor", "arith.xori": "bitxor", "arith.shli": "shl"}
_BINARY |= {"arith.shrsi": "shr", "arith.shrui": "shr", "arith.remsi": "fmod", "arith.remui": "mod"}
_BINARY |= {"arith.floordivsi": "floordiv", "arith.divui": "floordiv", "arith.divsi": "div", "arith.ceildivsi": "ceil"}
_CASTS = {f"arith.{name}" for name in ("extf", "truncf", "extsi", "extui", "trunci", "index_cast", "index_castui")}
_CASTS |= {"arith.sitofp", "arith.uitofp", "arith.fptosi", "arith.fptoui"}
_COUNTS = dict.fromkeys([*_UNARY, *_CASTS], 1) | dict.fromkeys([*_BINARY, "arith.cmpf", "arith.cmpi"], 2)
_COUNTS |= {"arith.select": 3, "math.fma": 3}
_ON_BITS = {"bitand": "and", "bitor": "or", "bitxor": "ne", "add": "ne", "sub": "ne", "mul": "and"}  # of i1


def is_scalar_op(name: str) -> bool:
    return name in _COUNTS


def number(given: Any, dtype: DType) -> Expr:
    """Return an attribute as a constant. In hexadecimal it has the bits of a float."""
    if isinstance(given, str) and "0x" in given[:3] and dtype.kind is Kind.FLOAT and dtype.bits >= bf16.bits:
        bits, width = (int(given, 16) << 16, 4) if dtype == bf16 else (int(given, 16), dtype.bits // 8)
        given = float(np.array(bits % (1 << 8 * width), f"u{width}").view(f"f{width}"))
    elif isinstance(given, str):
        given = (
            int(given, 16)
            if "0x" in given[:3] and given.lstrip("-")[2:].isalnum()
            else {"true": 1, "false": 0}.get(given)
        )
    if not isinstance(given, int | float) or (isinstance(given, float) and dtype.kind is not Kind.FLOAT):
        raise InputError(f"a constant is one number of its type, and this is no {dtype}")
    if dtype.kind is Kind.FLOAT and dtype.name in ("f16", "f32"):  # so that it is the same however it is printed
        with np.errstate(over="ignore"):
            given = float(np.array(given, f"f{dtype.bits // 8}"))
    return cast(literal(given), dtype) if dtype != INTEGER else constant(wrapped(given, i64))


def typed(value: Expr) -> Expr:
    """An index that is not affine is an i64."""
    return cast(value, i64) if value.dtype == INTEGER else value


def as_type(value: Expr, dtype: DType, unsigned: bool = False) -> Expr:
    """Return a value as arith's casts convert it."""
    if value.dtype == bool_ and not unsigned and dtype != bool_:  # with a sign, its one bit is -1
        return Op("neg", (bit := cast(value, dtype if dtype.bits else i64),), bit.dtype)
    if dtype == bool_ and value.dtype != bool_:
        return cast(Op("bitand", (typed(value), cast(constant(1), typed(value).dtype)), typed(value).dtype), bool_)
    value = _unsigned(value) if unsigned else value
    match value:
        case Op("cast", (Affine() as index,), wide) if dtype == INTEGER and wide.kind is Kind.INT and wide.bits >= 32:
            return index
        case Const(known, wide) if dtype == INTEGER and wide.kind is Kind.INT:
            return constant(known)  # type: ignore[arg-type]
    return value if value.dtype == dtype else converted(value, dtype if dtype.bits else i64)


def _unsigned(value: Expr) -> Expr:
    value = typed(value)
    twin = DTYPES.get(f"u{value.dtype.bits}") if value.dtype.kind is Kind.INT else None
    if value.dtype.bits == 4 and value.dtype.kind is Kind.INT:
        return Op("bitand", (cast(value, DTYPES["i8"]), Const(15, DTYPES["i8"])), DTYPES["i8"])
    if twin and isinstance(value, Const):
        return Const(value.value % (limits(twin)[1] + 1), twin)
    return cast(value, twin) if twin else value


def scalar_op(name: str, args: Sequence[Expr], result: DType, predicate: str, natural: Callable[[Expr], bool]) -> Expr:
    """`result` is the last type that the operation names. `natural` tells an index that is never negative."""
    if len(args) != _COUNTS[name]:
        raise InputError(f"{name} takes {_COUNTS[name]} operands, not {len(args)}")
    unsigned = name.endswith(("ui", "uitofp")) or (name == "arith.cmpi" and predicate.startswith("u"))
    unsigned &= not all(map(natural, args))
    if name in _CASTS:
        through = DTYPES.get(f"u{result.bits}", result) if name == "arith.fptoui" else result
        return as_type(as_type(args[0], through, unsigned), result)
    first, *rest = operands = args[name == "arith.select" :]
    if any(typed(each).dtype != typed(first).dtype for each in rest) and name != "math.fpowi":
        raise InputError(f"the operands of {name} differ in type")
    if name == "arith.select":
        return Op("select", (cast(args[0], bool_), *map(typed, operands)), typed(first).dtype)
    if name == "math.fma":
        return Op("add", (Op("mul", (first, rest[0]), first.dtype), rest[1]), first.dtype)
    if predicate:
        a, b = map(_unsigned, operands) if unsigned else operands
        return _compared(predicate, a, b, name == "arith.cmpf")
    op = _UNARY.get(name) or _BINARY[name]
    if name.endswith("numf"):
        return ignoring_nan(op, first, rest[0])
    if first.dtype == bool_ and op in _ON_BITS:
        return Op(_ON_BITS[op], tuple(operands), bool_)
    if (first.dtype.kind is Kind.FLOAT) != (name[-1] != "i" or name == "math.fpowi"):
        raise InputError(f"{name} does not take {first.dtype}")
    counts = op in ("add", "sub", "mul") and first.dtype in (i32, i64)  # as C's `n - 1` does, in a bound
    if counts and isinstance(index := untyped(op, tuple(as_type(each, INTEGER) for each in operands)), Affine):
        return cast(index, first.dtype)
    found = _applied(op, [_unsigned(each) if unsigned else cast(each, first.dtype) for each in operands])
    return found if found.dtype in (bool_, first.dtype) else converted(found, typed(first).dtype)


def _applied(op: str, operands: Sequence[Expr]) -> Expr:
    if op == "ceil" and len(operands) == 2:
        return _applied("neg", [_applied("floordiv", [_applied("neg", operands[:1]), operands[1]])])
    if op in ("div", "fmod") and operands[0].dtype.kind is Kind.INT:
        return truncated(op, operands[0], operands[1], typed(operands[0]).dtype)
    if all(isinstance(each, Affine) for each in operands) and isinstance(found := untyped(op, tuple(operands)), Affine):
        return found
    return Op(op, tuple(map(typed, operands)), bool_ if op.startswith("is") else typed(operands[0]).dtype)


def _compared(predicate: str, a: Expr, b: Expr, floats: bool) -> Expr:
    def test(op: str, x: Expr = a, y: Expr = b) -> Expr:
        return Op(op, (x, y) if isinstance(x, Affine) and isinstance(y, Affine) else (typed(x), typed(y)), bool_)

    op = predicate[-2:]
    if predicate in ("ord", "uno"):
        unordered = Op("or", (test("ne", a, a), test("ne", b, b)), bool_)
        return unordered if predicate == "uno" else Op("not", (unordered,), bool_)
    if op not in COMPARISONS or predicate[:-2] not in (("o", "u") if floats else ("s", "u", "")):
        raise unknown("predicate", predicate, ["oeq", "olt", "ogt", "une"] if floats else ["eq", "ne", "slt", "ult"])
    if predicate in ("one", "ueq"):
        apart = Op("or", (test("lt"), test("gt")), bool_)
        return apart if predicate == "one" else Op("not", (apart,), bool_)
    return Op("not", (test(NEGATIONS[op]),), bool_) if floats and predicate[0] == "u" and op != "ne" else test(op)
