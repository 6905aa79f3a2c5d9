"""The forms in which a kernel is planned: they differ in which sums of products are rewritten for the cube."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from autotile.ir.kernel import Kernel, Statement
from autotile.ir.pins import Pins
from autotile.ir.promises import with_distinct_indices
from autotile.polyhedral.dependences import Analysis
from autotile.polyhedral.fusion import ragged_bands
from autotile.polyhedral.ragged import as_guards, follows_data
from autotile.program.cube_match import cube_product
from autotile.rewrite.isolation import start_products_at_zero
from autotile.rewrite.operands import break_even, may_gain, stage_operands
from autotile.rewrite.transposed_operands import transpose_operands
from autotile.rewrite.vector_types import with_vector_types
from autotile.rewrite.wide_sums import with_wide_sums
from autotile.rewrite.zero_borders import zero_borders
from autotile.search.parts import Parts
from autotile.targets.schema import DDR, Target


def stagings(kernel: Kernel, target: Target) -> Iterator[Analysis]:
    """With the sums staged that plainly gain; then with all that can be, if those are more."""
    usual = analyse(kernel, target)
    yield usual
    if target.cube and any(may_gain(own) and not cube_product(own, target) for own in usual.statements):
        eager = analyse(kernel, target, eager=True)
        if eager.names != usual.names:
            yield eager


def stored_stagings(kernel: Kernel, target: Target) -> Iterator[Analysis]:
    """Those that a stored plan may have. It may leave to the paths what they cannot transpose."""
    yield from stagings(kernel, target)
    yield from stagings(kernel, target.transposing_any_type([DDR, *target.memory]))


def staged_as(names: Collection[str], kernel: Kernel, target: Target) -> Analysis | None:
    """The one that has these statements."""
    return next((form for form in stored_stagings(kernel, target) if form.names == set(names)), None)


def analyse(kernel: Kernel, target: Target, only: Collection[str] | None = None, eager: bool = False) -> Analysis:
    """With its products in the form that the cube takes. With `only`, just those statements are, and none is staged.

    With `eager`, operands are staged even where that is not sure to pay.
    """

    def wanted(statement: Statement) -> bool:
        return (only is None or statement.name in only) and cube_product(statement, target) is not None

    def rewritten(kernel: Kernel) -> Analysis:
        if eager:
            kernel = stage_operands(kernel, wanted, eager=True)
        elif only is None:
            online = any(statement.running for statement in kernel.statements)  # its stages add no band
            kernel = stage_operands(kernel, wanted, 0 if online and target.cube else break_even(target))
        kernel = start_products_at_zero(zero_borders(kernel), wanted)
        if only is None:
            kernel = transpose_operands(kernel, target, lambda statement: cube_product(statement, target))
        return Analysis(with_vector_types(kernel, target, [s.name for s in kernel.statements if wanted(s)]))

    kernel = with_distinct_indices(with_wide_sums(kernel))
    if not any(statement.ragged for statement in kernel.statements):
        return rewritten(kernel)
    source = Analysis(kernel)
    if all(follows_data(source, band) for band in ragged_bands(source)):
        analysis = rewritten(kernel)
        bands = list(ragged_bands(analysis))
        # A recurrence that does not fit gives up its outer loops, which it cannot do with ragged ones.
        if all(follows_data(analysis, band) for band in bands) and (
            not any(band.recurrence for band in bands) or Parts(analysis, target, Pins(), "cycles").fit(Pins())
        ):
            return analysis
    return rewritten(as_guards(kernel))
