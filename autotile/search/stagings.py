"""The forms in which a kernel is planned: they differ in spelling, and in which sums are rewritten for the cube."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import partial

from autotile.ir.kernel import Kernel
from autotile.ir.space import Space
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.fusion import ragged_bands
from autotile.polyhedral.ragged import follows_data
from autotile.program.cube_match import cube_product
from autotile.program.respelling import MERGE, SCAN_BLOCKS, VIEWS, respelled, spellings
from autotile.program.rewriting import (
    ATOMIC_PRODUCTS,
    GUARD_RAGGED,
    PAGES,
    STAGE,
    STAGE_ALL,
    START_AT_ZERO,
    TRANSPOSE,
    Rewritten,
    normalise,
)
from autotile.rewrite.direct_products import crossing_sums, may_read_pages
from autotile.rewrite.operands import may_gain
from autotile.rewrite.scatters import ATOMIC_SCATTERS, PRIVATE_SCATTERS, SCATTERS, is_adding_scatter
from autotile.search.parts import Parts
from autotile.search.reuse import reused
from autotile.targets.schema import Target

USUAL = frozenset({STAGE, START_AT_ZERO, TRANSPOSE})
EAGER = USUAL - {STAGE} | {STAGE_ALL}
_SPLITTING = (ATOMIC_SCATTERS, PRIVATE_SCATTERS, ATOMIC_PRODUCTS)  # several cores add to one result


def forms_to_plan(kernel: Kernel, target: Target, space: Space) -> Iterator[Rewritten]:
    return distinct_forms(kernel, target, spellings_to_try(kernel, target, space), space.rules.without_rewrites)


def distinct_forms(
    kernel: Kernel, target: Target, tried: Iterable[Collection[str]], without: Collection[str] = ()
) -> Iterator[Rewritten]:
    """Yield each staging of each of these spellings, once."""
    seen = set[tuple[str, ...]]()
    for spelling in tried:
        for form in stagings(kernel, target, without, spelling):
            if form.rewrites not in seen:
                seen.add(form.rewrites)
                yield form


def spellings_to_try(kernel: Kernel, target: Target, space: Space) -> Iterator[tuple[str, ...]]:
    """Yield the rewrites of each spelling that the space allows, the plainest first."""
    if space.rules.as_written:
        yield ()
        return
    barred = {*space.rules.without_rewrites, *(_SPLITTING if space.pins.split_reductions is False else ())}
    ways = [(), *((name,) for name in _alternatives(kernel, target) if name not in barred)]
    for spelling in _without_flat_matrices(kernel, target, barred):
        if MERGE not in spelling or space.pins.dense is None:  # the pin says how short rows lie
            yield from ((*spelling, *way) for way in ways)


def _alternatives(kernel: Kernel, target: Target) -> Iterator[str]:
    """Yield the rewrites that may apply, of those that are each tried alone with every spelling."""
    yield from SCATTERS if any(map(is_adding_scatter, kernel.statements)) else ()
    yield from [PAGES] if target.cube and may_read_pages(kernel) else ()
    yield from [ATOMIC_PRODUCTS] if target.cube and any(crossing_sums(kernel)) else ()
    yield from (name for name in SCAN_BLOCKS if kernel.any_size and respelled(kernel, [name]).rewrites)


def _without_flat_matrices(kernel: Kernel, target: Target, barred: Collection[str]) -> Iterator[tuple[str, ...]]:
    """The cube takes a matrix row by row. Left flat, it would be priced as one burst, which no path gives it."""
    found = spellings(kernel, bool(target.cube), barred)
    multiplied = {
        name for statement in kernel.statements if cube_product(statement, target) for name in statement.tensors
    }
    if multiplied and VIEWS not in barred:
        viewed = respelled(kernel, [VIEWS]).kernel
        if any(viewed.tensors[name] != kernel.tensors[name] for name in multiplied):
            next(found)
    return found


def stagings(
    kernel: Kernel, target: Target, without: Collection[str] = (), spelling: Collection[str] = ()
) -> Iterator[Rewritten]:
    """Yield the kernel with the sums staged that plainly gain; then with all that can be, if those are more."""
    usual = analyse(kernel, target, USUAL.difference(without).union(spelling))
    yield usual
    left_off = (s for s in usual.statements if may_gain(s) and not cube_product(s, target))
    if target.cube and STAGE_ALL not in without and any(left_off):
        eager = analyse(kernel, target, EAGER.difference(without).union(spelling))
        if eager.names != usual.names:
            yield eager


def analyse(
    kernel: Kernel, target: Target, rewrites: Collection[str] = USUAL, off_cube: Collection[str] = ()
) -> Rewritten:
    """Return the kernel after these rewrites. Ragged loops become conditions if no band could follow the data."""
    how = frozenset(rewrites), tuple(off_cube)
    return reused(kernel, target, how, partial(_analysed, kernel, target, rewrites, off_cube))


def _analysed(kernel: Kernel, target: Target, rewrites: Collection[str], off_cube: Collection[str]) -> Rewritten:
    if not any(statement.ragged for statement in kernel.statements):
        return Rewritten(kernel, target, rewrites, off_cube)
    source = Analysis(normalise(respelled(kernel, rewrites).kernel))
    if all(follows_data(source, band) for band in ragged_bands(source)):
        analysis = Rewritten(kernel, target, rewrites, off_cube)
        bands = list(ragged_bands(analysis))
        # A recurrence that does not fit gives up its outer loops, which it cannot do with ragged ones.
        if all(follows_data(analysis, band) for band in bands) and (
            not any(band.recurrence for band in bands) or Parts(analysis, target, Space(), "cycles").fit(Space())
        ):
            return analysis
    return Rewritten(kernel, target, [GUARD_RAGGED, *rewrites], off_cube)
