"""C's types and literals on a 64-bit Linux, and the conversions that its arithmetic makes."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from contextlib import suppress

from autotile.errors import InputError
from autotile.ir.dtypes import DType, Kind, bf16, bool_, f16, f32, f64, i8, i16, i32, i64, limits, u8, u16, u32, u64

NAMED = {f"{'u' * t.unsigned}int{t.bits}_t": t for t in (i8, u8, i16, u16, i32, u32, i64, u64)}
NAMED |= {"size_t": u64, "ssize_t": i64, "ptrdiff_t": i64, "_Float16": f16, "__fp16": f16, "__bf16": bf16}
_BASIC = {"char": (i8, u8), "short": (i16, u16), "": (i32, u32), "long": (i64, u64), "long long": (i64, u64)}
_OTHERS = {"float": f32, "double": f64, "_Bool": bool_}


def basic_type(words: Sequence[str]) -> DType:
    core = " ".join(word for word in words if word not in ("signed", "unsigned", "int"))
    if core in _BASIC:
        return _BASIC[core]["unsigned" in words]
    if not (found := (NAMED | _OTHERS).get(core)):
        raise InputError(f"no target has the type {' '.join(words)}")
    return found


def promoted(dtype: DType) -> DType:
    """Narrow integers become int. GCC computes 16-bit floats as float too."""
    return dtype if dtype.bits >= i32.bits else f32 if dtype.kind is Kind.FLOAT else i32


def common_type(a: DType, b: DType) -> DType:
    """The usual arithmetic conversions: a float wins, then the wider type, then the unsigned one."""
    return max(promoted(a), promoted(b), key=lambda dtype: (dtype.kind, dtype.bits, dtype.unsigned))


def parse_literal(text: str) -> tuple[float, DType]:
    with suppress(ValueError, SyntaxError, TypeError, OverflowError):
        if text.startswith("'"):
            return ord(ast.literal_eval(text)), i32
        if found := re.fullmatch(r"(0x[0-9a-f]+|0b[01]+|[0-9]+)([ul]*)", lower := text.lower()):
            digits, suffix = found.groups()
            value = int(digits, 8 if re.fullmatch("0[0-9]+", digits) else 0)
            types = (u32, u64) if "u" in suffix else (i32, u32, i64, u64) if digits[0] == "0" else (i32, i64, u64)
            for dtype in types:
                if value <= limits(dtype)[1] and ("l" not in suffix or dtype.bits == i64.bits):
                    return value, dtype
        else:
            number = lower.removesuffix("f")
            return float.fromhex(number) if "x" in number else float(number), f64 if number == lower else f32
    raise InputError(f"{text:.40} is not a number that a target has")
