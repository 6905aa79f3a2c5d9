"""Two graph algorithms, without recursion and with results that depend on the numbering alone."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Partition(Generic[T]):
    """Union-find."""

    def __init__(self) -> None:
        self._parent: dict[T, T] = {}

    def find(self, item: T) -> T:
        parent = self._parent
        while (above := parent.setdefault(item, item)) != item:
            parent[item] = item = parent[above]
        return item

    def join(self, a: T, b: T) -> None:
        self._parent[self.find(b)] = self.find(a)

    def groups(self, items: Iterable[T]) -> list[list[T]]:
        """Return the items grouped by set, in the order of each set's first item."""
        found: dict[T, list[T]] = {}
        for item in items:
            found.setdefault(self.find(item), []).append(item)
        return list(found.values())


def strong_components(nodes: Sequence[int], edges: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Return the components in topological order, lowest node first where there is a choice (Kosaraju, then Kahn)."""
    after, before = defaultdict(list), defaultdict(list)
    for source, sink in dict.fromkeys(edges):
        after[source].append(sink)
        before[sink].append(source)

    finished, seen = [], set()
    stack = [(node, False) for node in nodes]
    while stack:
        node, done = stack.pop()
        if done:
            finished.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((sink, False) for sink in after[node])]

    components: dict[int, list[int]] = {}
    seen.clear()
    for root in (node for node in reversed(finished) if node not in seen):
        members = [root]
        seen.add(root)
        for node in members:
            members += (fresh := [source for source in before[node] if source not in seen])
            seen.update(fresh)
        components[min(members)] = sorted(members)

    first = {node: head for head, members in components.items() for node in members}
    waiting = {head: sum(first[s] != head for n in members for s in before[n]) for head, members in components.items()}
    ready = sorted(head for head, count in waiting.items() if not count)
    order = []
    while ready:
        head = heapq.heappop(ready)
        order.append(components[head])
        for sink in (first[s] for node in components[head] for s in after[node] if first[s] != head):
            waiting[sink] -= 1
            if not waiting[sink]:
                heapq.heappush(ready, sink)
    return order
