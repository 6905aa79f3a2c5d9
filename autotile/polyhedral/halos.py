"""Which references to a tensor are near enough to share a buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from autotile.ir.affine import Affine
from autotile.ir.expr import Expr, iterators
from autotile.ir.graphs import Partition
from autotile.polyhedral.band import Band

# References this close share a buffer. Further apart, the gap would cost more than the overlap saves.
HALO = 16

Form = tuple[str, tuple[Expr, ...]]  # a tensor, and subscripts in the band's iterators


def join_windows(band: Band, forms: list[Form], shared: Partition[Form]) -> dict[Form, list[tuple[Expr, ...]]]:
    """Join references that differ by a short reduced loop, as X[2h] and X[2h + r - 1] do in a pooling.

    Return the two corners of each joined reference, so that the buffer spans the whole window.
    """
    windows = {k: loop for k, loop in enumerate(band.loops) if loop.kind == "reduced" and 1 < loop.extent <= HALO}
    families: dict[object, dict[Form, list[tuple[Expr, ...]]]] = defaultdict(dict)
    for form in forms if windows else ():
        affine = [index for index in form[1] if isinstance(index, Affine) and index.linear]
        if len(affine) == len(form[1]):
            corners: list[tuple[Expr, ...]] = [(), ()]
            for index in affine:
                rest = Affine(tuple(term for term in index.terms if term[0] not in windows), index.const)
                steps = [(c, windows[k]) for k, c in index.terms if isinstance(k, int) and k in windows]
                ends = [(c * loop.start, c * (loop.start + loop.extent - 1)) for c, loop in steps]
                corners = [(*old, rest + sum(map(pick, ends))) for old, pick in zip(corners, (min, max), strict=True)]
            families[form[0], tuple(getattr(index, "terms", ()) for index in corners[0])][form] = corners
    spread: dict[Form, list[tuple[Expr, ...]]] = {}
    for family in families.values():
        offsets = zip(*([getattr(i, "const", 0) for i in c] for pair in family.values() for c in pair), strict=True)
        kinds = {frozenset(k for index in form[1] for k in iterators(index)) for form in family}
        if len(kinds) > 1 and all(max(column) - min(column) <= HALO for column in offsets):
            spread |= family
            for form in family:
                shared.join(next(iter(family)), form)
    return spread


def join_neighbours(forms: Iterable[Form], shared: Partition[Form]) -> None:
    """Join references that differ by a small constant, as those of a stencil do."""
    families: dict[object, list[tuple[list[int], Form]]] = defaultdict(list)
    for form in forms:
        affine = [index for index in form[1] if isinstance(index, Affine)]
        if len(affine) == len(form[1]):
            families[form[0], tuple(index.terms for index in affine)].append(([i.const for i in affine], form))
    for family in families.values():
        subscripts = family[0][1][1]
        # A fixed row gains nothing from the rows that lie between it and another.
        reach = [HALO if getattr(s, "terms", ()) or k == len(subscripts) - 1 else 1 for k, s in enumerate(subscripts)]
        family.sort(key=lambda item: item[0])
        for place, (offsets, form) in enumerate(family):
            for others, other in family[max(place - HALO, 0) : place]:
                if all(abs(a - b) <= most for a, b, most in zip(offsets, others, reach, strict=True)):
                    shared.join(other, form)
