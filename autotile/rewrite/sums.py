"""Gives a reduction its fastest form: one product a statement, no wait for a maximum, and no order among its terms."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from msgspec import structs

from autotile.ir.conversions import unwidened
from autotile.ir.dtypes import Kind
from autotile.ir.expr import EXPONENTIALS, Const, Expr, Load, Op, loads, rewrite, walk
from autotile.ir.graphs import strong_components
from autotile.ir.kernel import Kernel
from autotile.ir.size import length
from autotile.polyhedral.contraction import looks_like_product
from autotile.polyhedral.online import is_looked_for
from autotile.rewrite.editing import Rewrite


def with_products_apart(kernel: Kernel) -> Kernel:
    """Rewrite `C += A B + D E` as `C += A B; C += D E`."""
    edit = Rewrite(kernel)
    for index, statement in enumerate(kernel.statements):
        if statement.reduction != "add" or statement.guard or statement.write.tensor in statement.inputs:
            continue
        first, *others = terms = list(_terms(statement.value))
        if others and all(looks_like_product(structs.replace(statement, value=term)) for term in terms):
            write, where = statement.write.element, (statement.nest, statement.loops, statement.domain)
            edit.replaced[index] = edit.rebuilt(statement, write, first, "add", None)
            for term in others:
                new = edit.statement(f"{statement.name}_term", *where, write, term, "add", statement.ragged)
                edit.put_after(index, len(statement.loops), structs.replace(new, position=statement.position))
    return edit.finished()


def _terms(value: Expr) -> Iterator[Expr]:
    """An integer sum that is cast may have wrapped, so it stays whole."""
    match value:
        case Op("cast", (Op("add") as inner,), dtype) if dtype.kind is inner.dtype.kind is Kind.FLOAT:
            yield from _terms(inner) if dtype.bits >= inner.dtype.bits else [value]
        case Op("add", args):
            yield from (term for arg in args for term in _terms(arg))
        case _:
            yield value


def with_running_maxima(kernel: Kernel) -> Kernel:
    """Mark each maximum that a product of exponentials follows, and each extremum whose place is then looked for.

    Fusion decides if the mark can be used.
    """
    edit = Rewrite(kernel)
    for index, statement in enumerate(kernel.statements):
        if statement.reduction == "max" and statement.write.element.dtype.kind is Kind.FLOAT and not statement.running:
            later = kernel.statements[index + 1 :]
            readers = (each for each in later if statement.write.tensor in each.inputs)
            exponential = any(isinstance(n, Op) and n.op in EXPONENTIALS for each in readers for n in walk(each.value))
            if exponential and any(map(looks_like_product, later)) and _only_in_ratios(kernel, index):
                edit.replaced[index] = structs.replace(statement, running=True)
        if not statement.running and is_looked_for(kernel.statements, index):
            edit.replaced[index] = structs.replace(statement, running=True)
    return edit.finished()


def with_unordered_reductions(kernel: Kernel) -> Kernel:
    """Mark each reduction whose result leads back to its terms, within one loop nest, as a round of top-k does."""
    edit = Rewrite(kernel)
    for _, run in itertools.groupby(enumerate(kernel.statements), lambda pair: pair[1].nest[:1] or pair[0]):
        nest = dict(run)
        numbers = {name: n for n, name in enumerate({name: 0 for s in nest.values() for name in s.tensors})}
        edges = [(numbers[name], numbers[s.write.tensor]) for s in nest.values() for name in s.inputs]
        cycles = [set(found) for found in strong_components(range(len(numbers)), edges) if len(found) > 1]
        for index, statement in nest.items():
            read, written = {numbers[name] for name in statement.inputs}, numbers[statement.write.tensor]
            inner = any(k and length(statement.ranges[k]) > 1 for k in statement.reduced)
            if inner and any(written in cycle and cycle & (read - {written}) for cycle in cycles):
                edit.replaced[index] = structs.replace(statement, unordered=True)
    return edit.finished()


def _only_in_ratios(kernel: Kernel, maximum: int) -> bool:
    """Whether the sums that a maximum weights are only divided by one another.

    Over a row of -inf the source's sums are NaN and online ones are 0, and only their ratios agree.
    """
    weighted, sums = {kernel.statements[maximum].write.tensor}, set[str]()
    for statement in kernel.statements[maximum + 1 :]:
        if not weighted.isdisjoint(statement.inputs):
            (sums if statement.reduction == "add" else weighted).add(statement.write.tensor)

    def is_sum(value: Expr) -> bool:
        return isinstance(bare := unwidened(value), Load) and bare.tensor in sums

    def hide(node: Expr) -> Expr:
        ratio = isinstance(node, Op) and node.op == "div" and all(map(is_sum, node.args))
        return Const(0.0, node.dtype) if ratio else node

    values = (each for s in kernel.statements for each in (s.value, s.guard, *s.write.subscripts) if each)
    escapes = any(load.tensor in sums for value in values for load in loads(rewrite(value, hide)))
    return not escapes and all(kernel.tensors[name].role == "temporary" for name in sums)
