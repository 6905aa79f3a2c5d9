"""Breeds better seeds at many sizes. A plan costs as much as thousands of trials, so trials fill the gaps.

A good tile seldom pays until the inner tiles and the copies suit it, which single changes would not reach. So a trial
also takes whole loops from a seed that wins at other sizes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import RandomState

from autotile.dynamic.anchors import Candidate
from autotile.dynamic.arrays import Ints
from autotile.dynamic.forms import Key
from autotile.dynamic.pool import Pool
from autotile.dynamic.sampling import Sizes, leaning_large, sample
from autotile.dynamic.seeds import UNCAPPED, Field, Recipe, loop_of
from autotile.ir.formula import Formula, high
from autotile.search.matrices import Floats

_SIZES = 600  # in a round
_ROUNDS, _AROUND = 2, 4  # each later round has so many sizes around each of those that gained most
_STARTS = 32  # the nearest candidates of a key, of which the best is bred
_GENERATIONS, _TRIALS = 8, 32
_PATIENCE = 3  # generations without a gain
_SHARING = 4  # every so many generations, keys try each other's seeds
_LEADING = 1.02  # times the best cost, within which a seed may be a mate
_BEHIND = 0.3  # a key that costs so much more again is not bred there. It falls with each generation
_SECOND = 1.6  # but the second best is, up to this ratio
_CROSSED = 0.7  # the share of trials that have a mate
_MATES = 3  # of which the nearest is taken
_STEP, _LEAST_RATIO = 1.003, 1.01  # a trial or a new candidate that gains less would only tie the seed to one size
_WEIGHTS = {"cap": 4, "trips": 3, "parts": 3, "fill": 2, "multiple": 2, "copies": 1}  # how often a field changes


class Round:
    """Breeds every key of the pool at some sizes."""

    def __init__(self, pool: Pool, sizes: list[Sizes]) -> None:
        self.pool, self.sizes = pool, sizes
        random = RandomState(len(pool.homes))  # NumPy keeps this generator's stream for good
        self.broods = [_Brood(pool, key, np.array(sizes, float)) for key in pool.keys]
        self.before = self.costs
        for generation in range(_GENERATIONS):
            if (generation + 1) % _SHARING == 0:
                self._share()
            best, second = np.sort(self.costs, axis=0)[:2][[0, -1]]
            bar = best * (_LEADING + _BEHIND * (1 - generation / _GENERATIONS))
            bar = np.maximum(bar, np.minimum(second, _SECOND * best))
            for brood in self.broods:
                brood.step(best, bar, random)

    def _share(self) -> None:
        """Let each key try the tiles of the one that leads, so that no key seems needed for its luck alone."""
        leaders = self.costs.argmin(axis=0)
        for brood in self.broods:
            brood.follow([(other, np.flatnonzero(leaders == n)) for n, other in enumerate(self.broods)])

    @property
    def costs(self) -> Floats:
        """By key and size."""
        return np.array([brood.total for brood in self.broods])

    def harvest(self) -> list[Sizes]:
        """Add the new winners among the pool's present keys. Return their sizes, those that gained most first."""
        kept = np.flatnonzero([brood.key in self.pool.keys for brood in self.broods])
        costs = self.costs[kept]
        gains = np.minimum(self.before[kept].min(axis=0), np.finfo(float).max) / costs.min(axis=0)
        places = [n for n in np.argsort(-gains, kind="stable") if gains[n] > _LEAST_RATIO]
        winners = costs.argmin(axis=0)
        self.pool.add((self.sizes[n], self.broods[kept[winners[n]]].candidate(n)) for n in places)
        return [self.sizes[n] for n in places]


def first_round(pool: Pool) -> Round:
    """Breed all over the ranges. One range has few enough sizes to cover densely."""
    count = _SIZES // 4 if pool.has_zeros else _SIZES * 3 if pool.varying == 1 else _SIZES
    sizes = leaning_large(pool.box, count)
    return Round(pool, list(dict.fromkeys([*sizes, *(home for home, _ in pool.homes)])))


def refine(pool: Pool, hard: list[Sizes]) -> None:
    """Breed around the sizes that gained most, again and again."""
    for _ in range(0 if pool.has_zeros else _ROUNDS):
        around = (point for home in hard[: _SIZES // _AROUND] for point in sample(_around(home, pool.box), _AROUND))
        hard = Round(pool, list(dict.fromkeys(around))).harvest() if hard else []


def _around(sizes: Sizes, box: Sequence[range]) -> list[range]:
    return [range(max(n // 2, side.start), min(2 * n + 1, side.stop)) for n, side in zip(sizes, box, strict=True)]


def _octaves(sizes: Floats) -> Floats:
    """Nearly the logarithms, in arithmetic on which all machines agree."""
    mantissa, exponent = np.frexp(sizes)
    return np.asarray(exponent + 2 * mantissa)


class _Brood:
    """A key's best seeds so far, for each band and each size."""

    def __init__(self, pool: Pool, key: Key, sizes: Floats) -> None:
        self.key, self.sizes, self.pricers = key, sizes, [pool.pricers[form] for form in key]
        self.octaves = _octaves(sizes)
        homes, each = np.flatnonzero(pool.owners[pool.numbers] == pool.keys.index(key)), np.arange(len(sizes))
        distances = np.abs(self.octaves[:, None] - _octaves(pool.origins[homes])).sum(axis=2)
        near = pool.numbers[homes[np.argsort(distances, axis=1, kind="stable")[:, :_STARTS]]]
        always = pool.everywhere[pool.owners[pool.everywhere] == pool.keys.index(key)]
        near = np.hstack([near, np.tile(always, (len(sizes), 1))])
        self.seeds, self.costs = [], []
        for form, pricer in zip(key, self.pricers, strict=True):
            costs = pricer.paired(pool.seeds[form], near.ravel(), sizes, each.repeat(near.shape[1])).reshape(near.shape)
            self.seeds.append(pool.seeds[form][near[each, costs.argmin(axis=1)]])
            self.costs.append(costs.min(axis=1))
        self.idle = np.zeros(len(sizes))  # generations since the last gain

    @property
    def total(self) -> Floats:
        return np.asarray(np.sum(self.costs, axis=0))

    def candidate(self, place: int) -> Candidate:
        return Candidate(self.key, tuple(tuple(map(int, seeds[place])) for seeds in self.seeds))

    def follow(self, leaders: Sequence[tuple[_Brood, Ints]]) -> None:
        """Try the seeds of other keys, each at some places, as far as their fields are this key's too."""
        alike = [(other, places) for other, places in leaders if other is not self and len(other.key) == len(self.key)]
        where = np.concatenate([np.zeros(0, int), *(places for _, places in alike)])
        for band, (pricer, seeds, costs) in enumerate(zip(self.pricers, self.seeds, self.costs, strict=True)):
            trials = np.tile(np.array(pricer.recipe.seed({}), float), (len(self.sizes), 1))
            for other, places in alike:
                theirs = dict(zip(other.pricers[band].recipe.fields, other.seeds[band][places].T, strict=True))
                for column, (field, variable) in enumerate(pricer.recipe.fields.items()):
                    if field in theirs:
                        trials[places, column] = np.minimum(theirs[field], variable.high)
            prices = pricer.paired(trials, where, self.sizes, where)
            better = prices * _STEP < costs[where]
            seeds[where[better]], costs[where[better]] = trials[where[better]], prices[better]
            self.idle[where[better]] = 0

    def step(self, best: Floats, bar: Floats, random: RandomState) -> None:
        """Breed one generation, at the sizes where the key costs at most `bar`."""
        before = self.total
        near = np.isfinite(before) & (before <= bar)
        if not len(rows := np.flatnonzero(near & (self.idle < _PATIENCE))):
            return
        donors = np.flatnonzero(near & (before <= best * _LEADING))
        where = rows.repeat(_TRIALS)
        for pricer, seeds, costs in zip(self.pricers, self.seeds, self.costs, strict=True):
            if pricer.recipe.fields:
                mates = seeds[self._mates(where, donors if len(donors) else rows, random)]
                trials = _trials(pricer.recipe, seeds[where], mates, random)
                prices = pricer.paired(trials, np.arange(len(trials)), self.sizes, where).reshape(-1, _TRIALS)
                better = np.flatnonzero(prices.min(axis=1) * _STEP < costs[rows])
                chosen = better * _TRIALS + prices[better].argmin(axis=1)
                seeds[rows[better]], costs[rows[better]] = trials[chosen], prices.ravel()[chosen]
        self.idle = np.where(self.total * _STEP < before, 0, self.idle + 1)

    def _mates(self, where: Ints, donors: Ints, random: RandomState) -> Ints:
        """Return, for each size, the nearest of a few donors."""
        drawn = donors[random.randint(len(donors), size=(_MATES, len(where)))]
        distances = sum(np.abs(axis[drawn] - axis[where]) for axis in self.octaves.T)
        return np.asarray(drawn[np.argmin(distances, axis=0), np.arange(len(where))])


def _trials(recipe: Recipe, seeds: Floats, mates: Floats, random: RandomState) -> Floats:
    """Return each seed with some groups of its mate's fields, or with up to three fields changed, or with both."""
    count, fields = len(seeds), recipe.fields
    groups = [field[0] if loop_of(field) is None else loop_of(field) for field in fields]
    crossed = random.random_sample(count) < _CROSSED
    taken = random.randint(2, size=(count, len(fields)), dtype=bool)[:, list(map(groups.index, groups))]
    trials = np.where(taken & crossed[:, None], mates, seeds)
    lots = np.repeat(np.arange(len(fields)), [_WEIGHTS[field[0]] for field in fields])
    changed = lots[random.randint(len(lots), size=(3, count))]
    skipped = random.randint(2, size=changed.shape, dtype=bool)
    changed[0, skipped[0] & crossed] = changed[1:][skipped[1:] | crossed] = -1
    for column, (field, variable) in enumerate(fields.items()):
        drawn = np.flatnonzero((changed == column).any(axis=0))
        granule = high(recipe.program.granules[field[1]]) if field[0] == "cap" else 1
        values = _changed(field, trials[drawn, column], granule, variable, random)
        trials[drawn, column] = np.clip(values, variable.low, variable.high)
        if field[0] == "cap" and not field[2]:  # these would hide the new cap
            hiding = [n for n, other in enumerate(fields) if other in (("trips", field[1]), ("multiple", field[1]))]
            trials[drawn[::2, None], hiding] = 1
    return trials


def _changed(field: Field, values: Floats, granule: int, variable: Formula, random: RandomState) -> Any:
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
        return one_of(UNCAPPED, near * granule, near * granule, granule << below(6), granule * (1 + below(32)))
    return one_of(1, values + 1, values - 1, 2 + below(11), 1 + below(48))
