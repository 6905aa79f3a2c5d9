"""The schedule of a tile graph, as docs/reference/graph-format.md describes it."""

from __future__ import annotations

from typing import Literal

import msgspec
from msgspec import Struct

from autotile.graph.records import json_rows

FORMAT = 1

Goal = Literal["cycles", "traffic", "memory"]
Role = Literal["save", "reload", "deleted"]


class Row(Struct, frozen=True, omit_defaults=True):
    pass


class Issued(Row, frozen=True):
    """An operation of the graph, or one that spilling added. It holds its pipe during [start, end).

    A `role` marks the added ones, and those of the graph that a spill of `buffer` has replaced or deleted.
    """

    name: str
    core: str
    pipe: str | None
    start: int
    end: int
    role: Role | None = None
    buffer: str | None = None
    bytes: int = 0  # to or from DDR
    workspace: int | None = None  # where the buffer's image starts. None: the reload repeats the load `of`
    of: str | None = None  # for a save, the operation whose input it saves, where that is not the buffer itself
    dtype: str | None = None  # of an accumulator's image


class Stay(Row, frozen=True):
    """A buffer at one address, during the cycles [alloc, erase) and from `ops[first]` to `ops[last]`."""

    name: str
    memory: str
    core: str
    offset: int
    bytes: int
    alloc: int
    erase: int
    first: int
    last: int


class Region(Row, frozen=True):
    """An on-chip tensor starts `within` bytes into its buffer, and at `address` when it is first written."""

    name: str
    buffer: str
    within: int
    address: int


class Spill(Row, frozen=True):
    """`buffer` left to make room for `request` bytes, when `fill` bytes of the memory were in use."""

    buffer: str
    memory: str
    core: str
    bytes: int
    request: int
    fill: int
    written: int
    reloaded: int


class Fused(Row, frozen=True):
    """Two moves that run as one, to vector cores 0 and 1. Both are listed, with the same times."""

    first: str
    second: str
    axis: Literal["M", "N"]


class PipeUse(Row, frozen=True):
    core: str
    pipe: str
    busy: int
    share: float


class MemoryUse(Row, frozen=True):
    core: str
    memory: str
    capacity: int
    peak: int
    peak_share: float
    mean_share: float


class Schedule(Struct, frozen=True, kw_only=True):
    """`lower_bound` is on the goal's figure: `cycles`, `spill_bytes` or `peak_bytes`."""

    format: int = FORMAT
    graph: str
    target: str
    goal: Goal
    status: Literal["optimal", "feasible"]
    cycles: int
    spill_bytes: int
    peak_bytes: int  # the most that the spillable memories would hold together if nothing were spilled
    lower_bound: int
    spill_write_bytes: int
    workspace_bytes: int
    pipes: list[PipeUse]
    memories: list[MemoryUse]
    fused: list[Fused]
    spills: list[Spill]
    ops: list[Issued]  # in the order of their starts
    buffers: list[Stay]
    tensors: list[Region]

    def to_json(self) -> str:
        """Return the schedule as JSON, with one row per line."""
        return json_rows(msgspec.to_builtins(self))
