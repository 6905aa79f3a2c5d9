"""Adds and removes loops of extent 1. With one, a product with a vector goes to the cube, and without, it does not."""

from __future__ import annotations

from functools import partial

from msgspec import structs

from autotile.ir.affine import ZERO, Affine, constant, iterator
from autotile.ir.builder import MAX_LOOPS, unique
from autotile.ir.expr import Expr, Load, iterators, loads, rewrite, substitute
from autotile.ir.isl import SET
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.size import length
from autotile.polyhedral.contraction import factors_of, looks_like_product
from autotile.rewrite.editing import Rewrite, unused_loop_ids
from autotile.rewrite.views import index_tensors


def with_vectors_as_rows(kernel: Kernel) -> Kernel:
    """Write `Y[m] += A[m, k] * V[k]` as `Y[row, m] += A[m, k] * V[row, k]`, in views of Y and V with one row."""
    products = {index: found for index, statement in enumerate(kernel.statements) if (found := _vectors(statement))}
    fixed = index_tensors(kernel) if products else set()
    fixed |= {name for name, tensor in kernel.tensors.items() if tensor.fractal or tensor.dtype.bits < 8}
    products = {index: found for index, found in products.items() if fixed.isdisjoint(v.tensor for v in found)}
    viewed, edit, ids = (
        {v.tensor for found in products.values() for v in found},
        Rewrite(kernel),
        unused_loop_ids(kernel),
    )
    for tensor in (kernel.tensors[name] for name in viewed):
        shape = (*tensor.shape[:-1], 1, tensor.shape[-1])
        edit.builder.tensors[tensor.name] = structs.replace(
            tensor, shape=shape, declared=tensor.declared or tensor.shape
        )
    name = unique("row", {loop for statement in kernel.statements for loop in statement.loops})

    def in_view(row: Affine, node: Expr) -> Expr:
        if not isinstance(node, Load) or node.tensor not in viewed:
            return node
        return Load(node.tensor, (*node.subscripts[:-1], row, node.subscripts[-1]), node.dtype)

    results = {result.tensor for result, _ in products.values()}
    for index, statement in enumerate(kernel.statements):
        depth, in_row = len(statement.loops), statement.write.tensor in results and len(statement.loops) < MAX_LOOPS
        if in_row:
            domain = str(edit.isl.set(statement.domain).add_dims(SET, 1).fix_val(SET, depth, 0))
            loops, nest = (*statement.loops, name), (*statement.nest, next(ids))
            statement = structs.replace(statement, loops=loops, nest=nest, domain=domain)
        if any(load.tensor in viewed for load in _elements(statement)):
            rule = partial(in_view, iterator(depth) if in_row else ZERO)
            edit.replaced[index] = edit.mapped(statement, partial(rewrite, rule=rule))
    return edit.finished()


def _elements(statement: Statement) -> list[Load]:
    return [
        load for value in (statement.write.element, statement.value, statement.guard or ZERO) for load in loads(value)
    ]


def _vectors(statement: Statement) -> list[Load]:
    """Return the result and the vector, if the statement multiplies a matrix by a vector."""
    factors = factors_of(statement.value) if statement.reduction == "add" and len(statement.loops) < MAX_LOOPS else []
    if len(factors) != 2 or statement.guard:
        return []
    idle = {k for k in statement.reduced if length(statement.ranges[k]) == 1}
    (vector, matrix), result = sorted(factors, key=lambda f: len(iterators(f) - idle)), statement.write.element
    read = [load for load in loads(vector) if load.is_affine and iterators(load) == iterators(vector)]
    if len(read) != 1 or not result.is_affine or {read[0].tensor, result.tensor} & {x.tensor for x in loads(matrix)}:
        return []
    own = iterators(vector) - idle
    has_sides = own - iterators(result) and iterators(result) - own
    return [result, read[0]] if has_sides and own | iterators(result) <= iterators(matrix) else []


def without_unit_loops(kernel: Kernel) -> Kernel:
    """Put its value in the place of a loop of extent 1, where that loop makes a product or a window."""
    edit = Rewrite(kernel)
    for index, statement in enumerate(kernel.statements):
        units = {k for k, values in enumerate(statement.ranges) if length(values) == 1}
        if not units or statement.ragged:
            continue
        places = [constant(values.start) if k in units else iterator(k) for k, values in enumerate(statement.ranges)]
        forms = (iterators(subscript) for access in statement.accesses for subscript in access.subscripts)
        plain = structs.replace(statement, value=substitute(statement.value, places))
        if any(form & units and form - units for form in forms) or looks_like_product(plain) < looks_like_product(
            statement
        ):
            edit.replaced[index] = edit.mapped(statement, partial(substitute, indices=places))
    return edit.finished()
