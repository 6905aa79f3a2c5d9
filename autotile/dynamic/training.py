"""All that is decided before launch: the keys, and the seeds that each cell of the ranges tries."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotile.dynamic.anchors import Anchors, Candidate, Safe
from autotile.dynamic.arrays import Pricer
from autotile.dynamic.band import Launch, Temporary
from autotile.dynamic.cells import Cell, Ints, divide, excess_of, loss
from autotile.dynamic.forms import Form, Key
from autotile.dynamic.launch import CLOSE, picks_at
from autotile.dynamic.moves import best_moves, refined, widening_moves
from autotile.dynamic.sampling import Sizes, sample
from autotile.dynamic.seeds import Recipe, Seed
from autotile.errors import Error, InputError
from autotile.ir.formula import CAP, Number, high, larger
from autotile.ir.pins import EVERY_BUFFER, Pins
from autotile.ir.space import Space
from autotile.search.matrices import Floats
from autotile.search.solvers import Solver

MAX_KEYS = 8
_SAMPLES = 600
_REFINED, _POLISHED = 150, 400  # samples, times the square of the number of ranges
_GAIN = 25  # thousandths at some size, that a further key must gain to be worth compiling


class Case(NamedTuple):
    """Where the search starts. The root is -1 if nothing runs."""

    root: int  # a cell
    first: int  # the run of seeds that are its last resorts
    last: int


class Tables(NamedTuple):
    launch: Launch
    recipes: list[Recipe]  # one for each band; keys may share them
    keys: list[list[int]]  # their bands. Key 0 fits wherever no size is 0
    cells: list[tuple[int, int, int, int]]  # an axis, a threshold and two halves; or -1, 0 and a run of picks
    picks: list[int]
    seeds: list[tuple[int, ...]]  # a band and its fields
    cases: list[Case]  # by which sizes are 0, with a bit for each
    moves: list[tuple[int, int, int]]  # each band's run of them: its start, its end, and its end for fewer cores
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
        moves=tables.moves + [(a + seeds, b + seeds, c + seeds) for a, b, c in more.moves],
        least_ub_bytes=max(tables.least_ub_bytes, more.least_ub_bytes),
    )


def _train(launch: Launch, solver: Solver, most_keys: int) -> Tables:
    anchors = Anchors(launch, solver)
    anchors.solve_largest()
    anchors.solve_samples()
    pool = _Pool(anchors)
    keys, safe = pool.best_keys(most_keys)
    pool.homes = [(sizes, number) for sizes, number in pool.homes if pool.candidates[number].key in keys]
    pool.refine(keys)
    seeds = max(pool.recipes[form].tries for key in keys for form in key)
    tables = _flattened(pool, keys, safe, divide(anchors.box, pool.homes, pool.costs, seeds))
    counts = [*map(tables.workspace, range(len(tables.keys))), *(recipe.band.jobs for recipe in tables.recipes)]
    if max(map(high, counts)) >= CAP:
        raise InputError("the ranges allow over 2^61 tiles or bytes of workspace; narrow them")
    return tables


class _Pool:
    def __init__(self, anchors: Anchors) -> None:
        self.anchors = anchors
        numbers: dict[Candidate, int] = {}
        self.homes = [(sizes, numbers.setdefault(candidate, len(numbers))) for sizes, candidate in anchors.candidates()]
        self.candidates = list(numbers)
        self.keys = list(dict.fromkeys(candidate.key for candidate in self.candidates))
        self.recipes = {recipe.band.form: recipe for key in self.keys for recipe in anchors.recipes(key) or ()}
        self.pricers = {form: Pricer(recipe) for form, recipe in self.recipes.items()}

    def costs(self, numbers: Ints, sizes: Sequence[Sizes]) -> Floats:
        rows: dict[Form, dict[Seed, list[int]]] = defaultdict(lambda: defaultdict(list))
        for row, number in enumerate(numbers.tolist()):
            for form, seed in zip(*self.candidates[number], strict=True):
                rows[form][seed].append(row)
        costs, columns = np.zeros((len(numbers), len(sizes))), np.array(sizes, float).reshape(-1, len(self.anchors.box))
        for form, by_seed in rows.items():
            for users, cost in zip(by_seed.values(), self.pricers[form](list(by_seed), columns), strict=True):
                costs[users] += cost
        return costs

    def refine(self, keys: Sequence[Key]) -> None:
        """At many sizes, improves each key's best candidate, and keeps the result if it beats all that there are."""
        sizes = sample(self.anchors.box, _REFINED * self.anchors.varying**2)
        columns, numbers = np.array(sizes, float), np.unique([number for _, number in self.homes])
        costs = self.costs(numbers, sizes)
        best, found = costs.min(axis=0), {}
        for key in keys:
            rows = np.flatnonzero([self.candidates[number].key == key for number in numbers])
            starts = numbers[rows[costs[rows].argmin(axis=0)]]
            seeds, total, each = [], np.zeros(len(sizes)), np.arange(len(sizes))
            for form in key:
                initial = np.array([self.candidates[n].seeds[form.index] for n in starts], float)
                seeds.append(refined(self.pricers[form], initial.reshape(len(sizes), -1), columns))
                total += self.pricers[form].paired(seeds[-1], each, columns, each)
            for place in np.flatnonzero(total * 1.01 < best).tolist():
                found[sizes[place]] = Candidate(key, tuple(tuple(map(int, table[place])) for table in seeds))
                best[place] = total[place]
        known = {candidate: number for number, candidate in enumerate(self.candidates)}
        self.homes += [(home, known.setdefault(candidate, len(known))) for home, candidate in found.items()]
        self.candidates = list(known)

    def best_keys(self, most: int) -> tuple[list[Key], Safe]:
        """Return the best key that is proved to fit, followed by those that gain most; and the first one's proof."""
        sizes = list(dict.fromkeys([*sample(self.anchors.box, _SAMPLES), *(sizes for sizes, _ in self.homes)]))
        excess = excess_of(self.costs(np.arange(len(self.candidates)), sizes))
        owners = np.array([self.keys.index(candidate.key) for candidate in self.candidates])
        by_key = np.array([excess[owners == number].min(axis=0) for number in range(len(self.keys))])
        ranked = np.argsort(loss(by_key), kind="stable").tolist()
        first, safe = next((number, safe) for number in ranked if (safe := self.anchors.safe(self.keys[number])))
        chosen = [first]
        while len(chosen) < most:
            reached = by_key[chosen].min(axis=0)
            gains = (reached - by_key).max(axis=1) >= _GAIN
            if not gains.any():
                break
            chosen.append(int(np.where(gains, loss(np.minimum(by_key, reached)), np.iinfo(np.int64).max).argmin()))
        return [self.keys[number] for number in chosen], safe


def _flattened(pool: _Pool, keys: list[Key], safe: Safe, root: Cell) -> Tables:
    tree = [root]
    for cell in tree:
        tree += cell.halves
    used = {keys[0], *(pool.candidates[number].key for cell in tree if not cell.halves for number in cell.picks)}
    keys = [key for key in keys if key in used]
    forms = list(dict.fromkeys(form for key in keys for form in key))
    seeds: dict[tuple[int, ...], int] = {}

    def numbered(candidates: Sequence[Candidate]) -> list[int]:
        rows = ((forms.index(form), *seed) for candidate in candidates for form, seed in zip(*candidate, strict=True))
        return list(dict.fromkeys(seeds.setdefault(row, len(seeds)) for row in rows))

    cases = [Case(0, 0, len(numbered(safe.candidates)))]
    cells: list[tuple[int, int, int, int]] = []
    picks: list[int] = []
    for cell in tree:
        if cell.halves:
            cells.append((cell.axis, cell.threshold, tree.index(cell.halves[0]), tree.index(cell.halves[1])))
        else:
            run = numbered([pool.candidates[number] for number in cell.picks])
            cells.append((-1, 0, len(picks), len(picks) + len(run)))
            picks += run
    bands = [list(map(forms.index, key)) for key in keys]
    recipes = [pool.recipes[form] for form in forms]
    rows = list(seeds)
    tables = Tables(pool.anchors.launch, recipes, bands, cells, picks, rows, cases, [], safe.least_ub_bytes)
    for number, (form, close) in enumerate(zip(forms, _contenders(tables, pool), strict=True)):
        known = (c.seeds[form.index] for _, n in pool.homes if form in (c := pool.candidates[n]).key)
        moves = best_moves(pool.pricers[form], known, *close)
        widening = widening_moves(recipes[number])
        tables.moves.append((len(rows), len(rows) + len(moves), len(rows) + len(moves) + len(widening)))
        rows += [(number, *move) for move in (*moves, *widening)]
    return tables


def _contenders(tables: Tables, pool: _Pool) -> list[tuple[Floats, Floats, Floats]]:
    """Return, for each band, its seeds at the sizes where its key nearly wins, those sizes, and the cost to beat."""
    samples = sample(pool.anchors.box, _POLISHED * pool.anchors.varying**2)
    sizes = np.array(samples, float)
    picks = (picks_at(tables._asdict(), point) for point in samples)
    pairs = np.array([(pick, place) for place, run in enumerate(picks) for pick in run])
    owners = np.array([row[0] for row in tables.seeds])[pairs[:, 0]]
    costs, seeds = [], []
    for number, recipe in enumerate(tables.recipes):
        count = len(recipe.fields)
        table = np.array([row[1:] if row[0] == number else (1,) * count for row in tables.seeds], float)
        which, where = pairs[owners == number].T
        prices = np.full((len(table), len(sizes)), np.inf)
        prices[which, where] = pool.pricers[recipe.band.form].paired(table, which, sizes, where)
        costs.append(prices.min(axis=0))
        seeds.append(table[prices.argmin(axis=0)])
    totals = np.array([sum(costs[number] for number in key) for key in tables.keys])
    least, found = totals.min(axis=0), []
    for band, (cost, seed) in enumerate(zip(costs, seeds, strict=True)):
        total = totals[[band in key for key in tables.keys]].min(axis=0)
        near = np.isfinite(total) & (total * (1 - 1 / CLOSE) <= least)
        found.append((seed[near], sizes[near], cost[near] - (total[near] - least[near])))
    return found
