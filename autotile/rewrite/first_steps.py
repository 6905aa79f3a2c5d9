"""Moves between the two ways to start a recurrence: a statement for its first step, or a select in every step."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from msgspec import structs

from autotile.errors import InputError
from autotile.ir.affine import constant, iterator
from autotile.ir.expr import Expr, Op, apply, constraint, iterators, rewrite, substitute, walk
from autotile.ir.isl import box_text, set_text
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.size import between, first_and_rest, length
from autotile.polyhedral.contraction import one_to_one
from autotile.polyhedral.dependences import common_depth
from autotile.rewrite.editing import Rewrite


def _is_recurrent(statement: Statement) -> bool:
    plain = statement.rectangular and not (statement.reduction or statement.guard or statement.ragged)
    return plain and any(
        a.tensor == statement.write.tensor and a.element != statement.write.element for a in statement.accesses
    )


def with_first_steps_apart(kernel: Kernel) -> Kernel:
    """Give the first step a statement of its own, such as `S1_first`, where a select only tells it from the others."""
    edit = Rewrite(kernel)
    for index, statement in enumerate(kernel.statements):
        selects = (
            (n for n in walk(statement.value) if isinstance(n, Op) and n.op == "select")
            if _is_recurrent(statement)
            else ()
        )
        tests = [node.args[0] for node in selects if constraint(node.args[0]) and len(iterators(node.args[0])) == 1]
        if not tests or length(values := statement.ranges[t := min(iterators(tests[0]))]) < 2:
            continue
        parts = [[*statement.ranges[:t], part, *statement.ranges[t + 1 :]] for part in first_and_rest(values)]
        (first, rest), boxes = (settled(edit, statement.value, box) for box in parts), list(map(box_text, parts))
        if tests[0] not in walk(rest):
            write, where = statement.write.element, (statement.nest, statement.loops)
            start = edit.statement(f"{statement.name}_first", *where, boxes[0], write, first)
            edit.put_before(index, len(statement.loops), structs.replace(start, position=statement.position))
            edit.replaced[index] = edit.rebuilt(structs.replace(statement, domain=boxes[1]), write, rest, None, None)
    return edit.finished()


def settled(edit: Rewrite, value: Expr, box: Sequence[range]) -> Expr:
    """Return the value with each select replaced by its arm, if one is taken all over the box."""

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Op) or node.op != "select" or not (text := constraint(node.args[0])):
            return node
        points, holds = edit.isl.set(box_text(box)), edit.isl.set(set_text(len(box), [text]))
        return node.args[1] if points.is_subset(holds) else node.args[2] if points.is_disjoint(holds) else node

    return rewrite(value, rule)


def with_first_steps_within(kernel: Kernel) -> Kernel:
    """Make the statement that sets `Y[0]`, just before a loop that sets `Y[t]` from 1 on, a select in that loop."""
    edit = Rewrite(kernel)
    for index, step in enumerate(kernel.statements[1:], 1):
        first = kernel.statements[index - 1]
        plain = first.rectangular and not (first.reduction or first.guard or first.ragged)
        if not _is_recurrent(step) or not plain or index - 1 in edit.replaced or first.write.tensor in first.inputs:
            continue
        for t in range(common_depth(first, step), len(step.loops)):
            others = [k for k in range(len(step.loops)) if k != t]
            if [step.ranges[k] for k in others] != list(first.ranges) or len(
                edit.inside(index, common_depth(first, step))
            ) > 1:
                continue
            start, places = step.ranges[t].start - 1, [iterator(k) for k in others]
            at_start = [constant(start) if k == t else iterator(k) for k in range(len(step.loops))]
            if substitute(first.write.element, places) == substitute(step.write.element, at_start) and _only_back(
                step, t
            ):
                arms = step.value, substitute(first.value, places)
                value = Op("select", (apply("gt", iterator(t), constant(start)), *arms), step.value.dtype)
                box = box_text([between(start, r.stop) if k == t else r for k, r in enumerate(step.ranges)])
                with suppress(InputError):
                    edit.replaced[index] = edit.rebuilt(
                        structs.replace(step, domain=box), step.write.element, value, None, None
                    )
                    edit.dropped.add(index - 1)
                break
    return edit.finished()


def _only_back(step: Statement, t: int) -> bool:
    """Whether all that it reads of its result is what the step before along `t` wrote."""
    earlier = substitute(step.write.element, [iterator(k) - int(k == t) for k in range(len(step.loops))])
    return one_to_one(step) and all(a.element == earlier for a in step.accesses[:-1] if a.tensor == earlier.tensor)
