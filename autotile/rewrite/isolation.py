"""Rewrites a kernel so that its matrix products stand alone, in the form that a cube computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec import structs

from autotile.ir.affine import ZERO, iterator
from autotile.ir.expr import Expr, Load, apply, cast, combined, iterators, loads, substitute
from autotile.ir.isl import box_text
from autotile.ir.kernel import Kernel, Statement, relation_text
from autotile.polyhedral.contraction import factors_of, is_zero_fill, written_box
from autotile.rewrite.editing import Rewrite


def start_products_at_zero(kernel: Kernel, wanted: Callable[[Statement], bool]) -> Kernel:
    """Rewrite `C += alpha A B` as `P = 0; P += A B; C += alpha P`: a cube starts from zero, and has no scale."""
    last: dict[str, int] = {}  # the latest statement to touch each tensor
    written = {statement.write.tensor for statement in kernel.statements}
    late = []
    from_zero: set[int] = set()
    for index, statement in enumerate(kernel.statements):
        bare, scales = unscaled(statement, written)
        if wanted(bare) and statement.atomic is None:
            previous = last.get(statement.write.tensor, index)
            before = kernel.statements[previous]
            continues = previous in from_zero and before.nest == statement.nest
            if (continues or is_zero_fill(before)) and written_box(before) == written_box(statement) and not scales:
                from_zero.add(index)
            else:
                late.append(index)
        last |= dict.fromkeys(statement.tensors, index)
    if not late:
        return kernel

    rewrite = Rewrite(kernel)
    for index in late:
        bare, scales = unscaled(kernel.statements[index], written)
        proof = scaling_proof(rewrite, index, scales)
        if proof is not None and (depth := sum_depth(rewrite, index)) is not None:
            rewrite.assumed_finite |= proof
            sum_apart(rewrite, index, depth, bare, scales, bare.domain)
    return rewrite.finished()


def scaling_proof(rewrite: Rewrite, index: int, scales: Sequence[Expr]) -> frozenset[str] | None:
    """Return the promises that let these factors be applied after the sum, or None: inf times an empty sum is NaN."""
    return rewrite.finiteness.proof(scales, index) if rewrite.kernel.statements[index].may_be_empty else frozenset()


def sum_depth(rewrite: Rewrite, index: int) -> int | None:
    """The outermost reduced loop in which no other statement touches the sum."""
    statements = rewrite.kernel.statements
    result = statements[index].write.tensor
    for depth in sorted(statements[index].reduced):
        if not any(result in statements[other].tensors for other in rewrite.inside(index, depth) if other != index):
            return depth
    return None


def sum_apart(
    rewrite: Rewrite, index: int, depth: int, product: Statement, scales: Sequence[Expr], counted: str, *more: Expr
) -> None:
    """Sum `product` in a temporary, and after loop `depth` add it to the results that `counted` reaches.

    It is first scaled, and `more` terms are added to it.
    """
    result = product.write.element
    name = rewrite.temporary(f"{result.tensor}_product", result.dtype, rewrite.kernel.tensors[result.tensor].shape)
    partial = structs.replace(result, tensor=name)
    kept = sorted(product.indexing.union(range(depth)))
    places = [iterator(kept.index(k)) if k in kept else ZERO for k in range(len(product.loops))]
    box = reached = box_text([product.ranges[k] for k in kept])
    if counted != product.domain:
        projection = rewrite.isl.map(relation_text(len(places), [iterator(k) for k in kept]))
        reached = str(rewrite.isl.set(counted).apply(projection).coalesce())

    def around(suffix: str, domain: str, write: Load, value: Expr, reduction: str | None) -> Statement:
        loops, write, value = [product.loops[k] for k in kept], substitute(write, places), substitute(value, places)
        ragged = [bound.renumbered(places) for bound in product.ragged if bound.loop in kept]
        return rewrite.statement(
            f"{product.name}_{suffix}", product.nest[:depth], loops, domain, write, value, reduction, ragged
        )

    scaled = combined("add", [combined("mul", [cast(partial, result.dtype), *scales]), *more])
    zero, add = around("zero", box, partial, ZERO, None), around("add", reached, result, scaled, "add")
    accesses = (*product.accesses[:-1], structs.replace(product.write, element=partial))
    rewrite.replaced[index] = structs.replace(product, accesses=accesses)
    rewrite.put_before(index, depth, zero)
    rewrite.put_after(index, depth, add)


def unscaled(statement: Statement, written: set[str]) -> tuple[Statement, list[Expr]]:
    """Split `C += alpha A B` into the statement `C += A B` and the factors that can be applied after the sum."""
    factors = factors_of(statement.value) if statement.reduction == "add" else []
    varying = [factor for factor in factors if iterators(factor) & statement.reduced]
    scales = [factor for factor in factors if factor not in varying]
    stable = not any(load.tensor in written for scale in scales for load in loads(scale))
    if len(varying) != 2 or not scales or not stable or not all(isinstance(factor, Load) for factor in varying):
        return statement, []
    value = apply("mul", *(cast(factor, statement.write.element.dtype) for factor in varying))
    accesses = (
        *(a for a in statement.accesses[:-1] if any(a.element in loads(factor) for factor in varying)),
        statement.write,
    )
    return structs.replace(statement, value=value, accesses=accesses), scales
