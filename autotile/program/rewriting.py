"""Brings a kernel into the form in which it is planned. A Mapping names the rewrites that are a matter of choice."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

from autotile.errors import check_known
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.promises import with_distinct_indices
from autotile.polyhedral.dependences import Analysis
from autotile.program.cube_match import cube_product
from autotile.program.respelling import RESPELLINGS, respelled
from autotile.rewrite.direct_products import with_atomic_products, with_paged_operands
from autotile.rewrite.guards import as_guards
from autotile.rewrite.isolation import start_products_at_zero
from autotile.rewrite.operands import break_even, stage_operands
from autotile.rewrite.scatters import SCATTERS
from autotile.rewrite.transposed_operands import transpose_operands
from autotile.rewrite.triangles import with_supports
from autotile.rewrite.vector_types import with_vector_types
from autotile.rewrite.wide_sums import with_wide_sums
from autotile.rewrite.zero_borders import zero_borders
from autotile.targets.schema import Target

GUARD_RAGGED = "guard_ragged_loops"
STAGE = "stage_operands"  # of the sums that plainly gain from the cube
STAGE_ALL = "stage_all_operands"
PAGES, ATOMIC_PRODUCTS = "paged_operands", "atomic_products"
START_AT_ZERO = "start_products_at_zero"
TRANSPOSE = "transpose_operands"
REWRITES = (*RESPELLINGS, GUARD_RAGGED, *SCATTERS, PAGES, STAGE, STAGE_ALL, ATOMIC_PRODUCTS, START_AT_ZERO, TRANSPOSE)


def normalise(kernel: Kernel) -> Kernel:
    """Return the kernel with what its meaning implies made explicit: wide sums, and the promises of its scatters."""
    return with_distinct_indices(with_wide_sums(kernel))


class Rewritten(Analysis):
    """The analysis of a kernel after some of the `REWRITES`. Its `rewrites` are those that changed it."""

    def __init__(self, source: Kernel, target: Target, rewrites: Collection[str], off_cube: Collection[str] = ()):
        check_known("rewrite", sorted(rewrites), REWRITES)
        self.off_cube = tuple(off_cube)

        def on_cube(statement: Statement) -> bool:
            return statement.name not in off_cube and cube_product(statement, target) is not None

        def adds_in_ddr(statement: Statement) -> bool:
            atomic = target.has_atomic("add", statement.write.element.dtype.name)
            return on_cube(statement) and atomic and len(target.drain()) == 2

        def optional(name: str, kernel: Kernel, rewrite: Callable[[Kernel], Kernel]) -> Kernel:
            changed = rewrite(kernel) if name in rewrites else kernel
            self.rewrites += () if changed is kernel else (name,)
            return changed

        self.source, kernel, self.rewrites = respelled(source, rewrites)
        kernel = optional(GUARD_RAGGED, normalise(kernel), as_guards)
        for name, scattered in SCATTERS.items():
            kernel = optional(name, kernel, partial(scattered, target=target))
        kernel = optional(PAGES, kernel, with_paged_operands)
        kernel = optional(STAGE, kernel, lambda k: stage_operands(k, on_cube, _least_products(k, target)))
        kernel = optional(STAGE_ALL, kernel, lambda k: stage_operands(k, on_cube, eager=True))
        kernel = zero_borders(kernel)
        kernel = optional(ATOMIC_PRODUCTS, kernel, lambda k: with_atomic_products(k, adds_in_ddr))
        kernel = optional(START_AT_ZERO, kernel, lambda k: start_products_at_zero(k, on_cube))
        kernel = optional(TRANSPOSE, kernel, lambda k: transpose_operands(k, target, lambda s: cube_product(s, target)))
        kernel = with_supports(kernel)
        super().__init__(with_vector_types(kernel, target, [s.name for s in kernel.statements if on_cube(s)]))


def _least_products(kernel: Kernel, target: Target) -> float:
    """The size from which a sum gains by staging. Beside an online maximum any does, since the stages add no band."""
    return 0 if target.cube and any(statement.running for statement in kernel.statements) else break_even(target)
