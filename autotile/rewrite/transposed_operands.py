"""Has the vector unit transpose an operand of a product, where no path into the cube can.

`C[m, n] += A[m, k] * B[k, n]` becomes `T[n, k] = B[k, n]` and `C[m, n] += A[m, k] * T[n, k]`. If B is itself computed,
fusion puts the copy in the band that computes it, and only T is stored.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from msgspec import structs

from autotile.ir.expr import Expr, Load, iterators, rewrite
from autotile.ir.kernel import Kernel, Statement
from autotile.polyhedral.contraction import Contraction, k_is_innermost
from autotile.polyhedral.coordinates import Axis, axes_of
from autotile.rewrite.editing import Rewrite
from autotile.targets.schema import Target

_ROUNDS = 3  # a copy has no gaps, so copying either operand can make another loop the best k


def transpose_operands(kernel: Kernel, target: Target, on_cube: Callable[[Statement], Contraction | None]) -> Kernel:
    """Return the kernel with a transposed copy of each operand that needs one, in the products that `on_cube` finds."""
    for _ in range(_ROUNDS):
        before, kernel = kernel, _with_copies(kernel, target, on_cube)
        if kernel is before:
            break
    return kernel


def _with_copies(kernel: Kernel, target: Target, on_cube: Callable[[Statement], Contraction | None]) -> Kernel:
    cube = target.cube
    edits: Rewrite | None = None
    for index, statement in enumerate(kernel.statements):
        if not cube or not (product := on_cube(statement)):
            continue
        swaps: dict[Expr, Load] = {}
        for load, memory in ((product.left, cube.left), (product.right, cube.right)):
            path = target.between(cube.staging, memory)
            assert path
            shape = kernel.tensors[load.tensor].shape
            if not path.can_transpose(load.dtype.name) and not k_is_innermost(load.subscripts, shape, product):
                edits = edits or Rewrite(kernel)
                swaps[load] = _transposed(edits, index, load, product.k)
        if edits and swaps:
            edits.replaced[index] = _reading(statement, swaps)
    return edits.finished() if edits else kernel


def _reading(statement: Statement, swaps: Mapping[Expr, Load]) -> Statement:
    accesses = tuple(structs.replace(a, element=swaps.get(a.element, a.element)) for a in statement.accesses)
    value = rewrite(statement.value, lambda node: swaps.get(node, node))
    return structs.replace(statement, value=value, accesses=accesses)


def _transposed(edits: Rewrite, index: int, load: Load, k: int) -> Load:
    """Return the same element of a copy whose last axis is the loop k."""
    statements = edits.kernel.statements
    product, depth = statements[index], 0
    while any(statements[other].write.tensor == load.tensor for other in edits.inside(index, depth)):
        depth += 1
    user = structs.replace(product, ragged=tuple(bound for bound in product.ragged if bound.loop < depth))
    # The copy's loops have names of their own, so that pins for the product's tiles leave it alone.
    names = (f"{load.tensor}_transposed", f"{product.name}_transposed", "_t")
    return edits.precomputed(index, depth, user, load, _axes(product, load, k, depth), names)


def _axes(product: Statement, load: Load, k: int, depth: int) -> list[Axis]:
    """Return the copy's axes, with k last. Each iteration of the loops around it gets a slice, to stay parallel."""
    around = [Axis({loop: 1}, product.ranges[loop], loop) for loop in range(depth) if loop not in iterators(load)]
    axes = axes_of(load, product.ranges, depth)
    if any(len(axis.weights) > 1 and abs(axis.weights.get(k, 1)) > 1 for axis in axes):
        axes = [Axis({loop: 1}, product.ranges[loop], loop) for axis in axes for loop in axis.weights]
    return [*around, *sorted(axes, key=lambda axis: k in axis.weights)]
