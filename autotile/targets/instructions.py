"""Looks an operation up in a target's table of the types that each vector instruction takes."""

from __future__ import annotations

from collections.abc import Sequence

from autotile.ir.affine import Affine
from autotile.ir.dtypes import DType, Kind, bool_, f32
from autotile.ir.expr import COMPARISONS, LOGIC, ROUNDINGS, SHIFTS, Const, Op
from autotile.targets.schema import Vector

# These work on bits, whatever they stand for.
_UNTYPED = ("copy", "fill", "transpose", "complex", "real", "imag", "bitand", "bitor", "bitnot", *LOGIC)
# The entry that stands in for an operator with none of its own. After these comes `other`.
_STAND_INS = dict.fromkeys([*COMPARISONS, "isnan", "isinf"], "compare") | {"neg": "sub", "ne": "eq"}
SHIFT, SHIFT_EACH = "shift", "shift_each"  # by one count, and by a count for each element


def instruction(node: Op) -> tuple[str, tuple[DType, ...]]:
    """An operator, and the types that it works on. Loop indices are made in whichever type it needs."""
    operands = [arg.dtype for arg in node.args[node.op == "select" :] if not isinstance(arg, Affine)]
    if node.op == "cast":
        return node.op, (*operands, node.dtype)
    if node.op in SHIFTS:
        return SHIFT if isinstance(node.args[1], Const) else SHIFT_EACH, (node.dtype,)
    return node.op, (operands[0] if operands else f32 if node.dtype == bool_ else node.dtype,)


def vector_unit_takes(unit: Vector, op: str, dtypes: Sequence[DType]) -> bool:
    if unit.types is None or op in _UNTYPED or (op in ROUNDINGS and dtypes[0].kind <= Kind.INT):
        return True
    while op not in unit.types and op in _STAND_INS:
        op = _STAND_INS[op]
    listed = unit.types.get(op, unit.types.get("other"))
    if op == "select" and dtypes[0].kind is Kind.INT and f"f{dtypes[0].bits}" in (listed or ()):
        return True  # it only moves bits, so an integer passes as the float of its width
    return listed is None or all(dtype.name in listed for dtype in dtypes)


def scalar_unit_takes(unit: Vector, dtypes: Sequence[DType]) -> bool:
    return unit.scalar is not None and all(dtype.name in unit.scalar.types for dtype in dtypes)


def lacking(unit: Vector, op: str, dtypes: Sequence[DType]) -> DType:
    """Return the first of these types that the vector unit does not take for the operator."""
    return next((dtype for dtype in dtypes if not vector_unit_takes(unit, op, [dtype])), dtypes[0])


def reserving_operator(op: str, dtypes: Sequence[DType]) -> str:
    """The key in `vector.reserved`. A condition becomes a number by selecting between 1 and 0."""
    return "select" if op == "cast" and len(dtypes) == 2 and dtypes[0] == bool_ else op
