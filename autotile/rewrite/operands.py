"""Brings sums of products into the cube's form, by first computing their operands into temporaries.

A cube multiplies two plain loads of one type over a box. Whatever else a factor does, a vector band can do
beforehand, once for each element of the operand and not once for each product. Conditions become zeros in it,
if what those zeros then multiply is promised finite, or they are the border of a convolution.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce

import islpy as isl
from msgspec import Struct, structs

from autotile.errors import InputError
from autotile.ir.affine import constant, iterator
from autotile.ir.builder import unique
from autotile.ir.conversions import holds
from autotile.ir.dtypes import DTYPES, DType
from autotile.ir.expr import Expr, Load, apply, cast, combined, iterators, loads, substitute
from autotile.ir.isl import box_text
from autotile.ir.kernel import Access, Kernel, Statement
from autotile.ir.promises import OPERAND
from autotile.ir.size import length
from autotile.polyhedral.borders import border
from autotile.polyhedral.coordinates import Axis, axes_of
from autotile.polyhedral.masks import density, shadow, zero_outside
from autotile.polyhedral.terms import Terms, exactly, terms_of
from autotile.rewrite.editing import Rewrite, without_unread
from autotile.rewrite.isolation import scaling_proof, sum_apart, sum_depth, unscaled
from autotile.targets.schema import Target

MIN_REUSE = 8  # the fewest products for each element of either operand
MIN_TERMS = 16  # the fewest terms in each sum, which may now pass through DDR on its way to an epilogue
MIN_DENSITY = 1 / 8  # the least share of its box that the domain must fill: the cube multiplies whole tiles
MAX_GROWTH = 8  # the largest size of a temporary, relative to all the tensors that the statement touches

_TYPES = sorted((t for t in dict.fromkeys(DTYPES.values()) if t.bits >= 8), key=lambda t: t.bits)


def break_even(target: Target) -> float:
    """How many products the vector unit sums in the time that it takes to start two more bands.

    Those are one for the operands and one for an epilogue. A step of the sum is a product and an addition in f32.
    """
    if not target.cube:
        return math.inf
    vector = target.vector
    lanes = vector.cores * (vector.repeat_bytes or 4) / 4
    return 2 * target.barrier * lanes / max(2 * vector.cycles["binary"][1], 1)


def stage_operands(
    kernel: Kernel, wanted: Callable[[Statement], bool], least: float = 0, eager: bool = False
) -> Kernel:
    """Rewrite each sum of at least `least` products that is not `wanted` as it stands, and can be made so.

    With `eager`, even one that has few terms, fills little of its box, or uses an operand only a few times.
    """
    sums = [index for index, statement in enumerate(kernel.statements) if may_gain(statement, least)]
    written = {statement.write.tensor for statement in kernel.statements} if sums else set()
    bare = {index: unscaled(kernel.statements[index], written) for index in sums}
    sums = [
        index for index, (product, scales) in bare.items() if not wanted(product) or (scales and product.may_be_empty)
    ]
    if not sums:
        return kernel
    stager = _Stager(kernel, wanted, least, eager)
    for index in sums:
        product, scales = bare[index]
        if wanted(product) and scaling_proof(stager.rewrite, index, scales) is not None:
            continue
        with suppress(InputError):  # over the whole box, some access would lie outside its tensor
            stager.stage(index)
    staged = stager.rewrite.finished()
    return kernel if staged is kernel else without_unread(staged, kernel)


def may_gain(statement: Statement, least: float = 0) -> bool:
    if statement.reduction != "add" or len(statement.loops) < 3 or math.prod(map(length, statement.ranges)) < least:
        return False
    return statement.write.element.is_affine and len(iterators(statement.write.element)) > 1


class _Operand(Struct, frozen=True):
    value: Expr
    depth: int  # the outermost loop of the statement ahead of which it can be computed
    meets_zeros: bool = False  # whether the other operand has zeros for terms that the source skips

    @property
    def loops(self) -> frozenset[int]:
        return iterators(self.value).union(range(self.depth))


class _Stager:
    def __init__(self, kernel: Kernel, wanted: Callable[[Statement], bool], least: float, eager: bool) -> None:
        self.kernel, self.wanted, self.least, self.eager = kernel, wanted, least, eager
        self.rewrite = Rewrite(kernel)
        self.isl, self.finiteness = self.rewrite.isl, self.rewrite.finiteness
        self.scalars = self.finiteness.scalars

    def stage(self, index: int) -> None:
        source = self.kernel.statements[index]
        if not (terms := terms_of(self.scalars, index)):
            return
        parts, counted = terms
        depth, box = sum_depth(self.rewrite, index), self.isl.box(counted)
        if depth is None or box is None:
            return
        ranges, full = box
        kept = source.indexing
        scales = [f for f in parts if iterators(f) <= kept and not self.rewrite.changes(f, index, depth)]
        scales = [scale for scale in scales if scaling_proof(self.rewrite, index, [scale]) is not None]
        assumed = set(scaling_proof(self.rewrite, index, scales) or ())
        sides = two_sides([factor for factor in parts if factor not in scales], ranges)
        operands = [_Operand(value, self._outermost(value, index)) for value in sides]
        share = 1 if full else density(self.isl.set(counted), ranges)
        work = _size(ranges, range(len(ranges)))
        if not operands or work * share < self.least:
            return
        pays = max(MIN_TERMS * _size(ranges, kept), *(MIN_REUSE * _size(ranges, side.loops) for side in operands))
        if (work < pays or share < MIN_DENSITY) and not self.eager:
            return

        domain = box_text(ranges)
        write = structs.replace(source.write, domain=domain, exact=True)
        product = structs.replace(source, domain=domain, ranges=ranges, rectangular=True, guard=None, accesses=(write,))
        all_results = True
        if not full:
            self.rewrite.builder.check_bounds(write, source.loops, None)
            operands, all_results = self._masked(operands, product, terms)
        for choice in self._choices(product, operands):
            if self.wanted(_multiplying(product, [element for element, _, _ in choice])):
                break
        else:
            return
        for masked, (_, operand, axes) in zip(operands, choice, strict=True):
            if masked.meets_zeros:
                proof = self.finiteness.proof([masked.value], index)
                name = _temporary_name(operand.value, product)
                if proof is None and (axes is None or name not in self.kernel.promises.finite):
                    return
                assumed |= {name} if proof is None else proof
        product = _multiplying(product, [self._computed(index, product, *way) for way in choice])
        if scales or not all_results:
            sum_apart(self.rewrite, index, depth, product, scales, counted)
        else:
            self.rewrite.replaced[index] = product
        self.rewrite.assumed_finite |= assumed

    def _outermost(self, value: Expr, index: int) -> int:
        """Return the outermost loop ahead of which an operand can be computed. Those that bound it stay around it."""
        ragged = (bound for bound in self.kernel.statements[index].ragged if bound.loop in iterators(value))
        first = max((k + 1 for bound in ragged for k in bound.groups), default=0)
        return next(depth for depth in itertools.count(first) if not self.rewrite.changes(value, index, depth))

    def _masked(self, operands: Sequence[_Operand], product: Statement, terms: Terms) -> tuple[list[_Operand], bool]:
        """Return the operands, zeroed wherever the source does not read them, and whether it updates every result.

        There are no operands if a condition ties both operands to a reduced loop, which no zeros can express.
        """
        box, domain = self.isl.set(product.domain), self.isl.set(terms.counted)
        results = shadow(domain, iterators(product.write.element))
        shadows = [shadow(domain, operand.loops) for operand in operands]
        if not reduce(isl.Set.intersect, shadows, results).is_subset(domain):
            return [], False
        padding = border(self.isl, terms.factors, product.indexing, domain)
        skipped = box.intersect(results).subtract(padding).subtract(domain)
        masked = [
            _Operand(zero_outside(operand.value, points, box), operand.depth, not points.is_disjoint(skipped))
            for operand, points in zip(operands, shadows, strict=True)
        ]
        return masked, box.is_subset(results)

    def _choices(
        self, product: Statement, operands: Sequence[_Operand]
    ) -> Iterator[tuple[tuple[Load, _Operand, list[Axis] | None], ...]]:
        """For each operand, what the cube would read, and the axes of its temporary if it needs one.

        The narrowest types come first, and then the fewest temporaries.
        """
        result, ranges = product.write.element, product.ranges
        touched = {result.tensor} | {load.tensor for operand in operands for load in loads(operand.value)}
        room = MAX_GROWTH * sum(math.prod(self.kernel.tensors[name].shape) for name in touched)
        places = [iterator(k) if length(values) > 1 else constant(values.start) for k, values in enumerate(ranges)]

        def ways(operand: _Operand, dtype: DType, name: str) -> Iterator[tuple[Load, _Operand, list[Axis] | None]]:
            if (value := exactly(operand.value, dtype)) is None:
                return
            if isinstance(value, Load) and (value.is_affine or product.paged):
                yield value, operand, None
            value = substitute(value, places)
            axes = axes_of(value, ranges, operand.depth)
            for bound in (ragged for ragged in product.ragged if ragged.loop in iterators(value)):
                if not any(axis.weights == {bound.loop: 1} and not axis.values.start for axis in axes):
                    return  # the temporary needs that loop as it is
                lacking = bound.groups - iterators(value) - {bound.consecutive}
                axes = [*(Axis({k: 1}, ranges[k], k) for k in sorted(lacking)), *axes]
            if math.prod(length(axis.values) for axis in axes) <= room:
                element = Load(unique(name, self.kernel.tensors), tuple(axis.subscript for axis in axes), dtype)
                yield element, _Operand(value, operand.depth), axes

        for dtype in _TYPES if operands else ():
            if dtype.kind is result.dtype.kind and holds(result.dtype, dtype):
                yield from itertools.product(*map(ways, operands, (dtype, dtype), ("left", "right")))

    def _computed(
        self, index: int, product: Statement, element: Load, operand: _Operand, axes: list[Axis] | None
    ) -> Load:
        """Return the element for the cube to read. If `axes` is given, add the statement that fills its temporary."""
        if axes is None:
            return element
        names = (_temporary_name(operand.value, product), f"{product.name}_operand", "")
        return self.rewrite.precomputed(index, operand.depth, product, operand.value, axes, names)


def _temporary_name(operand: Expr, product: Statement) -> str:
    return max(loads(operand), key=lambda load: len(iterators(load)), default=product.write.element).tensor + OPERAND


def two_sides(parts: Sequence[Expr], ranges: Sequence[range]) -> list[Expr]:
    """Group the factors into two operands: around the largest, and around the largest with a loop that it lacks."""
    loops = [iterators(part) for part in parts]
    by_size = sorted(loops, key=lambda used: -_size(ranges, used))
    other = next((used for used in by_size if not used <= by_size[0]), None)
    if other is None:
        return []
    spans = sorted((by_size[0], other), key=loops.index)
    sides: tuple[list[Expr], list[Expr]] = ([], [])
    for part, used in zip(parts, loops, strict=True):
        side = spans.index(used) if used in spans else min((0, 1), key=lambda k: _size(ranges, used - spans[k]))
        sides[side].append(part)
    return [combined("mul", side) for side in sides]


def _multiplying(product: Statement, operands: Sequence[Load]) -> Statement:
    value = apply("mul", *(cast(operand, product.write.element.dtype) for operand in operands))
    reads = (Access(load, product.domain, True, False, load.is_affine) for each in operands for load in loads(each))
    return structs.replace(product, value=value, accesses=(*reads, product.write))


def _size(ranges: Sequence[range], loops: Iterable[int]) -> int:
    return math.prod(length(ranges[k]) for k in loops)
