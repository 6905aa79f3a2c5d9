"""Does away with a temporary that is only copied out: a sum or a scan then works in the tensor that it goes to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from msgspec import structs

from autotile.errors import InputError
from autotile.ir.affine import Affine, constant, iterator
from autotile.ir.expr import Const, Load, Op, apply, iterators, replaced, substitute
from autotile.ir.kernel import Kernel, Statement
from autotile.polyhedral.contraction import writes_once, written_box
from autotile.polyhedral.dependences import common_depth
from autotile.rewrite.editing import Rewrite


def _copies(kernel: Kernel) -> Iterator[tuple[int, Load, list[int]]]:
    """Yield each plain copy of a temporary that is the last to use it, and the only one to write its own result.

    With it come the element that it reads, and the temporary's other users.
    """
    users: dict[str, list[int]] = defaultdict(list)
    for index, statement in enumerate(kernel.statements):
        for name in statement.tensors:
            users[name].append(index)
    for index, copy in enumerate(kernel.statements):
        source, result = copy.value, copy.write.element
        if not isinstance(source, Load) or kernel.tensors[source.tensor].role != "temporary" or not source.is_affine:
            continue
        *others, last = users[source.tensor]
        plain = all(
            s.rectangular and not s.guard and not s.ragged for s in (copy, *(kernel.statements[k] for k in others))
        )
        once = not copy.reduction and writes_once(copy)
        first, *later = users[result.tensor]
        alone = first == index and all(not common_depth(copy, kernel.statements[k]) for k in later)
        if others and last == index and plain and once and alone and not kernel.tensors[result.tensor].fractal:
            yield index, source, others


def with_sums_in_place(kernel: Kernel) -> Kernel:
    """Rewrite `s = 0; s += X[r, c]; Y[r] = s` as `Y[r] = 0; Y[r] += X[r, c]`."""
    edit = Rewrite(kernel)
    for index, source, others in _copies(kernel):
        copy, writers = kernel.statements[index], [kernel.statements[k] for k in others]
        loops = [form.plain if isinstance(form, Affine) and not form.const else None for form in source.subscripts]
        if sorted(k for k in loops if k is not None) != list(range(len(loops))) or len(loops) != len(copy.loops):
            continue
        read = structs.replace(copy, accesses=(structs.replace(copy.write, element=source),))
        whole = all(
            written_box(writer) == written_box(read) and source.tensor not in writer.inputs for writer in writers
        )
        shared = [iterator(k) for k in range(common_depth(writers[-1], copy))]
        private = whole and all(w.write.subscripts[loops.index(k.plain)] == k for w in writers for k in shared)
        if private and any(writer.reduction for writer in writers) and edit.replaced.keys().isdisjoint(others):
            for k, writer in zip(others, writers, strict=True):
                places = [writer.write.subscripts[loops.index(loop)] for loop in range(len(loops))]
                write = substitute(copy.write.element, [place for place in places if isinstance(place, Affine)])
                edit.replaced[k] = edit.rebuilt(writer, write, writer.value, writer.reduction, None)
            edit.dropped.add(index)
    return edit.finished()


def with_scans_in_place(kernel: Kernel) -> Kernel:
    """Rewrite `s = 0`, and then `s += X[t]; Y[t] = s` at each t, as `Y[t] = (Y[t - 1] if t > 0 else 0) + X[t]`."""
    edit = Rewrite(kernel)
    for index, state, others in _copies(kernel):
        copy, (fill, step) = kernel.statements[index], (kernel.statements[k] for k in (others[0], others[-1]))
        along = set(range(len(copy.loops))) - iterators(state)
        if len(others) != 2 or len(along) != 1 or (step.nest, step.domain) != (copy.nest, copy.domain):
            continue
        (t,) = along
        starts = isinstance(fill.value, Const) and not fill.reduction and written_box(fill) == written_box(step)
        own = {access.element for access in step.accesses if access.tensor == state.tensor}
        if not starts or common_depth(fill, step) > t or own != {state} or not _same_outer_loops(fill, step):
            continue
        result = copy.write.element
        earlier = substitute(result, [iterator(k) - int(k == t) for k in range(len(copy.loops))])
        before = Op(
            "select", (apply("gt", iterator(t), constant(copy.ranges[t].start)), earlier, fill.value), state.dtype
        )
        value = Op(step.reduction, (state, step.value), state.dtype) if step.reduction else step.value
        with suppress(InputError):
            value = replaced(value, {state: before})
            if value.dtype == step.value.dtype and (step.reduction != "add" or state.dtype.bits >= 32):
                edit.replaced[others[1]] = edit.rebuilt(step, result, value, None, None)
                edit.dropped |= {others[0], index}
    return edit.finished()


def _same_outer_loops(fill: Statement, step: Statement) -> bool:
    """Whether, in each iteration of the loops that they share, the two write the same elements."""
    shared = set(range(common_depth(fill, step)))
    pairs = zip(fill.write.subscripts, step.write.subscripts, strict=True)
    return all(a == b for a, b in pairs if (iterators(a) | iterators(b)) & shared)
