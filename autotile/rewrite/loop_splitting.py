"""Reads `i // C` and `i % C` as two loops, `i_outer` and `i_inner`, where C divides the extent of `i`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec import structs

from autotile.ir.affine import Affine, Floor, constant, iterator
from autotile.ir.builder import MAX_LOOPS, unique
from autotile.ir.expr import Expr, rewrite, substitute
from autotile.ir.intervals import Intervals
from autotile.ir.isl import box_constraints, set_text
from autotile.ir.kernel import Kernel, Statement
from autotile.ir.size import between, length
from autotile.rewrite.editing import Rewrite, unused_loop_ids


def with_split_loops(kernel: Kernel) -> Kernel:
    while found := next(_divided_loops(kernel), None):
        kernel = split_loop(kernel, *found)
    return kernel


def _divided_loops(kernel: Kernel) -> Iterator[tuple[list[int], int, int]]:
    """Yield the statements in a loop, its depth, and the length of an inner loop that does away with a division."""
    for statement in kernel.statements:
        forms = (index for a in statement.accesses for index in a.subscripts if isinstance(index, Affine))
        floors = dict.fromkeys(atom for form in forms for atom, _ in form.terms if isinstance(atom, Floor))
        for floor in sorted(floors, key=lambda floor: -floor.divisor):
            for k in floor.dividend.iterators if floor.dividend.linear else ():
                values, (run, rest) = statement.ranges[k], divmod(floor.divisor, dict(floor.dividend.terms)[k])
                if rest or values.start or not 1 < run < length(values) or length(values) % run:
                    continue
                inside = {
                    n: s for n, s in enumerate(kernel.statements) if s.nest[k : k + 1] == statement.nest[k : k + 1]
                }
                plain = all(s.rectangular and not s.ragged and len(s.loops) < MAX_LOOPS for s in inside.values())
                if plain and all(s.ranges[k] == values for s in inside.values()):
                    places, ranges = _places(statement, k, run)
                    if _simplified(Affine(((floor, 1),)).substitute(places), ranges).linear:
                        yield list(inside), k, run


def _places(statement: Statement, k: int, run: int) -> tuple[list[Affine], list[range]]:
    """Return the statement's iterators in terms of its new loops, and the ranges of those."""
    places = [iterator(n + (n > k)) for n in range(len(statement.loops))]
    places[k] = iterator(k) * run + iterator(k + 1) + statement.ranges[k].start
    ranges = list(statement.ranges)
    ranges[k : k + 1] = between(0, -(-length(ranges[k]) // run)), range(run)
    return places, ranges


def _simplified(form: Affine, ranges: Sequence[range]) -> Affine:
    """Return the form with a constant for each division that has one value all over the ranges."""
    total, intervals = constant(form.const), Intervals(ranges)
    for atom, times in form.terms:
        part = _simplified(atom.dividend, ranges) // atom.divisor if isinstance(atom, Floor) else Affine(((atom, 1),))
        for inner, factor in part.terms:
            low, high = intervals.of(term := Affine(((inner, 1),)))
            total += (constant(low) if isinstance(inner, Floor) and low == high else term) * factor * times
        total += part.const * times
    return total


def split_loop(kernel: Kernel, inside: Sequence[int], k: int, run: int) -> Kernel:
    """Return the kernel with loop `k` of these statements, which all fill their boxes, cut every `run` steps."""
    edit, inner = Rewrite(kernel), next(unused_loop_ids(kernel))
    taken = {name for statement in kernel.statements for name in statement.loops}
    names = [unique(f"{kernel.statements[inside[0]].loops[k]}_{part}", taken) for part in ("outer", "inner")]
    for index in inside:
        old = kernel.statements[index]
        places, ranges = _places(old, k, run)

        def moved(value: Expr, places: list[Affine] = places, ranges: list[range] = ranges) -> Expr:
            return rewrite(substitute(value, places), lambda n: _simplified(n, ranges) if isinstance(n, Affine) else n)

        loops, nest = (*old.loops[:k], *names, *old.loops[k + 1 :]), (*old.nest[: k + 1], inner, *old.nest[k + 1 :])
        tail = [f"{places[k].text()} < {old.ranges[k].stop}"] if length(old.ranges[k]) % run else []
        domain = set_text(len(ranges), [*box_constraints(ranges), *tail])
        new = structs.replace(old, loops=loops, nest=nest, domain=domain, rectangular=not tail)
        edit.replaced[index] = edit.mapped(new, moved)
    return edit.finished()
