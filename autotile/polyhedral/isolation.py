"""Rewrites a kernel so that its matrix products stand alone, in the form that a cube computes."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import reduce

from msgspec import structs

from autotile.ir.affine import ZERO, iterator
from autotile.ir.builder import KernelBuilder, unique
from autotile.ir.expr import Expr, Load, apply, cast, iterators, substitute, walk
from autotile.ir.isl import box_constraints, set_text
from autotile.ir.kernel import Kernel, Statement, Tensor
from autotile.polyhedral.contraction import factors_of, is_zero_fill, stepped_dimensions, written_box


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
        kept = stepped_dimensions(result)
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


def _unscaled(statement: Statement, written: set[str]) -> tuple[Statement, list[Expr]]:
    """`C += alpha A B` as `C += A B`, and the factors that can wait until the sum is done."""
    reduced = set(range(len(statement.loops))) - iterators(statement.write.element)
    factors = factors_of(statement.value) if statement.reduction == "add" else []
    varying = [factor for factor in factors if iterators(factor) & reduced]
    scales = [factor for factor in factors if factor not in varying]
    stable = not any(isinstance(node, Load) and node.tensor in written for scale in scales for node in walk(scale))
    if len(varying) != 2 or not scales or not stable or not all(isinstance(factor, Load) for factor in varying):
        return statement, []
    value = apply("mul", *(cast(factor, statement.write.element.dtype) for factor in varying))
    accesses = (*(a for a in statement.accesses[:-1] if a.element in varying), statement.write)
    return structs.replace(statement, value=value, accesses=accesses), scales
