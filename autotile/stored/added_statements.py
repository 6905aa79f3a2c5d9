"""Finds a place in a plan from an earlier model for the statements that newer rewrites add, such as `S1_store`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum

from msgspec import structs

from autotile.ir import plan as plans
from autotile.ir.kernel import Kernel
from autotile.ir.pins import Pins
from autotile.ir.space import Space
from autotile.polyhedral.dependences import common_depth
from autotile.polyhedral.legality import acyclic_band
from autotile.program.cube_match import cube_product
from autotile.program.rewriting import Rewritten
from autotile.search.planner import plan_kernel
from autotile.search.plans import best_plans
from autotile.targets.schema import Target


class Verdict(IntEnum):
    ILLEGAL = 0
    OVERFLOWS = 1
    FITS = 2


def nearest_form(
    forms: Iterable[Rewritten], source: Kernel, target: Target, bands: Sequence[plans.Band]
) -> Rewritten | None:
    """Return the form that adds the fewest statements to the bands, and keeps each band on its unit."""
    listed = {name for band in bands for name in band.statements}

    def suits(form: Rewritten) -> bool:
        products = {statement.name for statement in form.statements if cube_product(statement, target)}
        on_cube = (band for band in bands if target.cube and len(band.levels) > 1)
        return listed <= form.names and all(products.intersection(band.statements) for band in on_cube)

    if any(statement.name not in listed for statement in source.statements):
        return None
    best = None
    for form in filter(suits, forms):
        if form.names == listed:
            return form
        best = min(best or form, form, key=lambda option: len(option.names))
    return best


def with_added_statements(
    analysis: Rewritten,
    source: Kernel,
    target: Target,
    bands: Sequence[plans.Band],
    judge: Callable[[plans.Band], Verdict],
) -> Iterator[tuple[int, plans.Band]]:
    """Each band with the number of the stored one that it is or serves.

    A new statement joins the band that it serves if that still fits with its tiles. Otherwise it gets its own.
    """
    places = {name: index for index, band in enumerate(bands) for name in band.statements}
    before: list[list[str]] = [[] for _ in bands]
    after: list[list[str]] = [[] for _ in bands]
    for number, statement in enumerate(analysis.statements):
        if statement.name not in places:
            served, leads = _served(analysis, source, number, places)
            (before if leads else after)[places[served]].append(statement.name)
    for index, (band, first, last) in enumerate(zip(bands, before, after, strict=True)):
        inner = [tuple(name for name in names if _is_between(analysis, name, band)) for names in (first, last)]
        choices = dict.fromkeys(itertools.product((tuple(first), inner[0]), (tuple(last), inner[1])))
        grown = max((_joined(analysis, band, *choice) for choice in choices), key=judge) if first or last else band
        ahead, behind = (_apart(analysis, target, names, band, grown) for names in (first, last))
        yield from ((index, placed) for placed in (*ahead, grown, *behind))


def _served(analysis: Rewritten, source: Kernel, number: int, listed: Iterable[str]) -> tuple[str, bool]:
    """The listed statement that a new one prepares a tensor for, with True, or else the one whose result it takes."""
    new, names = analysis.statements[number], set(listed)
    later = (other for other in analysis.statements[number + 1 :] if other.name in names)
    for other in later if new.write.tensor not in source.tensors else ():
        if any(access.tensor == new.write.tensor for access in other.accesses):
            return other.name, True
    earlier = [other for other in analysis.statements[:number] if other.name in names]
    read = {access.tensor for access in new.accesses[:-1]}
    for other in reversed(earlier):
        if any(access.tensor in read for access in other.accesses):
            return other.name, False
    return (earlier[-1].name, False) if earlier else (min(names, key=analysis.numbers.__getitem__), True)


def _is_between(analysis: Rewritten, name: str, band: plans.Band) -> bool:
    """Whether the band touches a new statement's tensors both before and after it, so that it cannot stand apart."""
    numbers = analysis.numbers
    tensors = {access.tensor for access in analysis.statements[numbers[name]].accesses}
    members = (numbers[member] for member in band.statements)
    near = [k for k in members if any(access.tensor in tensors for access in analysis.statements[k].accesses)]
    return bool(near) and min(near) < numbers[name] < max(near)


def _joined(analysis: Rewritten, band: plans.Band, first: Sequence[str], last: Sequence[str]) -> plans.Band:
    numbers, names = analysis.numbers, list(band.statements)
    for name in reversed(first):
        names.insert(min((k for k, member in enumerate(names) if numbers[member] > numbers[name]), default=0), name)
    for name in last:
        names.insert(max((k + 1 for k, member in enumerate(names) if numbers[member] < numbers[name]), default=0), name)
    return structs.replace(band, statements=names)


def _apart(
    analysis: Rewritten, target: Target, names: Sequence[str], served: plans.Band, grown: plans.Band
) -> Iterator[plans.Band]:
    """Yield a band for each statement that `grown` lacks, inside the outer loops that it shares with `served`."""
    first, space = analysis.statements[analysis.numbers[served.statements[0]]], Space(Pins(cores=served.max_cores))
    for number in (analysis.numbers[name] for name in names if name not in grown.statements):
        depth = min(common_depth(analysis.statements[number], first), len(served.outer))
        band = acyclic_band(analysis, [number], depth, [], ())
        planning = plan_kernel(analysis.kernel, target, space, "auto", analysis=analysis, bands=[band])
        yield from best_plans(planning, 1)[0].bands
