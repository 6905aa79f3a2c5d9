"""The spellings of a kernel that hold over ranges of sizes. Each is analysed once, with the sizes as parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from autotile.dynamic.merging import Merged
from autotile.dynamic.ranges import Ranges, check_extents, too_small
from autotile.errors import Error, Infeasible, InputError
from autotile.ir.formula import equal
from autotile.ir.mapping import BandMapping
from autotile.ir.space import Space
from autotile.program.build import builder_for, checked_program
from autotile.program.paths import check_paths
from autotile.program.program import Program
from autotile.program.respelling import MERGE, RESPELLINGS
from autotile.program.rewriting import GUARD_RAGGED, STAGE, STAGE_ALL, START_AT_ZERO, TRANSPOSE, Rewritten
from autotile.search.parts import Parts
from autotile.search.stagings import analyse, spellings_to_try
from autotile.targets.schema import Target

Spelling = tuple[str, ...]  # its rewrites, besides those that apply wherever they are needed

_ALWAYS = frozenset({START_AT_ZERO, TRANSPOSE})
_RESHAPING = tuple(name for name, each in RESPELLINGS.items() if each.reshapes)  # these cannot follow a merge


class Readings:
    """Those of one kernel, where the sizes in `ones` are 1."""

    def __init__(self, ranges: Ranges, target: Target, space: Space, ones: tuple[str, ...]) -> None:
        self.ranges, self.ones, self.target = ranges, ones, target
        self._known: dict[Spelling, Reading | Error] = {}
        self.to_try: list[Spelling] = [()]  # the plainest first
        with suppress(Error):  # a rewrite may make what is not affine in a size
            self.to_try = list(spellings_to_try(ranges.with_ones(ones), target, space))
            if space.pins.dense is None and not space.rules.as_written and (merged := Merged(ranges, ones)).joins:
                later = spellings_to_try(merged.kernel, target, space.ruling(without_rewrites=_RESHAPING))
                self.to_try += [(MERGE, *spelling) for spelling in later]

    def __getitem__(self, spelling: Spelling) -> Reading:
        """Raises if the spelling does not hold at every size."""
        if spelling not in self._known:
            try:
                self._known[spelling] = Reading(self.ranges, self.ones, spelling, self.target)
            except Error as error:
                self._known[spelling] = error
        if isinstance(found := self._known[spelling], Error):
            raise found
        return found

    def like(self, at_size: Rewritten) -> Spelling | None:
        """Return the spelling that makes the same loops at every size as these rewrites do at one, if any."""
        spelling = tuple(name for name in at_size.rewrites if name not in (*_ALWAYS, GUARD_RAGGED))
        if not spelling:
            return spelling
        eager = tuple(STAGE_ALL if name == STAGE else name for name in spelling)  # which does not ask the sizes
        for each in dict.fromkeys([eager, spelling]):
            with suppress(Error):
                if set(each) <= set(self[each].rewrites) and _loops(self[each].analysis) == _loops(at_size):
                    return each
        return None


def _loops(analysis: Rewritten) -> object:
    return [statement.loops for statement in analysis.statements]


class Reading:
    """The kernel in one spelling, analysed with its sizes as parameters, except for those in `ones`, which are 1.

    A rewrite may need some length, as a scan needs more than one block. The reading then serves from `least` on.
    """

    def __init__(self, ranges: Ranges, ones: tuple[str, ...], spelling: Spelling, target: Target) -> None:
        while True:
            merged = Merged(ranges, ones) if MERGE in spelling else None
            kernel = merged.kernel if merged else ranges.with_ones(ones)
            self.analysis = analyse(kernel, target, _ALWAYS.union(spelling) - {MERGE})
            if not spelling or not (names := too_small(self.analysis.kernel)):
                break
            ranges = ranges.raised(names)
        if spelling:
            check_extents(self.analysis.kernel)
        products = {symbol.name: ranges.formula(size) for size, symbol in merged.products.items()} if merged else {}
        self.target, self.formula, self.least = target, partial(ranges.formula, more=products), ranges.least
        self.rewrites = (MERGE, *self.analysis.rewrites) if merged else self.analysis.rewrites
        conditions = [equal(ranges.sizes[name], 1) for name in ones]
        conditions += [ranges.sizes[name] >= size for name, size in self.least.items()]
        self.serves: Any = math.prod([*conditions, *(merged.conditions() if merged else ())])  # 1 or 0 at each size

    def ever_finer(self, space: Space) -> Iterator[list[Program]]:
        """Yield the plainest programs of fusion's bands, and then with each band cut, again and again."""
        parts = Parts(self.analysis, self.target, space, "cycles")
        bands = parts.bands
        while True:
            yield [parts[band].program for band in bands]
            if not any(parts[band].cut for band in bands):
                return
            bands = [piece for band in bands for piece in parts[band].cut or [band]]

    def program(self, mapping: BandMapping) -> Program:
        """Return the program for all sizes. What was legal at one is checked again."""
        try:
            program = checked_program(builder_for(self.analysis, self.target, mapping), mapping)
        except InputError as error:
            raise Infeasible(f"the band of {mapping.statements[0]} does not serve every size: {error}") from None
        check_paths(program, self.target)
        return program
