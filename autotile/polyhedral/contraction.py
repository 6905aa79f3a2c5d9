"""Recognises matrix products from their access maps, and which way round their operands lie."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec import Struct, structs

from autotile.ir.affine import Affine, Floor, iterator
from autotile.ir.dtypes import Kind, e8m0, promote
from autotile.ir.expr import Const, Expr, Load, Op, iterators, loads
from autotile.ir.kernel import Statement
from autotile.ir.size import length
from autotile.polyhedral.pages import pages_of


class Contraction(Struct, frozen=True):
    """`result[m, n] += left[m, k] * right[k, n]`, in any layout, for each value of any further loops."""

    left: Load
    right: Load
    m: int
    n: int
    k: int
    rows: tuple[int, ...]  # m, and the other loops that could be m
    columns: tuple[int, ...]
    scales: tuple[Load, ...] = ()  # of the left and the right matrix, each with a value for a group of k (MX)
    group: int = 0


@lru_cache(maxsize=256)
def contraction(statement: Statement, depth: int = 0) -> Contraction | None:
    """Return the statement as a matrix product, or None if it is not one.

    Where several loops could be m, n or k, prefer those of unit stride, then the longest. The `depth` outermost loops
    are never chosen.
    """
    product = _uncast(statement.value)
    if statement.reduction != "add" or not statement.rectangular or statement.guard:
        return None
    if not isinstance(product, Op) or product.op != "mul":
        return None
    (a, b), scales = _unscaled(product)
    result = statement.write.element
    if not isinstance(a, Load) or not isinstance(b, Load) or a.dtype != b.dtype:
        return None
    if result.tensor in (a.tensor, b.tensor) or not one_to_one(statement):
        return None
    if not all(load.is_affine or (statement.paged and pages_of(load.subscripts)) for load in (a, b)):
        return None
    apart = set(range(depth)).union(*(bound.groups for bound in statement.ragged))
    in_a, in_b, in_result = (iterators(load) - apart for load in (a, b, result))
    rows, columns = tuple(sorted(in_a & in_result - in_b)), tuple(sorted(in_b & in_result - in_a))

    loaded = a, b, result

    def merit(loops: tuple[int, ...]) -> tuple[bool, int, tuple[int, ...]]:
        plain = all(is_matrix(load, loops) for load in loaded)
        return plain, math.prod(length(statement.ranges[k]) for k in loops), loops

    triples = list(itertools.product(rows, columns, sorted(in_a & in_b - in_result)))
    if not triples:
        return None
    m, n, k = max(triples, key=merit)
    place = {i: dim for dim, index in enumerate(result.subscripts) for i in iterators(index)}
    if place[m] > place[n]:
        a, b, m, n, rows, columns = b, a, n, m, columns, rows
    found = Contraction(a, b, m, n, k, rows, columns)
    return _with_scales(found, scales) if scales else found


def _unscaled(product: Op) -> tuple[Sequence[Expr], Sequence[Load]]:
    """Return the two operands of a product, and the two powers of two that scale them, if it has those."""
    factors = factors_of(product) if any(load.dtype == e8m0 for load in loads(product)) else []
    scales = [factor for factor in factors if isinstance(factor, Load) and factor.dtype == e8m0 and factor.is_affine]
    if len(factors) == 4 and len(scales) == 2:
        return [factor for factor in factors if factor not in scales], scales
    return list(map(_uncast, product.args)), ()


def _with_scales(product: Contraction, scales: Sequence[Load]) -> Contraction | None:
    """Each scale must have the loops of its operand, with `k // group` in place of k."""
    left, right = sorted(scales, key=lambda scale: product.n in iterators(scale))
    along = [index for scale in scales for index in scale.subscripts if product.k in iterators(index)]
    match along:
        case [Affine(((Floor(_, group), 1),)), _] if set(along) == {iterator(product.k) // group}:
            pairs = ((left, product.left), (right, product.right))
            alike = all(iterators(scale) == iterators(operand) for scale, operand in pairs)
            plain = is_matrix(left, [product.m]) and is_matrix(right, [product.n])
            return structs.replace(product, scales=(left, right), group=group) if alike and plain else None
    return None


def is_matrix(load: Load, loops: Iterable[int]) -> bool:
    """Return whether each of these loops that the load uses steps by 1 through a different dimension."""
    steps = stepped_dimensions(load)
    dims = [steps[k] for k in loops if k in steps]
    return None not in dims and len(set(dims)) == len(dims)


def k_is_innermost(subscripts: Sequence[Expr], shape: Sequence[int], product: Contraction) -> bool:
    """Return whether k is an operand's contiguous loop, as the cube wants, in an array of this shape."""
    m, n, k = product.m, product.n, product.k
    *_, last = (
        index for index, size in zip(subscripts, shape, strict=True) if size > 1 or iterators(index) & {m, n, k}
    )
    steps = {loop: abs(step) for loop, step in last.terms} if isinstance(last, Affine) else {}
    return k in iterators(last) and all(steps.get(k, 1) <= steps[side] for side in (m, n) if side in steps)


@lru_cache(maxsize=256)
def one_to_one(statement: Statement) -> bool:
    """Return whether different values of the loops in the written subscripts always give different elements."""
    seen: set[int] = set()
    for index in statement.write.subscripts:
        if not isinstance(index, Affine) or not index.linear or seen & index.iterators:
            return False
        seen |= index.iterators
        reach = 0
        for step, extent in sorted((abs(dict(index.terms)[k]), length(statement.ranges[k])) for k in index.iterators):
            if step <= reach and extent > 1:
                return False
            reach += step * (extent - 1)
    return True


def writes_once(statement: Statement) -> bool:
    """Return whether no two instances write the same element."""
    moving = {k for k, values in enumerate(statement.ranges) if length(values) != 1}
    return one_to_one(statement) and moving <= statement.indexing


@lru_cache(maxsize=256)
def looks_like_product(statement: Statement) -> bool:
    """Return whether the statement sums a product in which two factors each have a loop that the other lacks."""
    loops = [iterators(factor) for factor in factors_of(statement.value)] if statement.reduction == "add" else []
    return any(a - b and b - a for a, b in itertools.combinations(loops, 2))


def _uncast(value: Expr) -> Expr:
    """Return the value without its outer casts that lose nothing."""
    while isinstance(value, Op) and value.op == "cast" and promote(value.args[0].dtype, value.dtype) == value.dtype:
        if isinstance(inner := value.args[0], Op) and inner.op != "cast" and inner.dtype.kind is Kind.INT:
            break  # an integer product that wraps round before it is widened
        value = value.args[0]
    return value


def stepped_dimensions(load: Load) -> dict[int, int | None]:
    """For each iterator, the one dimension that it steps through by 1, or None if it does anything else."""
    found: dict[int, int | None] = {}
    for dim, index in enumerate(load.subscripts):
        steps = dict(index.terms) if isinstance(index, Affine) and index.linear else {}
        found |= {k: dim if steps.get(k) == 1 and k not in found else None for k in sorted(iterators(index))}
    return found


def is_zero_fill(statement: Statement) -> bool:
    zero = isinstance(statement.value, Const) and statement.value.value == 0
    return zero and statement.rectangular and statement.write.exact and statement.reduction is None


def written_box(statement: Statement) -> object:
    """Return a key that is equal for statements that write the same elements, each through one-to-one subscripts."""
    if not one_to_one(statement):
        return statement.name
    ranges, lattice = statement.ranges, []
    for index in (index for index in statement.write.subscripts if isinstance(index, Affine)):
        steps = sorted((dict(index.terms)[k], length(ranges[k])) for k in index.iterators if length(ranges[k]) != 1)
        lattice.append((index.evaluate([r.start for r in ranges]), steps))
    bounds = [bound.limits for bound in statement.ragged if bound.loop in statement.indexing]
    return statement.write.tensor, lattice, bounds


def factors_of(value: Expr) -> list[Expr]:
    inner = _uncast(value)
    if isinstance(inner, Op) and inner.op in ("mul", "neg"):
        sign = [Affine((), -1)] if inner.op == "neg" else []
        return [*(factor for arg in inner.args for factor in factors_of(arg)), *sign]
    return [inner]
