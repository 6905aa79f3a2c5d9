"""Chooses the few keys that a device kernel must implement."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotile.dynamic.anchors import Anchors, Safe
from autotile.dynamic.covering import excess_of, loss
from autotile.dynamic.forms import Key
from autotile.search.matrices import Floats

_WORTH_A_KEY = 25  # thousandths that it must gain at some size


def best_keys(anchors: Anchors, keys: Sequence[Key], costs: Floats, most: int) -> tuple[list[Key], Safe]:
    """Return the best key that is proved to fit, followed by those that gain most; and the first one's proof.

    `costs` has a row for each key, and a column for each of some sizes.
    """
    excess = excess_of(costs)
    ranked = np.argsort(loss(excess).sum(axis=1), kind="stable").tolist()
    first, safe = next((number, safe) for number in ranked if (safe := anchors.safe(keys[number])))

    def with_another(chosen: list[int]) -> list[int]:
        reached = excess[chosen].min(axis=0)
        useful = np.flatnonzero((reached - excess).max(axis=1) >= _WORTH_A_KEY)
        # No seed can make up for a missing key, so the worst sizes count for even more than in `loss`.
        left = (np.minimum(excess[useful], reached) ** 4).sum(axis=1)
        return [*chosen, int(useful[left.argmin()])] if len(useful) else chosen

    chosen = [first]
    for _ in range(most - 1):
        chosen = with_another(chosen)
    for number in chosen[1:]:  # choose each again, given the others
        chosen = with_another([other for other in chosen if other != number])
    return [keys[number] for number in chosen], safe
