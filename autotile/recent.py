"""A cache that outlives a call: bounded by weight, and shared by all threads."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    """The values that were used last, up to a total weight.

    All threads share them, so a value may change only by gaining entries that any thread would make alike.
    """

    def __init__(self, most: int, weight: Callable[[_Value], int]) -> None:
        self.most, self.room, self.weight = most, most, weight
        self._values: OrderedDict[Hashable, tuple[Hashable, _Value]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Return what `make` gives, which the key must decide."""
        with self._lock:
            if (found := self._values.get(key)) is not None:
                self._values.move_to_end(found[0])  # the very key, since an equal one may be slow to compare
                return found[1]
        weight = self.weight(value := make())
        with self._lock:
            if weight <= self.most and key not in self._values:
                self._values[key], self.room = (key, value), self.room - weight
            while self.room < 0:
                self.room += self.weight(self._values.popitem(last=False)[1][1])
        return value
