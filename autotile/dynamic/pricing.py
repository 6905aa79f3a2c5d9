"""What the launch search would find for many seeds at many sizes, worked out in NumPy.

What depends only on the sizes is worked out in doubles. The rest is in singles, which take half the time and are exact
up to 2^24. An error beyond that can only misrank seeds, since a launch checks its tiles in integers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autotile.dynamic.arrays import Ints, compiled, inputs_of
from autotile.dynamic.seeds import Recipe
from autotile.dynamic.statements import routines
from autotile.ir.formula import Formula, Number
from autotile.search.matrices import Floats

DELAY = 0.003  # of the cost, for each round of shrinking, so that training prefers seeds that fit at once
_CHUNK = 1 << 14  # so that the arrays stay in the cache
_ROUNDS = 2  # a launch shrinks tiles more often, but training counts on no seed that needs it

_Arrays = Mapping[Formula, Any]


class _Step:
    """One routine of the launch search."""

    def __init__(self, result: Number, stores: Mapping[Formula, Number], unknowns: Sequence[Formula]) -> None:
        self.stored, results = list(stores), [result, *stores.values()]
        self.used, self.given = inputs_of(results, unknowns)
        self.routine = compiled(results, [*self.used, *self.given], np.float32)

    def __call__(self, state: _Arrays, by_size: _Arrays, where: Ints) -> tuple[Any, _Arrays]:
        """Return its result and what it stores, for states that are at the sizes numbered `where`."""
        given = (by_size[node].take(where) for node in self.given)
        result, *stored = self.routine(len(where), *(state[unknown] for unknown in self.used), *given)
        return result, dict(zip(self.stored, stored, strict=True))


class Pricer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, band = recipe, recipe.band
        unknowns = [*recipe.fields.values(), *band.variables]
        steps = [_Step(result, stores, unknowns) for result, stores in routines(recipe).values()]
        self._propose, self._squeeze, self._price = steps
        self._given = list(dict.fromkeys(node for step in steps for node in step.given))
        self._prepare = compiled([band.serves, *self._given], band.launch.inputs, np.float64)

    @np.errstate(over="ignore", invalid="ignore")
    def paired(self, seeds: Floats, which: Ints, sizes: Floats, where: Ints, rounds: int = _ROUNDS) -> Floats:
        """Return the cost of `seeds[which[n]]` at `sizes[where[n]]`, with all cores and memory, or infinity."""
        launch, costs = self.recipe.band.launch, np.full(len(which), np.inf)
        whole_chip = (np.full(len(sizes), float(limit.high)) for limit in (launch.cores, launch.ub_bytes))
        serves, *given = self._prepare(len(sizes), *sizes.T, *whole_chip)
        by_size = {node: values.astype(np.float32) for node, values in zip(self._given, given, strict=True)}
        places = np.flatnonzero(serves[where])
        table, columns = seeds.T.astype(np.float32, order="C"), which[places]
        for delay in range(rounds):
            if not len(places):
                break
            tables, left = [], []
            for start in range(0, len(places), _CHUNK):
                at, fields = places[start : start + _CHUNK], table.take(columns[start : start + _CHUNK], axis=1)
                state = dict(zip(self.recipe.fields.values(), fields, strict=True))
                fits, tiles = self._propose(state, by_size, where[at])
                state |= tiles
                if len(hits := np.flatnonzero(fits == 1)):
                    fitting = {unknown: state[unknown].take(hits) for unknown in self._price.used}
                    costs[at[hits]] = self._price(fitting, by_size, where[at[hits]])[0] * (1 + DELAY * delay)
                if len(misses := np.flatnonzero(fits == 0)) and delay + 1 < rounds:
                    state = {unknown: values.take(misses) for unknown, values in state.items()}
                    shrunk, smaller = self._squeeze(state, by_size, where[at[misses]])
                    state |= smaller
                    tables.append([state[field] for field in self.recipe.fields.values()])
                    left.append(np.where(shrunk == 1, at[misses], -1))
            if not left or not len(table):
                break
            table, places = np.concatenate(tables, axis=1), np.concatenate(left)
            places = places[columns := np.flatnonzero(places >= 0)]
        return np.where(np.isnan(costs), np.inf, costs)
