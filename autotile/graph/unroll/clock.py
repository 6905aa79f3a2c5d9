"""Times one core's operations, so that a graph can list them in the order in which the program starts them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from autotile.graph.records import Op
from autotile.ir.tile_program import Pipe, Signal, Wait


class Clock:
    """Each pipe starts its operations in order, as soon as it is free and its waits are over."""

    def __init__(self, ends: dict[str, int]) -> None:
        """`ends` has the cycle in which each operation is over and each tensor ready, and gains this core's."""
        self.ends = ends
        self.free: Counter[object] = Counter()  # the cycle from which each pipe is
        self.flags: Counter[object] = Counter()  # when each was set

    def synchronise(self, node: Signal | Wait, values: Sequence[int]) -> None:
        source, to = _queue(node.source, values), _queue(node.to, values)
        flag = source, to, node.event.evaluate(values)
        if isinstance(node, Signal):
            self.flags[flag] = self.free[source]
        else:
            self.free[to] = max(self.free[to], self.flags[flag])

    def start(self, op: Op, pipe: Pipe, values: Sequence[int]) -> int:
        queue = _queue(pipe, values)
        ready = (self.ends.get(name, 0) for name in op.inputs + op.after)
        start = max([self.free[queue], *ready])
        self.free[queue] = end = start + (op.cycles or 0)
        self.ends.update(dict.fromkeys((op.name, *op.outputs), end))
        return start


def _queue(pipe: Pipe, values: Sequence[int]) -> tuple[str, int | None]:
    return pipe.name, pipe.vector_core.evaluate(values) if pipe.vector_core else None
