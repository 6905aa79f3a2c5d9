"""Recognises matrix products from their access maps."""

from __future__ import annotations

import itertools

from msgspec import Struct

from autotile.ir.affine import Affine
from autotile.ir.dtypes import Kind, promote
from autotile.ir.expr import Const, Expr, Load, Op, iterators
from autotile.ir.kernel import Statement


class Contraction(Struct, frozen=True):
    """`result[m, n] += left[m, k] * right[k, n]`, in any layout, for each value of any further loops."""

    left: Load
    right: Load
    m: int
    n: int
    k: int


def contraction(statement: Statement, depth: int = 0) -> Contraction | None:
    """Where several loops could play a part, the longest do. The `depth` outermost play none."""
    product = _uncast(statement.value)
    if statement.reduction != "add" or not statement.rectangular or statement.guard:
        return None
    if not isinstance(product, Op) or product.op != "mul":
        return None
    a, b = map(_uncast, product.args)
    result = statement.write.element
    if (
        not isinstance(a, Load)
        or not isinstance(b, Load)
        or a.dtype != b.dtype
        or result.tensor in (a.tensor, b.tensor)
    ):
        return None
    if not all(isinstance(s, Affine) for load in (a, b, result) for s in load.subscripts):
        return None
    in_a, in_b, in_result = map(stepped_dimensions, (a, b, result))
    if len(set(in_result.values())) < len(in_result) or None in in_result.values():
        return None

    def candidates(
        first: dict[int, int | None], second: dict[int, int | None], absent: dict[int, int | None]
    ) -> list[int]:
        return [i for i in first if i >= depth and i not in absent and None not in (first[i], second.get(i))]

    triples = [
        (m, n, k)
        for m, n, k in itertools.product(
            candidates(in_a, in_result, in_b),
            candidates(in_b, in_result, in_a),
            candidates(in_a, in_b, in_result),
        )
        if in_a[m] != in_a[k] and in_b[n] != in_b[k]
    ]
    if not triples:
        return None
    ranges = statement.ranges
    m, n, k = max(triples, key=lambda t: (len(ranges[t[0]]) * len(ranges[t[1]]) * len(ranges[t[2]]), t))
    return Contraction(a, b, m, n, k) if (in_result[m] or 0) < (in_result[n] or 0) else Contraction(b, a, n, m, k)


def looks_like_product(statement: Statement) -> bool:
    """Whether it sums a product of which two factors each have a loop that the other lacks."""
    loops = [iterators(factor) for factor in factors_of(statement.value)] if statement.reduction == "add" else []
    return any(a - b and b - a for a, b in itertools.combinations(loops, 2))


def _uncast(value: Expr) -> Expr:
    """Without the casts that lose nothing."""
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
    """Equal for statements that write the same elements, each subscript being a constant or a loop of its own."""
    indices = [index for index in statement.write.subscripts if isinstance(index, Affine)]
    loops = [index.plain for index in indices if index.terms]
    if len(indices) < len(statement.write.subscripts) or None in loops or len(set(loops)) < len(loops):
        return statement.name
    ranges = [range(1) if index.plain is None else statement.ranges[index.plain] for index in indices]
    return statement.write.tensor, [(r.start + i.const, len(r)) for r, i in zip(ranges, indices, strict=True)]


def factors_of(value: Expr) -> list[Expr]:
    inner = _uncast(value)
    if isinstance(inner, Op) and inner.op in ("mul", "neg"):
        return [*(factor for arg in inner.args for factor in factors_of(arg)), *[Affine((), -1)] * (inner.op == "neg")]
    return [inner]
