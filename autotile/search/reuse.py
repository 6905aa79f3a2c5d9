"""Keeps a kernel's analysis for one call, so that searches under different pins share its bands and programs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from autotile.ir.kernel import Kernel
from autotile.program.rewriting import Rewritten
from autotile.targets.schema import Target

_MOST = 128  # analyses
_KEPT: ContextVar[dict[Hashable, tuple[Kernel, Target, Rewritten]] | None] = ContextVar("analyses", default=None)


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
