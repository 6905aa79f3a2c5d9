"""Lets products reach DDR without a temporary between: paged operands on the way in, atomic sums on the way out."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from msgspec import structs

from autotile.ir.expr import loads
from autotile.ir.kernel import Kernel, Statement
from autotile.polyhedral.contraction import is_zero_fill, looks_like_product
from autotile.polyhedral.dependences import common_depth
from autotile.polyhedral.pages import pages_of
from autotile.rewrite.editing import Rewrite, without_unread
from autotile.rewrite.scatters import with_atomic


def may_read_pages(kernel: Kernel) -> bool:
    gathers = any(not access.element.is_affine for statement in kernel.statements for access in statement.accesses)
    return gathers and any(map(looks_like_product, kernel.statements))


def with_paged_operands(kernel: Kernel) -> Kernel:
    """Mark each product with an operand that a table of pages gives, where both are inputs."""
    edit = Rewrite(kernel)
    for index, statement in enumerate(kernel.statements):
        if looks_like_product(statement) and not statement.guard:
            value = edit.finiteness.scalars.expanded(statement.value, index)
            paged = [load for load in loads(value) if not load.is_affine]
            inputs = all(kernel.tensors[each.tensor].role == "input" for load in paged for each in loads(load))
            if paged and inputs and all(pages_of(load.subscripts) for load in paged):
                marked = structs.replace(statement, paged=True)
                edit.replaced[index] = edit.rebuilt(marked, statement.write.element, value, "add", None)
    return kernel if not edit.replaced else without_unread(edit.finished(), kernel)


def crossing_sums(kernel: Kernel) -> Iterator[tuple[int, int, frozenset[int]]]:
    """Yield two products that share loops, and those outer ones that the first sums over and that index the second.

    The second sums over an inner loop that indexes the first, so only one of the two can finish on chip.
    """
    products = [(n, statement) for n, statement in enumerate(kernel.statements) if looks_like_product(statement)]
    for _, nest in itertools.groupby(products, lambda pair: pair[1].nest[:2]):
        for (n, first), (other, second) in itertools.permutations(list(nest), 2):
            shared = set(range(common_depth(first, second)))
            outer, inner = first.reduced & second.indexing & shared, second.reduced & first.indexing & shared
            if outer and inner and max(outer) < min(inner):
                yield n, other, outer


def with_atomic_products(kernel: Kernel, wanted: Callable[[Statement], bool]) -> Kernel:
    """Let the first of two crossing sums leave each tile by an atomic store, as attention's backward pass does.

    The second leaves so too, once it is finished, if it adds to what its tensor holds.
    """
    statements, chosen = kernel.statements, dict[int, frozenset[int]]()
    for first, second, loops in crossing_sums(kernel):
        if wanted(statements[first]) and wanted(statements[second]):
            chosen[first], name = loops, statements[second].write.tensor
            before = next((s for s in reversed(statements[:second]) if name in s.tensors), None)
            if not (before and is_zero_fill(before) and before.nest[:1] == statements[second].nest[:1]):
                chosen.setdefault(second, frozenset())
    return with_atomic(kernel, chosen)
