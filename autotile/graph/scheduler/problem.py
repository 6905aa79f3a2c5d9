"""A graph on a machine, as the searches see it: steps on pipes, and buffers in the cores' memories."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from autotile.graph.machine import Machine
from autotile.graph.records import ContestGraph, Graph, Op, Tensor
from autotile.graph.schedule import Fused
from autotile.graph.scheduler.dependences import successors
from autotile.targets.schema import DDR


class Exit(IntEnum):
    """How a buffer can leave its memory before its last use."""

    NEVER = 0
    COPY = 1  # saved if dirty, and reloaded
    SOURCES = 2  # the same, but its writers' sources are saved, as it has no path to DDR
    DRAIN = 3  # an accumulator: saved, and its readers load from the image


class Effect(IntEnum):
    """What a use does to the copy of the buffer that DDR holds."""

    KEEPS = 0
    SPOILS = 1
    MAKES = 2


class Happening(IntEnum):
    """The kinds of event. A buffer that was evicted is reloaded where it is next allocated."""

    ALLOCATE = 0  # a buffer, at an address
    EVICT = 1  # a buffer, to make room for `value` bytes; the start is that of its save
    RUN = 2  # a step


Event = tuple[int, int, int, int]  # its kind, subject, value and start


class Copy(NamedTuple):
    """A transfer to or from DDR."""

    pipe: int = 0
    cycles: int = 0
    bytes: int = 0


class Space(Struct, frozen=True):
    """One memory of one core."""

    core: str
    memory: str
    free: list[range]
    capacity: int
    slots: int
    tight: bool
    gate: int | None  # allocations wait for all earlier releases in the spaces of one gate


class Buffer(Struct, frozen=True):
    tensor: Tensor
    space: int
    size: int  # aligned
    exit: Exit
    save: Copy
    reload: Copy
    refill: Copy  # the reload to use while the buffer is unchanged since its load


class Step(Struct, frozen=True):
    """An operation that takes time, or a fused pair of them."""

    ops: tuple[int, ...]
    pipe: int
    cycles: int
    after: tuple[int, ...]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    uses: dict[int, Effect]  # largest first
    instead: Copy | None  # the load that replaces it if the accumulator that it reads has been spilled


class Problem(Struct, frozen=True, dict=True):
    """The steps are in a topological order, which is the listed one if that is fixed."""

    graph: Graph
    machine: Machine
    tensors: dict[str, Tensor]
    pipes: list[tuple[str, str]]  # core and name
    spaces: list[Space]
    buffers: list[Buffer]
    steps: list[Step]
    fused: list[Fused]

    @property
    def forgetful(self) -> bool:
        """Under the contest's rules, a buffer is saved at every spill, changed or not."""
        return isinstance(self.graph, ContestGraph)

    @cached_property
    def contested(self) -> list[bool]:
        """For each space, whether its buffers do not all fit side by side."""
        sizes: list[list[int]] = [[] for _ in self.spaces]
        for buffer in self.buffers:
            sizes[buffer.space].append(buffer.size)
        return [
            sum(wanted) > max(map(len, space.free), default=0) or len(wanted) > space.slots
            for wanted, space in zip(sizes, self.spaces, strict=True)
        ]

    def images(self, b: int, readers: Iterable[int]) -> dict[str, Copy]:
        """The saves of an accumulator for the moves that have yet to read it: one for each type that they make."""
        tensor, save = self.buffers[b].tensor, self.buffers[b].save
        link = self.machine.link(tensor.memory, DDR)
        assert link
        dtypes = (self.output(k).dtype for k in readers)
        sizes = {dtype: replace(tensor, dtype=dtype).bytes for dtype in dtypes}
        return {dtype: Copy(save.pipe, link.cycles(size), size) for dtype, size in sizes.items()}

    def op(self, k: int) -> Op:
        return self.graph.ops[self.steps[k].ops[0]]

    def output(self, k: int) -> Tensor:
        return self.tensors[self.op(k).outputs[0]]

    @cached_property
    def successors(self) -> list[list[int]]:
        return successors([step.after for step in self.steps])

    @cached_property
    def users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.buffers]
        for k, step in enumerate(self.steps):
            for b in step.uses:
                users[b].append(k)
        return users

    @cached_property
    def heads(self) -> list[int]:
        """The earliest start of each step."""
        heads: list[int] = []
        for step in self.steps:
            heads.append(max([heads[k] + self.steps[k].cycles for k in step.after], default=0))
        return heads

    @cached_property
    def tails(self) -> list[int]:
        """The least time from the start of each step to the end of all."""
        tails = [0] * len(self.steps)
        for k in reversed(range(len(tails))):
            tails[k] = self.steps[k].cycles + max([tails[other] for other in self.successors[k]], default=0)
        return tails
