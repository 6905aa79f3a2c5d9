"""Three ways to share out a scatter that adds, as `Y[Index[t]] += X[t]` does, although its indices may repeat.

Each works for a maximum or a minimum too. As it is written, such a scatter runs in order on one core.
"""

from __future__ import annotations

import math

from msgspec import structs

from autotile.ir.affine import Affine, iterator
from autotile.ir.builder import MAX_LOOPS, unique
from autotile.ir.dtypes import i32
from autotile.ir.expr import Const, Load, Op, apply, identity, iterators
from autotile.ir.graphs import strong_components
from autotile.ir.isl import SET, box_text, set_text
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.promises import slot
from autotile.ir.size import box_of, length, most
from autotile.polyhedral.dependences import Analysis
from autotile.rewrite.editing import Rewrite, unused_loop_ids
from autotile.rewrite.loop_splitting import split_loop
from autotile.targets.schema import Target

_MOST_COMPARED = 2048  # places. With more, comparing takes longer than a transfer for each index


def is_adding_scatter(statement: Statement) -> bool:
    scatters = not statement.write.element.is_affine and not slot(statement, statement.write)
    return bool(statement.reduction) and scatters and statement.write.tensor not in statement.inputs


def with_atomic_scatters(kernel: Kernel, target: Target) -> Kernel:
    """Let each index have a row of its own on chip, which an atomic store joins to what DDR holds."""

    def suits(statement: Statement) -> bool:
        element = statement.write.element
        forms = [index for index in element.subscripts if isinstance(index, Affine)]
        apart = all(index.plain is not None or not index.terms for index in forms)
        decided = not statement.guard or iterators(statement.guard) <= iterators(element)
        return apart and decided and target.has_atomic(statement.reduction or "", element.dtype.name)

    chosen = {n for n, statement in enumerate(kernel.statements) if is_adding_scatter(statement) and suits(statement)}
    return with_atomic(kernel, dict.fromkeys(chosen, frozenset()))


def with_atomic(kernel: Kernel, chosen: dict[int, frozenset[int]]) -> Kernel:
    """Return the kernel with these statements marked as `atomic`, but for those that lie on a dependence cycle."""
    while chosen:
        marked = (structs.replace(s, atomic=chosen.get(n, s.atomic)) for n, s in enumerate(kernel.statements))
        changed, every = structs.replace(kernel, statements=tuple(marked)), range(len(kernel.statements))
        edges = [(d.source.statement, d.sink.statement) for d in Analysis(changed).dependences(every)]
        cyclic = {n for component in strong_components(every, edges) if len(component) > 1 for n in component}
        if cyclic.isdisjoint(chosen):
            return changed
        chosen = {n: loops for n, loops in chosen.items() if n not in cyclic}
    return kernel


def with_compared_scatters(kernel: Kernel, target: Target) -> Kernel:
    """Let each place sum the terms whose index it equals. That is an ordinary reduction."""
    edit, loop_ids = Rewrite(kernel), unused_loop_ids(kernel)
    for number, old in enumerate(kernel.statements):
        element, depth = old.write.element, len(old.loops)
        dims = [dim for dim, index in enumerate(element.subscripts) if not isinstance(index, Affine)]
        if not is_adding_scatter(old) or len(dims) > 1 or depth == MAX_LOOPS:
            continue
        if most(size := kernel.tensors[element.tensor].shape[dims[0]]) > _MOST_COMPARED:
            continue
        index, place = element.subscripts[dims[0]], iterator(depth)
        hit = apply("eq", index if index.dtype.bits >= 32 else Op("cast", (index,), i32), place)
        hit = apply("and", old.guard, hit) if old.guard else hit
        neutral = Const(identity(old.reduction or "", old.value.dtype), old.value.dtype)
        places = edit.isl.set(set_text(depth + 1, [f"0 <= {place.text()} < {size}"]))
        domain = str(edit.isl.set(old.domain).add_dims(SET, 1).intersect(places))
        loops, nest = (*old.loops, unique("place", set(old.loops))), (*old.nest, next(loop_ids))
        subscripts = tuple(place if dim in dims else each for dim, each in enumerate(element.subscripts))
        write, term = structs.replace(element, subscripts=subscripts), apply("select", hit, old.value, neutral)
        new = structs.replace(old, loops=loops, nest=nest, domain=domain)
        edit.replaced[number] = edit.rebuilt(new, write, term, old.reduction, None)
    return edit.finished()


def with_private_scatters(kernel: Kernel, target: Target) -> Kernel:
    """Give each core a share of the outermost loop and a copy of the result, and then join the copies."""
    cores = target.vector.cores
    for name in [statement.name for statement in kernel.statements if is_adding_scatter(statement)]:
        index = next(n for n, statement in enumerate(kernel.statements) if statement.name == name)
        old, inside = kernel.statements[index], Rewrite(kernel).inside(index, 0)
        around = [kernel.statements[n] for n in inside]
        apart = any(isinstance(form, Affine) and 0 in form.iterators for form in old.write.subscripts)
        if not old.loops or apart or sum(old.write.tensor in each.tensors for each in around) > 1:
            continue
        if not isinstance(old.ranges[0], range):  # a share of a size is not affine
            continue
        plain = all(s.rectangular and not s.ragged and s.ranges[0] == old.ranges[0] for s in around)
        small = cores * math.prod(kernel.tensors[old.write.tensor].shape) <= math.prod(map(length, old.ranges))
        if plain and small and 1 < cores < len(old.ranges[0]) and all(len(s.loops) < MAX_LOOPS for s in around):
            kernel = _with_copies(split_loop(kernel, inside, 0, -(-len(old.ranges[0]) // cores)), index)
    return kernel


def _with_copies(kernel: Kernel, index: int) -> Kernel:
    edit, old = Rewrite(kernel), kernel.statements[index]
    element, op = old.write.element, old.reduction or ""
    shape = (len(old.ranges[0]), *kernel.tensors[element.tensor].shape)
    name = edit.temporary(f"{element.tensor}_copies", element.dtype, shape)
    copy = Load(name, tuple(map(iterator, range(len(shape)))), element.dtype)
    where = ((), ["copy", *(f"d{dim}" for dim in range(len(shape) - 1))], box_text(box_of(shape)))
    neutral, joined = (
        Const(identity(op, element.dtype), element.dtype),
        Load(element.tensor, copy.subscripts[1:], copy.dtype),
    )
    edit.put_before(index, 0, edit.statement(f"{old.name}_clear", *where, copy, neutral))
    edit.put_after(index, 0, edit.statement(f"{old.name}_join", *where, joined, copy, op))
    private = Load(name, (iterator(0), *element.subscripts), element.dtype)
    edit.replaced[index] = edit.rebuilt(old, private, old.value, op, old.guard)
    return edit.finished()


ATOMIC_SCATTERS, PRIVATE_SCATTERS = "atomic_scatters", "private_scatters"
SCATTERS = {
    ATOMIC_SCATTERS: with_atomic_scatters,
    "compared_scatters": with_compared_scatters,
    PRIVATE_SCATTERS: with_private_scatters,
}
