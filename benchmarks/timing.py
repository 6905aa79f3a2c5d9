"""Times calls side by side."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Sequence


def fastest(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The least seconds of each call. They take turns, so that a slow spell of the machine hits them alike."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for place, call in enumerate(calls):
            gc.collect()
            start = time.perf_counter()
            call()
            best[place] = min(best[place], time.perf_counter() - start)
    return best
