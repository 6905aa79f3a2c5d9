"""Gives the reference its f32 accumulators: a sum into f16 or bf16 is rounded only when it is read or stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from autotile.check.arrays import Array
from autotile.check.tensors import allocate
from autotile.ir.dtypes import bool_, f32, is_half
from autotile.ir.expr import Const, Expr, Load, Op, cast
from autotile.ir.kernel import Statement, Tensor


class WideSums:
    """Beside each element it keeps an f32 sum, and whether that is open. Any other write closes it.

    The element itself always holds the rounded sum, so reads need no care.
    """

    def __init__(self, statements: Sequence[Statement], arrays: Mapping[str, Array]) -> None:
        self.arrays = dict(arrays)
        sums = (statement.write.element for statement in statements if statement.reduction == "add")
        self.summed = {element.tensor for element in sums if is_half(element.dtype)} & arrays.keys()
        for name in self.summed:
            data, origin = arrays[name]
            for beside, dtype in ((f"the sum of {name}", f32), (f"{name} is open", bool_)):
                zeros = allocate(Tensor(beside, dtype, data.shape, "temporary"))
                self.arrays[beside] = Array(zeros.reshape(data.shape), origin)

    def assignments(self, statement: Statement) -> list[tuple[Load, Expr, str | None]]:
        """The elements, values and reductions that perform a statement. Its own element comes last."""
        element = statement.write.element
        if element.tensor not in self.summed:
            return [(element, statement.value, statement.reduction)]
        total = Load(f"the sum of {element.tensor}", element.subscripts, f32)
        is_open = Load(f"{element.tensor} is open", element.subscripts, bool_)
        if statement.reduction != "add":
            return [(is_open, Const(False, bool_), None), (element, statement.value, statement.reduction)]
        return [
            (total, Op("select", (is_open, total, cast(element, f32)), f32), None),
            (is_open, Const(True, bool_), None),
            (total, cast(statement.value, f32), "add"),
            (element, cast(total, element.dtype), None),
        ]
