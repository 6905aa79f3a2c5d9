"""All that is decided before launch: the keys, and the seeds that each cell of the ranges tries."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from autotile.dynamic.anchors import Anchors, Candidate, Safe
from autotile.dynamic.band import Launch, Temporary
from autotile.dynamic.cells import Cell, divide
from autotile.dynamic.forms import Key
from autotile.dynamic.keys import best_keys
from autotile.dynamic.moves import best_moves, cells_that_gain, contests, widening_moves
from autotile.dynamic.pool import Pool
from autotile.dynamic.refining import first_round, refine
from autotile.dynamic.seeds import Recipe
from autotile.errors import Error, InputError
from autotile.ir.formula import CAP, Number, high, larger
from autotile.ir.pins import EVERY_BUFFER, Pins
from autotile.ir.space import Space
from autotile.search.solvers import Solver

MAX_KEYS = 8


class Case(NamedTuple):
    """Where the search starts. The root is -1 if nothing runs."""

    root: int  # a cell
    first: int  # the run of seeds that are its last resorts
    last: int


class Tables(NamedTuple):
    launch: Launch
    recipes: list[Recipe]  # one for each band; keys may share them
    keys: list[list[int]]  # their bands. Key 0 fits wherever no size is 0
    cells: list[tuple[int, int, int, int]]  # an axis, a threshold and two halves; or -1, a count and a run of picks
    picks: list[int]  # in a run, that count of seeds and then the moves
    seeds: list[tuple[int, ...]]  # a band and its fields
    cases: list[Case]  # by which sizes are 0, with a bit for each
    moves: list[tuple[int, int]]  # each band's run of them among the seeds. A launch with fewer cores tries all
    least_ub_bytes: int

    def temporaries(self, key: int) -> dict[str, tuple[Number, Number]]:
        """Return each one's offset after the rings, and its bytes. The widest types come first, so all are aligned."""
        found: dict[str, Temporary] = {}
        for name, each in (pair for band in self.keys[key] for pair in self.recipes[band].band.temporaries.items()):
            found[name] = Temporary(each.bits, larger(each.bytes, found.get(name, each).bytes))
        names = sorted(found, key=lambda name: -found[name].bits)
        offsets = itertools.accumulate((found[name].bytes for name in names), initial=0)
        return {name: (offset, found[name].bytes) for name, offset in zip(names, offsets, strict=False)}

    def workspace(self, key: int) -> Number:
        """The bytes of those."""
        return sum(size for _, size in self.temporaries(key).values())


def train(launch: Launch, solver: Solver) -> Tables:
    """Return the tables of a tiling function. A size of 0 removes statements, so each such case gets a key."""
    ranges, cases = launch.ranges, list(launch.ranges.zero_cases())
    tables = _train(launch, solver, max(MAX_KEYS - len(cases), 1))
    tables.cases.extend([Case(-1, 0, 0)] * ((1 << len(ranges.names)) - 1))
    for case in cases:
        more = _train_case(launch._replace(ranges=case), solver)
        tables = _joined(tables, more, sum(1 << ranges.names.index(name) for name in case.zeros))
    return tables


def _train_case(launch: Launch, solver: Solver) -> Tables:
    try:
        return _train(launch, solver, 1)
    except Error:  # a pin may name a loop or a buffer that is gone with its statements
        space, pins = launch.space, launch.space.pins
        copies = {name: n for name, n in pins.copies.items() if name in (EVERY_BUFFER, launch.target.vector.memory)}
        unnamed = Pins(copies=copies, cores=pins.cores, in_place=pins.in_place, reuse=pins.reuse)
        if (looser := Space(unnamed, rules=space.rules)) == space:
            raise
        return _train(launch._replace(space=looser), solver, 1)


def _joined(tables: Tables, more: Tables, case: int) -> Tables:
    """Return the tables with those of `more` appended, as the entry `case` of `cases`."""
    bands, cells, picks, seeds = len(tables.recipes), len(tables.cells), len(tables.picks), len(tables.seeds)
    cases, (root, first, last) = list(tables.cases), more.cases[0]
    cases[case] = Case(root + cells, first + seeds, last + seeds)
    shifts = [picks if axis < 0 else cells for axis, *_ in more.cells]
    return tables._replace(
        recipes=tables.recipes + more.recipes,
        keys=tables.keys + [[band + bands for band in key] for key in more.keys],
        cells=tables.cells + [(axis, at, a + n, b + n) for (axis, at, a, b), n in zip(more.cells, shifts, strict=True)],
        picks=tables.picks + [pick + seeds for pick in more.picks],
        seeds=tables.seeds + [(band + bands, *fields) for band, *fields in more.seeds],
        cases=cases,
        moves=tables.moves + [(a + seeds, b + seeds) for a, b in more.moves],
        least_ub_bytes=max(tables.least_ub_bytes, more.least_ub_bytes),
    )


def _train(launch: Launch, solver: Solver, most_keys: int) -> Tables:
    anchors = Anchors(launch, solver)
    anchors.solve_largest()
    anchors.solve_samples()
    pool = Pool(anchors)
    first = first_round(pool)
    keys, safe = best_keys(anchors, pool.keys, first.costs, most_keys)
    pool.keep(keys)
    pool.add_full_tiles(keys[0])
    refine(pool, first.harvest())
    seeds = max(pool.pricers[form].recipe.tries for key in keys for form in key)
    tables = _flattened(launch, pool, keys, safe, divide(pool, seeds))
    jobs = (recipe.band.jobs for recipe in tables.recipes if not recipe.program.layout.wavefronts)
    counts = [*map(tables.workspace, range(len(tables.keys))), *jobs]
    if max(map(high, counts)) >= CAP:
        raise InputError("the ranges allow over 2^61 tiles or bytes of workspace; narrow them")
    return tables


def _flattened(launch: Launch, pool: Pool, keys: list[Key], safe: Safe, tree: list[Cell]) -> Tables:
    leaves = [cell for cell in tree if not cell.halves]
    used = {keys[0], *(pool.candidates[number].key for cell in leaves for number in cell.picks)}
    keys = [key for key in keys if key in used]
    forms = list(dict.fromkeys(form for key in keys for form in key))
    numbers: dict[tuple[int, ...], int] = {}

    def numbered(candidates: Sequence[Candidate]) -> list[int]:
        rows = ((forms.index(form), *seed) for candidate in candidates for form, seed in zip(*candidate, strict=True))
        return list(dict.fromkeys(numbers.setdefault(row, len(numbers)) for row in rows))

    cases = [Case(0, 0, len(numbered(safe.candidates)))]
    starts = {cell: numbered([pool.candidates[number] for number in cell.picks]) for cell in leaves}
    seeds, runs, changes = list(numbers), [], {cell: list[int]() for cell in leaves}
    for number, (form, contest) in enumerate(contests(pool, keys, leaves).items()):
        pricer, first = pool.pricers[form], len(seeds)
        moves = best_moves(pricer, (c.seeds[form.index] for _, c in pool.homes if form in c.key), contest)
        for row, gaining in enumerate(cells_that_gain(pricer, moves, contest), first):
            for place in gaining:
                changes[leaves[place]].append(row)
        seeds += [(number, *move) for move in (*moves, *widening_moves(pricer.recipe))]
        runs.append((first, len(seeds)))

    cells: list[tuple[int, int, int, int]] = []
    picks: list[int] = []
    for cell in tree:
        if cell.halves:
            cells.append((cell.axis, cell.threshold, tree.index(cell.halves[0]), tree.index(cell.halves[1])))
        else:
            run = starts[cell] + changes[cell]
            cells.append((-1, len(starts[cell]), len(picks), len(picks) + len(run)))
            picks += run
    bands, recipes = [list(map(forms.index, key)) for key in keys], [pool.pricers[form].recipe for form in forms]
    return Tables(launch, recipes, bands, cells, picks, seeds, cases, runs, safe.least_ub_bytes)
