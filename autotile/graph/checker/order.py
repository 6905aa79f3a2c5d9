"""Dependences, derived from the graph: they hold both in time and in the listed order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from autotile.graph.checker.index import Box, Index, common
from autotile.graph.records import VIEWS, Op

_WIDE = 32  # with this many views of one tensor or more, overlaps are found with NumPy


def check_order(index: Index) -> Iterator[str]:
    ops, position = index.schedule.ops, index.position

    def breaches(op: Op, earlier: Iterable[str], why: str) -> list[str]:
        at = position[op.name]
        start = ops[at].start
        late = [name for name in earlier if position[name] >= at or ops[position[name]].end > start]
        return [f"dependence: {op.name} does not wait for {name}, {why}" for name in late]

    def latest(group: list[Op]) -> set[str]:
        """Return the last operation listed and the last to end: whatever follows both follows the whole group."""
        places = [position[op.name] for op in group]
        return {ops[max(places)].name, ops[max(places, key=lambda at: ops[at].end)].name}

    writers = {name: sorted(latest(group)) if group[1:] else [group[0].name] for name, group in index.producers.items()}
    values = _Values(index)
    for op in index.graph.ops:
        yield from breaches(op, op.after, "which it is after")
        if index.contest:
            continue
        for name in dict.fromkeys(op.inputs):
            earlier = writers.get(name, [])
            if op.name in earlier:  # it updates a tensor under the same name
                earlier = [other.name for other in index.producers[name] if other is not op]
            yield from breaches(op, earlier, f"which writes {name}")
            for output in () if op.kind in VIEWS else op.outputs:
                if index.buffer[output] == index.buffer[name]:
                    others = (other.name for other in values.readers(name, output) if other is not op)
                    yield from breaches(op, dict.fromkeys(others), f"which reads the {name} that it overwrites")

    if index.graph.fixed_order:
        working = [name for name in index.operands if index.issued(name).role != "deleted"]
        for first, second in pairwise(working):
            if position[first] > position[second]:
                yield f"fixed_order: {second} comes before {first}"


class _Values:
    """Follows a value through the views, reshapes and assembles that rename it."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.links: dict[tuple[str, bool], tuple[list[str], Any]] = {}

    def readers(self, name: str, output: str) -> Iterator[Op]:
        """The operations that read `name`, or under another name the part of it that `output` overwrites."""
        index = self.index
        tensors = {name: None}
        if any(op.kind in VIEWS for op in index.readers[name]) or self._renamed(name, False)[0]:
            written = index.box(output)
            # Up to the operations that computed the value, then down to every view of what they wrote.
            behind = self._spread([(name, written)], False)
            tensors |= {alias: None for alias, _ in self._spread(behind, True)}
        return (op for alias in tensors for op in index.readers.get(alias, ()) if op.kind not in VIEWS)

    def _spread(self, starts: list[tuple[str, Box]], down: bool) -> list[tuple[str, Box]]:
        found, seen = list(starts), set(starts)
        for name, box in found:
            names, boxes = self._renamed(name, down)
            if len(names) >= _WIDE:
                low, high = zip(*box, strict=True)
                names = [names[k] for k in ((boxes[..., 0] < high) & (boxes[..., 1] > low)).all(1).nonzero()[0]]
            for other in names:
                part = common(box, self.index.box(other))
                if part is not None and (other, part) not in seen:
                    seen.add((other, part))
                    found.append((other, part))
        return found

    def _renamed(self, name: str, down: bool) -> tuple[list[str], Any]:
        if (name, down) not in self.links:
            ops = (self.index.readers if down else self.index.producers).get(name, ())
            names = [alias for op in ops if op.kind in VIEWS for alias in (op.outputs if down else op.inputs)]
            boxes = None
            if len(names) >= _WIDE:
                import numpy as np

                boxes = np.array([self.index.box(alias) for alias in names])
            self.links[name, down] = names, boxes
        return self.links[name, down]
