"""Builds a kernel some of whose sizes have no value."""

from __future__ import annotations

from collections.abc import Callable

from autotile.ir.builder import KernelBuilder
from autotile.ir.kernel import Kernel
from autotile.ir.size import Symbol


class OpenBuilder(KernelBuilder):
    def __init__(self, least: int | None = None, counting: bool = False) -> None:
        """Unknown sizes are at `least` so much. With `counting`, a loop with a step counts iterations from 0."""
        super().__init__()
        self.least, self.counting = least, counting
        self.read_again: Callable[..., Kernel] | None = None  # takes other sizes, a builder and types
        self.unknown: list[str] = []

    def symbol(self, name: str) -> int:
        """Return the Size for a name that has no value."""
        size: int = Symbol(name, self.least).size
        self.unknown += [name] * (name not in self.unknown)
        self.isl.admit([size])
        return size
