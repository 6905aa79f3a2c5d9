"""Which way round an operand of a product lies."""

from __future__ import annotations

from collections.abc import Sequence

from autotile.ir.affine import Affine
from autotile.ir.expr import Expr, iterators
from autotile.polyhedral.contraction import Contraction


def k_is_innermost(subscripts: Sequence[Expr], shape: Sequence[int], product: Contraction) -> bool:
    """Return whether k is an operand's contiguous loop, as the cube wants, in an array of this shape."""
    m, n, k = product.m, product.n, product.k
    *_, last = (
        index for index, size in zip(subscripts, shape, strict=True) if size > 1 or iterators(index) & {m, n, k}
    )
    steps = {loop: abs(step) for loop, step in last.terms} if isinstance(last, Affine) else {}
    return k in iterators(last) and all(steps.get(k, 1) <= steps[side] for side in (m, n) if side in steps)
