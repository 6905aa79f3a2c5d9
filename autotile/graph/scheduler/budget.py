"""What a search may spend."""

from __future__ import annotations

from collections.abc import Callable

# What other work is charged, so that a step of the budget takes about as long whatever it is spent on.
CALL = 300  # calling compiled code
EXACT_NODE = 60
ORDER = 30  # making an order, for each step in it
DEAL = 300  # judging a choice of cores, for each step in the graph


class Budget:
    """Counts steps walked, never seconds, so that a search gives the same result on every machine."""

    def __init__(self, steps: int, on_spend: Callable[[int], None] = lambda _: None) -> None:
        self.left, self.on_spend = steps, on_spend

    def spend(self, steps: int) -> None:
        self.left -= steps
        self.on_spend(steps)

    def part(self, share: float) -> Budget:
        return Budget(int(self.left * share), self.spend)


def steps_for(effort: int, ops: int) -> int:
    """Each effort after the first buys 150 walks: more of a small graph, and fewer of a large one, but at least 30."""
    return (effort - 1) * max(60_000, 30 * ops, min(150 * ops, 2_000_000))
