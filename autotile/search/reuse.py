"""What one search leaves for the next: small tables for the whole process, and a kernel's analysis for one call.

With the analysis, searches of that kernel under different pins share its bands, programs and costs.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, TypeVar

from autotile.ir.kernel import Kernel
from autotile.program.rewriting import Rewritten
from autotile.targets.schema import Target

_Value = TypeVar("_Value")

_MOST = 128  # analyses
_KEPT: ContextVar[dict[Hashable, tuple[Kernel, Target, Rewritten]] | None] = ContextVar("analyses", default=None)


class Recent(Generic[_Value]):
    """The values that were used last, up to a total weight. All threads share them, so none may be changed."""

    def __init__(self, most: int, weight: Callable[[_Value], int]) -> None:
        self.most, self.room, self.weight = most, most, weight
        self._values: OrderedDict[Hashable, _Value] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Return what `make` gives, which the key must decide."""
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
                return value
        weight = self.weight(value := make())
        with self._lock:
            if weight <= self.most and key not in self._values:
                self._values[key], self.room = value, self.room - weight
            while self.room < 0:
                self.room += self.weight(self._values.popitem(last=False)[1])
        return value


@contextmanager
def reusing() -> Iterator[None]:
    """Keep analyses until the outermost such block ends. Each thread has its own."""
    token = _KEPT.set(kept if (kept := _KEPT.get()) is not None else {})
    try:
        yield
    finally:
        _KEPT.reset(token)


def reused(kernel: Kernel, target: Target, how: Hashable, analyse: Callable[[], Rewritten]) -> Rewritten:
    if (kept := _KEPT.get()) is None:
        return analyse()
    key = id(kernel), id(target), how  # an entry holds both, so no other object takes their ids
    # One that met a limit of isl has notes, which another search might not have earned.
    if not (found := kept.pop(key, None)) or found[2].isl.notes:
        found = kernel, target, analyse()
    kept[key] = found
    if len(kept) > _MOST:
        del kept[next(iter(kept))]
    return found[2]
