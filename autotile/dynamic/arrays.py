"""What the launch search would find for many seeds at many sizes, worked out in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from autotile.dynamic.launch import ROUNDS
from autotile.dynamic.seeds import Recipe, Seed
from autotile.dynamic.statements import code, places_of, routines
from autotile.ir.formula import Formula, Number
from autotile.search.matrices import Floats

_CHUNK = 1 << 12  # so that the arrays stay in the cache

# Doubles are exact for tiles and sizes, divide several times faster than integers, and need no cap.
_SPELLINGS = {
    "add": "{0} + {1}",
    "mul": "{0} * {1}",
    "div": "floor(divide({0}, {1}))",
    "ceil": "ceil(divide({0}, {1}))",
    "mod": "mod({0}, {1})",
    "min": "minimum({0}, {1})",
    "max": "maximum({0}, {1})",
    "at_most": "double(less_equal({0}, {1}))",
    "equal": "double(equal({0}, {1}))",
    "where": "where({0}, {1}, {2})",
    "gcd": "double(gcd(int64({0}), int64({1})))",
}
_NAMES = vars(np) | {"mod": lambda a, b: a - np.floor(a / b) * b}  # NumPy's own takes far longer

_Routine = Callable[[Sequence[Any]], list[Any]]


def _routine(results: Sequence[Number], places: Mapping[Formula, int]) -> _Routine:
    """Return a function from an array for each variable to one for each result, or a number where that is the same."""
    definitions, texts = code(results, places, lambda node: _SPELLINGS[node.op])
    lines = [*(f"{name} = {text}" for name, text in definitions), f"return [{', '.join(texts[r] for r in results)}]"]
    names: dict[str, _Routine] = {}
    exec("\n    ".join(["def routine(x):", *lines]), _NAMES, names)
    return names["routine"]


class Pricer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.places, (progress, squeezed) = recipe, places_of(recipe), recipe.squeeze
        self.proposed, self.squeezed = ([self.places[name] for name in names] for names in (recipe.proposal, squeezed))
        self.propose = _routine([routines(recipe)["propose"][0], *recipe.proposal.values()], self.places)
        self.squeeze = _routine([progress, *squeezed.values()], self.places)
        self.price = _routine([recipe.band.cost], self.places)

    def __call__(self, seeds: Sequence[Seed], sizes: Floats) -> Floats:
        """Return the cost of each seed at each row of sizes, with all cores and memory. It is infinite if none fits."""
        table, shape = np.array(seeds, float).reshape(len(seeds), -1), (len(seeds), len(sizes))
        which, where = np.indices(shape).reshape(2, -1)
        return self.paired(table, which, sizes, where).reshape(shape)

    def paired(self, seeds: Floats, which: Any, sizes: Floats, where: Any) -> Floats:
        """Return the cost of `seeds[which[n]]` at `sizes[where[n]]`, for each n."""
        band, costs = self.recipe.band, np.full(len(which), np.inf)
        ones = [band.launch.ranges.names.index(name) for name in band.form.ones]
        places = np.flatnonzero((sizes[:, ones] == 1).all(axis=1)[where])
        for start in range(0, len(places), 8 * _CHUNK):  # so many that the late rounds, which few reach, are not short
            at = places[start : start + 8 * _CHUNK]
            x, count = np.empty((len(self.places), len(at))), sizes.shape[1]
            x[:count], x[count], x[count + 1] = sizes[where[at]].T, band.launch.cores.high, band.launch.ub_bytes.high
            x[count + 2 : count + 2 + seeds.shape[1]] = seeds[which[at]].T
            states, found = zip(*self._fitting(x, at), strict=True)
            costs[np.concatenate(found)] = _run(self.price, np.concatenate(states, axis=1), [])
        return costs

    def _fitting(self, x: Floats, at: Any) -> Iterator[tuple[Floats, Any]]:
        """Yield the states that fit after each round, with their places."""
        for _ in range(ROUNDS):
            fits = _run(self.propose, x, self.proposed) != 0
            yield x.compress(fits, axis=1), at[fits]
            x, at = x.compress(~fits, axis=1), at[~fits]
            shrunk = _run(self.squeeze, x, self.squeezed) != 0
            if not shrunk.any():
                return
            x, at = x.compress(shrunk, axis=1), at[shrunk]


def _run(routine: _Routine, x: Floats, stored: Sequence[int]) -> Floats:
    """Return the first result for each column of `x`, and store the others in those of its rows."""
    first = np.empty(x.shape[1])
    for start in range(0, len(first), _CHUNK):
        part = x[:, start : start + _CHUNK]
        first[start : start + _CHUNK], *others = routine(list(part))
        for row, values in zip(stored, list(map(np.array, others)), strict=True):  # a result may be a row of `x`
            part[row] = values
    return first
