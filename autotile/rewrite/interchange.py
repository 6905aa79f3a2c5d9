"""Moves a loop that must run in order outside those that need not, so that all within it can go to the cores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby, islice

from msgspec import structs

from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.expr import Load, substitute
from autotile.ir.isl import box_text
from autotile.ir.kernel import Kernel, Statement, relation_text
from autotile.ir.size import length
from autotile.polyhedral.contraction import looks_like_product, one_to_one
from autotile.polyhedral.dependences import Analysis, common_depth
from autotile.rewrite.editing import Rewrite, unused_loop_ids


def with_ordered_loops_outside(kernel: Kernel) -> Kernel:
    edit, analysis = Rewrite(kernel), Analysis(kernel)
    for nest in _nests(dict(enumerate(kernel.statements)), 0):
        if not any(statement.ragged for statement in nest.values()):
            first = overlapping_loops(*nest.values()) if len(nest) == 1 else _carrying_loop(analysis, list(nest))
            if first != list(range(len(first))):
                edit.replaced |= {index: _led_by(edit, statement, first) for index, statement in nest.items()}
    return edit.finished()


def with_recurrences_apart(kernel: Kernel) -> Kernel:
    """Give a recurrence through a product a loop nest of its own, where the loops around it are parallel."""
    edit, ids = Rewrite(kernel), unused_loop_ids(kernel)
    for nest in _nests(dict(enumerate(kernel.statements)), 0):
        shared = common_depth(nest[min(nest)], nest[max(nest)])
        parts = _nests(nest, shared)
        if len(parts) == 1 or not any(map(_feeds_back, parts)) or any(each.ragged for each in nest.values()):
            continue
        dependences = Analysis(kernel).dependences(list(nest), relax=False)
        if all(d.conflict.aligned(k, k) for d in dependences for k in range(shared)):
            for part in parts:
                own = tuple(islice(ids, shared))
                edit.replaced |= {n: structs.replace(s, nest=own + s.nest[shared:]) for n, s in part.items()}
    return edit.finished()


def _nests(statements: Mapping[int, Statement], depth: int) -> list[dict[int, Statement]]:
    """Return the runs of statements that share their loop at that depth. One that has no such loop stands alone."""
    return [dict(run) for _, run in groupby(statements.items(), lambda pair: pair[1].nest[depth:][:1] or pair[0])]


def _feeds_back(statements: Mapping[int, Statement]) -> bool:
    """Whether they have a product, and one of them reads what a later one writes."""
    writers = {statement.write.tensor: index for index, statement in statements.items()}
    back = any(writers.get(name, -1) > index for index, statement in statements.items() for name in statement.inputs)
    return back and any(map(looks_like_product, statements.values()))


def with_dense_products(kernel: Kernel) -> Kernel:
    """Sum a product into `Y[2 * t + r]` as `P[t, r]`, which the cube can write, and then add that to Y (col2im)."""
    edit = Rewrite(kernel)
    for index, statement in enumerate(kernel.statements):
        plain = statement.rectangular and not statement.guard and not statement.ragged and statement.reduced
        if not (plain and looks_like_product(statement) and overlapping_loops(statement)):
            continue
        if len(edit.inside(index, 0)) > 1:
            continue
        kept, result = sorted(statement.indexing), statement.write.element
        ranges, loops = [statement.ranges[k] for k in kept], [statement.loops[k] for k in kept]
        dims = list(dict.fromkeys([*overlapping_loops(statement), *kept]))  # each pass of the fold reads one plane
        name = edit.temporary(f"{result.tensor}_terms", result.dtype, [length(statement.ranges[k]) for k in dims])
        terms = Load(name, tuple(iterator(k) - statement.ranges[k].start for k in dims), result.dtype)
        places = [iterator(kept.index(k)) if k in kept else ZERO for k in range(len(statement.loops))]
        where, outside = ((), loops, box_text(ranges)), substitute(terms, places)
        edit.put_before(index, 0, edit.statement(f"{statement.name}_clear", *where, outside, ZERO))
        edit.replaced[index] = edit.rebuilt(statement, terms, statement.value, "add", None)
        fold = edit.statement(f"{statement.name}_fold", *where, substitute(result, places), outside, "add")
        edit.put_after(index, 0, structs.replace(fold, position=statement.position))
    return edit.finished()


def overlapping_loops(statement: Statement) -> list[int]:
    """Return the short loops by which a reduction into `Y[2 * t + r]` meets its own results. Its order is free."""
    linear = all(isinstance(index, Affine) and index.linear for index in statement.write.subscripts)
    if not statement.reduction or not linear or statement.write.tensor in statement.inputs:
        return []
    found: list[int] = []
    for index in statement.write.subscripts:
        assert isinstance(index, Affine)
        element = structs.replace(statement.write.element, subscripts=(index,))
        if not one_to_one(structs.replace(statement, accesses=(structs.replace(statement.write, element=element),))):
            found += sorted(index.iterators, key=lambda k: (length(statement.ranges[k]), -k))[:-1]
    return sorted(set(found))


def _carrying_loop(analysis: Analysis, indices: Sequence[int]) -> list[int]:
    """Return the outermost loop that carries a recurrence through a product, which no one band can run."""
    statements = [analysis.statements[index] for index in indices]
    shared = common_depth(statements[0], statements[-1])
    if not any(map(looks_like_product, statements)) or not _may_carry(statements, shared):
        return []
    dependences = analysis.dependences(indices, relax=False)
    return [k for k in range(shared) if not all(d.conflict.aligned(k, k) for d in dependences)][:1]


def _may_carry(statements: Sequence[Statement], shared: int) -> bool:
    """A quick test: some tensor that they write does not keep to one place for each iteration of the shared loops."""
    written = {statement.write.tensor for statement in statements}
    accesses = (access for statement in statements for access in statement.accesses if access.tensor in written)
    return any(not set(map(iterator, range(shared))) <= set(access.subscripts) for access in accesses)


def _led_by(edit: Rewrite, statement: Statement, first: Sequence[int]) -> Statement:
    order = [*first, *(k for k in range(len(statement.loops)) if k not in first)]
    moved = edit.isl.map(relation_text(len(order), [iterator(k) for k in order]))
    statement = structs.replace(
        statement,
        loops=tuple(statement.loops[k] for k in order),
        nest=tuple(statement.nest[k] for k in order),
        domain=str(edit.isl.set(statement.domain).apply(moved).coalesce()),
    )
    return edit.mapped(statement, partial(substitute, indices=[iterator(order.index(k)) for k in range(len(order))]))
