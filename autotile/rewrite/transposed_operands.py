"""Has the vector unit transpose an operand of a product, where no path into the cube can.

`C[m, n] += A[m, k] * B[k, n]` becomes `T[n, k] = B[k, n]` and `C[m, n] += A[m, k] * T[n, k]`. If B is itself computed,
fusion puts the copy in the band that computes it, and only T is stored.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping

from msgspec import structs

from autotile.ir.expr import Expr, Load, iterators, rewrite, substitute
from autotile.ir.isl import box_text
from autotile.ir.kernel import Kernel, Statement
from autotile.polyhedral.contraction import Contraction
from autotile.polyhedral.coordinates import Axis, axes_of, nest_over
from autotile.polyhedral.orientation import k_is_innermost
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
    copies: _Copies | None = None
    for index, statement in enumerate(kernel.statements):
        if not cube or not (product := on_cube(statement)):
            continue
        swaps: dict[Expr, Load] = {}
        for load, memory in ((product.left, cube.left), (product.right, cube.right)):
            path = target.between(cube.staging, memory)
            assert path
            shape = kernel.tensors[load.tensor].shape
            if not path.can_transpose(load.dtype.name) and not k_is_innermost(load.subscripts, shape, product):
                copies = copies or _Copies(kernel)
                swaps[load] = copies.transposed(index, load, product.k)
        if copies and swaps:
            copies.edits.replaced[index] = _reading(statement, swaps)
    return copies.edits.finished() if copies else kernel


def _reading(statement: Statement, swaps: Mapping[Expr, Load]) -> Statement:
    accesses = tuple(structs.replace(a, element=swaps.get(a.element, a.element)) for a in statement.accesses)
    value = rewrite(statement.value, lambda node: swaps.get(node, node))
    return structs.replace(statement, value=value, accesses=accesses)


class _Copies:
    def __init__(self, kernel: Kernel) -> None:
        self.statements, self.edits = kernel.statements, Rewrite(kernel)
        self._made: dict[object, str] = {}  # so that products in one loop share a copy

    def transposed(self, index: int, load: Load, k: int) -> Load:
        """The same element of a copy whose last axis is the loop k."""
        product = self.statements[index]
        depth = next(d for d in itertools.count() if not self._written_inside(load.tensor, index, d))
        axes = self._axes(product, load, k, depth)
        element = Load(load.tensor, tuple(axis.subscript for axis in axes), load.dtype)
        inner, places = nest_over(axes, product.ranges, depth)
        value, write = substitute(load, places), substitute(element, places)
        box = [*product.ranges[:depth], *(range(len(axis.values)) for axis in inner)]
        key = (self.edits.inside(index, depth)[0], depth, value, write, *box)
        if key not in self._made:
            shape = [len(axis.values) for axis in axes]
            name = self._made[key] = self.edits.temporary(f"{load.tensor}_transposed", load.dtype, shape)
            # Its loops have names of their own, so that pins for the product's tiles leave it alone.
            loops = [*product.loops[:depth], *(f"{product.loops[axis.longest]}_t" for axis in inner)]
            ragged = [bound.renumbered(places) for bound in product.ragged if bound.loop < depth]
            write = structs.replace(write, tensor=name)
            copy = self.edits.statement(
                f"{product.name}_transposed", product.nest[:depth], loops, box_text(box), write, value, ragged=ragged
            )
            self.edits.put_before(index, depth, copy)
        return structs.replace(element, tensor=self._made[key])

    def _written_inside(self, tensor: str, index: int, depth: int) -> bool:
        return any(self.statements[other].write.tensor == tensor for other in self.edits.inside(index, depth))

    def _axes(self, product: Statement, load: Load, k: int, depth: int) -> list[Axis]:
        """Return the copy's axes, with k last. Each iteration of the loops around it gets a slice, to stay parallel."""
        around = [Axis({loop: 1}, product.ranges[loop], loop) for loop in range(depth) if loop not in iterators(load)]
        axes = axes_of(load, product.ranges, depth)
        if any(len(axis.weights) > 1 and abs(axis.weights.get(k, 1)) > 1 for axis in axes):
            axes = [Axis({loop: 1}, product.ranges[loop], loop) for axis in axes for loop in axis.weights]
        return [*around, *sorted(axes, key=lambda axis: k in axis.weights)]
