"""What orders the cores of one group within a band: the slots of rings."""

from __future__ import annotations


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
