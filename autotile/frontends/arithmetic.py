"""Types each operation so that it gives the value that Python would. docs/reference/kernels.md has the rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from autotile.errors import InputError
from autotile.ir.affine import Affine
from autotile.ir.builder import KernelBuilder
from autotile.ir.conversions import converted, widened
from autotile.ir.dtypes import MINIFLOATS, DType, Kind, bool_, f32, i32, i64, is_half, promote, survives, u32, u64
from autotile.ir.expr import (
    BITWISE,
    COMPARISONS,
    LOGIC,
    MAX_CONSTANT_BITS,
    ROUNDINGS,
    SHIFTS,
    Const,
    Expr,
    Load,
    Op,
    cast,
    literal,
    number,
    signature,
    untyped,
)
from autotile.ir.intervals import Interval, Intervals
from autotile.ir.isl import set_text
from autotile.ir.size import least, most

_CHOOSING = ("min", "max", "select", *ROUNDINGS, *COMPARISONS)  # they need no more room than their operands
_WRAPPING = ("add", "sub", "mul", "neg", *BITWISE)  # the low bits of their results do not depend on a sign


class Types:
    """The type chosen for each operation of a source. A reading at some sizes takes those that serve their ranges."""

    def __init__(self) -> None:
        self.chosen: dict[int, DType] = {}
        self.place = 0  # counts the choices of one reading

    def choose(self, needed: Callable[[], DType]) -> DType:
        if self.place not in self.chosen:
            self.chosen[self.place] = needed()
        return self.chosen[self.place]


class Arithmetic:
    """Builds the typed values of one statement, which runs at the points of `domain`."""

    def __init__(self, builder: KernelBuilder, depth: int, domain: str, types: Types) -> None:
        self.builder, self.depth, self.domain, self.types = builder, depth, domain, types
        self._widths: dict[Expr, int] = {}

    @cached_property
    def intervals(self) -> Intervals:
        box = self.builder.box(self.domain)
        return Intervals([values or range(1) for values in box[0]] if box else [range(1)] * self.depth)

    def apply(self, op: str, *args: Expr, indexing: bool = False) -> Expr:
        """Return the typed operation. Set `indexing` in subscripts, bounds and conditions, where u32 must not wrap."""
        self.types.place += 1
        if op in LOGIC:
            return Op(op, tuple(cast(arg, bool_) for arg in args), bool_)
        if op in (*BITWISE, *SHIFTS):
            if any(arg.dtype.kind > Kind.INT for arg in args):
                raise InputError("&, |, ^, ~, << and >> take integers or conditions, not floats")
            if op in SHIFTS:
                return self._shift(op, args[0], args[1], indexing)
            if all(arg.dtype == bool_ for arg in args):
                return self.apply(BITWISE[op], *args)
        try:
            plain = untyped(op, args)
        except InputError:
            if self.builder.box(self.domain):
                raise
            return args[0]  # as for `1 / N` in a loop of N = 0 iterations, which Python never evaluates
        if plain is not None:
            return plain
        condition, operands = ([cast(args[0], bool_)], args[1:]) if op == "select" else ([], args)
        common = self.types.choose(lambda: self._common(op, operands, indexing))
        if indexing and common == i64:
            operands = tuple(map(widened, operands))
        if op in ROUNDINGS and common.kind <= Kind.INT:
            return converted(operands[0], common)
        result = signature(op, [common] * len(args))[1]
        return Op(op, (*condition, *(converted(arg, common) for arg in operands)), result)

    def _shift(self, op: str, value: Expr, count: Expr, indexing: bool) -> Expr:
        """A chip's shift takes counts below the type's width. Python's takes any, and moves all bits out."""
        if isinstance(known := number(count), int):
            if known < 0:
                raise InputError("the count of a shift is at least 0")
            if isinstance(value, Affine):
                factor = 1 << min(int(known), MAX_CONSTANT_BITS - 1 if op == "shr" else MAX_CONSTANT_BITS)
                return self.apply("mul" if op == "shl" else "floordiv", value, literal(factor))
        counts = self.intervals.of(count)
        dtype = self.types.choose(lambda: self._shifted_in(op, value, count, indexing))
        last, value = literal(dtype.bits - 1), converted(value, dtype)
        within = count if counts.low >= 0 else self.apply("max", count, literal(0))
        within = within if counts.high < dtype.bits else self.apply("min", within, last)
        shifted = Op(op, (value, converted(within, dtype)), dtype)
        if counts.high < dtype.bits or (op == "shr" and not dtype.unsigned):
            return shifted
        return Op("select", (self.apply("le", count, last), shifted, Const(0, dtype)), dtype)

    def subscript(self, index: Expr, size: int) -> Expr:
        self.types.place += 1
        if isinstance(index, Op) and index.dtype == i32:
            return widened(index) if self.types.choose(lambda: i64 if most(size) > 1 << 31 else i32) == i64 else index
        return index

    def commutes(self, op: str, total: Load, value: Expr) -> bool:
        """Return whether `total = op(total, value)` is a reduction: converting the value first changes nothing."""
        self.types.place += 1
        dtype = total.dtype
        if op not in ("add", "mul", "max", "min") or value.dtype.kind > dtype.kind or dtype in MINIFLOATS:
            return False

        def needed() -> DType:
            if op in ("max", "min") and dtype.kind is Kind.INT:
                return dtype if self.intervals.of(value).fits(dtype) else i64
            if op == "mul" and is_half(dtype):
                return self._common(op, (total, value), indexing=False)
            return dtype

        return self.types.choose(needed) == dtype

    def _common(self, op: str, operands: Sequence[Expr], indexing: bool) -> DType:
        """The type to which the operands are converted."""
        common = signature("add" if op == "select" else op, [operand.dtype for operand in operands])[0]
        if common.kind <= Kind.INT:
            if op == "pow" and not self._never_negative(operands[1]):
                return f32
            return self._integer(op, operands, common, indexing)
        if common.kind is Kind.COMPLEX and op in ("floordiv", "mod", "erf"):
            raise InputError(f"{op} is not defined for complex numbers")
        if is_half(common) and not all(self._survives(operand, common) for operand in operands):
            return f32
        return common.settled()

    def _integer(self, op: str, operands: Sequence[Expr], common: DType, indexing: bool) -> DType:
        if common == u64:
            return self._with_u64(op, operands, indexing)
        indices = [operand for operand in operands if isinstance(operand, Affine)]
        for index in indices:
            if not index.terms and not self.intervals.of(index).fits(i64):
                raise InputError(f"the integer {index.const} needs over 64 bits")
            if index.terms or not self.intervals.of(index).fits(common.settled()):
                common = promote(common, i32 if self.intervals.of(index).fits(i32) else i64)
        common = common.settled()
        if common == u32 and op not in COMPARISONS and any(0 < operand.dtype.bits < u32.bits for operand in operands):
            common = i64  # the narrow one counts as an i32
        if op in _CHOOSING or (op in ("floordiv", "mod") and least(number(operands[1]) or 0) > 0):
            return common
        if common == u32:
            return i64 if indexing and op not in BITWISE else u32
        if common == i64 or any(self._data_bits(operand) >= i32.bits for operand in operands):
            return promote(common, i32)
        exact = self.intervals.unwrapped(op, operands)
        return i64 if (indexing or indices or op == "pow") and exact and not exact.fits(i32) else i32

    def _shifted_in(self, op: str, value: Expr, count: Expr, indexing: bool) -> DType:
        """The count has no say in the type, but a shift of narrow data or of a literal widens rather than wraps."""
        if self._data_bits(value) >= i32.bits:
            return value.dtype
        values, counts = self.intervals.of(value), self.intervals.of(count)
        shift = min(max(counts.high, 0), i64.bits) if op == "shl" else 0
        fits = Interval(values.low << shift, values.high << shift).fits(i32) and value.dtype.bits <= i32.bits
        return i32 if fits else u64 if value.dtype == u64 else i64

    def _with_u64(self, op: str, operands: Sequence[Expr], indexing: bool) -> DType:
        """No type holds both a u64 and a negative number."""
        for operand in operands:
            if isinstance(operand, Affine) and not operand.terms and most(operand.const) >> u64.bits > 0:
                raise InputError(f"the integer {operand.const} needs over 64 bits")
            if op not in _WRAPPING and self.intervals.of(operand).low < 0:
                raise InputError(
                    "a u64 meets an integer that may be negative; cast one of them, as in i64(x) or u64(y)"
                )
        return i64 if indexing and op in ("sub", "neg") else u64

    def _never_negative(self, exponent: Expr) -> bool:
        if self.intervals.of(exponent).low >= 0 or (isinstance(exponent, Op) and exponent.op == "abs"):
            return True
        if not isinstance(exponent, Affine):
            return False
        isl = self.builder.isl
        return isl.set(self.domain).is_subset(isl.set(set_text(self.depth, [f"{exponent.text()} >= 0"])))

    def _survives(self, value: Expr, half: DType) -> bool:
        """Whether a literal, or any value of an integer, neither overflows this type nor vanishes in it."""
        if (known := number(value)) is not None:
            return survives(known, half)
        return value.dtype.kind is not Kind.INT or survives(self.intervals.of(value).magnitude, half)

    def _data_bits(self, value: Expr) -> int:
        """The width of the data that a number is computed from, or 0 if there is none. A condition does not count."""
        if isinstance(value, Affine | Const) or value.dtype.kind is Kind.BOOL:
            return 0
        if isinstance(value, Load) or value.dtype.kind > Kind.INT:
            return value.dtype.bits if value.dtype.kind is Kind.INT else i64.bits
        if value not in self._widths:
            self._widths[value] = min(max(map(self._data_bits, value.args)), value.dtype.bits)
        return self._widths[value]
