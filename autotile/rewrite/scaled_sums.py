"""Products that are scaled for each group of k, which may be written in every term or once for the group's sum."""

from __future__ import annotations

import math
from contextlib import suppress

from msgspec import structs

from autotile.errors import InputError
from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.conversions import unwidened
from autotile.ir.dtypes import Kind, e8m0, f32, i32, largest
from autotile.ir.expr import Expr, Load, Op, apply, cast, combined, iterators, loads, rewrite, substitute
from autotile.ir.isl import box_text
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.size import between, length, most
from autotile.polyhedral.contraction import factors_of, is_zero_fill, looks_like_product
from autotile.rewrite.editing import Rewrite


def _is_plain_sum(statement: Statement) -> bool:
    simple = statement.rectangular and not statement.guard and statement.write.tensor not in statement.inputs
    return simple and statement.reduction == "add" and statement.write.element.is_affine


def with_group_sums(kernel: Kernel) -> Kernel:
    """Rewrite `a += A[m, g, k] * B[g, k, n] * S[m, g]` as `p += A * B` over k, and then `a += p * S[m, g]`."""
    edit = Rewrite(kernel)
    for index, old in enumerate(kernel.statements):
        last, result = len(old.loops) - 1, old.write.element
        if (
            not _is_plain_sum(old)
            or len(old.reduced) < 2
            or last not in old.reduced
            or len(edit.inside(index, last)) > 1
        ):
            continue
        factors = [each for factor in factors_of(old.value) for each in exact_factors(factor)]
        operands = [factor for factor in factors if last in iterators(factor)]
        scales = [factor for factor in factors if last not in iterators(factor)]
        by_group = any(iterators(scale) & old.reduced for scale in scales)
        if len(operands) != 2 or not by_group or result.dtype != f32 or any(b.loop == last for b in old.ragged):
            continue
        integers = all(operand.dtype.kind is Kind.INT for operand in operands)
        exact = integers and math.prod(largest(each.dtype) for each in operands) * most(
            length(old.ranges[last])
        ) < largest(i32)
        dtype, outer = i32 if exact else f32, old.ranges[:last]
        term = apply("mul", *(cast(operand, dtype) for operand in operands))
        if not looks_like_product(structs.replace(old, value=term)):
            continue
        own = [k for k in range(last) if all(bound.consecutive != k for bound in old.ragged)]
        name = edit.temporary(f"{result.tensor}_group", dtype, [length(outer[k]) for k in own])
        group = Load(name, tuple(iterator(k) - outer[k].start for k in own), dtype)
        where = (old.nest[:last], old.loops[:last], box_text(outer))
        scaled = combined("mul", [cast(group, f32), *(cast(scale, f32) for scale in scales)])
        edit.put_before(index, last, edit.statement(f"{old.name}_zero", *where, group, ZERO, ragged=old.ragged))
        edit.replaced[index] = edit.rebuilt(old, group, term, "add", None)
        edit.put_after(index, last, edit.statement(f"{old.name}_scale", *where, result, scaled, "add", old.ragged))
    return edit.finished()


def exact_factors(value: Expr) -> list[Expr]:
    """Return the factors of a converted product of integers, if it cannot wrap around. Otherwise return the value."""
    match value:
        case Op("cast", (Op("mul", args, dtype),)) if dtype.kind is Kind.INT:
            factors = list(map(unwidened, args))
            if math.prod(largest(factor.dtype) for factor in factors) < largest(dtype):
                return factors
    return [value]


def with_scaled_terms(kernel: Kernel) -> Kernel:
    """Undo `with_group_sums`, over one loop, where the scales are the powers of two that a cube can apply itself."""
    edit, statements = Rewrite(kernel), kernel.statements
    for index, (fill, product, total) in enumerate(zip(statements, statements[1:], statements[2:], strict=False), 1):
        group, g = product.write.element, len(total.loops) - 1
        scales = [factor for factor in factors_of(total.value) if factor != group]
        if (len(scales), len(factors_of(total.value))) != (2, 3) or not all(
            isinstance(scale, Load) and scale.dtype == e8m0 for scale in scales
        ):
            continue
        alone = [n for n, s in enumerate(statements) if group.tensor in s.tensors] == [*edit.inside(index, g)]
        nested = fill.nest == total.nest == product.nest[:-1] and len(edit.inside(index, g)) == 3
        private = kernel.tensors[group.tensor].role == "temporary" and fill.write.element == group
        sums = _is_plain_sum(product) and _is_plain_sum(total) and product.reduced == {g + 1} and g in total.reduced
        alike = fill.rectangular and fill.ranges == total.ranges == product.ranges[:-1]
        if not (alone and nested and private and sums and alike and is_zero_fill(fill)):
            continue
        groups, steps = product.ranges[g:]
        if not isinstance(steps, range):  # a division by a size is not affine
            continue
        if groups.start or steps.start or group.dtype != f32 or any(bound.loop >= g for bound in product.ragged):
            continue
        places = [*map(iterator, range(g)), iterator(g) // len(steps), iterator(g) % len(steps)]
        factors: list[Expr] = [substitute(each, places) for each in (*factors_of(product.value), *scales)]
        merged = structs.replace(
            product,
            loops=(*product.loops[:g], product.loops[-1]),
            nest=total.nest,
            domain=box_text([*product.ranges[:g], between(0, length(groups) * len(steps))]),
        )
        if all(form.linear for each in factors[:-2] for form in _forms(each)):
            with suppress(InputError):
                value = combined("mul", [cast(factor, f32) for factor in factors])
                edit.replaced[index] = edit.rebuilt(merged, total.write.element, value, "add", None)
                edit.dropped |= {index - 1, index + 1}
    return edit.finished()


def _forms(value: Expr) -> list[Affine]:
    return [index for load in loads(value) for index in load.subscripts if isinstance(index, Affine)]


def with_groups_first(kernel: Kernel) -> Kernel:
    """Store the sums of a product's groups as `p[g, m, n]`, and not as `p[m, n, g]`, so that rows are long."""
    edit, orders = Rewrite(kernel), dict[str, list[int]]()
    for statement in filter(looks_like_product, kernel.statements):
        tensor, factors = kernel.tensors[statement.write.tensor], factors_of(statement.value)
        shared = frozenset.intersection(*map(iterators, factors))
        grouped = [bool(iterators(index)) and iterators(index) <= shared for index in statement.write.subscripts]
        if tensor.role == "temporary" and not tensor.fractal and grouped[-1:] == [True] and grouped.count(False) > 1:
            order = orders.setdefault(tensor.name, sorted(range(len(grouped)), key=lambda dim: not grouped[dim]))
            edit.builder.tensors[tensor.name] = structs.replace(tensor, shape=tuple(tensor.shape[dim] for dim in order))

    def moved(node: Expr) -> Expr:
        if isinstance(node, Load) and node.tensor in orders:
            return structs.replace(node, subscripts=tuple(node.subscripts[dim] for dim in orders[node.tensor]))
        return node

    for index, statement in enumerate(kernel.statements):
        if not orders.keys().isdisjoint(statement.tensors):
            edit.replaced[index] = edit.mapped(statement, lambda value: rewrite(value, moved))
    return edit.finished()
