"""Where the elements of a tensor or a buffer lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from autotile.ir.kernel import BLOCK


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the stride of each axis, in elements."""
    return tuple(math.prod(shape[k + 1 :]) for k in range(len(shape)))


def flat_address(shape: Sequence[int], index: Sequence[Any], fractal: bool = False) -> Any:
    """Return an element's position, for subscripts that are integers or arrays. `fractal` means FRACTAL_NZ."""
    if not fractal:
        return sum(i * stride for i, stride in zip(index, row_major_strides(shape), strict=True))
    *batch, row, column = index
    inside = (column // BLOCK * shape[-2] + row) * BLOCK + column % BLOCK
    return inside + sum(i * stride for i, stride in zip(batch, row_major_strides(shape), strict=False))
