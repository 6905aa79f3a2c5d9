"""Prepares sums over triangles and strips, so that a band can leave out the tiles that add nothing."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial
from itertools import pairwise, permutations

import islpy as isl
from msgspec import structs

from autotile.errors import InputError, TooHard
from autotile.ir.conversions import unwidened
from autotile.ir.expr import Const, Expr, Op, identity, iterators, rewrite, walk
from autotile.ir.isl import SET, box_text
from autotile.ir.kernel import Access, Kernel, Promises, Statement, relation_text
from autotile.ir.promises import all_finite
from autotile.polyhedral.constants import Constants
from autotile.polyhedral.contraction import is_zero_fill, looks_like_product, writes_once, written_box
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.masks import condition, shadow
from autotile.rewrite.editing import Rewrite
from autotile.rewrite.sums import with_running_maxima


def has_mask(kernel: Kernel) -> bool:
    """A quick test: whether some value is chosen by a condition on two loops, or is set in a triangle."""
    nodes = (node for statement in kernel.statements for node in walk(statement.value))
    chosen = any(isinstance(node, Op) and node.op == "select" and len(iterators(node.args[0])) > 1 for node in nodes)
    return chosen or not all(statement.rectangular for statement in kernel.statements)


def with_supports(kernel: Kernel) -> Kernel:
    """Give each reduction its `support`, if a mask makes its other terms change nothing."""
    if not has_mask(kernel):
        return kernel
    edit, constants = Rewrite(kernel), Constants(Analysis(kernel))
    for index, statement in enumerate(kernel.statements):
        if statement.reduction and statement.reduced:
            with suppress(TooHard), constants.isl.limited():
                neutral = identity(statement.reduction, statement.write.element.dtype)
                if region := constants.of(statement.value, index).get(neutral):
                    support = constants.isl.set(statement.domain).subtract(region.points).coalesce()
                    edit.replaced[index] = structs.replace(statement, support=str(support))
                    edit.assumed_finite |= region.promises
    return edit.finished()


def with_masks_as_selects(kernel: Kernel) -> Kernel:
    """Write `s = a; if j > i: s = -inf`, or the two arms of such an `if`, as `s = -inf if j > i else a`."""
    edit = Rewrite(kernel := _with_added_masks_as_selects(kernel))
    for index, (first, second) in enumerate(pairwise(kernel.statements)):
        element, depth = second.write.element, len(second.loops)
        if second.rectangular or second.reduction or first.write.element != element or index in edit.replaced:
            continue
        plain = not any(s.guard or s.ragged or element.tensor in s.inputs for s in (first, second))
        if not plain or first.nest[:depth] != second.nest or not writes_once(second) or index in edit.dropped:
            continue
        both = edit.isl.set(first.domain).project_out(SET, depth, len(first.loops) - depth)
        both = both.union(edit.isl.set(second.domain)).coalesce()
        (_, fills), test = edit.isl.box(str(both)) or ((), False), condition(edit.isl.set(second.domain), both)
        merges = first.nest == second.nest and not first.reduction
        if fills and test and len(iterators(test)) > 1 and (merges or first.rectangular):
            value = Op("select", (test, second.value, first.value if merges else element), second.value.dtype)
            whole = structs.replace(first if merges else second, domain=str(both), rectangular=True)
            edit.replaced[index + (not merges)] = edit.rebuilt(whole, element, value, None, None)
            edit.dropped.update([index + 1] if merges else [])
    return edit.finished()


def _with_added_masks_as_selects(kernel: Kernel) -> Kernel:
    """Write `a + (0 if j <= i else -inf)` as `a if j <= i else -inf`, where `a` is proved finite."""
    edit = Rewrite(kernel)

    def selected(index: int, node: Expr) -> Expr:
        for score, mask in permutations(node.args) if isinstance(node, Op) and node.op == "add" else ():
            match unwidened(mask):
                case Op("select", (test, Const(a), Const(b))) if {a, b} == {0, -math.inf} and len(iterators(test)) > 1:
                    if (proof := edit.finiteness.proof([score], index)) is not None:
                        edit.assumed_finite |= proof
                        arms = (score if arm == 0 else Const(arm, node.dtype) for arm in (a, b))
                        return Op("select", (test, *arms), node.dtype)
        return node

    for index, statement in enumerate(kernel.statements if has_mask(kernel) else ()):
        if (value := rewrite(statement.value, partial(selected, index))) != statement.value:
            edit.replaced[index] = edit.rebuilt(
                statement, statement.write.element, value, statement.reduction, statement.guard
            )
    return edit.finished()


def with_whole_results(kernel: Kernel) -> Kernel:
    """Let a product that sums into a triangle of a temporary fill all its box. Nothing reads the rest."""
    edit = Rewrite(kernel)
    for index, product in enumerate(kernel.statements):
        name = product.write.tensor
        if product.rectangular or kernel.tensors[name].role != "temporary" or not looks_like_product(product):
            continue
        first, *others = (k for k, statement in enumerate(kernel.statements) if statement.write.tensor == name)
        fill, domain, box = kernel.statements[first], edit.isl.set(product.domain), box_text(product.ranges)
        only_results = shadow(domain, product.indexing).intersect(edit.isl.set(box)).is_subset(domain)
        once = writes_once(fill) and written_box(fill) == written_box(product)
        plain = is_zero_fill(structs.replace(fill, rectangular=True)) and not (product.guard or product.ragged)
        if others == [index] and only_results and once and plain:
            with suppress(InputError):  # an operand does not reach that far
                edit.replaced |= {first: edit.within(fill, box_text(fill.ranges)), index: edit.within(product, box)}
    return edit.finished()


def without_masked_work(kernel: Kernel) -> Kernel:
    """Return the kernel with only the instances that its masks leave a use for, were all its floats finite."""
    if not has_mask(kernel):
        return kernel
    trusting = structs.replace(kernel, promises=kernel.promises | Promises(finite=all_finite(kernel)))
    edit = Rewrite(with_supports(with_running_maxima(with_masks_as_selects(trusting))))
    read: dict[str, isl.Set] = {}  # by temporary, the elements that the statements seen so far need
    for index, statement in reversed(list(enumerate(edit.kernel.statements))):
        with suppress(TooHard), edit.isl.limited():
            needed, name = edit.isl.set(statement.support or statement.domain), statement.write.tensor
            earlier = any(name in other.inputs for other in edit.kernel.statements[:index])
            if kernel.tensors[name].role == "temporary" and name in read and not earlier:
                needed = needed.intersect(read[name].apply(_relation(edit, statement, statement.write).reverse()))
            for access in statement.accesses[:-1]:
                elements = needed.intersect(edit.isl.set(access.domain)).apply(_relation(edit, statement, access))
                read[access.tensor] = read.get(access.tensor, elements).union(elements).coalesce()
            if needed.is_empty():
                edit.dropped.add(index)
            elif not edit.isl.set(statement.domain).is_subset(needed):
                edit.replaced[index] = edit.within(statement, str(needed.coalesce()))
    return edit.finished()


def _relation(edit: Rewrite, statement: Statement, access: Access) -> isl.Map:
    return edit.isl.map(relation_text(len(statement.loops), access.subscripts))
