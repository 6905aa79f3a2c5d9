"""The operations of an online softmax that no statement asks for: they keep its sums in step with the maximum."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autotile.ir.dtypes import DType
from autotile.ir.expr import Const, Expr, Load, Op, cast
from autotile.memory.program import Action, in_ddr
from autotile.polyhedral.band import Online

if TYPE_CHECKING:
    from autotile.memory.vector import VectorLowering

_LOWEST = {"f16": -65504.0, "bf16": -3.38e38, "f32": -3.4e38, "f64": -1.7e308}


class Rescaling:
    """Weights are taken against the maximum raised to a finite number, so that a tile of -inf alone gives zeros."""

    def __init__(self, online: Online) -> None:
        self.online = online
        self.top: Load
        self.previous: Load
        self.shift: Load  # what stands for the maximum inside the loop
        self.factor: Load

    def before_maximum(self, lowering: VectorLowering, slot: int) -> None:
        rows = lowering.statement(self.online.start, slot)
        self.top = rows.result_buffer()
        self.previous = rows.extra(_finite(self.top))

    def after_maximum(self, lowering: VectorLowering, slot: int) -> None:
        rows, dtype = lowering.statement(self.online.start, slot), self.top.dtype
        self.shift = rows.extra(_finite(self.top), lasting=True)
        fall = rows.extra(Op("sub", (self.previous, self.shift), dtype))
        if self.online.scale != 1:
            fall = rows.extra(Op("mul", (fall, Const(self.online.scale, dtype)), dtype))
        self.factor = rows.extra(Op("exp", (fall,), dtype), lasting=True)

    def rescale(self, lowering: VectorLowering, fill: int, slot: int, addend: Load | None = None) -> None:
        """The sum that the statement `fill` starts; then add what the cube made of this tile."""
        elements = lowering.statement(fill, slot)
        total = elements.result_buffer()
        elements.extra(Op("mul", (total, cast(self.factor, total.dtype)), total.dtype), total)
        if addend:
            elements.extra(Op("add", (total, addend), total.dtype), total)

    def merge(self, lowering: VectorLowering, fill: int, slot: int) -> Action:
        """How one part's sum joins that in DDR: each is weighted by how far its maximum lies below the greater."""
        elements = lowering.statement(fill, slot)
        total, dtype = elements.result_buffer(), self.top.dtype
        greater = _finite(Op("max", (self.top, _theirs(self.top)), dtype))

        def weighted(value: Load, top: Load) -> Expr:
            fall = Op("mul", (Op("sub", (top, greater), dtype), Const(self.online.scale, dtype)), dtype)
            return Op("mul", (value, cast(Op("exp", (fall,), dtype), value.dtype)), value.dtype)

        both = (weighted(total, self.top), weighted(_theirs(total), _theirs(self.top)))
        return Action(elements.member, _theirs(total), Op("add", both, total.dtype))


def _finite(value: Load | Op) -> Op:
    dtype: DType = value.dtype
    return Op("max", (value, Const(_LOWEST[dtype.name], dtype)), dtype)


def _theirs(load: Load) -> Load:
    return Load(in_ddr(load.tensor), load.subscripts, load.dtype)
