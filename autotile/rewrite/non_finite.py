"""Lets a triangular product reach the cube with no promise that its full operand is finite.

The cube would multiply that operand by the zeros beyond the triangle, and 0 times inf is NaN. So it gets 1 or -1 in
place of each inf or NaN. Two more sums of 0, 1 and -1 then tell what those elements would have added:
`S1_count` counts the terms that have one, and `S1_sign` adds up the signs of the infinite terms. With no such term
they add nothing, with signs that all agree an infinity, and otherwise NaN.
"""

from __future__ import annotations

import math
from contextlib import suppress

import islpy as isl

from autotile.errors import InputError, TooHard
from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.conversions import unwidened
from autotile.ir.dtypes import Kind, f16, f32, largest
from autotile.ir.expr import Const, Expr, Load, apply, cast, combined, iterators, literal, substitute
from autotile.ir.isl import box_text
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.size import length, most
from autotile.polyhedral.borders import border
from autotile.polyhedral.constants import Constants
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.masks import shadow, zero_outside
from autotile.polyhedral.terms import terms_of
from autotile.rewrite.editing import Rewrite
from autotile.rewrite.isolation import sum_apart, sum_depth
from autotile.rewrite.operands import may_gain, two_sides
from autotile.rewrite.triangles import has_mask

_MAX_TERMS = 1 << 24  # that f32 counts exactly


def with_non_finite_apart(kernel: Kernel) -> Kernel:
    sums = [index for index, statement in enumerate(kernel.statements) if may_gain(statement)]
    if not sums or not has_mask(kernel):
        return kernel
    edit, constants = Rewrite(kernel), Constants(Analysis(kernel))
    for index in sums:
        with suppress(InputError, TooHard), constants.isl.limited():  # an operand may not reach over the whole box
            _Product(edit, constants, index).rewrite()
    return edit.finished()


def _sign(value: Expr) -> Expr:
    """Return 1, -1 or 0 as an f16. That of a NaN is 0."""
    negative = apply("select", apply("lt", value, ZERO), Const(-1.0, f16), Const(0.0, f16))
    return apply("select", apply("gt", value, ZERO), Const(1.0, f16), negative)


def _unless_finite(value: Expr, finite: Expr, otherwise: Expr) -> Expr:
    return apply("select", apply("le", apply("abs", value), literal(largest(value.dtype))), finite, otherwise)


class _Product:
    def __init__(self, edit: Rewrite, constants: Constants, index: int) -> None:
        self.edit, self.constants, self.index, self.isl = edit, constants, index, constants.isl
        self.source = edit.kernel.statements[index]
        self.box = self.isl.set(box_text(self.source.ranges))

    def rewrite(self) -> None:
        source, terms = self.source, terms_of(self.constants.scalars, self.index)
        depth = sum_depth(self.edit, self.index)
        if not terms or depth is None or source.ragged or source.write.element.dtype.kind is not Kind.FLOAT:
            return
        counted = self.isl.set(terms.counted)
        if math.prod(most(length(source.ranges[k])) for k in source.reduced) > _MAX_TERMS or counted.is_empty():
            return
        if not border(self.isl, terms.factors, source.indexing, counted).is_disjoint(self.box):
            return  # a convolution's zeros do meet its weights
        sides = [unwidened(side) for side in two_sides(terms.factors, source.ranges)]
        for masked, full in (sides, sides[::-1]) if sides else ():
            zeros = self.constants.of(masked, self.index).get(0)
            nonzero = counted.subtract(zeros.points) if zeros else counted
            ties = shadow(nonzero, iterators(masked)).intersect(self.box).is_subset(nonzero)
            reaches = self.box.is_subset(shadow(nonzero, iterators(full))) and not self.box.is_subset(nonzero)
            if ties and reaches and self.constants.finiteness.proof([full], self.index) is None:
                self._apart(masked, full, counted, nonzero, depth)
                self.edit.assumed_finite |= zeros.promises if zeros else set()
                return

    def _apart(self, masked: Expr, full: Expr, counted: isl.Set, nonzero: isl.Set, depth: int) -> None:
        edit, source, one, zero = self.edit, self.source, Const(1.0, f16), Const(0.0, f16)
        # Whether a weight of an online softmax underflows to 0 depends on the tiles anyway.
        sign = one if self.constants.is_weight(masked, self.index) else _sign(masked)
        sums = {
            "count": (zero_outside(one, counted, self.box), _unless_finite(full, zero, one)),
            "sign": (zero_outside(sign, nonzero, self.box), _unless_finite(full, zero, _sign(full))),
        }
        stand_in = apply("select", apply("lt", full, ZERO), Const(-1.0, full.dtype), Const(1.0, full.dtype))
        dtype, write = source.write.element.dtype, source.write.element
        value = apply("mul", cast(masked, dtype), cast(_unless_finite(full, full, stand_in), dtype))
        product = edit.rebuilt(edit.within(source, str(counted)), write, value, "add", None)
        made = [self._sum(name, [factor for factor in factors if factor != one]) for name, factors in sums.items()]
        count, signs = (total for total, _, _ in made)
        agreed = apply("select", apply("eq", apply("abs", signs), count), signs, Const(0.0, f32))
        lost = apply(
            "select", apply("ge", count, literal(1.0)), apply("mul", agreed, literal(math.inf)), Const(0.0, f32)
        )
        sum_apart(edit, self.index, depth, product, [], product.domain, cast(lost, dtype))
        for _, outermost, statements in made:
            for statement in reversed(statements):
                edit.put_before(self.index, outermost, statement)

    def _sum(self, role: str, factors: list[Expr]) -> tuple[Load, int, list[Statement]]:
        """Return the element that holds the sum of a product, the loop that it can precede, and its statements."""
        edit, source = self.edit, self.source
        value = combined("mul", (cast(factor, f32) for factor in factors))
        depth = next(k for k in range(len(source.loops) + 1) if not edit.changes(value, self.index, k))
        if depth > min(source.reduced):
            raise InputError("its operands change while it is summed")
        loops = sorted(iterators(value).union(range(depth), source.reduced))
        kept = [k for k in loops if k not in source.reduced]
        name = edit.temporary(f"{source.write.tensor}_{role}", f32, [length(source.ranges[k]) for k in kept])
        total = Load(name, tuple(iterator(k) - source.ranges[k].start for k in kept), f32)

        def over(own: list[int], suffix: str, value: Expr, reduction: str | None) -> Statement:
            places: list[Affine] = [iterator(own.index(k)) if k in own else ZERO for k in range(len(source.loops))]
            names, domain = [source.loops[k] for k in own], box_text([source.ranges[k] for k in own])
            parts = substitute(total, places), substitute(value, places), reduction
            return edit.statement(f"{source.name}_{role}{suffix}", source.nest[:depth], names, domain, *parts)

        return total, depth, [over(kept, "_zero", ZERO, None), over(loops, "", value, "add")]
