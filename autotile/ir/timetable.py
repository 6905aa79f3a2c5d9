"""When each buffer is live, and the peak that this gives each memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from autotile.errors import InputError


class Usage(NamedTuple):
    """`bytes` of `memory`, all copies counted, held during the steps [alloc, erase)."""

    name: str
    memory: str
    bytes: int
    alloc: int
    erase: int


class Event(NamedTuple):
    step: int
    kind: Literal["erase", "alloc"]
    name: str


class BufferUsageTimetable:
    """The ordered allocs and erases of a set of buffers.

    At each step every erase comes before any alloc, and within each kind names ascend. So `events`
    and `peak` depend on the buffers alone, never on the order in which they were given.

    >>> table = BufferUsageTimetable([("a", "UB", 64, 0, 2), ("b", "UB", 32, 2, 3)])
    >>> [tuple(event) for event in table.events], table.peak
    ([(0, 'alloc', 'a'), (2, 'erase', 'a'), (2, 'alloc', 'b'), (3, 'erase', 'b')], {'UB': 64})
    """

    def __init__(self, buffers: Iterable[tuple[str, str, int, int, int]]) -> None:
        """Each buffer is (name, memory, bytes, alloc, erase); `erase` is the step after its last use."""
        self.buffers: dict[str, Usage] = {}
        for usage in sorted(Usage(*buffer) for buffer in buffers):
            if usage.name in self.buffers:
                raise InputError(f"two buffers are named {usage.name}")
            if usage.alloc >= usage.erase or usage.bytes < 0:
                raise InputError(f"{usage.name} needs alloc < erase and bytes >= 0")
            self.buffers[usage.name] = usage
        events = [Event(b.alloc, "alloc", b.name) for b in self.buffers.values()]
        events += [Event(b.erase, "erase", b.name) for b in self.buffers.values()]
        self.events: list[Event] = sorted(events, key=lambda e: (e.step, e.kind == "alloc", e.name))

        self.peak: dict[str, int] = {}
        self.peak_step: dict[str, int] = {}
        held: dict[str, int] = {}
        for step, kind, name in self.events:
            memory, size = self.buffers[name][1:3]
            held[memory] = held.get(memory, 0) + (size if kind == "alloc" else -size)
            if held[memory] > self.peak.get(memory, -1):
                self.peak[memory], self.peak_step[memory] = held[memory], step

    def live(self, memory: str, step: int) -> list[str]:
        """The names of the buffers that hold part of `memory` during `step`."""
        return [b.name for b in self.buffers.values() if b.memory == memory and b.alloc <= step < b.erase]
