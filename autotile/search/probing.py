"""Presolve for the ILP: drops the candidates that cannot be part of a point within the cutoff.

To probe a pair of groups is to bound each pair of their candidates, with all other factors at their least. A candidate
goes if it has no hopeful partner. That raises its group's least factors, so probing repeats until nothing goes.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from autotile.search.tableau import Tableau

_MAX_PAIRS = 1 << 16  # in one probe. A larger one waits until others have shrunk its groups


def probed(tableau: Tableau, limit: float) -> Tableau | None:
    """Return the tableau with the candidates that may give a figure within `limit`, or None if no point can."""
    least = [factor.least().at([0]) for factor in tableau.factors]
    places, before = range(len(least)), None
    probes = [*itertools.combinations(places, 1), *itertools.combinations(places, 2)]
    while before != tableau.sizes:
        before = tableau.sizes
        for probe in (sorted(probe, key=tableau.sizes.__getitem__) for probe in probes):
            shape = [tableau.sizes[place] for place in probe]
            if len(probe) > 1 and not shape[-1] < math.prod(shape) <= _MAX_PAIRS:
                continue
            others = math.prod((least[place] for place in places if place not in probe), start=tableau.ones())
            *first, last = (tableau.factors[place].everywhere() for place in probe)
            hopeful = (tableau.across(math.prod(first, start=others), last) <= limit).reshape(shape)
            if not hopeful.any():
                return None
            for place, found in zip(probe, np.nonzero(hopeful), strict=True):
                if len(kept := np.flatnonzero(np.bincount(found))) < tableau.sizes[place]:
                    tableau = tableau.keeping(place, kept)
                    least[place] = tableau.factors[place].least().at([0])
    return tableau
