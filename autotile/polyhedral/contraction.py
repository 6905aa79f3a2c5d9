"""Recognises matrix products from their access maps."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import reduce

from msgspec import Struct, structs

from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.builder import KernelBuilder, unique
from autotile.ir.dtypes import promote
from autotile.ir.expr import Const, Expr, Load, Op, apply, cast, iterators, substitute, walk
from autotile.ir.isl import box_constraints, set_text
from autotile.ir.kernel import Kernel, Statement, Tensor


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
    in_a, in_b, in_result = map(_dimensions, (a, b, result))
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
    loops = [iterators(factor) for factor in _factors(statement.value)] if statement.reduction == "add" else []
    return any(a - b and b - a for a, b in itertools.combinations(loops, 2))


def _uncast(value: Expr) -> Expr:
    """Without the casts that lose nothing."""
    while isinstance(value, Op) and value.op == "cast" and promote(value.args[0].dtype, value.dtype) == value.dtype:
        value = value.args[0]
    return value


def _dimensions(load: Load) -> dict[int, int | None]:
    """For each iterator, the one dimension that it steps through by 1, or None if it does anything else."""
    found: dict[int, int | None] = {}
    for dim, index in enumerate(load.subscripts):
        steps = dict(index.terms) if isinstance(index, Affine) and index.linear else {}
        found |= {k: dim if steps.get(k) == 1 and k not in found else None for k in sorted(iterators(index))}
    return found


def is_zero_fill(statement: Statement) -> bool:
    zero = isinstance(statement.value, Const) and statement.value.value == 0
    return zero and statement.rectangular and statement.write.exact and statement.reduction is None


def start_products_at_zero(kernel: Kernel, wanted: Callable[[Statement], bool]) -> Kernel:
    """Rewrite `C += alpha A B` as `P = 0; P += A B; C += alpha P`: a cube starts from zero, and has no scale."""
    last: dict[str, int] = {}  # the latest statement to touch each tensor
    written = {statement.write.tensor for statement in kernel.statements}
    late = []
    from_zero: set[int] = set()
    for index, statement in enumerate(kernel.statements):
        bare, scales = _unscaled(statement, written)
        if wanted(bare):
            previous = last.get(statement.write.tensor, index)
            before = kernel.statements[previous]
            continues = previous in from_zero and before.nest == statement.nest
            if (continues or is_zero_fill(before)) and written_box(before) == written_box(statement) and not scales:
                from_zero.add(index)
            else:
                late.append(index)
        last |= dict.fromkeys((access.tensor for access in statement.accesses), index)
    if not late:
        return kernel

    builder = KernelBuilder()
    builder.tensors = dict(kernel.tensors)
    loop_ids = itertools.count(1 + max(loop for statement in kernel.statements for loop in statement.nest))
    slots = [[statement] for statement in kernel.statements]
    for index in late:
        statement, scales = _unscaled(kernel.statements[index], written)
        result = statement.write.element
        kept = _dimensions(result)
        for depth in (k for k in range(len(statement.loops)) if k not in kept):
            inside = [i for i, s in enumerate(kernel.statements) if s.nest[: depth + 1] == statement.nest[: depth + 1]]
            if not any(a.tensor == result.tensor for i in inside if i != index for a in kernel.statements[i].accesses):
                break
        else:
            continue
        name = unique(f"{result.tensor}_product", builder.tensors)
        builder.declare(Tensor(name, result.dtype, kernel.tensors[result.tensor].shape, "temporary"))
        partial = structs.replace(result, tensor=name)
        scaled = reduce(lambda a, b: apply("mul", a, b), scales, cast(partial, result.dtype))
        own = [k for k in range(len(statement.loops)) if k < depth or k in kept]
        places = [iterator(own.index(k)) if k in own else ZERO for k in range(len(statement.loops))]
        domain = set_text(len(own), box_constraints(statement.ranges[k] for k in own))
        for suffix, write, value, reduction in (
            ("zero", partial, ZERO, None),
            ("add", result, scaled, "add"),
        ):
            nest = [*statement.nest[:depth], *itertools.islice(loop_ids, len(own) - depth)]
            builder.add(
                [statement.loops[k] for k in own],
                nest,
                domain,
                substitute(write, places),
                substitute(value, places),
                reduction=reduction,
                name=f"{statement.name}_{suffix}",
            )
        accesses = (*statement.accesses[:-1], structs.replace(statement.write, element=partial))
        slots[index][slots[index].index(kernel.statements[index])] = structs.replace(statement, accesses=accesses)
        slots[inside[0]].insert(0, builder.statements[-2])
        slots[inside[-1]].append(builder.statements[-1])
    return structs.replace(kernel, tensors=builder.tensors, statements=tuple(itertools.chain(*slots)))


def written_box(statement: Statement) -> object:
    """Equal for statements that write the same elements, each subscript being a constant or a loop of its own."""
    indices = [index for index in statement.write.subscripts if isinstance(index, Affine)]
    loops = [index.plain for index in indices if index.terms]
    if len(indices) < len(statement.write.subscripts) or None in loops or len(set(loops)) < len(loops):
        return statement.name
    ranges = [range(1) if index.plain is None else statement.ranges[index.plain] for index in indices]
    return statement.write.tensor, [(r.start + i.const, len(r)) for r, i in zip(ranges, indices, strict=True)]


def _factors(value: Expr) -> list[Expr]:
    inner = _uncast(value)
    if isinstance(inner, Op) and inner.op in ("mul", "neg"):
        return [*(factor for arg in inner.args for factor in _factors(arg)), *[Affine((), -1)] * (inner.op == "neg")]
    return [inner]


def _unscaled(statement: Statement, written: set[str]) -> tuple[Statement, list[Expr]]:
    """`C += alpha A B` as `C += A B`, and the factors that can wait until the sum is done."""
    reduced = set(range(len(statement.loops))) - iterators(statement.write.element)
    factors = _factors(statement.value) if statement.reduction == "add" else []
    varying = [factor for factor in factors if iterators(factor) & reduced]
    scales = [factor for factor in factors if factor not in varying]
    stable = not any(isinstance(node, Load) and node.tensor in written for scale in scales for node in walk(scale))
    if len(varying) != 2 or not scales or not stable or not all(isinstance(factor, Load) for factor in varying):
        return statement, []
    value = apply("mul", *(cast(factor, statement.write.element.dtype) for factor in varying))
    accesses = (*(a for a in statement.accesses[:-1] if a.element in varying), statement.write)
    return structs.replace(statement, value=value, accesses=accesses), scales
