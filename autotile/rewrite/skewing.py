"""Counts a loop from another origin, so that a subscript such as `i + j` or `2 * t + r` moves with one loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from msgspec import structs

from autotile.ir.affine import ZERO, Affine, iterator
from autotile.ir.builder import unique
from autotile.ir.expr import iterators, loads, substitute
from autotile.ir.isl import set_text
from autotile.ir.kernel import Kernel, Statement, relation_text
from autotile.polyhedral.contraction import factors_of, looks_like_product
from autotile.rewrite.editing import Rewrite, unused_loop_ids
from autotile.rewrite.interchange import overlapping_loops


def with_offsets_in_bounds(kernel: Kernel) -> Kernel:
    """Write `for j in range(N - i): L[i, i + j] * V[i + j, d]` with j from i to N, which shows the product."""
    edit = Rewrite(kernel)
    for index, statement in enumerate(kernel.statements):
        multiplies = statement.reduction == "add" and len(factors_of(statement.value)) > 1
        for k in sorted(statement.reduced) if multiplies else ():
            inside = {n: kernel.statements[n] for n in edit.inside(index, k)}
            offset, *others = {offset for each in inside.values() for offset in _offsets(each, k)} or {None}
            if others or not offset or {abs(step) for _, step in offset.terms} != {1}:
                continue
            if any(each.ragged or n in edit.replaced for n, each in inside.items()):
                continue
            shifted = {n: _shifted(edit, each, k, offset) for n, each in inside.items()}
            edit.replaced |= shifted if looks_like_product(shifted[index]) else {}
    return edit.finished()


def _offsets(statement: Statement, k: int) -> Iterator[Affine | None]:
    """Yield what the outer loops add to loop k in each subscript that has it, or None if that is no plain sum."""
    for element in (access.element for access in statement.accesses):
        for index in (index for index in element.subscripts if k in iterators(index)):
            steps = dict(index.terms) if isinstance(index, Affine) and index.linear else {}
            yield sum((iterator(n) * steps[n] for n in range(k) if n in steps), ZERO) if steps.get(k) == 1 else None


def _shifted(edit: Rewrite, statement: Statement, k: int, offset: Affine) -> Statement:
    places = [iterator(n) - offset if n == k else iterator(n) for n in range(len(statement.loops))]
    return _reindexed(edit, statement, places, ())


def with_gathered_sums(kernel: Kernel) -> Kernel:
    """Write `Y[2 * t + r] += X[t, r]` as `Y[2 * t + r] += X[t - r_outer, 2 * r_outer + r]`, with r below 2.

    Each result then has one tile. A product becomes a convolution, whose border of zeros meets the weights.
    If the stride does not divide the taps, the weights get such a border too.
    """
    edit, ids = Rewrite(kernel), unused_loop_ids(kernel)
    for index, statement in enumerate(kernel.statements):
        taps = overlapping_loops(statement)
        if not taps or statement.ragged or len(edit.inside(index, 0)) > 1:
            continue
        windows = [window for index in statement.write.subscripts if (window := _window(index, taps))]
        if len(windows) != len(taps) or len({k for t, r, _ in windows for k in (t, r)}) < 2 * len(taps):
            continue
        moving = {t for t, _, _ in windows}
        even = all(statement.ranges[r].start % s == statement.ranges[r].stop % s == 0 for _, r, s in windows)
        factors = [factor for factor in factors_of(statement.value) if loads(factor)]
        padded = [n for n, factor in enumerate(factors) if not (even and moving.isdisjoint(iterators(factor)))]
        beside_zeros = [factor for n, factor in enumerate(factors) if set(padded) - {n}]
        if (proof := edit.finiteness.proof(beside_zeros, index)) is None:
            continue
        places, names, phases = list(map(iterator, range(len(statement.loops)))), list(statement.loops), []
        for t, r, stride in windows:
            outer = iterator(len(names) if stride > 1 else r)
            places[t] = iterator(t) - outer
            if stride > 1:
                places[r] = outer * stride + iterator(r)
                names.append(unique(f"{names[r]}_outer", set(names)))
                phases.append(f"0 <= i{r} < {stride}")
        widened = structs.replace(statement, loops=tuple(names), nest=tuple(islice(ids, len(names))))
        edit.replaced[index] = _reindexed(edit, widened, places, phases)
        edit.assumed_finite |= proof
    return edit.finished()


def _window(index: object, taps: Sequence[int]) -> tuple[int, int, int] | None:
    """Return t, r and the stride of a subscript `stride * t + r`, in which r is one of the `taps`."""
    assert isinstance(index, Affine)
    steps = dict(index.terms)
    own, rest = ([k for k in sorted(index.iterators) if (k in taps) == tap] for tap in (True, False))
    plain = len(own) == len(rest) == 1 and steps[own[0]] == 1 and steps[rest[0]] > 0
    return (rest[0], own[0], steps[rest[0]]) if plain else None


def _reindexed(edit: Rewrite, statement: Statement, places: Sequence[Affine], limits: Sequence[str]) -> Statement:
    """Return the statement with each of its former iterators given by `places`, within the further `limits`."""
    depth = len(statement.loops)
    domain = edit.isl.set(statement.domain).apply(edit.isl.map(relation_text(depth, places)).reverse())
    text = str(domain.intersect(edit.isl.set(set_text(depth, limits))).coalesce())
    box = edit.isl.box(text)
    assert box
    return edit.mapped(structs.replace(statement, domain=text, rectangular=box[1]), partial(substitute, indices=places))
