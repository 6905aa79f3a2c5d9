"""The small functions that an emitted kernel calls. Only those that it uses are written."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from autotile.codegen.c.lines import words
from autotile.ir.dtypes import DTYPES, MINIFLOATS, DType, Kind, bool_, i4, i64

_STORED = {"f16": "uint16_t", "bf16": "uint16_t", "f32": "float", "f64": "double", "complex64": "float _Complex"}
_STORED |= {"bool": "uint8_t", "i4": "uint8_t"} | {dtype.name: "uint8_t" for dtype in MINIFLOATS}

_FUNCTIONS = {
    "int64_t smaller(int64_t a, int64_t b)": "return a < b ? a : b;",
    "int64_t larger(int64_t a, int64_t b)": "return a > b ? a : b;",
    "int64_t clamp(int64_t index, int64_t count)": "return larger(smaller(index, count - 1), 0);",
    "int64_t add_i64(int64_t a, int64_t b)": "return (int64_t)((uint64_t)a + (uint64_t)b);",
    "int64_t sub_i64(int64_t a, int64_t b)": "return (int64_t)((uint64_t)a - (uint64_t)b);",
    "int64_t mul_i64(int64_t a, int64_t b)": "return (int64_t)((uint64_t)a * (uint64_t)b);",
    "int64_t abs_i64(int64_t a)": "return a < 0 ? sub_i64(0, a) : a;",
    "int64_t trunc_mod(int64_t a, int64_t b)": "return b == 0 || b == -1 ? 0 : a % b;",
    "int64_t floor_mod(int64_t a, int64_t b)": """\
        const int64_t rest = trunc_mod(a, b);
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;""",
    "int64_t floor_div(int64_t a, int64_t b)": """\
        if (b == 0 || b == -1) return mul_i64(a, b);
        return a / b - (a % b != 0 && (a < 0) != (b < 0));""",
    "int64_t pow_i64(int64_t base, int64_t exponent)": """\
        int64_t power = 1;
        if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 ? base : 1) : 0;
        for (; exponent; exponent /= 2, base = mul_i64(base, base)) {
            if (exponent % 2) power = mul_i64(power, base);
        }
        return power;""",
    "int64_t to_integer(double x)": "return fabs(x) < 0x1p63 ? (int64_t)x : INT64_MIN;",
    "double maximum(double a, double b)": "return a > b || isnan(a) ? a : b;",
    "double minimum(double a, double b)": "return a < b || isnan(a) ? a : b;",
    "double float_mod(double a, double b)": """\
        const double rest = fmod(a, b);
        return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;""",
    "double float_div(double a, double b)": "return b == 0 ? a / b : rint((a - float_mod(a, b)) / b);",
    "float _Complex to_complex(float real, float imaginary)": """\
        const float parts[2] = {real, imaginary};
        float _Complex z;
        memcpy(&z, parts, sizeof z);
        return z;""",
    "uint32_t bits_of(float x)": "uint32_t bits;\nmemcpy(&bits, &x, sizeof bits);\nreturn bits;",
    "float from_bits(uint32_t bits)": "float x;\nmemcpy(&x, &bits, sizeof x);\nreturn x;",
    "float from_f16(uint16_t half)": """\
        const uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = (uint32_t)(half & 0x7FFF) << 13;
        if (rest >= 0x0F800000) return from_bits(sign | rest | 0x7F800000);
        if (rest < 0x00800000) return from_bits(sign | bits_of((float)(half & 0x03FF) * 0x1p-24f));
        return from_bits(sign | (rest + 0x38000000));""",
    "uint16_t to_f16(float x)": """\
        const uint32_t sign = bits_of(x) >> 16 & 0x8000, rest = bits_of(x) & 0x7FFFFFFF;
        if (rest >= 0x47800000) return (uint16_t)(sign | (rest > 0x7F800000 ? 0x7E00 : 0x7C00));
        if (rest < 0x38800000) return (uint16_t)(sign | (uint32_t)rintf(fabsf(x) * 0x1p24f));
        return (uint16_t)(sign | (rest - 0x38000000 + 0xFFF + (rest >> 13 & 1)) >> 13);  /* ties go to even */""",
    "float from_bf16(uint16_t half)": "return from_bits((uint32_t)half << 16);",
    "uint16_t to_bf16(float x)": """\
        const uint32_t bits = bits_of(x);
        return (uint16_t)(isnan(x) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);""",
    "float from_mini(int code, int digits, int least)": """\
        const int exponent = code >> digits, fraction = code & ((1 << digits) - 1);
        return ldexpf((float)(fraction | (exponent > 0) << digits), least + exponent - (exponent > 0));""",
    "int to_mini(float size, int digits, int least)": """\
        int exponent;  /* `least` is that of the smallest step, and `digits` follow the point */
        frexpf(size, &exponent);
        const int step = size == 0 || exponent - 1 - digits < least ? least : exponent - 1 - digits;
        return ((step - least) << digits) + (int)rintf(ldexpf(size, -step));""",
    "float from_f8e4m3(uint8_t x)": "return (x & 127) == 127 ? NAN : (x & 128 ? -1 : 1) * from_mini(x & 127, 3, -9);",
    "uint8_t to_f8e4m3(float x)": """\
        return (uint8_t)((bits_of(x) >> 24 & 128) | (fabsf(x) <= 464 ? to_mini(fabsf(x), 3, -9) : 127));""",
    "float from_f8e5m2(uint8_t x)": "return from_f16((uint16_t)(x << 8));",
    "uint8_t to_f8e5m2(float x)": """\
        const int size = isnan(x) ? 126 : fabsf(x) < 61440 ? to_mini(fabsf(x), 2, -16) : 124;
        return (uint8_t)((bits_of(x) >> 24 & 128) | size);""",
    "float from_f4e2m1(uint8_t x)": "return (x & 8 ? -1 : 1) * from_mini(x & 7, 1, -1);",
    "uint8_t to_f4e2m1(float x)": """\
        if (isnan(x)) return signbit(x) ? 0 : 8;
        return (uint8_t)((bits_of(x) >> 28 & 8) | (fabsf(x) < 6 ? to_mini(fabsf(x), 1, -1) : 7));""",
    "float from_e8m0(uint8_t x)": "return x == 255 ? NAN : ldexpf(1, x - 127);",
    "uint8_t to_e8m0(float x)": """\
        const uint32_t bits = bits_of(x);
        return (uint8_t)(x > 0 && !isinf(x) ? (bits + (bits < 0x800000 ? 0x200000 : 0x400000)) >> 23 : 255);""",
    "int64_t wrap_bool(int64_t x)": "return x != 0;",
    "int64_t wrap_i4(int64_t x)": "return ((x & 15) ^ 8) - 8;",
    "uint8_t get_half_byte(const void *base, int64_t at)": "return ((const uint8_t *)base)[at / 2] >> at % 2 * 4 & 15;",
    "void set_half_byte(void *base, int64_t at, int64_t value)": """\
        uint8_t *const pair = (uint8_t *)base + at / 2;
        *pair = (uint8_t)(at % 2 ? (*pair & 0x0F) | (value & 15) << 4 : (*pair & 0xF0) | (value & 15));""",
    "int64_t shift_left(int64_t a, int64_t count)": "return (int64_t)((uint64_t)a << (count & 63));",
    "int64_t shift_right(int64_t a, int64_t count)": "return a < 0 ? ~(~a >> (count & 63)) : a >> (count & 63);",
    "int64_t shr_u64(uint64_t a, uint64_t count)": "return (int64_t)(a >> (count & 63));",
    "int64_t min_u64(uint64_t a, uint64_t b)": "return (int64_t)(a < b ? a : b);",
    "int64_t max_u64(uint64_t a, uint64_t b)": "return (int64_t)(a > b ? a : b);",
    "int64_t floordiv_u64(uint64_t a, uint64_t b)": "return (int64_t)(b ? a / b : 0);",
    "int64_t mod_u64(uint64_t a, uint64_t b)": "return (int64_t)(b ? a % b : 0);",
    "int64_t to_u64(double x)": "return x >= 0x1p63 && x < 0x1p64 ? (int64_t)(uint64_t)x : to_integer(x);",
}


def stored_type(dtype: DType) -> str:
    """Return the C type of an element in memory. Two of a 4-bit type share one."""
    return _STORED.get(dtype.name) or f"{'uint' if dtype.name[0] == 'u' else 'int'}{dtype.bits}_t"


def value_type(dtype: DType) -> str:
    """Return the C type in which values are computed."""
    return "int64_t" if dtype.kind <= Kind.INT else "float" if is_narrow(dtype) else stored_type(dtype)


def is_narrow(dtype: DType) -> bool:
    """Whether it is a float that C lacks, and holds as its bits."""
    return dtype.kind is Kind.FLOAT and 0 < dtype.bits < 32


def _of_type(dtype: DType) -> Iterable[tuple[str, str]]:
    """Buffers lie at any offset in an array of bytes, so elements are read and written by memcpy."""
    stored, value = stored_type(dtype), value_type(dtype)
    if dtype.kind is Kind.INT and dtype not in (i4, i64):
        yield f"int64_t wrap_{dtype}(int64_t x)", f"return ({stored})x;"
    if is_narrow(dtype):
        yield f"float round_{dtype}(float x)", f"return from_{dtype}(to_{dtype}(x));"
    if dtype.bits == 4:
        read, write = ("wrap_i4", "value") if dtype == i4 else (f"from_{dtype}", f"to_{dtype}(value)")
        yield f"{value} get_{dtype}(const void *base, int64_t at)", f"return {read}(get_half_byte(base, at));"
        yield f"void set_{dtype}(void *base, int64_t at, {value} value)", f"set_half_byte(base, at, {write});"
    else:
        read = f"from_{dtype}(x)" if is_narrow(dtype) else "x != 0" if dtype == bool_ else "x"
        write = f"to_{dtype}(value)" if is_narrow(dtype) else "value" if stored == value else f"({stored})value"
        yield (
            f"{value} get_{dtype}(const void *base, int64_t at)",
            f"{stored} x;\nmemcpy(&x, (const char *)base + at * sizeof x, sizeof x);\nreturn {read};",
        )
        yield (
            f"void set_{dtype}(void *base, int64_t at, {value} value)",
            f"const {stored} x = {write};\nmemcpy((char *)base + at * sizeof x, &x, sizeof x);",
        )
    yield (
        f"void fill_{dtype}(void *base, int64_t first, int64_t count, {value} value)",
        f"for (int64_t at = first; at < first + count; at++) set_{dtype}(base, at, value);",
    )


def _definition(head: str, body: str) -> str:
    body = textwrap.dedent(body)
    if "\n" not in body and len(head + body) < 100:
        return f"static inline {head} {{ {body} }}"
    return f"static inline {head} {{\n{textwrap.indent(body, '    ')}\n}}"


_ALL = _FUNCTIONS | {head: body for dtype in dict.fromkeys(DTYPES.values()) for head, body in _of_type(dtype)}
# Each comes after those that it calls.
DEFINITIONS = {head.partition("(")[0].split()[-1]: _definition(head, body) for head, body in _ALL.items()}


def needed(names: set[str]) -> list[str]:
    """Return the definitions of the functions among these names, and of those that they call."""
    found, names = [], set(names)
    for name, definition in reversed(DEFINITIONS.items()):
        if name in names:
            found.append(definition)
            names |= words(definition)
    return found[::-1]
