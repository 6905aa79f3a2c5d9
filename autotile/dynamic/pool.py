"""The candidates that training has found so far, each with the sizes that it came from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from autotile.dynamic.anchors import Anchors, Candidate
from autotile.dynamic.arrays import Ints
from autotile.dynamic.forms import Form, Key
from autotile.dynamic.full_tiles import full_tiles
from autotile.dynamic.pricing import Pricer
from autotile.dynamic.sampling import Sizes
from autotile.search.matrices import Floats


class Pool:
    """A home is a candidate with sizes at which it won. Arrays refer to a candidate by its place in `candidates`."""

    def __init__(self, anchors: Anchors) -> None:
        self.box, self.varying, self.has_zeros = anchors.box, anchors.varying, bool(anchors.launch.ranges.zeros)
        self.homes = list(dict.fromkeys(anchors.candidates()))
        keys = dict.fromkeys(candidate.key for _, candidate in self.homes)
        recipes = {recipe.band.form: recipe for key in keys for recipe in anchors.recipes(key) or ()}
        self.pricers = {form: Pricer(recipe) for form, recipe in recipes.items()}
        self.everywhere = np.zeros(0, int)  # the candidates that are tried however far from their homes
        self._number()

    def keep(self, keys: Sequence[Key]) -> None:
        """Drop the candidates of all other keys."""
        self.homes = [(sizes, candidate) for sizes, candidate in self.homes if candidate.key in keys]
        self._number()

    def add(self, homes: Iterable[tuple[Sizes, Candidate]]) -> None:
        self.homes += homes
        self._number()

    def add_full_tiles(self, key: Key) -> None:
        """Add seeds for each of the key's bands that is on the cube."""
        largest = tuple(side[-1] for side in self.box)
        others = next(candidate.seeds for candidate in self.candidates if candidate.key == key)
        found = [
            Candidate(key, (*others[: form.index], seed, *others[form.index + 1 :]))
            for form in key
            if self.pricers[form].recipe.program.matrix
            for seed in full_tiles(self.pricers[form], largest)
        ]
        self.add((largest, candidate) for candidate in found)
        self.everywhere = self.numbers[len(self.homes) - len(found) :]

    def _number(self) -> None:
        numbers: dict[Candidate, int] = {}
        self.numbers = np.array([numbers.setdefault(candidate, len(numbers)) for _, candidate in self.homes])
        self.origins = np.array([sizes for sizes, _ in self.homes], float)  # like `numbers`, one for each home
        self.candidates = list(numbers)
        self.keys = list(dict.fromkeys(candidate.key for candidate in self.candidates))
        self.owners = np.array([self.keys.index(candidate.key) for candidate in self.candidates])
        self.seeds: dict[Form, Floats] = {}  # a row for each candidate, which is 0 if its key lacks the band
        for form in dict.fromkeys(form for key in self.keys for form in key):
            self.seeds[form] = np.zeros((len(numbers), len(self.pricers[form].recipe.fields)))
            users = np.flatnonzero(self.uses(form))
            self.seeds[form][users] = [self.candidates[number].seeds[form.index] for number in users]

    def uses(self, form: Form) -> NDArray[np.bool_]:
        """Return, for each candidate, whether its key has this band."""
        return np.array([form in key for key in self.keys]).take(self.owners)

    def costs(self, blocks: Sequence[tuple[Ints, Sequence[Sizes]]]) -> list[Floats]:
        """Return, for each block of candidates and sizes, the cost of each candidate at each size.

        NumPy takes long over short arrays, so callers ask for many blocks at once.
        """
        sizes = np.array([point for _, points in blocks for point in points], float).reshape(-1, len(self.box))
        places = np.split(np.arange(len(sizes)), np.cumsum([len(points) for _, points in blocks])[:-1])
        which = [numbers.repeat(len(points)) for numbers, points in blocks]
        where = [np.tile(run, len(numbers)) for (numbers, _), run in zip(blocks, places, strict=True)]
        costs = self._paired(np.concatenate(which), sizes, np.concatenate(where))
        parts = np.split(costs, np.cumsum(list(map(len, which)))[:-1])
        return [part.reshape(len(numbers), -1) for part, (numbers, _) in zip(parts, blocks, strict=True)]

    def _paired(self, which: Ints, sizes: Floats, where: Ints) -> Floats:
        """Return the cost of candidate `which[n]` at `sizes[where[n]]`, for each n."""
        costs = np.zeros(len(which))
        for form, seeds in self.seeds.items():
            at = np.flatnonzero(self.uses(form)[which])
            costs[at] += self.pricers[form].paired(seeds, which[at], sizes, where[at])
        return costs
