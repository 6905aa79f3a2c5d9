"""Chooses a few rows of a table of costs, so that in every column one of them is near the best.

Scores are integers, so that every machine makes the same choice.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from autotile.dynamic.arrays import Ints
from autotile.search.matrices import Floats

_HOPELESS = 4000  # the excess of what does not fit
WORTH_A_TRY = 10  # the mean loss that a seed or a move must save, for the time that it takes at launch


def excess_of(costs: Floats) -> Ints:
    """Return the thousandths by which each row is over the best in its column."""
    best = np.minimum(costs.min(axis=0), np.finfo(float).max)
    return np.asarray(np.minimum((costs / best - 1) * 1000, _HOPELESS), np.int64)


def loss(excess: Any) -> Any:
    """Return what each excess counts for. It is nearly the square, since the worst sizes matter most."""
    return excess * (excess + 30)


def cover(losses: Ints, most: int) -> tuple[list[int], Ints]:
    """Return up to `most` rows whose minimum is low in every column, and that minimum."""
    chosen = [int(losses.sum(axis=1).argmin())]
    reached = losses[chosen[0]]
    while len(chosen) < most and (savings := _savings(losses, reached)).max() >= WORTH_A_TRY * len(reached):
        chosen.append(int(savings.argmax()))
        reached = np.minimum(reached, losses[chosen[-1]])
    for place in range(len(chosen) if len(chosen) > 1 else 0):  # choose each again, given the others
        others = losses[chosen[:place] + chosen[place + 1 :]].min(axis=0)
        chosen[place] = int(_savings(losses, others).argmax())
    return sorted(set(chosen)), losses[chosen].min(axis=0)


def _savings(losses: Ints, reached: Ints) -> Ints:
    left = np.flatnonzero(reached)
    return np.asarray(reached.sum() - np.minimum(losses[:, left], reached[left]).sum(axis=1))
