"""The values that fill the last tiles of a linalg operation, and leave its results as they are."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

import numpy as np

from autotile.check.arrays import numpy_type
from autotile.frontends.mlir.linalg import Structured
from autotile.frontends.mlir.syntax import Type
from autotile.ir.dtypes import Kind
from autotile.ir.expr import Expr, Load, Op, identity
from autotile.ir.kernel import Kernel

_MAY_TRAP = re.compile(r"(div|rem)[su]i$|extract|load|store")


def pad_values(op: Structured, kernel: Kernel, uneven: Collection[int]) -> list[str] | None:
    """Return an attribute for each operand, or None if none would do. The `uneven` dimensions have a partial tile."""
    source, value = op.operation, 0.0
    if not op.tensors or op.whole or any(each.kind != "tensor" for each in source.types):
        return None
    if any(_MAY_TRAP.search(inner.name) for inner in source.within()):
        return None
    if tails := op.reduced & set(uneven):
        statement = next(each for each in kernel.statements if each.name == op.statements[-1])
        if len(op.statements) > 1 or not statement.reduction:
            return None
        # Zeros must meet in every factor, or one of them would multiply an infinity.
        for factor in _factors(statement.value, statement.reduction == "add"):
            if not isinstance(factor, Load) or not tails <= {
                getattr(each, "plain", None) for each in factor.subscripts
            }:
                return None
            if statement.reduction != "add" and factor.dtype != statement.value.dtype:
                return None
        value = identity(statement.reduction, statement.value.dtype)
    return [_attribute(value if each.dtype == source.types[-1].dtype else 0, each) for each in source.types]


def _factors(value: Expr, of_sum: bool) -> Iterator[Expr]:
    if of_sum and isinstance(value, Op) and value.op in ("mul", "neg", "cast"):
        yield from (factor for arg in value.args for factor in _factors(arg, of_sum))
    else:
        yield value


def _attribute(value: float, of: Type) -> str:
    if of.dtype.kind is not Kind.FLOAT:
        return f"{int(value)} : {of.element}"
    if np.isfinite(value):
        return f"{float(value)} : {of.element}"
    return f"0x{int(np.array(value, numpy_type(of.dtype)).view(f'u{of.dtype.bits // 8}')):X} : {of.element}"
