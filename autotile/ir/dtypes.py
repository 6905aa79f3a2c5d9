"""Element types and how they mix."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any

from msgspec import Struct

from autotile.errors import InputError, unknown
from autotile.ir.size import Size


class Kind(IntEnum):
    BOOL = 0
    INT = 1
    FLOAT = 2
    COMPLEX = 3


class DType(Struct, frozen=True, cache_hash=True):
    """An element type. Literals and loop indices have 0 bits: they take the type of what they meet."""

    name: str
    bits: int
    kind: Kind

    def __getitem__(self, shape: object) -> DType:
        """Lets Python evaluate `f16[M, K]` in a decorated function; the shape is read from its source."""
        return self

    def __repr__(self) -> str:
        return self.name

    @property
    def unsigned(self) -> bool:
        return self.kind is Kind.BOOL or self.name[0] == "u"

    def settled(self) -> DType:
        """The type in which a value is stored if nothing else decides."""
        return self if self.bits else f32 if self.kind is Kind.FLOAT else i32


bool_ = DType("bool", 8, Kind.BOOL)
i4 = DType("i4", 4, Kind.INT)
i8 = DType("i8", 8, Kind.INT)
u8 = DType("u8", 8, Kind.INT)
i16 = DType("i16", 16, Kind.INT)
u16 = DType("u16", 16, Kind.INT)
i32 = DType("i32", 32, Kind.INT)
u32 = DType("u32", 32, Kind.INT)
i64 = DType("i64", 64, Kind.INT)
u64 = DType("u64", 64, Kind.INT)
f4e2m1 = DType("f4e2m1", 4, Kind.FLOAT)
f8e4m3 = DType("f8e4m3", 8, Kind.FLOAT)
f8e5m2 = DType("f8e5m2", 8, Kind.FLOAT)
e8m0 = DType("e8m0", 8, Kind.FLOAT)
f16 = DType("f16", 16, Kind.FLOAT)
bf16 = DType("bf16", 16, Kind.FLOAT)
f32 = DType("f32", 32, Kind.FLOAT)
f64 = DType("f64", 64, Kind.FLOAT)
complex64 = DType("complex64", 64, Kind.COMPLEX)
INTEGER = DType("int", 0, Kind.INT)
REAL = DType("float", 0, Kind.FLOAT)

# As NumPy, ml_dtypes, PyTorch and TVM call them.
LONG_NAMES = {f16: "float16", bf16: "bfloat16", f32: "float32", f64: "float64", i4: "int4", i8: "int8", u8: "uint8"}
LONG_NAMES |= {i16: "int16", u16: "uint16", i32: "int32", u32: "uint32", i64: "int64", u64: "uint64"}
LONG_NAMES |= {f8e4m3: "float8_e4m3fn", f8e5m2: "float8_e5m2", f4e2m1: "float4_e2m1fn", e8m0: "float8_e8m0fnu"}
LONG_NAMES |= {bool_: "bool", complex64: "complex64"}
DTYPES = {t.name: t for t in LONG_NAMES} | {name: t for t, name in LONG_NAMES.items()} | {"bool_": bool_}

# The largest value of each. They are only stored and multiplied on the cube: all other arithmetic is in f32.
MINIFLOATS = {f4e2m1: 6.0, f8e4m3: 448.0, f8e5m2: 57344.0, e8m0: 2.0**127}
# The common type of two types of one kind, where neither can hold all values of the other.
_JOINS = {frozenset((f16, bf16)): f32} | {frozenset((signed, u8)): i16 for signed in (i4, i8)}
_JOINS |= {frozenset((signed, u16)): i32 for signed in (i4, i8, i16)}
_JOINS |= {frozenset((signed, u32)): i64 for signed in (i4, i8, i16, i32)} | {frozenset((i64, u64)): u64}
_JOINS |= {frozenset((a, b)): f32 for a in MINIFLOATS for b in MINIFLOATS if a != b} | {frozenset((e8m0, f16)): f32}
FLOAT_BITS = {f16: (11, 5), bf16: (8, 8), f32: (24, 8), f64: (53, 11)}  # of precision, and of exponent
FLOAT_BITS |= {f4e2m1: (2, 2), f8e4m3: (4, 4), f8e5m2: (3, 5), e8m0: (1, 8)}
_HALVES = frozenset((f16, bf16))


def dtype_named(name: object) -> DType:
    """The type for one of our names or the `LONG_NAMES`, or for a type of NumPy or PyTorch."""
    text = (getattr(name, "name", None) or getattr(name, "__name__", None) or str(name)).removeprefix("torch.")
    if text == "float8_e4m3":
        raise InputError("float8_e4m3, with infinities, is a type that no target has; did you mean 'float8_e4m3fn'?")
    if text not in DTYPES:
        raise unknown("type", text, DTYPES)
    return DTYPES[text]


def computed(dtype: DType) -> DType:
    """The type in which an operand of this type enters an operation."""
    return f32 if dtype in MINIFLOATS else dtype


def is_half(dtype: DType) -> bool:
    return dtype in _HALVES


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type, or of bool."""
    if dtype.kind is Kind.BOOL:
        return 0, 1
    least = 0 if dtype.unsigned else -(1 << dtype.bits - 1)
    return least, least + (1 << dtype.bits) - 1


def wrapped(value: Any, dtype: DType) -> Any:
    """Return an integer, or an array of them, wrapped around into the range of an integer type."""
    least, most = limits(dtype)
    return (value - least) % (most - least + 1) + least


def rounded(value: float, half: DType) -> float:
    """The nearest f16 or bf16. A Size is rounded only at launch."""
    if isinstance(value, Size):
        return value
    digits, exponent_bits = FLOAT_BITS[half]
    top = (1 << exponent_bits - 1) - 1  # the greatest exponent
    if not abs(value) < 2 ** (top + 1):
        return value * math.inf
    step = 2.0 ** (max(math.frexp(value)[1], 2 - top) - digits)
    nearest = round(value / step) * step
    return nearest if abs(nearest) < 2 ** (top + 1) else value * math.inf


def survives(value: float, dtype: DType) -> bool:
    """Whether a number neither overflows this float type nor vanishes in it. Only f16 and bf16 are in doubt."""
    if isinstance(value, Size):
        return all(survives(end, dtype) for end in value.corners)
    return not is_half(dtype) or not value or not math.isfinite(value) or 0 < abs(rounded(value, dtype)) < math.inf


def promote(a: DType, b: DType) -> DType:
    """Return the common type of two operands: the higher kind wins, then the wider type."""
    if a.kind != b.kind:
        high, low = (a, b) if a.kind > b.kind else (b, a)
        return high.settled() if low.bits else high
    return _JOINS.get(frozenset((a, b))) or (a if a.bits >= b.bits else b)


def largest(dtype: DType) -> float:
    """Return the largest finite magnitude of the type."""
    if dtype.kind is Kind.BOOL:
        return 1
    if dtype.kind is Kind.INT:
        return 2.0 ** ((dtype.bits or 64) - dtype.name.startswith("i"))
    if dtype in MINIFLOATS:
        return MINIFLOATS[dtype]
    digits, exponent_bits = FLOAT_BITS.get(dtype, FLOAT_BITS[f32])
    return math.ldexp(1 - 2.0**-digits, 1 << exponent_bits - 1)
