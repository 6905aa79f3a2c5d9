"""Learns the moves that a launch tries on its best seeds. A move is a seed that keeps some fields as they are.

Cycles jump with the grid of transfers and with the last wave, so the best mix of the loops' tiles changes more often
than cells could follow.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from autotile.dynamic.arrays import Ints
from autotile.dynamic.cells import Cell
from autotile.dynamic.covering import WORTH_A_TRY, loss
from autotile.dynamic.forms import Form, Key
from autotile.dynamic.launch import CLOSE, KEEP
from autotile.dynamic.pool import Pool
from autotile.dynamic.pricing import Pricer
from autotile.dynamic.seeds import UNCAPPED, Field, Recipe, Seed, loop_of
from autotile.search.matrices import Floats

_BORROWED = 80  # parts of known seeds that are tried as moves
_HARD, _OTHERS = 150, 500  # samples on which moves are chosen: the worst served, and some of the rest
_PARTS = (1, 2, 3, 4, 6, 8, 12)
_GAIN = 25  # thousandths at one size, for which a further move is worth its time
_MOST = 2.5  # times a recipe's tries


class Contest(NamedTuple):
    """The cells' samples at which a band's key nearly wins."""

    sizes: Floats
    cells: Ints
    seeds: Floats  # the best of the cell's
    costs: Floats
    bars: Floats  # the cost below which its key wins
    gaps: Floats  # what the cell's picks cost, over the best of its shortlist


def contests(pool: Pool, keys: Sequence[Key], leaves: Sequence[Cell]) -> dict[Form, Contest]:
    sizes = np.array([point for cell in leaves for point in cell.sizes], float)
    cells = np.repeat(np.arange(len(leaves)), [len(cell.sizes) for cell in leaves])
    best = np.concatenate([cell.costs.min(axis=0) for cell in leaves])
    picks = np.full((len(leaves), max(len(cell.picks) for cell in leaves)), -1)
    for row, cell in zip(picks, leaves, strict=True):
        row[: len(cell.picks)] = cell.picks
    picks, costs, seeds = picks[cells], {}, {}
    for form in dict.fromkeys(form for key in keys for form in key):
        where, place = np.nonzero(pool.uses(form)[picks] & (picks >= 0))
        prices = np.full(picks.shape, np.inf)
        prices[where, place] = pool.pricers[form].paired(pool.seeds[form], picks[where, place], sizes, where)
        costs[form] = prices.min(axis=1)
        seeds[form] = pool.seeds[form][picks[np.arange(len(sizes)), prices.argmin(axis=1)]]
    totals = np.array([sum(costs[form] for form in key) for key in keys])
    least, found = totals.min(axis=0), {}
    for form, cost in costs.items():
        total = totals[[form in key for key in keys]].min(axis=0)
        near = np.isfinite(total) & (total * (1 - 1 / CLOSE) <= least)
        bars = cost[near] - (total[near] - least[near])
        found[form] = Contest(sizes[near], cells[near], seeds[form][near], cost[near], bars, (least / best)[near])
    return found


def best_moves(pricer: Pricer, known: Iterable[Seed], contest: Contest) -> list[Seed]:
    """Return a band's moves, in the order to try them."""
    ranked = np.argsort(-contest.gaps, kind="stable")
    rows = np.union1d(ranked[:_HARD], np.arange(0, len(ranked), len(ranked) // _OTHERS + 1))
    sizes, seeds, costs, bars = contest.sizes[rows], contest.seeds[rows], contest.costs[rows], contest.bars[rows]
    moves = list(dict.fromkeys([*_plain(pricer.recipe), *_borrowed(pricer.recipe, known)]))
    table = np.array(moves, float).reshape(len(moves), seeds.shape[1])
    tried, changed, chosen = np.zeros((len(moves), len(sizes))), np.arange(len(sizes)), list[Seed]()
    while moves and len(changed) and len(chosen) < pricer.recipe.tries * _MOST:
        trials = _moved(seeds[changed], table[:, None]).reshape(-1, table.shape[1])
        prices = pricer.paired(trials, np.arange(len(trials)), sizes, np.tile(changed, len(moves)))
        tried[:, changed] = prices.reshape(len(moves), -1)
        gains = loss(_gains(np.minimum(costs, bars), tried)).sum(axis=1)
        if gains[best := int(gains.argmax())] < loss(_GAIN):
            break
        chosen.append(moves[best])
        changed = np.flatnonzero(tried[best] < costs)
        seeds[changed] = _moved(seeds[changed], table[best])
        costs[changed] = tried[best, changed]
    return chosen


def cells_that_gain(pricer: Pricer, moves: Sequence[Seed], contest: Contest) -> Iterator[set[int]]:
    """Yield, for each move, the cells in which it is worth its time. Small sizes need hardly any."""
    sizes, cells, seeds, costs, bars, _ = contest
    each, counts = np.arange(len(sizes)), np.bincount(cells)
    for move in np.array(moves, float):
        trials = _moved(seeds, move)
        tried = pricer.paired(trials, each, sizes, each)
        worth = np.bincount(cells, loss(_gains(np.minimum(costs, bars), tried))) > WORTH_A_TRY * counts
        better = worth[cells] & (tried < costs)
        seeds, costs = np.where(better[:, None], trials, seeds), np.where(better, tried, costs)
        yield set(np.flatnonzero(worth).tolist())


def _moved(seeds: Floats, move: Floats) -> Floats:
    return np.where(move == KEEP, seeds, move)


def _gains(old: Floats, new: Floats) -> Ints:
    return np.asarray(np.maximum(old / new - 1, 0) * 1000, np.int64)


def widening_moves(recipe: Recipe) -> list[Seed]:
    """Return moves for launches with fewer cores. They give one loop, and then all, the largest tiles."""
    changes = (_grown(loops, k) for k in recipe.fillers for loops in ([k], recipe.dealt))
    return list(dict.fromkeys(tuple(change.get(field, KEEP) for field in recipe.fields) for change in changes))


def _grown(loops: Iterable[int], filler: int) -> dict[Field, int]:
    change: dict[Field, int] = {("fill",): filler + 1}
    for k in loops:
        change |= {("cap", k, 0): UNCAPPED, ("trips", k): 1, ("parts", k): 1}
    return change


def _plain(recipe: Recipe) -> Iterator[Seed]:
    """Return moves that set a tile to a power of two or the whole loop, or choose the filler, parts or copies."""
    fields = recipe.fields
    changes: list[dict[Field, int]] = []
    for k in recipe.free:
        for tile in (*(16 << power for power in range(6)), UNCAPPED):
            change = {("cap", k, 0): tile, ("trips", k): 1, ("multiple", k): tile if tile < UNCAPPED else 1}
            uncapped = change | {("cap", k, 1): UNCAPPED}
            changes += [change, {("cap", k, 1): tile}, uncapped]
            changes += [uncapped | {("fill",): other + 1} for other in recipe.fillers if other != k]
    changes += [{("fill",): k + 1} for k in (-1, *recipe.fillers)]
    for k, count in itertools.product(recipe.program.shared, _PARTS):
        changes += [{("parts", k): count, ("fill",): filler + 1} for filler in (-1, *recipe.fillers)]
        changes += [_grown([filler], filler) | {("parts", k): count} for filler in recipe.fillers if filler != k]
    copies = {field: variable.high for field, variable in fields.items() if field[0] == "copies"}
    changes += [copies, *({field: count} for field, most in copies.items() for count in (1, most))]
    return (tuple(change.get(field, KEEP) for field in fields) for change in changes if change.keys() & fields.keys())


def _borrowed(recipe: Recipe, known: Iterable[Seed]) -> list[Seed]:
    """Return the commonest parts of known seeds: their fields for one loop, and those for all the other loops."""
    counts: Counter[Seed] = Counter()
    for seed in known:
        pairs = list(zip(recipe.fields, seed, strict=True))
        for k in recipe.free:
            counts[tuple(value if loop_of(field) == k else KEEP for field, value in pairs)] += 1
            counts[tuple(KEEP if loop_of(field) == k else value for field, value in pairs)] += 1
    return [seed for seed, _ in counts.most_common(_BORROWED)]
