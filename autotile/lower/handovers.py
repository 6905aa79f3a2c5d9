"""What orders the cores of one group within a band: the slots of rings, and turns at merging an online softmax."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable


class Ring:
    """Its rotations take its slots in turn."""

    def __init__(self, slots: int) -> None:
        self.slot = -1
        self._users: list[list[str]] = [[] for _ in range(slots)]  # the last reads of each, or else its last writes
        self._earlier: tuple[str, ...] = ()
        self._read = False

    def rotate(self) -> None:
        self.slot = (self.slot + 1) % len(self._users)
        self._earlier, self._read = tuple(self._users[self.slot]), False

    def write(self, op: str) -> tuple[str, ...]:
        """The operations that this one follows."""
        users = self._users[self.slot]
        if tuple(users) == self._earlier:
            users.clear()
        users.append(op)
        return self._earlier

    def read(self, op: str) -> None:
        if not self._read:
            self._users[self.slot].clear()
        self._users[self.slot].append(op)
        self._read = True


class Merges:
    """A part stores its maximum, and then its sums, weighted by the maximum that it found in DDR.

    No other part may come between, and a graph has no lock. So the parts of one group merge as they are unrolled.
    """

    def __init__(self) -> None:
        self._stores: dict[Hashable, list[str]] = defaultdict(list)  # of the last part, by rows

    def maximum(self, op: str, rows: Hashable) -> list[str]:
        """The operations that this one follows."""
        earlier, self._stores[rows] = self._stores[rows], [op]
        return earlier

    def sum(self, op: str, rows: Hashable) -> list[str]:
        """The store of its maximum, if its part has made one."""
        stores = self._stores[rows]
        stores += [op] if stores else []
        return stores[:1]
