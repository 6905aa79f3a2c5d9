"""Learns the moves that polish a cell's best seed at launch. A move is a seed that keeps some fields as they are.

Cycles jump with the grid of transfers and with the last wave, so the best mix of the loops' tiles changes more often
than cells could follow.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from autotile.dynamic.arrays import Pricer
from autotile.dynamic.cells import loss
from autotile.dynamic.launch import KEEP
from autotile.dynamic.seeds import UNCAPPED, Field, Recipe, Seed
from autotile.search.candidates import Floats

_CANDIDATES = 150
_GAIN = 25  # thousandths at one size, for which a further move is worth its time


def best_moves(pricer: Pricer, known: Iterable[Seed], seeds: Floats, sizes: Floats, bars: Floats) -> list[Seed]:
    """In the order in which to try them, when `seeds[n]` is the best so far at `sizes[n]`, and must beat `bars[n]`."""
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
    """For fewer cores than the seeds were learnt with: a loop, and then each, takes tiles as large as may be."""

    def grown(loops: Iterable[int], filler: int) -> Seed:
        own: dict[Field, int] = {("fill",): filler + 1}
        for k in loops:
            own |= {("cap", k, 0): UNCAPPED, ("trips", k): 1, ("parts", k): 1}
        return tuple(own.get(field, KEEP) for field in recipe.fields)

    return list(dict.fromkeys(grown(loops, k) for k in recipe.fillers for loops in ([k], recipe.dealt)))


def _loop(field: Field) -> int | None:
    return None if field[0] in ("fill", "copies") else int(field[1])


def _plain(recipe: Recipe) -> Iterator[Seed]:
    """Tiles that are powers of two or whole, each loop to fill the cores, and each number of copies."""
    fields = recipe.fields
    changes: list[dict[Field, int]] = []
    for k in recipe.free:
        for tile in (*(16 << power for power in range(6)), UNCAPPED):
            own = {("cap", k, 0): tile, ("trips", k): 1, ("multiple", k): tile if tile < UNCAPPED else 1}
            changes += [own, {("cap", k, 1): tile}, own | {("cap", k, 1): UNCAPPED}]
            changes += [own | {("cap", k, 1): UNCAPPED, ("fill",): other + 1} for other in recipe.fillers if other != k]
    changes += [{("fill",): k + 1} for k in (-1, *recipe.fillers)]
    copies = {field: own.high for field, own in fields.items() if field[0] == "copies"}
    changes += [copies, *({field: count} for field, most in copies.items() for count in (1, most))]
    return (tuple(own.get(field, KEEP) for field in fields) for own in changes if own.keys() & fields.keys())


def _borrowed(recipe: Recipe, known: Iterable[Seed]) -> list[Seed]:
    """The commonest parts of seeds: what they say of one loop, and what they say of all the others."""
    counts: Counter[Seed] = Counter()
    for seed in known:
        pairs = list(zip(recipe.fields, seed, strict=True))
        for k in recipe.free:
            counts[tuple(value if _loop(field) == k else KEEP for field, value in pairs)] += 1
            counts[tuple(KEEP if _loop(field) == k else value for field, value in pairs)] += 1
    return [seed for seed, _ in counts.most_common(_CANDIDATES)]
