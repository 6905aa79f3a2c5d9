"""Improves seeds by trial. An ILP answer costs as much as thousands of trials, so these fill the gaps."""

from __future__ import annotations

from typing import Any

import numpy as np

from autotile.dynamic.arrays import Pricer
from autotile.dynamic.seeds import UNCAPPED, Field
from autotile.ir.formula import Formula, high
from autotile.search.candidates import Floats

_GENERATIONS, _TRIALS = 8, 24
_GAIN = 1.01  # a change for less would only tie the seed to one size


def refined(pricer: Pricer, seeds: Floats, sizes: Floats) -> Floats:
    """A seed for each row of sizes, at least as good there as the given one."""
    fields, rows = pricer.recipe.fields, np.arange(len(sizes))
    random = np.random.RandomState(0)  # NumPy keeps this generator's stream for good
    costs = pricer.paired(seeds, rows, sizes, rows)
    for _ in range(_GENERATIONS if fields else 0):
        trials = np.repeat(seeds, _TRIALS, axis=0)
        changed = random.randint(len(fields), size=(3, len(trials)))
        changed[1:] = np.where(random.randint(2, size=changed[1:].shape), changed[1:], -1)
        for column, (field, variable) in enumerate(fields.items()):
            own = (changed == column).any(axis=0)
            granule = high(pricer.recipe.program.granules[field[1]]) if field[0] == "cap" else 1
            values = _changed(field, trials[own, column], granule, variable, random)
            trials[own, column] = np.clip(values, variable.low, variable.high)
        prices = pricer.paired(trials, np.arange(len(trials)), sizes, rows.repeat(_TRIALS)).reshape(-1, _TRIALS)
        best = prices.argmin(axis=1)
        better = prices[rows, best] * _GAIN < costs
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
