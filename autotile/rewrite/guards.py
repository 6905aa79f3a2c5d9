"""Turns ragged loops into conditions, for kernels whose tiles cannot follow the data."""

from __future__ import annotations

from msgspec import structs

from autotile.ir.affine import iterator
from autotile.ir.builder import KernelBuilder
from autotile.ir.expr import apply, combined
from autotile.ir.kernel import Kernel


def as_guards(kernel: Kernel) -> Kernel:
    """Return the kernel with each ragged loop run over its whole hull, under a condition: correct, but seldom fast."""
    builder = KernelBuilder(kernel.sizes.values())
    builder.tensors = kernel.tensors
    statements = []
    for old in kernel.statements:
        tests = [apply("le", bound.start, iterator(bound.loop)) for bound in old.ragged if bound.start]
        tests += [apply("lt", iterator(bound.loop), bound.stop) for bound in old.ragged if bound.stop]
        if tests:
            guard = combined("and", [*tests, *([old.guard] if old.guard else [])])
            where = (old.loops, old.nest, old.domain)
            builder.add(*where, old.write.element, old.value, reduction=old.reduction, guard=guard, name=old.name)
        statements.append(structs.replace(builder.statements.pop(), position=old.position) if tests else old)
    return structs.replace(kernel, statements=tuple(statements), guarded=True)
