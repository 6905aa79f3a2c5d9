"""Composes each operation that the vector unit lacks for a type from those that it has, with the same result.

bf16 goes through f32, and is rounded after each operation as the source rounds it. Integers go through a type that
holds all their values. What cannot be composed is left as it is, for the scalar unit.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from msgspec import structs

from autotile.errors import InputError
from autotile.ir.conversions import holds, unwidened
from autotile.ir.dtypes import DType, Kind, bf16, bool_, f16, f32, i32, rounded
from autotile.ir.expr import COMPARISONS, Const, Expr, Op, walk
from autotile.ir.intervals import Interval, Intervals
from autotile.ir.kernel import Kernel, Statement
from autotile.targets.instructions import SHIFT, SHIFT_EACH, instruction, lacking, scalar_unit_takes, vector_unit_takes
from autotile.targets.schema import Target, Vector

_CHOOSING = ("max", "min", "select", "abs", "neg")  # their results need no rounding
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "fmod", *_CHOOSING)
_EXACT = {f16: 1 << 11, f32: 1 << 24}  # up to here a float holds every integer


def with_vector_types(kernel: Kernel, target: Target, on_cube: Collection[str] = ()) -> Kernel:
    """Return the kernel with the operations that the vector unit lacks composed, except in the `on_cube` statements."""
    if target.vector.types is None:
        return kernel

    def composed(statement: Statement) -> Statement:
        composer = Composer(target.vector, () if kernel.any_size else statement.ranges)
        value, guard = composer(statement.value), statement.guard and composer(statement.guard)
        return structs.replace(statement, value=value, guard=guard)

    return structs.replace(kernel, statements=tuple(s if s.name in on_cube else composed(s) for s in kernel.statements))


def check_types(statement: Statement, target: Target) -> None:
    """Refuses a composed statement that computes in a type which neither the vector nor the scalar unit has."""
    unit, roots = target.vector, filter(None, (statement.value, statement.guard))
    needed = [instruction(node) for root in roots for node in walk(root) if isinstance(node, Op)]
    if statement.reduction:
        needed.append((statement.reduction, (accumulating_type(statement.reduction, statement.value.dtype, unit),)))
    for op, dtypes in needed:
        if not vector_unit_takes(unit, op, dtypes) and not scalar_unit_takes(unit, dtypes):
            cause = f"{target.name} has no instruction for {lacking(unit, op, dtypes)}, which {statement.name} needs"
            raise InputError(f"{cause} ({op}); use another type, such as f32, or another target", statement.position)


def accumulating_type(op: str, dtype: DType, unit: Vector) -> DType:
    """Return the type in which to accumulate a reduction: `dtype`, or a wider one if the unit has only that."""
    if vector_unit_takes(unit, op, (dtype,)) or not unit.repeat_bytes:
        return dtype
    wraps = dtype.kind <= Kind.INT and op not in _CHOOSING
    for wide in (i32,) if wraps else (f16, f32):
        if holds(wide, dtype) and _converts(unit, dtype, wide) and vector_unit_takes(unit, op, (wide,)):
            return wide
    return dtype


def _converts(unit: Vector, source: DType, result: DType) -> bool:
    return source == result or vector_unit_takes(unit, "cast", (source, result))


class Composer:
    """Rewrites values whose loops run over `ranges`. Subscripts stay as they are."""

    def __init__(self, unit: Vector, ranges: Sequence[range] = ()) -> None:
        self.unit, self.intervals = unit, Intervals(ranges)
        self._done: dict[Expr, Expr] = {}
        self._sources: dict[Expr, Expr] = {}  # what each composed value stands for
        self._before_narrowing: dict[Expr, Expr] = {}  # for the casts that are known to lose nothing

    def __call__(self, value: Expr) -> Expr:
        for node in walk(value):
            if isinstance(node, Op) and node not in self._done:
                rebuilt = Op(node.op, tuple(self._done.get(arg, arg) for arg in node.args), node.dtype)
                self._done[node] = found = self._composed(rebuilt)
                self._sources[found] = node
        return self._done.get(value, value)

    def _source_operands(self, node: Op) -> list[Expr]:
        """Return a node's operands as they were before composing, whose intervals are tighter."""
        return [self._sources.get(arg, arg) for arg in node.args[node.op == "select" :]]

    def _takes(self, op: str, *dtypes: DType) -> bool:
        return vector_unit_takes(self.unit, op, dtypes)

    def _composed(self, node: Op) -> Expr:
        op, dtypes = instruction(node)
        if op == "cast":
            return self._converted(node.args[0], node.dtype) if not self._takes(op, *dtypes) else node
        if self._takes(op, *dtypes):
            return node
        if op == "bitxor":
            either, both = (Op(name, node.args, node.dtype) for name in ("bitor", "bitand"))
            return Op("bitand", (either, Op("bitnot", (both,), node.dtype)), node.dtype)
        if op in (SHIFT, SHIFT_EACH):
            return self._shifted(node) or node
        if dtypes[0] == bf16:
            return self._through(f32, node, op in _CHOOSING) or node
        if dtypes[0].kind <= Kind.INT and op in COMPARISONS:
            return self._compared(node) or node
        if dtypes[0].kind <= Kind.INT and op in _ARITHMETIC:
            return self._in_range(node) or self._absolute(node) or node
        return node

    def _converted(self, value: Expr, dtype: DType) -> Expr:
        value = unwidened(self._before_narrowing.get(value, value))
        if isinstance(value, Const) and value.dtype == bf16:
            return Const(rounded(value.value, bf16), dtype)
        if isinstance(value, Const) and value.dtype.kind <= Kind.INT <= dtype.kind:
            return Const(value.value if dtype.kind is Kind.INT else value.value * 1.0, dtype)
        return value if value.dtype == dtype else Op("cast", (value,), dtype)

    def _operands(self, node: Op, dtype: DType) -> list[Expr] | None:
        """Return the operands in `dtype`, or None if the unit cannot convert them. A select's condition is left out."""
        operands = [self._converted(arg, dtype) for arg in node.args[node.op == "select" :]]
        casts = (instruction(operand) for operand in operands if isinstance(operand, Op) and operand.op == "cast")
        return operands if all(self._takes(op, *dtypes) for op, dtypes in casts) else None

    def _through(self, wide: DType, node: Op, exact: bool) -> Expr | None:
        """Return the operation done in `wide`, or None. `exact` says that the node's type holds the result."""
        if not self._takes(node.op, wide) or (operands := self._operands(node, wide)) is None:
            return None
        args = (*node.args[: node.op == "select"], *operands)
        if node.dtype == bool_ and node.op not in _ARITHMETIC:
            return Op(node.op, args, bool_)
        return self._narrowed(Op(node.op, args, wide), node.dtype, exact)

    def _narrowed(self, value: Expr, dtype: DType, exact: bool) -> Expr:
        if value.dtype == dtype:
            return value
        narrowed = Op("cast", (value,), dtype)
        if exact:
            self._before_narrowing[narrowed] = value
        return narrowed

    def _in_range(self, node: Op) -> Expr | None:
        """Return integer arithmetic done in the first type that holds its operands and its result, or None."""
        operands = self._source_operands(node)
        if (result := self.intervals.unwrapped(node.op, operands)) is None:
            return None
        exact = result.fits(node.dtype)
        for wide in (f16, i32, f32):
            fits = all(_held(values, wide) for values in (*map(self.intervals.of, operands), result))
            # Only a cast between integers wraps round, as the operation would have.
            if fits and (exact or wide == i32) and (found := self._through(wide, node, exact)):
                return found
        return None

    def _shifted(self, node: Op) -> Expr | None:
        """Return a shift in i32; or one with a count for each element as a shift by each bit of that count."""
        if node.dtype.bits < i32.bits and self._takes(SHIFT, i32) and (operands := self._operands(node, i32)):
            return self._narrowed(self._composed(Op(node.op, tuple(operands), i32)), node.dtype, node.op == "shr")
        (value, count), dtype = node.args, node.dtype
        if dtype != i32 or not self._takes(SHIFT, dtype):
            return None
        most = min(self.intervals.of(self._source_operands(node)[1]).high, dtype.bits - 1)
        for step in (Const(1 << bit, dtype) for bit in range(most.bit_length())):
            moves = self._composed(Op("eq", (Op("bitand", (count, step), dtype), step), bool_))
            value = Op("select", (moves, Op(node.op, (value, step), dtype), value), dtype)
        return value

    def _absolute(self, node: Op) -> Expr | None:
        """Return `abs(x)` as `max(x, -x)` in i32, which wraps around as `abs` does, or None."""
        able = node.op == "abs" and self._takes("neg", i32) and self._takes("max", i32) and holds(i32, node.dtype)
        if not able or (operands := self._operands(node, i32)) is None:
            return None
        return self._narrowed(Op("max", (operands[0], Op("neg", (operands[0],), i32)), i32), node.dtype, False)

    def _compared(self, node: Op) -> Expr | None:
        sides = [self.intervals.of(arg) for arg in self._source_operands(node)]
        if all(_held(side, f16) for side in sides) and (found := self._through(f16, node, True)):
            return found
        # Rounding keeps the order, so it cannot carry one side past another that f32 holds with room to spare.
        if any(side.magnitude < _EXACT[f32] for side in sides):
            return self._through(f32, node, True)
        if not all(side.fits(i32) for side in sides) or not self._takes("eq", f32):
            return None
        if not self._takes("sub", i32) or not self._takes("max", i32) or not (operands := self._operands(node, i32)):
            return None
        # a < b just if max(a, b) differs from a, and a difference is 0 in f32 only if it is 0.
        a, b = operands if node.op in ("eq", "ne", "lt", "ge") else operands[::-1]
        other = b if node.op in ("eq", "ne") else Op("max", (a, b), i32)
        difference = Op("cast", (Op("sub", (other, a), i32),), f32)
        return Op("eq" if node.op in ("eq", "ge", "le") else "ne", (difference, Const(0.0, f32)), bool_)


def _held(values: Interval, dtype: DType) -> bool:
    """Whether a type holds all these integers."""
    return values.magnitude <= _EXACT[dtype] if dtype in _EXACT else values.fits(dtype)
