"""Sums that a plan keeps in 16 bits, and contents on which they drift.

On random terms the roundings of such a sum mostly cancel. On equal terms they all lean one way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from autotile.check.arrays import numpy_type
from autotile.check.rounding import reorderable, summed_loops
from autotile.check.trial import Contents
from autotile.ir.dtypes import Kind
from autotile.ir.kernel import Tensor
from autotile.ir.tile_program import Band, Member

STRICTER = 1 / 4  # times the tolerance, on such contents: it leaves two or three units in the last place
_TERMS = (1.0, 0.09)  # the second is for sums that are exact on ones, or that overflow


def narrow_sums(band: Band) -> list[Member]:
    """Return the float sums whose result, or any buffer of it, has fewer than 32 bits."""
    narrow = {buffer.tensor for buffer in band.buffers.values() if buffer.dtype.bits < 32}
    sums = (m for m in band.members if reorderable(m.statement) and m.statement.reduction == "add")
    return [
        member
        for member in sums
        if summed_loops(member.statement)
        and (member.statement.write.tensor in narrow or member.statement.write.element.dtype.bits < 32)
    ]


def steady_contents(random: Contents) -> Iterator[Contents]:
    """Return sets of contents, in each of which all floats have one value."""

    def contents(term: float, tensor: Tensor, box: Sequence[range]) -> Any:
        if tensor.dtype.kind < Kind.FLOAT:
            return random(tensor, box)
        return np.full([len(values) for values in box], term, numpy_type(tensor.dtype))

    return (partial(contents, term) for term in _TERMS)
