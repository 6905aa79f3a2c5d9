"""The operations of an online softmax that no statement asks for: they keep its sums in step with the maximum."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autotile.ir.expr import Const, Load, Op, cast
from autotile.polyhedral.band import Online
from autotile.rewrite.joins import finite

if TYPE_CHECKING:
    from autotile.program.vector import VectorLowering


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
        self.previous = rows.extra(finite(self.top))

    def after_maximum(self, lowering: VectorLowering, slot: int) -> None:
        rows, dtype = lowering.statement(self.online.start, slot), self.top.dtype
        self.shift = rows.extra(finite(self.top), lasting=True)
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
