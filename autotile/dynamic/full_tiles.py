"""Seeds whose tiles fill the cube's memories, in every proportion.

A long, thin tile wins only where it saves a wave. Those sizes are too few for a plan or a brood to be sure of meeting.
"""

from __future__ import annotations

import numpy as np
from numpy.random import RandomState

from autotile.dynamic.pricing import Pricer
from autotile.dynamic.sampling import Sizes
from autotile.dynamic.seeds import Seed

_DRAWS, _OCTAVES = 50_000, 7


def full_tiles(pricer: Pricer, sizes: Sizes) -> list[Seed]:
    """Return the best seed at these sizes for each shape, in powers of two, of which no side can be doubled."""
    recipe, random = pricer.recipe, RandomState(0)
    parallel = [k for k in recipe.free if recipe.band.loops[k].kind == "parallel"]
    seeds, sides = np.tile(np.array(recipe.seed({}), float), (_DRAWS, 1)), []
    for column, (field, variable) in enumerate(recipe.fields.items()):
        if field[0] == "copies":
            seeds[:, column] = random.choice([1, variable.high], _DRAWS)
        elif field[0] == "cap" and (field[1] not in parallel or not field[2]):
            seeds[:, column] = 16 << random.randint(_OCTAVES, size=_DRAWS)
            sides += [column] * (field[1] in parallel)
        elif field[0] == "multiple":  # evened tiles would leave the transfer grid
            seeds[:, column] = np.minimum(seeds[:, list(recipe.fields).index(("cap", field[1], 0))], 256)
    costs = pricer.paired(seeds, np.arange(_DRAWS), np.array([sizes], float), np.zeros(_DRAWS, int), rounds=1)
    ranked = seeds[np.argsort(costs, kind="stable")[: np.isfinite(costs).sum()]]
    shapes, firsts = np.unique(ranked[:, sides], axis=0, return_index=True)
    largest = (shapes[:, None] <= shapes).all(axis=2).sum(axis=1) == 1
    return [tuple(map(int, seed)) for seed in ranked[firsts[largest]]]
