"""Keeps each step's value of a state that a product reads and the step then overwrites, as an RNN's is."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.expr import Expr, Load, iterators, rewrite
from autotile.ir.isl import box_text
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.size import box_of, length
from autotile.polyhedral.contraction import looks_like_product
from autotile.polyhedral.dependences import Analysis
from autotile.rewrite.editing import Rewrite
from autotile.rewrite.operands import MAX_GROWTH


def with_states_by_step(kernel: Kernel) -> Kernel:
    """Step t then reads `h_steps[t]` and writes `h_steps[t + 1]`, so the cube need not read what is being replaced."""
    edit = Rewrite(kernel)
    for writer in dict.fromkeys(_overwriters(edit)):
        nest, statement = edit.inside(writer, 0), kernel.statements[writer]
        state, steps = kernel.tensors[statement.write.tensor], statement.ranges[0]
        touched = {name for index in nest for name in kernel.statements[index].tensors}
        room = MAX_GROWTH * sum(math.prod(kernel.tensors[name].shape) for name in touched)
        if length(steps) * math.prod(state.shape) > room or not _in_turn(kernel, nest, state.name):
            continue
        name = edit.temporary(f"{state.name}_steps", state.dtype, (length(steps) + 1, *state.shape))
        for index in nest:
            step = iterator(0) - steps.start + (index > writer)
            changed = edit.replaced.get(index, kernel.statements[index])
            versioned = partial(rewrite, rule=partial(_at_step, state.name, name, step))
            write = _at_step(state.name, name, step + 1, changed.write.element)
            assert isinstance(write, Load)
            guard = changed.guard and versioned(changed.guard)
            edit.replaced[index] = edit.rebuilt(changed, write, versioned(changed.value), changed.reduction, guard)
        _copy_ends(edit, writer, name)
    return edit.finished()


def _at_step(state: str, versions: str, step: Affine, node: Expr) -> Expr:
    return (
        Load(versions, (step, *node.subscripts), node.dtype)
        if isinstance(node, Load) and node.tensor == state
        else node
    )


def _overwriters(edit: Rewrite) -> Iterator[int]:
    """Yield the statements that alone replace all of an earlier product's operand, at each outermost step."""
    statements, tensors = edit.kernel.statements, edit.kernel.tensors
    for index, product in enumerate(statements):
        nest = edit.inside(index, 0) if looks_like_product(product) else range(0)
        plain = all(not statements[n].ragged and statements[n].write.element.is_affine for n in nest)
        for name in product.inputs if len(nest) > 1 and plain else ():
            writers = [n for n in nest if statements[n].write.tensor == name]
            if len(writers) == 1 and writers[0] > index and not tensors[name].fractal:
                writer = statements[writers[0]]
                steps = all(statements[n].ranges[0] == writer.ranges[0] for n in nest)
                yield from writers if steps and _replaces_all(writer, tensors[name].shape) else ()


def _replaces_all(writer: Statement, shape: tuple[int, ...]) -> bool:
    loops = [k for index in writer.write.subscripts if isinstance(index, Affine) and (k := index.plain)]
    whole = sorted(loops) == list(range(1, len(writer.loops))) and [writer.ranges[k] for k in loops] == box_of(shape)
    return whole and writer.rectangular and not writer.reduction and not writer.guard and length(writer.ranges[0]) > 1


def _in_turn(kernel: Kernel, nest: range, state: str) -> bool:
    """Whether, within a step, statements up to the writer read only old values, and later ones only new values."""
    analysis = Analysis(kernel)
    within = (d for d in analysis.dependences(nest, 1, relax=False) if analysis.access(d.sink).tensor == state)
    return all(d.source.statement < d.sink.statement for d in within)


def _copy_ends(edit: Rewrite, writer: int, versions: str) -> None:
    """Fill the first step's value from the state, and give the state the last one."""
    statement = edit.kernel.statements[writer]
    state = edit.kernel.tensors[statement.write.tensor]
    places = tuple(map(iterator, range(len(state.shape))))
    loops = [statement.loops[k] for index in statement.write.subscripts for k in iterators(index)]
    where, element = ((), loops, box_text(box_of(state.shape))), Load(state.name, places, state.dtype)
    first, last = (Load(versions, (ZERO + step, *places), state.dtype) for step in (0, length(statement.ranges[0])))
    edit.put_before(writer, 0, edit.statement(f"{statement.name}_start", *where, first, element))
    later = edit.kernel.statements[edit.inside(writer, 0).stop :]
    if state.role != "temporary" or any(state.name in other.tensors for other in later):
        edit.put_after(writer, 0, edit.statement(f"{statement.name}_end", *where, element, last))
