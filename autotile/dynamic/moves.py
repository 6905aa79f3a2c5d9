"""Improves seeds by trial: before launch by random changes, and at launch by moves that are learnt here.

A plan costs as much as thousands of trials, so trials fill the gaps between the plans. A move is a seed
that keeps some fields as they are. Cycles jump with the grid of transfers and with the last wave, so the best mix of
the loops' tiles changes more often than cells could follow.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from autotile.dynamic.arrays import Pricer
from autotile.dynamic.cells import loss
from autotile.dynamic.launch import KEEP
from autotile.dynamic.seeds import UNCAPPED, Field, Recipe, Seed
from autotile.ir.formula import Formula, high
from autotile.search.matrices import Floats

_CANDIDATES = 150
_GAIN = 25  # thousandths at one size, for which a further move is worth its time
_GENERATIONS, _TRIALS = 8, 24
_LEAST_RATIO = 1.01  # a change for less would only tie the seed to one size


def best_moves(pricer: Pricer, known: Iterable[Seed], seeds: Floats, sizes: Floats, bars: Floats) -> list[Seed]:
    """Return moves in the order to try them. `seeds[n]` is the best so far at `sizes[n]`, and must beat `bars[n]`."""
    moves = list(dict.fromkeys([*_plain(pricer.recipe), *_borrowed(pricer.recipe, known)]))
    table, places = np.array(moves, float).reshape(len(moves), seeds.shape[1]), np.arange(len(sizes))
    seeds, costs = seeds.copy(), pricer.paired(seeds, places, sizes, places)
    tried, changed, chosen = np.zeros((len(moves), len(sizes))), places, list[Seed]()
    while moves and len(changed) and len(chosen) < pricer.recipe.tries * 5 // 4:
        trials = np.where(table[:, None] == KEEP, seeds[changed], table[:, None]).reshape(-1, table.shape[1])
        prices = pricer.paired(trials, np.arange(len(trials)), sizes, np.tile(changed, len(moves)))
        tried[:, changed] = prices.reshape(len(moves), -1)
        gains = loss((np.maximum(np.minimum(costs, bars) / tried - 1, 0) * 1000).astype(np.int64))
        if gains[best := int(gains.argmax())] < loss(np.array([_GAIN])):
            break
        chosen.append(moves[best])
        changed = np.flatnonzero(tried[best] < costs)
        seeds[changed] = np.where(table[best] == KEEP, seeds[changed], table[best])
        costs[changed] = tried[best, changed]
    return chosen


def widening_moves(recipe: Recipe) -> list[Seed]:
    """Return moves for launches with fewer cores. They give one loop, and then all, the largest tiles."""

    def grown(loops: Iterable[int], filler: int) -> Seed:
        change: dict[Field, int] = {("fill",): filler + 1}
        for k in loops:
            change |= {("cap", k, 0): UNCAPPED, ("trips", k): 1, ("parts", k): 1}
        return tuple(change.get(field, KEEP) for field in recipe.fields)

    return list(dict.fromkeys(grown(loops, k) for k in recipe.fillers for loops in ([k], recipe.dealt)))


def _loop(field: Field) -> int | None:
    return None if field[0] in ("fill", "copies") else int(field[1])


def _plain(recipe: Recipe) -> Iterator[Seed]:
    """Return moves that set a tile to a power of two or the whole loop, choose the filler, or set the copies."""
    fields = recipe.fields
    changes: list[dict[Field, int]] = []
    for k in recipe.free:
        for tile in (*(16 << power for power in range(6)), UNCAPPED):
            change = {("cap", k, 0): tile, ("trips", k): 1, ("multiple", k): tile if tile < UNCAPPED else 1}
            uncapped = change | {("cap", k, 1): UNCAPPED}
            changes += [change, {("cap", k, 1): tile}, uncapped]
            changes += [uncapped | {("fill",): other + 1} for other in recipe.fillers if other != k]
    changes += [{("fill",): k + 1} for k in (-1, *recipe.fillers)]
    copies = {field: variable.high for field, variable in fields.items() if field[0] == "copies"}
    changes += [copies, *({field: count} for field, most in copies.items() for count in (1, most))]
    return (tuple(change.get(field, KEEP) for field in fields) for change in changes if change.keys() & fields.keys())


def _borrowed(recipe: Recipe, known: Iterable[Seed]) -> list[Seed]:
    """Return the commonest parts of known seeds: their fields for one loop, and those for all the other loops."""
    counts: Counter[Seed] = Counter()
    for seed in known:
        pairs = list(zip(recipe.fields, seed, strict=True))
        for k in recipe.free:
            counts[tuple(value if _loop(field) == k else KEEP for field, value in pairs)] += 1
            counts[tuple(KEEP if _loop(field) == k else value for field, value in pairs)] += 1
    return [seed for seed, _ in counts.most_common(_CANDIDATES)]


def refined(pricer: Pricer, seeds: Floats, sizes: Floats) -> Floats:
    """Return a seed for each row of sizes that is at least as good there as the given one."""
    fields, rows = pricer.recipe.fields, np.arange(len(sizes))
    random = np.random.RandomState(0)  # NumPy keeps this generator's stream for good
    costs = pricer.paired(seeds, rows, sizes, rows)
    for _ in range(_GENERATIONS if fields else 0):
        trials = np.repeat(seeds, _TRIALS, axis=0)
        changed = random.randint(len(fields), size=(3, len(trials)))
        changed[1:] = np.where(random.randint(2, size=changed[1:].shape), changed[1:], -1)
        for column, (field, variable) in enumerate(fields.items()):
            drawn = (changed == column).any(axis=0)
            granule = high(pricer.recipe.program.granules[field[1]]) if field[0] == "cap" else 1
            values = _changed(field, trials[drawn, column], granule, variable, random)
            trials[drawn, column] = np.clip(values, variable.low, variable.high)
        prices = pricer.paired(trials, np.arange(len(trials)), sizes, rows.repeat(_TRIALS)).reshape(-1, _TRIALS)
        best = prices.argmin(axis=1)
        better = prices[rows, best] * _LEAST_RATIO < costs
        seeds = np.where(better[:, None], trials[rows * _TRIALS + best], seeds)
        costs = np.where(better, prices[rows, best], costs)
    return seeds


def _changed(field: Field, values: Floats, granule: int, variable: Formula, random: np.random.RandomState) -> Any:
    def one_of(*choices: Any) -> Any:
        return np.choose(random.randint(len(choices), size=len(values)), choices)

    def below(limit: int) -> Any:
        return random.randint(limit, size=len(values))

    if field[0] == "copies":
        return 1 + variable.high - values
    if field[0] == "fill":
        return below(variable.high + 1)
    if field[0] == "multiple":
        return one_of(1, 16 << below(5))
    if field[0] == "cap":
        near = np.ceil(np.where(values < UNCAPPED, values * (4 + below(12)) / 8, granule << below(6)) / granule)
        return one_of(UNCAPPED, near * granule, near * granule, granule << below(6))
    return one_of(1, values + 1, values - 1, 2 + below(11))
