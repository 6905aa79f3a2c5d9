"""Matrix products that stay on the calling thread."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_MOST_TERMS = 1 << 18  # in one call. For more, OpenBLAS wakes its threads, which then spin and gain nothing here


def multiplied(left: Floats, right: Floats) -> Floats:
    """Return `left @ right`, a few columns at a time."""
    (rows, inner), columns = left.shape, right.shape[1]
    if rows * inner * columns <= _MOST_TERMS:
        return left @ right
    if rows > columns:
        return multiplied(right.T, left.T).T
    step = max(_MOST_TERMS // (rows * inner), 1)
    result, even = np.empty((rows, columns)), columns - columns % step
    pieces, out = (matrix[:, :even].reshape(len(matrix), -1, step).transpose(1, 0, 2) for matrix in (right, result))
    np.matmul(left, pieces, out=out)
    result[:, even:] = left @ right[:, even:]
    return result
