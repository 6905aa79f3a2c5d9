"""Recognises matrix products from their access maps."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from msgspec import Struct, structs

from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.builder import KernelBuilder, unique
from autotile.ir.dtypes import promote
from autotile.ir.expr import Const, Expr, Load, Op, substitute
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
    if not all(isinstance(s, Affine) and s.linear for load in (a, b, result) for s in load.subscripts):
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


def _uncast(value: Expr) -> Expr:
    """Without the casts that lose nothing."""
    while isinstance(value, Op) and value.op == "cast" and promote(value.args[0].dtype, value.dtype) == value.dtype:
        value = value.args[0]
    return value


def _dimensions(load: Load) -> dict[int, int | None]:
    """For each iterator, the one dimension that it steps through by 1, or None if it does anything else."""
    found: dict[int, int | None] = {}
    for dim, index in enumerate(load.subscripts):
        for atom, coefficient in index.terms if isinstance(index, Affine) else ():
            assert isinstance(atom, int)
            found[atom] = dim if coefficient == 1 and atom not in found else None
    return found


def is_zero_fill(statement: Statement) -> bool:
    zero = isinstance(statement.value, Const) and statement.value.value == 0
    return zero and statement.rectangular and statement.write.exact and statement.reduction is None


def start_products_at_zero(kernel: Kernel, wanted: Callable[[Statement], bool]) -> Kernel:
    """Rewrite `C += A B` on a C that holds data as `P = 0; P += A B; C += P`: a cube starts from zero."""
    last: dict[str, int] = {}  # the latest statement to touch each tensor
    late = []
    from_zero: set[int] = set()
    for index, statement in enumerate(kernel.statements):
        if wanted(statement):
            previous = last.get(statement.write.tensor, index)
            before = kernel.statements[previous]
            continues = previous in from_zero and before.nest == statement.nest
            if (continues or is_zero_fill(before)) and written_box(before) == written_box(statement):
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
        statement = kernel.statements[index]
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
        own = [k for k in range(len(statement.loops)) if k < depth or k in kept]
        places = [iterator(own.index(k)) if k in own else ZERO for k in range(len(statement.loops))]
        domain = set_text(len(own), box_constraints(statement.ranges[k] for k in own))
        for suffix, write, value, reduction in (
            ("zero", partial, ZERO, None),
            ("add", result, partial, "add"),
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
        slots[index][slots[index].index(statement)] = structs.replace(statement, accesses=accesses)
        slots[inside[0]].insert(0, builder.statements[-2])
        slots[inside[-1]].append(builder.statements[-1])
    return structs.replace(kernel, tensors=builder.tensors, statements=tuple(itertools.chain(*slots)))


def written_box(statement: Statement) -> object:
    """The tensor, and the range of each subscript that is an iterator plus a constant."""
    return statement.write.tensor, [
        (statement.ranges[s.plain], s.const) if isinstance(s, Affine) and s.plain is not None else s
        for s in statement.write.subscripts
    ]
