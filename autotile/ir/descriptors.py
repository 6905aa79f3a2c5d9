"""Where the elements of a tensor or a buffer lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from autotile.ir.kernel import BLOCK


class Layout(NamedTuple):
    """Row-major, or with the last two axes in blocks."""

    strides: tuple[int, ...]  # in elements
    rows: int | None = None  # of a FRACTAL_NZ matrix

    @staticmethod
    def of(shape: Sequence[int], fractal: bool = False) -> Layout:
        return Layout(tuple(math.prod(shape[k + 1 :]) for k in range(len(shape))), shape[-2] if fractal else None)

    def address(self, index: Sequence[Any]) -> Any:
        """The flat position of an element, for subscripts that are integers or arrays."""
        if self.rows is None:
            return sum(i * stride for i, stride in zip(index, self.strides, strict=True))
        *batch, row, column = index
        inside = (column // BLOCK * self.rows + row) * BLOCK + column % BLOCK
        return inside + sum(i * stride for i, stride in zip(batch, self.strides, strict=False))
