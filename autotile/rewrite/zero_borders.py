"""Writes out the zeros at a convolution's border, where an `if` or loop bounds skip those terms.

The border means zero padding, so an infinite weight gives NaN there. The cube's staged image does that anyway.
This gives the same results on the vector unit.
"""

from __future__ import annotations

from contextlib import suppress

from msgspec import structs

from autotile.errors import InputError
from autotile.ir.conversions import unwidened
from autotile.ir.dtypes import Kind
from autotile.ir.expr import Expr, cast, combined, iterators, loads
from autotile.ir.isl import box_text
from autotile.ir.kernel import Kernel, Statement
from autotile.polyhedral.borders import border
from autotile.polyhedral.dependences import common_depth
from autotile.polyhedral.masks import shadow, zero_outside
from autotile.polyhedral.scalars import Scalars
from autotile.polyhedral.terms import may_skip_terms, terms_of
from autotile.rewrite.editing import Rewrite, without_unread


def zero_borders(kernel: Kernel) -> Kernel:
    """Return the kernel with borders padded, except where finite weights make skipping a term the same."""
    sums = [index for index, statement in enumerate(kernel.statements) if _may_have_border(statement)]
    if not sums:
        return kernel
    rewrite = Rewrite(kernel)
    for index in sums:
        with suppress(InputError):  # the result or the weights do not exist all along the border
            _pad(rewrite, index)
    padded = rewrite.finished()
    return without_unread(padded, kernel) if rewrite.replaced else padded


def _may_have_border(statement: Statement) -> bool:
    result = statement.write.element
    return result.dtype.kind >= Kind.FLOAT and result.is_affine and may_skip_terms(statement)


def _varies_with(factor: Expr, statement: Statement, scalars: Scalars) -> frozenset[int]:
    """Return the factor's loops and those in which it is written: a later step may be what computes a weight."""
    writers = (scalars.kernel.statements[w] for load in loads(factor) for w in scalars.writers.get(load.tensor, ()))
    return iterators(factor).union(range(max((common_depth(statement, writer) for writer in writers), default=0)))


def _pad(rewrite: Rewrite, index: int) -> None:
    source, context, finiteness = rewrite.kernel.statements[index], rewrite.isl, rewrite.finiteness
    if not (terms := terms_of(finiteness.scalars, index)) or not (box := context.box(terms.counted)):
        return
    counted, whole = context.set(terms.counted), context.set(box_text(box[0]))
    padding = border(context, terms.factors, source.indexing, counted).intersect(whole)
    if padding.is_empty():
        return
    padding = padding.intersect(shadow(counted, iterators(source.write.element)))
    shadows = [(factor, shadow(counted, _varies_with(factor, source, finiteness.scalars))) for factor in terms.factors]
    weights = [factor for factor, points in shadows if not points.is_disjoint(padding)]
    if (proof := finiteness.proof(weights, index)) is not None:
        rewrite.assumed_finite |= proof
        return
    domain = counted.union(padding)
    domain = whole if whole.is_subset(domain) else domain.coalesce()
    # A select is cheaper before the factor is widened.
    masked = (cast(zero_outside(unwidened(factor), points, domain), factor.dtype) for factor, points in shadows)
    value = combined("mul", masked)
    padded = rewrite.statement(
        source.name, source.nest, source.loops, str(domain), source.write.element, value, "add", source.ragged
    )
    rewrite.replaced[index] = structs.replace(padded, name=source.name, position=source.position)
