"""Cuts a long prefix sum into blocks that run side by side. So too a running product, maximum or minimum.

Each block is first reduced. A short scan of those totals gives what each block starts from, and then every block
runs the source's loop for itself.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import structs

from autotile.errors import InputError
from autotile.ir.affine import ZERO, iterator
from autotile.ir.builder import MAX_LOOPS
from autotile.ir.dtypes import Kind, f32, is_half
from autotile.ir.expr import Const, Expr, Load, Op, cast, identity, iterators, loads, replaced, substitute
from autotile.ir.isl import box_text
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.size import between, first_and_rest, length, most
from autotile.polyhedral.contraction import one_to_one
from autotile.rewrite.editing import Rewrite, without_unread
from autotile.rewrite.first_steps import settled
from autotile.rewrite.loop_splitting import split_loop

_SHORTEST = 512  # steps. Fewer take less time than the two bands that blocks add
_LONGEST_BLOCK = 128  # so that a tile holds enough blocks to fill the vector unit


def with_blocked_scans(kernel: Kernel, blocks: Sequence[int] = ()) -> Kernel:
    """The scan of the blocks' totals is cut in turn, if it is long.

    `blocks` has the steps of a block at each turn, for ranges of sizes. Otherwise they suit each scan's length.
    """
    tried: set[str] = set()
    for block in blocks or itertools.repeat(None):
        shortest = block + 1 if block else _SHORTEST
        if not (names := [name for name in _read_on_the_way(kernel, shortest) if name not in tried]):
            break
        tried.update(names)
        for name in names:
            with suppress(InputError):
                running = _with_running_total(kernel, _number(kernel, name), shortest)
                kernel = _blocked(running, _number(running, name), shortest, block) or kernel
    return kernel


def _number(kernel: Kernel, name: str) -> int:
    if (index := next((n for n, statement in enumerate(kernel.statements) if statement.name == name), None)) is None:
        raise InputError(f"{name} is gone")
    return index


def _read_on_the_way(kernel: Kernel, shortest: int) -> Iterator[str]:
    """Yield the steps whose result is read inside the loop that they may scan."""
    read = {(name, loop) for statement in kernel.statements for name in statement.inputs for loop in statement.nest}
    for step in (step for step in kernel.statements if _may_scan(step, shortest)):
        if step.write.tensor in step.inputs or (step.write.tensor, step.nest[max(step.reduced)]) in read:
            yield step.name


def _may_scan(step: Statement, shortest: int) -> bool:
    plain = step.rectangular and not step.ragged and not step.guard and step.write.element.is_affine
    long = any(most(length(values)) >= shortest for values in step.ranges) and len(step.loops) < MAX_LOOPS
    return plain and long and bool(step.reduced or step.write.tensor in step.inputs) and one_to_one(step)


def _with_running_total(kernel: Kernel, index: int, shortest: int) -> Kernel:
    """Rewrite `Y[v] = Y[v - 1] + X[v]`, however it starts, as `Y_total += X[v]; Y[v] = Y_total`."""
    step = kernel.statements[index]
    element, count = step.write.element, len(step.loops)
    shifted = {substitute(element, [iterator(k) - int(k == v) for k in range(count)]): v for v in step.indexing}
    earlier = next((load for load in loads(step.value) if load in shifted), None)
    if not earlier or is_half(element.dtype) or most(length(step.ranges[v := shifted[earlier]])) < shortest:
        return kernel
    if not step.indexing.issuperset(range(v, count)):
        return kernel
    edit, values = Rewrite(kernel), step.ranges[v]
    value = Op(step.reduction, (element, step.value), element.dtype) if step.reduction else step.value
    first, later = (settled(edit, value, _along(step, v, part)) for part in first_and_rest(values))
    if not isinstance(later, Op) or later.op not in ("add", "mul", "max", "min") or earlier not in later.args:
        return kernel
    term, neutral = later.args[later.args[0] == earlier], Const(identity(later.op, element.dtype), element.dtype)
    others = [n for n in edit.inside(index, v) if n != index and kernel.statements[n].write.tensor == element.tensor]
    start: Expr
    if others:  # `if v == 0: Y[v] = X[v]`, with the step under its `else`
        twin = kernel.statements[others[0]]
        before = _along(step, v, between(values.start - 1, values.start))
        alike = (twin.nest, list(twin.ranges), twin.write.element, twin.value) == (step.nest, before, element, term)
        if others not in ([index - 1], [index + 1]) or not alike or first != later or twin.guard or twin.reduction:
            return kernel
        start, values = neutral, between(values.start - 1, values.stop)
        edit.dropped.add(others[0])
    elif isinstance(first, Op) and first.op == later.op and term in first.args:
        start = first.args[first.args[0] == term]
    elif first == term:
        start = neutral
    else:
        return kernel
    written = {kernel.statements[n].write.tensor for n in edit.inside(index, v)}
    if start != earlier and any(load.tensor in written for load in loads(start)):
        return kernel
    kept = [k for k in range(count) if k != v]
    name = edit.temporary(f"{element.tensor}_total", element.dtype, [length(step.ranges[k]) for k in kept])
    total = Load(name, tuple(iterator(k) - step.ranges[k].start for k in kept), element.dtype)
    edit.put_before(index, v, _without(edit, step, v, [v], "first", total, start))
    step = structs.replace(step, domain=box_text(_along(step, v, values)))
    edit.replaced[index] = edit.rebuilt(step, total, term, later.op, None)
    store = edit.statement(f"{step.name}_store", step.nest, step.loops, step.domain, element, total)
    edit.put_after(index, count, structs.replace(store, position=step.position))
    return edit.finished()


def _along(statement: Statement, loop: int, values: range) -> list[range]:
    return [values if k == loop else each for k, each in enumerate(statement.ranges)]


def _without(
    edit: Rewrite, step: Statement, depth: int, gone: Sequence[int], suffix: str, write: Load, value: Expr
) -> Statement:
    """Return a statement over the step's loops but those that are `gone`, which take their first value."""
    kept = [k for k in range(len(step.loops)) if k not in gone]
    places = [iterator(kept.index(k)) if k in kept else ZERO + values.start for k, values in enumerate(step.ranges)]
    where = (step.nest[:depth], [step.loops[k] for k in kept], box_text([step.ranges[k] for k in kept]))
    new = edit.statement(f"{step.name}_{suffix}", *where, substitute(write, places), substitute(value, places))
    return structs.replace(new, position=step.position)


def _blocked(kernel: Kernel, index: int, shortest: int, block: int | None) -> Kernel | None:
    step = kernel.statements[index]
    if not step.reduced or most(length(values := step.ranges[v := max(step.reduced)])) < shortest:
        return None
    edit, state = Rewrite(kernel), step.write.element
    if (
        step.reduction == "mul" and state.dtype.kind >= Kind.FLOAT
    ):  # a block's product may overflow where no prefix does
        return None
    inside = [kernel.statements[n] for n in edit.inside(index, v)]
    readers = [statement for statement in inside if state.tensor in statement.inputs]
    if not readers or step in readers or sum(each.write.tensor == state.tensor for each in inside) > 1:
        return None
    if not all(s.rectangular and not s.ragged and s.ranges[v] == values and len(s.loops) < MAX_LOOPS for s in inside):
        return None
    for reader in readers:
        same = all(access.element == state for access in reader.accesses if access.tensor == state.tensor)
        if not same or any(reader.ranges[k] != step.ranges[k] for k in iterators(state)):
            return None
    term = edit.finiteness.scalars.expanded(step.value, index)
    if not _known_ahead(edit, index, v, term):
        return None
    edit.replaced[index] = edit.rebuilt(step, state, term, step.reduction, None)
    split = split_loop(edit.finished(), edit.inside(index, v), v, block or _block_length(len(values)))
    return without_unread(_with_starts(split, index, v), kernel)


def _known_ahead(edit: Rewrite, index: int, v: int, term: Expr) -> bool:
    """Whether the loop changes nothing that a term reads, but for that term's own element, after it."""
    statements = edit.kernel.statements
    step = statements[index]
    for load in loads(term):
        for n in (n for n in edit.inside(index, v) if statements[n].write.tensor == load.tensor):
            own = statements[n].write.element == load and statements[n].nest == step.nest and v in iterators(load)
            if n < index or not own or not one_to_one(statements[n]) or iterators(load) < step.indexing | {v}:
                return False
    return True


def _block_length(steps: int) -> int:
    longest = min(1 << math.isqrt(steps).bit_length(), _LONGEST_BLOCK)
    return next((block for block in range(longest, longest // 4, -8) if steps % block == 0), longest)


def _with_starts(kernel: Kernel, index: int, v: int) -> Kernel:
    """Give each block a state of its own. Loop `v` counts the blocks, and the next their steps."""
    edit, step = Rewrite(kernel), kernel.statements[index]
    state, op = step.write.element, step.reduction or ""
    dtype = f32 if is_half(state.dtype) and op == "add" else state.dtype
    shape = kernel.tensors[state.tensor].shape
    dim = next((n for n, form in enumerate(state.subscripts) if any(k > v for k in iterators(form))), len(shape))

    def by_block(suffix: str) -> Load:
        name = edit.temporary(f"{state.tensor}_{suffix}", dtype, [*shape[:dim], length(step.ranges[v]), *shape[dim:]])
        return Load(name, (*state.subscripts[:dim], iterator(v), *state.subscripts[dim:]), dtype)

    total, start, carry = by_block("block"), by_block("start"), state
    ahead = [_without(edit, step, v, [v + 1], "clear", total, Const(identity(op, dtype), dtype))]
    reduce = edit.statement(f"{step.name}_block", step.nest[:v], step.loops, step.domain, total, step.value, op)
    ahead.append(structs.replace(reduce, position=step.position))
    if dtype != state.dtype:  # reading the source's own state would round it
        carry = Load(edit.temporary(f"{state.tensor}_carry", dtype, shape), state.subscripts, dtype)
        ahead.append(_without(edit, step, v, [v, v + 1], "load", carry, state))
    begin = _without(edit, step, v, [v + 1], "start", start, carry)
    places = [ZERO if k == v + 1 else iterator(k - (k > v)) for k in range(len(step.loops))]
    parts = substitute(carry, places), substitute(total, places)
    add = edit.statement(f"{step.name}_carry", begin.nest, begin.loops, begin.domain, *parts, op)
    ahead += [begin, structs.replace(add, position=step.position)]
    if carry != state:
        ahead.append(_without(edit, step, v, [v, v + 1], "end", state, carry))
    for statement in reversed(ahead):
        edit.put_before(index, v, statement)
    seen: dict[Expr, Expr] = {state: cast(start, state.dtype)}
    for n in edit.inside(index, v):
        if state.tensor in kernel.statements[n].inputs:
            edit.replaced[n] = edit.mapped(kernel.statements[n], lambda value: replaced(value, seen))
    edit.replaced[index] = edit.rebuilt(step, start, step.value, op, None)
    return edit.finished()
